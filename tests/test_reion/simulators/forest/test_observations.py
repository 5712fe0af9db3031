"""From a survey's spectra or its measured ξ to a posterior."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import support
from astropy.table import Table

import reion
from hpc.errors import BadInput
from reion.io.observations import ReadOptions
from reion.simulators.forest.survey import LYMAN_ALPHA

REDSHIFTS = [6.0, 5.69, 6.1, 6.68, 5.9, 6.2]  # the second ends in its proximity zone, the fourth in Lyman-β
SMALL = [
    "simulator.skewers=64",
    "simulator.survey={sightlines=6}",
    "simulator.background={box_mpc=96, cells=16, realisations=1, mfp_nodes=2}",
    "sets={estimator=300, calibration=0, test=0}",
    "estimator.kind=bnre",
    "estimator.training.epochs=2",
]


def spectrum(index):
    """Return a spectrum with a flux of 0.3 in its usable forest, and of 0.9 wherever it has to be left out."""
    wavelength = 7000 * np.exp(np.arange(7000) * 10 / 299_792.458)
    rest, masked = wavelength / (1 + REDSHIFTS[index]), (np.arange(7000) + 7 * index) % 50 < 3
    flux = np.where(masked | (rest < 1026) | (rest > 1185), 0.9, 0.3)
    continuum = 1e-17 * (wavelength / 7000) ** -1.5
    columns = {"flux": flux * continuum, "error": continuum * 0.02 * (1 + index), "continuum": continuum}
    return Table({"wavelength": wavelength, **columns, "mask": masked.astype(int)})


def fitted(folder, *overrides):
    for stage in (reion.simulate, reion.fit):
        stage("forest-demo", folder, [*SMALL, *overrides])
    return reion.Model.load(folder)


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """Return a folder with spectra and their catalogue, and a model that was trained for them."""
    folder = tmp_path_factory.mktemp("survey")
    for index in range(6):
        spectrum(index).write(folder / f"q {index}.fits")
    Table({"file": [f"q {index}.fits" for index in range(6)], "redshift": REDSHIFTS}).write(folder / "quasars.csv")
    return folder, fitted(folder / "run", f"simulator.quasars={folder / 'quasars.csv'}")


def read(model, *paths, **read_options):
    (observation,) = model.config.simulator.read(
        list(paths), ReadOptions(**read_options), model.compression.shape, model.axes
    )
    return observation.open()[0]


def test_only_unmasked_forest_counts_and_mocks_copy_the_survey(survey):
    folder, model = survey
    np.testing.assert_allclose(read(model, folder / "quasars.csv"), 0.3**2)
    noise = model.axes["noise"]
    np.testing.assert_allclose(np.nanmedian(np.where(noise > 0, noise, np.nan), 1), 0.02 * np.arange(1, 7))
    before_proximity_zone = (6.69 * 1185 / LYMAN_ALPHA - 6.45) / 0.1
    np.testing.assert_allclose((noise > 0).mean(1)[:2], 0.94 * np.array([1, before_proximity_zone]), atol=0.01)
    assert (noise[3, :100] == 0).all() and (noise[3, -100:] > 0).any()


def one_row(table, path):
    Table({name.upper(): [table[name]] for name in table.colnames}).write(path.with_suffix(".fits"))
    return path.with_suffix(".fits")


def in_nanometres(table, path):
    table["wavelength"] = table["wavelength"][:] / 10
    table["wavelength"].unit = "nm"
    table[::-1].write(path.with_suffix(".fits"))
    return path.with_suffix(".fits")


def as_text(table, path):
    np.savetxt(path, table.as_array(), header=" ".join(table.colnames))
    return path


def from_a_spreadsheet(table, path):
    rows = [
        ";".join(name.title() for name in table.colnames),
        ";;;;",
        *(";".join(map(str, row)) for row in table.as_array().tolist()),
    ]
    path.write_text("# exported\n" + ";\n".join([*rows, ""]), encoding="utf-8-sig", newline="\r\n")
    return path


@pytest.mark.parametrize("write", [one_row, in_nanometres, as_text, from_a_spreadsheet])
def test_every_form_of_a_spectrum_gives_the_same_autocorrelation(survey, tmp_path, write):
    folder, model = survey
    table = spectrum(0)
    table["flux"] *= np.random.default_rng(0).uniform(0, 2, len(table))
    table.write(tmp_path / "plain.fits")
    others = [folder / f"q {index}.fits" for index in range(1, 6)]
    expected = read(model, tmp_path / "plain.fits", *others, redshifts=REDSHIFTS)
    assert np.ptp(expected) > 1e-5
    np.testing.assert_allclose(read(model, write(table, tmp_path / "q.txt"), *others, redshifts=REDSHIFTS), expected)


def test_infer_takes_spectra_or_their_autocorrelation_alike(survey, tmp_path):
    folder, model = survey
    edges = model.axes["bin_edges_kms"]
    Table({"velocity": (edges[1:] + edges[:-1]) / 2, "xi": read(model, folder / "quasars.csv")}).write(
        tmp_path / "xi.csv"
    )
    reion.infer(model, tmp_path / "xi.csv", tmp_path / "a.h5")
    spectra = [word for index, z in enumerate(REDSHIFTS) for word in (folder / f"q {index}.fits", "--redshift", z)]
    support.reion("infer", folder / "run", *spectra, "--out", tmp_path / "b.h5", status=3)  # no forest is this flat
    np.testing.assert_allclose(*(support.datasets(tmp_path / name)["samples"] for name in ("a.h5", "b.h5")))


def without_continuum(table):
    return table["wavelength", "flux", "error"]


@pytest.mark.parametrize(
    ("change", "read_options", "message"),
    [
        (without_continuum, {}, "has no continuum .* Add a `continuum` column"),
        (without_continuum, {"normalised": True}, "it is not normalised"),
        (lambda table: table, {"redshifts": ()}, "needs its quasar's redshift"),
        (lambda table: table, {"redshifts": [5.0]}, r"redshifts are 5.450-5.550, but .* 4.759-4.849"),
        (lambda table: table, {"resolution": 2000}, "R = 2000, but simulator.survey.resolution is 8800"),
        (lambda table: table[::3], {}, "pixels of 30 km/s, but simulator.survey.pixel_kms is 10"),
        (lambda table: table, {}, r"path length Δz is 0.09\d+, but the model was trained for 0.5"),
        (lambda table: Table({**table.columns, "mask": 1 - table["mask"]}), {}, "name the column `good`"),
    ],
)
def test_spectra_unlike_the_models_are_refused_with_both_values(survey, tmp_path, change, read_options, message):
    change(spectrum(0)).write(tmp_path / "q.fits")
    with pytest.raises(BadInput, match=message):
        read(survey[1], tmp_path / "q.fits", **{"redshifts": [6.0]} | read_options)


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        (
            {"velocity": np.linspace(10, 3000, 22)},
            "velocity .*10.0, 152.4.* but the model's bins have the edges .0.0, 34.1",
        ),
        ({"redshift": 5.8}, "redshift 5.8, but the model was trained for 5.5"),
        ({"resolution": 30_000}, "R = 30000"),
        ({"path_length": 6.4}, "is 6.4, but the model was trained for 0.5"),
    ],
)
def test_an_autocorrelation_of_another_survey_is_refused(survey, tmp_path, stated, message):
    np.savez(tmp_path / "xi.npz", xi=np.ones(22), **stated)
    with pytest.raises(BadInput, match=message):
        read(survey[1], tmp_path / "xi.npz")


def test_users_skewers_are_split_between_pools_and_continuum_error_scatters_sightlines(tmp_path):
    with h5py.File(tmp_path / "hydro.h5", "w") as file:
        file["tau"] = np.repeat(np.arange(1.0, 101)[:, None] + 1000, 2000, 1)
        file.attrs.update(pixel_kms=2.7, redshift=5.5)
    overrides = [*SMALL, f"simulator.skewer_file={tmp_path / 'hydro.h5'}", "simulator.survey.continuum_error=0.3"]
    config = reion.load_config("forest-demo", overrides)
    builder = config.open_simulator(tmp_path)
    for name in ("estimator", "test"):
        builder.prepare(name)
    assert builder.mock_survey("training").windows.max() == 1060 < 1081 == builder.mock_survey("test").windows.min()
    rng = np.random.default_rng(0)
    lines = np.array([builder.mock_survey("test").flux(150.0, 0.9, rng).mean(1) for _ in range(200)])
    assert lines.std() / lines.mean() == pytest.approx(0.3, rel=0.1)
    with pytest.raises(BadInput, match=r"has redshift 5.5, but simulator.survey.redshift is 5.8"):
        reion.simulate("forest-demo", tmp_path / "run", [*overrides, "simulator.survey.redshift=5.8"])


def test_the_forests_posterior_beats_its_prior(tmp_path):
    overrides = [
        "simulator.skewers=512",
        "simulator.survey={sightlines=24}",
        "simulator.background={box_mpc=128, cells=16, realisations=4, mfp_nodes=3}",
        "sets={estimator=1500, calibration=0, test=100}",
        "estimator.training.epochs=5",
    ]
    for stage in (reion.simulate, reion.fit):
        stage("forest-demo", tmp_path, overrides)
    test = reion.calibrate("forest-demo", tmp_path, overrides)["test"]
    assert test["sharpness"]["informative"] and test["r2"]["mean_flux"] > 0.3


def test_the_papers_experiment_runs_at_a_small_size(tmp_path):
    sets = "sets={estimator=720, continuous=300, calibration=16, test=16, nodes=12}"
    estimators = "[{kind='gaussian'}, {kind='bnre', trained_on=['estimator', 'continuous'], training={epochs=2}}]"
    checks = "calibration={correct=false, draws=400, cross_check={bnre=['smc']}, cross_check_rows=1}"
    overrides = [*SMALL[:3], sets, "design.grid=[4, 3]", f"campaign.estimators={estimators}", checks]
    entries = reion.run("gonzalez2025", tmp_path, overrides)["estimators"]
    assert [entry["label"] for entry in entries] == [
        "gaussian",
        "bnre trained_on=estimator",
        "bnre trained_on=continuous",
    ]
    assert entries[1]["cross_checks"][0]["agrees"] and entries[2]["nodes"]["raw"]["rows"] == 12
    distinct = {p.stem: len(np.unique(support.datasets(p)["theta"], axis=0)) for p in tmp_path.glob("simulations/*.h5")}
    assert (distinct["estimator"], distinct["continuous"], distinct["nodes"]) == (12, 300, 12)
    assert "not a hydrodynamic simulation" in (tmp_path / "report.html").read_text()


def test_the_tutorial_runs_at_a_small_size(survey, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(survey[0], tmp_path / "copy", ignore=shutil.ignore_patterns("run")))
    Path("spectra").mkdir()
    for index, redshift in enumerate(REDSHIFTS):
        Table(spectrum(index), meta={"REDSHIFT": redshift}).write(f"spectra/{index}.fits")
    edges = survey[1].axes["bin_edges_kms"]
    Table({"velocity": (edges[1:] + edges[:-1]) / 2, "xi": np.full(len(edges) - 1, 0.004)}).write("xi.csv")
    paper = [*SMALL[:4], "design.grid=[4, 3]", "campaign.estimators=[{kind='gaussian'}]", "calibration.cross_check={}"]
    smaller = {"forest-demo": SMALL, "gonzalez2025": [*paper, "sets.estimator=720"]}
    smaller["forest-tau"] = [
        SMALL[2],
        "simulator.skewers=128",
        "sets={estimator=100, calibration=0, test=0}",
        "estimator.training.epochs=2",
    ]
    support.follow("".join(support.manual("docs/forest.md", "sh")), smaller)
    assert support.datasets("posterior.h5")["samples"].shape == (1, 4000, 2)
