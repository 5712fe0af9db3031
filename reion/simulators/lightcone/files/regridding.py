"""From images that are even in angle, at any frequencies, to a lightcone's comoving cells.

Both steps keep every wave that the cells can hold and drop the rest. So they smooth nothing, and white noise stays
white, as in the simulations; linear interpolation or averaging would do neither.
"""

import functools

import numpy as np

from reion.cosmology.fields import frequencies

MARGIN, FADING_CELLS = 18, 14  # in cells, on each side of the field
MIN_FADING_CELLS = 3  # along the line of sight
# At an end with no room to fade, the fit needs nodes beyond the cube, though they are poorly determined.
OUTER_NODES, MIN_SINGULAR_VALUE = 10, 0.03


@functools.lru_cache(1)  # the two axes of a square image have the same transform
def sky_transform(pixels: int, centre: float, pixels_per_cell: float, cells: int) -> tuple[slice, np.ndarray]:
    """Return the pixels that one axis of a field needs, and the matrix (cells + 2 MARGIN, pixels) that gives its modes.

    The field's cell number cells // 2 lies at the pixel `centre`. The image is faded out over a margin around the
    field, which makes it periodic; where the margin lies beyond the image, that is mirrored.
    """
    padded, first_cell = cells + 2 * MARGIN, centre - (cells // 2 + MARGIN) * pixels_per_cell
    wanted = np.arange(np.ceil(first_cell), first_cell + (padded - 1) * pixels_per_cell).astype(int)
    place = (wanted - first_cell) / pixels_per_cell
    fading = np.sin(np.pi / 2 * (np.minimum(place, padded - 1 - place) / FADING_CELLS).clip(0, 1)) ** 2
    waves = np.exp(-2j * np.pi * frequencies(padded)[:, None] * place / padded) * fading / (padded * pixels_per_cell)
    folded = wanted % (2 * pixels)
    source = np.minimum(folded, 2 * pixels - 1 - folded)
    matrix = np.zeros((np.ptp(source) + 1, padded), np.complex64)
    np.add.at(matrix, source - source.min(), waves.T.astype(np.complex64))
    return slice(source.min(), source.max() + 1), matrix.T


def line_of_sight_weights(depths: np.ndarray, slices: int) -> np.ndarray:
    """Return the matrix (slices, channels) that fits a sum of sinc functions to channels at these depths, in cells.

    >>> depths = np.arange(-10, 30, 0.4)
    >>> fitted = line_of_sight_weights(depths, 20) @ np.cos(2 * depths)
    >>> bool(np.abs(fitted - np.cos(2 * np.arange(20))).max() < 0.02)
    True
    """
    fading, outer_nodes = np.ones_like(depths), []
    for beyond in (-depths, depths - (slices - 1)):  # an abrupt end would ring through all slices
        can_fade = beyond.max() > MIN_FADING_CELLS
        if can_fade:
            fading *= np.cos(np.pi / 2 * beyond.clip(min=0) / beyond.max()) ** 2
        outer_nodes.append(0 if can_fade else OUTER_NODES)
    nodes = np.arange(round(depths.min()) - outer_nodes[0], round(depths.max()) + outer_nodes[1] + 1)
    root_widths = np.sqrt(np.abs(np.gradient(depths)))
    basis = np.sinc(depths[:, None] - nodes) * root_widths[:, None]
    return (np.linalg.pinv(basis, rcond=MIN_SINGULAR_VALUE) * root_widths * fading)[-nodes[0] :][:slices]
