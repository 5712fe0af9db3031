"""The forest's forward model (UV background, sources, gas, spectrograph and mocks) against independent answers."""

import functools

import numpy as np
import pytest
import torch
from ray_sums import RaySums
from scipy import stats

from reion.config import load_config
from reion.cosmology.background import Cosmology
from reion.simulators.forest.autocorrelation import Autocorrelation
from reion.simulators.forest.background import Transfer, normalised, opacity_of, solve, solve_series
from reion.simulators.forest.instrument import Spectrograph
from reion.simulators.forest.skewers import Gas
from reion.simulators.forest.sources import Sources

SMALL = ["simulator.skewers=256", "simulator.background={box_mpc=192, cells=32, realisations=2, mfp_nodes=4}"]


def uniform_transfer(emissivity, mfp):
    ones = torch.ones_like(emissivity)
    return Transfer(len(emissivity), mfp)(emissivity, ones / mfp, ones)


@pytest.mark.parametrize("mfp", [1.25, 5.0, 18.0])
@pytest.mark.parametrize("frequency", [1, 4])
def test_a_uniform_mean_free_path_gives_the_closed_form(mfp, frequency):
    k = 2 * np.pi * frequency / 64
    wave = torch.cos(k * torch.arange(64.0)).expand(64, 64, 64)
    gamma = uniform_transfer(1 + wave / 2, mfp)
    assert gamma.mean().item() == pytest.approx(mfp, rel=1e-4)
    # Γ is a cell's mean, which multiplies a wave by sinc.
    assert (4 * gamma * wave).mean().item() == pytest.approx(np.arctan(k * mfp) / k * np.sinc(frequency / 64), rel=0.01)


def test_a_point_source_fades_as_it_should():
    emissivity = torch.zeros(64, 64, 64)
    emissivity[0, 0, 0] = 1
    r = np.arange(4, 16)
    np.testing.assert_allclose(
        uniform_transfer(emissivity, 4.0)[r, 0, 0], np.exp(-r / 4) / (4 * np.pi * r**2), rtol=0.01
    )


def test_the_background_is_close_to_direct_ray_sums():
    density, emissivity = Sources().draw(Cosmology(), 5.5, 12, 48.0, (0,))
    rays, gamma = RaySums(emissivity, 3.0), solve(density, emissivity, 3.0)
    exact = gamma
    for _ in range(8):
        exact = normalised(rays(opacity_of(density, exact, 3.0)))
    ours, uniform = (
        (g / exact).log().square().mean().sqrt() for g in (gamma, normalised(uniform_transfer(emissivity, 3.0)))
    )
    assert ours < 0.25 * exact.log().std()
    assert ours < uniform / 2


def test_the_background_does_not_depend_on_where_its_iteration_starts():
    fields = Sources().draw(Cosmology(), 5.5, 24, 96.0, (0,))
    *_, from_longer_paths = solve_series(*fields, np.geomspace(10, 1.25, 5))
    assert (solve(*fields, 1.25).log() - from_longer_paths).std() < 0.02


def test_the_default_nodes_give_the_background_of_any_mean_free_path(tmp_path):
    box = "simulator.background={box_mpc=128, cells=32, realisations=1}"
    config = load_config("forest-demo", [box, "simulator.skewers=128"])
    builder = config.open_simulator(tmp_path)
    builder.prepare("test")
    survey = builder.mock_survey("test")
    fields = Sources().draw(Cosmology(), 5.5, 32, 128.0, (config.seed, "test", "background", 0))
    for mfp in np.sqrt(builder.mfps[1:] * builder.mfps[:-1]):
        between = survey._inverse_gamma(
            survey._log_gamma_at_nodes(np.arange(32**2)[:, None], np.arange(32)), np.log(mfp)
        )
        error = np.log(between * solve(*fields, mfp / 4).flatten(0, 1).numpy())
        assert np.sqrt(np.mean(error**2)) < 0.025
    assert [len(config.simulator.background.nodes(5, longest)) for longest in (6, 150, 1000)] == [3, 10, 15]


@pytest.mark.parametrize(
    ("redshift", "measured"), [(3.0, 0.68), (4.5, 0.293), (5.2, 0.114), (5.8, 0.023), (6.0, 0.007)]
)
@pytest.mark.parametrize("preset", ["forest-demo", "gonzalez2025"])
def test_the_prior_on_the_mean_flux_follows_the_redshift(preset, redshift, measured):
    """The values from z = 4.5 on are those of other samples: Eilers et al. (2018) and Bosman et al. (2018)."""
    low, high = load_config(preset, [f"simulator.survey.redshift={redshift}"]).prior["mean_flux"]
    assert low < measured < high < 3.5 * measured


def test_a_written_or_stored_prior_on_the_mean_flux_is_kept():
    moved = "simulator.survey.redshift=5.2"
    assert load_config("forest-demo", [moved, "prior.mean_flux=[0.1, 0.2]"]).prior["mean_flux"] == [0.1, 0.2]
    for overrides in ([], [moved, "defaults=1"]):
        prior = load_config("forest-demo", overrides).prior
        assert list(prior.items()) == [("mfp", [5.0, 150.0]), ("mean_flux", [0.0435, 0.0747])]


