import re
import sys
import typing

import numpy as np
import pytest
import support

import reion
from hpc.settings import Settings
from hpc.training import Recipe
from reion.config import Config
from reion.config.loading import variations
from reion.config.parts import KINDS, kind_key, part_class
from reion.cosmology.background import Cosmology
from reion.inference.rounds.settings import Rounds
from reion.likelihoods.settings import Likelihoods
from reion.simulators.lightcone.band_powers.bins import Bins
from reion.simulators.lightcone.band_powers.survey import Survey
from reion.simulators.lightcone.errors import Errors
from reion.simulators.lightcone.power_mcmc import PowerMcmc
from reion.simulators.lightcone.telescope import Telescope

ROOT = support.TESTS.parent


LIGHTCONES = [
    *(f"simulator.{setting}" for setting in ("cells=10", "box_mpc=70", "boxes=2", "snapshots=2")),
    "sets={compressor=40, estimator=40, calibration=10, test=10}",
    "design.share={compressor=4, estimator=4}",
    "compressor.training.epochs=2",
    "estimator={components=[1], transforms=0, training={epochs=2}}",
    "calibration={draws=100, folds=0}",
]
PAPER = [
    *LIGHTCONES,
    *(f"compressor.{setting}" for setting in ("kernel=3", "filters=[2, 2]")),
    "sets={compressor=40, estimator=40, calibration=10, test=10, mocks=2}",
    "posterior.sampler=grid",
    "power_mcmc={nodes=4, emcee={walkers=8, steps=40, burn_in=10, extensions=0}}",
]
SMALLER = {
    "demo": LIGHTCONES,
    "ska-low": [*LIGHTCONES, "telescope.wedge_degrees=20"],
    "zhao2022": PAPER,
    "zhao2022-ndes": [*PAPER, "campaign.estimators=[{kind='delfi', components=[[1], [2]], transforms=0}]"],
    "evolving-66": [],
}


def blocks(page, language):
    return support.manual(f"docs/{page}", language)


