"""Lightcones in every supported format read the same, and metadata that differs from the model's is refused.

Each `as_...` helper returns a file's name and a function that writes the file.
"""

import json
import re
import shutil

import h5py
import numpy as np
import pytest
import torch
import xarray
from astropy import units
from astropy.cosmology import Planck18
from astropy.io import fits
from astropy.utils.masked import Masked
from astropy.wcs import WCS

import reion
from hpc.errors import BadInput
from hpc.row_status import FAILED
from reion.io.observations import ReadOptions, require_finite
from reion.simulators.lightcone.geometry import LINE_HZ
from reion.simulators.lightcone.history import History
from reion.simulators.lightcone.settings import KNOWN_BIASES

SMALL = ["simulator.cells=8", "simulator.box_mpc=40", "simulator.boxes=3"]
SIMULATOR = reion.load_config("demo", SMALL).simulator
GEOMETRY = SIMULATOR.geometry
Z, X = GEOMETRY.slice_redshifts, np.random.default_rng(0).integers(1, 2000, GEOMETRY.shape) / 64
HZ, SIDE, DEPTH = LINE_HZ / (1 + Z), 5.0 * np.arange(8), 5.0 * np.arange(24)
DISTANCES = Planck18.clone(H0=67.8, Om0=0.308).comoving_distance(7.51).value + DEPTH  # as 21cmFAST has them
RADIO = np.moveaxis(X, -1, 0)[::-1]  # as radio cubes come: frequency first, and rising
FREQUENCY = {"CTYPE3": "FREQ", "CRPIX3": 1, "CRVAL3": HZ[-1], "CDELT3": (HZ[0] - HZ[-1]) / 23}
SKY = {"CTYPE1": "RA---SIN", "CTYPE2": "DEC--SIN", "CDELT1": -0.0319, "CDELT2": 0.0319}
STOKES = {"CTYPE4": "STOKES", "CRPIX4": 1, "CRVAL4": 1, "CDELT4": 1}
SPEEDS = 299792.458 * (1 - HZ[::-1] / LINE_HZ)
HOLE = X[2, 3, 4] == X
CONST_ZETA = {"SOURCE_MODEL": "CONST-ION-EFF", "HII_FILTER": "sharp-k", "M_MIN_in_Mass": False, "USE_TS_FLUCT": False}
COSMOLOGY = {"hlittle": 0.678, "OMm": 0.308, "OMb": 0.0484, "SIGMA_8": 0.815}


def as_fits(values, *extensions, **header):
    return "x.fits", fits.HDUList([fits.PrimaryHDU(values, fits.Header(header)), *extensions]).writeto


def as_packed_fits(values, **header):
    def write(path):
        image = fits.PrimaryHDU(values.astype("i2"))
        image.header.update(header)
        image.writeto(path)

    return "x.fits", write


def with_matrix(matrix, values=X.T, kind="PC", unit="Mpc"):
    wcs = WCS(naxis=3)
    wcs.wcs.ctype, wcs.wcs.cd = ["X", "Y", "DIST"], matrix
    header = {key.replace("PC", kind): value for key, value in wcs.to_header().items()}
    return as_fits(values, **header, **{f"CUNIT{n}": unit for n in "123"})


def as_npz(**arrays):
    return "x.npz", lambda path: np.savez_compressed(path, **arrays)


def as_hdf5(arrays, **attributes):
    """`attributes` has a dict for each array or group, and the key `root` stands for the file itself."""

    def write(path):
        with h5py.File(path, "w") as file:
            file.update(arrays)
            for name, values in attributes.items():
                name = "/" if name == "root" else name
                (file[name] if name in file else file.create_group(name)).attrs.update(values)

    return "x.hdf5", write


def labelled(values=X, dims=("x", "y", "freq"), attrs=None, **coords):
    return xarray.DataArray(values, dims=dims, coords=coords, name="tb", attrs=attrs)


def as_netcdf(array, engine="h5netcdf", **encoding):
    return "x.nc", lambda path: array.to_netcdf(path, engine=engine, encoding={"tb": encoding})


def as_version_4(
    fields=None, root=(), distances=DISTANCES, grid=None, cosmology=COSMOLOGY, whole=True, nodes=(), **options
):
    """Describe a file as 21cmFAST 4 saves it."""
    arrays = {f"lightcones/{name}": field for name, field in ({"brightness_temp": X} | (fields or {})).items()}
    arrays["InputParameters/node_redshifts"] = np.array(nodes)
    groups = {
        "InputParameters/cosmo_params": cosmology,
        "InputParameters/simulation_options": {"HII_DIM": 8} | ({"BOX_LEN": 40.0} if grid is None else grid),
        "InputParameters/astro_options": CONST_ZETA | options,
        "InputParameters": {"21cmFAST-version": "4.3.2"} if whole else {},
    }
    root = {"lightcone": True, "last_completed_lcidx": -1, **dict(root)}
    return as_hdf5(arrays | {"lightcone_distances": distances}, root=root, **groups)


