"""Why an observation was flagged: which of its statistics is off, which way, and what is likely to have caused it.

The first clue is a repair. If the observation looks ordinary in other units or back to front, that is the cause.
Failing that, the pattern of its statistics is read.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from reion.inference.calibration.novelty import Novelty

MAX_STATISTICS = 256
CHANCE_EXCESS = 1.25  # a score within this of the threshold is one that chance often gives
REPAIRED_ABOVE = 0.02  # the p-value from which a repaired observation looks ordinary
DISGUISED_ABOVE = 1e-3  # lower, since a correct observation is far from the simulations once it is 'repaired'
OTHER_MODEL = "parameters outside the prior, or an effect that the simulator lacks"


@dataclass(frozen=True)
class DataCheck:
    """What a simulator knows of the ways in which its observations go wrong.

    This class serves any array of the given `shape`, and a simulator may derive its own from it.
    """

    shape: tuple[int, ...]
    column_names: Sequence[str] = ()

    @property
    def _is_short(self) -> bool:
        return math.prod(self.shape) <= MAX_STATISTICS

    def statistics(self, observed: Tensor) -> Tensor:
        """Return statistics (B, m): the values themselves if they are few, or else the mean and spread of pieces."""
        flat = observed.flatten(1)
        if self._is_short:
            return flat
        pieces = flat.tensor_split(MAX_STATISTICS // 2, 1)
        return torch.stack([moment for piece in pieces for moment in (piece.mean(1), piece.std(1))], 1)

    def names(self) -> list[str]:
        """Name each statistic, in words that can be the subject of a sentence."""
        count = math.prod(self.shape)
        if self._is_short:
            return [f"`{name}`" for name in self.column_names] or [f"x[{index}]" for index in range(count)]
        pieces = np.array_split(np.arange(count), MAX_STATISTICS // 2)
        return [f"the {moment} of values {own[0]} to {own[-1]}" for own in pieces for moment in ("mean", "spread")]

    def get_gain_exponents(self) -> np.ndarray | None:
        """Return the exponents e (m,) with which a gain g multiplies the statistics by gᵉ, or None to skip its test."""
        return None

    def repairs(self, x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yield possible faults, likeliest first, each with what the observation would be without it."""
        for power in (3, 6, 2, 1, 9, 4, 5, 12):
            yield f"units: the values are {10**power:,} times too small", x * 10.0**power
            yield f"units: the values are {10**power:,} times too large", x / 10.0**power
        for axis in range(x.ndim):
            yield f"direction: axis {axis} is reversed", np.flip(x, axis)
        if x.ndim > 1 and x.T.shape == x.shape:
            yield "direction: the axes are transposed", x.T
        yield "units: the sign is reversed", -x

    def disguises(self, x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yield, like `repairs`, faults under which this observation could pass for another kind of simulation."""
        yield from ()

    def cause(self, x: np.ndarray, deviations: np.ndarray) -> str:
        """Guess the cause when no repair helps, from each statistic's deviation in units of its scatter."""
        if self._is_short:
            # Noise puts many values off, each its own way.
            noisy = len(deviations) >= 8 and np.median(np.abs(np.diff(deviations))) > max(
                1.5, 0.8 * np.median(np.abs(deviations))
            )
        else:
            noisy = np.median(deviations[1::2]) > 0.5 * max(1, np.median(np.abs(deviations[::2])))
        return "noise: there is more of it than in the simulations" if noisy else OTHER_MODEL


def reason(
    x: np.ndarray,
    statistics: np.ndarray,
    novelty: Novelty,
    check: DataCheck,
    measure: Callable[[np.ndarray], np.ndarray],
) -> str:
    """Say in a sentence why the observation `x`, with these statistics (m,), was flagged.

    `measure` computes the statistics of a stack of observations, so that repairs can be tried.
    """
    deviations, names = np.nan_to_num(novelty.deviations(statistics)), check.names()
    worst = int(np.abs(deviations).argmax())
    is_named = len(names) == len(deviations)  # a compressor may bring statistics of its own
    way = "high" if deviations[worst] > 0 else "low"
    finding = f"{names[worst] if is_named else f'statistic {worst}'} is too {way}, by {abs(deviations[worst]):.3g}σ"
    if novelty.excess(statistics[None])[0] > CHANCE_EXCESS:
        for cause, repaired in check.repairs(x.astype(float)):
            if novelty.p_values(measure(repaired[None]))[0] > REPAIRED_ABOVE:
                return f"{finding}; likely cause: {cause}"
        if novelty.score(statistics[None])[0] > novelty.score_distance(statistics[None])[0]:
            return _describe_gain(*novelty.estimate_gain(statistics))
        return f"{finding}; likely cause: {check.cause(x, deviations) if is_named else OTHER_MODEL}"
    return f"{finding}; likely cause: chance, which flags 1% of ordinary observations, or a slight fault"


def _describe_gain(log_gain: float, error: float) -> str:
    direction = "high" if log_gain > 0 else "low"
    return (
        f"the scale of the values is too {direction}, by {abs(log_gain) / error:.3g}σ; "
        f"likely cause: gain: the values are about {math.exp(log_gain):.3f} times the model's"
    )


def disguised(x: np.ndarray, novelty: Novelty, check: DataCheck, measure: Callable[[np.ndarray], np.ndarray]) -> str:
    """Return a reason to flag an observation that has passed, if a repaired form looks ordinary too; or else ''."""
    for text, repaired in check.disguises(x):
        if novelty.p_values(measure(repaired[None]))[0] > DISGUISED_ABOVE:
            return text
    return ""
