"""Reading observations, from files or from memory, for a model of the user's own simulator or table."""

import functools
import json
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import BadInput
from reion.io.dataset import Dataset
from reion.io.formats.objects import read_object
from reion.io.generic_reader import is_own_set, read_file
from reion.io.matching import match
from reion.io.name_mapping import PYTHON_HINT, ErrorHint, NameMapping
from reion.io.observations import Observations, ReadOptions
from reion.io.row_format import AXES, DataFormat

USERS_KINDS = ("python", "table")

type Converter = Callable[[Dataset, ErrorHint], Dataset]


def read_files(
    paths: list[Path],
    read_options: ReadOptions,
    model: DataFormat,
    simulator: dict[str, Any],
    expected_names: Collection[str] = (),
    convert: Converter | None = None,
) -> list[Observations]:
    """Return a stack of observations for each file. Each is read and checked when it is opened.

    Args:
        simulator: the settings of the model's simulator, with which one of reion's own sets is compared.
        expected_names: lower-case column names beside the model's, which help to find a table's header.
        convert: is applied to each dataset after --map and --drop, and before its default unit.
    """
    mapping = NameMapping(read_options.mapped, read_options.dropped)
    column_names = {*model.names, *expected_names, *map(str.lower, read_options.mapped)}

    def read_stack(path: Path) -> Any:
        data = read_file(path, column_names, mapping)
        if is_own_set(data):
            if not mapping.is_dropped("config"):
                _require_same_simulator(data, simulator)
            data = own_set(data)
        return _match_dataset(data, mapping, model, convert)

    for path in paths:
        if mapping.unmatched:
            mapping.bind_dataset(read_file(path, column_names, mapping))
    mapping.validate_all_matched()
    return [Observations(str(path), functools.partial(read_stack, path)) for path in paths]


def read_observation(
    x: Any, read_options: ReadOptions, model: DataFormat, convert: Converter | None = None
) -> np.ndarray:
    """Return the observations in a Python object as a stack in the model's format. `convert` is as in `read_files`."""
    mapping = NameMapping(read_options.mapped, read_options.dropped, PYTHON_HINT)
    data = read_object(x, "x", apply_default_unit=False)
    mapping.bind_dataset(data).validate_all_matched()
    return np.asarray(_match_dataset(data, mapping, model, convert)[:])


def _match_dataset(data: Dataset, mapping: NameMapping, model: DataFormat, convert: Converter | None) -> Any:
    data = mapping.map_dataset(data)
    if convert:
        data = convert(data, mapping.hint)
    return match(data.apply_default_unit(), model, mapping.hint)


def own_set(data: Dataset) -> Dataset:
    """Return the x of one of reion's own sets, with the names, units and coordinates that the set stores for it."""
    x = data.variables["x"]
    stored_format = DataFormat.from_axes(
        x.values.shape[1:], {n: data.variables[n].values for n in AXES if n in data.variables}
    )
    return stored_format.label(replace(data, variables={"x": x}))


def _require_same_simulator(data: Dataset, simulator: dict[str, Any]) -> None:
    """Refuse one of reion's own sets if it was made by another simulator than the model's."""
    if "config" not in data.attributes:
        return
    of_set = json.loads(data.attributes["config"])["simulator"]
    # A table may hold a function's simulations, so only another kind or another function shows a mix-up.
    key = "function" if of_set["kind"] in USERS_KINDS else "kind"
    if key in of_set and key in simulator and of_set[key] != simulator[key]:
        raise BadInput(
            f"{data.source_name} was simulated with simulator.{key} = {of_set[key]!r}, but the model with "
            f"{simulator[key]!r}. To try the model on another simulator's output, give --drop config"
        )