def as_version_3(root=(), flags=(), constants=(), **cosmology):
    """Describe a file as 21cmFAST 3 saves it."""
    return as_hdf5(
        {"lightcones/brightness_temp": X, "lightcones/xH_box": X, "node_redshifts": np.linspace(8, 7.51, 24)},
        root={"redshift": 7.51, "version": "3.3.1", **dict(root)},
        user_params={"BOX_LEN": 40.0, "HII_DIM": 8, "HMF": 1, "POWER_SPECTRUM": 0, "USE_2LPT": True},
        cosmo_params=COSMOLOGY | cosmology,
        flag_options={"USE_MASS_DEPENDENT_ZETA": False, "USE_HALO_FIELD": False, **dict(flags)},
        _globals={"HII_FILTER": 1, "FIND_BUBBLE_ALGORITHM": 2, "T_USE_VELOCITIES": 0, **dict(constants)},
    )


def open_file(path, simulator=SIMULATOR, **read_options):
    (observations,) = simulator.read([path], ReadOptions(**read_options), simulator.geometry.shape, {})
    return observations.open()


def read(tmp_path, file, simulator=SIMULATOR, **read_options):
    name, write = file
    (tmp_path / name).unlink(missing_ok=True)
    write(tmp_path / name)
    cubes = open_file(tmp_path / name, simulator, **read_options)
    require_finite(cubes, name)
    return cubes


def from_python(x, **read_options):
    return SIMULATOR.from_python(x, ReadOptions(**read_options), GEOMETRY.shape, {})


def refused(message):
    return pytest.raises(BadInput, match=re.escape(message))


