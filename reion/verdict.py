"""Whether a model's error bars can be believed. It loads nothing heavy, since `reion status` shows it too."""

import math
from typing import Any, NamedTuple

UNCHECKED, INCONCLUSIVE = "unchecked", "inconclusive"
UNSAFE = ("biased", "overconfident")
# On fewer, a correction's chance bias would shift a good posterior by over σ/4, so a posterior is then only widened.
MIN_SIMULATIONS_TO_FIT = 200

# On N simulations, the checks have a power of at least 80% against error bars that are too narrow by a factor of
# exp(DETECTION_SCALE / √N). benchmarks/check_power.py measures it; one parameter is the least favourable case.
DETECTION_SCALE = 3.2
MIN_DETECTABLE_FACTOR = 1.06  # for any N, since the checks tolerate a coverage error of 0.02
REQUIRED_DETECTABLE_FACTOR = 1.3
MIN_CONCLUSIVE_SIMULATIONS = math.ceil((DETECTION_SCALE / math.log(REQUIRED_DETECTABLE_FACTOR)) ** 2)

_MEANINGS = {
    "calibrated": "its error bars were right",
    INCONCLUSIVE: "no check failed",
    "underconfident": "its error bars were too wide on average",
    "overconfident": "its error bars were too narrow",
    "biased": "its posteriors were off centre",
}


class Verdicts(NamedTuple):
    """The verdicts on the posterior that `infer` gives and on the raw one, and how many simulations they rest on."""

    delivered: str = UNCHECKED
    raw: str = UNCHECKED
    simulations: int = 0

    def require_evidence(self) -> Verdicts:
        """Return these verdicts, with `calibrated` replaced by `inconclusive` if it rests on too few simulations."""
        count = self.simulations
        return Verdicts(qualify_verdict(self.delivered, count), qualify_verdict(self.raw, count), count)


def compute_detectable_factor(simulation_count: int) -> float | None:
    """Return the factor by which error bars must be too narrow for the checks to fail with a probability of 80%.

    It is rounded up to two decimals, and is None without simulations.

    >>> [compute_detectable_factor(count) for count in (0, 10, 200, 10_000)]
    [None, 2.76, 1.26, 1.06]
    """
    if not simulation_count:
        return None
    factor = math.exp(DETECTION_SCALE / math.sqrt(simulation_count))
    return max(MIN_DETECTABLE_FACTOR, math.ceil(100 * factor) / 100)


def qualify_verdict(verdict: str, simulation_count: int) -> str:
    """Return `inconclusive` for a `calibrated` on too few simulations to detect REQUIRED_DETECTABLE_FACTOR."""
    return INCONCLUSIVE if verdict == "calibrated" and simulation_count < MIN_CONCLUSIVE_SIMULATIONS else verdict


def delivered(results: dict[str, Any]) -> dict[str, Any]:
    """Choose, from a set's raw and corrected diagnoses, that of the posterior which `infer` gives."""
    return results.get("corrected") or results["raw"]


def verdicts_of(metrics: dict[str, Any]) -> Verdicts:
    """Return the test set's verdicts, or the calibration set's if it is the only one or is larger and finds a fault.

    A fault in a derived quantity counts like one in a parameter.
    """
    entry = metrics["estimators"][metrics["recommended"]]
    found = [
        Verdicts(delivered(results)["verdict"], results["raw"]["verdict"], results["raw"]["rows"]).require_evidence()
        for results in (entry.get("test"), entry.get("calibration"))
        if results
    ]
    if not found:
        return Verdicts()
    first, last = found[0], found[-1]
    if last.delivered in UNSAFE and last.simulations > max(first.simulations, MIN_SIMULATIONS_TO_FIT - 1):
        return last
    faults = [result["verdict"] for result in metrics.get("derived", {}).values() if result["verdict"] in UNSAFE]
    return first._replace(delivered=faults[0]) if faults and first.delivered not in UNSAFE else first


def summarise_verdict(verdict: str, simulation_count: int) -> dict[str, Any]:
    """Return the entries of a run's metrics that state its verdict and the evidence for it."""
    return {
        "verdict": qualify_verdict(verdict, simulation_count),
        "checked_on": simulation_count,
        "detectable_factor": compute_detectable_factor(simulation_count),
    }


def qualify_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Apply `qualify_verdict` in place to every verdict in `metrics`, and return them with the model's verdict.

    Stored metrics may say `calibrated` for any number of simulations.
    """
    diagnoses = [metrics["test"]] if metrics["test"] else []
    for entry in metrics["estimators"]:
        for name in ("calibration", "test", "nodes"):
            diagnoses += entry.get(name, {}).values()
    for diagnosis in diagnoses:
        diagnosis["verdict"] = qualify_verdict(diagnosis["verdict"], diagnosis["rows"])
    verdicts = verdicts_of(metrics)
    row_count = metrics["test"]["rows"] if metrics["test"] else verdicts.simulations
    for result in [*metrics.get("derived", {}).values(), *metrics.get("campaign", ())]:
        result["verdict"] = qualify_verdict(result["verdict"], row_count)
    if forecast := metrics.get("forecast"):
        forecast["rows"] = [[*row[:-1], qualify_verdict(row[-1], row_count)] for row in forecast["rows"]]
    return metrics | summarise_verdict(verdicts.delivered, verdicts.simulations)


def describe_power(simulation_count: int) -> str:
    """State how narrow the error bars could be although the checks pass on `simulation_count` simulations."""
    factor = compute_detectable_factor(simulation_count)
    if simulation_count >= MIN_CONCLUSIVE_SIMULATIONS:
        return f"The checks would detect error bars {factor:g} times too narrow."
    return (
        f"The checks could miss error bars up to {factor:g} times too narrow; "
        f"detecting {REQUIRED_DETECTABLE_FACTOR} times takes {MIN_CONCLUSIVE_SIMULATIONS} test simulations."
    )


def describe(verdict: str, simulations: int) -> str:
    """Explain a verdict in one line for the screen."""
    verdict = qualify_verdict(verdict, simulations)
    if verdict == UNCHECKED:
        return "verdict: unchecked. These error bars are untested; `reion run` tests them for one observation."
    line = f"verdict: {verdict}. On {simulations:,} simulations that the model had not seen, {_MEANINGS[verdict]}."
    if verdict in UNSAFE:
        return f"{line} DO NOT TRUST its posteriors; run again with larger estimator and calibration sets."
    return f"{line} {describe_power(simulations)}"