def test_the_readmes_commands_run_and_the_shipped_model_finds_the_truth(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    support.follow(support.manual("README.md", "sh")[1], SMALLER)
    truth, result = support.datasets("runs/one/simulations/test.h5")["theta"][0], support.datasets("posterior.h5")
    assert not result["flagged"][0]
    assert (np.abs(result["quantiles"][0, 2] - truth) < 4 * result["samples"][0].std(0)).all()
    assert (result["samples"][0].std(0) < [0.06, 0.08]).all()  # the widest on 21cmFAST's own lightcones
    assert "reion run demo --out runs/demo" in support.call(["make", "--dry-run", "demo"], cwd=ROOT)


@pytest.mark.parametrize("section", [[0, 1], pytest.param([2], marks=pytest.mark.long), [3]])
def test_the_lightcone_tutorial_runs_in_small(tmp_path, monkeypatch, section):
    support.need_module("tools21cm")
    monkeypatch.chdir(tmp_path)
    tutorial = blocks("zhao.md", "sh")
    assert len(tutorial) == 4
    support.follow("".join(tutorial[index] for index in section), SMALLER)
    (report,) = tmp_path.glob("runs/*/report.html")
    assert ("Four kernels" in report.read_text()) == (section == [2])


@pytest.mark.parametrize("appendix", ["linear", "means"])
def test_the_appendices_change_what_they_say(tmp_path, appendix):
    overrides = [*PAPER, "sets.mocks=0"]
    for stage in (reion.simulate, reion.train, reion.fit):
        stage(f"zhao2022-{appendix}", tmp_path, overrides)
    rows, compression = support.datasets(tmp_path / "simulations" / "test.h5"), reion.Model.load(tmp_path).compression
    blind = np.allclose(compression(rows["x"])["summaries"], compression(rows["x"] + 5)["summaries"], rtol=1e-4)
    assert blind == (appendix == "linear") == (rows["theta"][:, 1] >= 10).all()


def test_the_api_page_runs_in_small(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(blocks("api.md", "python")[0].replace('["calibration.draws=500"]', repr(LIGHTCONES)), {})
    assert "log10_zeta" in capsys.readouterr().out


def test_the_tutorial_for_a_users_simulator_has_a_working_config(tmp_path):
    (tmp_path / "line.py").write_text(blocks("own-simulator.md", "python")[0])
    (tmp_path / "line.toml").write_text(blocks("own-simulator.md", "toml")[0])
    x = reion.forward(tmp_path / "line.toml", np.tile([0.5, 1.0], (100, 1)))["x"]
    np.testing.assert_allclose(x.mean(0), 1 + 0.5 * np.linspace(0, 1, 10), atol=0.04)


@pytest.mark.long
def test_the_tutorial_for_a_users_simulator_runs_as_written(tmp_path):
    (tmp_path / "line.py").write_text(blocks("own-simulator.md", "python")[0])
    (tmp_path / "line.toml").write_text(blocks("own-simulator.md", "toml")[0])
    support.call(["bash", "-ec", blocks("own-simulator.md", "sh")[0]], cwd=tmp_path)
    samples = support.datasets(tmp_path / "posterior.h5")["samples"][0]
    design = np.column_stack([np.linspace(0, 1, 10), np.ones(10)])
    spread = 0.1 * np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
    assert (np.abs(samples.mean(0) - np.linalg.lstsq(design, np.load(tmp_path / "x.npy"))[0]) < spread / 2).all()
    np.testing.assert_allclose(samples.std(0), spread, rtol=0.3)


def test_the_python_tutorial_runs_as_written_and_finds_the_exact_posteriors(tmp_path):
    save = (
        "np.savez('results', x=observation, alone=posteriors.samples[0], combined=combined.samples[0], "
        "tau_6=posteriors.derived['tau_6'][0], p_value=check.p_value)"
    )
    (tmp_path / "tutorial.py").write_text("\n".join([*blocks("tutorial.md", "python"), save]))
    output = support.call([sys.executable, "tutorial.py"], cwd=tmp_path)
    assert "verdict: calibrated" in output and "FLAGGED" not in output
    results = np.load(tmp_path / "results.npz")

    def assert_is_exact(draws, terms, projection):
        """Each term (a, b, value, σ) is a Gaussian measurement of a ln τ₀ + b β."""
        weighted = np.array(terms)[:, :3] / np.array(terms)[:, 3:]
        design, values = weighted[:, :2], weighted[:, 2]
        covariance = np.linalg.inv(design.T @ design)
        mean = projection @ covariance @ design.T @ values
        sigma = np.sqrt(np.diag(projection @ covariance @ projection.T))
        np.testing.assert_array_less(np.abs(draws.mean(0) - mean), 0.4 * sigma)
        np.testing.assert_allclose(draws.std(0), sigma, rtol=0.2)

    levers, lever_at_6 = np.log((1 + np.linspace(4, 5, 12)) / 5.5), np.log(7 / 5.5)
    terms = [(1, 0, 0.2, 0.05), *((1, lever, x, 0.1) for lever, x in zip(levers, results["x"]))]
    assert_is_exact(results["alone"], terms, np.eye(2))
    assert_is_exact(np.log(results["tau_6"])[:, None], terms, np.array([[1, lever_at_6]]))
    assert_is_exact(results["combined"], [*terms, (1, lever_at_6, np.log(3.5), 0.08)], np.eye(2))
    assert results["p_value"] > 0.01
    assert {path.name for path in tmp_path.glob("*.pdf")} == {"contours.pdf", "predictive.pdf"}


def test_the_page_on_power_spectra_runs_in_small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "powers.toml").write_text(blocks("band-powers.md", "toml")[0])
    (tmp_path / "measured.csv").write_text(blocks("band-powers.md", "text")[0])
    small = [
        f"simulator.{setting}" for setting in ("cells=12", "box_mpc=80", "boxes=7", "options.ZPRIME_STEP_FACTOR=1.1")
    ]
    small += ["sets={estimator=160, calibration=0, test=0}", LIGHTCONES[-2]]
    support.follow(blocks("band-powers.md", "sh")[0], {"powers.toml": small})
    assert support.datasets("posterior.h5", "derived")["band_neutral_fraction"].shape == (1, 4000, 2)


def test_the_configs_for_real_measurements_are_valid(tmp_path):
    (tmp_path / "jwst.csv").write_text("z,M_UV,phi,sigma\n12,-20.5,1e-5,5e-6\n")
    (tmp_path / "own.toml").write_text(blocks("measurements.md", "toml")[0])
    config = reion.load_config(tmp_path / "own.toml")
    terms = config.likelihoods.terms(config.open_simulator(tmp_path))
    assert terms["luminosity_function"].magnitudes == [-20.5] and terms["neutral_fraction"].data.kinds[0] == "upper"


def test_the_forecasts_of_the_manual_name_valid_configs(tmp_path):
    (tmp_path / "own.toml").write_text(blocks("forecasts.md", "toml")[0])
    assert [each.telescope.hours for each in variations(reion.load_config(tmp_path / "own.toml")).values()] == [
        300,
        1000,
    ]
    assert len(variations(reion.load_config("ska-low-forecast"))) == 3


def test_the_plug_in_of_the_manual_takes_its_setting_from_the_config(tmp_path):
    (tmp_path / "bands.py").write_text(blocks("plugins.md", "python")[0])
    (tmp_path / "config.toml").write_text('extends = "demo"\n' + blocks("plugins.md", "toml")[0])
    compressor = reion.load_config(tmp_path / "config.toml").compressor
    assert compressor.compute(np.arange(10)) == [0.5, 2.5, 4.5, 6.5, 8.5]


def part(section, kind):
    return part_class(section, {kind_key(section): kind})


# Where each table of settings is documented: its page, the headings there, and the key that its settings stand under.
HOMES = {
    Config: ("config.md", ["Settings"], []),
    Recipe: ("config.md", ["`training`"], []),
    Cosmology: ("lightcones.md", ["Settings"], ["cosmology"]),
    Errors: ("lightcones.md", ["Small errors"], []),
    Telescope: ("lightcones.md", ["Telescope"], []),
    PowerMcmc: ("lightcones.md", ["The power-spectrum MCMC"], []),
    Bins: ("band-powers.md", ["Bins"], ["bins"]),
    Survey: ("band-powers.md", ["The survey"], []),
    Likelihoods: ("measurements.md", ["The likelihoods", "Your own tables"], []),
    Rounds: ("measurements.md", ["Rounds"], []),
    part("simulator", "lightcone"): ("lightcones.md", ["Settings"], []),
    part("simulator", "forest"): ("forest.md", ["The model"], []),
    part("simulator", "python"): ("own-simulator.md", ["A Python function"], []),
    part("simulator", "table"): ("own-simulator.md", ["A table of simulations"], []),
} | {
    part(section, kind): ("config.md", [f"`[{section}]`"], [])
    for section in ("compressor", "estimator", "posterior")
    for kind in KINDS[section]
}


def settings_in(table):
    """The keys of each setting, such as ["survey", "redshift"]; not those within a table that has its own home."""
    for name, field in table.model_fields.items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        nested = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings)), None)
        if nested is None or nested in HOMES:
            yield [name]
        elif name not in KINDS:
            yield from ([name, *keys] for keys in settings_in(nested))


