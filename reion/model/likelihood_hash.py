"""The hash of a user's likelihood, which changes with its code and with the data that it reads."""

import contextlib
import hashlib
import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from hpc.settings import fingerprint
from hpc.store import Rows
from hpc.streams import stream
from reion.config.definitions import Definitions
from reion.config.file_access import compute_file_hash, find_named_files, record_opened_files, select_data_files
from reion.config.module_sources import find_module_sources
from reion.config.user_modules import watch_data_files
from reion.inference.prior import Prior

PROBE_COUNT, SINGLE_PROBE_COUNT = 1024, 64
PROBE_EXPONENTS = (-3, 3)  # of 10; the scale of a derived quantity is unknown before it is simulated
MANTISSA_BITS = 24  # of ln L, so that another processor's rounding of float64 does not count as a change

# By id, each function with the files that it has ever read: one that caches its data opens them at the first call only.
_files_by_function: dict[int, tuple[Callable, set[Path]]] = {}


def compute_likelihood_hash(
    function: Callable, module: ModuleType, prior: Prior, shapes: Mapping[str, tuple[int, ...]]
) -> str:
    """Return a hash of `function`, which was found in `module` and takes derived quantities of these `shapes`.

    It covers the code of the user's modules, the values that the function can reach, the files that it opens or names,
    and ln L at fixed probe points. The last sees data from any source; the others see what a hard cut hides from it.
    """
    package = module.__name__.partition(".")[0]
    probes = _create_probes(prior, shapes)
    read_paths = _files_by_function.setdefault(id(function), (function, set()))[1]
    descriptions = []
    for _ in range(2):
        with record_opened_files() as opened:
            values_hash = _compute_values_hash(function, probes)
        definitions = Definitions(function, package)
        read_paths |= select_data_files(opened.read)
        paths = (read_paths | find_named_files(definitions.strings, definitions.directories)) - opened.written
        file_lines = {f"file {path.name} = {compute_file_hash(path)}" for path in paths}
        descriptions.append({f"ln L = {values_hash}", *definitions.lines, *file_lines})
    watch_data_files(module, paths)

    # Of a script or a notebook, only the definitions count: the rest of it may draw the figures.
    module_names = (definitions.module_names | {module.__name__}) - {"__main__"}
    source_hashes = sorted(source.compute_hash() for source in find_module_sources(module_names, package).values())
    # What differs between two evaluations is a counter, a log file or noise, and would never match again.
    return fingerprint(source_hashes, sorted(descriptions[0] & descriptions[1]))


def _create_probes(prior: Prior, shapes: Mapping[str, tuple[int, ...]]) -> Rows:
    """Return arguments for the likelihood: draws from `prior`, and derived quantities of many magnitudes."""
    rng = stream(0, "likelihood probes")
    probes = dict(zip(prior.names, prior.from_unit(rng.random((PROBE_COUNT, len(prior)))).T))
    for name, shape in shapes.items():
        signs = np.where(rng.random((PROBE_COUNT, 1)) < 0.2, -1, 1)
        scales = signs * 10 ** rng.uniform(*PROBE_EXPONENTS, (PROBE_COUNT, 1))
        probes[name] = (scales * rng.random((PROBE_COUNT, math.prod(shape)))).reshape(PROBE_COUNT, *shape)
    return probes | {name: np.full(PROBE_COUNT, value) for name, value in prior.fixed.items()}


def _compute_values_hash(function: Callable, probes: Rows) -> str:
    values = _evaluate_probes(function, probes, slice(None))
    if np.isnan(values).all():  # one point outside an interpolation table fails the whole batch
        rows = [slice(index, index + 1) for index in range(SINGLE_PROBE_COUNT)]
        values = np.concatenate([_evaluate_probes(function, probes, row) for row in rows])
    mantissas, exponents = np.frexp(np.nan_to_num(values, nan=np.pi))
    rounded = np.round(mantissas * 2**MANTISSA_BITS).astype(np.int64)
    return hashlib.sha256(rounded.tobytes() + exponents.tobytes()).hexdigest()


def _evaluate_probes(function: Callable, probes: Rows, rows: slice) -> np.ndarray:
    """Return ln L at these `rows` of `probes`, or NaN if it fails: the points need not be physical."""
    arguments: dict[str, Any] = {name: values[rows].copy() for name, values in probes.items()}
    with contextlib.suppress(Exception, SystemExit), warnings.catch_warnings(action="ignore"):
        return np.asarray(function(arguments), float).ravel()
    return np.full(1, np.nan)
