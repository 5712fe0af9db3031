"""The forest's approximations and its scatter: the background against ray sums, the interpolation in λ,
the scatter of τ_eff, and the rate of mocks.

    python benchmarks/forest_background.py RUN

RUN is a folder for the `gonzalez2025` preset's test pool, or a run of it that has the pool already.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from ray_sums import RaySums

from hpc.devices import threads
from reion.config import load_config
from reion.simulators.forest.background import normalised, opacity_of, solve
from reion.simulators.forest.skewers import kms_per_mpc

RAY_CELLS = 20
MEAN_FLUX = 0.0591


def against_rays(settings):
    cell = settings.background.box_mpc / settings.background.cells
    density, emissivity = settings.background.sources.draw(settings.cosmology, 5.5, RAY_CELLS, RAY_CELLS * cell, (1,))
    print(f"ln Γ against direct ray sums, {RAY_CELLS}³ cells\n λ (Mpc)   spread by rays   spread here   rms difference")
    for mfp in (5, 15, 50):
        exact = gamma = solve(density, emissivity, mfp / cell)
        rays = RaySums(emissivity, mfp / cell)
        for _ in range(10):
            exact = normalised(rays(opacity_of(density, exact, mfp / cell)))
        error = (gamma / exact).log().square().mean().sqrt()
        print(f"{mfp:8} {exact.log().std():16.3f} {gamma.log().std():13.3f} {error:16.3f}")


def mean_and_spread(survey, mfp, count=1500):
    mocks = np.array([survey.mock(mfp, MEAN_FLUX, np.random.default_rng(index)) for index in range(count)])
    return mocks.mean(0), mocks.std(0)


def interpolation(folder):
    """Half-way between the preset's nodes, against backgrounds solved there; a smaller box, the same cells."""
    surveys, preset = [], load_config("gonzalez2025")
    for factor in (1, 2):
        nodes = factor * (len(preset.simulator.background.nodes(*preset.prior["mfp"])) - 1) + 1
        box = f"simulator.background={{box_mpc=256, cells=64, realisations=1, mfp_nodes={nodes}}}"
        config = load_config("gonzalez2025", [box, "simulator.skewers=1024"])
        builder = config.open_simulator(folder)
        builder.prepare("test")
        surveys.append(builder.mock_survey("test"))
    print("interpolation in λ\n λ (Mpc)   rms error of ln Γ   largest shift of mean ξ, in σ of a mock")
    for node in range(1, nodes, 2):
        mfp, coarse, fine = builder.mfps[node], *(survey.backgrounds.astype(np.float32) for survey in surveys)
        error = surveys[0].node_weights(np.log(mfp)) @ coarse - fine[:, node]
        (between, spread), (solved, _) = (mean_and_spread(survey, mfp) for survey in surveys)
        print(f"{mfp:8.1f} {error.std():19.3f} {np.abs((between - solved) / spread).max():12.3f}")


def scatter(folder):
    """Over 50 cMpc/h, with noise. Fluxes under twice their noise count as that limit."""
    preset = load_config("gonzalez2025").simulator
    width = 6.5 * 50 / preset.cosmology.h * kms_per_mpc(preset.cosmology, 5.5) / 299_792.458
    config = load_config("gonzalez2025", [f"simulator.survey.redshift_width={width}"])
    builder, rng = config.open_simulator(folder), np.random.default_rng(0)
    builder.prepare("test")
    survey, limit = builder.mock_survey("test"), 2 * builder.noise.mean() / builder.noise.shape[1] ** 0.5
    print(f"scatter of τ_eff at ⟨F⟩ = {MEAN_FLUX}; 0.57 is observed at z = 5.43 and 0.83 at 5.59\n λ (Mpc)   scatter")
    for mfp in (5, 10, 20, 30, 35, 40, 45, 50, 60, 80, 150):
        flux = np.concatenate([survey.flux(mfp, MEAN_FLUX, rng).mean(1) for _ in range(200)])
        print(f"{mfp:8} {np.log(flux.clip(limit)).std():9.2f}")


def rate(folder):
    config = load_config("gonzalez2025")
    builder = config.open_simulator(folder)
    builder.prepare("test")
    builder.mock_survey("test")
    theta, started = builder.design("test", [5000])["theta"], time.process_time()
    mocks = list(builder.simulate("test", np.arange(len(theta)), theta))
    print(f"{len(mocks) / (time.process_time() - started):.0f} mocks a second on one core")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    folder = parser.parse_args().run
    with threads(1), torch.inference_mode():
        against_rays(load_config("gonzalez2025").simulator)
        for measure in (interpolation, scatter, rate):
            measure(folder)


if __name__ == "__main__":
    main()
