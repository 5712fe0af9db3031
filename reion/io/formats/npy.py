"""Reading numpy's .npy and .npz files."""

from pathlib import Path

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import Dataset, Variable
from reion.io.name_mapping import NameMapping


def read_numpy_file(path: Path, mapping: NameMapping) -> Dataset:
    """Return the arrays of an .npz file, or the memory-mapped array of an .npy file as `x`.

    An array that `mapping` drops is not read, since it may be a pickle; it is returned empty.
    """
    content = np.load(path, mmap_mode="r")
    if isinstance(content, np.ndarray):
        return Dataset(str(path), {"x": Variable("x", content, dimensions=("",) * content.ndim)})
    variables = {}
    with content:
        mapping = mapping.bind(content)
        for name in content:
            try:
                values = np.empty(0) if mapping.is_dropped(name) else np.asarray(content[name])
            except ValueError as error:
                raise BadInput(
                    f"`{name}` in {path} cannot be read ({error}); save it as numbers or as str, or drop it"
                ) from error
            variables[name] = Variable(name, values, dimensions=("",) * values.ndim)
    return Dataset(str(path), variables)
