"""The small errors that models are trained over, and the statistics and the compressor that hold up under them."""

import numpy as np
import pytest
import support
import torch
from scipy import ndimage, stats

import reion
from hpc.errors import BadInput
from hpc.store import Store
from hpc.training import Data, Trainer
from reion.config import load_config
from reion.inference.prior import Prior
from reion.model.compression import Compression
from reion.pipeline.compress import load_compression, summarised_set
from reion.pipeline.folder import Run
from reion.simulators.lightcone.errors import Errors
from reion.simulators.lightcone.quantiles import ACROSS, ALONG, STEP, quantile_profile, statistic_names

SMALL = [
    *(f"simulator.{setting}" for setting in ("cells=10", "box_mpc=50", "boxes=2", "snapshots=2")),
    "sets={compressor=40, estimator=40, calibration=0, test=0}",
    "design.share={compressor=4, estimator=4}",
    "compressor.training.epochs=1",
    "estimator={components=[1], transforms=0, training={epochs=1}}",
]


def bubbles(ionized, contrast, shape=(16, 16, 16), seed=0):
    """Lightcones in mK with these ionized fractions. `contrast` turns a smooth unit field into 1 − T_CMB / T_S."""
    rng = np.random.default_rng(seed)
    sources, heat = ndimage.gaussian_filter(rng.normal(size=(2, len(ionized), *shape)), 1, mode="wrap", axes=(2, 3, 4))
    ranks = stats.rankdata(sources.reshape(len(ionized), -1), axis=1).reshape(sources.shape) / np.prod(shape)
    gas = 27 * rng.lognormal(0, 0.2, sources.shape) * contrast(heat / heat.std())
    return (gas * (ranks > np.reshape(ionized, (-1, 1, 1, 1)))).astype(np.float32)


def in_emission(*ionized, **options):
    return torch.from_numpy(bubbles(ionized, np.ones_like, **options))


@pytest.mark.parametrize("keyed", [True, False])
def test_the_errors_have_the_stated_sizes_and_include_no_noise_at_all(keyed):
    torch.manual_seed(0)
    errors, blank = Errors(gain_rms=0.05, max_noise_mk=2.0), torch.zeros(1000, 8, 8, 15)
    noise, gains = errors.fixed(blank, [(row,) for row in range(1000)]) if keyed else errors.fresh(blank)
    rms = noise.flatten(1).std(1)
    assert stats.kstest(gains.log().flatten() / 0.05, "norm").pvalue > 1e-3
    assert stats.kstest(rms[rms > 0] / 2, "uniform").pvalue > 1e-3
    assert 70 < (rms == 0).sum() < 130
    standard = (noise.flatten(1) / rms[:, None])[rms > 0]
    assert stats.kstest(standard[:50].flatten(), "norm").pvalue > 1e-3
    assert (standard[:, 1:] * standard[:, :-1]).mean().abs() < 0.005


def test_harsh_errors_blur_and_interpolate_but_keep_the_mean():
    point = torch.zeros(400, 5, 5, 5)
    point[:, 2, 2, 2] = 1
    spoilt, gains = Errors(max_noise_mk=0.0).harsh(point, [(row,) for row in range(400)])
    torch.testing.assert_close(spoilt.sum((1, 2, 3)), torch.ones(400))
    assert point.sum() == 400 and gains.log().abs().max() > 0.3
    for weights, largest in ((spoilt[:, 1].sum((1, 2)), 0.06), (spoilt[..., 1].sum((1, 2)), 0.2)):
        assert 0.9 * largest < weights.max() <= largest and 0.4 < (weights == 0).float().mean() < 0.6


def test_errors_are_on_for_lightcones_alone_and_not_in_the_paper_or_the_first_edition(tmp_path):
    for preset in ("demo", "ska-low", "lightcone-66", "park2019"):
        assert load_config(preset).observation_model().errors == Errors(gain_rms=0.03, max_noise_mk=1.0, draws=3)
    for preset in ("zhao2022", "zhao2022-means", "forest-demo"):
        assert load_config(preset).observation_model().errors is None
    first = load_config("demo", edition=1)
    assert (first.observation_model().errors, first.compressor.kind) == (
        None,
        "slice_net",
    ) and "errors" not in first.identity()
    with pytest.raises(BadInput, match=r"errors\.gain_rms = 0\.1 is only for lightcones"):
        load_config(support.write_config(tmp_path, support.TOY), ["errors.gain_rms=0.1"])


