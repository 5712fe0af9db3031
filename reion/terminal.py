"""Results as tables on standard output."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from hpc.progress import duration
from reion.reporting.goodness_of_fit import FitResults, build_fit_table, describe_misfits
from reion.reporting.tables import campaign_table, derived_table, posterior_table, rounds_table
from reion.reporting.text import TextTable
from reion.simulators import comparisons
from reion.verdict import describe, verdicts_of

if TYPE_CHECKING:
    from reion.pipeline.plan import Cost


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(TextTable(header, rows))


def show_metrics(metrics: dict[str, Any]) -> None:
    """Print each estimator's verdicts, the recovery of each parameter and the run's other tables."""
    test, rows = metrics["test"], []
    for index, entry in enumerate(metrics["estimators"]):
        forms = list(entry.get("calibration") or entry.get("test") or ())
        for form in forms:
            row = [entry["label"], form]
            for name in ("calibration", "test"):
                result = entry.get(name, {}).get(form)
                error = result and result["sharpness"]["standard_error"]
                row += [result["verdict"], f"{result['information_gain']:.2f} ± {error:.2f}"] if result else ["", ""]
            rows.append([*row, "recommended" if index == metrics["recommended"] and form == forms[-1] else ""])
    show_table(["estimator", "form", "calibration set", "gain (nats)", "test set", "gain (nats)", ""], rows)
    if test:
        _show_recovery(test, metrics["parameters"])
        _show_failed_checks(test)
    if "derived" in metrics:
        print(f"\n{derived_table(metrics['derived'])}")
    _show_mocks(metrics)
    if "campaign" in metrics:
        print(f"\n{campaign_table(metrics['campaign'], metrics['parameters'])}")
    if forecast := metrics.get("forecast"):
        print(f"\n{TextTable(**forecast)}\n{forecast['note']}")
    if test and test["unconverged"]:
        print(f"{test['unconverged']} of {test['rows']} test posteriors did not converge")
    if "fit" in metrics:
        print()
        show_fit(metrics["fit"])
    verdicts = verdicts_of(metrics)
    print(f"\n{describe(verdicts.delivered, verdicts.simulations)}")


def show_rounds(metrics: dict[str, Any]) -> None:
    """Print the rounds, their posterior, and any reason not to trust it."""
    print(f"{rounds_table(metrics)}\n\n{posterior_table(metrics)}\n")
    show_fit(metrics.get("fit", []))
    for problem in metrics["problems"]:
        print(f"NOT CONVERGED: {problem}")
    if metrics["flagged"] and "fit" not in metrics:
        print(f"FLAGGED as unlike the simulations: {metrics['flagged']}")
    if metrics["checked_on"]:
        print(describe(metrics["verdict"], metrics["checked_on"]))


def show_fit(results: FitResults) -> None:
    """Print the goodness of fit of any explicit likelihoods, and name those that are flagged."""
    if results:
        print(build_fit_table(results))
    if misfits := describe_misfits(results):
        print(f"FLAGGED, the model does not fit: {misfits}")


def _show_recovery(test: dict[str, Any], parameters: list[str]) -> None:
    print()
    coverage, chance = test["intervals"]["coverage"], test["intervals"]["binomial_error"]
    show_table(
        ["parameter", "R²", "68% interval covers", "95% interval covers"],
        (
            [
                name,
                f"{test['r2'][name]:.4f}",
                *(f"{coverage[level][name]:.1%} ± {chance[level]:.1%}" for level in chance),
            ]
            for name in parameters
        ),
    )


def _show_failed_checks(test: dict[str, Any]) -> None:
    """Each parameter's intervals can cover although a joint or a regional check fails."""
    failed = [
        f"`{name}` (p = {check['p_value']:.1g})"
        for name, check in test.items()
        if isinstance(check, dict) and check.get("passed") is False
    ]
    if failed:
        print(f"Checks that fail on the test set: {', '.join(failed)}. The report explains each.")


def _show_mocks(metrics: dict[str, Any]) -> None:
    entry = metrics["estimators"][metrics["recommended"]]
    methods = {entry["label"]: entry.get("mocks", {})}
    methods |= {name: metrics.get(key) or {} for key, name in comparisons().items()}
    rows = [
        [
            mock,
            method,
            name,
            result["truth"][name],
            *(f"{result[key][name]:.2g}" for key in ("mean_sigma", "rms_error")),
        ]
        for method, results in methods.items()
        for mock, result in results.items()
        for name in metrics["parameters"]
    ]
    if rows:
        print()
        show_table(["mock", "method", "parameter", "truth", "mean σ", "rms error"], rows)


def show_plan(costs: list[Cost], ranks: int, free_bytes: int) -> None:
    """Print the predicted time on so many ranks, the disk and the memory of each step."""
    disk = sum(cost.disk_bytes for cost in costs)
    total: tuple[Any, ...] = (
        "total",
        sum(cost.seconds for cost in costs),
        disk,
        max(cost.memory_bytes for cost in costs),
    )
    show_table(
        ["step", f"time on {ranks} rank(s)", "disk (GB)", "memory of a rank (GB)"],
        (
            [step, duration(seconds / ranks), f"{size / 1e9:.3f}", f"{memory / 1e9:.2f}"]
            for step, seconds, size, memory, *_ in [*costs, total]
        ),
    )
    if gpu_bytes := max(cost.gpu_bytes for cost in costs):
        print(f"A rank needs {gpu_bytes / 1e9:.2f} GB on its GPU, and keeps the training set there too if it has room.")
    print("Times assume this machine's speed, full use of every rank, and no early stopping.")
    if disk > free_bytes:
        print(f"The disk has only {free_bytes / 1e9:,.1f} GB free, so the run would refuse to start.")


def show_status(status: dict[str, Any]) -> None:
    """Print what `reion.status` has returned."""
    show_table(
        ["set", "simulations", "done", "failed"], ([name, *counts.values()] for name, counts in status["sets"].items())
    )
    print(f"results: {', '.join(status['results']) or 'none yet'}")
    if status["remaining"]:
        print(f"still to do: {', '.join(status['remaining'])}")
    if status["verdict"]:
        print(describe(status["verdict"], status["checked_on"]))
    print(f"running: {status['job']}" if status["job"] else "no job is running")
    if (step := status["step"]) and (status["job"] or step["done"] < step["total"]):
        left = f", {duration(step['seconds_left'])} left" if status["job"] and step["seconds_left"] else ""
        print(f"{'now' if status['job'] else 'stopped'} at {step['label']}: {step['done']}/{step['total']}{left}")
