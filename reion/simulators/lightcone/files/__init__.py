"""Reading users' lightcones, from files or from Python objects, and checking their metadata against the model.

Every format is first turned into a list of `Variable`s, one for each array, attribute or keyword that it holds. All
formats then pass through the same checks, so that whatever a file says is either used or compared with what the model
was trained on.
"""

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpc.errors import BadInput
from reion.io.cosmology_check import Difference, find_cosmology_differences
from reion.io.dataset import Dataset, Variable
from reion.io.formats.files import holds_arrays, is_fits, is_table, read_arrays, require_file
from reion.io.formats.hdf5 import read_hdf5_group
from reion.io.name_mapping import NameMapping
from reion.io.observations import ReadOptions
from reion.simulators.lightcone.files.coverage import check_coverage, require_understood
from reion.simulators.lightcone.files.cubes import Cubes, arrange_axes, find_brightness
from reion.simulators.lightcone.files.cutting import cut_to_band
from reion.simulators.lightcone.files.from_21cmfast import is_21cmfast, list_21cmfast_variables
from reion.simulators.lightcone.files.from_fits import list_fits_variables
from reion.simulators.lightcone.files.from_python import list_object_variables
from reion.simulators.lightcone.files.from_sets import is_set, list_set_variables
from reion.simulators.lightcone.files.grid import check_band, check_cells, check_channel_width
from reion.simulators.lightcone.files.names import bind_mapping, resolve_names
from reion.simulators.lightcone.files.observers import ObserversCube, is_observers_cube, open_observers_cube
from reion.simulators.lightcone.files.physics import (
    check_conventions,
    check_node_steps,
    check_options,
    check_velocities,
)
from reion.simulators.lightcone.files.sky_beams import select_beams
from reion.simulators.lightcone.files.trained import TrainedLightcones, refuse_differences
from reion.simulators.lightcone.files.variables import list_dataset_variables

COSMOLOGY_TOLERANCE = 1e-3  # relative; it allows for rounding


def read_lightcones(path: Path, trained: TrainedLightcones, read_options: ReadOptions) -> Cubes | ObserversCube:
    """Open and check a file with one lightcone or a stack. The values are read later, as the result is indexed."""
    mapping = NameMapping(read_options.mapped, read_options.dropped)
    with _as_bad_input(path):
        return _checked_cubes(str(path), _list_file_variables(path, mapping), trained, mapping, read_options.noise_free)


def lightcones_from_python(x: Any, trained: TrainedLightcones, read_options: ReadOptions) -> np.ndarray:
    """Return a checked stack (N, n, n, slices) in mK, from an array of any library, a dict, or a list of those."""
    is_list = type(x) in (list, tuple) and len(x) and (isinstance(x[0], Mapping) or np.ndim(x[0]) != 2)
    sources = {f"x[{index}]": source for index, source in enumerate(x)} if is_list else {"x": x}
    mapping, stacks = NameMapping(read_options.mapped, read_options.dropped), []
    with _as_bad_input("x"):
        variables = {name: _list_python_variables(name, source) for name, source in sources.items()}
        _validate_mapping(variables.values(), mapping)
        for name, source in sources.items():
            # An HDF5 dataset is the brightness temperature, whatever else its file holds.
            selection = {source.name.lstrip("/"): "brightness"} if isinstance(source, h5py.Dataset) else {}
            source_mapping = NameMapping(selection, defaults=mapping)
            stacks.append(_checked_cubes(name, variables[name], trained, source_mapping, read_options.noise_free)[:])
    return stacks[0] if len(stacks) == 1 else np.concatenate(stacks)


def require_names_in_files(paths: list[Path], read_options: ReadOptions) -> None:
    """Refuse a name in --map or --drop that none of the files has."""
    mapping = NameMapping(read_options.mapped, read_options.dropped)
    _validate_mapping((_list_file_variables(path, mapping) for path in paths), mapping)


@contextmanager
def _as_bad_input(source_name: str | Path) -> Iterator[None]:
    """Turn the errors that a malformed file causes into BadInput."""
    try:
        yield
    except BadInput:
        raise
    except (OSError, ValueError, TypeError, KeyError, IndexError, EOFError) as error:
        raise BadInput(f"{source_name} is not a whole lightcone with metadata that can be read ({error})") from error


def _validate_mapping(files: Iterable[list[Variable]], mapping: NameMapping) -> None:
    """Raise BadInput if an entry of `mapping` matches nothing. `files` is consumed only until all have matched."""
    for variables in files if mapping.unmatched else ():
        bind_mapping(mapping, variables)
        if not mapping.unmatched:
            return
    if names := ", ".join(sorted(mapping.unmatched)):
        raise BadInput(f"--map or --drop names {names}, but no lightcone states such a thing")


