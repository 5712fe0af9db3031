"""The reionization history as a part of a model: what `infer` writes and shows of it, and how it is checked."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from hpc.store import Rows
from reion.inference.calibration.scores import QUANTILES
from reion.reporting.text import TextTable, interval
from reion.simulators.lightcone.history import History, own_histories
from reion.simulators.quantities import HeldOutDraws, OwnQuantities
from reion.verdict import MIN_CONCLUSIVE_SIMULATIONS

REDSHIFTS_ON_SCREEN, STEP_IN_REPORT = 5, 4


@dataclass(frozen=True)
class ReionizationHistory(OwnQuantities):
    """x_HI(z), and the midpoint at which x_HI = 1/2.

    `x_hi` is (B, 5, K): quantiles at the `redshifts`. `midpoint` is (B, draws), and ∓∞ below or above those redshifts.
    """

    regression: History
    slice_groups: int

    name = "history"

    @property
    def redshifts(self) -> np.ndarray:
        return self.regression.redshifts

    def arrays(self) -> Rows:
        return self.regression._asdict()

    def infer(self, unit: np.ndarray, rng: np.random.Generator) -> Rows:
        x_hi, midpoints = [], []
        for draws in unit:
            histories = self.regression.draw(draws, rng)
            x_hi.append(np.quantile(histories, QUANTILES, axis=0))
            midpoints.append(self.regression.midpoints(histories))
        return {"x_hi": np.stack(x_hi), "midpoint": np.stack(midpoints)}

    def summarise(self, results: Rows) -> Rows:
        quantiles = np.quantile(results["midpoint"], QUANTILES, axis=1, method="nearest").T
        return {"x_hi": results["x_hi"], "midpoint_quantiles": quantiles}

    def constants(self) -> tuple[Rows, dict[str, Any]]:
        return {"redshifts": self.redshifts}, {"x_hi_scatter": self.regression.scatter}

    def columns(self, summaries: Rows, index: int) -> dict[str, str]:
        """The midpoint is a limit where its interval leaves the lightcone."""
        _, low, median, high, _ = summaries["midpoint_quantiles"][index]
        if math.isfinite(low) and math.isfinite(high):
            return {"z at x_HI = 0.5": interval(low, median, high)}
        limits = []
        if low > -math.inf:
            limits.append(f"> {min(low, self.redshifts[-1]):.2f}")
        if high < math.inf:
            limits.append(f"< {max(high, self.redshifts[0]):.2f}")
        return {"z at x_HI = 0.5": " ".join(limits) or "unknown"}

    def table(self, summaries: Rows, labels: dict[int, str]) -> TextTable:
        shown = slice(None, None, len(self.redshifts) // (REDSHIFTS_ON_SCREEN - 1))
        rows = [
            [label, *(f"{m:.3f} +{b - m:.3f} −{m - a:.3f}" for _, a, m, b, _ in summaries["x_hi"][index].T[shown])]
            for index, label in labels.items()
        ]
        return TextTable(["x_HI at", *(f"z = {z:.2f}" for z in self.redshifts[shown])], rows)

    def _truths(self, held_out: HeldOutDraws, axes: Rows) -> np.ndarray:
        return own_histories(held_out.simulations["x_hi"], axes["redshifts"], self.slice_groups)

    def calibrated(self, held_out: HeldOutDraws, axes: Rows, rng: np.random.Generator) -> Self:
        return replace(self, regression=self.regression.widened(held_out.unit, self._truths(held_out, axes), rng))

    def diagnose(self, held_out: HeldOutDraws, axes: Rows, rng: np.random.Generator) -> dict[str, Any]:
        return self.regression.coverage(self.regression.draw(held_out.unit, rng), self._truths(held_out, axes))

    @staticmethod
    def report(diagnosis: dict[str, Any]) -> TextTable:
        rows = [
            [f"x_HI at z = {z:.2f}", diagnosis["rows"], *(f"{shares[n]:.1%}" for shares in diagnosis["x_hi"].values())]
            for n, z in list(enumerate(diagnosis["redshifts"]))[::STEP_IN_REPORT]
        ]
        if midpoint := diagnosis["midpoint"]:
            rows.append(["z at x_HI = 0.5", diagnosis["midpoint_rows"], *(f"{s:.1%}" for s in midpoint.values())])
        note = (
            "How often the intervals hold a test lightcone's own history, which is a smooth curve through the "
            "mean neutral fractions of its stretches. They include the regression's error and cosmic variance, and "
            "cover more than they state where the gas is wholly ionized or neutral."
        )
        passed = diagnosis["covers"]
        if passed and diagnosis["rows"] < MIN_CONCLUSIVE_SIMULATIONS:
            passed = None
            note += f" No check failed, but on under {MIN_CONCLUSIVE_SIMULATIONS} lightcones that is inconclusive."
        return TextTable(
            ["Quantity", "Lightcones", "68% interval covers", "95% interval covers"],
            rows,
            title="The reionization history",
            note=note,
            passed=passed,
        )
