"""The plan command: disk, memory and time of a run, from a short rehearsal of each stage on this machine."""

import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from hpc.child import resident_bytes
from hpc.devices import CPU, peak_gpu_memory, threads
from hpc.ranks import all_or_nothing
from hpc.store import Rows
from hpc.streams import Key, stream
from hpc.training import Data, Recipe, Trainer
from reion.config import ConfigSource
from reion.inference.compressors.base import Trained
from reion.inference.design import SETS, TEST_SETS
from reion.inference.estimators.base import Neural
from reion.inference.estimators.ensemble import Ensemble, fit_prepared
from reion.inference.estimators.preparation import prepare
from reion.pipeline.compare import varied_runs
from reion.pipeline.compress import caches_inputs, new_compression
from reion.pipeline.cross_validation import count_folds_to_fit
from reion.pipeline.folder import Run
from reion.pipeline.rounds.loop import method_of
from reion.pipeline.simulate import stored_columns
from reion.pipeline.stages import checked_run
from reion.pipeline.train import CompressorLoss, home_for
from reion.simulators.builder import SetBuilder

SECONDS_PER_MEASUREMENT = 2.0
STEPS_PER_MEASUREMENT = 16
VALUES_PER_MEASUREMENT = 2**24
FORWARD_SHARE = 0.35  # of a training step


class Cost(NamedTuple):
    """The predicted cost of one step. `seconds` are those of one core or GPU, if no training stops early."""

    step: str
    seconds: float
    disk_bytes: int
    memory_bytes: int  # of one rank
    gpu_bytes: int = 0  # the most that its tensors have held on its GPU, up to this step


def plan(config: ConfigSource, overrides: Iterable[str] = ()) -> list[Cost]:
    """Predict the time, disk and memory of each step of a run, from a short rehearsal on this machine.

    Args:
        config, overrides: as for `run`.

    Example::

        hours = sum(cost.seconds for cost in reion.plan("zhao2022")) / 3600
    """
    with all_or_nothing(), threads(1), tempfile.TemporaryDirectory() as folder:
        run = checked_run(config, Path(folder), overrides)
        torch.optim.AdamW([torch.zeros(1)])  # the first optimiser imports much
        return [cost._replace(gpu_bytes=peak_gpu_memory(run.device)) for cost in _costs(run)]


def _costs(run: Run) -> Iterator[Cost]:
    predicted = [stage for stage in run.stages if stage.costs]
    for stage in predicted:
        yield from stage.call(stage.costs, run)
    for label, other in varied_runs(run).items():
        for stage in predicted:
            if stage.command not in ("simulate", "rounds"):
                yield from (cost._replace(step=f"{cost.step}, {label}") for cost in stage.call(stage.costs, other))


def _peak_memory() -> int:
    return resident_bytes(os.getpid(), "VmHWM")


def simulation_costs(run: Run) -> Iterator[Cost]:
    """Time a few simulations for each set, and any preparation that the simulator needs."""
    smaller, scale = run.config.simulator.rehearsal()
    builder = smaller.open(run.config.setup, run.folder)
    started = time.perf_counter()
    builder.prepare("test")
    if scale:
        yield Cost(
            "prepare",
            scale * (time.perf_counter() - started),
            scale * sum(f.stat().st_size for f in run.folder.rglob("*")),
            _peak_memory(),
        )
    seconds_each: dict[int, float] = {}
    for name in [*run.sets(with_x=True), *run.sets(with_x=False)]:
        share = min(getattr(run.config.design.share, name, 1), run.size(name))
        if name == "mocks" and smaller.shares_realisations:
            share = len(run.config.design.mocks)
        if share not in seconds_each:
            theta = builder.design(name, [min(run.size(name), 10_000)])["theta"]
            # A table has rows only for its own sets; other simulators were prepared for the test set.
            seconds_each[share] = _seconds_a_simulation(builder, "test" if scale else name, theta, share)
        row_bytes = sum(column.nbytes for column in stored_columns(run, name).values()) + 8 * len(builder.prior) + 13
        yield Cost(f"simulate {name}", seconds_each[share] * run.size(name), row_bytes * run.size(name), _peak_memory())


def _seconds_a_simulation(builder: SetBuilder, name: str, theta: np.ndarray, share: int) -> float:
    times = []
    for start in range(0, len(theta) - share + 1, share):
        rows, started = np.arange(start, start + share), time.perf_counter()
        for _ in builder.simulate(name, rows, theta[rows]):
            pass
        times.append(time.perf_counter() - started)
        if sum(times[1:]) > SECONDS_PER_MEASUREMENT or times[0] > 4 * SECONDS_PER_MEASUREMENT:
            break
    return float(np.mean(times[1:] or times)) / share


def round_costs(run: Run) -> Iterator[Cost]:
    """Time a few simulations over the prior, for as many rounds as there may be. Their networks are left out."""
    method = method_of(run)
    settings, builder = method.settings, run.config.simulator.rehearsal()[0].open(run.config.setup, run.folder)
    builder.prepare("test")
    count, share = (
        settings.simulations * settings.max_rounds,
        min(run.config.design.share.estimator, settings.simulations),
    )
    seconds = _seconds_a_simulation(builder, "test", builder.design("test", [settings.simulations])["theta"], share)
    row_bytes = sum(column.nbytes for column in method.columns.values())
    yield Cost(f"simulate {settings.max_rounds} rounds", seconds * count, row_bytes * count, _peak_memory())


