"""The config's sections that no part owns, and the kind that each part has by default."""

import itertools
import math
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, SerializeAsAny, field_validator

from hpc.settings import FIRST_EDITION, Added, Settings, current_edition
from reion.config.parts import part_class
from reion.inference.estimators.base import Estimator
from reion.simulators.base import Simulator

MAX_ESTIMATORS = 1000
MAX_GRID_PARAMETERS = 3
MIN_FOLDS = 3

Count = Annotated[int, Field(ge=0, le=10**8)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Sets(Settings):
    """The number of simulations in each set."""

    compressor: Count
    estimator: Count
    calibration: Count
    test: Count
    # Beside an estimator set on `design.grid`: training simulations off the grid, and test simulations on it.
    continuous: Count = 0
    nodes: Count = 0
    mocks: Count = 0  # simulated at each point of `design.mocks` in turn


class Calibration(Settings):
    draws: int = Field(1000, ge=100, le=100_000)
    correct: bool = True
    # Into how many folds a small training set is split for cross-validation; 0 disables it.
    folds: Annotated[int, Added(edition=3, before=0), Field(ge=0, le=20)] = 5
    # For an estimator kind, other samplers to try on the first test simulations.
    cross_check: dict[str, list[Literal["emcee", "nuts", "smc"]]] = {}
    cross_check_rows: int = Field(2, ge=1, le=1000)

    @field_validator("folds")
    @classmethod
    def _validate_fold_count(cls, folds: int) -> int:
        if 0 < folds < MIN_FOLDS:
            raise ValueError(f"each fit would omit too much of the training set; allowed: 0, or {MIN_FOLDS} or more")
        return folds


class Campaign(Settings):
    """What to compare on the same simulations.

    In an estimator's table, a list given for a single-valued setting stands for one estimator a value. `compressors`
    are further [compressor] tables, and each entry of `observing` changes tables that describe the observation.
    """

    estimators: list[SerializeAsAny[Estimator]] = Field([], max_length=MAX_ESTIMATORS)
    seeds: list[Seed] = Field([], max_length=1000)
    compressors: Annotated[list[dict[str, Any]], Added(edition=2, before=[]), Field(max_length=30)] = []
    observing: Annotated[list[dict[str, Any]], Added(edition=2, before=[]), Field(max_length=30)] = []

    @field_validator("estimators", mode="before")
    @classmethod
    def _one_for_each_value(cls, tables: Any) -> Any:
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            return tables
        kinds = [part_class("estimator", table) for table in tables]
        count = sum(map(_count, tables, kinds))
        if count > MAX_ESTIMATORS:
            raise ValueError(f"they multiply out to {count:,} estimators; allowed: up to {MAX_ESTIMATORS:,}")
        return [kind.model_validate(one) for table, kind in zip(tables, kinds) for one in _expand(table, kind)]


def _nested_kind(kind: type[Settings], key: str, value: Any) -> type[Settings] | None:
    holds = kind.model_fields[key].annotation if key in kind.model_fields else None
    return holds if isinstance(value, dict) and isinstance(holds, type) and issubclass(holds, Settings) else None


def _choices(kind: type[Settings], key: str, value: Any) -> list[Any]:
    """The values that one setting takes in turn."""
    if nested := _nested_kind(kind, key, value):
        return _expand(value, nested)
    holds_list = key in kind.model_fields and typing.get_origin(kind.model_fields[key].annotation) is list
    return value if isinstance(value, list) and value and (not holds_list or isinstance(value[0], list)) else [value]


def _count(table: dict[str, Any], kind: type[Settings]) -> int:
    """How many tables `_expand` would give, without making them."""
    return math.prod(
        _count(value, nested) if (nested := _nested_kind(kind, key, value)) else len(_choices(kind, key, value))
        for key, value in table.items()
    )


def _expand(table: dict[str, Any], kind: type[Settings]) -> list[dict[str, Any]]:
    choices = [_choices(kind, key, value) for key, value in table.items()]
    return [dict(zip(table, values)) for values in itertools.product(*choices)]


def _inferred_count(tables: Mapping[str, Any]) -> int:
    """How many parameters get a posterior, by tables that may not have been checked yet."""
    prior, targets = tables.get("prior"), tables.get("targets")
    entries = prior.items() if isinstance(prior, dict) else ()
    free = [name for name, entry in entries if isinstance(entry, list | dict) and "fixed" not in entry]
    return sum(name in targets for name in free) or len(free) if isinstance(targets, list) else len(free)


def default_kind(
    section: str, simulator: Simulator | type[Simulator], tables: Mapping[str, Any], direct: bool = False
) -> str | None:
    """The kind of a part whose table names none. The simulator has no default.

    `tables` are the config's others, and `direct` says whether the estimator makes its own draws.
    """
    sampler = "grid" if _inferred_count(tables) <= MAX_GRID_PARAMETERS else "smc"
    if direct and current_edition.get() != FIRST_EDITION:
        sampler = "direct"
    return {
        "compressor": simulator.default_compressor(tables),
        "estimator": "npe" if tables.get("prior_likelihoods") else simulator.default_estimator,
        "posterior": sampler,
    }.get(section)
