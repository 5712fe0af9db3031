"""The status command. It reads a run's files while jobs write them, and loads nothing heavy."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpc.errors import BadInput
from hpc.files import DamagedFile, ForeignFile, lock_holder, read_json, require_reachable
from hpc.progress import say
from hpc.row_status import DONE, FAILED, read_pointer, status_bytes
from reion.io.layout import CONFIG, METRICS, MODEL, POSTERIOR, PROGRESS, REPORT, SIMULATIONS, set_path
from reion.pipeline.table import stages_of
from reion.verdict import Verdicts, compute_detectable_factor, verdicts_of

# What each JSON file of a run is sure to hold.
KEYS: dict[str, dict[str, Any]] = {
    CONFIG: {"simulator": dict, "prior": dict, "sets": dict},
    PROGRESS: {"label": str, "done": int, "total": int, "seconds_left": float | None, "time": float},
    METRICS: {"inputs": str, "estimators": list, "recommended": int, "test": dict | None},
}


def read_own_json(path: Path) -> dict[str, Any]:
    """A run's config.json, progress.json or metrics.json. Raises DamagedFile or ForeignFile for anything else."""
    content, keys = read_json(path), KEYS[path.name]
    if not content.keys() & keys.keys():
        raise ForeignFile(f"{path} is not a run's {path.name}")
    for key, kind in keys.items():
        if key not in content or not isinstance(content[key], kind):
            raise DamagedFile(f"{path} is garbled: it has no valid {key!r}")
    return content


def status(folder: str | Path) -> dict[str, Any]:
    """How far the run in `folder` has come. It may be called while a job is at work.

    Returns:
        `sets`, the simulations that are wanted, done and failed; the `results` that exist and the commands that are
        `remaining`; the `verdict`, how many simulations it was `checked_on`, and the `detectable_factor` by which error
        bars must be too narrow for those to show it; the `job` at work and its latest `step`; and any `damaged` files.

    Example::

        print(reion.status("runs/demo")["remaining"])
    """
    folder, damaged = Path(folder), []
    require_reachable(folder)
    if not (folder / CONFIG).is_file():
        raise BadInput(f"{folder} is not a run's folder, or its first job has not started")

    def readable[T](path: Path, read: Callable[[Path], T]) -> T | None:
        try:
            return read(path) if path.is_file() else None
        except (DamagedFile, ForeignFile) as error:
            say(str(error))
            damaged.append(str(path))
            return None

    if config := readable(folder / CONFIG, read_own_json):
        sizes = config["sets"]
    else:
        stored = sorted(filter(Path.is_file, (folder / SIMULATIONS).glob("*.h5")))
        sizes = {path.stem: read_pointer(path).get("rows") for path in stored}
    sets = {}
    for name, size in sizes.items():
        if size and isinstance(size, int):
            rows = (readable(set_path(folder, name), status_bytes) or b"")[:size]
            sets[name] = {"rows": size, "done": rows.count(DONE), "failed": rows.count(FAILED)}
    has_rounds = bool(config and config.get("rounds"))
    if has_rounds and (paths := list((folder / SIMULATIONS).glob("rounds-*/round-*.h5"))):
        latest = max(paths, key=lambda path: path.stat().st_mtime).parent
        for path in sorted(latest.glob("round-*.h5"), key=lambda path: (len(path.name), path.name)):
            rows = readable(path, status_bytes) or b""
            sets[path.stem] = {"rows": len(rows), "done": rows.count(DONE), "failed": rows.count(FAILED)}
    step = readable(folder / PROGRESS, read_own_json)
    if step and step["seconds_left"] is not None:
        step["seconds_left"] = max(0.0, step["seconds_left"] - (time.time() - step["time"]))
    metrics = readable(folder / METRICS, read_own_json)
    names = (MODEL, METRICS, POSTERIOR, REPORT) if has_rounds else (MODEL, METRICS, REPORT)
    results = [name for name in names if (folder / name).exists()]
    results = [name for name in results if str(folder / name) not in damaged]
    verdicts = verdicts_of(metrics) if metrics else Verdicts()
    stages = stages_of(bool(config and config.get("likelihoods")), has_rounds)
    remaining = dict.fromkeys(stage.command for stage in stages if stage.result not in results)
    if sets and all(counts["done"] + counts["failed"] == counts["rows"] for counts in sets.values()):
        remaining.pop("simulate", None)
    return {
        "sets": sets,
        "remaining": list(remaining),
        "results": results,
        "verdict": verdicts.delivered if MODEL in results else None,
        "checked_on": verdicts.simulations,
        "detectable_factor": compute_detectable_factor(verdicts.simulations),
        "job": lock_holder(folder),
        "step": step,
        "damaged": damaged,
    }