ROTATION = np.array([[0.8, -0.6, 0], [0.6, 0.8, 0], [0, 0, 1]])
PADDED = np.pad(X, [(0, 0), (0, 0), (2, 3)])
READABLE = [
    ("x.npy", lambda path: np.save(path, np.asfortranarray(X.astype(">f4")))),
    ("x.npy", lambda path: np.save(path, np.stack([X, 0 * X]).astype(np.longdouble))),
    as_npz(Tb=X / 1000, units="K", cell_mpc=5.0),
    as_npz(dTb_K=X / 1000, box_size_mpc_h=40 * 0.678, H0=67.8, Omega_m=0.308, ombh2=0.02225, author="me"),
    as_npz(x=X / 1000, tb_unit="K", length_unit="Mpc/h", Lx=40 * 0.678, omega_b=0.02225, H0="67.8 km/s/Mpc", w0=-1),
    as_npz(signal_K=X / 1000, status=np.ones(3), flagged_channels=[], stokes="I"),
    as_npz(x=X / 1000, meta="\ufeff// run 3\n" + json.dumps({"units": "K", "redshifts": Z.tolist()}, indent="\t")),
    as_npz(x=X / 1000, meta=str({"unit": "K", "h": np.float64(0.678)})),
    as_npz(x=X / 1000, box=40e3, meta=json.dumps({"units": {"brightness": "K", "box": "kpc"}})),
    as_hdf5({"x": X / 1000}, header={"units": "K"}),
    as_hdf5({"x": X, "global/Ts": [9.0, 8.0]}, **{"global": {"units": "K"}}),
    as_fits(None, fits.ImageHDU(X / 1000), BUNIT="K"),
    as_fits(None, fits.ImageHDU(X, fits.Header({"BUNIT": "mK"})), BUNIT="K"),
    as_npz(x=RADIO, frequencies=HZ[::-1] / 1e6),
    as_npz(x=RADIO, wavelength=21.106 * (1 + Z[::-1]), wavelength_unit="cm"),
    as_npz(x=X[..., ::-1], distances=DISTANCES[::-1], z_min=7.51, z_max=7.88, redshift=7.7),
    as_npz(x=X, distances=GEOMETRY.cosmology.distance(Z), box_len=[40, 40, 120], cosmology="Om0=0.308, H0=67.8"),
    as_npz(x=X, z_edges=GEOMETRY.cosmology.redshift_beyond(7.5, 5.0 * np.arange(25)), restfreq=1420.4),
    as_npz(x=X, density=X, x_hi=Z, mask=0 * HOLE, flags=np.zeros(24), weights=np.full(24, 2), beam=0),
    as_npz(x=np.stack([X] * 3), lightcone_redshifts=np.stack([Z] * 3), label=np.arange(3), log10_tvir=[4.5] * 3),
    as_npz(x=(64 * X).astype("i2"), scale_factor=1 / 64),
    as_hdf5({"cone": X[..., ::-1], "redshifts": Z[::-1]}, cone={"box_mpc": 40}),
    as_hdf5({"cone": np.moveaxis(X, -1, 1)[None] * 1000}, cone={"units": np.bytes_("uK"), "axes": "row, x, los, y"}),
    as_hdf5({"run/maps/cone": X / 1000, "run/axes/nu": HZ}, run={"units": "Kelvin"}, cosmo={"units": "km/s/Mpc"}),
    as_netcdf(labelled(freq=HZ / 1e6, x=SIDE, y=np.linspace(0, 40, 8)).transpose("freq", "y", "x")),
    as_netcdf(labelled(dims=("x", "y", "z"), x=np.arange(8), z=("z", DEPTH * 0.678, {"units": "cMpc/h"}))),
    as_netcdf(labelled(freq=HZ)[..., ::-1], dtype="i2", scale_factor=1 / 64, add_offset=3.0, _FillValue=-999),
    as_netcdf(labelled(freq=HZ).transpose("freq", "x", "y"), engine="scipy"),
    as_netcdf(labelled(np.stack([X, 0 * X], -1), ("x", "y", "freq", "draw"))),
    as_netcdf(labelled(np.stack([0 * X, X]), ("pol", "x", "y", "freq"), pol=["V", "I"])),
    as_netcdf(labelled(dims=("ra", "dec", "nu"), ra=(359.9 + SIDE / 78) % 360, dec=-60 + SIDE / 156)),
    as_hdf5(
        {"x": X}, root={"author": np.bytes_("Muñoz".encode("latin-1")), "note": "{a} or {b", "no": h5py.Empty("f")}
    ),
    as_fits(None, fits.CompImageHDU(X, compression_type="GZIP_1", quantize_level=0)),
    as_fits(X, RA="12:30:00", FILTER="none"),
    as_fits(RADIO[None] / 1000, BUNIT="K", CTYPE4="STOKES", **FREQUENCY, **SKY),
    as_fits(RADIO, CUNIT1="DEG", CUNIT2="degrees", CUNIT3="HZ", BMAJ=0.0, SIGMA8=0.815, **FREQUENCY, **SKY),
    as_fits(RADIO, CTYPE1="RA---TAN", CTYPE2="DEC--TAN", CD1_1=-0.0319, CD2_2=0.0319, **FREQUENCY),
    as_fits(RADIO, CTYPE3="VRAD", CUNIT3="km/s", CRPIX3=1, CRVAL3=SPEEDS[0], CDELT3=np.diff(SPEEDS).mean()),
    as_fits(RADIO, CTYPE3="VELOCITY", CUNIT3="KM/S", CRPIX3=1, CRVAL3=SPEEDS[0], CDELT3=np.diff(SPEEDS).mean(), **SKY),
    as_fits(RADIO, SLICE="[[(None, None, None)]]", BEAM="Beam: BMAJ=1.0 arcsec BMIN=1.0 arcsec", **FREQUENCY),
    as_fits(RADIO, CTYPE3="DISTANCE", CUNIT3="Mpc", CDELT3=-5.0),
    as_fits(RADIO, fits.ImageHDU(Z[::-1], name="REDSHIFTS")),
    as_fits(RADIO, fits.ImageHDU(Z[::-1], name="REDSHIFTS"), **FREQUENCY | {"CDELT3": 1.1 * FREQUENCY["CDELT3"]}),
    as_fits(None, fits.ImageHDU(X), fits.ImageHDU(0 * X, name="MASK")),
    as_packed_fits(64 * X - 640, BSCALE=1 / 64, BZERO=10.0, BLANK=-32768),
    with_matrix(5 * np.eye(3)),
    with_matrix(5 * np.eye(3), kind="CD"),
    with_matrix(5 * 0.678 * ROTATION, unit="Mpc/h"),
    with_matrix(np.diag([5.0, 5, -5]), X.T[::-1]),
    with_matrix(5.0 * np.eye(3)[::-1], X),
    as_version_4(grid={"LOWRES_CELL_SIZE_MPC": 5.0, "DIM": 24}, fields={"density": X, "ionisation_rate_G12": X}),
    as_version_4(M_MIN_in_Mass=True, M_TURN_STELLAR_FEEDBACK=8.7, ION_Tvir_MIN=9.0),
    as_version_4(LX_OVER_SFR_ACG=38.0, F_ESC10=-2.0, CELL_RECOMB=True, N_THREADS=8, R_BUBBLE_MAX=15.1),
    as_version_4(root={"last_completed_lcidx": 0}, cosmology={"hlittle": 0.678, "OMm": 0.308}, whole=False),
    as_version_4(
        {"brightness_temp": PADDED},
        {"lowz_buffer_pixels": 2, "highz_buffer_pixels": 3},
        DISTANCES[0] + 5.0 * np.arange(-2, 27),
    ),
    as_version_3(),
    as_hdf5({"lightcones/brightness_temp": X}),
]


@pytest.mark.parametrize("file", READABLE)
def test_every_form_of_one_lightcone_reads_the_same(tmp_path, file):
    cubes = read(tmp_path, file)
    assert cubes[0].dtype == np.float32
    np.testing.assert_allclose(cubes[:1], X[None], rtol=1e-6)


def test_a_card_that_is_not_standard_does_not_stop_a_fits_file(tmp_path):
    fits.PrimaryHDU(X, fits.Header({"OBSERVER": "somebody"})).writeto(path := tmp_path / "x.fits")
    path.write_bytes(path.read_bytes().replace(b"'somebody'", b" somebody "))
    np.testing.assert_array_equal(open_file(path)[0], X)


