"""Quantities that a simulator infers by its own method, beside the parameters."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from hpc.store import Rows
from reion.reporting.text import TextTable


class HeldOutDraws(NamedTuple):
    """Simulations that the model was not fitted to, with draws from their posteriors."""

    simulations: Rows  # their stored columns, (N, ...)
    unit: np.ndarray  # (N, n, d), in the prior's unit cube


class OwnQuantities(ABC):
    """A map from the parameters' posterior to that of further quantities, which is stored in the model."""

    name: ClassVar[str]  # of the model's attribute, of the arrays in its file, and of the entry in the metrics

    @abstractmethod
    def arrays(self) -> Rows:
        """All that a model file has to keep."""

    @abstractmethod
    def infer(self, unit: np.ndarray, rng: np.random.Generator) -> Rows:
        """Named results (B, ...), from draws (B, n, d) in the prior's unit cube."""

    @abstractmethod
    def summarise(self, results: Rows) -> Rows:
        """The small arrays (B, ...) that stand for those results where the draws are left out."""

    @abstractmethod
    def constants(self) -> tuple[Rows, dict[str, Any]]:
        """The datasets and the attributes that the output of `infer` needs once."""

    @abstractmethod
    def columns(self, summaries: Rows, index: int) -> dict[str, str]:
        """Titles and texts that go beside one observation's parameters on the screen."""

    @abstractmethod
    def table(self, summaries: Rows, labels: dict[int, str]) -> TextTable:
        """A further table for the screen, of the observations that have a label."""

    @abstractmethod
    def calibrated(self, held_out: HeldOutDraws, axes: Rows, rng: np.random.Generator) -> Self:
        """With intervals that are wide enough for the calibration set."""

    @abstractmethod
    def diagnose(self, held_out: HeldOutDraws, axes: Rows, rng: np.random.Generator) -> dict[str, Any]:
        """The coverage on the test set, for the metrics."""

    @staticmethod
    @abstractmethod
    def report(diagnosis: dict[str, Any]) -> TextTable:
        """That diagnosis as a table of the report."""
