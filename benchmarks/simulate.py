"""`reion simulate` with the torch engine beside 21cmFAST, at the paper's size, through the command line.

A rate is the steady one: the time from the first finished realisation to the last, read from the set's
file while it fills. So start-up is left out, and writing is included. One core's time is that of the processor.
21cmFAST simulates `--boxes` of the ten boxes, which are independent and equal in cost, and its time is scaled to ten.

    python benchmarks/simulate.py [--device cuda] [--ranks 4] [--skip 21cmfast,ranks] [--set simulator.cells=128 ...]
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from hpc.child import resident_bytes
from hpc.devices import cores_of_rank
from hpc.ranks import leave_mpi_unstarted
from hpc.row_status import DONE, status_bytes

leave_mpi_unstarted()

from reion.config import load_config  # noqa: E402

SHARE = 32

measured = {}  # seconds a lightcone, by label


def processor_seconds(pid):
    """Those of a running process and its children."""
    own = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return sum(map(int, own)) / os.sysconf("SC_CLK_TCK") + sum(map(processor_seconds, children))


def steady(overrides, groups, share=1, ranks=1, config="zhao2022"):
    """Seconds a lightcone, and the peak memory in GB during the first and the second half of the set."""
    rows = groups * share
    settings = [
        *overrides,
        f"sets={{compressor={rows}, estimator=0, calibration=0, test=0}}",
        f"design.share.compressor={share}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        launcher = ["mpirun", "-n", str(ranks), "--bind-to", "none"] if ranks > 1 else []
        command = [*launcher, sys.executable, "-m", "reion", "simulate", config, "--out", folder]
        job = subprocess.Popen([*command, *(f"--set={item}" for item in settings)], stderr=subprocess.PIPE)
        path, seen, peaks, running = Path(folder, "simulations", "compressor.h5"), {}, [0.0, 0.0], True
        while running:
            clock = time.perf_counter() if ranks > 1 or "device=cuda" in overrides else processor_seconds(job.pid)
            done = status_bytes(path).count(DONE) if path.exists() else 0
            seen.setdefault(done, clock)
            peaks[2 * done >= rows] = max(peaks[2 * done >= rows], resident_bytes(job.pid) / 1e9)
            # An ended process keeps its times until it is waited for.
            running = done < rows and not os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            time.sleep(0.02)
        if job.wait():
            sys.exit(job.stderr.read().decode())
    first = min(done for done in seen if done >= ranks * share)
    if first == rows:
        sys.exit(f"{groups} realisations were too quick to time; raise --groups")
    return (seen[rows] - seen[first]) / (rows - first), peaks


def without_writing(overrides, groups, share):
    """Seconds a lightcone through the Python API, with each one brought to host memory and dropped."""
    config = load_config("zhao2022", overrides)
    builder, times = config.open_simulator(Path()), []
    theta = builder.design("compressor", [share])["theta"]
    for group in range(groups):
        for _ in builder.simulate("compressor", group * share + np.arange(share), theta):
            pass
        times.append(time.perf_counter())
    return (times[-1] - times[0]) / (groups - 1) / share


def show(label, seconds, baseline=None, peaks=None):
    measured[label] = seconds
    ratio = f"{baseline / seconds:8.1f}× 21cmFAST" if baseline else ""
    memory = f"  peak {peaks[0]:.2f} then {peaks[1]:.2f} GB" if peaks else ""
    print(f"{label:58} {seconds:9.3f} s a lightcone {1 / seconds:8.2f} a second{ratio}{memory}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--boxes", type=int, default=2)
    parser.add_argument("--groups", type=int, help="realisations to time with the torch engine")
    parser.add_argument("--ranks", type=int, default=1, help="ranks that share the GPU")
    parser.add_argument("--skip", default="", help="any of 21cmfast, reuse, independent, shared, ranks")
    parser.add_argument("--json", type=Path, help="a file for the seconds a lightcone")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    options = parser.parse_args()
    torch.set_num_threads(1)
    on_gpu, overrides = options.device == "cuda", [f"device={options.device}", *options.overrides]
    groups, baseline, reusing = options.groups or (200 if on_gpu else 4), None, None
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if on_gpu else 'one core'}")
    if on_gpu:
        print(f"{options.ranks} rank(s) on {cores_of_rank()} core(s), which draw the random fields")

    if "21cmfast" not in options.skip and importlib.util.find_spec("py21cmfast"):
        name, boxes = (
            f"21cmFAST {importlib.metadata.version('21cmFAST')}",
            load_config("zhao2022", overrides).simulator.boxes,
        )
        reference = [*options.overrides, "simulator.engine=21cmfast"]
        seconds, peaks = steady([*reference, f"simulator.boxes={options.boxes}"], 3)
        show(f"{name}, independent", baseline := seconds * boxes / options.boxes, None, peaks)
        if "reuse" not in options.skip:
            seconds, peaks = steady([*reference, "simulator.boxes=1"], 2, SHARE)
            show(f"{name}, {SHARE} a realisation", reusing := seconds * boxes, baseline, peaks)

    cases = {"independent": (groups, 1), "shared": (max(3, groups // 10), SHARE)}
    for case, (count, share) in cases.items():
        if case in options.skip:
            continue
        label = "torch, independent" if share == 1 else f"torch, {share} a realisation"
        seconds, peaks = steady(overrides, max(count, 3 * options.ranks), share, options.ranks)
        show(label, seconds, baseline, peaks)
        if reusing and share > 1:
            print(f"  which is {reusing / seconds:.1f}× 21cmFAST reusing its own fields")
        if on_gpu and options.ranks == 1:
            show(f"{label}, without writing", without_writing(overrides, count, share), baseline)
    if not on_gpu and "ranks" not in options.skip:
        seconds, _ = steady(overrides, 2 * groups, ranks=2)
        show("torch, independent, 2 ranks", seconds, baseline)
        if alone := measured.get("torch, independent"):
            print(f"  which is {alone / seconds:.2f}× one rank")
    if options.json:
        options.json.write_text(json.dumps(measured))


if __name__ == "__main__":
    main()
