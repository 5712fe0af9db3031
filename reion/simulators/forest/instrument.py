"""The spectrograph, which turns the transmitted flux into what is recorded in each pixel."""

import math

import numpy as np
from scipy.special import ndtr

LIGHT_KMS = 299_792.458
FINE_SAMPLING_KMS = 5.0  # thermal broadening leaves little structure below this
FWHM_PER_SIGMA = 2.3548
KERNEL_SIGMAS = 3.5  # the line-spread function is cut off here
RESOLUTION_RANGE = (500, 200_000)


class Spectrograph:
    """Blurs with a Gaussian line-spread function of FWHM c/R, and then averages over each of `pixels` pixels.

    Its input is sampled more finely than its output: `fine_pixels` samples, `fine_kms` apart, which reach a little
    beyond both ends. `resolution` is one R for all sightlines, or an array with one for each.
    """

    def __init__(self, resolution: float | np.ndarray, pixel_kms: float, pixels: int) -> None:
        self.step = int(np.ceil(pixel_kms / FINE_SAMPLING_KMS))
        self.fine_kms = pixel_kms / self.step
        resolutions = np.unique(resolution) if np.ptp(resolution) == 0 else np.asarray(resolution)
        sigma = LIGHT_KMS / resolutions[:, None] / FWHM_PER_SIGMA
        half_width = int(np.ceil((KERNEL_SIGMAS * sigma.max() + pixel_kms / 2) / self.fine_kms))
        offsets = self.fine_kms * np.arange(-half_width, half_width + 1)
        kernel = ndtr((offsets + pixel_kms / 2) / sigma) - ndtr((offsets - pixel_kms / 2) / sigma)
        # One banded matrix turns a window of fine samples into a block of pixels.
        self.block = 32
        self.window = (self.block - 1) * self.step + len(offsets)
        self.matrices = np.zeros((len(kernel), self.window, self.block), np.float32)
        for pixel in range(self.block):
            self.matrices[:, pixel * self.step :, pixel][:, : len(offsets)] = kernel / kernel.sum(1, keepdims=True)
        self.pixels = pixels
        self.fine_pixels = (math.ceil(pixels / self.block) - 1) * self.block * self.step + self.window

    def __call__(self, flux: np.ndarray) -> np.ndarray:
        """Turn finely sampled flux (sightlines, fine_pixels) into recorded flux (sightlines, pixels)."""
        windows = np.lib.stride_tricks.sliding_window_view(flux, self.window, 1)[:, :: self.block * self.step]
        blocks = windows.reshape(len(self.matrices), -1, self.window) @ self.matrices
        return blocks.reshape(len(flux), -1)[:, : self.pixels]
