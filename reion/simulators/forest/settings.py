"""The settings of the simulator kind `forest`."""

import operator
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from hpc.settings import Added, Changed, Settings
from reion.cosmology.background import Cosmology
from reion.simulators.base import Simulator
from reion.simulators.forest.skewers import Gas
from reion.simulators.forest.sources import Sources
from reion.simulators.forest.survey import Survey

MAX_NODE_SPACING = 0.38  # in ln λ
FIXED_SPAN = 1.1
FOR_BOTH_SUMMARIES = ("redshift", "redshift_width", "continuum_error")  # of a survey's settings


class Background(Settings):
    """The box in which the fluctuating UV background is solved."""

    box_mpc: float = Field(512.0, ge=32, le=4096)
    cells: int = Field(128, ge=16, le=512)
    realisations: int = Field(4, ge=1, le=1000)  # in each pool
    mfp_nodes: Annotated[int | None, Changed(edition=2, before=8), Field(ge=2, le=200)] = None
    interpolation: Annotated[Literal["cubic", "linear"], Added(edition=2, before="linear")] = "cubic"
    cell_mean: Annotated[bool, Added(edition=2, before=False)] = True
    sources: Sources = Sources()

    def nodes(self, shortest: float, longest: float) -> np.ndarray:
        """The mean free paths at which Γ is solved, in cMpc; by default, as many as the range needs."""
        if shortest == longest:  # a fixed mean free path still needs nodes around it
            shortest, longest = shortest / FIXED_SPAN, longest * FIXED_SPAN
        needed = max(3, 1 + int(np.ceil(np.log(longest / shortest) / MAX_NODE_SPACING)))
        return np.geomspace(shortest, longest, self.mfp_nodes or needed)


class ForestSettings(Simulator):
    """The survey, the gas and the UV background."""

    summary: Annotated[Literal["autocorrelation", "tau_eff"], Added(edition=2, before="autocorrelation")] = (
        "autocorrelation"
    )
    stretches: Annotated[str, Added(edition=2, before="")] = ""  # for τ_eff: a sample other than the published one
    stretch_mpc_over_h: Annotated[float, Added(edition=2, before=50.0), Field(ge=5, le=200)] = 50.0
    survey: Survey = Survey()
    quasars: str = ""  # a catalogue of spectra, whose masks, noise and path lengths the mocks copy
    own_resolutions: Annotated[bool, Added(edition=2, before=False)] = True  # each sightline has its quasar's R
    # For names and units in the user's files that are not understood; they hold for `infer` too.
    map: Annotated[dict[str, str], Added(edition=2, before={})] = Field({})
    drop: Annotated[list[str], Added(edition=2, before=[])] = Field([])
    gas: Gas = Gas()
    skewers: int = Field(4096, ge=16, le=10**6)  # built-in ones in each pool
    skewer_file: str = ""
    background: Background = Background()
    cosmology: Cosmology = Cosmology()

    path_settings = ("quasars", "skewer_file", "stretches")

    @model_validator(mode="after")
    def _has_enough_skewers(self) -> Self:
        if self.skewers < 2 * self.survey.sightlines:
            raise ValueError(f"skewers = {self.skewers} must be at least twice survey.sightlines")
        return self

    @model_validator(mode="after")
    def _suits_the_summary(self) -> Self:
        """Settings of the other summary would be ignored."""
        idle = ["stretches", "stretch_mpc_over_h"]
        if self.summary == "tau_eff":
            idle = ["quasars", *(f"survey.{name}" for name in Survey.model_fields if name not in FOR_BOTH_SUMMARIES)]
        for name in idle:
            read = operator.attrgetter(name)
            if read(self) != read(type(self).model_construct(kind=self.kind)):
                raise ValueError(f'{name} has no effect with summary = "{self.summary}"')
        return self
