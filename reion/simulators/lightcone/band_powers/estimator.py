"""Measuring band powers in a lightcone.

With the taper w along the line of sight, P = V |(w δT)_k|² / ⟨w²⟩ in mK² Mpc³, averaged over the modes of a bin. Modes
with k⊥ = 0 are left out, as an interferometer lacks them.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft, signal

from reion.cosmology.fields import frequencies
from reion.io.row_format import DataFormat
from reion.simulators.lightcone.band_powers.bins import Bins
from reion.simulators.lightcone.geometry import Geometry
from reion.simulators.lightcone.power import copies

UNIT = "mK2 Mpc3"
MIN_SLICES = 4


class _Band(NamedTuple):
    slices: slice
    taper: np.ndarray  # with ⟨w²⟩ = 1
    bin_of_mode: np.ndarray  # for each entry of the real transform, flattened
    copies: np.ndarray  # the modes that each entry stands for; 0 outside the bins


class BandPowers:
    """The estimator for one geometry. It raises ValueError, starting with a key of `bins`, if that lacks the bins.

    Attributes:
        modes: (bands, ...) the number of modes in each bin, with k and −k counted as two.
        independent_modes: the same shape; the inverse of the relative variance of a Gaussian field's band power.
        area_deg2: (bands,) the box's area on the sky.
    """

    def __init__(self, bins: Bins, geometry: Geometry) -> None:
        self.bins, self.geometry, self.edges = bins, geometry, bins.edges(geometry.cosmology.h)
        for name, edges in self.edges.items():
            if edges[-1] > (nyquist := np.pi / geometry.cell_mpc):
                raise ValueError(
                    f"{name} reaches {edges[-1]:.3g}/Mpc, but cells of {geometry.cell_mpc:.3g} Mpc end at "
                    f"{nyquist:.3g}/Mpc; use more cells"
                )
        self.bands = [self._band(*ends) for ends in bins.band_redshifts]
        self.modes = np.array([self._sum_in_bins(band, 1) for band in self.bands])
        self.independent_modes = np.array(
            [modes / (2 * np.mean(band.taper**4)) for modes, band in zip(self.modes, self.bands)]
        )
        self.area_deg2 = np.degrees(geometry.box_mpc / geometry.cosmology.distance(bins.band_redshifts.mean(1))) ** 2

    def _band(self, low: float, high: float) -> _Band:
        geometry, z = self.geometry, self.geometry.slice_redshifts
        inside, step = np.flatnonzero((low <= z) & (z < high)), np.gradient(z)
        if low < z[0] - step[0] or high > z[-1] + step[-1] or len(inside) < MIN_SLICES:
            raise ValueError(
                f"{'bands_z' if self.bins.bands_z else 'bands_mhz'} has a band at z = {low:.3f}-{high:.3f}, but a band "
                f"needs {MIN_SLICES} slices within the lightcone, z = {z[0]:.3f}-{z[-1]:.3f}; "
                "change simulator.z_min or simulator.boxes"
            )
        taper = signal.get_window("boxcar" if self.bins.taper == "none" else self.bins.taper, len(inside))
        across = 2 * np.pi / geometry.box_mpc * np.hypot(*np.ix_(*[frequencies(geometry.cells)] * 2))[..., None]
        along = 2 * np.pi * fft.rfftfreq(len(inside), geometry.cell_mpc)
        k = {"k": np.hypot(across, along), "k_par": along, "k_perp": across}
        places = np.broadcast_arrays(*(np.digitize(k[name], edges) - 1 for name, edges in self.edges.items()))
        counts = copies(len(inside)) * (across > 0)
        for place, length in zip(places, self.bins.shape[1:]):
            counts *= (place >= 0) & (place < length)
        index = np.ravel_multi_index(places, self.bins.shape[1:], mode="clip")
        return _Band(
            slice(inside[0], inside[-1] + 1), taper / np.sqrt(np.mean(taper**2)), index.ravel(), counts.ravel()
        )

    def _sum_in_bins(self, band: _Band, values: np.ndarray | float) -> np.ndarray:
        shape = self.bins.shape[1:]
        return np.bincount(band.bin_of_mode, band.copies * values, np.prod(shape)).reshape(shape)

    def __call__(self, lightcone: np.ndarray) -> np.ndarray:
        """Return the band powers (bands, ...) of a lightcone (n, n, slices) in mK. A bin without modes has 0."""
        sums = []
        for band in self.bands:
            cube = lightcone[..., band.slices] * band.taper.astype(np.float32)
            modes = fft.rfftn(cube).ravel()
            sums.append(self._sum_in_bins(band, modes.real**2 + modes.imag**2) * self.geometry.cell_mpc**3 / cube.size)
        return np.array(sums) / np.maximum(self.modes, 1)

    def band_means(self, along_line_of_sight: np.ndarray) -> np.ndarray:
        """Average values (slices,) over each band."""
        return np.array([along_line_of_sight[band.slices].mean() for band in self.bands], float)

    @property
    def bin_wavenumbers(self) -> np.ndarray:
        """|k| in 1/Mpc at the centre of each bin of one band."""
        centres = np.ix_(*((edges[1:] + edges[:-1]) / 2 for edges in self.edges.values()))
        return np.sqrt(sum(along**2 for along in centres))

    @property
    def format(self) -> DataFormat:
        """How arrays of these band powers are labelled. Coordinates are the centres of the bands and the bins."""
        centres = {name: (((edges[1:] + edges[:-1]) / 2).tolist(), "1/Mpc") for name, edges in self.edges.items()}
        coordinates = {"z": (self.bins.band_redshifts.mean(1).tolist(), ""), **centres}
        return DataFormat(self.bins.shape, (), (UNIT,), tuple(coordinates), coordinates, self.geometry.cosmology.h)
