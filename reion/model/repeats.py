"""The check that a joint posterior counts no observation twice."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from hpc.errors import BadInput
from reion.inference.calibration.novelty import Novelty

# In units of the scatter between simulations. It covers a copy that was rounded to float32 or written as text.
MAX_COPY_DISTANCE = 1e-3
MAX_FALSE_POSITIVE_RATE = 1e-6
MIN_DUPLICATE_FRACTION = 0.05  # of the simulations, above which integer data are taken to coincide by chance


def create_repeat_error(first_name: str, second_name: str) -> BadInput:
    return BadInput(
        f"{second_name} repeats {first_name}. A joint posterior needs independent observations, "
        "and would be too narrow if one were counted twice; remove the copy"
    )


def validate_distinct_observations(stack: Any, statistics: np.ndarray, novelty: Novelty, names: Sequence[str]) -> None:
    """Raise BadInput if two observations of `stack` (N, *shape) are equal up to rounding.

    They are compared by their `statistics` (N, m), in which `novelty` knows the scatter of independent observations.
    """
    whitened = (statistics - novelty.mean) @ novelty.matrix
    indices = np.flatnonzero(np.isfinite(whitened).all(1))
    if len(indices) < 2:
        return
    # Two independent observations lie within ε of each other in m dimensions with a probability of about ε^m.
    dimension_count = np.clip(np.linalg.matrix_rank(novelty.references), 1, stack[:1].size)
    pair_count = len(indices) * (len(indices) - 1) / 2
    tolerance = min(MAX_COPY_DISTANCE, (MAX_FALSE_POSITIVE_RATE / pair_count) ** (1 / dimension_count))
    tree = KDTree(whitened[indices])
    distances, neighbours = tree.query(tree.data, k=2, p=np.inf, distance_upper_bound=tolerance)
    for row in np.flatnonzero(np.isfinite(distances[:, 1])):
        other_row = next(neighbour for neighbour in neighbours[row] if neighbour != row)
        first_index, second_index = sorted(indices[[row, other_row]])
        if not _can_coincide(stack[first_index : first_index + 1], novelty):
            raise create_repeat_error(names[first_index], names[second_index])


def _can_coincide(observation: np.ndarray, novelty: Novelty) -> bool:
    """Return whether `observation` consists of counts, of a kind that the simulations themselves repeat."""
    if (observation != np.round(observation)).any():
        return False
    unique_count = len(np.unique(novelty.references.astype(np.float32), axis=0))
    return unique_count < (1 - MIN_DUPLICATE_FRACTION) * len(novelty.references)
