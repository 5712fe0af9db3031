"""The tables that the screen and the report share, from a run's metrics. It loads nothing heavy."""

from typing import Any

from reion.reporting.text import TextTable, interval
from reion.verdict import INCONCLUSIVE, UNSAFE


def derived_table(derived: dict[str, Any]) -> TextTable:
    rows = [
        [
            name,
            f"{result['mean_sigma']:.3g}",
            *(f"{share:.1%}" for share in result["coverage"].values()),
            result["verdict"],
        ]
        for name, result in derived.items()
    ]
    verdicts = {result["verdict"] for result in derived.values()}
    passed = verdicts.isdisjoint(UNSAFE)
    return TextTable(
        ["derived quantity", "mean σ", "68% interval covers", "95% interval covers", "verdict"],
        rows,
        title="Derived quantities",
        note="How often the intervals hold the simulator's own value, on the test set. σ is half the 68% interval.",
        passed=None if passed and INCONCLUSIVE in verdicts else passed,
    )


def campaign_table(campaign: list[dict[str, Any]], parameters: list[str]) -> TextTable:
    tested, rows = "r2" in campaign[0], []
    for line in campaign:
        results = []
        if tested:
            results = [f"{line['information_gain']:.2f} ± {line['standard_error']:.2f}"]
            results += [f"{line['width_68'][name]:.3g}" for name in parameters]
        rows.append([line["label"], line["estimator"], line["verdict"], *results, line["folder"]])
    titles = ["gain (nats)", *(f"68% width of {name}" for name in parameters)] if tested else []
    return TextTable(
        ["variation", "estimator", "verdict", *titles, "model's folder"],
        rows,
        title="The campaign",
        note="Each line is trained, calibrated and tested on the same simulations. The gain is that over the prior.",
    )


def posterior_table(metrics: dict[str, Any]) -> TextTable:
    """The result of rounds."""
    rows = []
    for name, (lowest, *central, highest) in metrics["quantiles"].items():
        rows.append([name, interval(*central), f"{lowest:.4g} to {highest:.4g}"])
    return TextTable(["", "median and 68% interval", "95% interval"], rows, "The posterior")


def rounds_table(metrics: dict[str, Any]) -> TextTable:
    """How each round has moved the posterior, and how the emulators did on its fresh simulations."""
    names = list(dict.fromkeys(name for each in metrics["rounds"] for name in each.get("errors", ())))
    rows = []
    for number, each in enumerate(metrics["rounds"], 1):
        row = [number, each["simulations"], each["failed"], "" if each["shift"] is None else f"{each['shift']:.2f}σ"]
        for error in (each["errors"].get(name) for name in names):
            shared = "" if not error or error["shared"] is None else f" ({error['shared']:.2g})"
            row.append(f"{error['rms']:.2g}{shared}" if error else "")
        rows.append(row)
    note = "The shift is the largest of any parameter's 16%, 50% or 84% point."
    if names:
        note += (
            " An error is the rms of the round's simulations at draws from the posterior, about what the emulator had"
            " predicted; in brackets is the part that is the box's sample variance. The last round's errors are in the"
            f" likelihood, where they move the posterior by {metrics['effect_of_errors']:.2f}σ."
        )
    header = ["round", "simulations", "failed", "shift", *(f"error in {name}" for name in names)]
    return TextTable(header, rows, "Rounds", note)
