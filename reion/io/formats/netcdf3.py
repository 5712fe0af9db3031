"""Reading netCDF 3 files, which unlike netCDF 4 are not HDF5."""

from pathlib import Path

from reion.io.dataset import Dataset, Variable, find_declared_unit
from reion.io.formats.packing import unpack_variable


def read_netcdf3(path: Path) -> Dataset:
    """Return all variables of the file, including its coordinates."""
    import xarray

    file = xarray.load_dataset(path, engine="scipy", mask_and_scale=False, decode_times=False, decode_timedelta=False)
    variables = {}
    for key, stored in file.variables.items():
        name, unit, dimensions = str(key), find_declared_unit(stored.attrs), tuple(map(str, stored.dims))
        variables[name] = unpack_variable(Variable(name, stored.values, unit, dimensions, attributes=stored.attrs))
    return Dataset(str(path), variables, dict(file.attrs))