def test_four_stokes_planes_are_one_observation(tmp_path):
    planes = np.stack([RADIO, 0 * RADIO, 0 * RADIO, 0 * RADIO])
    np.testing.assert_array_equal(read(tmp_path, as_fits(planes, **FREQUENCY, **STOKES))[:], X[None])
    with refused("is -5,-6,-7,-8, but the model takes Stokes I"):
        read(tmp_path, as_fits(planes, **FREQUENCY, **STOKES | {"CRVAL4": -5, "CDELT4": -1}))


SHIFTED = "spans z = 8.510 to 8.881, but the model spans 7.510 to 7.881"
BEAMS = fits.BinTableHDU.from_columns([fits.Column("BMAJ", "E", "arcsec", array=np.full(24, 300))], name="BEAMS")
REFUSED = [
    (as_npz(x=RADIO), "shape (24, 8, 8), but the model was trained on (8, 8, 24)"),
    (as_npz(x=X[0]), "shape (8, 24), but the model was trained on (8, 8, 24)"),
    (as_npz(a=X, b=X), "several arrays that could be the brightness"),
    (as_npz(density=X), "no array of three or more axes that is the brightness"),
    (as_fits(X[0]), "no image of three or more axes"),
    (("x.fits", lambda path: path.write_text("SIMPLE")), "not a whole lightcone"),
    (("x.txt", lambda path: np.savetxt(path, X[0])), "is a text table, but this model takes lightcones"),
    # The band
    *((as_npz(x=X, **{name: Z + 1}), SHIFTED) for name in ("redshifts", "zs", "z_arr", "lightcone_redshifts", "z")),
    (as_netcdf(labelled(freq=LINE_HZ / 1e6 / (2 + Z))), SHIFTED),
    (as_npz(x=X, z_range=[8.51, 8.881]), SHIFTED),
    (as_npz(x=X, z_min=7.0), "`z_min` is at z = 7.000, but the model spans 7.510"),
    (as_npz(x=X, freq_max_MHz=150), "is at z = 8.469"),
    (as_npz(x=X, distances=DISTANCES + 200), "but the model spans 7.510 to 7.881"),
    (as_npz(x=X, redshifts=Z[:5]), "states 5 redshifts for 24 slices"),
    (as_npz(x=X, channel_width=1e5), "is 1e+05, but the model's slices are 0.2997 to 0.306 MHz apart"),
    (as_fits(RADIO, RESTFRQ=115.27e9, **FREQUENCY), "is 115270 MHz, not the 21-cm line's"),
    (as_version_3({"redshift": 6.0}), "`redshift` is at z = 6.000"),
    (as_version_4(distances=DISTANCES + 18), "but the model spans 7.510 to 7.881"),
    # Cells and beams
    (as_npz(x=X, cell_mpc=3.0), "cells of 3 Mpc, but the model has 5 Mpc"),
    (as_npz(x=X, box_size="40 Mpc/h"), "cells of 7.375 Mpc, but the model has 5 Mpc"),
    (as_netcdf(labelled(x=2 * SIDE)), "`x` gives cells of 10 Mpc"),
    (as_npz(x=X, depth=DEPTH / 2), "`depth` gives cells of 2.5 Mpc"),
    (as_fits(RADIO, **FREQUENCY, **SKY | {"CDELT1": 0.01}), "cells of 0.6 arcmin"),
    (with_matrix(3 * ROTATION), "cells of 3 Mpc"),
    (with_matrix(5 * ROTATION[::-1, ::-1]), "mixes the line of sight with the sky"),
    (as_version_4(grid={}), "cells of 1.5 Mpc"),
    (as_fits(RADIO, BMAJ=0.1, **FREQUENCY), "a beam of 6 arcmin"),
    (as_fits(RADIO, BEAMS, **FREQUENCY), "a beam of 5 arcmin"),
    (as_fits(RADIO, HISTORY="AIPS   CLEAN BMAJ=  1.0000E-01 BMIN=  1.0000E-01", **FREQUENCY), "a beam of 6 arcmin"),
    (as_fits(RADIO, **{f"BMAJ{number}": 0.1 for number in range(1, 25)}, **FREQUENCY), "a beam of 6 arcmin"),
    (as_fits(RADIO, CASAMBM=True, **FREQUENCY), "the table BEAMS is missing"),
    # Units, and what is missing or not understood
    (as_fits(X, BUNIT="log10(K)"), "is in 'log10(K)'"),
    (as_hdf5({"x": X}, header={"units": "Jy/beam"}), "is in 'Jy/beam'"),
    (as_fits(X, BUNIT="Jy/beam"), "is in 'Jy/beam'"),
    (as_netcdf(labelled(x=("x", SIDE, {"units": "pMpc"}))), "is in 'pMpc'"),
    (as_npz(x=X, mask=HOLE), f"`mask` marks {HOLE.sum()} of its 1536 values"),
    (as_npz(x=X, flags=np.ones(24)), "`flags` marks 24 of its 24 values"),
    (as_npz(x=X, valid=Z[1] < Z), "`valid` marks 2 of its 24 values"),
    (as_npz(x=X, weights=DEPTH), "`weights` runs from 0 to 115"),
    (as_npz(x=X, complete=False), "the lightcone is unfinished"),
    (as_hdf5({"x": np.where(HOLE, -999, X)}, x={"_FillValue": -999}), "is NaN or infinite at index"),
    (as_npz(x=np.where(HOLE, -999, X), fill_value=-999), "is NaN or infinite at index"),
    (as_packed_fits(np.where(HOLE, -1, X), BLANK=-1), "is NaN or infinite at index"),
    (as_npz(x=X, gain=Z), "`gain` in"),
    (as_npz(x=X, bad_channels=[3]), "seems to mark some of the data"),
    (as_npz(x=np.stack([X] * 3), quality=[1, 1, 0]), "seems to mark some of the data"),
    (as_netcdf(labelled(pol="V")), "is V, but the model takes Stokes I"),
    (as_hdf5({"x": X, "extra/taper": X[..., 0]}), "--drop extra/taper"),
    (as_fits(X, fits.ImageHDU(X, name="NOISE")), "--map NOISE=MEANING"),
    # Contradictions
    (as_npz(x=X, redshifts=Z, frequencies=HZ[::-1]), "`redshifts` puts the nearest slice first; `frequencies` puts"),
    (as_hdf5({"x": X}, x={"units": "K"}, root={"units": "mK"}), "the brightness in K and in mK"),
    (as_netcdf(labelled(attrs={"axes": "los, x, y"})), "contradicts itself"),
    # Cosmology
    (as_hdf5({"x": X}, cosmology={"Sigma8": 0.77}), "sigma_8 = 0.77, but the model has 0.815"),
    (as_npz(x=X, meta=json.dumps({"cosmo": {"H0": 70}})), "h = 0.7, but the model has 0.678"),
    (as_npz(x=X, cosmo_omega_cdm=0.3), "omega_c = 0.3, but the model has 0.2596"),
    (as_npz(x=X, cosmology="Planck18"), "sigma_8 = 0.8102, but the model has 0.815"),
    (as_npz(x=X, inputs=str({"SIGMA_8": 0.77})), "sigma_8 = 0.77, but the model has 0.815"),
    (as_npz(x=X, cosmology=repr(Planck18)), "h = 0.6766, but the model has 0.678"),
    (as_npz(x=X, header=np.array((0.27, 1), [("Om0", "f8"), ("seed", "i4")])), "omega_m = 0.27"),
    (as_npz(x=X, cosmology="mine"), "not a known cosmology"),
    (as_fits(X, OMEGA_M=0.27), "omega_m = 0.27, but the model has 0.308"),
    (as_version_3(POWER_INDEX=0.96), "n_s = 0.96, but the model has 0.968"),
    (as_version_4(cosmology=COSMOLOGY | {"SIGMA_8": 0.75}), "sigma_8 = 0.75, but the model has 0.815"),
    (as_version_4(cosmology={"hlittle": 0.678, "OMm": 0.308}), "sigma_8 = 0.8102, but the model has 0.815"),
    (as_version_4(cosmology={"A_s": 2e-9}), "`A_s` is 2e-09"),
    # Astrophysics and velocities
    (as_version_4(USE_TS_FLUCT=True, HMF="PS"), "`HMF` is PS, but the model has ST"),
    (as_version_4(USE_TS_FLUCT=True, HMF="PS"), "`USE_TS_FLUCT` is True, but the model has False"),
    (as_version_4(R_BUBBLE_MAX=10.0), "`R_BUBBLE_MAX` is 10, but the model has 15"),
    (as_version_4(INHOMO_RECO=True), "gives RECOMB_MODEL = inhomogeneous, but the model has none"),
    (as_version_4(grid={"BOX_LEN": 40.0, "DIM": 16}), "HIRES_TO_LOWRES_FACTOR = 2, but the model has 3"),
    (as_version_4(HII_EFF_FACTOR=500.0), "is 500, but the model's prior is 10 to 250.03"),
    (as_version_4(M_MIN_in_Mass=True, M_TURN=7.0), "but the model's prior is 4 to 6"),
    (as_version_4({"los_velocity": X}), "include_dvdr_in_tau21=True"),
    (as_npz(brightness_temp=X, los_velocity=X), "include_dvdr_in_tau21=True"),
    (as_npz(brightness_temp_with_rsds=X), "has redshift-space distortions, but the model has rsd = false"),
    (as_npz(x=X, rsd=True), "apply_rsds = True, but the model has False"),
    (as_version_3(flags={"USE_MASS_DEPENDENT_ZETA": True}), "SOURCE_MODEL = E-INTEGRAL, but the model has CONST"),
    (as_version_3(flags={"PHOTON_CONS": True}), "z-photoncons, but the model has no-photoncons"),
    (as_version_3(flags={"APPLY_RSDS": True}), "include_dvdr_in_tau21 = True, but the model has False"),
    (as_version_3(constants={"T_USE_VELOCITIES": 1}), "include_dvdr_in_tau21 = 1, but the model has False"),
    (as_version_3(constants={"HII_FILTER": 0}), "is spherical-tophat, but the model has sharp-k"),
    # 21cmFAST's other files
    (as_version_4(root={"last_completed_lcidx": 8}), "unfinished checkpoint of 21cmFAST: last_completed_lcidx = 8"),
    (as_version_4({"brightness_temp": 0 * X}), "unfinished checkpoint"),
    (as_version_3({"current_redshift": 7.7}), "unfinished checkpoint"),
    (as_version_4({"brightness_temp": X.reshape(64, 24)}), "an angular lightcone"),
    (as_hdf5({"BrightnessTemp/OutputFields/brightness_temp": X}), "a coeval box or a cache file"),
]


