"""Reading spectra and catalogues in the layouts that people and pipelines write."""

import contextlib
import json

import numpy as np
import pytest
from astropy import units
from astropy.io import fits
from astropy.table import Table

from hpc.errors import BadInput
from reion.config import load_config
from reion.io.name_mapping import NameMapping
from reion.io.observations import ReadOptions
from reion.simulators.forest.catalogue import read_catalogue
from reion.simulators.forest.contents import MetadataValue
from reion.simulators.forest.formats import open_file
from reion.simulators.forest.spectra import read_spectrum
from reion.simulators.forest.survey import Survey

STEP = 10 / 299_792.458
WAVE = 7830 * np.exp(np.arange(520) * STEP)
TRANSMITTED = np.exp(-np.random.default_rng(0).lognormal(1.5, 0.7, 520))
CONTINUUM = 3 * (WAVE / 7830) ** -1.5
BAD = np.arange(520) % 40 < 2
FLUX, ERROR = np.where(BAD, 0.9, TRANSMITTED) * CONTINUUM, 0.03 * CONTINUUM
PLAIN = {"wave": WAVE, "flux": FLUX, "error": ERROR, "continuum": CONTINUUM, "mask": BAD.astype(int)}
AIR = WAVE / (1 + 8.34254e-5 + 2.406147e-2 / (130 - 1e8 / WAVE**2) + 1.5998e-4 / (38.9 - 1e8 / WAVE**2))  # Morton's
F_LAMBDA = units.Unit("1e-17 erg / (s cm2 Angstrom)")
LOG_AXIS = {"CTYPE1": "WAVE-LOG", "CUNIT1": "m", "CRPIX1": 1, "CRVAL1": 7830e-10, "CDELT1": 7830e-10 * STEP}
LINETOOLS = {"UNITS": '{"wave": "nm", "flux": "dimensionless_unit"}', "METADATA": json.dumps({"airvac": "air"})}


def table(name="", header=(), one_row=False, **changes):
    """Return the plain spectrum as an HDU, with some columns changed. A value of None removes a column."""
    columns = {key: values for key, values in (PLAIN | changes).items() if values is not None}
    return table_hdu(columns, name, header, one_row)


def table_hdu(columns, name="", header=(), one_row=False):
    hdu = fits.table_to_hdu(Table({key: values[None] if one_row else values for key, values in columns.items()}))
    hdu.name = name
    hdu.header.update(header)
    return hdu


def image(name, values, **header):
    return fits.ImageHDU(values, fits.Header(header), name)


def primary(values=None, **header):
    return fits.PrimaryHDU(values, fits.Header(header))


def sdss(redshift=6.0):
    columns = {"flux": FLUX, "loglam": np.log10(WAVE), "ivar": ERROR**-2, "and_mask": BAD * 2**23, "model": FLUX}
    columns |= {"or_mask": np.full(520, 4), "wdisp": np.full(520, 1.4468), "sky": ERROR}
    return [
        primary(VACUUM=True, BUNIT="1E-17 erg/cm^2/s/Ang"),
        table_hdu(columns | {"continuum": CONTINUUM}, "COADD"),
        table_hdu({"CLASS": ["QSO"], "Z": [redshift], "SPECTROFLUX": [np.ones(5)]}, "SPALL"),
        table_hdu({"LINEWAVE": np.arange(32.0), "LINEZ": np.ones(32)}, "SPZLINE"),
        table_hdu(columns | {"flux": 2 * FLUX}, "B1-00123"),
    ]


def spec1d(name, flux=FLUX):
    columns = {"TRACE_SPAT": WAVE, "OPT_WAVE": WAVE, "OPT_FLAM": flux, "OPT_FLAM_SIG": ERROR, "OPT_MASK": ~BAD}
    columns |= {"OPT_FLAM_IVAR": ERROR**-2, "OPT_COUNTS": 9 * FLUX, "OPT_FWHM": WAVE / 8800, "BOX_FLAM": 2 * FLUX}
    return table_hdu(
        columns | {"BOX_FWHM": WAVE / 99, "BOX_MASK": BAD, "continuum": CONTINUUM}, name, {"DMODCLS": "SpecObj"}
    )


