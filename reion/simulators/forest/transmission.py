"""The transmitted flux along sightlines that are drawn from a pool of skewers and UV backgrounds."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.interpolate import CubicSpline

from hpc.errors import BadInput

STEPS_BETWEEN_NODES = 4  # entries in the table of the mean flux, for each interval between nodes
LOG_STEP = 0.02  # the bin width in the histograms of ln τ and ln Γ
MAX_SAMPLES = 2**20
LOG_SCALES = np.arange(-16, 16, 0.1)  # the values of ln A that are tabulated
ONE_NODE = np.ones(1)


class Pool(NamedTuple):
    """What sightlines are drawn from.

    Attributes:
        skewers: the optical depth τ (N, pixels) under a uniform background; for G thermal nodes, ln τ (G, N, pixels).
        pixel_kms: the skewers' pixel.
        backgrounds: ln Γ as (columns, nodes, cells), where a column is a line of cells through a periodic box.
        mfps: the rising values of λ (nodes,) at which Γ was solved.
        cell_kms: the size of a background's cell, as a velocity.
        cubic: between nodes, ln Γ is a cubic spline in ln λ. If false, it is a straight line.
    """

    skewers: np.ndarray
    pixel_kms: float
    backgrounds: np.ndarray
    mfps: np.ndarray
    cell_kms: float
    cubic: bool = True


class Transmission:
    """Draws sightlines of so many of the pool's `pixels`, for a given mean free path λ and mean flux.

    The flux is F = exp(−A τ / Γ). The factor A gives the requested mean flux to the whole pool and not to each mock, so
    that mocks keep their cosmic variance. In the methods, `thermal` holds the weights (G,) of the thermal nodes.
    """

    def __init__(self, pool: Pool, pixels: int) -> None:
        self.windows = sliding_window_view(pool.skewers, pixels, -1)
        self.backgrounds, self.log_mfps = pool.backgrounds, np.log(pool.mfps)
        self.node_weights = CubicSpline(self.log_mfps, np.eye(len(pool.mfps))) if pool.cubic else None
        position = np.arange(pixels) * pool.pixel_kms / pool.cell_kms
        self.cells = np.arange(int(position[-1]) + 2)
        self.cells_to_pixels = np.maximum(1 - np.abs(position - self.cells[:, None]), 0).astype(np.float32)
        self._tabulate_mean_flux(pool.skewers)

    def _log_gamma_at_nodes(self, columns: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Return ln Γ in some cells, with the nodes along the last axis."""
        return self.backgrounds[columns, :, cells].astype(np.float32)

    def _inverse_gamma(self, at_nodes: np.ndarray, log_mfp: float) -> np.ndarray:
        """Return 1 / Γ at one value of ln λ, interpolated between the nodes."""
        if self.node_weights is not None:
            return np.exp(at_nodes @ -self.node_weights(log_mfp).astype(np.float32))
        position = float(np.interp(log_mfp, self.log_mfps, np.arange(len(self.log_mfps))))
        node = min(int(position), len(self.log_mfps) - 2)
        below, above = at_nodes[..., node], at_nodes[..., node + 1]
        return np.exp((below - above) * (position - node) - below)

    def _tabulate_mean_flux(self, skewers: np.ndarray) -> None:
        """Tabulate ln A against the mean flux, for a grid of λ and each thermal node.

        τ and Γ are independent, so the distribution of ln τ/Γ is the convolution of their two histograms.
        """

        def histogram(values: np.ndarray, weights: np.ndarray | None = None) -> tuple[int, np.ndarray]:
            """Return the index of the first bin of ln(values), and the fraction in each bin."""
            bins = np.rint(np.log(values.ravel()) / LOG_STEP).astype(int)
            counts = np.bincount(bins - bins.min(), weights)
            return bins.min(), counts / counts.sum()

        # Fewer sightlines cross the ends of a skewer.
        crossings = np.convolve(np.ones(self.windows.shape[-2]), np.ones(self.windows.shape[-1]))
        stride = max(1, skewers.shape[-2] * skewers.shape[-1] // (4 * MAX_SAMPLES))
        sampled = skewers[None, :, ::stride] if skewers.ndim == 2 else np.exp(skewers[..., ::stride], dtype=np.float32)
        of_depths = [histogram(depths, np.tile(crossings[::stride], len(depths))) for depths in sampled]
        count, nodes, cells = self.backgrounds.shape
        # Neighbouring columns are alike, so a lattice of them stands for all far better than a random pick.
        columns = np.arange(0, count, max(1, count * cells // MAX_SAMPLES - 1) | 1)[:, None]
        between = np.random.default_rng(0).random((len(columns), cells), np.float32)
        self.table_log_mfps = np.linspace(self.log_mfps[0], self.log_mfps[-1], STEPS_BETWEEN_NODES * (nodes - 1) + 1)
        self.table, at_nodes = [], self._log_gamma_at_nodes(columns, np.arange(cells))
        for log_mfp in self.table_log_mfps:
            inverse = self._inverse_gamma(at_nodes, log_mfp)
            first_gamma, gamma_histogram = histogram(inverse + between * (np.roll(inverse, -1, 1) - inverse))
            self.table.append(
                [_log_scale_for(first + first_gamma, np.convolve(own, gamma_histogram)) for first, own in of_depths]
            )

    def tau_scale(self, log_mfp: float, mean_flux: float | np.ndarray, thermal: np.ndarray = ONE_NODE) -> np.ndarray:
        """Return the factor A by which optical depths are multiplied to give each mean flux."""
        position = float(np.interp(log_mfp, self.table_log_mfps, np.arange(len(self.table))))
        node = min(int(position), len(self.table) - 2)
        below, above = (
            np.tensordot(thermal, [spline(-np.log(mean_flux)) for spline in self.table[n]], 1) for n in (node, node + 1)
        )
        if np.isnan(below + above).any():
            raise BadInput(f"no rescaling of these skewers gives a mean flux of {np.min(mean_flux):g}")
        return np.exp(below + (above - below) * (position - node)).astype(np.float32)

    def transmitted(
        self, count: int, mfp: float, mean_flux: float | np.ndarray, rng: np.random.Generator, thermal: np.ndarray
    ) -> np.ndarray:
        """Draw the flux (count, pixels). The mean flux is one number, or (count, cells) along each sightline."""
        log_mfp, (skewer_count, start_count, _) = np.log(mfp), self.windows.shape[-3:]
        skewers = rng.choice(skewer_count, count, replace=False)
        limits = [[start_count], [self.backgrounds.shape[0]], [self.backgrounds.shape[2]]]
        starts, columns, first_cells = rng.integers(limits, size=(3, count))
        cells = (first_cells[:, None] + self.cells) % self.backgrounds.shape[2]
        at_nodes = self._log_gamma_at_nodes(columns[:, None], cells)
        opacity = self._inverse_gamma(at_nodes, log_mfp) * -self.tau_scale(log_mfp, mean_flux, thermal)
        depth = torch.from_numpy(self.windows[..., skewers, starts, :]).float()
        if depth.ndim == 3:
            depth = torch.tensordot(torch.from_numpy(thermal).float(), depth, 1).exp_()
        depth *= torch.from_numpy(opacity @ self.cells_to_pixels)
        # Without the clamp, values near underflow make the exponential and all that follows many times slower.
        return depth.clamp_(min=-30).exp_().numpy()


def _log_scale_for(first_bin: int, fractions: np.ndarray) -> CubicSpline:
    """Return ln A as a function of −ln ⟨F⟩, from the histogram of ln τ/Γ."""
    depth = np.exp(LOG_STEP * (first_bin + np.arange(len(fractions))) + LOG_SCALES[:, None])
    flux = np.exp(-np.minimum(depth, 50)) @ fractions
    useful = (flux > 1e-6) & (flux < 0.99)
    return CubicSpline(-np.log(flux[useful]), LOG_SCALES[useful], extrapolate=False)