def _list_file_variables(path: Path, mapping: NameMapping) -> list[Variable]:
    """Open a file of any supported format, and list all that it holds."""
    require_file(path)
    with _as_bad_input(path):
        if is_fits(path):
            from astropy.io import fits

            # Unscaled, the image stays on disk.
            with warnings.catch_warnings(action="ignore"), fits.open(path, do_not_scale_image_data=True) as hdus:
                hdus.verify("silentfix+ignore")  # a card that cannot be parsed becomes text
                return list_fits_variables(str(path), hdus, path)
        if is_table(path) and not holds_arrays(path):
            raise BadInput(
                f"{path} is a text table, but this model takes lightcones, which have three axes; "
                "give them as .npy, .npz, HDF5, netCDF or FITS"
            )
        return _list_layout_variables(read_arrays(path, mapping))


def _list_python_variables(source_name: str, x: Any) -> list[Variable]:
    """List all that an object in memory holds."""
    if isinstance(x, h5py.Dataset | h5py.Group):  # the rest of its file describes it too
        return _list_layout_variables(read_hdf5_group(x if isinstance(x, h5py.Group) else x.file, source_name))
    return list_object_variables(source_name, x)


def _list_layout_variables(dataset: Dataset) -> list[Variable]:
    """List a file of named arrays by its layout: one of reion's sets, a lightcone of 21cmFAST, or any other."""
    if is_set(dataset.attributes):
        return list_set_variables(dataset)
    return list_21cmfast_variables(dataset) if is_21cmfast(dataset) else list_dataset_variables(dataset)


def _checked_cubes(
    source_name: str, variables: list[Variable], trained: TrainedLightcones, mapping: NameMapping, noise_free: bool
) -> Cubes | ObserversCube:
    """Find the brightness temperature among the variables, and check all the others against the model."""
    geometry = trained.geometry
    other_cubes = {variable.name for variable in variables if variable.values.ndim >= 3}
    mapping = bind_mapping(mapping, variables)
    variables = resolve_names(variables, mapping)
    cube = find_brightness(source_name, variables, mapping, bool(trained.simulator.rsd))
    # The attributes of other cubes, such as their units and packing, say nothing about the brightness.
    other_cubes.discard(cube.name)
    other_groups = tuple(f"{name}/" for name in other_cubes)
    variables = [
        variable for variable in variables if variable is not cube and not variable.name.startswith(other_groups)
    ]
    variables = select_beams(source_name, variables)
    if trained.telescope and is_observers_cube(cube, variables, geometry):
        opened = open_observers_cube(source_name, cube, variables, geometry, trained.telescope, noise_free)
        require_understood(source_name, variables, tuple(cube.values.shape[axis] for axis in opened.axes), 1, "")
        of_line, _ = check_band(source_name, opened.stated_lines(variables), geometry)
        variables = opened.restrict_flags_to_band(variables)
        refuse_differences(source_name, [*of_line, *_other_differences(source_name, cube, variables, trained)])
        return opened
    if trained.simulator.template:  # an evolving box has no seams, so any stretch of it will do
        cube, variables = cut_to_band(source_name, cube, variables, geometry)
    cubes = arrange_axes(source_name, cube, variables, geometry.shape)
    stack_dimension = cube.dimensions[cubes.axes[0]] if cube.dimensions else ""
    require_understood(source_name, variables, geometry.shape, len(cubes), stack_dimension)
    band_differences, farthest_first = check_band(source_name, variables, geometry)
    refuse_differences(
        source_name,
        [
            *band_differences,
            *check_cells(source_name, variables, geometry),
            *check_channel_width(source_name, variables, geometry),
            *_other_differences(source_name, cube, variables, trained),
        ],
    )
    return dataclasses.replace(cubes, farthest_first=farthest_first)


def _other_differences(
    source_name: str, cube: Variable, variables: list[Variable], trained: TrainedLightcones
) -> Iterator[Difference]:
    """Yield how the file differs from the model in all but its grid."""
    yield from check_coverage(source_name, variables)
    cosmology = trained.geometry.cosmology.model_dump()
    yield from find_cosmology_differences(source_name, variables, cosmology, COSMOLOGY_TOLERANCE)
    yield from check_options(variables, trained)
    yield from check_conventions(variables, trained)
    yield from check_node_steps(variables, trained)
    yield from check_velocities(cube, variables, trained)
