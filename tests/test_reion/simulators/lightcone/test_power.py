import numpy as np
import pytest
import support
import torch

import reion
from reion.inference.samplers.grid import Grid
from reion.simulators.lightcone.power import PowerSpectra, band_edges
from reion.simulators.lightcone.power_mcmc import PROBES, PowerMcmc, SpectrumLikelihood, Window
from reion.simulators.lightcone.profile import LEVELS, slice_profile


def correlated(seed, shape):
    field = np.random.default_rng(seed).normal(size=shape)
    field += 2 * np.roll(field, 1, 0) + np.roll(field, 1, 2)
    return field - field.mean((0, 1))


@pytest.mark.parametrize("cells", [16, 15])
def test_spectra_are_those_of_tools21cm(cells):
    support.need_module("tools21cm")
    import tools21cm

    x, box = correlated(cells, (cells, cells, 2 * cells)), 50.0
    ours = torch.tensor(x[None], dtype=torch.float32)
    theirs = np.fft.ifftshift(tools21cm.power_spectrum_nd(x[..., cells:], box_dims=box))
    kx, ky, kz = np.meshgrid(*[np.fft.fftfreq(cells, 1 / cells)] * 3, indexing="ij")
    across = np.hypot(kx, ky)

    def means(*coordinates, bins):
        sums, counts = (
            np.histogramdd([c[across > 0] for c in coordinates], bins, weights=w)[0] for w in (theirs[across > 0], None)
        )
        return sums[counts > 0] / counts[counts > 0], counts[counts > 0]

    spherical = PowerSpectra(cells, 5, box_mpc=box)
    power, counts = means(np.hypot(across, kz), bins=[band_edges(cells, 5, 3)])
    np.testing.assert_allclose(spherical(ours)[0, 1], power, rtol=1e-4)
    np.testing.assert_array_equal(spherical.modes, counts)
    layers = np.r_[0, band_edges(cells, 3, 1)[1:]]
    power, _ = means(across, np.abs(kz), bins=[band_edges(cells, 3, 2), layers])
    np.testing.assert_allclose(PowerSpectra(cells, 3, True, box)(ours)[0, 1], power, rtol=1e-4)


def test_white_noise_has_the_power_of_its_cells():
    x = torch.randn(40, 16, 16, 32, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(PowerSpectra(16, 3, box_mpc=32.0)(3 * x).mean((0, 1)), 9 * 2.0**3, rtol=0.06)


@pytest.mark.parametrize("model_error", [0, 0.02])
def test_the_power_likelihood_has_its_fisher_errors_and_knows_its_interpolation_error(model_error):
    slopes, modes = np.array([[1.0, 2, -1, 0.5], [1, -1, 0.3, 2]]), np.array([1e3, 2e3, 4e3, 8e3])
    window, rng = Window(PowerMcmc(nodes=9), np.array([0.5, 0.5])), np.random.default_rng(0)
    points = window.points(rng)
    spectra = 1e-9 * np.exp(points @ slopes)
    likelihood = SpectrumLikelihood(window, spectra, 1e-9 * np.exp([[0.4, 0.6]] @ slopes), modes, model_error)
    draws = Grid(sampler="grid").sample(likelihood.density, 4000, rng).unit[0]
    np.testing.assert_allclose(draws.mean(0), [0.4, 0.6], atol=0.002)
    fisher = slopes / (1 / modes + model_error**2) @ slopes.T
    np.testing.assert_allclose(draws.std(0), np.diag(np.linalg.inv(fisher)) ** 0.5, rtol=0.05)
    assert likelihood.interpolation_error(points[-PROBES:]) < 0.01 < likelihood.interpolation_error(points[:PROBES])
    assert window.cuts_off(draws - 0.39) and not window.cuts_off(draws)


def test_the_profile_ignores_the_skys_symmetries_and_finds_true_brightnesses():
    x = torch.tensor(correlated(0, (12, 12, 30)), dtype=torch.float32).add(1).clamp(min=0)[None] * 5
    profile = slice_profile(x - x.mean((1, 2), keepdim=True))
    turned = x.roll((3, 5), (1, 2)).flip(1).transpose(1, 2)
    torch.testing.assert_close(slice_profile(turned - x.mean((1, 2), keepdim=True)), profile, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(profile[0, len(LEVELS) - 1], x[0].amax((0, 1)))
    assert slice_profile(torch.zeros(1, 12, 12, 30)).isfinite().all()


def test_mocks_get_table_three_and_the_papers_figures(tiny_run, tmp_path):
    overrides = [
        "compressor={kind='power', averaging='cylindrical', bands=2, training={epochs=3}}",
        "sets={compressor=64, estimator=61, calibration=0, test=0, mocks=4}",
        "design.mocks={Faint=[4.699, 1.477], '<b>Bright'=[5.477, 2.301]}",
        "power_mcmc={bands=3, nodes=7, emcee={walkers=20, steps=600, burn_in=100}}",
    ]
    metrics = reion.run(tiny_run[0], tmp_path, overrides)
    mocks = support.datasets(tmp_path / "simulations" / "mocks.h5")
    assert mocks["theta"][:, 0].tolist() == [4.699, 5.477] * 2 and mocks["group"].tolist() == [0, 0, 2, 2]
    assert metrics["estimators"][0]["mocks"]["Faint"]["realisations"] == 2
    low, _, high = metrics["power_mcmc"]["Faint"]["first"]["log10_tvir"]
    assert 4.5 < low < 4.699 < high < 4.9, "the grid is on the first mock's own realisation"
    page = (tmp_path / "report.html").read_text()
    assert all(caption in page for caption in ("Walkers of the", "several realisations", "Saliency", "stepped through"))
    assert "&lt;b&gt;Bright" in page and "<b>Bright" not in page