def test_sources_cluster_and_follow_their_luminosity_function():
    sources = Sources()
    _, number, luminosity = sources.populations(Cosmology(), 5.5)
    ln_l = np.linspace(np.log(luminosity[0]) - 0.7, 4, 4000)
    light = np.trapezoid(sources.knee_density * np.exp((sources.faint_slope + 2) * ln_l - np.exp(ln_l)), ln_l)
    assert number @ luminosity == pytest.approx(light, rel=0.06)
    density, emissivity = sources.draw(Cosmology(), 5.5, 32, 128.0, (0,))
    assert emissivity[density > 1.3].mean() > 10 * emissivity[density < 0.8].mean()


def test_thermal_broadening_and_peculiar_velocity_are_those_of_one_absorber():
    gas, log_density = Gas(t0_kelvin=20_000, gamma=1.5), torch.full((1, 800), -20.0)
    log_density[0, 400] = 0
    tau = gas._absorb(log_density, torch.full((1, 800), 7.3), 5.0)[0].numpy()
    velocity, doppler = 5.0 * (np.arange(400) - 200 - 7.3), 12.85 * 2**0.5
    np.testing.assert_allclose(tau, 2.5 * np.exp(-((velocity / doppler) ** 2)) / (np.sqrt(np.pi) * doppler), atol=3e-4)


def test_the_gas_has_the_variance_of_its_smoothed_power_spectrum():
    gas, cosmology, k = Gas(), Cosmology(), np.geomspace(1e-4, 1e3, 20_000)
    power = cosmology.power(k) * cosmology.growth(5.5) ** 2 * np.exp(-((k * gas.smoothing_mpc) ** 2))
    ours = 4 * gas._amplitudes(cosmology, 5.5, 2**15, 2.5)[0].square().sum()
    assert ours.item() == pytest.approx(np.trapezoid(k**2 * power, k) / (2 * np.pi**2), rel=0.01)


def test_the_spectrograph_blurs_a_wave_as_a_gaussian_and_a_pixel_do():
    spectrograph, k = Spectrograph(8800, 10.0, 100), 2 * np.pi / 100
    seen = spectrograph(np.cos(k * spectrograph.fine_kms * np.arange(spectrograph.fine_pixels), dtype=np.float32)[None])
    expected = np.exp(-((k * 299_792.458 / 8800 / 2.3548) ** 2) / 2) * np.sinc(10 / 100)
    assert np.sqrt(2) * seen.std() == pytest.approx(expected, rel=0.003)


@pytest.mark.parametrize("seed", range(3))
def test_the_autocorrelation_is_the_mean_over_usable_pairs(seed):
    rng, edges = np.random.default_rng(seed), np.array([0, 20, 55, 200.0])
    flux, usable = rng.random((3, 30)), rng.random((3, 30)) > 0.3
    lag = 10.0 * (np.arange(30) - np.arange(30)[:, None])
    pairs = [usable[:, :, None] & usable[:, None] & (lag > low) & (lag <= high) for low, high in zip(edges, edges[1:])]  # noqa: RUF007
    expected = [(flux[:, :, None] * flux[:, None])[chosen].mean() for chosen in pairs]
    np.testing.assert_allclose(Autocorrelation(usable, 10.0, edges)(flux), expected)


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    """A small forest simulator whose training and test pools are ready."""
    config = load_config("forest-demo", SMALL)
    opened = config.open_simulator(tmp_path_factory.mktemp("forest"))
    for name in ("estimator", "test"):
        opened.prepare(name)
    return opened


def test_the_ensemble_has_the_mean_flux_and_a_short_path_adds_scatter(builder):
    survey, rng, scatter = builder.mock_survey("training"), np.random.default_rng(0), []
    for mfp, mean_flux in [(7.0, 0.07), (40.0, 0.05), (150.0, 0.06)]:
        lines = np.array([survey.flux(mfp, mean_flux, rng).mean(1) for _ in range(400)])
        assert abs(lines.mean() - mean_flux) < 4 * stats.sem(lines.mean(1))
        assert lines.mean(1).std() > 0.02 * mean_flux, "each mock has its own mean"
        scatter.append(np.log(lines.clip(1e-3)).std())
    assert scatter[0] > scatter[1] > scatter[2]


def test_noise_is_gaussian_with_the_surveys_level(builder):
    flux = builder.mock_survey("training").flux(150.0, 1e-5, np.random.default_rng(0))
    assert stats.kstest(36 * flux.ravel(), "norm").statistic < 0.012


def test_test_mocks_share_nothing_with_training_mocks(builder):
    training, test = (builder.mock_survey(pool) for pool in ("training", "test"))
    for part in (lambda s: s.windows[:, 0], lambda s: s.backgrounds[:, 1].reshape(2, -1)):
        assert np.abs(np.corrcoef(part(training), part(test))[: len(part(test)), len(part(test)) :]).max() < 0.8
    mock = functools.partial(builder.simulate, "test", theta=np.array([[20, 0.06]]))
    first, again, other = (next(iter(mock(np.array([row]))))["x"] for row in (0, 0, 1))
    assert first.shape == (22,) and (first == again).all() and (first != other).all()
