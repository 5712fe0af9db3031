import numpy as np
import pytest
import torch
from plain_cnn import plain_cnn

from hpc.normalisation import PooledBatchNorm
from reion.config import load_config
from reion.inference.prior import Prior
from reion.model.compression import Compression
from reion.simulators.lightcone.compressors.layers import FoldedConv3d, PaddedConv3d
from reion.simulators.lightcone.response import Response

PRIOR = Prior({"log10_tvir": [-1, 1], "log10_zeta": [-1, 1]})


def test_the_papers_network_has_the_papers_weights():
    network = load_config("zhao2022").compressor.network((66, 66, 660), PRIOR)
    assert sum(weights.numel() for weights in network.parameters()) == 2_563_974


def test_it_is_the_function_of_table_one_with_the_papers_loss():
    torch.manual_seed(0)
    overrides = [f"compressor.{setting}" for setting in ("filters=[2, 3, 4]", "dropout=0.0", "turn_sky=false")]
    settings = load_config("zhao2022", overrides).compressor
    ours, plain = settings.network((66, 66, 70), PRIOR).double(), plain_cnn(32, (2, 3, 4), dropout=0).double()
    for source, target in zip(ours.parameters(), plain.parameters(), strict=True):
        target.data.copy_(source.data)
    x, theta = torch.randn(4, 66, 66, 70).double(), torch.randn(4, 2).double()
    kernels = sum(weights.square().sum() for weights in plain.parameters() if weights.ndim == 5)
    expected = ((plain(x[:, None]) - theta).abs() @ torch.tensor([0.8, 1.0]).double()).mean() + 0.001 * kernels
    loss = ours.loss(x, theta)
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    torch.testing.assert_close(
        [p.grad for p in ours.parameters()], [p.grad for p in plain.parameters()], check_stride=False
    )


@pytest.mark.parametrize(("kernel", "shape"), [(3, (7, 8, 9)), (4, (7, 8, 9)), (5, (10, 11, 5))])
def test_the_folded_convolution_is_the_strided_one(kernel, shape):
    layer, x = FoldedConv3d(3, kernel), torch.randn(2, *shape)
    torch.testing.assert_close(layer(x), torch.nn.functional.conv3d(x[:, None], layer.weight, layer.bias, stride=2))


@pytest.mark.parametrize("shape", [(11, 10, 70), (5, 6, 7)])
def test_the_convolution_by_fourier_transforms_is_the_direct_one(shape):
    layer, x = PaddedConv3d(3, 4, 5).double(), torch.randn(2, 3, *shape).double()
    torch.testing.assert_close(layer.by_fourier(x), torch.nn.functional.conv3d(x, layer.weight, layer.bias, padding=1))


@pytest.mark.parametrize("weights", [[1.0, 0.5], [1.0, -0.5]])
@pytest.mark.parametrize("training", [True, False])
def test_pooling_before_normalising_is_the_same_as_after(weights, training):
    torch.manual_seed(0)
    ours = PooledBatchNorm(2, [2, 1, 2])
    plain = torch.nn.Sequential(torch.nn.BatchNorm3d(2), torch.nn.MaxPool3d([2, 1, 2]))
    ours.weight.data, plain[0].weight.data = torch.tensor(weights), torch.tensor(weights)
    x, by_output, results = 3 + torch.randn(3, 2, 5, 3, 7).double(), torch.randn(3, 2, 2, 3, 3).double(), []
    for layer, norm in ((ours, ours), (plain, plain[0])):
        y = layer.double().train(training)(x.requires_grad_())
        gradients = torch.autograd.grad(y, [x, norm.weight, norm.bias], by_output)
        results.append([y, *gradients, norm.running_mean, norm.running_var])
    torch.testing.assert_close(*results)


def test_turning_the_sky_shows_all_eight_turns_and_leaves_the_line_of_sight_alone():
    overrides = ["compressor={kind='zhao_cnn', kernel=3, filters=[2], turn_sky=true}"]
    network = load_config("demo", overrides).compressor.network((7, 7, 5), PRIOR)
    network.convolutions = torch.nn.Identity()
    x = torch.zeros(2, 7, 7, 5)
    x[:, 0, 0, 1], x[:, 1, 2, 1] = 1, 2
    torch.manual_seed(0)
    turned = torch.cat([network.features(x) for _ in range(100)])
    steps = ((turned == 2).nonzero() - (turned == 1).nonzero())[:, 1:]
    assert len((steps % 7).unique(dim=0)) == 8 and (turned[..., 1].sum((1, 2)) == 3).all()
    assert len((turned == 1).nonzero()[:, 1:3].unique(dim=0)) > 40
    assert torch.equal(network.eval().features(x), x)


def test_summaries_are_float32_blind_to_slice_means_and_finite_for_a_blank():
    config, rng = load_config("demo"), np.random.default_rng(0)
    compression = Compression(config.observation_model(), config.compressor, (16, 16, 160), PRIOR)
    x = rng.normal(size=(2, 16, 16, 160)).astype(np.float16) * np.array([5, 0], np.float16)[:, None, None, None]
    plain, offset = compression(x), compression(x + rng.uniform(0, 30, 160))
    assert plain["summaries"].dtype == np.float32
    for name in ("summaries", "statistics"):
        np.testing.assert_allclose(plain[name], offset[name], atol=2e-3, equal_nan=False)


def test_a_parameter_with_a_large_offset_is_estimated_as_precisely_as_one_without():
    torch.manual_seed(0)
    settings, x, results = load_config("demo", ["compressor.kind=pooled_cnn"]).compressor, torch.randn(3, 8, 8, 16), []
    for offset in (0.0, 1234567891.3):
        torch.manual_seed(0)
        network = settings.network((8, 8, 16), Prior({"time": [offset, offset + 0.2]})).eval()
        results.append((network(x).double() - offset, network.loss(x, torch.full((3, 1), offset + 0.05, dtype=float))))
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


def test_a_telescope_needs_no_compressor():
    config, response = (
        load_config("demo", ["compressor.kind=none"]),
        Response(torch.ones(2, 3, 8), torch.ones(2, 3, 1, 8)),
    )
    compression = Compression(config.observation_model(), config.compressor, (8, 8, 8), PRIOR)
    compression.observing.response = response
    assert compression(np.zeros((1, 8, 8, 8)), [(0,)])["summaries"].std() > 1


@pytest.mark.parametrize("table", ["{kind='zhao_cnn', kernel=3}", "{kind='pooled_cnn'}"])
def test_the_convolutions_compile_as_one_graph(table):
    network = load_config("demo", [f"compressor={table}"]).compressor.network((16, 16, 160), PRIOR)
    x, results = torch.randn(3, 16, 16, 160), []
    for features in (network.features, torch.compile(network.features, backend="eager", fullgraph=True)):
        torch.manual_seed(0)
        results.append(features(x))
    torch.testing.assert_close(*results)
