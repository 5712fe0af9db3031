"""Tables: those that ship with the package, and look-ups that take the place of costly functions in every cell."""

import functools
from importlib import resources

import numpy as np
import torch
from torch import Tensor

MANTISSA_BITS = 23


@functools.cache
def shipped_table(name: str) -> np.ndarray:
    """Return the columns of a published table. Its file names them, and gives its source."""
    with (resources.files(__package__) / "tables" / f"{name}.txt").open(encoding="utf-8") as file:
        return np.loadtxt(file, unpack=True)


class LogGrid:
    """A grid from `low` to `high`, with 2^bits points in each factor of two.

    A float32's leading bits are its place in such a grid, so finding that place takes no logarithm.

    >>> grid = LogGrid(1e-3, 1e3)
    >>> grid.points[grid.index(torch.tensor([0.0, 3.14]))].round(3).tolist()
    [0.001, 3.14]
    """

    def __init__(self, low: float, high: float, bits: int = 10) -> None:
        self.low, self.high, self.shift = low, high, MANTISSA_BITS - bits
        self.first, last = (np.array([low, high], np.float32).view(np.int32) >> self.shift).tolist()
        places = np.arange(self.first, last + 1, dtype=np.int32)
        self.points = ((places << self.shift) + (1 << (self.shift - 1))).view(np.float32).astype(float)

    def index(self, values: Tensor) -> Tensor:
        """Return the places of the nearest points."""
        return values.clamp(self.low, self.high).view(torch.int32).bitwise_right_shift_(self.shift).sub_(self.first)


def look_up(table: Tensor, index: Tensor) -> Tensor:
    """Return table[index] for a flat index, several times faster than indexing does."""
    return table.index_select(0, index)


def look_up_each(tables: Tensor, index: Tensor) -> Tensor:
    """Look up each row of an index (R, N) in its own table (R, points)."""
    return tables.gather(1, index) if len(tables) > 1 else look_up(tables[0], index[0])[None]