def test_the_statistics_follow_the_gain_and_ignore_the_skys_symmetries():
    x = in_emission(0.1, 0.6)
    profile = quantile_profile(x)
    assert profile.shape == (2, len(statistic_names(256)), 16)
    torch.testing.assert_close(quantile_profile(4 * x), 4 * profile, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(quantile_profile(x.roll(3, 1).transpose(1, 2)), profile, atol=1e-3, rtol=1e-4)


def test_the_summaries_are_continuous_at_no_noise_even_for_a_blank():
    torch.manual_seed(0)
    x = in_emission(0.0, 0.05, 0.5, 0.95, 1.0, shape=(32, 32, 32))
    network = load_config("demo").compressor.network((32, 32, 32), Prior({"a": [0, 1]}))
    network.adapt(quantile_profile(x + torch.rand(5, 1, 1, 1) * torch.randn(x.shape)))
    clean, noise = network(x), torch.randn(x.shape)
    larger, smaller = ((network(x + rms * noise) - clean).abs().max() for rms in (1e-3, 1e-5))
    assert smaller < larger / 30


def test_rounding_and_interpolation_show_in_the_statistics_but_a_seam_does_not():
    x, names = torch.cat([in_emission(0.3, seed=seed) for seed in range(4)], -1), statistic_names(256)

    def measure(x):
        means = dict(zip(names, quantile_profile(x)[0].mean(-1).tolist()))
        return means[STEP], means[ALONG] / means[ACROSS]

    assert measure(x)[0] < 0.1 and measure(x)[1] == pytest.approx(1, abs=0.07)
    assert measure((2 * x).round() / 2)[0] == pytest.approx(0.5)
    assert measure((x[..., 1:] + x[..., :-1]) / 2)[1] < measure(x)[1] - 0.1


@pytest.mark.parametrize("contrast", [lambda heat: -3 * np.exp(0.3 * heat), np.negative], ids=["absorption", "both"])
def test_the_default_compressor_finds_ionized_gas_at_the_top_or_in_the_middle_of_the_range(contrast):
    torch.manual_seed(0)
    config, ionized = load_config("demo", ["compressor.width=16"]), np.random.default_rng(1).uniform(0.1, 0.9, 200)
    prior = Prior({"ionized": [0, 1]})
    compression = Compression(config.observation_model(), config.compressor, (16, 16, 16), prior)
    inputs = compression.network_inputs(bubbles(ionized, contrast), [(row,) for row in range(200)])["front"]
    inputs, theta, network = torch.from_numpy(inputs), torch.from_numpy(ionized[:, None]), compression.network
    network.adapt(inputs[:160])
    recipe = config.compressor.training.model_copy(update={"epochs": 30, "batch_size": 16, "learning_rate": 0.01})
    Trainer(network, Data(lambda rows: (inputs[rows], theta[rows]), np.arange(160), np.arange(16)), recipe, (0,)).run()
    assert (network.estimate(inputs[160:]) - theta[160:]).square().mean().sqrt() < 0.04  # the prior's spread is 0.23


@pytest.fixture(scope="module")
def small_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("errors")
    for stage in (reion.simulate, reion.train, reion.fit):
        stage("demo", folder, SMALL)
    return Run(load_config("demo", SMALL), folder)


def test_a_sets_rows_get_errors_and_an_observation_gets_none(small_run):
    x, stored = small_run.finished_set("estimator")[0].read(np.arange(40))["x"], summarised_set(small_run, "estimator")
    keys, compression = [(1, "estimator", "noise", row) for row in range(40)], load_compression(small_run)
    np.testing.assert_allclose(stored["summaries"], compression.of_simulations(x, keys)["summaries"], rtol=1e-5)
    seen = reion.Model.load(small_run.folder).compression(x, keys)["summaries"]
    clean = compression.network(compression.observed(torch.from_numpy(x))).detach()
    np.testing.assert_allclose(seen, clean, rtol=1e-6)
    assert np.median(np.abs(seen - stored["summaries"])) > 1e-4
    draws = Store(small_run.inputs_path("compressor")).dataset("front")
    assert draws.shape[:2] == (40, 3) and (draws[:, 0] != draws[:, 1]).any((1, 2)).mean() > 0.9


def test_training_again_reads_no_lightcone_and_other_errors_redo_no_simulation(small_run, monkeypatch):
    folder, before = small_run.folder, (small_run.folder / "simulations" / "estimator.h5").stat().st_mtime_ns
    with monkeypatch.context() as patch:
        patch.setattr(Store, "read", read_no_lightcone)
        for stage in (reion.train, reion.fit):
            stage("demo", folder, [*SMALL, "compressor.width=8"])
    for stage in (reion.simulate, reion.train):
        stage("demo", folder, [*SMALL, "errors.max_noise_mk=2"])
    assert (folder / "simulations" / "estimator.h5").stat().st_mtime_ns == before
    assert len(list(folder.glob("stages/compressor-*.safetensors"))) == 3


def read_no_lightcone(store, rows, read=Store.read):
    assert "x" not in store.columns
    return read(store, rows)


def test_the_shipped_model_stands_small_errors_and_names_larger_ones(tmp_path):
    model = reion.Model.load("lightcone-66")
    builder = model.config.open_simulator(tmp_path)
    (row,) = builder.simulate("robustness", np.zeros(1, int), np.array([[4.699, 1.477]]))
    x = row["x"].astype(np.float32)
    noise = np.random.default_rng(0).standard_normal(x.shape, np.float32)

    small = model.infer(np.stack([x, 1.01 * x, 0.95 * x, x + 0.01 * noise, x + 0.5 * noise]), draws=1000)
    medians, sigma = np.median(small.samples, 1), small.samples[0].std(0)
    assert not small.flagged.any() and (sigma < [0.012, 0.0115]).all()  # half of the paper's
    assert (np.abs(medians[1:4] - medians[0]) < sigma).all()
    assert (np.abs(medians - [4.699, 1.477]) < 4 * small.samples.std(1)).all()

    large = {
        "gain": 2 * x,
        "noise": x + 3 * noise,
        "blur": ndimage.gaussian_filter(x, 0.5, mode="wrap", axes=(0, 1)),
        "interpolation": (x + np.roll(x, 1, -1)) / 2,
        "rounding": x.round(),
    }
    for cause, reason in zip(large, model.infer(np.stack(list(large.values())), draws=100).reason):
        assert f"likely cause: {cause}" in reason
