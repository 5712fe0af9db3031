"""The doctor command: try each part of the stack for real, and say how to mend what fails."""

import contextlib
import importlib.util
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from hpc.child import environment_outside_job

SECONDS_PER_PROBE, SECONDS_TO_END = 120, 10

_PYTHON = [sys.executable, "-c"]
_ON_TWO_RANKS = ["mpirun", "-n", "2", *_PYTHON]

_MPI = "from mpi4py import MPI; assert MPI.COMM_WORLD.size == 2, 'mpirun started separate one-rank jobs'"
_HDF5 = f"""{_MPI}
import h5py, os, tempfile
assert h5py.get_config().mpi, 'h5py is a serial build'
comm = MPI.COMM_WORLD
path = comm.bcast(tempfile.mkstemp(dir='.')[1] if comm.rank == 0 else None)
with h5py.File(path, 'w', driver='mpio', comm=comm) as file:
    file.create_dataset('x', (2,), 'i')[comm.rank] = 1
comm.rank or os.remove(path)
"""
_HOROVOD = f"""{_MPI}
import torch, horovod.torch as hvd
hvd.init(comm=MPI.COMM_WORLD)
assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 2
"""
_GPU = "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'; torch.ones(1).cuda().sum().item()"
_GPU_TEAM = f"""{_MPI}
from hpc.normalisation import try_team_on_gpus
backend = try_team_on_gpus()
MPI.COMM_WORLD.rank or print('two ranks add gradients by', backend)
"""


class Finding(NamedTuple):
    """What the doctor found of one part of the software, and what to do about it."""

    part: str
    state: str  # "ok", "absent" (it is optional) or "broken"
    advice: str = ""


def _run(*command: str) -> subprocess.CompletedProcess:
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=environment_outside_job()) as process:
        try:
            stdout, stderr = process.communicate(timeout=SECONDS_PER_PROBE)
        except subprocess.TimeoutExpired:
            process.terminate()  # so that mpirun ends its ranks, which would go on holding their GPUs
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_END)
            process.kill()
            return subprocess.CompletedProcess(command, 1, "", f"no answer in {SECONDS_PER_PROBE} s")
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def _probe(part: str, command: list[str], mend: str, shows_output: bool = False) -> Finding:
    result = _run(*command)
    if result.returncode == 0:
        return Finding(part, "ok", result.stdout.strip() if shows_output else "")
    lines = [line.strip() for line in result.stderr.splitlines() if line.strip(" -")] or ["it failed"]
    return Finding(part, "broken", f"{next((line for line in lines if 'Error' in line), lines[0])} → {mend}")


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def doctor() -> Iterator[Finding]:
    """Try MPI, parallel HDF5, Horovod, 21cmFAST, the telescopes' libraries, the GPU and Slurm on this machine.

    Each is tried in a process of its own, for up to two minutes. Call this outside mpirun.

    Yields:
        For each part its name, its `state` ("ok", "broken", or "absent" if it is optional) and any `advice`.

    Example::

        for part, state, advice in reion.doctor():
            print(part, state, advice)
    """
    if _installed("mpi4py") and shutil.which("mpirun"):
        mend = (
            "put the mpirun that mpi4py was built with first on PATH; "
            "as root, set OMPI_ALLOW_RUN_AS_ROOT=1 and OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"
        )
        mpi = _probe("MPI", [*_ON_TWO_RANKS, _MPI], mend)
    else:
        mpi = Finding("MPI", "absent", "jobs run in one process → `make env` installs mpirun and mpi4py")
    yield mpi

    import h5py

    if mpi.state == "ok" and h5py.get_config().mpi:
        yield _probe(
            "parallel HDF5", [*_ON_TWO_RANKS, _HDF5], "rebuild h5py against this MPI: delete .venv, then `make env`"
        )
    else:
        yield Finding("parallel HDF5", "absent", "ranks write with plain file calls → mend MPI, then `make env`")
    if mpi.state == "ok" and _installed("horovod"):
        mend = "rebuild it for this torch: `pip uninstall horovod`, then `scripts/env.sh extras`"
        yield _probe("Horovod", [*_ON_TWO_RANKS, _HOROVOD], mend)
    else:
        yield Finding("Horovod", "absent", "training uses torch.distributed → mend MPI, then `make env`")
    if _installed("py21cmfast"):
        yield _probe("21cmFAST", [*_PYTHON, "import py21cmfast"], "load GSL and FFTW, or rebuild it with `make env`")
    else:
        yield Finding("21cmFAST", "absent", "only the torch engine runs → `make env`")
    if _installed("tools21cm"):
        yield _probe("telescopes", [*_PYTHON, "import tools21cm, py21cmsense"], "install them again with `make env`")
    else:
        yield Finding("telescopes", "absent", "[telescope] cannot be trained for → `make env`")
    yield from _gpu(has_mpi=mpi.state == "ok")
    yield _slurm()


def _gpu(has_mpi: bool) -> Iterator[Finding]:
    if not shutil.which("nvidia-smi") or "GPU " not in _run("nvidia-smi", "-L").stdout:
        yield Finding("GPU", "absent", "everything runs on CPUs → to check a GPU node, run this there")
        return
    gpu = _probe("GPU", [*_PYTHON, _GPU], "install a CUDA build of torch: delete .venv, then `make env TORCH=cuda`")
    yield gpu
    if gpu.state == "ok" and has_mpi:
        mend = 'set compressor.backend = "torch", or see what NCCL says with NCCL_DEBUG=INFO'
        yield _probe("sums over GPUs", [*_ON_TWO_RANKS, _GPU_TEAM], mend, shows_output=True)


def _slurm() -> Finding:
    if not shutil.which("sbatch"):
        return Finding("Slurm", "absent", "`reion submit` needs sbatch → run it on a login node")
    if "is UP" not in _run("scontrol", "ping").stdout:
        return Finding("Slurm", "broken", "its controller does not answer → check SLURM_CONF, or ask your site")
    # --mpi=list also names a plugin whose library is missing.
    if "pmix" in _run("srun", "--mpi=pmix", "--test-only", "true").stderr:
        return Finding("Slurm", "ok", 'srun cannot load PMIx → set LAUNCHER="mpirun" in the site file')
    return Finding("Slurm", "ok")