@pytest.mark.parametrize(("file", "message"), REFUSED)
def test_what_differs_from_the_model_is_refused_with_both_values(tmp_path, file, message):
    with refused(message):
        read(tmp_path, file)


def test_a_long_cube_that_is_even_in_frequency_is_not_taken_for_one_even_in_distance(tmp_path):
    simulator = reion.load_config("demo").simulator
    low, high = LINE_HZ / (1 + simulator.geometry.slice_redshifts[[-1, 0]])
    file = as_fits(np.zeros((160, 16, 16)), **FREQUENCY | {"CRVAL3": low, "CDELT3": (high - low) / 159})
    with refused("not even in frequency"):
        read(tmp_path, file, simulator)


@pytest.mark.parametrize(
    ("file", "read_options"),
    [
        (as_npz(x=RADIO, band=HZ[::-1] / 1e6), {"mapped": {"band": "frequency"}}),
        (as_npz(a=0 * X, b=X), {"mapped": {"b": "brightness"}, "dropped": ("a",)}),
        (as_hdf5({"one/x": 0 * X, "one/z": Z + 1, "two/x": X}), {"dropped": ("one",)}),
        (as_fits(X / 1000, BUNIT="K_RJ"), {"mapped": {"K_RJ": "K"}}),
        (as_fits(X, BEAMS, CASAMBM=True, HISTORY="CONVL BMAJ= 300.0", BMAJ1=0.1), {"dropped": ("BMAJ",)}),
        (as_npz(x=X, units="arbitrary"), {"dropped": ("arbitrary",)}),
        (as_version_4({"los_velocity": X}, HMF="PS"), {"dropped": ("los_velocity", "HMF")}),
    ],
)
def test_the_user_can_map_or_drop_what_is_refused(tmp_path, file, read_options):
    with pytest.raises(BadInput):
        read(tmp_path, file)
    np.testing.assert_allclose(read(tmp_path, file, **read_options)[0], X, rtol=1e-6)


