"""Real processes for the tests, and small configs."""

import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import pytest
from typer.testing import CliRunner

from reion import cli

TESTS = Path(__file__).parent
REION = [sys.executable, "-m", "reion"]

ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)]),
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl": "^tcp,openib",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}

TINY_LIGHTCONES = """
[simulator]
kind = "lightcone"
box_mpc = 40.0
cells = 8
boxes = 3
snapshots = 2

[prior]
log10_tvir = [4.0, 6.0]
log10_zeta = [1.0, 2.398]

[sets]
compressor = 64
estimator = 61
calibration = 10
test = 11

[design.share]
compressor = 4
estimator = 3

[compressor]
kind = "pooled_cnn"
width = 8
training = { epochs = 2, batch_size = 16 }

[estimator]
components = [2]
transforms = 0
training = { epochs = 3 }

[calibration]
draws = 100
folds = 0
"""

TOY = """
[simulator]
kind = "python"
function = "toys:noisy"

[prior]
a = [-1.0, 1.0]
b = [0.0, 10.0]

[sets]
estimator = 600
calibration = 60
test = 40

[estimator]
kind = "delfi"
components = [1]
transforms = 0
training = { epochs = 15 }

[calibration]
draws = 200
folds = 0
"""


def need(present, what):
    """CI has to have everything; elsewhere a missing part skips its tests."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing")


def need_module(name):
    need(importlib.util.find_spec(name), name)


def on_ranks(ranks, *command):
    if ranks > 1:
        need(shutil.which("mpirun", path=ENVIRONMENT["PATH"]), "mpirun")
    return [*(["mpirun", "-n", str(ranks)] if ranks > 1 else []), *map(str, command)]


def call(command, status=0, environment=None, timeout=600, **options):
    """Run a command to its end, and return all that it printed."""
    result = subprocess.run(
        list(map(str, command)),
        env=ENVIRONMENT | (environment or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
        **options,
    )
    assert result.returncode != 0 if status is None else result.returncode == status, result.stdout
    return result.stdout


def reion(*arguments, ranks=1, **options):
    return call(on_ranks(ranks, *REION, *arguments), **options)


def start(command, environment=None):
    return subprocess.Popen(command, env=ENVIRONMENT | (environment or {}), stdin=subprocess.DEVNULL)


def descendants(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return [*children, *(grandchild for child in children for grandchild in descendants(child))]


def kill_job(process):
    """SIGKILL for a launcher and all its ranks at once, as when a node dies."""
    for pid in [*descendants(process.pid), process.pid]:
        try:  # noqa: SIM105
            os.kill(pid, signal.SIGKILL)
        except ProcessLookupError:
            pass
    process.wait()


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def manual(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (TESTS.parent / page).read_text(), re.DOTALL)


def follow(block, smaller):
    """Run a block's `reion` commands in this process, with the `smaller` overrides of each preset that it names."""
    lines = [
        words[words.index("reion") + 1 :]
        for line in block.splitlines()
        if "reion" in (words := shlex.split(line, True))
    ]
    assert lines
    for words in lines:
        words = [path for word in words for path in (sorted(map(str, Path().glob(word))) if "*" in word else [word])]
        if words[0] in ("run", "simulate", "plan"):
            words[2:2] = [f"--set={override}" for override in smaller[words[1]]]
        result = CliRunner().invoke(cli.app, words, catch_exceptions=False)
        assert result.exit_code in (0, cli.FLAGGED), result.output


def write_config(folder, text):
    path = folder / "config.toml"
    path.write_text(text)
    return path


def datasets(path, group="/"):
    with h5py.File(path, "r", locking=False) as file:
        return {name: dataset[:] for name, dataset in file[group].items()}


def rows_done(run, name):
    path = run / "simulations" / f"{name}.h5"
    if not path.exists():
        return 0
    with h5py.File(path, "r", locking=False) as file:
        return int((file["status"][:] == 1).sum())


def assert_same_simulations(run, other):
    names = sorted(path.name for path in (run / "simulations").glob("*.h5"))
    assert names
    assert names == sorted(path.name for path in (other / "simulations").glob("*.h5"))
    for name in names:
        first, second = (datasets(folder / "simulations" / name) for folder in (run, other))
        assert (first["status"] == 1).all()
        assert {k: v.tobytes() for k, v in first.items()} == {k: v.tobytes() for k, v in second.items()}
