"""Cubes even in angle and frequency, written with astropy alone, against the sky that they were made from."""

import functools
import re

import numpy as np
import pytest
from astropy import units
from astropy.io import fits
from scipy import constants

import reion
from hpc.errors import BadInput
from reion.io.observations import ReadOptions
from reion.simulators.lightcone.files import channels, from_fits
from reion.simulators.lightcone.files.regridding import line_of_sight_weights
from reion.simulators.lightcone.geometry import LINE_HZ

CONFIG = reion.load_config("ska-low", ["simulator.cells=16", "simulator.box_mpc=96", "simulator.boxes=2"])
GEOMETRY, PIXELS, PIXEL_DEG = CONFIG.simulator.geometry, (136, 140), 0.015
HERTZ = np.arange(152e6, 171e6, 1e5)
# Waves on the sky in fundamental modes (north, west), their k∥ in 1/Mpc, and their phases.
WAVES = [(1.3, 0, 0.2, 0.3), (0, -2, 0.4, 1.0), (1.8, 0.7, 0.35, 2.0), (-1, 1, 0.0, 4.0)]


def sky(north_mpc, west_mpc, depth_mpc, factor=lambda k_north, k_east: 1):
    k = 2 * np.pi / GEOMETRY.box_mpc
    return sum(
        5 * factor(k * a, -k * b) * np.cos(k * (a * north_mpc + b * west_mpc) + along * depth_mpc + phase)
        for a, b, along, phase in WAVES
    )


def lightcone():
    across = (np.arange(16) - 8) * GEOMETRY.cell_mpc
    return sky(across[:, None, None], across[:, None], np.arange(32) * GEOMETRY.cell_mpc)


