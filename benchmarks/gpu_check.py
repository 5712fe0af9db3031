"""All that needs a real GPU, in steps that resume: the tests, the measurements of speed and the paper's full run.

Each finished step leaves its output in OUT/STEP.txt, and is skipped the next time; delete that file to repeat it.
With --minutes, no step starts after that time, and the paper's stages save their work and stop. The exit status is
then 75, and the same command carries on. --miniature rehearses every step on a CPU, and measures nothing of use.

    python benchmarks/gpu_check.py [--out runs/gpu-check] [--minutes 10] [--miniature] [--set sets.test=200 ...]
"""

import argparse
import json
import math
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from hpc.errors import Stopped
from hpc.weights import load_weights

HERE = Path(__file__).resolve().parent
LINES_OF_A_FAILURE = 40

# These steps do without Slurm, so its state is only shown.
DOCTOR = """
import reion
findings = list(reion.doctor())
for finding in findings:
    print(*finding)
raise SystemExit(any(state == "broken" for part, state, _ in findings if part != "Slurm"))
"""
# The sets then take 64 GB, not 240.
LESS_DISK = ["simulator.precision=float16", 'design.summaries_only=["estimator", "calibration"]']
MINIATURE = [
    "simulator={kind='lightcone', cells=10, box_mpc=70.0, boxes=2, snapshots=2}",
    "compressor={kind='zhao_cnn', kernel=3, filters=[2, 2]}",
]
MINIATURE_RUN = [
    "sets={compressor=40, estimator=40, calibration=10, test=10, mocks=2}",
    "design.share={compressor=4, estimator=4}",
    "compressor.training.epochs=2",
    "estimator={components=[1], transforms=0, training={epochs=2}}",
    "calibration={draws=100, folds=0}",
    "power_mcmc={nodes=4, emcee={walkers=8, steps=40, burn_in=10, extensions=0}}",
]
# Of Zhao et al. (2022), for log T_vir and log ζ.
PAPER = {
    "R²": "0.997, 0.992",
    "R² of the compressor alone": "0.993, 0.983",
    "σ, Faint": "0.024, 0.023",
    "σ, Bright": "0.037, 0.035",
}


class Step(NamedTuple):
    name: str
    command: list[str]
    saves_on_signal: bool = False


def as_options(overrides):
    return [f"--set={override}" for override in overrides]


def steps(out, miniature, overrides):
    python, reion = [sys.executable], [sys.executable, "-m", "reion"]
    if miniature:
        device, ranks, small = "cpu", 2, as_options(MINIATURE)
        tests = ["-k", "one_key"]  # under the mock; `make test` has the others
        simulation, training = ["--groups=100", *small], ["--rows=40", "--epochs=2", *small]
        paper, evolving = [*MINIATURE, *LESS_DISK, *MINIATURE_RUN], ["--rows=simple:12"]
    else:
        device, ranks, tests = "cuda", torch.cuda.device_count(), []
        simulation, evolving, paper = [], [], LESS_DISK
        training = ["--rows=1600", "--epochs=60", "--plain-epochs=3"]  # long enough for ours to be compiled
    launcher = ["mpirun", "-n", str(ranks), "--bind-to", "none"] if ranks > 1 else []
    run = ["zhao2022", "--out", str(out / "zhao2022"), *as_options([f"device={device}", *paper, *overrides])]

    def speed(name, script, *options):
        return Step(name, [*python, str(HERE / script), f"--device={device}", f"--json={out / name}.json", *options])

    return [
        Step("doctor", [*python, "-c", DOCTOR]),
        Step("tests", [*python, "-m", "pytest", "-q", str(HERE.parent / "tests" / "test_gpu.py"), *tests]),
        speed("independent-speed", "simulate.py", *simulation, "--skip=21cmfast,shared,ranks"),
        speed("shared-speed", "simulate.py", *simulation, "--skip=21cmfast,independent,ranks"),
        speed("evolving-speed", "evolving_speed.py", *evolving, "--without-21cmfast"),
        speed("training-speed", "cnn_training.py", *training),
        *(Step(f"paper-{stage}", [*launcher, *reion, stage, *run], True) for stage in ("simulate", "train", "run")),
    ]


