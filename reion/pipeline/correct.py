"""The search for a correction on the calibration set. It ends with a posterior that is safe there, however wide."""

from typing import Any

import numpy as np

from hpc.ranks import world
from reion.inference.calibration.checks import (
    TOLERATED_MISS,
    covers_too_little,
    diagnose,
    is_safe,
    leans_narrow,
    may_replace,
    preference,
)
from reion.inference.calibration.correction import Correction, fitted_moves, fitted_power
from reion.inference.calibration.scores import Scores
from reion.pipeline.posteriors import HeldOut
from reion.verdict import MIN_SIMULATIONS_TO_FIT

MAX_SIMULATIONS_TO_FIT = 2000
WIDENINGS = (1.05, 1.1, 1.2, 1.35, 1.5, 1.75, 2.0, 2.5, 3.0, 4.0, 6.0, 10.0)
SLIGHT_WIDENINGS = WIDENINGS[:2]  # with many parameters, these can beat a move whose many numbers fit chance
POWERS = (0.5, 0.2, 0.05, 0.01, 1e-3, 1e-5, 1e-9)  # the last leaves the prior
POOLED_WIDENINGS = tuple(np.geomspace(1, 2, 16)[1:].round(3).tolist())
POOLED_POWERS = (1.0, 0.7, *POWERS)

Diagnosis = dict[str, Any]


class _Search:
    """The corrections that have been tried. Every method is collective, and leaves the same results on every rank."""

    def __init__(self, held_out: HeldOut, label: str) -> None:
        self.held_out, self.label = held_out, label
        self.rows = np.arange(min(len(held_out.truth), MAX_SIMULATIONS_TO_FIT))
        held_out.sample(1.0, label)
        self.raw = self._diagnose(Correction())
        self.allowed = [(Correction(), self.raw)] if is_safe(self.raw) else []

    def _diagnose(self, correction: Correction) -> Diagnosis:
        return world().on_root(lambda: diagnose(self.held_out.scores(correction), self.held_out.run.prior))

    @property
    def is_calibrated(self) -> bool:
        return any(diagnosis["passed"] for _, diagnosis in self.allowed)

    def accepts(self, correction: Correction) -> bool:
        diagnosis = self._diagnose(correction)
        if not may_replace(self.raw, diagnosis):
            return False
        self.allowed.append((correction, diagnosis))
        return True

    def accepts_power(self, power: float) -> bool:
        self.held_out.sample(power, f"{self.label}, tempered")
        return self.accepts(Correction(power))

    def try_fitted_moves(self, power: float) -> Correction:
        """Try each fitted shift and scaling, widened by its standard error. Return the least sensitive to outliers."""
        held_out, rows = self.held_out, self.rows
        fitted = world().on_root(lambda: fitted_moves(power, held_out.draws(power, rows), held_out.truth[rows]))
        moves = [move.widened(1 + (2 * len(rows)) ** -0.5, held_out.truth.shape[1]) for move in fitted]
        for move in moves:
            self.accepts(move)
        return moves[-1]

    def fitted_power(self) -> float:
        """Fit a power of the density, and lower it by about its standard error, which widens the posterior."""
        held_out, rows = self.held_out, self.rows
        power = world().on_root(
            lambda: fitted_power(held_out.draws(1.0, rows), held_out.density(held_out.truth[rows], rows))
        )
        return float(f"{power * (1 - 2 * len(rows) ** -0.5):.3g}")

    def widen_until_safe(self, start: Correction, factors: tuple[float, ...] = WIDENINGS) -> None:
        """Widen a correction in steps, up to the first that is safe."""
        for factor in factors:
            if self.accepts(start.widened(factor, self.held_out.truth.shape[1])):
                return

    def widen_while_narrow(self) -> None:
        """Try slight widenings if all that passed leans narrow, since it would often fail on the next set."""
        for factor in SLIGHT_WIDENINGS:
            passed = [pair for pair in self.allowed if pair[1]["passed"]]
            if not passed or not all(leans_narrow(diagnosis) for _, diagnosis in passed):
                return
            self.accepts(passed[0][0].widened(factor, self.held_out.truth.shape[1]))


