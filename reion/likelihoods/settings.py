"""The [likelihoods] table."""

from typing import Self

from pydantic import model_validator

from hpc.settings import Settings
from reion.inference.rounds.terms import Term
from reion.likelihoods.base import Measurements, Predictor
from reion.likelihoods.luminosity_function import LuminosityFunction
from reion.likelihoods.neutral_fraction import NeutralFraction
from reion.likelihoods.optical_depth import OpticalDepth
from reion.likelihoods.power_limits import PowerLimits


class Likelihoods(Settings):
    """Each table that is present switches on one likelihood. `function` is the user's own, as "file.py:name"."""

    luminosity_function: LuminosityFunction | None = None
    tau: OpticalDepth | None = None
    neutral_fraction: NeutralFraction | None = None
    power_limits: PowerLimits | None = None
    function: str | None = None

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if not any(value for _, value in self):
            raise ValueError(f"tau, or another of {', '.join(type(self).model_fields)}, is required")
        return self

    def terms(self, predictor: Predictor, section: str = "likelihoods") -> dict[str, Term]:
        """Read the tables, and check that the simulator can predict them. Messages name this `section`."""
        terms: dict[str, Term] = {}
        for name, settings in self:
            if isinstance(settings, Measurements):
                terms |= settings.build_terms(name, section, predictor)
        return terms
