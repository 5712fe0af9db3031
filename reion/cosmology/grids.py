"""Grids: the constants of those on which 21cmFAST evolves and smooths fields, and interpolation on any."""

import numpy as np

REFINEMENT = 3  # fine cells of the initial conditions along one coarse cell
SPHERE_PER_CUBE = 0.620350491  # the radius of a sphere of unit volume


def linear_weights(points: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Return the weights (..., G) that interpolate linearly from a rising grid (G,) to points (...).

    >>> linear_weights(np.array([0.25, 9.0]), np.array([0.0, 1.0, 2.0])).tolist()
    [[0.75, 0.25, 0.0], [0.0, 0.0, 1.0]]
    """
    places = np.arange(len(grid))
    return np.maximum(0, 1 - np.abs(np.interp(points, grid, places)[..., None] - places))