def test_a_map_or_a_drop_waives_nothing_else(tmp_path):
    with refused(SHIFTED):
        read(tmp_path, as_npz(x=X, band=Z + 1), mapped={"band": "redshift"})
    with refused("`HMF` is PS"):
        read(tmp_path, as_version_4({"los_velocity": X}, HMF="PS"), dropped=("los_velocity",))
    with refused("names gian, but no lightcone states"):
        read(tmp_path, as_npz(x=X, gain=Z), dropped=("gian",))
    with refused("'colour' is not one of the meanings"):
        read(tmp_path, as_npz(x=X, gain=Z), mapped={"gain": "colour"})


def test_a_template_is_compared_with_its_options_and_its_prior(tmp_path):
    changes = ["simulator.z_min=7.51", "simulator.template=Park19", "simulator.options.L_X=40.0"]
    simulator = reion.load_config("park2019", SMALL + changes).simulator
    park = {"SOURCE_MODEL": "E-INTEGRAL", "M_MIN_in_Mass": True, "USE_TS_FLUCT": True, "LX_OVER_SFR_ACG": 40.0}
    park |= {"F_STAR10_ACG": -1.0, "HII_EFF_FACTOR": 5.0}
    fields = {"brightness_temp": 0 * X + 1, "brightness_temp_with_rsds": X, "los_velocity": X}
    np.testing.assert_array_equal(read(tmp_path, as_version_4(fields, **park), simulator)[0], X)
    for file, message in [
        (as_version_4(fields, **park | {"LX_OVER_SFR_ACG": 40.5}), "is 40.5, but the model has 40"),
        (as_version_4(fields, **park, ALPHA_ESC=0.0), "is 0, but the model has -0.5"),
        (as_version_4(fields, **park, M_TURN=7.0), "= 7, but the model's prior is 8 to 9.5"),
        (as_version_4(fields | {"tau_21": X}, **park), "include_dvdr_in_tau21=True"),
        (as_version_4(**park), "`apply_rsds` is False, but the model has True"),
    ]:
        with refused(message):
            read(tmp_path, file, simulator)


def load_park19_simulator(*changes):
    common = ["simulator.z_min=7.51", "simulator.template=Park19", "simulator.engine=torch", "simulator.rsd=false"]
    return reion.load_config("park2019", [*SMALL, *common, *changes]).simulator


