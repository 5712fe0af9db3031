"""The autocorrelation of the transmitted flux, measured by the same code for mock and for real spectra."""

import numpy as np
import scipy.fft


class Autocorrelation:
    """Measures ξ(Δv) = ⟨F(v) F(v + Δv)⟩ over all pairs of usable pixels of all sightlines, in bins of Δv.

    Zero lag is left out, since noise adds to it.

    >>> Autocorrelation(np.ones((1, 4), bool), 10.0, np.array([0.0, 15.0]))(np.array([[1.0, 2.0, 0.0, 4.0]]))
    array([0.66666667])
    """

    def __init__(self, usable: np.ndarray, pixel_kms: float, edges_kms: np.ndarray) -> None:
        """`usable` is a mask (sightlines, pixels). A bin includes its upper edge, but not its lower one."""
        lags = pixel_kms * np.arange(int(edges_kms[-1] / pixel_kms * (1 + 1e-9)) + 1)
        self.fft_length = scipy.fft.next_fast_len(usable.shape[1] + len(lags), real=True)
        self.binning = np.searchsorted(edges_kms * (1 + 1e-9), lags) == np.arange(1, len(edges_kms))[:, None]
        self.usable = usable
        self.pairs = np.rint(self._pair_sums(usable.astype(float)))

    def _pair_sums(self, values: np.ndarray) -> np.ndarray:
        """Sum the products of all pairs of values in each bin of lag, by FFT."""
        real_and_imaginary = scipy.fft.rfft(values, self.fft_length).view(values.dtype)
        power = np.einsum("ij,ij->j", real_and_imaginary, real_and_imaginary).astype(float)
        return self.binning @ scipy.fft.irfft(power[::2] + power[1::2], self.fft_length)[: self.binning.shape[1]]

    def __call__(self, flux: np.ndarray) -> np.ndarray:
        """Return ξ in each bin for finite fluxes (sightlines, pixels). Unusable pixels do not contribute."""
        return self._pair_sums(flux * self.usable) / self.pairs
