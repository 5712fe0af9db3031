"""What a model records of its plug-ins, and the check that it is used with the same ones."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hpc.errors import BadInput
from hpc.settings import Settings
from hpc.streams import stream
from reion.config.parts import get_plugin_code, is_plugin, kind_key
from reion.config.plugin_code import list_changed_code
from reion.model.compression import Compression

PROBE_TOLERANCE = 1e-4  # relative; far above the rounding of float32 on another processor or a GPU
REMEDY = "Use the plug-in as it was then, or train the model again"

PluginHashes = dict[str, dict[str, str]]  # by the section of the config that names the plug-in


def get_plugin_hashes(parts: Mapping[str, Settings]) -> PluginHashes:
    return {section: get_plugin_code(part).get_hashes() for section, part in parts.items() if is_plugin(part)}


def validate_plugin_code(stored: PluginHashes, parts: Mapping[str, Settings]) -> None:
    """Raise BadInput if a plug-in among `parts` has other code than `stored` records for its section."""
    for section, hashes in get_plugin_hashes(parts).items():
        if section in stored and (changed := list_changed_code(stored[section], hashes)):
            key = kind_key(section)
            raise BadInput(
                f'the code of the plug-in {section}.{key} = "{getattr(parts[section], key)}" has changed since this '
                f"model was trained, in: {', '.join(changed)}. {REMEDY}"
            )


def compute_probe_summaries(summarise: Callable[[np.ndarray], Any], shape: tuple[int, ...]) -> list[float] | None:
    """Return `summarise` of a fixed observation of this `shape`, which changes with any data that it reads.

    The result is None if it fails on that observation, which need not be physical, or if it draws random numbers.
    """
    probe = stream(0, "compressor probe").uniform(0.5, 1.5, shape)
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        summaries = np.array([np.ravel(summarise(probe.copy())) for _ in range(2)], float)
        first, second = np.where(np.isfinite(summaries), summaries, 0)
        return first.tolist() if are_summaries_close(first, second) else None
    return None


def probe_compression(compression: Compression) -> list[float] | None:
    """Return `compute_probe_summaries` of a plug-in compressor, and None for a built-in one."""
    if not is_plugin(compression.compressor):
        return None
    return compute_probe_summaries(lambda x: compression(x[None])["summaries"], compression.shape)


def are_summaries_close(first: Any, second: Any) -> bool:
    if np.shape(first) != np.shape(second):
        return False
    # A summary that cancels to nearly zero has the rounding error of the larger ones.
    return np.allclose(first, second, rtol=PROBE_TOLERANCE, atol=PROBE_TOLERANCE * np.abs(first).mean())


def validate_probe_summaries(stored: list[float] | None, compression: Compression) -> None:
    """Raise BadInput if `compression` no longer gives the `stored` result of `probe_compression`."""
    if stored is not None and not are_summaries_close(stored, probe_compression(compression)):
        raise BadInput(
            f'the plug-in compressor.kind = "{compression.compressor.kind}" gives other summaries than when this model '
            f"was trained, so a file, a value or a library that it uses has changed or is missing. {REMEDY}"
        )
