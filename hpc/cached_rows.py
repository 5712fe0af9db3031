"""Results that are computed once from the rows of a store, over all ranks, and kept in a store of their own."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from hpc.campaign import fill
from hpc.ranks import world
from hpc.store import Column, Rows, Store


def cached_rows(
    path: Path,
    rows: np.ndarray,
    columns: Callable[[], dict[str, Column]],
    compute: Callable[[np.ndarray], Rows],
    rows_at_once: int,
    label: str,
) -> Rows:
    """Read the results at `path`, after computing those that are missing. Collective.

    Args:
        rows: the numbers of the rows that the results belong to.
        columns: gives the shapes and types of one row's results.
        compute: gives the results for a batch of positions in `rows`.
        label: names the work in the progress report.
    """

    def each_row(places: np.ndarray) -> Iterator[Rows]:
        found = compute(places)
        return (dict(zip(found, values)) for values in zip(*found.values()))

    world().on_root(lambda: Store.ensure(path, {"row": rows}, columns()))
    results = Store(path)
    batch = world().on_root(lambda: rows_at_once)  # ranks may differ in their free memory
    fill(results, each_row, np.arange(len(rows)) // batch, label)
    return results.read(np.arange(len(rows)))