def table_rows(page, headings):
    """For each row of the tables under some headings, the words in backticks in its first cell, and in all of it."""
    _, *parts = re.split(r"^#+ (.*)\n", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    text = "".join(body for heading, body in zip(parts[::2], parts[1::2]) if heading in headings)
    for row in re.findall(r"^\|.*", text, re.MULTILINE):
        spans = (re.findall(r"`([^`]*)`", cells) for cells in (row.split("|")[1], row))
        yield [{key for span in found for key in span.split(" = ")[0].split(".")} for found in spans]


@pytest.mark.parametrize("table", HOMES, ids=lambda table: table.__name__)
def test_every_setting_is_in_the_table_for_its_section(table):
    page, headings, above = HOMES[table]
    kinds = {kind: part(section, kind) for section in KINDS if section != "simulator" for kind in KINDS[section]}
    others = {kind for kind, other in kinds.items() if table in kinds.values() and other is not table}
    # A row that is about other kinds says nothing of this one.
    rows = [words for first, words in table_rows(page, headings) if not first or first - others]
    settings = [above + keys for keys in settings_in(table) if keys not in (["kind"], ["sampler"])]
    missing = [".".join(keys) for keys in settings if not any(set(keys) <= row for row in rows)]
    assert not missing, f"docs/{page} has no row for {', '.join(missing)}"


def test_help_and_status_load_nothing_heavy(toy_run):
    script = (
        "import atexit, sys; atexit.register(lambda: print(sorted(sys.modules))); from reion.cli import main; main()"
    )
    output = support.call([sys.executable, "-c", script, "status", toy_run[1]])
    assert re.search(r"estimator +600 +600 +0", output)
    assert not re.search(r"'(torch|h5py|scipy|matplotlib)'", output)
