"""Simulator kind `python`: the user's `f(theta, rng) -> ndarray`."""

import contextlib
import pkgutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import field_validator

from hpc.child import ChildError
from hpc.errors import BadInput, JobError
from hpc.hdf5 import open_hdf5
from hpc.ranks import world
from hpc.settings import FIRST_EDITION, Added, fingerprint
from hpc.store import Column, Rows, Store
from hpc.streams import stream
from reion.inference.design import SETS
from reion.io.dataset import Dataset
from reion.io.formats.objects import read_object
from reion.io.layout import set_path
from reion.io.matching import is_mask_name, match
from reion.io.name_mapping import ErrorHint
from reion.io.row_format import AXES, DataFormat
from reion.simulators.base import Simulator
from reion.simulators.builder import DERIVED, SetBuilder, Setup, as_stored, column_for, derived_columns
from reion.simulators.isolation import IsolatedRunner
from reion.simulators.runner import Outcome
from reion.simulators.user_code import definitions

TRIES_FOR_SHAPE = 20
MAX_SIMULATIONS_PER_BATCH = 256
IN_FUNCTION = ErrorHint("x", format_map="{1!r} in place of {0!r}".format, format_drop="x without {0!r}".format)


class Function(Simulator):
    """The settings of a user's `function`, which takes all of the prior's values in order, and a numpy generator."""

    function: str
    folder: str = "."
    deterministic: Annotated[bool, Added(edition=2, before=False)] = False  # a fixed seed in it is not for noise

    path_settings = ("folder",)

    @field_validator("function")
    @classmethod
    def _names_a_function(cls, function: str) -> str:
        module, _, name = function.partition(":")
        if not all(part.isidentifier() for part in [*module.split("."), *name.split(".")]):
            raise ValueError('it should have the form "module:name"')
        return function

    def open(self, setup: Setup, folder: Path) -> SetBuilder:
        return _FunctionBuilder(self, setup, folder)


class _Layout(NamedTuple):
    """The shapes, names and units of what the function returns."""

    columns: dict[str, Column]
    data_format: DataFormat
    keeps_labels: bool  # false for the sets of release 0.1.0, which took values by their position