def cube(hertz=HERTZ, unit="K", beams=None, pixel_deg=PIXEL_DEG):
    """`beams` are BMAJ, BMIN in arcseconds and BPA in degrees, for each channel."""
    distance = GEOMETRY.cosmology.distance(LINE_HZ / hertz - 1)[:, None, None]
    north, west = (np.radians(pixel_deg) * (np.arange(count) - count // 2) for count in PIXELS)

    def smoothing(k_north, k_east):
        if beams is None:
            return 1
        major, minor = (np.radians(widths / 3600)[:, None, None] * distance / 2.3548 for widths in beams[:2])
        direction = np.arctan2(k_east, k_north) - np.radians(beams[2])[:, None, None]
        variance = (major * np.cos(direction)) ** 2 + (minor * np.sin(direction)) ** 2
        return np.exp(-(k_north**2 + k_east**2) * variance / 2)

    depth = distance - GEOMETRY.cosmology.distance(GEOMETRY.z_min)
    values = sky(north[:, None] * distance, west * distance, depth, smoothing) * units.mK
    if unit == "K":
        values = values.to(units.K)
    else:
        area = (1.1331 * beams[0] * beams[1] * units.arcsec**2)[:, None, None]
        values = values.to(units.Jy, units.brightness_temperature(hertz[:, None, None] * units.Hz, area))
    image = fits.PrimaryHDU(values.value[None].astype("f4"))
    axes = [
        ("RA---SIN", PIXELS[1] // 2 + 1, 0.0, -pixel_deg, "deg"),
        ("DEC--SIN", PIXELS[0] // 2 + 1, -30.0, pixel_deg, "deg"),
        ("FREQ", 1, hertz[0], hertz[1] - hertz[0], "Hz"),
        ("STOKES", 1, 1, 1, ""),
    ]
    for number, axis in enumerate(axes, 1):
        image.header.update(
            {f"{key}{number}": value for key, value in zip(("CTYPE", "CRPIX", "CRVAL", "CDELT", "CUNIT"), axis)}
        )
    image.header["BUNIT"] = unit
    hdus = fits.HDUList([image])
    if beams is not None:
        names = ("BMAJ", "arcsec"), ("BMIN", "arcsec"), ("BPA", "deg")
        columns = [fits.Column(name, "E", unit, array=values) for (name, unit), values in zip(names, beams)]
        columns.append(fits.Column("CHAN", "J", array=np.arange(len(hertz))))
        hdus.append(fits.BinTableHDU.from_columns(columns, name="BEAMS"))
    return hdus


def beams_of(hertz, arcseconds=400.0):
    return np.stack([arcseconds * 160e6 / hertz, 0.5 * arcseconds * 160e6 / hertz, np.linspace(20, 50, len(hertz))])


def open_cube(hdus, directory, name="cube.fits", **options):
    hdus.writeto(directory / name, overwrite=True)
    [observations] = CONFIG.simulator.read([directory / name], ReadOptions(**options), GEOMETRY.shape, {})
    return observations.open()


def read(hdus, directory, name="cube.fits", **options):
    return open_cube(hdus, directory, name, **options)[0]


def assert_is_the_sky(x):
    """The sky is not periodic, so the edges are a little less exact."""
    error = x - lightcone()
    assert error.std() < 0.01 * lightcone().std() and np.abs(error).max() < 0.05 * lightcone().std()


@pytest.mark.parametrize("hertz", [HERTZ, HERTZ[::-1]], ids=["rising", "falling"])
@pytest.mark.parametrize(("unit", "smoothed"), [("K", False), ("K", True), ("JY/BEAM", True), ("beam-1 Jy", True)])
def test_a_cube_gives_back_the_sky_without_its_beams(tmp_path, hertz, unit, smoothed):
    assert_is_the_sky(read(cube(hertz, unit, beams_of(hertz) if smoothed else None), tmp_path))


def test_one_beam_in_the_header_does_for_all_channels(tmp_path):
    hdus = cube(unit="Jy/beam", beams=np.array([[360.0], [200.0], [-35.0]]).repeat(len(HERTZ), 1))[:1]
    hdus[0].header.update(BMAJ=0.1, BMIN=200 / 3600, BPA=-35.0)
    assert_is_the_sky(read(hdus, tmp_path))
    assert_is_the_sky(CONFIG.simulator.from_python(hdus, ReadOptions(), GEOMETRY.shape, {})[0])


def test_the_field_is_centred_on_the_pointing_and_a_large_file_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(from_fits, "MAX_BYTES_MAPPED", 0)
    hdus = cube()
    hdus[0].data = np.pad(hdus[0].data, [(0, 0), (0, 0), (30, 0), (0, 17)], constant_values=np.nan)
    hdus[0].header["CRPIX2"] += 30
    assert_is_the_sky(read(hdus, tmp_path))


@pytest.mark.parametrize(
    "keywords",
    [
        {"CTYPE1": "RA---CAR", "CTYPE2": "DEC--CAR", "CRVAL2": 0, "CRPIX2": 69 + 60 / PIXEL_DEG, "CDELT1": -0.03},
        {"CUNIT1": "arcsec", "CUNIT2": "arcsec", "CRVAL2": -108_000, "CDELT1": -54, "CDELT2": 54},
        {"RESTFRQ": 161.5e6},
    ],
    ids=["plate carrée at declination -60", "arcseconds", "CASA's default rest frequency"],
)
def test_other_headers_for_the_same_pixels_give_the_same_sky(tmp_path, keywords):
    hdus = cube()
    hdus[0].header.update(keywords)
    assert_is_the_sky(read(hdus, tmp_path))


@pytest.mark.parametrize("unit", ["MJy/sr", "mJy/arcsec2"])
def test_a_surface_brightness_becomes_a_temperature(tmp_path, unit):
    hdus = cube()
    rayleigh_jeans = units.brightness_temperature(HERTZ[:, None, None] * units.Hz)
    hdus[0].data = (hdus[0].data * units.K).to_value(unit, rayleigh_jeans)
    hdus[0].header["BUNIT"] = unit
    assert_is_the_sky(read(hdus, tmp_path))


@pytest.mark.parametrize("name", ["cube.fits", "cube.fits.gz"])
def test_a_large_cube_with_frequency_innermost_is_read_in_blocks(tmp_path, monkeypatch, name):
    monkeypatch.setattr(from_fits, "MAX_BYTES_MAPPED", 0)
    monkeypatch.setattr(channels, "MAX_BLOCK_BYTES", 2**22)
    [image] = cube()
    keywords = {"BUNIT": "K"}
    for new, old in enumerate((3, 1, 2), 1):
        keywords |= {f"{key}{new}": image.header[f"{key}{old}"] for key in ("CTYPE", "CRPIX", "CRVAL", "CDELT")}
    assert_is_the_sky(read(fits.PrimaryHDU(np.moveaxis(image.data[0], 0, -1), fits.Header(keywords)), tmp_path, name))


def test_zeros_are_a_gap_unless_noise_is_still_to_be_added(tmp_path):
    hdus = cube()
    hdus[0].data[:] = 0
    assert not read(hdus, tmp_path, noise_free=True).any()
    with pytest.raises(BadInput, match="exactly zero"):
        read(hdus, tmp_path)


def test_an_image_with_no_margin_is_right_within_the_models_taper(tmp_path):
    hdus = cube(unit="JY/BEAM", beams=beams_of(HERTZ, 200))
    hdus[0].data = hdus[0].data[..., 46:90, 48:92]
    hdus[0].header.update(CRPIX1=23, CRPIX2=23)
    assert (read(hdus, tmp_path) - lightcone())[2:-2, 2:-2].std() < 0.02 * lightcone().std()


def test_white_noise_keeps_its_power(tmp_path):
    hdus = cube()
    hdus[0].data = np.random.default_rng(0).standard_normal(hdus[0].data.shape).astype("f4")
    z, cosmology = GEOMETRY.slice_redshifts, GEOMETRY.cosmology
    channel_mpc = cosmology.distance_per_z(z) * (1 + z) ** 2 * 1e5 / LINE_HZ
    voxel = (np.radians(PIXEL_DEG) * cosmology.distance(z)) ** 2 * channel_mpc
    x = read(hdus, tmp_path) / (1e3 * np.sqrt(voxel / GEOMETRY.cell_mpc**3))
    power = np.abs(np.fft.fftn(x, norm="ortho"))[np.ix_(*[np.arange(-7, 8)] * 2)] ** 2
    for along in (np.arange(-7, 8), np.arange(8, 25)):
        assert power[..., along].mean() == pytest.approx(1, abs=0.08)


def spoilt(change):
    hdus = copy_smoothed_cube()
    change(hdus)
    return hdus


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: cube(HERTZ[70:]), "it spans 159.0 to 170.9 MHz"),
        (lambda: cube(HERTZ[::5]), "its channels are up to"),
        (lambda: cube(pixel_deg=0.004), "0.544° across"),
        (lambda: cube(pixel_deg=0.06), "its pixels are up to"),
        (lambda: cube(beams=beams_of(HERTZ, 2000)), "of the finest waves"),
        (lambda: spoilt(lambda hdus: hdus[0].header.remove("BUNIT")), "has no BUNIT"),
        (lambda: spoilt(lambda hdus: setattr(hdus[0], "data", hdus[0].data[:, :1])), "the image of one channel"),
        (lambda: spoilt(lambda hdus: hdus.pop()), "states no beam"),
        (lambda: spoilt(lambda hdus: hdus[1].data["BMIN"].put(70, 0)), "no beam, the first being number 70"),
        (lambda: spoilt(lambda hdus: hdus[0].data[0, 70].fill(np.nan)), "in channel 70, at 159.00 MHz"),
        (
            lambda: spoilt(lambda hdus: hdus[0].data[0, 70].fill(0)),
            "exactly zero in or near the model's field in channel 70",
        ),
        (lambda: spoilt(lambda hdus: hdus[1].data["BMIN"].put(70, 1.2e-38)), "no beam, the first being number 70"),
        (lambda: spoilt(lambda hdus: hdus[0].header.set("CELLSCAL", "1/F")), "shrink with frequency"),
        (lambda: spoilt(lambda hdus: hdus[0].header.set("PC1_2", 0.1)), "skewed by 5.7°"),
        (lambda: spoilt(lambda hdus: setattr(hdus[1], "data", hdus[1].data[1:])), "189 beams"),
        (lambda: spoilt(lambda hdus: hdus[0].header.set("BUNIT", "Jy")), "a brightness temperature"),
        (lambda: spoilt(lambda hdus: hdus[0].header.set("SIGMA_8", 0.7)), "sigma_8 = 0.7"),
        (lambda: spoilt(lambda hdus: hdus[0].header.set("RESTFRQ", 1.6e9)), "not the 21-cm line's"),
    ],
)
def test_a_cube_that_lacks_something_is_refused(tmp_path, make, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read(make(), tmp_path)


def test_a_band_that_ends_with_the_models_keeps_its_finest_waves():
    depths = np.arange(-0.1, 31.2, 0.4)
    fitted = line_of_sight_weights(depths, 32) @ np.cos(2.8 * depths + 1)
    np.testing.assert_allclose(fitted, np.cos(2.8 * np.arange(32) + 1), atol=0.05)


FIXED_BEAM = np.array([[360.0], [200.0], [-35.0]]).repeat(len(HERTZ), 1)
BEAM_KEYWORDS = {"BMAJ": 0.1, "BMIN": 200 / 3600, "BPA": -35.0}
AIPS_CARD = "AIPS   CLEAN BMAJ=  1.0000E-01 BMIN=  5.5556E-02 BPA= -35.00"
STALE_AIPS_CARD = "AIPS   CLEAN BMAJ=  2.0000E-02 BMIN=  2.0000E-02 BPA=   0.00"
BEAM_CARD = "Beam: BMAJ=360.0 arcsec BMIN=200.0 arcsec BPA=-35.0 deg"


@functools.cache
def build_smoothed_cube(has_fixed_beam):
    return cube(unit="Jy/beam", beams=FIXED_BEAM if has_fixed_beam else beams_of(HERTZ))


def copy_smoothed_cube(has_fixed_beam=False):
    return fits.HDUList([hdu.copy() for hdu in build_smoothed_cube(has_fixed_beam)])


def create_cube_with_cards(cards, has_fixed_beam=True):
    """Return a smoothed cube without its table of beams. `cards` are (key, value) or (key, value, comment)."""
    hdus = copy_smoothed_cube(has_fixed_beam)[:1]
    hdus[0].header.extend(cards)
    return hdus


def create_numbered_cards(beams, key_format="{}{}", first_number=1):
    columns = {"BMAJ": beams[0] / 3600, "BMIN": beams[1] / 3600, "BPA": beams[2]}
    return [
        (key_format.format(key, number), value)
        for key, column in columns.items()
        for number, value in enumerate(column, first_number)
    ]


@pytest.mark.parametrize(
    "cards",
    [
        [("HISTORY", STALE_AIPS_CARD), ("HISTORY", AIPS_CARD)],
        [("BMAJ", 0.0), ("BMIN", 0.0), ("HISTORY", AIPS_CARD)],
        [("HISTORY", "Fitted beam used in"), ("HISTORY", "> restoration: 360 by 200 (arcsec) at pa 145 (deg)")],
        [("HISTORY", "RESTOR: Beam =  3.600E+02 x  2.000E+02 arcsec, pa = -3.500E+01 degrees")],
        [("COMMENT", "This text is long enough to be wrapped in the middle of a word: " + BEAM_CARD)],
        [*BEAM_KEYWORDS.items(), ("HISTORY", STALE_AIPS_CARD), ("HISTORY", "CONVL BMAJ= 360.0 BMIN= 200.0")],
        [*BEAM_KEYWORDS.items(), ("BEAM", BEAM_CARD), ("SLICE", "[[(None, None, None)]]")],
        [("BEAM", BEAM_CARD)],
        [("BMAJ", 6.0, "[arcmin]"), ("BMIN", 200.0, "Minor axis in arcseconds"), ("BPA", -35.0)],
        [("CLEANBMJ", 0.1), ("CLEANBMN", 200 / 3600), ("CLEANBPA", -35.0)],
        [("BMMAJ", 360.0), ("BMMIN", 200.0), ("BMPA", -35.0)],
    ],
)
def test_each_form_of_a_single_beam_is_divided_out(tmp_path, cards):
    assert_is_the_sky(read(create_cube_with_cards(cards), tmp_path))


@pytest.mark.parametrize(("key_format", "first_number"), [("{}{}", 1), ("{}{}", 0), ("{}{:04}", 1)])
def test_numbered_beam_keywords_supersede_the_single_beam(tmp_path, key_format, first_number):
    beams = beams_of(HERTZ)
    cards = [*BEAM_KEYWORDS.items(), ("CASAMBM", True), *create_numbered_cards(beams, key_format, first_number)]
    assert_is_the_sky(read(create_cube_with_cards(cards, has_fixed_beam=False), tmp_path))


@pytest.mark.parametrize(
    ("cards", "message"),
    [
        ([("CASAMBM", True)], "the table BEAMS is missing"),
        ([("CASAMBM", True), *BEAM_KEYWORDS.items()], "--drop PRIMARY/CASAMBM"),
        ([("HISTORY", "CONVL BMAJ= 360.0 BMIN= 200.0")], "'BMAJ= 360.0 BMIN= 200.0', which has no unit"),
        ([*BEAM_KEYWORDS.items(), ("BEAM", BEAM_CARD.replace("-35", "35"))], "give different beams"),
        (create_numbered_cards(FIXED_BEAM[:, :100]), "100 beams in `PRIMARY/BMAJ1`, for 190 channels"),
        ([card for card in create_numbered_cards(FIXED_BEAM) if card[0] != "BMAJ71"], "the first being number 70"),
    ],
)
def test_a_missing_or_ambiguous_beam_is_rejected(tmp_path, cards, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read(create_cube_with_cards(cards), tmp_path)


def test_numbered_beam_keywords_have_to_agree_with_the_table(tmp_path):
    hdus = copy_smoothed_cube()
    hdus[0].header.extend(create_numbered_cards(beams_of(HERTZ, 300)))
    with pytest.raises(BadInput, match="give different beams"):
        read(hdus, tmp_path)
    assert_is_the_sky(read(hdus, tmp_path, dropped=("BMAJ1",)))


def create_velocity_axis(convention, metres_per_unit=1.0, rest_hz=LINE_HZ):
    """Return CRVAL3 and CDELT3, the velocity and its derivative at the first channel."""
    first_hz, step_hz = HERTZ[0], HERTZ[1] - HERTZ[0]
    if convention == "radio":
        beta, beta_step = 1 - first_hz / rest_hz, -step_hz / rest_hz
    else:
        beta, beta_step = rest_hz / first_hz - 1, -rest_hz * step_hz / first_hz**2
    return {"CRVAL3": beta * constants.c / metres_per_unit, "CDELT3": beta_step * constants.c / metres_per_unit}


OPTICAL_KM, RADIO_KM = create_velocity_axis("optical", 1e3), create_velocity_axis("radio", 1e3)
WAVELENGTH_CM = {"CRVAL3": 100 * constants.c / HERTZ[0], "CDELT3": -100 * constants.c * 1e5 / HERTZ[0] ** 2}


@pytest.mark.parametrize(
    ("axis_type", "unit", "keywords"),
    [
        ("VOPT-F2W", "km/s", OPTICAL_KM | {"RESTFRQ": LINE_HZ}),
        ("VOPT-F2W", "km s-1", OPTICAL_KM),
        ("VOPT-F2W", "KM/S", OPTICAL_KM | {"RESTFREQ": LINE_HZ / 1e6}),
        ("VOPT-F2W", "", create_velocity_axis("optical", rest_hz=160e6) | {"RESTWAV": constants.c / 160e6}),
        ("FELO-HEL", "M/S", create_velocity_axis("optical")),
        ("ZOPT-F2W", "", create_velocity_axis("optical", constants.c)),
        ("VELO-LSR", "km/s", create_velocity_axis("radio", 1e3, 160e6) | {"RESTFREQ": 160e6, "VELREF": 257}),
        ("VELO-HEL", "km/s", RADIO_KM),
        ("VELOCITY", "km/s", RADIO_KM),
        ("WAVE-F2W", "cm", WAVELENGTH_CM),
        ("FREQ-OBS", "MHZ", {"CRVAL3": HERTZ[0] / 1e6, "CDELT3": 0.1}),
    ],
)
def test_each_spectral_axis_gives_the_frequencies_of_the_channels(tmp_path, axis_type, unit, keywords):
    hdus = cube(HERTZ[:2])
    hdus[0].data = np.ones((1, len(HERTZ), *PIXELS), "u1")
    hdus[0].header.update(keywords, CTYPE3=axis_type, CUNIT3=unit)
    opened = open_cube(hdus, tmp_path)
    np.testing.assert_allclose(LINE_HZ / (1 + opened.redshifts), HERTZ, rtol=1e-8)


def test_frequencies_in_a_coordinate_table_may_be_uneven(tmp_path):
    hertz = HERTZ + np.random.default_rng(0).uniform(-3e4, 3e4, len(HERTZ))
    hdus = cube(hertz)
    hdus[0].header.update(CTYPE3="FREQ-TAB", CUNIT3="MHz", CRVAL3=1, CDELT3=1, PS3_0="WCS-TAB", PS3_1="COORDS")
    column = fits.Column("COORDS", f"{len(hertz)}D", "MHz", dim=f"(1,{len(hertz)})", array=hertz[None, :, None] / 1e6)
    hdus.append(fits.BinTableHDU.from_columns([column], name="WCS-TAB"))
    assert_is_the_sky(read(hdus, tmp_path))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"CTYPE3": "VELO-LSR", "CUNIT3": "km/s", "RESTFRQ": 160e6}, "may be radio or optical"),
        ({"CTYPE3": "VOPT-F2W", "CUNIT3": "kph"}, "is in 'kph', but it must be convertible to m/s"),
    ],
)
def test_an_ambiguous_velocity_axis_is_rejected(tmp_path, keywords, message):
    hdus = cube(HERTZ[:2])
    hdus[0].header.update(keywords)
    with pytest.raises(BadInput, match=re.escape(message)):
        read(hdus, tmp_path)


