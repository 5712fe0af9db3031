"""Reading the channels of a cube that may be larger than memory, in whatever order its file has the axes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

MAX_BLOCK_BYTES = 2**28


def channel_images(values: Any, planes: dict[int, int], axes: list[int], window: list[slice]) -> Iterator[np.ndarray]:
    """Yield the image (rows, columns) of each channel within a window.

    Args:
        planes: the index on each axis that is not one of `axes`.
        axes, window: the rows, the columns and the channels; and the slice that is wanted of each.
    """
    rows, columns, channels = window
    image_bytes = 4 * (rows.stop - rows.start) * (columns.stop - columns.start)
    # If frequency is not the file's outermost axis, each block costs a pass through it, so blocks are large.
    per_block = 1 if axes[2] == min(axes) else max(1, MAX_BLOCK_BYTES // image_bytes)
    for first in range(channels.start, channels.stop, per_block):
        wanted = dict(zip(axes, (rows, columns, slice(first, min(first + per_block, channels.stop)))))
        yield from np.moveaxis(_read_block(values, planes, wanted), sorted(axes).index(axes[2]), 0)


def _read_block(values: Any, planes: dict[int, int], wanted: dict[int, slice]) -> np.ndarray:
    """Read slices of three axes. The innermost is read whole, so that each piece lies together in the file."""
    outer, _, inner = sorted(wanted)
    block = np.empty([wanted[axis].stop - wanted[axis].start for axis in sorted(wanted)], np.float32)
    for position, piece in enumerate(block, wanted[outer].start):
        index = planes | wanted | {outer: position, inner: slice(None)}
        piece[...] = np.asarray(values[tuple(index[axis] for axis in sorted(index))])[:, wanted[inner]]
    return block
