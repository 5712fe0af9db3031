"""The distribution of τ_eff = −ln ⟨F⟩ over stretches of the forest, measured by the same code for mocks and for data.

A stretch whose flux is under twice its error is a non-detection, and counts at that limit.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpc.errors import BadInput
from hpc.progress import say
from hpc.store import Rows
from reion.io.measurement_errors import KIND_ALIASES
from reion.io.measurements import Table
from reion.simulators.forest.instrument import LIGHT_KMS
from reion.simulators.forest.mean_flux import depth_ratio
from reion.simulators.forest.survey import Survey
from reion.simulators.forest.transmission import ONE_NODE, Pool, Transmission

PUBLISHED_NAME = "bosman2018"
PUBLISHED = Path(__file__).parent / "data" / f"{PUBLISHED_NAME}.csv"
COLUMNS = {"z": ("zs", "redshift"), "flux": ("mean_flux",), "flux_err": ("sigma", "err", "error"), "kind": ()}
DETECTION_SIGMAS = 2.0
RANK_BINS = 8
MIN_STRETCHES, MAX_STRETCHES = 2 * RANK_BINS, 2000
MAX_FLUX = 2.0
REDSHIFT_TOLERANCE, ERROR_TOLERANCE = 0.005, 0.05  # by which an observation may differ from the model's sample
STATISTICS = [
    *(f"τ_eff in part {part + 1} of {RANK_BINS} by rank" for part in range(RANK_BINS)),
    "the largest τ_eff",
    "the share of non-detections",
    "the mean τ_eff of the less noisy half",
    "the spread of τ_eff in the less noisy half",
]


class Stretches(NamedTuple):
    """A sample in one bin of redshift, with the mean transmitted flux of each stretch and its error; all (N,)."""

    z: np.ndarray
    error: np.ndarray
    flux: np.ndarray

    @classmethod
    def read(cls, source: Any, survey: Survey, **table_options: Any) -> Stretches:
        """Return those of a table's stretches that lie in the survey's window, by rising redshift.

        `source` and `table_options` are as for `Table`. The source "" is the published sample.
        """
        is_published = isinstance(source, str) and not source
        table = Table(str(PUBLISHED) if is_published else source, COLUMNS, "x", **table_options)
        z, flux, error = (
            table.numbers("z"),
            table.numbers("flux"),
            table.numbers("flux_err", like="flux", positive=True),
        )
        table.require(np.abs(flux) < MAX_FLUX, "flux", "a fraction of the continuum")
        is_limit = table.words("kind", ("measurement", "upper"), KIND_ALIASES) == "upper"
        table.require(~is_limit | (flux <= 1.05 * DETECTION_SIGMAS * error), "flux", "at most 2 flux_err for a limit")
        low, high = (np.round(survey.redshift + side * survey.redshift_width / 2, 9) for side in (-1, 1))
        inside = np.flatnonzero((low <= z) & (z < high))
        if not MIN_STRETCHES <= len(inside) <= MAX_STRETCHES:
            raise BadInput(
                f"{table.origin} has {len(inside)} stretches at z = {low:g}-{high:g}; allowed: {MIN_STRETCHES} to "
                f"{MAX_STRETCHES:,}. Change simulator.survey.redshift or its redshift_width"
            )
        say(f"{len(inside)} of the {len(z)} stretches in {Path(table.origin).name} are at z = {low:g}-{high:g}")
        order = inside[np.lexsort((error[inside], z[inside]))]
        return cls(z[order], error[order], np.where(is_limit, 0, flux)[order])

    def axes(self) -> Rows:
        """Return what a model keeps of the sample that it was trained for."""
        return {"stretch_redshifts": self.z, "stretch_errors": self.error}

    def require_like(self, axes: Rows, origin: str) -> None:
        """Refuse a sample whose redshifts or errors are not those that a model was trained for."""
        z, error = axes["stretch_redshifts"], axes["stretch_errors"]
        if len(z) != len(self.z):
            problem = f"{len(self.z)} stretches in the model's window, and not {len(z)}"
        elif np.abs(self.z - z).max() > REDSHIFT_TOLERANCE:
            problem = "stretches at other redshifts"
        elif np.abs(np.sort(self.error) / np.sort(error) - 1).max() > ERROR_TOLERANCE:
            problem = "other errors"
        else:
            return
        raise BadInput(f"{origin} has {problem}; train a model with simulator.stretches set to this table")

    def statistics(self, redshift: float) -> np.ndarray:
        """Return the STATISTICS, with each τ_eff scaled to this redshift by the measured trend."""
        limit = DETECTION_SIGMAS * self.error
        depth = -np.log(np.maximum(self.flux, limit)) / depth_ratio(self.z, redshift)
        by_rank = [part.mean() for part in np.array_split(np.sort(depth), RANK_BINS)]
        deeper = depth[self.error <= np.median(self.error)]
        return np.array([*by_rank, depth.max(), (self.flux < limit).mean(), deeper.mean(), deeper.std()])


class MockStretches(Transmission):
    """Draws mocks of a real sample: each stretch keeps its error, and its redshift, which changes along it."""

    def __init__(self, survey: Survey, sample: Stretches, pixels: int, pool: Pool) -> None:
        super().__init__(pool, pixels)
        self.survey, self.sample = survey, sample
        velocity = self.cells * pool.cell_kms - pixels * pool.pixel_kms / 2
        self.depth_ratio = depth_ratio((1 + sample.z[:, None]) * np.exp(velocity / LIGHT_KMS) - 1, survey.redshift)

    def measured(
        self, mfp: float, mean_flux: float, rng: np.random.Generator, thermal: np.ndarray = ONE_NODE
    ) -> Stretches:
        """Draw one sample. `mean_flux` is that at the survey's own redshift."""
        count = len(self.sample.z)
        flux = self.transmitted(count, mfp, mean_flux**self.depth_ratio, rng, thermal).mean(1)
        continuum, noise = rng.standard_normal((2, count))
        return self.sample._replace(
            flux=flux * (1 + self.survey.continuum_error * continuum) + self.sample.error * noise
        )

    def mock(
        self, mfp: float, mean_flux: float, rng: np.random.Generator, thermal: np.ndarray = ONE_NODE
    ) -> np.ndarray:
        return self.measured(mfp, mean_flux, rng, thermal).statistics(self.survey.redshift)
