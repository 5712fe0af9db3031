"""The fixed names in a run's folder, and beside the output of `infer`."""

from pathlib import Path

CONFIG, PROGRESS = "config.json", "progress.json"
MODEL, METRICS, REPORT = "model.safetensors", "metrics.json", "report.html"
POSTERIOR, ROUNDS_ATTRIBUTE = "posterior.h5", "rounds"  # the result of rounds, and where it has their metrics
SIMULATIONS, STAGES, DAMAGED = "simulations", "stages", "damaged"
EARLIER, CAMPAIGN, FIGURES = "earlier", "campaign", "figures"
CHAINS = 5  # observations that get chains and a plot, unless asked otherwise


def set_path(folder: Path, name: str) -> Path:
    return folder / SIMULATIONS / f"{name}.h5"


def chains_folder(out: Path) -> Path:
    return out.with_name(f"{out.name}.chains")