SLICE_HZ = LINE_HZ / (1 + GEOMETRY.slice_redshifts)
IS_OUTSIDE_BAND = (SLICE_HZ.min() > HERTZ) | (SLICE_HZ.max() < HERTZ)


@pytest.mark.parametrize("marker", ["nan", "zero", "beam", "flags"])
@pytest.mark.parametrize("stride", [1, 7], ids=["all", "scattered"])
def test_blank_channels_outside_the_band_are_not_used(tmp_path, marker, stride):
    hdus, blank_channels = copy_smoothed_cube(), np.flatnonzero(IS_OUTSIDE_BAND)[::stride]
    hdus[0].data[0, blank_channels] = {"nan": np.nan, "zero": 0}.get(marker, 1e3)
    if marker == "beam":
        hdus[1].data["BMAJ"][blank_channels] = hdus[1].data["BMIN"][blank_channels] = 0
    if marker == "flags":
        hdus.append(fits.ImageHDU(np.isin(np.arange(len(HERTZ)), blank_channels).astype("u1"), name="FLAGS"))
    error = read(hdus, tmp_path, noise_free=True) - lightcone()
    slice_errors = error.std((0, 1)) / lightcone().std()
    assert slice_errors[1:-1].max() < 0.01 and slice_errors.max() < 0.1, "only the two end slices are extrapolated"


def test_a_flagged_channel_inside_the_band_is_rejected(tmp_path):
    hdus = copy_smoothed_cube()
    hdus.append(fits.ImageHDU((IS_OUTSIDE_BAND | (np.arange(len(HERTZ)) == 70)).astype("u1"), name="FLAGS"))
    with pytest.raises(BadInput, match="`FLAGS` marks 1 of its"):
        read(hdus, tmp_path)