def wcs1d(name, power):
    images = [image(name, ERROR**power), image("MASK", BAD.astype("u1")), image("CONTINUUM", CONTINUUM)]
    return [primary(FLUX, BUNIT="Jy", **LOG_AXIS), *images]


def in_jansky(values):
    return (values * F_LAMBDA).to("Jy", units.spectral_density(WAVE * units.AA))


LAYOUTS = {
    "ESO": lambda: [table(one_row=True, error=None, mask=None, ERR=ERROR, QUAL=16 * BAD, SNR=FLUX / ERROR)],
    "ESO in air": lambda: [table(header={"TUCD1": "em.wl;obs.atmos"}, one_row=True, wave=AIR / 10 * units.nm)],
    "XQ-100": lambda: [
        table(
            one_row=True,
            error=None,
            flux=0.8 * FLUX,
            ERR_FLUX=0.8 * ERROR,
            FLUX_TELL_CORR=FLUX,
            ERR_FLUX_TELL_CORR=ERROR,
        )
    ],
    "XQR-30": lambda: [table(one_row=True, FLUX_NOCORR=0.8 * FLUX, ERROR_NOCORR=ERROR)],
    "SDSS": sdss,
    "PypeIt coadd": lambda: [
        table(
            header={"DMODCLS": "OneSpec"},
            **{"wave": WAVE * ~BAD, "wave_grid_mid": WAVE, "error": None, "mask": 1 - BAD},
            **{"ivar": ~BAD / ERROR**2, "sigma": ERROR * ~BAD},
        )
    ],
    "PypeIt spec1d": lambda: [spec1d("SPAT0176"), table_hdu({"gain": [1.2], "det": [1]}, "DET01-DETECTOR")],
    "specutils": lambda: [table(flux=FLUX * F_LAMBDA, error=None, uncertainty=ERROR * F_LAMBDA, mask=BAD)],
    "variance": lambda: [table(flux=FLUX * F_LAMBDA, error=None, uncertainty=(ERROR * F_LAMBDA) ** 2)],
    "inverse variance": lambda: [table(flux=FLUX * F_LAMBDA, error=None, uncertainty=(ERROR * F_LAMBDA) ** -2)],
    "wcs1d": lambda: wcs1d("STD", 1),
    "wcs1d with VAR": lambda: wcs1d("VAR", 2),
    "wcs1d with IVAR": lambda: wcs1d("IVAR", -2),
    "IRAF": lambda: [
        primary(FLUX, CTYPE1="LINEAR", CRVAL1=np.log10(7830), CD1_1=STEP / np.log(10), **{"DC-FLAG": 1}),
        *wcs1d("ERR", 1)[1:],
    ],
    "linetools images": lambda: [
        primary(FLUX, EXTNAME="FLUX", **LINETOOLS),
        *(image("ERROR", ERROR * ~BAD), image("WAVELENGTH", AIR / 10), image("CONTINUUM", CONTINUUM)),
    ],
    "linetools table": lambda: [
        primary(**LINETOOLS),
        table_hdu({"wave": AIR / 10, "flux": FLUX, "sig": ERROR * ~BAD, "co": CONTINUUM}, "DATA", one_row=True),
    ],
    "mask in another HDU": lambda: [table(mask=None), image("DQ", BAD.astype(int))],
    "microns": lambda: [table(header={"TUNIT1": "microns"}, wave=WAVE / 1e4)],
    "A for Å": lambda: [table(header={"TUNIT1": "A", "TUNIT2": "erg/cm2/s/A", "TUNIT4": "erg/cm2/s/Ang"})],
    "hertz": lambda: [table(wave=None, frequency=(WAVE * units.AA).to("Hz", units.spectral()))],
    "air by keyword": lambda: [table(header={"VACUUM": False}, wave=AIR)],
    "three flux units": lambda: [
        table(flux=FLUX * F_LAMBDA, error=(ERROR * F_LAMBDA).to("W / (m2 nm)"), continuum=in_jansky(CONTINUUM))
    ],
    "flux unit in the header": lambda: [
        table(header={"BUNIT": "1E-17 erg/cm^2/s/Ang"}, continuum=(CONTINUUM * F_LAMBDA).to("erg / (s cm2 nm)"))
    ],
    "redshift in every row": lambda: [table(z=np.full(520, 6.0))],
}