def _preference(diagnosis: Diagnosis) -> tuple[bool | float, ...]:
    """Rank corrections as estimators are ranked, but put any that leans narrow behind the others of its verdict."""
    *verdict, merit = preference(diagnosis)
    return *verdict, not leans_narrow(diagnosis), merit


def best_correction(held_out: HeldOut, label: str, may_correct: bool) -> tuple[Correction, dict[str, Diagnosis]]:
    """Return the correction to deliver, and the diagnoses of the `raw` and any `corrected` posterior. Collective."""
    search, starts = _Search(held_out, label), [Correction()]
    if len(held_out.truth) < MIN_SIMULATIONS_TO_FIT:
        may_correct &= covers_too_little(search.raw)
    elif may_correct and not search.is_calibrated:
        if not is_safe(search.raw):
            search.widen_until_safe(Correction(), SLIGHT_WIDENINGS)
        starts.append(search.try_fitted_moves(1.0))
        if not search.is_calibrated:
            # Stretching would pull modes apart, where a power widens each where it stands.
            power = search.fitted_power()
            search.accepts_power(power)
            starts += [Correction(power), search.try_fitted_moves(power)]
    if may_correct and not search.is_calibrated and not is_safe(search.raw):
        for start in starts:
            search.widen_until_safe(start)
        for power in POWERS:
            if search.allowed:
                break
            search.accepts_power(power)
    if may_correct and len(held_out.truth) >= MIN_SIMULATIONS_TO_FIT:
        search.widen_while_narrow()
    correction, best = max(search.allowed or [(Correction(), search.raw)], key=lambda pair: _preference(pair[1]))
    return correction, {"raw": search.raw} | ({"corrected": best} if correction.changes else {})


def diagnose_pooled(held_out_sets: list[HeldOut], correction: Correction) -> Diagnosis:
    """Diagnose the corrected posteriors of all `held_out_sets` as one sample. Collective."""
    prior = held_out_sets[0].run.prior
    return world().on_root(
        lambda: diagnose(Scores.joined([held_out.scores(correction) for held_out in held_out_sets]), prior)
    )


def widen_until_covering(
    held_out_sets: list[HeldOut], start: Correction, label: str
) -> tuple[Correction, dict[str, Diagnosis]]:
    """Return the least widening of `start` that covers on the pooled sets, and diagnoses like `best_correction`.

    Passing the checks is not enough on so few simulations: the measured coverage of every interval and joint region
    has to be within TOLERATED_MISS of its level. Collective.
    """

    def sample_posteriors(power: float) -> None:
        for held_out in held_out_sets:
            held_out.sample(power, label if power == 1 else f"{label}, tempered")

    def find_correction() -> tuple[Correction, Diagnosis]:
        sample_posteriors(start.power)
        dimensions = held_out_sets[0].truth.shape[1]
        for correction in [start, *(start.widened(factor, dimensions) for factor in POOLED_WIDENINGS)]:
            diagnosis = diagnose_pooled(held_out_sets, correction)
            if diagnosis["shortfall"] <= TOLERATED_MISS:
                return correction, diagnosis
        # Scaling moves separate modes off the truth, whereas a power widens each mode about its own peak. A power
        # cannot remove the sampling noise in `shortfall`, so the criterion is a statistical test.
        for power in POOLED_POWERS:
            correction = start._replace(power=start.power * power)
            sample_posteriors(correction.power)
            diagnosis = diagnose_pooled(held_out_sets, correction)
            if not diagnosis["undercovers"] and not leans_narrow(diagnosis):
                break
        return correction, diagnosis

    sample_posteriors(1.0)
    raw = diagnose_pooled(held_out_sets, Correction())
    correction, corrected = find_correction()
    return correction, {"raw": raw} | ({"corrected": corrected} if correction.changes else {})
