"""The config: every setting of a run, checked before any work."""

import math
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PrivateAttr,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticKnownError

from hpc.errors import BadInput
from hpc.settings import FIRST_EDITION, LATEST_EDITION, Added, Settings, brief, explain
from reion.config.files import data_paths
from reion.config.parts import KINDS, kind_key, part_class
from reion.config.sections import MAX_GRID_PARAMETERS, Calibration, Campaign, Seed, Sets, default_kind
from reion.inference.compressors.base import Compressor
from reion.inference.design import Design
from reion.inference.distributions import Distribution
from reion.inference.estimators.base import Estimator, Neural
from reion.inference.prior import Prior
from reion.inference.rounds.settings import Rounds
from reion.inference.samplers.base import Sampler
from reion.likelihoods.settings import Likelihoods
from reion.simulators import packages
from reion.simulators.base import Simulator
from reion.simulators.builder import SetBuilder, Setup
from reion.simulators.observing import ObservationModel

MAX_PARAMETERS = 64
FIRST_SIMULATIONS_FOR_ROUNDS = 1000


class _General(Settings):
    """The settings that come before any table."""

    seed: Seed = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    plugins: Annotated[list[str], Added(edition=2, before=[])] = []


# The top-level tables that simulators' packages add. They are read before the parts, whose defaults depend on them.
_SECTIONS = [pkgutil.resolve_name(package.sections) for package in packages() if package.sections]
SIMULATORS_SECTIONS = tuple(name for sections in _SECTIONS for name in sections.model_fields)
if TYPE_CHECKING:
    _WithSections = _General
else:
    _WithSections = create_model("Sections", __base__=(*_SECTIONS, _General))


