"""`reion simulate` with the torch engine's evolving box, beside 21cmFAST on the same box, near the fiducial model.

Ours is the steady rate of simulate.py, so start-up is left out and writing is
included. 21cmFAST makes one lightcone in this process and writes nothing; the last line of each row compares the two,
as evolving_agreement.py does. Times are those of the processor, or of the clock on a GPU.

    python benchmarks/evolving_speed.py [--rows Park19:64,simple:128] [--device cuda] [--ranks 12] [--without-21cmfast]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from evolving_agreement import LIMITS, both_builders, by_21cmfast, config_for, differences, show
from simulate import steady

NEAR_FIDUCIAL = "prior={F_STAR10=[-1.4, -1.2], F_ESC10=[-1.1, -0.9], M_TURN=[8.5, 8.9]}"
SHARE = {"Park19": 4, "simple": 16}


def settings_for(template, cells, device):
    tables = config_for(template, cells).model_dump(mode="json", include={"simulator"}, exclude_defaults=True)
    return [*(f"simulator.{key}={json.dumps(value)}" for key, value in tables["simulator"].items()), f"device={device}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", default="Park19:64,simple:64,Park19:128,simple:128", help="TEMPLATE:CELLS, ...")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--share", type=int, help="parameter sets on one realisation")
    parser.add_argument("--ranks", type=int, default=1, help="ranks that share the GPU")
    parser.add_argument("--without-21cmfast", action="store_true")
    parser.add_argument("--json", type=Path, help="a file for the seconds a lightcone")
    options = parser.parse_args()
    torch.set_num_threads(1)
    measured = {}
    for row in options.rows.split(","):
        template, cells = row.split(":")
        cells, share = int(cells), options.share or SHARE[template]
        with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
            print(NEAR_FIDUCIAL, file=config, flush=True)
            settings, groups = settings_for(template, cells, options.device), 4 if cells <= 64 else 2
            (alone, own_peaks), (shared, shared_peaks) = (
                steady(settings, groups * options.ranks, each, options.ranks, config.name) for each in (1, share)
            )
        seconds = {"alone": alone, "each further set": (share * shared - alone) / (share - 1)}
        reference = None
        if not options.without_21cmfast:
            ours, theirs = both_builders(template, cells, [NEAR_FIDUCIAL])
            theta = ours.prior.from_unit(np.full(len(ours.prior), 0.5))
            reference = by_21cmfast(theirs, 0, theta)
            print(f"{template} at {cells}³, 21cmFAST: {reference['seconds']:.1f} s")
        for (case, each), memory in zip(seconds.items(), (own_peaks, shared_peaks)):
            measured[label := f"{template} at {cells}³, {case}"] = each
            ratio = f", {reference['seconds'] / each:.0f}× 21cmFAST" if reference else ""
            print(f"{label}: {each:.3f} s{ratio}, peak {memory[0]:.2f} then {memory[1]:.2f} GB", flush=True)
        if reference:
            show(", ".join(LIMITS), differences(ours, 0, theta, reference)[0])
    if options.json:
        options.json.write_text(json.dumps(measured))


if __name__ == "__main__":
    main()
