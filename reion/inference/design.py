"""Where in the prior's unit cube each set's simulations lie, and which of them share a realisation."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from hpc.settings import Settings
from hpc.streams import stream

TRAINING_SETS = ("compressor", "estimator", "continuous")
TEST_SETS = ("test", "nodes")
SETS = (*TRAINING_SETS, "calibration", *TEST_SETS, "mocks")
GRID_SETS = ("estimator", "nodes")


class Sharing(Settings):
    """How many parameter sets share one realisation, in each training set. The held-out sets never share."""

    compressor: int = Field(1, ge=1, le=1024)
    estimator: int = Field(1, ge=1, le=1024)


class Design(Settings):
    """The [design] table, which says at which parameters to simulate.

    Attributes:
        share: how many simulations share one realisation, such as a density field.
        grid: the number of nodes along each parameter, if the estimator's set lies on a regular grid of quantiles.
        mocks: named parameter values at which to simulate mock observations, each on several realisations.
        summaries_only: the sets of which only the summaries are stored, and not the simulated data.
    """

    share: Sharing = Sharing()
    grid: list[Annotated[int, Field(ge=2, le=10_000)]] = []
    mocks: dict[str, list[float]] = {}
    summaries_only: list[Literal["estimator", "calibration", "test"]] = []

    def of_set(self, name: str) -> dict[str, Any]:
        """Return the settings that decide the parameters of one set's simulations."""
        if name == "mocks":
            return {"points": list(self.mocks.values())}
        return {"share": getattr(self.share, name, 1), "grid": self.grid if name in GRID_SETS else []}

    def points(self, seed: int, name: str, blocks: list[int], dimensions: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the points (N, d) and the realisations (N,) of the set `name`.

        `blocks` are the numbers of simulations by which the set has grown; adding one leaves earlier simulations as
        they were. A realisation is named by the index of its first simulation.
        """
        indices = np.arange(sum(blocks))
        share = getattr(self.share, name, 1)
        if name in GRID_SETS and self.grid:
            return grid_nodes(self.grid, stream(seed, name, "nodes"), len(indices)), indices - indices % share
        if name not in TRAINING_SETS:
            return stream(seed, name, "prior").random((len(indices), dimensions)), indices
        points, groups, start = [], [], 0
        for block, size in enumerate(blocks):
            rng = stream(seed, name, "block", block)
            for count, members in ((size // share, share), (1, size % share)):
                points.append(sliced_latin_hypercube(count, members, dimensions, rng))
            groups.append(start + np.arange(size) // share * share)
            start += size
        return np.concatenate(points), np.concatenate(groups)


def sliced_latin_hypercube(groups: int, members: int, dimensions: int, rng: np.random.Generator) -> np.ndarray:
    """Draw a Latin hypercube in which each group of `members` consecutive points is one too (Qian 2012).

    >>> points = sliced_latin_hypercube(3, 2, 1, np.random.default_rng(0))
    >>> np.sort(6 * points.ravel()).astype(int)
    array([0, 1, 2, 3, 4, 5])
    """
    strata = np.arange(groups * members).reshape(members, groups).T
    strata = rng.permuted(rng.permuted(np.repeat(strata[..., None], dimensions, -1), axis=0), axis=1)
    return ((strata + rng.random(strata.shape)) / max(1, groups * members)).reshape(-1, dimensions)


def grid_nodes(counts: list[int], rng: np.random.Generator, size: int) -> np.ndarray:
    """Return `size` points that cycle through the centres of a regular grid's cells, in a shuffled order.

    No node is on the prior's edge, where a true value would lie outside every credible interval.
    """
    axes = np.meshgrid(*((np.arange(count) + 0.5) / count for count in counts), indexing="ij")
    nodes = rng.permutation(np.stack(axes, -1).reshape(-1, len(counts)))
    return nodes[np.arange(size) % len(nodes)]
