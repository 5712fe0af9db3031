"""How far errors of each size move a lightcone model's posterior, how often they are flagged, and with what cause.

The first lightcones of RUN's test set that are not blank are spoilt. A shift is that of the posterior median from the
clean lightcone's, in the clean posterior's σ, and is the larger of the parameters'. "Missed" counts those that moved by
over 3σ without a flag. "Far outside" is uniform over what the simulator allows, a quarter of a range beyond the prior.

    python benchmarks/data_check.py RUN [--rows 30] [--causes 6]
"""

import argparse
import collections
import functools
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

import reion
from hpc.store import Store
from hpc.streams import stream
from reion.io.layout import set_path
from reion.simulators.lightcone.simulator import PARAMETER_RANGES
from reion.simulators.lightcone.telescope import Telescope

MAX_SHIFT = 3.0
DRAWS = 1000


def with_noise(x, rms):
    return x + rms * torch.randn(x.shape).numpy()


def blurred(x, cells):
    return ndimage.gaussian_filter(x, cells, mode="wrap", axes=(0, 1))


def interpolated(x, part):
    """Linearly, at a part of the way to the next slice."""
    return (1 - part) * x + part * np.concatenate([x[..., 1:], x[..., -1:]], -1)


def rounded(x, step):
    return np.round(x / step) * step


ERRORS = {
    "gain": (np.multiply, (0.6, 0.8, 0.9, 0.97, 1.01, 1.06, 1.1, 1.25, 1.6)),
    "noise, mK": (with_noise, (0.01, 0.3, 1.0, 1.25, 1.5, 2.0, 3.0)),
    "blur, cells": (blurred, (0.3, 0.35, 0.4, 0.5, 1.0)),
    "interpolation, slices": (interpolated, (0.01, 0.02, 0.05, 0.1, 0.5)),
    "rounding, mK": (rounded, (0.1, 0.3, 1.0, 3.0)),
}


def mistakes(model, geometry):
    """Each of them by its label, as a function of a lightcone."""
    found = {"in K": lambda x: x / 1000, "line of sight reversed": lambda x: x[..., ::-1]}
    if model.config.telescope is None:
        response = Telescope(wedge_degrees=0.0).response(geometry)
        found["with SKA-Low's noise"] = lambda x: (
            x + response(torch.zeros(1, *x.shape), response.fresh_noise(1))[0].numpy()
        )
    return found


def far_outside(model, builder, count):
    """Lightcones that are not blank, on three realisations."""
    ranges = np.transpose([PARAMETER_RANGES[name] for name in model.prior.names])
    theta = stream(0, "data check").uniform(*ranges, (10 * count, 2))
    theta = theta[(np.abs(model.prior.to_unit(theta) - 0.5) > 0.75).any(1)][:count]
    for rows in np.array_split(np.arange(count), 3):
        yield from (row["x"] for row in builder.simulate("outside", rows, theta[rows]) if row["x"].any())


class Tally:
    def __init__(self, model, causes):
        self.model, self.causes = model, causes
        self.flags, self.shifts, self.named = (collections.defaultdict(list) for _ in range(3))

    def add(self, label, x, clean=None):
        """Returns the posterior's 16%, 50% and 84% quantiles, which may be passed again as `clean`."""
        model, x = self.model, np.asarray(x, np.float32)
        keys = [(label, len(self.flags[label]))]
        compressed = model.compression(x[None], keys)
        unit = model.config.posterior.sample(model.ensemble.given(compressed["summaries"]), DRAWS, stream(0)).unit
        quantiles = np.quantile(unit[0], [0.16, 0.5, 0.84], axis=0)
        self.flags[label].append(model.novelty.flags(model.novelty.p_values(compressed["statistics"]))[0])
        if clean is not None:
            self.shifts[label].append((2 * np.abs(quantiles[1] - clean[1]) / (clean[2] - clean[0])).max())
        if self.flags[label][-1] and len(self.named[label]) < self.causes:
            reason = model._reason(x, compressed["statistics"][0], True, keys)
            self.named[label].append(reason.split("likely cause: ")[1].split(":")[0].split(",")[0])
        return quantiles

    def show(self):
        print("| Lightcones | Median shift | Largest | Flagged | Missed | Causes given |\n|---|---|---|---|---|---|")
        for label, flags in self.flags.items():
            shifts, flags = np.array(self.shifts[label]), np.array(flags)
            causes = ", ".join(f"{name} {n}" for name, n in collections.Counter(self.named[label]).most_common())
            cells = ["", "", f"{flags.sum()} of {len(flags)}", ""]
            if len(shifts):
                cells[:2] = f"{np.median(shifts):.1f}", f"{shifts.max():.1f}"
                cells[3] = str((~flags & (shifts > MAX_SHIFT)).sum())
            print("|", " | ".join([label, *cells, causes]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--rows", type=int, default=30)
    parser.add_argument("--causes", type=int, default=6, help="flags of each kind whose cause is sought")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, store = reion.Model.load(options.run), Store(set_path(options.run, "test"))
    builder, tally = model.config.open_simulator(options.run), Tally(model, options.causes)
    spoilers = {
        f"{name}: {size:g}": functools.partial(lambda spoil, size, x: spoil(x, size), spoil, size)
        for name, (spoil, sizes) in ERRORS.items()
        for size in sizes
    } | mistakes(model, builder.geometry)
    for row in range(store.rows):
        x = store.read(np.array([row]))["x"][0].astype(np.float32)
        if x.any():
            clean = tally.add("clean", x)
            for label, spoil in spoilers.items():
                tally.add(label, spoil(x), clean)
        if len(tally.flags["clean"]) == options.rows:
            break
    for x in far_outside(model, builder, options.rows):
        tally.add("far outside the prior", x)
    tally.show()


if __name__ == "__main__":
    main()
