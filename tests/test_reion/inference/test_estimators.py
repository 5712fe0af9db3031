import functools

import numpy as np
import pytest
import torch
from scipy import stats

from hpc.errors import BadInput
from hpc.training import split_by_group
from reion.inference.estimators.base import standardised
from reion.inference.estimators.bnre import Bnre
from reion.inference.estimators.delfi import Delfi
from reion.inference.estimators.ensemble import Ensemble, fit_member
from reion.inference.estimators.gaussian import Gaussian
from reion.inference.estimators.npe import Npe
from reion.inference.estimators.scaler import Scaler
from reion.inference.estimators.spline_draws import draw_from_spline_flow
from reion.inference.samplers.emcee import Emcee
from reion.inference.samplers.grid import Grid
from reion.inference.samplers.nuts import Nuts
from reion.inference.samplers.smc import Smc

NOISE = 0.08
GRID = Grid(sampler="grid")
SHORT = {"epochs": 20}
ESTIMATORS = {
    "delfi": Delfi(kind="delfi", components=[1, 2], transforms=2, training=SHORT),
    "bnre": Bnre(kind="bnre", gamma=10.0, ensemble=2),
    "nsf": Npe(kind="npe", transforms=2, training=SHORT),
    "maf": Npe(kind="npe", flow="maf", transforms=2, bounded=False, training=SHORT),
    "gaussian": Gaussian(kind="gaussian"),
}


def fit(estimator, unit, x):
    members = [fit_member(estimator, i, 0, unit, x, np.arange(len(x)))[0] for i in range(estimator.members)]
    return Ensemble(estimator, unit.shape[1], members)


def with_useless_columns(x):
    return np.column_stack([1e6 + x, np.full(len(x), 0.1), x.sum(1)])


@functools.cache
def fitted(name):
    rng = np.random.default_rng(0)
    unit = rng.integers(21, size=(100_000, 2)) / 20 if name == "gaussian" else rng.random((6000, 2))
    return fit(ESTIMATORS[name], unit, with_useless_columns(unit + NOISE * rng.standard_normal(unit.shape)))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_it_learns_a_known_posterior(name):
    observed = np.array([[0.4, 0.6], [0.02, 0.7]])
    draws = GRID.sample(fitted(name).given(with_useless_columns(observed)), 4000, np.random.default_rng(0))
    exact = stats.truncnorm(-observed / NOISE, (1 - observed) / NOISE, observed, NOISE)
    assert draws.converged.all()
    np.testing.assert_allclose(draws.unit.mean(1), exact.mean(), atol=0.3 * NOISE)
    np.testing.assert_allclose(draws.unit.std(1), exact.std(), rtol=0.25)


@pytest.mark.parametrize("parameters", [1, 2, 8])
def test_a_spline_flow_gives_the_draws_that_sbi_would(parameters):
    torch.manual_seed(0)
    flow, features = Npe(kind="npe", centred=False).member(0, parameters, 3).network, 3 * torch.randn(200, 3)
    torch.manual_seed(1)
    theirs = flow.sample((1,), features)[0]
    torch.manual_seed(1)
    with torch.no_grad():
        torch.testing.assert_close(draw_from_spline_flow(flow.net, features), theirs, rtol=0, atol=1e-4)


SAMPLERS = [
    Smc(sampler="smc"),
    Emcee(sampler="emcee", walkers=30, steps=260, burn_in=60, extensions=0),
    Nuts(sampler="nuts", chains=2, steps=100, burn_in=25, extensions=0),
]
PAIRS = [(n, s) for n in ESTIMATORS for s in SAMPLERS if (n, s.sampler) not in {("gaussian", "nuts"), ("maf", "nuts")}]


@pytest.mark.parametrize(("name", "sampler"), PAIRS, ids=lambda value: getattr(value, "sampler", value))
def test_every_pairing_finds_the_posterior(name, sampler):
    draws = sampler.sample(
        fitted(name).given(with_useless_columns(np.array([[0.3, 0.6]]))), 200, np.random.default_rng(0)
    )
    assert draws.effective_size[0] > 20
    np.testing.assert_allclose(draws.unit.mean(1), [[0.3, 0.6]], atol=NOISE)
    # ln of a width errs by 1 / √(2 n), or 0.07 for the usual effective size n = 100. The prior would be off by 1.3.
    np.testing.assert_allclose(np.log(draws.unit.std(1) / NOISE), 0, atol=0.4)


