"""The prior: independent distributions of named parameters.

Estimators and samplers work in the prior's unit cube, whose coordinates are the quantiles of the free parameters. There
every prior is uniform, with density 1, so a product of likelihoods and posteriors counts it once.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from reion.inference.distributions import Distribution, PriorEntry

MAX_OFFSET_IN_WIDTHS = 1000  # of a range whose values are drawn as they are

Ranges = dict[str, tuple[float, float]]


class Prior:
    """The prior that the entries of a [prior] table state.

    Arrays `theta` and `unit` are (..., d), and hold the free parameters in the order of `names`.

    Args:
        entries: for each parameter, [low, high], a fixed number, or a table that `Distribution` describes.
        labels: LaTeX for the parameters whose entries have no label.

    >>> prior = Prior({"a": [4.0, 6.0], "b": 0.5, "c": {"log_uniform": [1, 100]}})
    >>> prior.names, prior.fixed
    (['a', 'c'], {'b': 0.5})
    >>> prior.to_unit(np.array([4.5, 10.0])).round(3), prior.with_fixed(np.array([4.5, 10.0])).tolist()
    (array([0.25, 0.5 ]), [4.5, 0.5, 10.0])
    """

    def __init__(self, entries: Mapping[str, Any], labels: Mapping[str, str] | None = None) -> None:
        self.distributions = {name: Distribution.of(entry) for name, entry in entries.items()}
        self.fixed = {name: one.fixed for name, one in self.distributions.items() if one.fixed is not None}
        self.names = [name for name in self.distributions if name not in self.fixed]
        free = [self.distributions[name] for name in self.names]
        self.low, self.high = np.array([one.support for one in free], float).reshape(-1, 2).T
        with np.errstate(over="ignore"):  # the config's limits refuse such a range, by name
            self.width = self.high - self.low
        self._not_uniform = {index: one.to_scipy() for index, one in enumerate(free) if one.uniform is None}
        # LaTeX without dollar signs, for the parameters that have some.
        self.labels = {
            name: label
            for name, one in zip(self.names, free)
            if (label := one.label.strip("$") or (labels or {}).get(name))
        }

    def __len__(self) -> int:
        return len(self.names)

    @property
    def is_uniform(self) -> bool:
        return not self._not_uniform

    @property
    def ranges(self) -> Ranges:
        """The lowest and highest value of every parameter, fixed ones included."""
        return {name: one.support for name, one in self.distributions.items()}

    def identity(self) -> dict[str, PriorEntry]:
        """The entries without their labels, which change no result."""
        return {name: one.entry(with_label=False) for name, one in self.distributions.items()}

    def marginal(self, names: Iterable[str]) -> Prior:
        """The prior of some of the free parameters."""
        return Prior({name: self.distributions[name].entry() for name in names}, self.labels)

    def with_fixed(self, theta: np.ndarray) -> np.ndarray:
        """Values of the free parameters (..., d), as values of all entries in their order."""
        columns = dict(zip(self.names, np.moveaxis(theta, -1, 0))) | self.fixed
        return np.stack(np.broadcast_arrays(*(columns[name] for name in self.distributions)), -1)

    def to_unit(self, theta: np.ndarray) -> np.ndarray:
        """Points of the unit cube. A value outside the prior gives a coordinate outside [0, 1]."""
        unit = (theta - self.low) / self.width
        for index, distribution in self._not_uniform.items():
            inside = (unit[..., index] >= 0) & (unit[..., index] <= 1)
            unit[..., index] = np.where(inside, distribution.cdf(theta[..., index]), unit[..., index])
        return unit

    def from_unit(self, unit: np.ndarray) -> np.ndarray:
        """The inverse of `to_unit`. It turns uniform random points into draws from the prior."""
        theta = self.low + unit * self.width
        for index, distribution in self._not_uniform.items():
            theta[..., index] = distribution.ppf(unit[..., index].astype(float).clip(0, 1))
        return np.clip(theta, self.low, self.high)

    def log_density(self, theta: np.ndarray) -> np.ndarray:
        """The normalised log prior (...) in the parameters' own units; −∞ outside it."""
        each = np.where((theta >= self.low) & (theta <= self.high), -np.log(self.width), -np.inf)
        for index, distribution in self._not_uniform.items():
            inside = np.isfinite(each[..., index])
            each[..., index] = np.where(inside, distribution.logpdf(theta[..., index]), -np.inf)
        return each.sum(-1)

    def flattened(self) -> Prior:
        """A uniform prior, in which each parameter that is not uniform is replaced by its quantile.

        A network that estimates parameters works in it, and so spends its effort where the prior's mass is.
        """
        edges = enumerate(zip(self.names, self.low, self.high))
        return Prior({name: [0, 1] if n in self._not_uniform else [low, high] for n, (name, low, high) in edges})

    def to_flattened(self, theta: np.ndarray) -> np.ndarray:
        return np.where(np.isin(range(len(self)), list(self._not_uniform)), self.to_unit(theta), theta)

    def from_flattened(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isin(range(len(self)), list(self._not_uniform)), self.from_unit(values), values)

    def _digits_in_offset(self, index: int) -> int:
        """How many leading digits all values of a parameter share."""
        return max(0, math.floor(math.log10(max(abs(self.low[index]), abs(self.high[index])) / self.width[index])))

    def text(self, name: str, value: float, digits: int = 4) -> str:
        """A parameter's value, to so many digits beyond those that its whole range shares.

        >>> Prior({"t": [1234567891.3, 1234567891.5]}).text("t", 1234567891.42)
        '1234567891.42'
        """
        return f"{value:.{digits + self._digits_in_offset(self.names.index(name))}g}"

    @property
    def offsets(self) -> np.ndarray:
        """(d,) A round number near each range that lies far from zero, and 0 for the others.

        >>> Prior({"t": [1234567891.3, 1234567891.5], "a": [4.0, 6.0]}).offsets.tolist()
        [1234567891.0, 0.0]
        """
        edges = zip(self.low.tolist(), self.width.tolist())
        rounded = [round(low, -math.ceil(math.log10(width))) for low, width in edges]
        return np.where(np.abs(self.low) > MAX_OFFSET_IN_WIDTHS * self.width, rounded, 0.0)
