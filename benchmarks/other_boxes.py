"""A model with a telescope, on lightcones from other boxes than those that it was trained on.

- smaller-cells: cells of half the size, cut down to the model's by dropping the finer waves.
- wider-field: a box that is half as wide again, observed with no wedge cut, of which the model gets the middle. Neither
  its sky nor its noise is periodic there, as those of real data are not.

    python benchmarks/other_boxes.py MODEL smaller-cells|wider-field [--realisations 8] [--each 4]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy import signal

import reion
from reion.inference.design import sliced_latin_hypercube
from reion.simulators.lightcone.history import UNDER_WAY, own_histories


def with_changes(config, simulator, telescope=()):
    tables = config.model_dump(mode="json")
    tables["simulator"].update(simulator)
    tables["telescope"].update(telescope)
    return reion.load_config(tables)


def smaller_cells(model):
    """Return the config to simulate, and the function that observes one of its lightcones for the model."""

    def observe(x, key):
        for axis, length in enumerate(model.compression.shape):
            x = signal.resample(x, length, axis=axis)
        return model.compression.observing.observed_image(torch.from_numpy(x)[None], [key])[0].numpy()

    return with_changes(model.config, {"cells": 2 * model.config.simulator.cells}), observe


def wider_field(model):
    """As `smaller_cells`."""
    own, (n, _, slices) = model.config.simulator, model.compression.shape
    cells = 3 * n // 2
    box = {"cells": cells, "box_mpc": own.box_mpc * cells / n, "boxes": -(-slices // cells)}
    config = with_changes(model.config, box, {"wedge_degrees": 0.0})
    observing, middle = config.observation_model().to(torch.device("cpu")), np.s_[cells // 2 - n // 2 :]

    def observe(x, key):
        return observing.observed_image(torch.from_numpy(x)[None], [key])[0, middle, middle][:n, :n, :slices].numpy()

    return config, observe


def print_errors(quantiles, truth):
    """Compare the 2.5, 16, 50, 84 and 97.5% points (5, N, ...) of posteriors with the truth (N, ...)."""
    lowest, low, median, high, highest = quantiles
    in_sigma = (median - truth) / ((high - low) / 2)
    print(f"  the medians are off by {(median - truth).mean(0).round(3)} in the mean")
    print(f"  in units of σ: mean {in_sigma.mean(0).round(2)}, rms {np.sqrt(np.square(in_sigma).mean(0)).round(2)}")
    for level, (below, above) in {68: (low, high), 95: (lowest, highest)}.items():
        print(f"  {level}% intervals cover {((below <= truth) & (truth <= above)).mean(0).round(2)}")


def main():
    cases = {"smaller-cells": smaller_cells, "wider-field": wider_field}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("case", choices=cases)
    parser.add_argument("--realisations", type=int, default=8)
    parser.add_argument("--each", type=int, default=4, help="parameter sets on each realisation")
    options = parser.parse_args()
    model = reion.Model.load(options.model)
    config, observe = cases[options.case](model)
    unit = sliced_latin_hypercube(options.realisations, options.each, len(model.prior), np.random.default_rng(0))
    theta, builder, observed, x_hi = model.prior.from_unit(unit), config.open_simulator(Path()), [], []
    own_redshifts = model.config.simulator.geometry.slice_redshifts
    for rows in np.split(np.arange(len(theta)), options.realisations):
        for row, simulation in zip(rows, builder.simulate(options.case, rows, theta[rows])):
            observed.append(observe(simulation["x"].astype(np.float32), (options.case, row)))
            x_hi.append(np.interp(own_redshifts, config.simulator.geometry.slice_redshifts, simulation["x_hi"]))
    posteriors = model.infer(np.array(observed))
    print(f"The parameters of {len(theta)} lightcones:")
    print_errors(np.quantile(posteriors.samples, [0.025, 0.16, 0.5, 0.84, 0.975], axis=1), theta)
    histories = own_histories(np.array(x_hi), own_redshifts, model.quantities.slice_groups)
    under_way = (UNDER_WAY[0] < histories) & (histories < UNDER_WAY[1])
    print(f"x_HI, at all redshifts at which it lies within {UNDER_WAY}:")
    print_errors(posteriors.x_hi.swapaxes(0, 1)[:, under_way], histories[under_way])
    print(f"{posteriors.flagged.sum()} are flagged", *filter(None, posteriors.reason[:8]), sep="\n  ")


if __name__ == "__main__":
    main()
