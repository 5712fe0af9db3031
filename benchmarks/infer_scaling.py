"""CPU seconds of `reion.infer` against the number of observations in a file, for each format.

The model is a small one on 22 band powers. With few draws, the time of reading is not lost in that of sampling.

    python benchmarks/infer_scaling.py [--counts 1000 10000] [--draws 100]
"""

import argparse
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import problems
import xarray
from astropy.table import Table

import reion


def as_hdf5(path, x):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, compression="gzip")


WRITERS = {
    "x.npy": np.save,
    "compressed.npz": lambda path, x: np.savez_compressed(path, x=x),
    "gzip.h5": as_hdf5,
    "x.nc": lambda path, x: xarray.DataArray(x, name="x").to_netcdf(path, engine="h5netcdf"),
    "x.csv": lambda path, x: np.savetxt(path, x, delimiter=","),
    "table.fits": lambda path, x: Table(x).write(path, overwrite=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--draws", type=int, default=100)
    options = parser.parse_args()
    sets = {"estimator": 2000, "calibration": 0, "test": 0}
    config = problems.config("band_powers", sets=sets, estimator={"training": {"epochs": 10}})
    x = problems.table("band_powers", max(options.counts), 1)[1]
    with tempfile.TemporaryDirectory() as folder:
        reion.simulate(config, folder)
        reion.fit(config, folder)
        model = reion.Model.load(folder)
        for name, write in WRITERS.items():
            seconds = []
            for count in options.counts:
                write(Path(folder, name), x[:count])
                started = time.process_time()
                reion.infer(model, Path(folder, name), Path(folder, "out.h5"), options.draws, chains=0)
                seconds.append(time.process_time() - started)
            print(f"{name:16}", *(f"{value:7.1f}" for value in seconds), flush=True)


if __name__ == "__main__":
    main()
