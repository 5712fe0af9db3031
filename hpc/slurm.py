"""Building self-contained sbatch scripts from a folder of job scripts and a site file, and submitting them."""

import shlex
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hpc.errors import BadInput, JobError

_SITE_VARIABLES = ("ACCOUNT", "CPU_PARTITION", "GPU_PARTITION", "CPU_OPTIONS", "GPU_OPTIONS")


class Job(NamedTuple):
    """One Slurm job: its name, the text of its script, and the options for sbatch."""

    name: str
    script: str
    options: list[str]


class Site:
    """A cluster's account, partitions and modules, from the user's shell file that sets the variables of jobs/site.sh.

    Args:
        path: the user's site file.
        jobs: the folder with the job scripts and the default site file.
    """

    def __init__(self, path: Path, jobs: Path) -> None:
        if not path.is_file():
            raise BadInput(f"{path}: no such file; start a site file from {jobs / 'site.sh'}")
        self.jobs = jobs
        # What the site file leaves out keeps its default.
        try:
            self.text = "".join(f"{file.read_text('utf-8-sig')}\n" for file in dict.fromkeys([jobs / "site.sh", path]))
        except UnicodeDecodeError as error:
            raise BadInput(f"{path} is not text in UTF-8: {error}") from None
        print_values = "printf '\\0%s' " + " ".join(f'"${name}"' for name in _SITE_VARIABLES)
        shell = subprocess.run(["bash", "-e"], input=self.text + print_values, capture_output=True, text=True)
        if shell.returncode:
            raise BadInput(f"{path} is not a shell file that runs: {shell.stderr.strip()}")
        self.values = dict(zip(_SITE_VARIABLES, shell.stdout.split("\0")[1:]))
        self.has_gpus = bool(self.values["GPU_PARTITION"])

    def job(self, name: str, arguments: Sequence[str], on_gpus: bool, programs: Path) -> Job:
        """Build the job `name`, with the site file, the launcher and the arguments written into its script.

        The folder `programs` goes first on the job's PATH.
        """
        kind = "GPU" if on_gpus else "CPU"
        named = {"account": self.values["ACCOUNT"], "partition": self.values[f"{kind}_PARTITION"]}
        options = [f"--{key}={value}" for key, value in named.items() if value]
        lines = (self.jobs / f"{name}.sbatch").read_text().splitlines()
        script = [
            *(line for line in lines if line.startswith(("#!", "#SBATCH"))),
            f'export PATH={shlex.quote(str(programs))}:"$PATH"',
            self.text + (self.jobs / "launch.sh").read_text(),
            lines[-1].replace('"$@"', shlex.join(arguments)),
        ]
        return Job(name, "\n".join(script) + "\n", options + shlex.split(self.values[f"{kind}_OPTIONS"]))


def submit_chain(jobs: Sequence[Job], logs: Path) -> Iterator[str]:
    """Submit jobs that each start when the one before has succeeded, and yield their ids."""
    if shutil.which("sbatch") is None:
        raise BadInput("sbatch is not on PATH; submit from a login node, or see the scripts with --dry-run")
    if "\\" in str(logs):
        raise BadInput(f"Slurm cannot write a log to {logs}, because it drops backslashes from a path")
    log_folder = str(logs).replace("%", "%%")
    logs.mkdir(parents=True, exist_ok=True)
    submitted: list[str] = []
    for job in jobs:
        dependency = [f"--dependency=afterok:{submitted[-1]}", "--kill-on-invalid-dep=yes"] if submitted else []
        command = ["sbatch", "--parsable", f"--output={log_folder}/%x-%j.out", *dependency, *job.options]
        reply = subprocess.run(command, input=job.script, capture_output=True, text=True)
        if reply.returncode:
            if submitted:
                subprocess.run(["scancel", *submitted])
            raise JobError(f"sbatch refused the {job.name} job, so none is queued: {reply.stderr.strip()}")
        submitted.append(reply.stdout.strip().split(";")[0])
        yield submitted[-1]
