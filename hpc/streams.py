"""Random streams that are named by keys, so that a result never depends on which rank computes it, or when."""

import hashlib
import json

import numpy as np

Key = tuple[int | str, ...]


def stream(*key: int | str) -> np.random.Generator:
    """Return the random generator for a key such as (seed, set, simulation, box), seeded from the key's 256-bit hash.

    >>> stream(1, "test", 7).random() == stream(1, "test", 7).random() != stream(1, "test", 8).random()
    True
    """
    digest = hashlib.sha256(json.dumps(key, default=int).encode()).digest()
    return np.random.Generator(np.random.SFC64(int.from_bytes(digest, "little")))


def torch_seed(*key: int | str) -> int:
    """Return a 63-bit seed for torch. Its CPU generator keeps only 32 bits, so never use it for realisations."""
    return int(stream(*key).integers(2**63))
