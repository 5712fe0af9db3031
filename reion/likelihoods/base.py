"""What the likelihoods share: their settings, what they ask of a simulator, and Gaussian errors."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol

import numpy as np
from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator
from pydantic_core import PydanticCustomError

from hpc.errors import BadInput
from hpc.settings import Added, Settings
from hpc.store import Rows
from reion.inference.rounds.terms import Term, digest_of
from reion.io.measurement_errors import MeasuredValues
from reion.io.measurements import Table, TableSource

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PUBLISHED = Path(__file__).parent / "data"
PUBLISHED_TABLE = "published"  # stands for the published data in a list of tables
MAX_TABLE_COUNT = 20


class Predictor(Protocol):
    """What a likelihood asks of an opened simulator."""

    axes: Rows

    @property
    def derived_names(self) -> list[str]: ...
    @property
    def closed_forms(self) -> Mapping[str, Callable[..., np.ndarray]]: ...
    @property
    def little_h(self) -> float | None: ...


class Measurements(Settings):
    """The settings of one likelihood.

    Attributes:
        table: a file, the columns themselves, or a list of these. Without it, the published data are used.
        map, drop: the table's columns that have other names, and those to ignore.
    """

    table: TableSource | list[TableSource] | None = None
    map: Annotated[dict[str, str], Added(edition=2, before={})] = {}
    drop: Annotated[list[str], Added(edition=2, before=[])] = []

    @field_validator("table", mode="wrap")
    @classmethod
    def _validate_table(cls, table: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(table, list) and not 1 <= len(table) <= MAX_TABLE_COUNT:
            raise ValueError(f"the list has {len(table)} tables; allowed: 1 to {MAX_TABLE_COUNT}")
        try:
            return validate(table)
        except ValidationError:
            message = "it should be a file name, columns of numbers or words, or a list of those"
            raise PydanticCustomError("table_type", message) from None

    def build_terms(self, name: str, section: str, predictor: Predictor) -> dict[str, Term]:
        """Return one likelihood for each table. Those of a list are named `name`_1, `name`_2 and so on."""
        key = f"{section}.{name}"
        if not isinstance(self.table, list):
            return {name: self.term(key, self.table, predictor)}
        terms, numbers_by_digest = {}, dict[str, int]()
        for number, source in enumerate(self.table, 1):
            term = self.term(key, None if source == PUBLISHED_TABLE else source, predictor)
            if (earlier := numbers_by_digest.setdefault(digest_of(term.contents()), number)) != number:
                raise BadInput(f"{key}.table has the same data as its tables {earlier} and {number}; remove one")
            term.title += f", table {number}" + (f": {Path(source).name}" if isinstance(source, str) else "")
            terms[f"{name}_{number}"] = term
        return terms

    @abstractmethod
    def term(self, key: str, source: TableSource | None, predictor: Predictor) -> Term:
        """Return the likelihood of one table, or of the published one. `key` is such as "likelihoods.tau"."""

    def read_table(
        self, key: str, source: TableSource | Path, columns: Mapping[str, Sequence[str]], little_h: float | None = None
    ) -> Table:
        """Read a user's table with `map` and `drop`, or the published one at a Path without them."""
        if isinstance(source, Path):
            return Table(str(source), columns, f"{key}.table", little_h)
        return Table(source, columns, f"{key}.table", little_h, mapped=self.map, dropped=self.drop)


class GaussianMeasurements(Measurements):
    """Settings of values with errors. `limit_confidence` is the confidence level of limits that have no error."""

    limit_confidence: Annotated[float | None, Added(edition=2, before=None)] = Field(None, gt=0.5, lt=1)


def require_quantity(key: str, predictor: Predictor, quantity: str, axes: tuple[str, ...], advice: str) -> None:
    """Refuse a simulator that does not derive this quantity on these axes."""
    if quantity not in predictor.derived_names or not predictor.axes.keys() >= set(axes):
        raise BadInput(f"{key} needs a simulator that gives `{quantity}`, such as {advice}")


class GaussianErrors:
    """Values (P,) with errors σ₊ and σ₋, each a measurement, an upper limit or a lower limit.

    With d = model − value, ln L = −Σ d² / 2σ², where σ is σ₊ for d > 0 and σ₋ for d < 0. A limit costs nothing on its
    allowed side.
    """

    def __init__(self, measured: MeasuredValues) -> None:
        self.values, self.plus, self.minus, self.kinds = measured
        self._weights_above = np.where(self.kinds == "lower", 0, 1 / self.plus)
        self._weights_below = np.where(self.kinds == "upper", 0, 1 / self.minus)

    def select_rows(self, rows: np.ndarray) -> GaussianErrors:
        return GaussianErrors(MeasuredValues(*(column[rows] for column in self.contents())))

    def contents(self) -> list[np.ndarray]:
        return [self.values, self.plus, self.minus, self.kinds]

    def compute_deviations(self, model: np.ndarray) -> np.ndarray:
        """Return d / σ (..., P) of predictions (..., P)."""
        differences = model - self.values
        return differences * np.where(differences > 0, self._weights_above, self._weights_below)

    def log_likelihood(self, model: np.ndarray) -> np.ndarray:
        """Return ln L (...) of predictions (..., P)."""
        return -np.square(self.compute_deviations(model)).sum(-1) / 2

    def draw(self, axes: Axes, x: np.ndarray, rows: Any = slice(None), colour: str = "black", **style: Any) -> None:
        """Draw some of the values at positions x, with arrows for limits."""
        kinds, errors = self.kinds[rows], [self.minus[rows], self.plus[rows]]
        limits = {"uplims": kinds == "upper", "lolims": kinds == "lower"}
        axes.errorbar(x, self.values[rows], errors, fmt="o", markersize=3, **limits, color=colour, **style)


class GaussianTerm(Term):
    """A likelihood whose predictions are compared directly with `data`."""

    data: GaussianErrors

    def log_likelihood(self, values: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return self.data.log_likelihood(values)

    def compute_deviations(self, values: np.ndarray) -> np.ndarray:
        return self.data.compute_deviations(values)
