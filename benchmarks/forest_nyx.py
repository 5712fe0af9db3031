"""The built-in skewers, under a uniform background, against mean ξ curves from the Nyx code.

The file has the columns mean_flux, T0_K, gamma, xi_0, xi_1, ... of enigma-igm/igm_emulator (z = 5.5,
R = 30000, no noise). Its lags are taken to be 10, 20, ... 280 km/s, then 0.029 dex apart. The last line
is the rms fractional error over the first 28 lags, for T₀ of 5,000-15,000 K and γ of 0.8-1.9.

    python benchmarks/forest_nyx.py FILE.csv [--fit]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import brentq, least_squares

from reion.cosmology.background import Cosmology
from reion.io.formats.files import read_table
from reion.simulators.forest.autocorrelation import Autocorrelation
from reion.simulators.forest.instrument import Spectrograph
from reion.simulators.forest.skewers import Gas

LINEAR_LAGS = 28
PIXEL_KMS = 10.0
FITTED = ("contrast", "smoothing_mpc", "velocity_scale")


def mean_curve(mean_flux, gas, lags, skewers):
    spectrograph = Spectrograph(30_000, PIXEL_KMS, 2016)
    depths = gas.optical_depths(Cosmology(), 5.5, skewers, 4096, spectrograph.fine_kms, (0, "nyx"))
    depths = depths[:, : spectrograph.fine_pixels]
    scale = brentq(lambda a: np.exp(-a * depths[:, ::4]).mean() - mean_flux, 1e-2, 1e4, rtol=1e-6)
    flux = spectrograph(np.exp(-np.float32(scale) * depths))
    edges = PIXEL_KMS * np.arange(lags[-1] // PIXEL_KMS + 2)
    return np.interp(lags, edges[1:], Autocorrelation(np.ones(flux.shape, bool), PIXEL_KMS, edges)(flux))


def errors(rows, lags, constants, skewers):
    gases = (Gas(t0_kelvin=row[1], gamma=row[2], **constants) for row in rows)
    return np.array([mean_curve(row[0], gas, lags, skewers) / row[3:] - 1 for row, gas in zip(rows, gases)])


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--fit", action="store_true", help="fit the three constants to every third curve")
    options = parser.parse_args()
    torch.set_num_threads(1)
    table = read_table(options.file)
    names = ["mean_flux", "t0_k", "gamma", *(name for name in table.variables if name.startswith("xi_"))]
    rows = np.stack([table.read_vector(name) for name in names], 1)
    in_range = (rows[:, 1] >= 5000) & (rows[:, 1] <= 15_000) & (rows[:, 2] >= 0.8) & (rows[:, 2] <= 1.9)
    if not in_range.any():
        parser.error("no curve has T₀ in 5,000-15,000 K and γ in 0.8-1.9")
    steps = np.arange(1, rows.shape[1] - 2)
    lags = np.where(steps <= LINEAR_LAGS, PIXEL_KMS * steps, 280 * 10 ** (0.029 * (steps - LINEAR_LAGS)))

    constants = {}
    if options.fit:

        def residuals(values):
            return errors(rows[in_range][::3], lags, dict(zip(FITTED, values)), 64)[:, :LINEAR_LAGS].ravel()

        start = [getattr(Gas(), name) for name in FITTED]
        best = least_squares(residuals, start, bounds=(0.01, 2), diff_step=0.02, x_scale=start, max_nfev=8).x
        constants = dict(zip(FITTED, best.round(3).tolist()))
        print("fitted:", constants)
    inside = errors(rows[in_range], lags, constants, 512)
    print(f"{len(inside)} curves in range\nlag km/s   mean error   rms error")
    for lag, column in zip(lags, inside.T):
        print(f"{lag:8.0f} {column.mean():+12.3f} {rms(column):11.3f}")
    if not in_range.all():
        outside = errors(rows[~in_range], lags, constants, 128)
        print(f"{len(outside)} curves out of range, first {LINEAR_LAGS} lags: rms {rms(outside[:, :LINEAR_LAGS]):.4f}")
    if len(lags) > LINEAR_LAGS:
        print(f"longer lags: rms {rms(inside[:, LINEAR_LAGS:]):.4f}")
    print(f"worst curve, first {LINEAR_LAGS} lags: rms {max(rms(row[:LINEAR_LAGS]) for row in inside):.4f}")
    print(f"rms over the first {LINEAR_LAGS} lags:\n{rms(inside[:, :LINEAR_LAGS]):.4f}")


if __name__ == "__main__":
    main()