class Config(_WithSections):
    """Every setting of a run. `load_config` makes one, and the manual describes its tables."""

    simulator: SerializeAsAny[Simulator]
    prior: dict[str, Any] = Field({}, max_length=MAX_PARAMETERS, validate_default=True)
    targets: Annotated[list[str], Added(edition=2, before=[])] = []
    likelihoods: Annotated[Likelihoods | None, Added(edition=2, before=None)] = None
    prior_likelihoods: Annotated[Likelihoods | None, Added(edition=2, before=None)] = None
    rounds: Annotated[Rounds | None, Added(edition=2, before=None), Field(validate_default=True)] = None
    compressor: SerializeAsAny[Compressor] = Field({}, validate_default=True)  # type: ignore[assignment]
    sets: Sets = Field({}, validate_default=True)  # type: ignore[assignment]
    design: Design = Design()
    estimator: SerializeAsAny[Estimator] = Field({}, validate_default=True)  # type: ignore[assignment]
    campaign: Campaign = Campaign()
    posterior: SerializeAsAny[Sampler] = Field({}, validate_default=True)  # type: ignore[assignment]
    calibration: Calibration = Calibration()
    defaults: Annotated[int, Added(edition=2, before=1), Field(ge=FIRST_EDITION, le=LATEST_EDITION)] = LATEST_EDITION

    _given: dict[str, Any] = PrivateAttr({})  # the tables as the user wrote them

    @field_validator(*KINDS, mode="before")
    @classmethod
    def _named_part(cls, table: Any, info: ValidationInfo) -> Any:
        if not isinstance(table, dict):
            return table
        section = str(info.field_name)
        estimators = info.data.get("campaign", Campaign()).estimators or [info.data.get("estimator")]
        # A table that tunes a sampler without naming it means the one that has those settings.
        direct = table.keys() <= {"draws"} and all(one is not None and one.draws_directly for one in estimators)
        default = default_kind(section, info.data.get("simulator", Simulator), info.data | {section: table}, direct)
        table = {kind_key(section): default} | table
        return part_class(section, table).model_validate(table)

    @field_validator("prior")
    @classmethod
    def _whole_prior(cls, prior: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        prior = {name: _checked_entry(name, entry) for name, entry in prior.items()}
        if "simulator" not in info.data:
            return prior  # its own error says enough
        prior = info.data["simulator"].complete_prior(prior)
        if not prior:
            raise PydanticKnownError("missing")
        if not len(Prior(prior)):
            raise ValueError(f"{next(iter(prior))} is fixed, like every other parameter, so nothing is left to infer")
        return prior

    @field_validator("rounds")
    @classmethod
    def _rounds_for_likelihoods(cls, rounds: Rounds | None, info: ValidationInfo) -> Rounds | None:
        return rounds or (Rounds() if info.data.get("likelihoods") else None)

    @field_validator("sets", mode="before")
    @classmethod
    def _default_sizes(cls, table: Any, info: ValidationInfo) -> Any:
        if not isinstance(table, dict) or all(
            name in table for name, field in Sets.model_fields.items() if field.is_required()
        ):
            return table
        if info.data.get("likelihoods") or not info.data.keys() >= {"simulator", "compressor"}:
            return dict.fromkeys(Sets.model_fields, 0) | table  # none are needed, or other errors say enough
        sizes = info.data["simulator"].default_sets(table, info.data["compressor"].trains)
        if info.data.get("rounds"):
            sizes |= {"estimator": FIRST_SIMULATIONS_FOR_ROUNDS, "calibration": 0, "test": 0}
        return sizes | table

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        self.simulator.check(self.setup)
        self._check_targets()
        self._check_design()
        self._check_mocks()
        self._check_estimators()
        self._check_rounds()
        self._check_prior_likelihoods()
        return self

    def _check_targets(self) -> None:
        if len(set(self.targets)) < len(self.targets):
            raise ValueError(f"targets = {self.targets} names something twice")
        if fixed := self.parameters.fixed.keys() & set(self.targets):
            raise ValueError(f"targets names {min(fixed)}, which the prior fixes")
        if self.posterior.sampler == "grid" and len(self.inferred) > MAX_GRID_PARAMETERS:
            raise ValueError(
                f'posterior.sampler = "grid" takes at most {MAX_GRID_PARAMETERS} parameters, '
                f"and the prior has {len(self.inferred)}; allowed: smc, emcee, nuts"
            )

    def _check_design(self) -> None:
        design, names = self.design, self.parameters.names
        for name, share in design.share:
            if share > 1 and not self.simulator.shares_realisations:
                raise ValueError(f"design.share.{name} = {share} must be 1 for a {self.simulator.kind} simulator")
        if design.grid and (len(design.grid) != len(names) or math.prod(design.grid) > 10**6):
            raise ValueError(
                f"design.grid = {design.grid} must give a count for each of {names}, and at most 1,000,000 nodes in all"
            )
        for name in ("continuous", "nodes"):
            if getattr(self.sets, name) and not design.grid:
                raise ValueError(f"sets.{name} = {getattr(self.sets, name)} must be 0 without design.grid")
        if design.summaries_only and not self.compressor.trains:
            raise ValueError(f"design.summaries_only = {design.summaries_only} needs a compressor that trains")

    def _check_mocks(self) -> None:
        if not self.sets.mocks:
            return
        points, prior = self.design.mocks, self.parameters
        for name, point in points.items():
            if len(point) != len(prior) or not ((prior.low <= point) & (point <= prior.high)).all():
                ranges = {key: list(prior.ranges[key]) for key in prior.names}
                raise ValueError(f"design.mocks.{name} = {point} must be a point inside the prior, {ranges}")
        if not points or self.sets.mocks % len(points) or not self.simulator.takes_any_parameters:
            raise ValueError(
                f"sets.mocks = {self.sets.mocks} needs a simulator, and must be a multiple of the "
                f"{len(points)} point(s) in design.mocks"
            )

    def _check_estimators(self) -> None:
        per_node = self.sets.estimator / math.prod(self.design.grid) if self.simulator.takes_any_parameters else None
        for estimator in self.estimators:
            samplers = [self.posterior.sampler, *self.calibration.cross_check.get(estimator.kind, ())]
            estimator.check_sets(self.sets.continuous, bool(self.design.grid), per_node=per_node, samplers=samplers)
        if unfitted := self.calibration.cross_check.keys() - {estimator.kind for estimator in self.estimators}:
            raise ValueError(
                f"calibration.cross_check.{min(unfitted)} is not a kind of estimator that this config fits"
            )
        if len(self.estimators) > 1 and self.sets.estimator and not self.sets.calibration:
            raise ValueError("sets.calibration = 0, but a campaign needs that set to choose its estimator")

    def _check_rounds(self) -> None:
        if self.rounds is None:
            return
        if not self.simulator.takes_any_parameters:
            raise ValueError(f"rounds need a simulator that takes any parameters, and not a {self.simulator.kind}")
        if bool(self.likelihoods) == bool(self.rounds.observation):
            raise ValueError(
                "rounds need either rounds.observation or [likelihoods], and not both. "
                "`reion infer --likelihood` multiplies a learned posterior by a likelihood"
            )
        if self.campaign != Campaign() or self.design.grid:
            raise ValueError("rounds cannot be combined with a campaign or with design.grid")
        if self.likelihoods:
            if sizes := [name for name, size in self.sets if size]:
                raise ValueError(f"sets.{sizes[0]} has no use with [likelihoods]; rounds.simulations sets their number")
            if len(self.inferred) < len(self.parameters):
                raise ValueError("targets must name all parameters or none with [likelihoods]; all of them are sampled")
        elif not isinstance(self.estimator, Neural) or self.estimator.training_set != "estimator":
            raise ValueError(
                f'rounds cannot refine this estimator.kind = "{self.estimator.kind}"; use "npe" or "delfi"'
            )
        elif self.rounds.simulations < (least := 20 * self.design.share.estimator):
            raise ValueError(f"rounds.simulations = {self.rounds.simulations} is too few; allowed: {least} or more")

    def _check_prior_likelihoods(self) -> None:
        if self.prior_likelihoods is None:
            return
        if self.rounds or self.design.grid or len(self.inferred) < len(self.parameters):
            raise ValueError(
                "prior_likelihoods cannot go with [likelihoods], rounds, design.grid or marginalised parameters"
            )
        if others := [estimator.kind for estimator in self.estimators if not estimator.learns_the_prior]:
            raise ValueError(f'prior_likelihoods needs estimator.kind = "npe"; "{others[0]}" would leave them out')

    @property
    def parameters(self) -> Prior:
        """The prior of all that the simulator takes."""
        return Prior(self.prior, self.simulator.labels)

    @property
    def inferred(self) -> Prior:
        """The prior of the parameters that get a posterior, in the prior's order. The others are marginalised."""
        prior = self.parameters
        return prior.marginal([name for name in prior.names if name in self.targets] or prior.names)

    @property
    def derived(self) -> list[str]:
        """The derived quantities that get a posterior."""
        return [name for name in self.targets if name not in self.prior]

    @property
    def estimators(self) -> list[Estimator]:
        return self.campaign.estimators or [self.estimator]

    @property
    def setup(self) -> Setup:
        sections = {name: getattr(self, name) for name in SIMULATORS_SECTIONS}
        return Setup(self.seed, self.parameters, self.design, dict(self.sets), self.device, self.defaults, sections)

    def open_simulator(self, folder: Path) -> SetBuilder:
        return self.simulator.open(self.setup, folder)

    def observation_model(self) -> ObservationModel:
        return self.simulator.observation_model(self.setup, self.compressor)

    def shareable(self) -> dict[str, Any]:
        """All settings as JSON values, with local paths cut to bare names: for files that users pass on."""
        tables = self.model_dump(mode="json")
        for table, key in [*((tables["simulator"], key) for key in self.simulator.path_settings), *data_paths(tables)]:
            if path := table[key]:
                table[key] = Path(path).name or "."
        tables["plugins"] = [Path(name).name for name in self.plugins]
        return tables

    def identity(self, **selection: Any) -> dict[str, Any]:
        """With the order of the parameters and of the mocks, which a fingerprint's sorted keys would hide."""
        return super().identity(**selection) | {"order": [list(self.prior), list(self.design.mocks)]}

    def __eq__(self, other: object) -> bool:
        """Configs are equal if their settings are, however those were written."""
        return isinstance(other, Config) and self.identity() == other.identity()


def checked_prior(prior: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a [prior] table that is given on its own, or BadInput."""
    try:
        return {name: _checked_entry(name, entry) for name, entry in prior.items()}
    except ValueError as error:
        raise BadInput(f"prior.{error}") from None


def _checked_entry(name: str, entry: Any) -> Any:
    """An entry of the prior in its shortest form."""
    try:
        return Distribution.of(entry).entry()
    except ValidationError as error:
        problem = explain(error).splitlines()[0]
    if isinstance(entry, dict):
        raise ValueError(f"{name} = {brief(entry)}: {problem}")
    if isinstance(entry, list | tuple):
        shown = [float(value) if type(value) is int else value for value in entry]
        raise ValueError(f"{name} = {brief(shown)} must be [low, high], two finite numbers with low < high")
    raise ValueError(
        f"{name} = {brief(entry)} must be [low, high], a finite number, or a table such as {{normal = [0, 1]}}"
    )
