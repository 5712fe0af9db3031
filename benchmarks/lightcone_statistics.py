"""Whether wavelet scattering coefficients add to the statistics of `quantile_net`, on a part of RUN's compressor set.

The coefficients are of one slice in six, with Morlet wavelets at four scales and four angles, averaged over the angles:
the mean modulus at first order, and at second order the rms of that modulus in each coarser wavelet. Every lightcone
gets one draw of the errors, and a quarter of the realisations are held out. With `--absorption`, the spin temperature
of the gas is first made to vary from place to place, and to fall below the CMB's towards the far end.

    python benchmarks/lightcone_statistics.py RUN [--every 4] [--absorption]
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

import reion
from hpc.streams import stream
from hpc.training import Data, Trainer, split_by_group
from reion.io.layout import CONFIG
from reion.pipeline.compress import new_compression, noise_keys
from reion.pipeline.folder import Run
from reion.simulators.lightcone.compressors.fixed import StatisticsNetwork
from reion.simulators.lightcone.compressors.quantile_net import LOG_FLOOR
from reion.simulators.lightcone.power import squared_size
from reion.simulators.lightcone.quantiles import MAX_SLICE_GROUPS

SCALES, ANGLES, EVERY_SLICE = 4, 4, 6


def morlet_wavelets(cells):
    """(scales, angles, cells, cells), in Fourier space."""
    kx, ky = np.ix_(*[2 * np.pi * np.fft.fftfreq(cells)] * 2)
    scale, angle = 2.0 ** np.arange(SCALES)[:, None, None, None], np.pi * np.arange(ANGLES)[:, None, None] / ANGLES
    centre, width, squared = 0.75 * np.pi / scale, 0.8 * scale, kx**2 + ky**2
    along = kx * np.cos(angle) + ky * np.sin(angle)
    exponent = -(width**2) * (squared + centre**2) / 2
    return torch.tensor(np.exp(exponent + width**2 * centre * along) - np.exp(exponent)).float()


def scattering(x, wavelets):
    """From one lightcone (n, n, slices) to (coefficients, groups of slices)."""
    modes, found = torch.fft.fft2(x[..., EVERY_SLICE // 2 :: EVERY_SLICE].movedim(-1, 0)), []
    windows = wavelets.square().mean(1).flatten(1).T
    for scale, oriented in enumerate(wavelets):
        modulus = squared_size(torch.view_as_real(torch.fft.ifft2(modes[:, None] * oriented))).sqrt()
        found.append(modulus.mean((1, 2, 3))[:, None])
        if scale + 1 < SCALES:
            power = squared_size(torch.view_as_real(torch.fft.fft2(modulus, norm="forward")))
            found.append((power.flatten(2) @ windows[:, scale + 1 :]).sqrt().mean(1))
    return functional.adaptive_avg_pool1d(torch.cat(found, 1).T, MAX_SLICE_GROUPS)


def in_absorption(x, row):
    """Times 1 − T_CMB / T_S, which goes from 0.8 to about −3, and scatters on scales of ten cells."""
    coarse = torch.from_numpy(stream("heat", row).standard_normal([1, 1, *(-(-n // 10) for n in x.shape[1:])], "f4"))
    heat = functional.interpolate(coarse, x.shape[1:], mode="trilinear")[0]
    return x * (1 - (torch.linspace(np.log(0.2), np.log(4), x.shape[-1]) + 0.7 * heat).exp())


def errors_of_network(run, inputs, theta, groups):
    torch.manual_seed(0)
    settings, (training, held_out) = run.config.compressor, split_by_group(groups, 0.25, (0,))
    network = StatisticsNetwork(inputs.shape[1], inputs.shape[2], settings, run.prior, LOG_FLOOR)
    network.adapt(inputs[training])
    data = Data(lambda rows: (inputs[rows], theta[rows]), training, held_out)
    Trainer(network, data, settings.training.model_copy(update={"epochs": 60}), (0,)).run()
    return (network.estimate(inputs[held_out]) - theta[held_out]).detach().numpy(), theta[held_out].numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--every", type=int, default=4, help="take one lightcone in so many")
    parser.add_argument("--absorption", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    run = Run(reion.load_config(options.run / CONFIG, ["compressor={kind='quantile_net'}"]), options.run)
    compression, (store, rows) = new_compression(run), run.finished_set("compressor")
    rows, wavelets = rows[:: options.every], morlet_wavelets(run.shape[0])
    profiles, coefficients, seconds = [], [], np.zeros(2)
    for row, key in zip(rows, noise_keys(run, "compressor", rows)):
        x = torch.from_numpy(store.read(np.array([row]))["x"]).float()
        x = compression.observed(in_absorption(x, row) if options.absorption else x, [key])
        times = [time.process_time()]
        profiles.append(compression.network.network_inputs(x)[0])
        times.append(time.process_time())
        coefficients.append(scattering(x[0], wavelets))
        seconds += np.diff([*times, time.process_time()]) / len(rows)
    print(f"{len(rows)} lightcones; ms each for the quantiles and the scattering: {(1e3 * seconds).round()}")

    quantiles = compression.network.readable(torch.stack(profiles))
    scale = quantiles[:, -1:]
    scattered = torch.stack(coefficients) / scale
    theta, groups = torch.from_numpy(store.given["theta"][rows]), store.given["group"][rows]
    for label, parts in {
        "quantile_net": [quantiles],
        "scattering": [scattered, scale],
        "both": [quantiles, scattered],
    }.items():
        errors, truth = errors_of_network(run, torch.cat(parts, 1), theta, groups)
        r2, sigma = 1 - np.mean(errors**2, 0) / truth.var(0), 1.4826 * np.median(np.abs(errors), 0)
        print(f"{label:14} R² {r2.round(4)}, typical error {sigma.round(4)}", flush=True)


if __name__ == "__main__":
    main()
