"""The layout of an HDF5 file of posteriors, which both `infer` and the rounds write."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpc.files import FORMAT_VERSION, replacing
from hpc.store import Rows
from reion.inference.calibration.scores import QUANTILES
from reion.model.posteriors import Posteriors, Summary

DERIVED_GROUP = "derived"


@contextmanager
def posterior_file(out: Path, parameters: list[str], sources: list[str], **attributes: Any) -> Iterator[h5py.File]:
    """Yield a new file for the posteriors of these sources, which appears whole or not at all."""
    with replacing(out) as scratch, h5py.File(scratch, "w", locking=False) as file:
        file.attrs.update(format_version=FORMAT_VERSION, parameters=parameters, quantile_levels=QUANTILES, **attributes)
        file["source"] = sources
        yield file


def datasets_of(posteriors: Posteriors, summary: Summary) -> Rows:
    """Return all that is stored for each observation."""
    arrays = {name: values for name, values in vars(posteriors).items() if isinstance(values, np.ndarray)}
    arrays |= {"quantiles": summary.quantiles, "reason": np.array(posteriors.reason, object)}
    arrays |= {f"{DERIVED_GROUP}/{name}": values for name, values in posteriors.derived.items()}
    return arrays | posteriors.own | summary.own


def write_rows(file: h5py.File, datasets: Rows, start: int) -> None:
    """Write those of some observations, of which the first has the index `start`."""
    for name, values in datasets.items():
        values = values.astype(h5py.string_dtype()) if values.dtype == object else values
        dataset = file.require_dataset(name, (len(file["source"]), *values.shape[1:]), values.dtype)
        dataset[start : start + len(values)] = values