def _one_epoch(recipe: Recipe, rows: int, max_steps: int) -> tuple[Recipe, int, float]:
    """Return a recipe for one short epoch, the simulations in it, and how many times longer the real training is."""
    training = rows * (1 - recipe.validation_fraction)
    batch = recipe.rows_per_batch(round(training))
    count = min(batch * max_steps, max(2, round(training)))
    work = recipe.epochs * (training + FORWARD_SHARE * (rows - training))
    return recipe.model_copy(update={"epochs": 1, "batch_size": batch}), count, work / count


def _seconds_each(derive: Callable[[np.ndarray, list[Key]], Rows], x: np.ndarray) -> float:
    for _ in range(2):  # the first call is slower
        started = time.perf_counter()
        derive(x, [(0,)] * len(x))
    return (time.perf_counter() - started) / len(x)


def training_costs(run: Run) -> Iterator[Cost]:
    """Time a few steps of the compressor's training, and the compression of the other sets."""
    compressor, rows = run.config.compressor, run.size("compressor")
    if not isinstance(compressor, Trained) or not rows:
        return
    compression = new_compression(run)
    x = stream(0, "plan").standard_normal((compression.rows_at_once, *run.shape), np.float32)
    others = sum(map(run.size, SETS)) - rows
    compressing = others * _seconds_each(compression.of_simulations, x)
    example, row_bytes = x[:1], run.builder.columns["x"].nbytes
    disk = others * sum(column.nbytes for column in compression.columns.values())
    if caches_inputs(run):
        compressing += rows * _seconds_each(compression.training_inputs, x)
        example = compression.training_inputs(example)["front"]
        row_bytes, disk = example.nbytes, disk + rows * example.nbytes
        if compressor.data_check:
            disk += others * compression.network_inputs(x[:1])["front"].nbytes
    steps = int(np.clip(VALUES_PER_MEASUREMENT // (32 * example.size), 1, STEPS_PER_MEASUREMENT))
    recipe, count, scale = _one_epoch(compressor.training, rows, steps)
    inputs, theta = torch.tensor(example, device=run.device), torch.zeros(1, len(run.prior), device=run.device)

    def load(chosen: np.ndarray) -> tuple[torch.Tensor, ...]:
        return inputs[0 * chosen], theta[0 * chosen], torch.from_numpy(chosen)

    for _ in range(1 + (steps > 1)):  # a short step is slower the first time
        trainer = Trainer(CompressorLoss(run, compression), Data(load, np.arange(count), np.arange(1)), recipe, (0,))
        seconds = trainer.run().seconds[0]
    held = rows * row_bytes
    memory = _peak_memory() + (held if home_for(held, run.device) == CPU else 0)
    weights = 4 * sum(parameter.numel() for parameter in compression.network.parameters())
    yield Cost("train", seconds * scale, 2 * weights, memory)
    yield Cost("compress", compressing, disk, _peak_memory())


def estimation_costs(run: Run) -> Iterator[Cost]:
    """Time fitting and sampling on made-up summaries of the real size, which are noisy mixtures of the parameters."""
    config, d, rng = run.config, len(run.prior), stream(0, "plan")
    k = new_compression(run).columns["summaries"].shape[0]
    values = config.compressor.values_to_reduce(run.shape)
    mixing = np.eye(d, k) + 0.1 * rng.standard_normal((d, k))
    posteriors = sum(run.size(name) for name in ("calibration", *TEST_SETS, "mocks"))
    fitting = sampling = 0.0
    for estimator, _ in run.variants:
        rows = run.size(estimator.training_set)
        if not rows:
            continue
        first_epochs = estimator.first_stage_recipe.epochs if estimator.first_stage_recipe else 0
        if isinstance(estimator, Neural):
            recipe, count, scale = _one_epoch(estimator.training, rows, 4 * STEPS_PER_MEASUREMENT)
            estimator, unit = estimator.model_copy(update={"training": recipe}), rng.random((count, d))
            scale *= 1 / (1 - (1 - FORWARD_SHARE) * recipe.validation_fraction)
        else:
            scale, unit = 0.0, np.repeat(rng.random((200, d)), 2 * k + 4, 0)
        x = unit @ mixing + 0.03 * rng.standard_normal((len(unit), k))
        started = time.perf_counter()
        prepared = prepare(estimator, 0, unit, x, np.arange(len(x)), run.device, values, run.prior)
        reducing = time.perf_counter() - started - sum(sum(history.seconds) for history in prepared.histories)
        first_stages = first_epochs * sum(min(history.seconds) for history in prepared.histories)
        fits = [fit_prepared(prepared, index) for index in range(estimator.members)]
        fitting += scale * sum(sum(history.seconds) for _, history in fits)
        fitting += rows / len(x) * (first_stages + (reducing if values else 0))
        if posteriors:
            density = Ensemble(estimator, d, [weights for weights, _ in fits], run.device).given(
                x[: config.posterior.batch]
            )
            started = time.perf_counter()
            config.posterior.sample(density, config.calibration.draws, rng)
            sampling += (time.perf_counter() - started) / density.count * posteriors
    if posteriors and (fold_count := count_folds_to_fit(run, run.variants[0])):
        omitted_fraction = 1 / config.calibration.folds
        fold_rows = omitted_fraction * run.size(run.variants[0].estimator.training_set)
        fold_seconds = (1 - omitted_fraction) * fitting + sampling * fold_rows / posteriors
        sampling += fold_count * fold_seconds / len(run.variants)  # only the chosen variant is cross-validated
    yield Cost("fit", fitting, 0, _peak_memory())
    yield Cost(
        "calibrate", sampling, len(run.variants) * posteriors * config.calibration.draws * 4 * (d + 1), _peak_memory()
    )
