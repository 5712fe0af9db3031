"""The factors of an explicit likelihood. Each compares n predicted values with its data."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np


class Term(ABC):
    """One factor of the likelihood. `title` names its data, in words that can stand within a sentence."""

    title: str
    excluded_row_count = 0  # rows of its table that a cut leaves out

    @abstractmethod
    def contents(self) -> list[np.ndarray]:
        """Return all that decides this likelihood, so that a change to it is noticed."""

    @abstractmethod
    def log_likelihood(self, values: np.ndarray, theta: np.ndarray) -> np.ndarray:
        """Return ln L (M,) for predictions (M, n) at the free parameters (M, d)."""

    def compute_deviations(self, values: np.ndarray) -> np.ndarray | None:
        """Return each datum's distance (M, P) from predictions (M, n), in σ. It is 0 for a limit that they satisfy.

        A term that does not know its data returns None.
        """
        return None

    def figure(self, values: np.ndarray) -> Any:
        """Draw the data over the predictions (M, n) of the posterior's draws, or return None."""
        return None


class ClosedFormTerm(Term):
    """A term whose predictions need no simulation."""

    @abstractmethod
    def predict(self, theta: np.ndarray) -> np.ndarray:
        """Return the predictions (M, n) at the free parameters (M, d)."""


class SimulatedTerm(Term):
    """A term whose predictions come from simulations, and between those from an emulator. `quantity` names them."""

    quantity: str

    @abstractmethod
    def observe(self, quantities: dict[str, np.ndarray]) -> np.ndarray:
        """Return the predictions (N, n) from the derived quantities (N, ...) of simulations."""


def digest_of(arrays: list[np.ndarray]) -> str:
    """Return a hash of some data."""
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()


def digests_of(terms: Mapping[str, Term]) -> dict[str, str]:
    """Return a hash of each term, which changes whenever its data do."""
    return {name: digest_of(term.contents()) for name, term in terms.items()}
