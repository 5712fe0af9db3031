"""Sends a run's test lightcones out to observers' cubes, and compares their posteriors with those of the lightcones.

Each is observed with the model's telescope, repeated over the sky, smoothed with an elliptical beam that changes with
frequency, and written in Jy/beam in channels of 0.1 MHz. Splines do the interpolating, which the reader does not use.
The last cube is read through the command line, for its time and its peak memory.

    python benchmarks/observers_cube.py RUN --scratch FOLDER [--count 5] [--pixels 2048] [--channels 900]
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from astropy import units
from astropy.io import fits
from scipy import fft, signal
from scipy.interpolate import make_interp_spline

import reion
from hpc.store import Store
from reion.io.layout import set_path
from reion.simulators.lightcone.geometry import LINE_HZ

CHANNEL_HZ, BEAM_CELLS, BEAM_ANGLE_DEG, OVERSAMPLING = 1e5, (1.6, 1.2), 30.0, 3


def write_cube(path, lightcone, geometry, pixels, pixel_deg, channels):
    cosmology, n = geometry.cosmology, geometry.cells
    hertz = (LINE_HZ / (1 + geometry.z_min) + CHANNEL_HZ / 4 - CHANNEL_HZ * np.arange(channels))[::-1]
    distances = cosmology.distance(LINE_HZ / hertz - 1)
    depths = (distances - cosmology.distance(geometry.z_min)) / geometry.cell_mpc
    fine = signal.resample(lightcone, OVERSAMPLING * lightcone.shape[-1], axis=-1)
    along = make_interp_spline(np.arange(fine.shape[-1]) / OVERSAMPLING, np.moveaxis(fine, -1, 0), 3)
    major, minor = np.outer(BEAM_CELLS, hertz[-1] / hertz) * geometry.cell_mpc / distances[-1]

    header = fits.PrimaryHDU(np.zeros((1, 1, 1, 1), "f4")).header
    axes = [
        (pixels, "RA---SIN", pixels // 2 + 1, 0.0, -pixel_deg, "deg"),
        (pixels, "DEC--SIN", pixels // 2 + 1, -30.0, pixel_deg, "deg"),
        (channels, "FREQ", 1, hertz[0], CHANNEL_HZ, "Hz"),
        (1, "STOKES", 1, 1, 1, ""),
    ]
    for number, axis in enumerate(axes, 1):
        keys = ("NAXIS", "CTYPE", "CRPIX", "CRVAL", "CDELT", "CUNIT")
        header.update({f"{key}{number}": value for key, value in zip(keys, axis)})
    header["BUNIT"] = "JY/BEAM"
    path.unlink(missing_ok=True)
    north, west = np.ix_(*[2 * np.pi * fft.fftfreq(n, geometry.cell_mpc)] * 2)
    direction, side = np.arctan2(-west, north) - np.radians(BEAM_ANGLE_DEG), OVERSAMPLING * n
    with fits.StreamingHDU(path, header) as stream:
        for frequency, distance, depth, a, b in zip(hertz, distances, depths, major, minor):
            widths = np.hypot(a * np.cos(direction), b * np.sin(direction)) * distance / 2.3548
            beam = np.exp(-(north**2 + west**2) * widths**2 / 2)
            image = fft.ifft2(fft.fft2(along(depth % lightcone.shape[-1])) * beam).real
            image = signal.resample(signal.resample(image, side, axis=0), side, axis=1)
            offsets = (np.arange(pixels) - pixels // 2) * np.radians(pixel_deg) * distance / geometry.cell_mpc
            for _ in range(2):
                spline = make_interp_spline(np.arange(side + 8) - 4, np.pad(image, [(4, 4), (0, 0)], "wrap"), 3)
                image = spline((offsets + n // 2) * OVERSAMPLING % side).T
            temperature = units.brightness_temperature(frequency * units.Hz, 1.1331 * a * b * units.sr)
            stream.write((image * units.mK.to(units.Jy, 1, temperature)).astype("f4"))
    beams = {"BMAJ": np.degrees(major) * 3600, "BMIN": np.degrees(minor) * 3600}
    columns = [fits.Column(name, "E", "arcsec", array=values) for name, values in beams.items()]
    columns.append(fits.Column("BPA", "E", "deg", array=np.full(channels, BEAM_ANGLE_DEG)))
    table = fits.BinTableHDU.from_columns(columns, name="BEAMS")
    fits.append(path, table.data, table.header, verify=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--count", type=int, default=5)
    parser.add_argument("--pixels", type=int, help="by default, just enough for the model's field")
    parser.add_argument("--channels", type=int, default=0, help="by default, just enough for its band")
    options = parser.parse_args()
    model, path = reion.Model.load(options.run), options.scratch / "cube.fits"
    geometry, store = model.config.simulator.geometry, Store(set_path(options.run, "test"))
    near, far = geometry.cosmology.distance(geometry.slice_redshifts[[0, -1]])
    pixel_deg = np.degrees(geometry.cell_mpc / far) / (5 if options.pixels else 1.5)
    pixels = options.pixels or round(1.3 * np.degrees(geometry.box_mpc / near) / pixel_deg)
    channels = max(options.channels, int(np.ptp(LINE_HZ / (1 + geometry.slice_redshifts)) / CHANNEL_HZ) + 2)
    for row in range(options.count):
        clean = torch.from_numpy(store.read(np.array([row]))["x"]).float()
        observed = model.compression.observing.observed_image(clean, [(row,)])[0].numpy()
        write_cube(path, observed, geometry, pixels, pixel_deg, channels)
        with fits.open(path) as cube:
            before, after = (model.infer(x, draws=40_000) for x in (observed, cube if not options.pixels else observed))
        if not options.pixels:
            shift = np.diff(
                [np.quantile(each.samples[0], [0.16, 0.5, 0.84], axis=0) for each in (before, after)], axis=0
            )
            worst = (np.abs(shift[0]) / before.samples[0].std(0)).max(0)
            print(
                f"lightcone {row}: quantiles move by up to {worst.round(3)}σ; p-values", before.p_value, after.p_value
            )
    started = time.perf_counter()
    command = [sys.executable, "-m", "reion", "infer", options.run, path, "--out", options.scratch / "cube.h5"]
    subprocess.run(command, check=False)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"the lightcone itself:\n{before}")
    print(
        f"{pixels}² × {channels}, {path.stat().st_size / 1e9:.1f} GB: {time.perf_counter() - started:.0f} s, of which "
        f"{peak.ru_utime + peak.ru_stime:.0f} s on the processor; peak {peak.ru_maxrss / 1e6:.2f} GB"
    )
    path.unlink()


if __name__ == "__main__":
    main()
