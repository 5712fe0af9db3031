"""The simplest base for a simulator that is a plug-in."""

from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from hpc.errors import BadInput
from hpc.ranks import world
from hpc.store import Column, Rows
from hpc.streams import Key, stream
from reion.io.formats.objects import read_object
from reion.simulators.base import Simulator
from reion.simulators.builder import SetBuilder, Setup, as_stored, column_for, derived_columns
from reion.simulators.extras import split_extras
from reion.simulators.runner import describe


class Simulation(Simulator):
    """A simulator with settings of its own, which are its fields. Implement `simulate`; it runs in each rank."""

    @abstractmethod
    def simulate(self, values: dict[str, float], rng: np.random.Generator) -> Any:
        """One array x, or a pair of x and a dict of derived quantities.

        Args:
            values: every entry of the prior, fixed ones included, by name.
            rng: the generator from which all random numbers have to come.
        """

    def open(self, setup: Setup, folder: Path) -> SetBuilder:
        return _SimulationBuilder(self, setup)


class _SimulationBuilder(SetBuilder):
    takes_any_rows = True

    def __init__(self, settings: Simulation, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.columns = world().on_root(self._columns)

    def _columns(self) -> dict[str, Column]:
        """From one simulation at the prior's centre."""
        try:
            x, derived = self._call(self.prior.from_unit(np.full(len(self.prior), 0.5)), ("probe",))
        except Exception as error:
            kind = self.settings.kind
            raise BadInput(f'simulator.kind = "{kind}" failed at the centre of the prior: {describe(error)}') from None
        return {"x": column_for(x[None])} | derived_columns(derived)

    def _call(self, theta: np.ndarray, key: Key) -> tuple[np.ndarray, Rows]:
        values = {name: float(value) for name, value in self.named(theta).items()}
        x, derived = split_extras(self.settings.simulate(values, stream(self.setup.seed, *key)))
        return np.atleast_1d(read_object(x, "x").get_real_values("x")), derived

    def simulate(self, name: str, rows: np.ndarray, theta: np.ndarray) -> Iterable[Rows | str]:
        for row, point in zip(rows, theta):
            try:
                x, derived = self._call(point, (name, row))
            except Exception as error:
                yield describe(error)
            else:
                yield as_stored(x, derived, self.columns)
