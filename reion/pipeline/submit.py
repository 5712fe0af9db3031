"""The submit command: the stages still to do, as a chain of Slurm jobs."""

import itertools
import shlex
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hpc.devices import on_login_node
from hpc.errors import BadInput, JobError
from hpc.files import write_json
from hpc.ranks import world
from hpc.settings import fingerprint
from hpc.slurm import Job, Site, submit_chain
from reion.config import ConfigSource
from reion.pipeline.folder import Run
from reion.pipeline.repair import require_own_files
from reion.pipeline.simulate import check_sets
from reion.pipeline.stages import checked_run, require_enough_simulations
from reion.pipeline.table import Stage

JOBS = (Path(__file__).parent.parent / "jobs").resolve()


@on_login_node()
def submit(
    config: ConfigSource,
    out: str | Path,
    overrides: Iterable[str] = (),
    site: str | Path | None = None,
    dry_run: bool = False,
) -> list[str]:
    """Queue the jobs and return their ids, or with `dry_run` only print their scripts.

    The jobs read a copy of the config as it is now, so later edits of the file do not reach them.

    Args:
        config, out, overrides: as for `run`.
        site: your copy of jobs/site.sh, which names the cluster's partitions and modules.
        dry_run: only print the scripts.

    Example::

        ids = reion.submit("zhao2022", "runs/zhao", site="my-site.sh")
    """
    if world().size > 1:
        raise BadInput("submit starts the jobs itself; run it without mpirun or srun")
    if not str(Path(out).resolve()).isprintable():
        raise BadInput(f"a job script cannot name {str(out)!a}; use a folder whose path is printable UTF-8")
    run = checked_run(config, Path(out).resolve(), overrides)
    require_enough_simulations(run)
    require_own_files(run, replace=False)
    check_sets(run, run.sets(with_x=True), replace=False)
    frozen = run.folder / "jobs" / f"config-{fingerprint(run.config)}.json"
    jobs = _jobs(run, Site(Path(site or JOBS / "site.sh"), JOBS), [str(frozen), "--out", str(run.folder)])
    if not jobs:
        print(f"{run.folder} is finished")
    if dry_run or not jobs:
        for job in jobs:
            print(f"# ===== {job.name}: sbatch {shlex.join(job.options)}\n{job.script}")
        return []
    write_json(frozen, run.config.model_dump(mode="json"))
    ids = list(submit_chain(jobs, frozen.parent))
    for job, job_id in zip(jobs, ids):
        print(f"{job.name}: job {job_id}")
    return ids


class _Script(NamedTuple):
    name: str
    on_gpus: bool


def _is_done(stage: Stage, run: Run) -> bool:
    """A stage whose inputs are unfinished is not done."""
    try:
        return stage.call(stage.is_done, run)
    except JobError:
        return False


def _jobs(run: Run, site: Site, arguments: list[str]) -> list[Job]:
    # With device = "cuda", no stage starts on a node without a GPU.
    insists = run.config.device == "cuda"
    gpus = insists or (site.has_gpus and run.config.device == "auto")
    simulates_on_gpus = insists or (gpus and run.config.simulator.uses_gpu)
    scripts = {
        "simulate": _Script("simulate-gpu" if simulates_on_gpus else "simulate", simulates_on_gpus),
        "train": _Script("train" if gpus else "train-cpu", gpus),
        "rounds": _Script("rounds-gpu" if simulates_on_gpus else "rounds", simulates_on_gpus),
        "calibrate": _Script("calibrate-gpu" if insists else "calibrate", insists),
    }
    programs, jobs = Path(sysconfig.get_path("scripts")), []
    for name, stages in itertools.groupby(run.stages, lambda stage: stage.job):
        if not all(_is_done(stage, run) for stage in stages):
            jobs.append(site.job(scripts[name].name, arguments, scripts[name].on_gpus, programs))
    return jobs
