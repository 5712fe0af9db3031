"""Tensors on disk: safetensors, with their settings as JSON in the header."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from hpc.files import FORMAT_VERSION, DamagedFile, ForeignFile, check_version, replacing
from hpc.progress import say

TINY_WEIGHT = 1e-25


class DamagedWeights(DamagedFile):
    """A weights file that was cut short or altered."""


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].numpy().tobytes(), checksum)
    return str(checksum)


def save_weights(path: Path, tensors: Mapping[str, Tensor], settings: dict[str, Any]) -> None:
    """Write tensors and their settings to a file, which appears whole or not at all."""
    plain = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header = {
        "format_version": str(FORMAT_VERSION),
        "settings": json.dumps(settings),
        "checksum": _checksum(plain),
    }
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(plain, header))


def load_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read the tensors and settings that `save_weights` wrote. Raises `DamagedWeights` if they have changed since."""
    try:
        # It is opened by its descriptor, because safetensors takes only names in UTF-8.
        with path.open("rb") as raw, safetensors.safe_open(f"/dev/fd/{raw.fileno()}", "pt") as file:
            header, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise DamagedWeights(f"{path} is not a whole safetensors file ({error})") from error
    check_version(path, header.get("format_version"))
    if header.get("checksum") != _checksum(tensors):
        raise DamagedWeights(f"{path} does not match its checksum")
    try:
        return tensors, json.loads(header["settings"])
    except (KeyError, ValueError) as error:
        raise DamagedWeights(f"{path} has garbled settings ({error})") from error


def is_whole(path: Path) -> bool:
    """Whether a file that the program can make again is there and undamaged. Damage is reported."""
    try:
        load_weights(path)
    except FileNotFoundError:
        return False
    except (DamagedFile, ForeignFile) as error:
        say(f"{error}, so it is not used")
        return False
    return True


def flush_tiny_values(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Replace floating-point values below `TINY_WEIGHT` in size by 0.

    A penalty drives unused weights to about 1e-38. Their products are subnormal, which is very slow on a CPU.

    >>> flush_tiny_values({"weight": Tensor([0.5, -1e-35])})
    {'weight': tensor([0.5000, 0.0000])}
    """
    return {
        name: tensor.masked_fill(tensor.abs() < TINY_WEIGHT, 0) if tensor.is_floating_point() else tensor
        for name, tensor in tensors.items()
    }


def flatten_state(nested: Mapping[Any, Any]) -> dict[str, Any]:
    """Join the keys of nested state dicts with dots, as torch does for nested modules. A file holds only flat ones.

    >>> flatten_state({"optimizer": {0: {"step": 3}}, "loss": 1.5})
    {'optimizer.0.step': 3, 'loss': 1.5}
    """
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{name}": leaf for name, leaf in flatten_state(value).items()}
        else:
            flat[str(key)] = value
    return flat


def under_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Take the state dict that is nested under a name out of a flat one."""
    start = f"{prefix}."
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}