class _FunctionBuilder(SetBuilder):
    takes_any_rows = True

    def __init__(self, settings: Function, setup: Setup, folder: Path) -> None:
        super().__init__(settings, setup)
        self.name = f"simulator.function = {settings.function!r}"
        self.place = IsolatedRunner(settings.function, settings.folder)
        try:
            text = self.place.load()
        except ChildError as error:
            raise BadInput(f"{self.name} does not load: {error}") from None
        if text is None and not self.place.code.folders and setup.edition > FIRST_EDITION:
            text = "\n".join(definitions(pkgutil.resolve_name(settings.function), set())) or None
        self.fingerprint = world().on_root(lambda: None if text is None else fingerprint(text))
        self.columns, self.format, self.keeps_labels = world().on_root(lambda: self._stored(folder) or self._probe())
        self.axes = self.format.to_axes()

    def identity(self, name: str) -> dict[str, Any]:
        identity = super().identity(name)
        identity["simulator"].pop("deterministic", None)  # it changes no simulation
        if self.prior.fixed:
            identity["order of the prior"] = list(self.prior.distributions)  # the function takes values by position
        return identity | {"code of the simulator's module": self.fingerprint}

    def _stored(self, folder: Path) -> _Layout | None:
        """Read the layout from a stored set, which spares later stages a simulation that may take hours."""
        for name in SETS:
            path = set_path(folder, name)
            with contextlib.suppress(JobError, OSError, KeyError, ValueError):  # the stage that needs it will tell
                store = Store(path)
                if store.attributes["identity"] != self.identity(name) or "x" not in store.columns:
                    continue
                with open_hdf5(path) as file:
                    axes = {key: file[key][:] for key in AXES if key in file}
                self.place.child.close()  # this stage may have nothing to simulate
                keeps_labels = bool(axes) or self.setup.edition > FIRST_EDITION
                columns = {key: own for key, own in store.columns.items() if key == "x" or key.startswith(DERIVED)}
                return _Layout(columns, DataFormat.from_axes(columns["x"].shape, axes), keeps_labels)
        return None

    def _probe(self) -> _Layout:
        """Simulate once, to learn the format of x and to see that its noise is not always the same."""
        points = self.prior.from_unit(stream(self.setup.seed, "probe").random((TRIES_FOR_SHAPE, len(self.prior))))
        for attempt, theta in enumerate(points):
            try:
                values = self.prior.with_fixed(theta).tolist()
                outcome, reseeding = self.place.call("probe", (self.setup.seed, "probe", attempt), values)
                if isinstance(outcome, str):
                    raise BadInput(outcome)
                data_format = _format_of(outcome.x)
                x = _values(outcome.x, data_format)
            except (ChildError, BadInput) as error:
                reason = str(error)
                continue
            if reseeding and not self.settings.deterministic:
                raise BadInput(
                    f"{self.name} repeats its noise: {reseeding} seeds a random generator in the same way at every "
                    "call, so the posterior would be far too narrow. Remove the seed and draw from the argument "
                    "`rng`; or, if those numbers are not noise but a fixed part of the model, set "
                    "simulator.deterministic = true"
                )
            if np.isfinite(x).all():
                return _Layout({"x": column_for(x[None])} | derived_columns(outcome.derived), data_format, True)
            reason = "x is not finite, or is masked"
        raise BadInput(
            f"{self.name} failed at all of {TRIES_FOR_SHAPE} draws from the prior; at {self._point(theta)}: {reason}"
        )

    def _point(self, theta: np.ndarray) -> str:
        return ", ".join(f"{name} = {value!r}" for name, value in zip(self.prior.names, theta.tolist()))

    def simulate(self, name: str, rows: np.ndarray, theta: np.ndarray) -> Iterable[Rows | str]:
        """Quick simulations go to the child in batches. A batch that exits or crashes is done again one by one."""
        done, singly_until, values = 0, 0, self.prior.with_fixed(theta)
        while done < len(rows):
            batch = slice(done, done + (1 if done < singly_until else MAX_SIMULATIONS_PER_BATCH))
            try:
                outcomes = self.place.call(
                    "simulate_some", (self.setup.seed, name), rows[batch].tolist(), values[batch].tolist()
                )
            except ChildError as error:
                if len(rows[batch]) > 1:
                    singly_until = batch.stop
                    continue
                outcomes = [f"{error}, at {self._point(theta[done])}"]
            yield from map(self._stored_form, outcomes)
            done += len(outcomes)

    def _stored_form(self, outcome: Outcome) -> Rows | str:
        if isinstance(outcome, str):
            return outcome
        try:
            x = _values(outcome.x, self.format if self.keeps_labels else _format_of(outcome.x))
        except BadInput as error:
            return str(error)
        return as_stored(x, outcome.derived, self.columns)


def _format_of(x: np.ndarray | Dataset) -> DataFormat:
    data = x if isinstance(x, Dataset) else read_object(x, "x")
    masks = [n for n, a in data.variables.items() if n == "mask" or (is_mask_name(n) and a.values.dtype.kind == "b")]
    if masks and len(masks) < len(data.variables):
        arrays = {name: array for name, array in data.variables.items() if name not in masks}
        data = replace(data, variables=arrays, is_table=len(arrays) > 1)
    data_format = DataFormat.of(data)
    if not np.prod(data_format.shape):
        raise BadInput("it returned no values, not an array of real numbers")
    return data_format


def _values(x: np.ndarray | Dataset, data_format: DataFormat) -> np.ndarray:
    """Return one simulation's x, in the order and the units of the first."""
    if isinstance(x, np.ndarray):
        return np.atleast_1d(x)
    if (own := _format_of(x)).shape != data_format.shape:
        raise BadInput(f"x has shape {own.shape}, where other simulations have {data_format.shape}")
    return np.asarray(match(x, data_format, IN_FUNCTION)[0])
