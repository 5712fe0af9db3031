"""What a job finds in its folder: a user's own files are refused, and damaged ones are put aside to be made again.

All of this is for rank 0. Nothing is deleted.
"""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hpc.errors import BadInput, JobError
from hpc.files import DamagedFile, ForeignFile, put_aside, read_json, remove_scratch
from hpc.progress import say
from hpc.row_status import read_pointer
from hpc.settings import FIRST_EDITION, LATEST_EDITION
from hpc.store import Store
from hpc.weights import load_weights
from reion.config import stored_config
from reion.config.parts import PLUGIN_ADVICE
from reion.inference.design import SETS
from reion.io.layout import CONFIG, DAMAGED, METRICS, MODEL, PROGRESS, REPORT, SIMULATIONS, STAGES, set_path
from reion.pipeline.folder import Run
from reion.pipeline.status import read_own_json

JSON_START = b'{\n "format_version": '
REPORT_TITLE = b"<title>reion: "
PRIOR_MARGIN = 1e-3  # of a range; a table's values may be rounded beyond its edge
# The files under stages/ that owe nothing to a trained compressor.
BEFORE_SUMMARIES = ("compressor-", "fronts-", ".")


def edition_of(folder: Path) -> int:
    """The edition of the defaults that a run began with; the latest for a new folder. Its sets know it too."""
    for path in (folder / CONFIG, *(set_path(folder, name) for name in SETS)):
        with contextlib.suppress(OSError, KeyError, JobError):
            config = read_own_json(path) if path.name == CONFIG else Store(path).attributes["config"]
            return config.get("defaults", FIRST_EDITION)
    return LATEST_EDITION


def _check_config(path: Path) -> None:
    tables = read_own_json(path)
    try:
        stored_config(tables)
    except BadInput as error:
        if PLUGIN_ADVICE in str(error):
            return  # the file is whole, but was written with a plug-in that this run does not use
        raise DamagedFile(f"{path} is not a whole config ({error})") from None


def _check_model(path: Path) -> None:
    if "config" not in load_weights(path)[1]:
        raise ForeignFile(f"{path} holds weights, but is not a model")


def _check_report(path: Path) -> None:
    page = path.read_bytes()
    if REPORT_TITLE not in page and re.search(rb"</(?i:html|body|title|h1|p|div)>", page):
        raise ForeignFile(f"{path} is a page that this program did not write")
    if REPORT_TITLE not in page or b"\0" in page or not page.rstrip().endswith(b"</html>"):
        raise DamagedFile(f"{path} is cut short or garbled")


CHECKS: dict[str, Callable[[Path], object]] = {
    CONFIG: _check_config,
    PROGRESS: read_own_json,
    METRICS: read_own_json,
    MODEL: _check_model,
    REPORT: _check_report,
}


def _check_set(run: Run, path: Path) -> Store:
    store = Store(path)
    if "identity" not in store.attributes:
        raise ForeignFile(f"{path} holds one stage's results, not a set")
    if not run.conflicts(path.stem, store):
        with np.errstate(all="ignore"):
            inside = np.abs(run.builder.prior.to_unit(store.given["theta"]) - 0.5) <= 0.5 + PRIOR_MARGIN
        if not inside.all():
            raise DamagedFile(f"{path} has a garbled theta in row {inside.all(1).argmin()}")
    return store


def _is_a_run(folder: Path) -> bool:
    """Whether a job has worked here, so that a file that cannot be read is ours and not the user's."""
    sets = filter(Path.is_file, (set_path(folder, name) for name in SETS))
    if any(map(read_pointer, sets)):
        return True
    config = folder / CONFIG
    try:
        return config.is_file() and "sets" in read_json(config)
    except DamagedFile:
        return config.read_bytes().startswith(JSON_START)
    except ForeignFile:
        return False


def _faults(checks: dict[Path, Callable[[Path], object]]) -> dict[Path, BadInput]:
    faults: dict[Path, BadInput] = {}
    for path, check in checks.items():
        try:
            if path.is_file():
                check(path)
            elif path.exists():
                raise ForeignFile(f"{path} is not a file")
        except (DamagedFile, ForeignFile) as error:
            faults[path] = error
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from error
    return faults


def damaged_results(folder: Path) -> list[Path]:
    return list(_faults({folder / name: CHECKS[name] for name in (MODEL, METRICS, REPORT)}))


def require_own_files(run: Run, replace: bool) -> dict[Path, BadInput]:
    """Refuse a folder with a user's file under a name that the run needs. Returns the files to put aside, and why."""
    fixed = {run.folder / name: check for name, check in CHECKS.items()}
    sets = {set_path(run.folder, name): lambda path: _check_set(run, path) for name in SETS if run.size(name)}
    faults, is_a_run = _faults(fixed | sets), _is_a_run(run.folder)
    for path in filter(Path.exists, [*fixed, *sets]):
        is_ours = is_a_run and not isinstance(faults.get(path), ForeignFile)
        if path in sets and (replace or path not in faults):
            continue
        if not is_ours:
            remedy = ", or add --replace-simulations to `run` or `simulate` to put it aside" if path in sets else ""
            raise ForeignFile(
                f"{path} is not this run's file, and would be overwritten. Move it or choose another --out{remedy}"
            )
    return faults


def repair(run: Run, replace: bool) -> None:
    """Leave only whole files of the run's own under its names. The caller holds the folder's lock."""
    faults = require_own_files(run, replace)
    for path, fault in faults.items():
        if path.parent.name == SIMULATIONS and path.is_file() and Store.restore_length(path):
            say(f"{path} was cut short; its intact simulations are kept, and `run` or `simulate` redoes the others")
        else:
            say(f"{fault}; it is now {put_aside(path, run.folder / DAMAGED)}, and has to be made again")
    if run.folder / MODEL in faults:
        run.put_results_aside("damaged-model")  # or the metrics would say that the model has been written
    for name in CHECKS:
        remove_scratch(run.folder, name)
    for name in (SIMULATIONS, STAGES, *run.builder.own_folders):
        remove_scratch(run.folder / name, "*")


def retire_summaries(run: Run) -> None:
    """Before a lost compressor is trained again, put aside all that was made with it.

    Those files are named by its settings, but on other ranks or another device the same settings give other weights.
    """
    made_with_it = [set_path(run.folder, name) for name in run.sets(with_x=False) if _has_summaries(run, name)]
    if not made_with_it and not any(_has_summaries(run, name) for name in run.sets(with_x=True)):
        return
    independent = (*BEFORE_SUMMARIES, *run.builder.own_stage_files)
    made_with_it += [path for path in (run.folder / STAGES).iterdir() if not path.name.startswith(independent)]
    for path in made_with_it:
        put_aside(path, run.folder / DAMAGED)
    say(f"{run.compressor_path} is lost, so what was made with it is now in {run.folder / DAMAGED}")
    run.digest.cache_clear()
    run.put_results_aside("lost-compressor")


def _has_summaries(run: Run, name: str) -> bool:
    """Whether a set has been compressed with this config's compressor."""
    if name in run.config.design.summaries_only:
        store = Store.open_if_intact(set_path(run.folder, name))
        return store is not None and "x" not in store.columns and not run.conflicts(name, store)
    with contextlib.suppress(JobError):
        return run.summaries_path(name).exists()
    return False
