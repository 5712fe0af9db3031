"""Wall time of every command, start-up included, and of its Python call in a process that is already up.

python benchmarks/commands.py CONFIG [--set KEY=VALUE ...]
"""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hpc.ranks import leave_mpi_unstarted

leave_mpi_unstarted()

import reion  # noqa: E402

STAGES = ("simulate", "train", "fit", "calibrate", "report", "run")


def seconds(work, *arguments, **options):
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        work(*arguments, **options)
    return time.perf_counter() - started


def command(*words):
    result = subprocess.run([sys.executable, "-m", "reion", *map(str, words)], capture_output=True, text=True)
    if result.returncode not in (0, 3):
        sys.exit(result.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    config, sets = reion.load_config(options.config, options.overrides), [f"--set={o}" for o in options.overrides]
    with tempfile.TemporaryDirectory() as folder:
        shell, python, out = (Path(folder, name) for name in ("shell", "python", "posterior.h5"))
        test = shell / "simulations" / "test.h5"
        cases = {
            "--help": (["--help"], None),
            "presets": (["presets"], None),
            "plan": (["plan", options.config, *sets], lambda: reion.plan(config)),
            "submit --dry-run": (
                ["submit", options.config, "--out", shell, "--dry-run", *sets],
                lambda: reion.submit(config, python, dry_run=True),
            ),
            **{
                s: ([s, options.config, "--out", shell, *sets], lambda s=s: getattr(reion, s)(config, python))
                for s in STAGES
            },
            "infer, the test set": (["infer", shell, test, "--out", out], lambda: reion.infer(shell, test, out)),
            "status": (["status", shell], lambda: reion.status(shell)),
        }
        print(f"{'':22} command s   Python s")
        for name, (words, call) in cases.items():
            label = "run, when finished" if name == "run" else name
            print(
                f"{label:22} {seconds(command, *words):9.2f} " + (f"{seconds(call):10.2f}" if call else ""), flush=True
            )


if __name__ == "__main__":
    main()
