"""The compare stage: a campaign's other compressors and ways of observing, on the same simulations."""

import collections
from pathlib import Path
from typing import Any

from hpc.files import read_json, write_json
from hpc.progress import say
from hpc.ranks import world
from hpc.settings import fingerprint
from reion.config.loading import variations
from reion.io.layout import CAMPAIGN, METRICS, REPORT
from reion.pipeline.calibrate import Metrics, calibrate_estimators, current_metrics
from reion.pipeline.fit import fit_estimators
from reion.pipeline.folder import Run
from reion.pipeline.train import train_compressor
from reion.reporting.text import as_file_name
from reion.simulators.builder import Forecast, Observing
from reion.verdict import qualify_metrics


def varied_runs(run: Run) -> dict[str, Run]:
    """Each variation, by its label. It shares the run's simulations and stages, and has a folder for its results."""
    configs = variations(run.config)
    uses = collections.Counter(map(as_file_name, configs))

    def results_folder(label: str) -> Path:
        name = as_file_name(label)  # long labels are cut short, and may then agree
        return run.folder / CAMPAIGN / (name if uses[name] == 1 else f"{name}-{fingerprint(label)}")

    return {label: Run(config, run.folder, results_folder(label)) for label, config in configs.items()}


def is_compared(run: Run) -> bool:
    others = varied_runs(run).values()
    return not others or ("campaign" in (current_metrics(run) or ()) and all(map(current_metrics, others)))


def compare_variations(run: Run) -> None:
    """Train, fit and calibrate each variation, and add one table of them all to the run's metrics."""
    if not (others := varied_runs(run)):
        return
    metrics = calibrate_estimators(run)
    table = [_line(f"as configured: {run.config.compressor.kind}", ".", metrics)]
    for label, other in others.items():
        say(f"campaign: {label}")
        world().on_root(other.adopt_config)
        train_compressor(other)
        fit_estimators(other)
        table.append(_line(label, str(other.results.relative_to(run.folder)), calibrate_estimators(other)))

    def publish() -> None:
        if metrics.get("campaign") != table:
            forecast = forecast_of(run, table)
            (run.results / REPORT).unlink(missing_ok=True)  # it would lack the table, and is written again
            write_json(
                run.results / METRICS, metrics | {"campaign": table, "forecast": forecast and forecast.table._asdict()}
            )

    world().on_root(publish)


def forecast_of(run: Run, campaign: list[dict[str, Any]]) -> Forecast | None:
    """The simulator's summary of a finished campaign's ways of observing, under the config's own compressor.

    One rank calls this, so it reads the variations' files; opening their runs is collective.
    """
    configs = [run.config, *variations(run.config).values()]
    return run.builder.forecast(
        [
            Observing(config.setup.sections, qualify_metrics(read_json(run.folder / line["folder"] / METRICS)))
            for config, line in zip(configs, campaign, strict=True)
            if config.compressor == run.config.compressor
        ]
    )


def _line(label: str, folder: str, metrics: Metrics) -> dict[str, Any]:
    entry = metrics["estimators"][metrics["recommended"]]
    line = {"label": label, "folder": folder, "estimator": entry["label"], "verdict": metrics["verdict"]}
    if test := metrics["test"]:
        line |= {
            "information_gain": test["information_gain"],
            "standard_error": test["sharpness"]["standard_error"],
            "r2": test["r2"],
            "width_68": test["sharpness"]["widths"]["68"],
        }
    return line
