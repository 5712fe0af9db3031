"""Spherically symmetric filters of periodic boxes, by small matrix products.

In a basis of sines and cosines such a filter multiplies each coefficient by a real number. With the basis ordered by
frequency, a smooth field fills only one corner of the cube of coefficients, so three matrix products on that corner
beat a full FFT.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

SHARP_K = 0.413566994  # the filter keeps SHARP_K · kR ≤ 1
MIN_CELLS_FOR_ONEDNN = 48  # a side; it takes longer to start a product
# On AMD's processors oneDNN's product is twice as fast as `@`, and on Intel's it is slower.
USES_ONEDNN = torch.backends.mkldnn.is_available() and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


class RealFourierBasis:
    """The orthonormal sines and cosines of a box with `cells` cells a side.

    Attributes:
        frequency: (n,) the whole number of waves across the box, for each place along an axis of the coefficients.
    """

    def __init__(self, cells: int, device: torch.device) -> None:
        order = np.arange(cells)
        self.frequency = (order + 1) // 2
        phase = 2 * np.pi * self.frequency[:, None] * order / cells
        waves = np.where((order % 2 == 0)[:, None] & (order > 0)[:, None], np.sin(phase), np.cos(phase))
        waves /= np.linalg.norm(waves, axis=1, keepdims=True)
        self.waves = torch.tensor(waves, dtype=torch.float32, device=device)
        self._syntheses: dict[tuple[int, int], Tensor] = {}

    def coefficients(self, fields: Tensor) -> Tensor:
        """Expand fields (..., n, n, n). The first coefficient is n^(3/2) times the mean."""
        return _on_each_axis(self.waves, fields)

    def fields(self, corner: Tensor, stride: int = 1) -> Tensor:
        """Return the fields, at every stride-th cell, whose only coefficients are the first (..., m, m, m)."""
        if (key := (corner.shape[-1], stride)) not in self._syntheses:
            self._syntheses[key] = self.waves[: corner.shape[-1], ::stride].T.contiguous()
        return _on_each_axis(self._syntheses[key], corner)


class SharpKFilters(RealFourierBasis):
    """Smooths boxes with a sharp-k filter at each of some `radii`, in Mpc."""

    def __init__(self, cells: int, box_mpc: float, radii: np.ndarray, device: torch.device) -> None:
        super().__init__(cells, device)
        self.masks = []
        for highest in box_mpc / (2 * np.pi * SHARP_K * radii):
            squares = self.frequency[self.frequency <= highest] ** 2
            kept = squares[:, None, None] + squares[:, None] + squares <= highest**2
            self.masks.append(torch.tensor(kept, dtype=torch.float32, device=device))
        self._stacked_masks: dict[int, Tensor] = {}  # by the number of the first

    def __call__(self, fields: Tensor) -> Iterator[Tensor]:
        """Yield periodic fields (..., n, n, n), smoothed at each radius in turn."""
        coefficients = self.coefficients(fields)
        for radius in range(len(self.masks)):
            yield self.smoothed(coefficients, radius)

    def kept_by_each(self, coefficients: Tensor, radii: range) -> Tensor:
        """Return the corner (radii, m, m, m) of one field's coefficients that each of these filters lets through."""
        m = len(self.masks[radii[0]])
        if len(self._stacked_masks.get(radii[0], ())) < len(radii):
            padded = [functional.pad(self.masks[radius], [0, m - len(self.masks[radius])] * 3) for radius in radii]
            self._stacked_masks[radii[0]] = torch.stack(padded)
        return coefficients[:m, :m, :m] * self._stacked_masks[radii[0]][: len(radii)]

    def smoothed(self, coefficients: Tensor, radius: int, stride: int = 1) -> Tensor:
        """Return the fields of some coefficients, smoothed by the filter with this number, at every stride-th cell."""
        m = len(self.masks[radius])
        return self.fields(coefficients[..., :m, :m, :m] * self.masks[radius], stride)


def _on_each_axis(matrix: Tensor, cubes: Tensor) -> Tensor:
    """Apply an (n, m) matrix along each of the last three axes."""
    n, m = matrix.shape
    if not (USES_ONEDNN and cubes.is_cpu) or n < MIN_CELLS_FOR_ONEDNN:
        planes = matrix @ (cubes @ matrix.T)
        return (matrix @ planes.view(-1, m, n * n)).view(*cubes.shape[:-3], n, n, n)
    if cubes.ndim > 3:
        each = [_on_each_axis(matrix, cube) for cube in cubes]
        return torch.stack(each) if len(each) > 1 else each[0][None]
    # Each product moves the last axis to the front.
    for _ in range(3):
        cubes = torch.ops.mkldnn._linear_pointwise(matrix, cubes.reshape(-1, m), None, "none", [], "")
    return cubes.view(n, n, n)
