"""The infer command: posteriors of the user's observations, over all ranks, into one HDF5 file."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpc.errors import BadInput
from hpc.files import locked_output, make_folder
from hpc.hdf5 import open_hdf5
from hpc.pool import spread
from hpc.progress import progress
from hpc.ranks import all_or_nothing, world
from hpc.store import Rows
from reion.io.layout import CHAINS, ROUNDS_ATTRIBUTE, chains_folder
from reion.io.observations import Observations, ReadOptions, require_finite
from reion.model.likelihood import Likelihood, find_likelihood
from reion.model.posteriors import Summary, as_columns
from reion.model.repeats import create_repeat_error
from reion.model.sampling import DRAW_RANGE, LogPosteriors, Request, draw_posteriors_with_densities
from reion.model.trained import TrainedModel
from reion.pipeline.posterior_file import DERIVED_GROUP, datasets_of, posterior_file, write_rows
from reion.reporting.goodness_of_fit import build_fit_attributes


def infer(
    model: TrainedModel | str | Path,
    observations: str | Path | Iterable[str | Path],
    out: str | Path,
    draws: int | None = None,
    raw: bool = False,
    redshifts: Iterable[float] = (),
    resolution: float | None = None,
    normalised: bool = False,
    add_noise: bool = False,
    chains: int = CHAINS,
    map: Mapping[str, str] | None = None,
    drop: Iterable[str] = (),
    likelihood: Likelihood | str | None = None,
    joint: bool = False,
    plugins: Iterable[str | Path] = (),
) -> Summary:
    """Write the posterior of every observation in some files to one HDF5 file, over all ranks.

    Args:
        model: a model, its file, a run's folder or a shipped model's name.
        observations: files, each with one observation or a stack.
        out: the file to write. Only an earlier output of this call is ever overwritten.
        redshifts, resolution, normalised: describe spectra whose files do not.
        chains: this many of the first observations that are not flagged get chains and a plot, beside `out`.
        likelihood: as for `Model.infer`, or named as "file.py:name" or "module:name".
        plugins: as for `Model.load`.
        draws, raw, add_noise, map, drop, joint: as for `Model.infer`.

    Returns:
        What was written, without the draws.

    Example::

        print(reion.infer("runs/line", ["x.npy"], "posterior.h5"))
    """
    paths = [Path(observations)] if isinstance(observations, str | Path) else [Path(name) for name in observations]
    options = ReadOptions(tuple(redshifts), resolution, normalised, dict(map or {}), tuple(drop), add_noise)
    out = Path(out).absolute()
    with all_or_nothing():
        if not paths:
            raise BadInput("no observation is named")
        if draws is not None and not DRAW_RANGE[0] <= draws <= DRAW_RANGE[1]:
            raise BadInput(f"draws = {draws} must be between {DRAW_RANGE[0]} and {DRAW_RANGE[1]:,}")
        if chains < 0:
            raise BadInput(f"chains = {chains} must be 0 or more")
        if joint:
            _validate_distinct_paths(paths)
        request = Request(draws, raw, add_noise, find_likelihood(likelihood) if likelihood else None, joint, chains)
        world().on_root(lambda: make_folder(out.parent))
        with locked_output(out):
            world().on_root(lambda: _require_replaceable(out, chains))
            model = model if isinstance(model, TrainedModel) else TrainedModel.load(model, plugins)
            request.check(model)
            files = model.config.simulator.read(paths, options, model.compression.shape, model.axes)
            summaries, log_posteriors = _write_posteriors(model, _Stack(files), out, request)
            return world().on_root(lambda: _export(model, _joined(summaries), out, log_posteriors))


def _validate_distinct_paths(paths: list[Path]) -> None:
    """Raise BadInput if a file is named twice, which is a repeat even for counts that could coincide by chance."""
    first_names: dict[str, str] = {}
    for position, path in enumerate(paths, 1):
        name = f"{path} (file {position})"
        if (first_name := first_names.setdefault(os.path.realpath(path), name)) != name:
            raise create_repeat_error(first_name, name)


class _Stack:
    """The observations of all files as one stack, which is read a slice at a time. Making one is collective."""

    def __init__(self, files: list[Observations]) -> None:
        # Slices are taken in order, and some formats have to be read whole.
        self.opened = functools.lru_cache(1)(lambda index: files[index].open())

        def count_checked(index: int) -> int:
            require_finite(self.opened(index), files[index].label)
            return len(self.opened(index))

        counts = world().on_root(lambda: [count_checked(index) for index in range(len(files))])
        self.places = [(index, row) for index, count in enumerate(counts) for row in range(count)]
        labels = [one.label.encode(errors="surrogateescape").decode(errors="backslashreplace") for one in files]
        self.names = [labels[index] + (f"[{row}]" if counts[index] > 1 else "") for index, row in self.places]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, some: slice) -> np.ndarray:
        return np.stack([self.opened(index)[row] for index, row in self.places[some]])


def _write_posteriors(
    model: TrainedModel, stack: _Stack, out: Path, request: Request
) -> tuple[list[Summary], LogPosteriors]:
    """Return, on rank 0, the summaries of the batches in order, and the log densities for the chains."""
    batch = 1 if request.likelihood else model.config.posterior.batch
    names = stack.names
    if request.joint and len(stack) > 1:
        names = [f"{names[0]} and {len(stack) - 1} more, jointly"]
    summaries: dict[int, Summary] = {}
    log_posteriors: LogPosteriors = {}

    def work(start: int) -> tuple[int, Rows, Summary, LogPosteriors]:
        observations = stack if request.joint else stack[start : start + batch]
        posteriors, densities = draw_posteriors_with_densities(model, observations, request, start, stack.names)
        summary = replace(posteriors.summary(), sources=names[start : start + batch], quantities=None)
        return start, datasets_of(posteriors, summary), summary, densities

    with ExitStack() as contexts, progress("infer", len(names)) as advance:
        file: Any = contexts.enter_context(_output(model, out, names, request)) if world().is_root else None

        def record(result: tuple[int, Rows, Summary, LogPosteriors]) -> None:
            nonlocal log_posteriors
            start, datasets, summary, densities = result
            log_posteriors = dict(sorted((log_posteriors | densities).items())[: request.chain_count])
            summaries[start], file.attrs["verdict"] = summary, summary.verdict
            write_rows(file, datasets, start)
            advance(len(summary))

        spread(work, range(0, len(names), batch), record)
    return [summaries[start] for start in sorted(summaries)], log_posteriors


def _joined(summaries: list[Summary]) -> Summary:
    """One summary of all the batches' observations."""
    fields: dict[str, Any] = {}
    for name, first in vars(summaries[0]).items():
        parts = [getattr(summary, name) for summary in summaries]
        if isinstance(first, np.ndarray):
            fields[name] = np.concatenate(parts)
        elif isinstance(first, dict):
            fields[name] = {key: np.concatenate([part[key] for part in parts]) for key in first}
        elif name in ("reason", "sources"):
            fields[name] = [text for part in parts for text in part]
    return replace(summaries[0], **fields)