def write(path, hdus):
    fits.HDUList(hdus if isinstance(hdus[0], fits.PrimaryHDU) else [primary(), *hdus]).writeto(path)
    return path


def read(path, mapped=None, dropped=(), **options):
    mapping = NameMapping(mapped, dropped)
    given = {
        key: [MetadataValue("", f"--{key}", value)] for key, value in ({"redshift": 6.0} | options).items() if value
    }
    spectrum = read_spectrum(open_file(path, mapping), mapping, Survey().window, given)
    mapping.validate_all_matched()
    return spectrum


def assert_is_the_plain_spectrum(spectrum):
    np.testing.assert_allclose(spectrum.wavelength[spectrum.usable], WAVE[~BAD], rtol=1e-7)
    np.testing.assert_allclose(spectrum.flux[spectrum.usable], TRANSMITTED[~BAD], rtol=1e-6)
    np.testing.assert_allclose(spectrum.error[spectrum.usable], 0.03, rtol=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_spectrum(tmp_path, layout):
    assert_is_the_plain_spectrum(read(write(tmp_path / "q.fits", LAYOUTS[layout]())))


def test_text_and_arrays_give_the_same_spectrum(tmp_path):
    columns = PLAIN | {"wave": AIR / 10}
    header = "medium = air\nwave_unit = nm\n" + " ".join(columns)
    np.savetxt(tmp_path / "q.txt", np.transpose(list(columns.values())), header=header)
    np.savez(tmp_path / "q.npz", **columns, medium="air", wave_unit="nm")
    for name in ("q.txt", "q.npz"):
        assert_is_the_plain_spectrum(read(tmp_path / name))


def test_a_files_default_unit_of_length_is_that_of_its_wavelengths(tmp_path):
    columns = PLAIN | {"wave": WAVE / 10}
    np.savetxt(tmp_path / "q.txt", np.transpose(list(columns.values())), header="units = nm\n" + " ".join(columns))
    assert_is_the_plain_spectrum(read(tmp_path / "q.txt"))


def test_a_file_gives_its_own_redshift_and_resolution(tmp_path):
    spectrum = read(write(tmp_path / "sdss.fits", sdss(5.9)), redshift=None)
    assert (spectrum.redshift, spectrum.resolution) == pytest.approx((5.9, 8800), rel=1e-3)
    assert read(write(tmp_path / "spec1d.fits", [spec1d("A")])).resolution == pytest.approx(8800)
    fwhm = table(resolution=np.full(520, 30.0) * units.km / units.s)
    assert read(write(tmp_path / "fwhm.fits", [fwhm])).resolution == pytest.approx(9993, rel=1e-4)


# The HDUs, the options, what the refusal says, and the options that then give the plain spectrum.
REFUSALS = [
    (lambda: [table(mask=None, junk=BAD)], {}, "`junk`, whose meaning.*--map junk=", {"mapped": {"JUNK": "mask"}}),
    (lambda: [table(weight=ERROR)], {}, "`weight`, whose meaning.*--drop weight", {"dropped": ["weight"]}),
    (lambda: [table(), image("", ERROR)], {}, "`hdu2`, whose meaning", {"dropped": ["hdu2"]}),
    (lambda: [table(mask=1 - BAD)], {}, "non-zero or empty for 95%.*--map mask=good", {"mapped": {"mask": "good"}}),
    (lambda: [table(header={"TUNIT1": "WU"})], {}, "the unit 'WU'", {"mapped": {"WU": "Angstrom"}}),
    (lambda: [table(wave=WAVE * units.km / units.s)], {}, "the unit 'km / s'", {"dropped": ["km/s"]}),
    (lambda: [table(header={"TUNIT5": "nm", "WAV_UNIT": "A"}, wave=None, wav=WAVE)], {}, "two units", None),
    (lambda: [table(flux=FLUX * units.mag)], {}, "the unit 'mag'", {"dropped": ["mag"]}),
    (lambda: [table(flux=FLUX * F_LAMBDA, error=ERROR * units.ct)], {}, "`error` has the unit", {"dropped": ["ct"]}),
    (lambda: [table(ivar=ERROR**-1)], {}, r"0.09 by `error`, but 0.3 by `ivar`", {"dropped": ["ivar"]}),
    (lambda: sdss(5.9), {}, "--redshift is 6, but `z` in .* is 5.9", {"dropped": ["header.z"]}),
    (sdss, {"resolution": 11_000}, "is 11000, but R by the column `wdisp` is 8799", {"dropped": ["wdisp"]}),
    (lambda: [table(header={"SPEC_RES": 5300})], {"resolution": 8800}, "8800, .* 5300", {"dropped": ["SPEC_RES"]}),
    (lambda: [table(header={"SPEC_RES": 34})], {}, "is 34, but a resolution R", {"dropped": ["spec_res"]}),
    (lambda: [spec1d("SKY", 2 * FLUX), spec1d("QSO")], {}, "2 spectra: sky, qso", {"mapped": {"qso": "coadd"}}),
    (
        lambda: [table(header={"CONTNORM": True}, flux=FLUX / CONTINUUM, error=ERROR / CONTINUUM)],
        {},
        "is normalised, by `contnorm` .* but also has `continuum`",
        {"dropped": ["continuum"]},
    ),
    (lambda: [table(continuum=None, model=CONTINUUM)], {}, "no continuum", {"mapped": {"model": "continuum"}}),
    (lambda: [table(error=None)], {}, "has no `error`; it has: wave, flux", None),
    (lambda: [table(wave=WAVE * (WAVE > 7840))], {}, "unmasked pixels must be positive", None),
    (lambda: [primary(np.ones((4, 520)))], {}, r"an image of shape \(4, 520\)", None),
    (lambda: [primary(FLUX), image("ERR", ERROR)], {}, "no WAVELENGTH image, nor a .* spectral axis", None),
    (lambda: [table()], {"dropped": ["skyy"]}, "`skyy`, which no file has", None),
]


@pytest.mark.parametrize(("hdus", "options", "message", "remedy"), REFUSALS)
def test_what_is_unknown_or_contradictory_is_refused_by_name(tmp_path, hdus, options, message, remedy):
    path = write(tmp_path / "q.fits", hdus())
    with pytest.raises(BadInput, match=message) as refusal:
        read(path, **options)
    assert "text table" not in str(refusal.value)
    if remedy:
        assert_is_the_plain_spectrum(read(path, **options, **remedy))


def test_a_normalised_flux_with_a_physical_unit_must_be_near_1_redward_of_lyman_alpha(tmp_path):
    path = write(tmp_path / "q.fits", [table(continuum=None, flux=CONTINUUM * F_LAMBDA)])
    with pytest.raises(BadInput, match=r"said to be normalised, .* is 2.96, not 1"):
        read(path, redshift=5.0, normalised=True)


@pytest.fixture
def catalogue(tmp_path):
    """Return a function that writes a catalogue of a.fits, b.fits and c.fits with extra columns, and gives its path."""
    for name in "abc":
        write(tmp_path / f"{name}.fits", [table()])

    def written(**columns):
        columns = {"file": ["a.fits", "b.fits", "c.fits"], "redshift": [6.0] * 3} | columns
        Table(columns).write(tmp_path / "list.csv", overwrite=True)
        return tmp_path / "list.csv"

    return written


def quasars_used(path, mapped=None):
    """Return the letter of each quasar that a catalogue keeps."""
    mapping = NameMapping(mapped)
    return [spectrum.name[-6] for spectrum in read_catalogue(open_file(path, mapping), mapping, Survey().window, {})]


def test_a_catalogues_flags_are_used_or_refused_and_its_labels_pass(catalogue, capsys):
    labels = {"Name": list("xyz"), "RA": [1, 2, 3], "Dec": [1, 2, 3], "M1450": [-27] * 3, "BAL": [0, 0, 0]}
    assert quasars_used(catalogue(**labels)) == ["a", "b", "c"]
    assert quasars_used(catalogue(use=["yes", "no", "yes"])) == ["a", "c"]
    assert "leaves out 1 of 3 quasars: b.fits" in capsys.readouterr().err
    with pytest.raises(BadInput, match="`bal`, whose meaning is not known"):
        quasars_used(catalogue(bal=[0, 0, 1]))
    assert quasars_used(catalogue(bal=[0, 0, 1]), {"bal": "skip"}) == ["a", "b"]


def open_builder(path, *overrides):
    config = load_config("forest-demo", [f"simulator.quasars={path}", *overrides])
    return config.open_simulator(path.parent)


def test_training_names_and_counts_all_that_it_leaves_out(catalogue, capsys):
    path = catalogue(redshift=[6.0, 5.3, 6.0])
    with fits.open(path.parent / "c.fits", "update") as hdus:
        hdus[1].data["flux"][205:208] = np.nan
    assert len(open_builder(path).noise) == 2
    said = capsys.readouterr().err
    assert "left out 1 of 3 spectra" in said and "b.fits: no forest in" in said
    assert "left out 47 of 922 pixels in the window (44 flagged by `mask`; 3 without a finite flux" in said
    assert "c.fits (25)" in said and "a.fits (22)" in said


def test_a_model_keeps_the_names_that_its_training_mapped(catalogue):
    path = catalogue(bal=[0, 0, 1], seen_by=list("xyz"))
    with pytest.raises(BadInput, match=r'simulator.drop = \["bal"\]'):
        open_builder(path)
    remedy = "simulator.map={bal='skip'}", "simulator.drop=['seen_by']"
    builder = open_builder(path, *remedy)
    (observation,) = builder.settings.read([path], ReadOptions(), (22,), builder.axes)
    assert len(builder.noise) == 2 and observation.open().shape == (1, 22)
    with pytest.raises(BadInput, match=r"simulator.drop names `seen_by`, which no file has"):
        open_builder(catalogue(bal=[0, 0, 1]), *remedy)


def test_spectra_far_from_the_prior_on_the_mean_flux_are_refused(catalogue):
    path, message = catalogue(), r"mean flux at z = 5.5 is 0.0[56]\d*, well outside prior.mean_flux = \[0.5, 0.6\]"
    with pytest.raises(BadInput, match=message):
        open_builder(path, "prior.mean_flux=[0.5, 0.6]")
    builder = open_builder(path, "prior.mean_flux=[0.08, 0.1]")  # three sightlines may be this much darker by chance
    with pytest.raises(BadInput, match=message):
        builder.settings.read([path], ReadOptions(), (22,), builder.axes | {"mean_flux_prior": np.array([0.5, 0.6])})


def test_each_sightline_is_blurred_at_its_quasars_resolution(catalogue):
    builder = open_builder(catalogue(resolution=[4000, 12_800, 9500]))
    spectrograph, k = builder.spectrograph, 2 * np.pi / 100
    wave = np.cos(k * spectrograph.fine_kms * np.arange(spectrograph.fine_pixels), dtype=np.float32)
    expected = np.exp(-((k * 299_792.458 / np.array([4000, 12_800, 9500]) / 2.3548) ** 2) / 2) * np.sinc(0.1)
    np.testing.assert_allclose(np.sqrt(2) * spectrograph(np.tile(wave, (3, 1)))[:, :460].std(1), expected, rtol=0.01)
    assert builder.identity("test") != open_builder(catalogue(resolution=[4100, 12_800, 9500])).identity("test")


@pytest.mark.parametrize(
    ("trained", "observed", "message"),
    [
        ([9500, 13_700, 11_000], [13_000, 9700, 11_200], None),
        ([12_000, np.nan, np.nan], [12_000, np.nan, np.nan], None),
        ([9500, 13_700, 11_000], [np.nan] * 3, None),
        ([8800] * 3, [7900, 8800, 10_500], None),
        ([9500, 13_700, 11_000], [13_000] * 3, "R = 13000, but .* R = 9500 to 13700, and 11027 on average"),
        ([8800] * 3, [6500, 11_000, 11_000], "a.fits has resolution R = 6500, but simulator.survey.resolution is 8800"),
    ],
)
def test_the_resolutions_of_spectra_are_checked_against_the_models(catalogue, trained, observed, message):
    builder = open_builder(catalogue(resolution=trained))
    with pytest.raises(BadInput, match=message) if message else contextlib.nullcontext():
        builder.settings.read([catalogue(resolution=observed)], ReadOptions(), (22,), builder.axes)