@pytest.mark.parametrize(
    ("version", "normalisation", "calibration"),
    [
        ({"version": "3.3.1"}, "global", "own-radius"),
        ({"__version__": "4.2.1.dev7+g1a2b3c"}, "global", "21cmfast-4.3"),
        ({"__version__": np.bytes_("4.3.2")}, "21cmfast-4.3", "21cmfast-4.3"),
        ({"__version__": "4.10.0"}, "21cmfast-4.3", "21cmfast-4.3"),
    ],
)
def test_the_version_of_21cmfast_is_compared_with_the_models_physics(tmp_path, version, normalisation, calibration):
    options = {"SOURCE_MODEL": "E-INTEGRAL", "M_MIN_in_Mass": True, "USE_TS_FLUCT": True}
    file = as_version_4(root=version, whole=False, **options)
    matching = [f"simulator.emissivity_normalisation={normalisation}", f"simulator.photon_calibration={calibration}"]
    matching.append("simulator.options.PHOTON_CONS_TYPE=z-photoncons")
    np.testing.assert_array_equal(read(tmp_path, file, load_park19_simulator(*matching))[0], X)
    for setting, value, default in [
        ("emissivity_normalisation", normalisation, "global"),
        ("photon_calibration", calibration, "own-radius"),
    ]:
        other_value = "21cmfast-4.3" if value == default else default
        simulator = load_park19_simulator(*matching, f"simulator.{setting}={other_value}")
        with refused(f'has {setting} = "{value}", but the model has simulator.{setting} = "{other_value}"'):
            read(tmp_path, file, simulator)
    np.testing.assert_array_equal(read(tmp_path, file, simulator, dropped=tuple(version))[0], X)


def test_the_conventions_of_a_set_are_compared_with_the_models(tmp_path):
    simulator = load_park19_simulator()
    config = {
        "defaults": 2,
        "prior": {"F_ESC10": [-3, 0]},
        "simulator": simulator.model_dump(exclude=set(KNOWN_BIASES)),
    }
    arrays = {"x": X[None], "theta": [[-1.0]], "redshifts": Z}
    file = as_hdf5(arrays, root={"format_version": 1, "identity": "{}", "config": json.dumps(config)})
    with refused('is "21cmfast-4.3", but the model has simulator.emissivity_normalisation = "global"'):
        read(tmp_path, file, simulator)
    assert len(read(tmp_path, file, load_park19_simulator("simulator.emissivity_normalisation=21cmfast-4.3"))) == 1


def create_nodes(step, z_max=12.0):
    return np.exp(np.arange(np.log(8.0), np.log(1 + z_max), np.log(step)))[::-1] - 1


def test_the_steps_between_nodes_are_compared_with_the_models(tmp_path):
    changes = ["simulator.template=const-zeta", "simulator.options.M_MIN_in_Mass=false", "simulator.snapshots=9"]
    simulator = reion.load_config("demo", SMALL + changes).simulator
    for file in (
        as_version_4(nodes=create_nodes(1.02), ZPRIME_STEP_FACTOR=1.02),
        as_version_4(nodes=create_nodes(1.02).round(2), ZPRIME_STEP_FACTOR=1.05),
        as_version_4(nodes=[30.0, 20.0, *create_nodes(1.02)], ZPRIME_STEP_FACTOR=1.02),
    ):
        np.testing.assert_array_equal(read(tmp_path, file, simulator)[0], X)
    message = "`node_redshifts` has steps of 1.2 in 1 + z, but the model has ZPRIME_STEP_FACTOR = 1.02"
    for file in (
        as_version_4(nodes=create_nodes(1.2), ZPRIME_STEP_FACTOR=1.02),
        as_npz(x=X, node_redshifts=create_nodes(1.2)),
    ):
        with refused(message):
            read(tmp_path, file, simulator)
        np.testing.assert_array_equal(read(tmp_path, file, simulator, dropped=("node_redshifts",))[0], X)
    with refused("`node_redshifts` has steps of 1.002 to 1.003"):
        read(tmp_path, as_version_3(), simulator)
    file = as_version_4(nodes=create_nodes(1.05), ZPRIME_STEP_FACTOR=1.05)
    with refused("`ZPRIME_STEP_FACTOR` is 1.05, but the model has 1.02"):
        read(tmp_path, file, simulator)
    np.testing.assert_array_equal(read(tmp_path, file, simulator, dropped=("ZPRIME_STEP_FACTOR",))[0], X)


