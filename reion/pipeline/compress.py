"""A run's compressor, and what it makes of the stored simulations: computed once, over all ranks."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from hpc.cached_rows import cached_rows
from hpc.devices import reusing_memory
from hpc.errors import BadInput
from hpc.store import Rows
from hpc.streams import Key, torch_seed
from hpc.weights import load_weights
from reion.model.compression import Compression, columns_of
from reion.pipeline.folder import Run


def new_compression(run: Run) -> Compression:
    config = run.config
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(torch_seed(config.seed, "compressor"))
        compression = Compression(run.observing, config.compressor, run.shape, run.prior, run.device)
    if run.initial_weights:
        run.initial_weights.load_into(compression.network, config.compressor.kind)
    return compression


def load_compression(run: Run) -> Compression:
    compression = new_compression(run)
    if run.config.compressor.trains:
        if not run.compressor_path.exists():
            raise BadInput(f"{run.folder} has no compressor for this config; run `reion train` first")
        compression.network.load_state_dict(load_weights(run.compressor_path)[0])
    return compression


def noise_keys(run: Run, name: str, rows: np.ndarray) -> list[Key]:
    """Outside training, a simulation always gets the same noise and errors."""
    return [(run.config.seed, name, "noise", row) for row in rows]


def caches_inputs(run: Run) -> bool:
    """A network's fixed statistics are computed once, unless an instrument's noise is to be new in every epoch."""
    needs_fresh_noise = run.observing.instrument and not run.observing.draws
    return bool(run.config.compressor.statistics_settings) and not needs_fresh_noise


def compressed_set(
    run: Run, name: str, path: Path, derive: Callable[[np.ndarray, list[Key]], Rows], rows_at_once: int
) -> Rows:
    """Return `derive(x, noise keys)` for a set's good simulations, which is cached at `path`. Collective."""
    store, rows = run.finished_set(name)

    def compute(places: np.ndarray) -> Rows:
        return derive(store.read(rows[places])["x"], noise_keys(run, name, rows[places]))

    with reusing_memory():
        return cached_rows(path, rows, lambda: columns_of(derive, run.shape), compute, rows_at_once, f"compress {name}")


def _summaries(run: Run, name: str, compression: Compression) -> Rows:
    path, batch = run.summaries_path(name), compression.rows_at_once
    if not (caches_inputs(run) and run.config.compressor.data_check):
        return compressed_set(run, name, path, compression.of_simulations, batch)
    # With the network's inputs cached, training again reads no simulation.
    inputs = compressed_set(run, name, run.inputs_path(name), compression.network_inputs, batch)
    return cached_rows(
        path,
        inputs["row"],
        lambda: compression.columns,
        lambda places: compression.of_inputs(inputs["front"][places]),
        batch,
        f"summarise {name}",
    )


def summarised_set(run: Run, name: str) -> Rows:
    """Return a set's good simulations, with `summaries` and `statistics` in place of `x`. Collective.

    Their `theta` has only the parameters that get a posterior.
    """
    simulations = _with_summaries(run, name)
    return simulations | {"theta": run.inferred(simulations["theta"])}


def _with_summaries(run: Run, name: str) -> Rows:
    store, rows = run.finished_set(name)
    if "x" not in store.columns:
        return store.read(rows)
    compression = load_compression(run)
    if not run.config.compressor.trains:
        blocks = (store.read(block) | {"row": block} for block in store.blocks(rows))
        parts = [
            compression.of_simulations(part.pop("x"), noise_keys(run, name, part.pop("row"))) | part for part in blocks
        ]
        return {column: np.concatenate([part[column] for part in parts]) for column in parts[0]}
    summaries = _summaries(run, name, compression)
    beside_x = store.given | {column: store.dataset(column) for column in store.columns.keys() - {"x"}}
    return {column: values[rows] for column, values in beside_x.items()} | summaries
