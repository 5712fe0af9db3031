"""The errors of spherical band powers through a config's telescope, beside 21cmSense's for the same observation.

Ours are the scatter of an inverse-variance weighted estimate, over Gaussian skies that are observed as simulations are:
with the primary beam, the noise, the wedge and the taper. The band is one box, and the sky has Δ² = 0 or
10 mK². Cells are weighted by B / (N + P B²), with the beam B, each slice's noise power N and the signal's power P.
Each bin takes the best of a few ratios P / N, as judged on other skies. Both have 21cmSense's SEFD, unless
`--set telescope.sensitivity=observatory` gives ours that of SKA-Low's own table.

    python benchmarks/band_power_errors.py [CONFIG] [--box 1] [--skies 200] [--set KEY=VALUE ...]
"""

import argparse

import numpy as np
import py21cmsense
import tools21cm
import torch
from astropy import units
from astropy.cosmology.units import littleh
from scipy import fft

import reion
from reion.simulators.lightcone.geometry import LINE_HZ

EDGES = np.array([0.05, 0.1, 0.15, 0.25, 0.4, 0.6])  # 1/Mpc
SIGNAL_TO_NOISE = (0, 0.5, 4, 1000)
SIGNAL_MK2, NIGHT_HOURS = 10.0, 6.0


class FlatSpectrum(py21cmsense.theory.TheoryModel):
    def delta_squared(self, z, k):
        return SIGNAL_MK2 * np.ones_like(k) * units.mK**2


def by_21cmsense(telescope, geometry):
    """σ of Δ² in each bin: thermal, and with sample variance."""
    ends = LINE_HZ / 1e6 / (1 + geometry.redshifts(np.array([0, 0.5, 1]))[0]) * units.MHz
    known, night = py21cmsense.Observatory.from_profile("SKA-LOW1-central"), NIGHT_HOURS * units.hour
    observatory = py21cmsense.Observatory(
        antpos=tools21cm.get_SKA_Low_layout(telescope.array.removeprefix("ska-"), "enu", verbose=False),
        beam=known.beam,
        latitude=known.latitude,
        Trcv=known.Trcv,
        baseline_filters=(py21cmsense.baseline_filters.BaselineRange(bl_max=telescope.longest_m * units.m),),
    )
    observation = py21cmsense.Observation(
        observatory=observatory,
        frequency=ends[1],
        bandwidth=ends[0] - ends[2],
        n_channels=geometry.cells,
        time_per_day=night,
        track=night,
        lst_bin_size=night,
        integration_time=night / 12,
        n_days=round(telescope.hours / NIGHT_HOURS),
        phase_center_dec=-30 * units.deg,
    )
    spectrum = py21cmsense.PowerSpectrum(
        observation=observation,
        foreground_model={90: "moderate", 0: "foreground_free"}[telescope.wedge_degrees],
        horizon_buffer=0 * littleh / units.Mpc,
        theory_model=FlatSpectrum(),
    )
    for sample in (False, True):
        weights = np.zeros(len(EDGES) - 1)
        for across, sigma in spectrum.calculate_sensitivity_2d(thermal=True, sample=sample).items():
            k = np.hypot(across.value, spectrum.kparallel.value) * observation.cosmo.h
            weights += np.histogram(k, EDGES, weights=sigma.to_value("mK2") ** -2)[0]
        with np.errstate(divide="ignore"):
            yield weights**-0.5


def by_reion(config, skies):
    """As `by_21cmsense`."""
    observing, geometry = config.observation_model().to(torch.device("cpu")), config.simulator.geometry
    n, rng = geometry.cells, np.random.default_rng(0)
    axis = 2 * np.pi * fft.fftfreq(n, geometry.cell_mpc)
    k = np.sqrt(axis[:, None, None] ** 2 + axis[:, None] ** 2 + axis[: n // 2 + 1] ** 2).clip(min=1e-3)
    amplitude = np.sqrt(2 * np.pi**2 / k**3 / geometry.cell_mpc**3).astype("f4")  # of Δ² = 1 mK²
    kept = np.abs(fft.rfftn(observing.response(torch.eye(1, n**3).view(1, n, n, n))[0].numpy())) > 0.5
    in_bins = (np.digitize(k[kept], EDGES)[:, None] == np.arange(1, len(EDGES))).astype(float)
    beam, slice_noise = observing.beam.numpy(), observing.response.noise.amax((0, 1)).numpy()
    variance = (slice_noise / np.median(slice_noise)) ** 2
    weightings = [beam / (variance + ratio * beam**2) for ratio in SIGNAL_TO_NOISE]

    def modes_of_noise_and_sky(key):
        """Both are (weightings, modes)."""
        sky = fft.irfftn(fft.rfftn(rng.standard_normal((n, n, n), "f4")) * amplitude, (n, n, n))
        noise = observing.measured(torch.zeros(1, n, n, n), [key])
        images = noise, observing.measured(torch.from_numpy(sky)[None], [key]) - noise
        return [[fft.rfftn(weighting * image[0].numpy())[kept] for weighting in weightings] for image in images]

    # One half of the skies sets the weights and chooses the weighting, and the other half is measured.
    halves = np.array([modes_of_noise_and_sky((index,)) for index in range(2 * skies)])
    halves = halves.reshape(2, skies, *halves.shape[1:])
    noise_power, gain = (np.abs(halves[0]) ** 2).mean(0)
    for signal in (0, SIGNAL_MK2):
        weights = gain / (noise_power + signal * gain) ** 2
        power = np.abs(halves[:, :, 0] + signal**0.5 * halves[:, :, 1]) ** 2
        choosing, measured = ((weights * power) @ in_bins).std(1) / ((weights * gain) @ in_bins)
        yield np.take_along_axis(measured, choosing.argmin(0)[None], 0)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", nargs="?", default="ska-low-field")
    parser.add_argument("--box", type=int, default=1, help="which box is the band, from 0")
    parser.add_argument("--skies", type=int, default=200)
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    torch.set_num_threads(1)
    py21cmsense.config.PROGRESS = False
    geometry = reion.load_config(options.config, options.overrides).simulator.geometry
    z = geometry.redshifts(np.array([0.0]))[options.box, 0]
    overrides = ["telescope.sensitivity=21cmsense", *options.overrides, "simulator.boxes=1", f"simulator.z_min={z}"]
    config = reion.load_config(options.config, overrides)
    ours, theirs = by_reion(config, options.skies), by_21cmsense(config.telescope, config.simulator.geometry)
    print(f"from z = {z:.2f}, in bins with the edges {EDGES}/Mpc")
    for label, own, other in zip(("thermal", "with sample variance"), ours, theirs):
        print(f"{label}: σ of Δ² in mK² {own.round(4)}; 21cmSense {other.round(4)}; ratio {(own / other).round(2)}")


if __name__ == "__main__":
    main()