def _export(model: TrainedModel, summary: Summary, out: Path, log_posteriors: LogPosteriors) -> Summary:
    """Write the chains of the finished file, and return its whole summary."""
    from reion.reporting.chains import remove_chains, write_chains

    remove_chains(chains_folder(out))
    with open_hdf5(out) as file:
        for row, log_posterior in log_posteriors.items():
            derived = {name: values[row][None] for name, values in file.get(DERIVED_GROUP, {}).items()}
            stem = chains_folder(out) / f"observation-{row}"
            write_chains(stem, file["samples"][row], model.prior, as_columns(derived, 0), log_posterior)
    constants = model.quantities.constants()[0] if model.quantities else {}
    return replace(summary, quantities=model.quantities, own=summary.own | constants)


def _require_replaceable(out: Path, chains: int) -> None:
    """Only an earlier output of this command is ever overwritten."""
    if chains and chains_folder(out).exists() and not chains_folder(out).is_dir():
        raise BadInput(f"{chains_folder(out)} is in the way of the chains; move it, or choose another --out")
    if not out.exists():
        return
    try:
        with open_hdf5(out) as file:
            is_output = "samples" in file and "corrected" in file.attrs and ROUNDS_ATTRIBUTE not in file.attrs
    except OSError as error:
        raise BadInput(
            f"{out} exists and is not an output of `reion infer` that is whole; choose another --out"
        ) from error
    if not is_output:
        raise BadInput(f"{out} exists and is not an output of `reion infer`; choose another --out")


@contextmanager
def _output(model: TrainedModel, out: Path, names: list[str], request: Request) -> Iterator[h5py.File]:
    checks = {"corrected": request.correction(model).changes, "checked_on": model.verdicts.simulations}
    with posterior_file(out, model.prior.names, names, **checks) as file:
        file.attrs.update(build_fit_attributes(model.fit_results))
        if request.likelihood:
            file.attrs["likelihood"] = getattr(request.likelihood, "__qualname__", type(request.likelihood).__name__)
        if model.quantities:
            datasets, attributes = model.quantities.constants()
            file.update(datasets)
            file.attrs.update(attributes)
        yield file
