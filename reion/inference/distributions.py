"""The distribution of one parameter, as an entry of the config's [prior] table states it."""

import math
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator
from scipy import stats

from hpc.settings import Settings

NORMAL_REACH = 5.0  # in σ; one draw in 1.7 million lies beyond, and float32 could not tell those quantiles apart
MAX_RANGE_DISTANCE = 30.0  # in σ from the mean

Pair = Annotated[list[float], Field(min_length=2, max_length=2)]
PriorEntry = float | list[float] | dict[str, Any]


class Distribution(Settings):
    """One of `uniform = [low, high]`, `normal = [mean, σ]`, `log_uniform = [low, high]` and `fixed = value`.

    A normal distribution is truncated to its `range`, or else at 5σ. `label` is LaTeX, without dollar signs.

    >>> Distribution.of({"normal": [1.0, 0.5], "range": [0, 2]}).support
    (0.0, 2.0)
    """

    uniform: Pair | None = None
    normal: Pair | None = None
    log_uniform: Pair | None = None
    fixed: float | None = None
    range: Pair | None = None
    label: str = Field("", max_length=200)

    @classmethod
    def of(cls, entry: Any) -> Self:
        """Read an entry in any of its forms: [low, high], a fixed number, or a table."""
        if isinstance(entry, dict):
            return cls.model_validate({key: _plain(value) for key, value in entry.items()})
        entry = _plain(entry)
        return cls.model_validate({"uniform" if isinstance(entry, list) else "fixed": entry})

    @model_validator(mode="after")
    def _is_one_distribution(self) -> Self:
        kinds = [kind for kind in ("uniform", "normal", "log_uniform", "fixed") if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError("needs exactly one of uniform, normal, log_uniform and fixed")
        if self.range and not self.normal:
            raise ValueError(f"has a range, which is only for a normal distribution; {kinds[0]} states its own")
        for edges in (self.uniform, self.log_uniform, self.range):
            if edges and not edges[0] < edges[1]:
                raise ValueError("must be [low, high] with low < high")
        if self.log_uniform and self.log_uniform[0] <= 0:
            raise ValueError("must have positive edges; log_uniform takes the values, not their logarithms")
        if self.normal and self.normal[1] <= 0:
            raise ValueError("must be [mean, σ] with σ > 0")
        if self.normal and self.range:
            mean, sigma = self.normal
            if max(self.range[0] - mean, mean - self.range[1]) > MAX_RANGE_DISTANCE * sigma:
                raise ValueError(f"has a range that is over {MAX_RANGE_DISTANCE:g}σ from its mean")
        return self

    @property
    def support(self) -> tuple[float, float]:
        """The lowest and the highest value that the parameter can take."""
        if self.normal is None:
            low, high = self.uniform or self.log_uniform or [self.fixed, self.fixed]  # type: ignore[list-item]
            return low, high
        (mean, sigma), (low, high) = self.normal, self.range or (-math.inf, math.inf)
        peak = min(max(mean, low), high)
        return max(low, peak - NORMAL_REACH * sigma), min(high, peak + NORMAL_REACH * sigma)

    def to_scipy(self) -> Any:
        """The frozen scipy distribution of a parameter that is not fixed."""
        low, high = self.support
        if self.normal:
            mean, sigma = self.normal
            return stats.truncnorm((low - mean) / sigma, (high - mean) / sigma, mean, sigma)
        return stats.loguniform(low, high) if self.log_uniform else stats.uniform(low, high - low)

    def entry(self, with_label: bool = True) -> PriorEntry:
        """The shortest entry that states this distribution."""
        table = self.model_dump(exclude_defaults=True, exclude=set() if with_label else {"label"})
        if table.keys() in ({"uniform"}, {"fixed"}):
            return table.popitem()[1]
        return table


def _plain(value: Any) -> Any:
    """Tuples and numpy's numbers, as a notebook has them, in the types that TOML has."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
