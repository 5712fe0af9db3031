"""The simulate stage: lay out each set's file, and fill it over all ranks."""

import functools
import importlib.metadata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hpc.campaign import fill
from hpc.devices import require_memory
from hpc.errors import BadInput
from hpc.files import free_space
from hpc.progress import say
from hpc.ranks import world
from hpc.row_status import DONE
from hpc.store import Column, Rows, Store
from reion.io.layout import set_path
from reion.pipeline.compress import load_compression, new_compression, noise_keys
from reion.pipeline.failures import require_few_failures, too_many_failures
from reion.pipeline.folder import Run

RECORDED_PACKAGES = ("reion", "numpy", "scipy", "torch", "h5py", "21cmFAST")
DESIGN_BYTES_PER_VALUE = 24  # of θ: three arrays of 8 bytes are held at once


def check_sets(run: Run, names: Sequence[str], replace: bool) -> None:
    """Refuse, before anything is touched, to lose finished simulations or to outgrow the disk. Rank 0 only."""
    needed = 0
    for name in names:
        path = set_path(run.folder, name)
        store = Store.open_if_intact(path)
        fits = store is not None and not run.conflicts(name, store)
        if store is not None and not fits and not replace and (store.status() == DONE).any():
            run.require_same_identity(name, store)
        if store is None or not fits or store.rows < run.size(name):
            kept = store.columns if store and fits else stored_columns(run, name)
            needed += run.size(name) * sum(column.nbytes for column in kept.values())
            needed += run.size(name) * 8 * (len(run.builder.prior) + 1)  # θ and the group
            needed -= path.stat().st_size if store and not fits else 0
    require_disk_space(run, needed)


def require_disk_space(run: Run, needed: int) -> None:
    free = free_space(run.folder)
    if needed > free:
        raise BadInput(
            f"the sets need {needed / 1e9:,.1f} GB, but {run.folder} has {free / 1e9:,.1f} GB free; "
            "use fewer simulations, a lower precision, design.summaries_only or another disk"
        )


def stored_columns(run: Run, name: str) -> dict[str, Column]:
    columns = dict(run.builder.columns)
    if name in run.config.design.summaries_only:
        del columns["x"]
        columns |= new_compression(run).columns
    return columns


def _lay_out(run: Run, name: str) -> None:
    """Create a set's file, or copy it into a larger one; `check_sets` has allowed any replacement."""
    path, size = set_path(run.folder, name), run.size(name)
    kept = Store(path) if path.exists() else None
    if kept is not None and run.conflicts(name, kept):
        say(f"replacing {path}")
        run.put_results_aside("replaced-simulations")
        path.unlink()
        path.with_suffix(".failures.log").unlink(missing_ok=True)
        kept = None
    if kept is not None and kept.rows >= size:
        return
    blocks = [*kept.attributes["blocks"], size - kept.rows] if kept else [size]
    require_memory(DESIGN_BYTES_PER_VALUE * size * len(run.builder.prior), f"laying out sets.{name} = {size:,}")
    given = run.design(name, blocks)
    if kept is not None:
        for column, values in kept.given.items():
            given[column][: kept.rows] = values
    attributes = {"identity": kept.attributes["identity"] if kept else run.identity(name), "blocks": blocks}
    attributes |= provenance(run)
    Store.create(path, given, kept.columns if kept else stored_columns(run, name), attributes, run.builder.axes, kept)


def provenance(run: Run) -> dict[str, Any]:
    """Return what a file of simulations records of the run that made it."""
    installed = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    return {
        "parameters": run.builder.prior.names,
        "config": run.config.model_dump(mode="json"),
        "versions": {package: installed.get(package.lower()) for package in RECORDED_PACKAGES},
    }


def simulate_whole(run: Run) -> None:
    _simulate_sets(run, run.sets(with_x=True))


def simulate_summaries(run: Run) -> None:
    """Simulate the sets that are kept only as summaries, if the compressor has been trained."""
    if not (names := run.sets(with_x=False)):
        return
    if not world().on_root(lambda: run.size("compressor") and run.compressor_path.exists()):
        say(f"{', '.join(names)}: kept as summaries, so run this again after `reion train`")
        return
    world().on_root(lambda: check_sets(run, names, run.may_replace_sets))
    _simulate_sets(run, names)


def has_whole(run: Run) -> bool:
    return all(map(run.finished_set, run.sets(with_x=True)))


def has_summaries(run: Run) -> bool:
    return all(map(run.finished_set, run.sets(with_x=False)))


def _simulate_sets(run: Run, names: Sequence[str]) -> None:
    for name in names:
        world().on_root(functools.partial(_lay_out, run, name))
    with run.builder.while_simulating():
        for name in names:
            fill_store(run, name, Store(set_path(run.folder, name)), run.size(name))
    run.digest.cache_clear()


def fill_store(run: Run, name: str, store: Store, size: int) -> None:
    """Make those of a store's first `size` simulations that are missing. `name` keys their random streams."""
    compression = load_compression(run) if "summaries" in store.columns else None

    def compute(rows: np.ndarray) -> Iterator[Rows | str]:
        outcomes = run.builder.simulate(name, rows, store.given["theta"][rows])
        for outcome, key in zip(outcomes, noise_keys(run, name, rows)):
            if compression is not None and not isinstance(outcome, str):
                compressed = compression.of_simulations(outcome.pop("x")[None], [key])
                outcome |= {column: values[0] for column, values in compressed.items()}
            yield outcome if isinstance(outcome, str) else {column: outcome[column] for column in store.columns}

    def prepare() -> None:
        run.builder.prepare(name)
        run.builder.before_adding_to(name, store)

    # A set that has stopped for its failures gets another try: their cause may have been mended.
    retry = too_many_failures(store, size)
    fill(
        store,
        compute,
        store.given["group"][:size],
        f"simulate {name}",
        retry,
        prepare,
        run.device.type == "cuda",
        run.builder.takes_any_rows,
    )
    require_few_failures(store, size, run.builder.prior)