def test_a_set_is_checked_by_its_config(tmp_path):
    reion.simulate("demo", tmp_path, [*SMALL, "sets={compressor=0, estimator=0, calibration=0, test=3}"])
    path = tmp_path / "simulations" / "test.h5"
    with h5py.File(path) as file:
        np.testing.assert_array_equal(open_file(path)[:], file["x"])
        np.testing.assert_array_equal(from_python(file["x"]), file["x"])
    for change, message in {
        "simulator.cosmology.sigma_8=0.77": "`sigma_8` gives sigma_8 = 0.815, but the model has 0.77",
        "simulator.r_max_mpc=10": "`r_max_mpc` gives R_BUBBLE_MAX = 15, but the model has 10",
        "simulator.snapshots=5": "`snapshots` is 3, but the model has 5",
        "simulator.z_min=7": "but the model spans 7.000",
        "prior.log10_tvir=[3, 3.5]": "but the model's prior is 3 to 3.5",
    }.items():
        with refused(message):
            open_file(path, reion.load_config("demo", [*SMALL, change]).simulator)
    assert len(open_file(path, reion.load_config("demo", [*SMALL, "simulator.engine=21cmfast"]).simulator)) == 3
    failed, compressed = (shutil.copy(path, tmp_path / name) for name in ("failed.h5", "compressed.h5"))
    with h5py.File(failed, "r+") as one, h5py.File(compressed, "r+") as other:
        one["status"][1] = FAILED
        del other["x"]
    with refused("pending or failed"):
        open_file(failed)
    with refused("keeps only summaries"):
        open_file(compressed)


@pytest.mark.parametrize(
    "x",
    [
        X.tolist(),
        [X / 1000 * units.K, X],
        np.ma.masked_array(X, False),
        torch.tensor(X, requires_grad=True),
        labelled(X / 1000 * units.K, freq=HZ)[..., ::-1].transpose("freq", "y", "x"),
        labelled(X / 1000, attrs={"units": "K"}).to_dataset().assign(density=labelled()),
        {"brightness_temp": RADIO, "frequencies": HZ[::-1] * units.Hz, "cosmology": {"h": 0.678}},
        xarray.Variable(("los", "x", "y"), RADIO[::-1] / 1000, {"units": "K"}),
        fits.PrimaryHDU(RADIO, fits.Header(FREQUENCY)),
    ],
)
def test_objects_in_memory_are_read_like_files(x):
    np.testing.assert_allclose(from_python(x)[0], X, rtol=1e-6)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ma.masked_array(X, HOLE), f"marks {HOLE.sum()} of its 1536"),
        ([X, Masked(X * units.mK, HOLE)], "x[1] is not what the model was trained on"),
        (X * units.Jy, "is in 'Jy'"),
        (labelled(redshift=("freq", Z + 1)), SHIFTED),
        (labelled(attrs={"sigma_8": 0.77}), "sigma_8 = 0.77, but the model has 0.815"),
        (labelled().to_dataset().assign(gain=("freq", Z)), "`gain` in x"),
        (X.astype(complex), "must hold real numbers"),
    ],
)
def test_objects_in_memory_are_checked_like_files(x, message):
    with refused(message):
        from_python(x)


def test_a_dataset_is_checked_by_the_rest_of_its_file(tmp_path):
    name, write = as_version_4(HMF="PS")
    write(tmp_path / name)
    with h5py.File(tmp_path / name) as file:
        with refused("`HMF` is PS"):
            from_python(file["lightcones/brightness_temp"])
        np.testing.assert_array_equal(from_python(file["lightcones/brightness_temp"], dropped=("HMF",))[0], X)


def test_a_stack_stays_on_disk(tmp_path):
    stack = np.arange(5)[:, None, None, None] * X
    for file in as_hdf5({"x": stack}), as_fits(stack), ("x.npy", lambda path: np.save(path, stack)):
        cubes = read(tmp_path, file)
        assert isinstance(cubes.values, h5py.Dataset) or not cubes.values.flags.owndata
        np.testing.assert_array_equal(cubes[1:4], stack[1:4])
        np.testing.assert_array_equal(cubes[-1], stack[-1])


def test_each_chunk_of_a_compressed_stack_is_read_about_once(tmp_path, monkeypatch):
    stack, reads, original = np.arange(50)[:, None, None, None] * X, [], h5py.Dataset.__getitem__
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=stack, chunks=(20, 4, 4, 6), compression="gzip")
    cubes = open_file(tmp_path / "x.h5")
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *call: reads.append(call) or original(*call))
    np.testing.assert_array_equal(np.concatenate([cubes[row : row + 3] for row in range(0, 50, 3)]), stack)
    assert len(reads) == 3


def test_the_history_and_its_midpoint_are_those_of_a_closed_form():
    rng, z = np.random.default_rng(0), np.linspace(7, 11, 200)

    def x_hi(unit, redshifts):
        return 1 / (1 + np.exp((6 + 6 * unit[:, :1] - redshifts) / (0.7 + unit[:, 1:])))

    unit, fresh = rng.random((600, 2)), np.array([[0.4, 0.2], [0.6, 0.8], [0.05, 0.5], [0.95, 0.5]])
    history = History.fit(unit, x_hi(unit, z) + 0.02 * rng.normal(size=(600, 200)), np.arange(600) // 6, z, 10)
    np.testing.assert_allclose(history(fresh), x_hi(fresh, history.redshifts), atol=0.01)
    np.testing.assert_allclose(history.midpoints(history(fresh)), [8.4, 9.6, -np.inf, np.inf], atol=0.02)