@pytest.mark.parametrize("summaries", [1, 2, 5])
def test_the_mixture_density_is_sbis_own(summaries):
    member, unit, x = Delfi(kind="delfi").member(1, 3, summaries), torch.rand(50, 3), torch.randn(50, summaries)
    for weights in member.parameters():
        torch.nn.init.normal_(weights, std=0.15)
    expected = member.network.log_prob(x[None], standardised(unit))[0]
    torch.testing.assert_close(member.log_density(unit, x), expected, rtol=1e-4, atol=1e-4)


def test_the_balanced_loss_is_sbis_own():
    from sbi.inference import BNRE

    member, unit, x = Bnre(kind="bnre", gamma=37.0).member(0, 2, 3), torch.rand(2, 2), torch.randn(2, 3)
    trainer = BNRE()
    trainer._neural_net = member.network
    # With two rows, sbi's random partner is the same as ours.
    torch.testing.assert_close(member.loss(unit, x), trainer._loss(standardised(unit), x, 2, 37.0))


def test_members_are_stacked_by_their_validation_loss():
    ensemble, unit, x = fitted("delfi"), np.array([[0.3, 0.3]]), with_useless_columns(np.array([[0.35, 0.2]]))
    inputs = torch.tensor(unit).float(), torch.tensor(ensemble.scaler(x)).float()
    shares = np.exp([-weights["loss"].item() for weights in ensemble.weights])
    each = np.exp([member.log_density(*inputs).item() for member in ensemble.members])
    assert ensemble.given(x)(unit, 0)[0] == pytest.approx(np.log(shares @ each / shares.sum()), abs=1e-5)


def test_the_gaussian_likelihood_has_its_determinant_and_its_nearest_node():
    rng = np.random.default_rng(0)
    unit = np.repeat([[0.0], [1.0]], 50, 0)
    x = rng.normal(size=(100, 3)) * (1 + 2 * unit)
    ours = fit(Gaussian(kind="gaussian"), unit, x).given(x[:1])(np.array([[0.49], [0.51]]), 0)
    exact = [stats.multivariate_normal(rows.mean(0), np.cov(rows.T)).logpdf(x[0]) for rows in (x[:50], x[50:])]
    assert ours[1] - ours[0] == pytest.approx(exact[1] - exact[0], abs=1e-4)
    with pytest.raises(BadInput, match="repeated nodes"):
        fit(Gaussian(kind="gaussian"), rng.random((100, 1)), x)


def test_the_scaler_sees_only_training_rows():
    unit, groups = np.random.default_rng(0).random((200, 1)), np.arange(200) // 4
    training, validation = split_by_group(groups, 0.1, (0, "estimator"))
    x = unit.copy()
    x[validation] += 5
    weights, _ = fit_member(Bnre(kind="bnre", training={"epochs": 1}), 0, 0, unit, x, groups)
    assert weights["mean"].item() == pytest.approx(x[training].mean())


def test_summaries_that_are_all_constant_are_refused():
    with pytest.raises(BadInput, match="constant"):
        Scaler.fit(np.full((30, 2), 0.1), whiten=True)


def test_blank_rows_get_their_whole_corner_and_spoil_no_others():
    rng = np.random.default_rng(0)
    unit = rng.random((6000, 2))
    fade = np.clip((0.5 - unit[:, :1] - unit[:, 1:]) / 0.1, 0, 1) ** 0.05
    x = (1 - fade) * (unit + 0.02 * rng.standard_normal(unit.shape)) + fade * 0.1
    ensemble = fit(Delfi(kind="delfi", components=[1, 4], transforms=2), unit, x)
    draws = GRID.sample(ensemble.given(np.array([[0.1, 0.1], [0.7, 0.6]])), 2000, rng)
    blank, ordinary = draws.unit
    assert draws.converged.all()
    assert (blank.sum(1) < 0.55).mean() > 0.9
    assert (blank.std(0) > 0.07).all()  # a uniform triangle of side 0.4 has 0.094
    np.testing.assert_allclose(ordinary.std(0), 0.02, rtol=0.35)


def test_delfi_resolves_a_likelihood_a_thousandth_as_wide_as_the_prior():
    rng, sigma = np.random.default_rng(0), np.array([0.001, 0.003])
    unit, estimator = rng.random((2000, 2)), Delfi(kind="delfi", components=[1], transforms=0)
    weights, _ = fit_member(estimator, 0, 0, unit, unit + sigma * rng.standard_normal(unit.shape), np.arange(2000))
    truth = np.array([[0.3, 0.6], [0.8, 0.2]])
    draws = Grid(sampler="grid").sample(Ensemble(estimator, 2, [weights]).given(truth), 2000, rng).unit
    assert (np.abs(draws.mean(1) - truth) < sigma / 4).all()
    np.testing.assert_allclose(draws.std(1) / sigma, 1, atol=0.15)
