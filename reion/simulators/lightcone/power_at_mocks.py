"""The power-spectrum MCMC on each mock: the simulations that it needs, its chains, and its part of the report."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hpc.cached_rows import cached_rows
from hpc.campaign import fill
from hpc.errors import BadInput
from hpc.ranks import world
from hpc.store import Column, Rows, Store
from hpc.streams import stream
from hpc.weights import is_whole, load_weights, save_weights
from reion.inference.calibration.mocks import describe_mock
from reion.inference.samplers.chains import summarise
from reion.inference.samplers.grid import Grid
from reion.reporting.text import CaptionedFigures
from reion.simulators.builder import Comparison, FinishedSets, SetBuilder
from reion.simulators.lightcone.power import PowerSpectra
from reion.simulators.lightcone.power_mcmc import SpectrumLikelihood, Window
from reion.simulators.lightcone.realisations import has_other_fields

NODES_PER_TASK = 64
TRACED_STEPS, TRACED_WALKERS = 500, 20


def _result_path(builder: SetBuilder, run: FinishedSets, mock: str) -> Path:
    inputs = [builder.setup.sections["power_mcmc"], mock, run.digest("mocks")]
    if not builder.prior.is_uniform:
        inputs.append(builder.prior.identity())  # the mocks are the same under any prior, but their posteriors are not
    return run.stage_path("power-mcmc", "safetensors", *inputs)


def power_mcmc(builder: SetBuilder, run: FinishedSets) -> dict[str, Any]:
    """The result for each mock. Its draws and chains are kept for the report. Collective."""
    settings, geometry = builder.setup.sections["power_mcmc"], builder.settings.geometry
    store, good = run.finished_set("mocks")
    spectra = PowerSpectra(geometry.cells, settings.bands, box_mpc=geometry.box_mpc)

    def power(x: np.ndarray) -> Rows:
        return {"power": spectra(torch.from_numpy(x.astype(np.float32))).flatten(1).double().numpy()}

    path = run.stage_path("power-mocks", "h5", settings.bands, run.digest("mocks"))
    columns = {"power": Column((len(spectra.modes) * geometry.boxes,), "float64")}
    observed = cached_rows(
        path, good, lambda: columns, lambda places: power(store.read(good[places])["x"]), 1, "spectra of the mocks"
    )["power"]
    places, points = run.mock_places(), builder.setup.design.mocks
    windows = {name: Window(settings, builder.prior.to_unit(np.array(points[name]))) for name in places}
    local = next(iter(windows.values())).points(stream(builder.setup.seed, "probes"))
    theta = builder.prior.from_unit(np.concatenate([window.to_prior(local) for window in windows.values()]))

    def simulate(rows: np.ndarray) -> Iterator[Rows | str]:
        for outcome in builder.simulate("mocks", 0 * rows, theta[rows]):
            yield outcome if isinstance(outcome, str) else {"power": power(outcome["x"][None])["power"][0]}

    path = run.stage_path("power-grid", "h5", settings.bands, theta.tolist(), builder.identity("mocks"))
    world().on_root(lambda: Store.ensure(path, {"theta": theta}, columns))
    rows = np.arange(len(theta))
    fill(
        Store(path),
        simulate,
        rows // NODES_PER_TASK,
        "power spectra",
        retry_failed=True,
        prepare=lambda: _prepare(builder, store),
    )

    def result(name: str, grid: np.ndarray) -> dict[str, Any]:
        if not is_whole(_result_path(builder, run, name)):
            modes = np.tile(spectra.modes, geometry.boxes)
            likelihood = SpectrumLikelihood(windows[name], grid, observed[places[name]], modes, settings.model_error)
            _sample(
                builder, _result_path(builder, run, name), name, windows[name], likelihood, local[settings.nodes**2 :]
            )
        return load_weights(_result_path(builder, run, name))[1]

    def results() -> dict[str, Any]:
        grids = np.split(Store(path).read(rows)["power"], len(windows))
        return {name: result(name, grid) for name, grid in zip(windows, grids)}

    return world().on_root(results)


def _prepare(builder: SetBuilder, mocks: Store) -> None:
    """The model's spectra have to be simulated on the first mock's own realisation."""
    builder.prepare("mocks")
    if has_other_fields(builder, "mocks", mocks):
        raise BadInput(
            f"{mocks.path} holds random fields that cannot be drawn again, as when release 0.1.0 "
            "made it on a GPU, and power_mcmc needs them. Move that file away and run again, to simulate new mocks"
        )


def _sample(
    builder: SetBuilder, path: Path, name: str, window: Window, likelihood: SpectrumLikelihood, probes: np.ndarray
) -> None:
    """emcee on the first realisation, as in the paper. Quadrature on the others shows the real errors."""
    settings = builder.setup.sections["power_mcmc"]
    rng, density, count = stream(builder.setup.seed, "power", name), likelihood.density, settings.emcee.draws
    first = density.select(np.array([0]))
    chains, burn_in, quality = settings.emcee.walk(first, rng)
    local = summarise(first, chains[burn_in:], count, quality, rng).unit
    if density.count > 1:
        others = Grid(sampler="grid").sample(density.select(np.arange(1, density.count)), count, rng)
        local = np.concatenate([local, others.unit])
    samples = builder.prior.from_unit(window.to_prior(local))
    result = describe_mock(samples, builder.setup.design.mocks[name], builder.prior.names) | {
        "converged": bool(quality[0]),
        "r_hat": quality[1],
        "burn_in": burn_in,
        "cut_off_by_grid": sum(map(window.cuts_off, local)),
        "interpolation_error": likelihood.interpolation_error(probes),
    }
    steps = np.unique(np.linspace(0, len(chains) - 1, TRACED_STEPS).astype(int))
    trace = builder.prior.from_unit(window.to_prior(chains[steps, :TRACED_WALKERS]))
    tensors = {"samples": samples[0], "steps": steps, "trace": trace}
    save_weights(path, {key: torch.from_numpy(value) for key, value in tensors.items()}, result)


def power_comparison(builder: SetBuilder, run: FinishedSets, mock: str) -> Comparison:
    """The draws for a mock's first realisation, and Figure 19 of Zhao et al. (2022)."""
    from reion.reporting.figures import traces

    arrays, result = load_weights(_result_path(builder, run, mock))
    figure = traces(arrays["steps"].numpy(), arrays["trace"].numpy(), result["burn_in"], mock, builder.prior)
    caption = "Walkers of the power-spectrum MCMC. The burn-in ends at the dashed line."
    note = (
        f"{mock}: the interpolated spectra are off by {result['interpolation_error']:.2f} of the likelihood's σ (rms), "
        f"and the walkers have R̂ = {result['r_hat']:.3f}."
    )
    problems = []
    if not result["converged"]:
        problems.append("They have not converged.")
    if count := result["cut_off_by_grid"]:
        problems.append(f"The grid's edge cuts off {count} realisation(s); raise power_mcmc.half_width.")
    return Comparison(
        arrays["samples"].numpy(), [CaptionedFigures(f"traces-{mock}", caption, [figure])], note, problems
    )