def finish(step, out, deadline):
    """Run a step, and return whether it is finished. A failure ends the program."""
    log = out / f"{step.name}.log"
    print(f"{step.name}: running; its output goes to {log}", flush=True)
    with log.open("a" if step.saves_on_signal else "w") as output:
        job = subprocess.Popen(step.command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT)
    try:
        job.wait(deadline - time.monotonic() if step.saves_on_signal and deadline < math.inf else None)
    except subprocess.TimeoutExpired:
        job.send_signal(signal.SIGUSR1)
        job.wait()
    # A stage that is still starting has no handler yet, and dies of the signal.
    stopped = job.returncode in (Stopped.exit_status, -signal.SIGUSR1, 128 + signal.SIGUSR1)
    if job.returncode == 0:
        log.rename(log.with_suffix(".txt"))
    elif not stopped:
        ending = "\n".join(log.read_text(errors="replace").splitlines()[-LINES_OF_A_FAILURE:])
        sys.exit(f"{ending}\n{step.name} failed with status {job.returncode}; all its output is in {log}")
    return job.returncode == 0


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def speed_rows(out):
    for step, target in (
        ("independent-speed", "30 a second"),
        ("shared-speed", "200 a second"),
        ("evolving-speed", ""),
    ):
        if (out / f"{step}.txt").exists():
            for label, seconds in json.loads((out / f"{step}.json").read_text()).items():
                yield label, f"{1 / seconds:.1f} a second", target
    if (out / "training-speed.txt").exists():
        seconds = json.loads((out / "training-speed.json").read_text())
        yield "Training the paper's CNN", f"{seconds['plain'] / seconds['reion']:.1f}× plain torch", "6×"


def paper_rows(run):
    metrics = json.loads((run / "metrics.json").read_text())
    test, mocks = metrics["test"], metrics["estimators"][metrics["recommended"]]["mocks"]

    def pair(values, form):
        return ", ".join(format(values[name], form) for name in metrics["parameters"])

    yield "R²", pair(test["r2"], ".4f")
    yield "R² of the compressor alone", pair(metrics["compressor"]["r2"], ".4f")
    for name, mock in mocks.items():
        yield f"σ, {name}", pair(mock["mean_sigma"], ".4f")
    for level, coverage in test["intervals"]["coverage"].items():
        yield f"{level}% intervals cover", pair(coverage, ".1%")
    yield "Verdict", test["verdict"]
    newest = max(run.glob("stages/compressor-*.safetensors"), key=lambda path: path.stat().st_mtime)
    seconds = load_weights(newest)[1]["history"]["seconds"]
    yield "Training", f"{len(seconds)} epochs in {sum(seconds) / 60:.1f} minutes"


def print_tables(out, miniature):
    if miniature:
        print("\nA rehearsal in miniature on a CPU: these numbers are not for the docs.\n")
    else:
        print(f"\n{torch.cuda.device_count()} × {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    if rows := list(speed_rows(out)):
        print_table(["For docs/performance.md", "Measured", "Target"], rows)
    if (out / "paper-run.txt").exists():
        rows = [(name, PAPER.get(name, ""), ours) for name, ours in paper_rows(out / "zhao2022")]
        print_table(["For docs/results.md", "The paper", "`zhao2022`"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--minutes", type=float, default=math.inf)
    parser.add_argument("--miniature", action="store_true")
    parser.add_argument("--set", action="append", default=[], dest="overrides", help="a setting of the paper's run")
    options = parser.parse_args()
    if not options.miniature and not torch.cuda.is_available():
        sys.exit("torch finds no GPU here; `make gpu-check MINIATURE=1` rehearses the steps on a CPU")
    out = options.out / "miniature" if options.miniature else options.out
    out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 60 * options.minutes
    left = [
        step for step in steps(out, options.miniature, options.overrides) if not (out / f"{step.name}.txt").exists()
    ]
    while left and time.monotonic() < deadline and finish(left[0], out, deadline):
        left.pop(0)
    print_tables(out, options.miniature)
    if left:
        print(f"Still to do: {', '.join(step.name for step in left)}. The same command carries on.")
        sys.exit(Stopped.exit_status)


if __name__ == "__main__":
    main()
