"""A joint posterior counts no observation twice, and the chains of `infer` carry the posterior's density."""

import shutil

import getdist
import numpy as np
import pytest
import support

import reion
from hpc.errors import BadInput
from reion.inference.calibration.novelty import Novelty
from reion.model.repeats import validate_distinct_observations

MODEL_DIRECTORY = support.TESTS / "released" / "python"
OBSERVATIONS = 1.0 + 0.3 * np.linspace(0, 1, 4) + 0.1 * np.random.default_rng(0).standard_normal((3, 4))


@pytest.fixture(scope="module")
def model():
    return reion.Model.load(MODEL_DIRECTORY)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", OBSERVATIONS[0])
    np.save("other.npy", OBSERVATIONS[1])


COPY_WRITERS = {
    "x.npy": lambda path: None,
    "link.npy": lambda path: path.symlink_to("x.npy"),
    "copy.npy": lambda path: shutil.copy("x.npy", path),
    "single.npy": lambda path: np.save(path, OBSERVATIONS[0].astype(">f4")),
    "rounded.txt": lambda path: np.savetxt(path, OBSERVATIONS[:1], "%g"),
    "stack.npy": lambda path: np.save(path, OBSERVATIONS[[2, 0]]),
}


@pytest.mark.parametrize("name", COPY_WRITERS)
def test_a_copy_of_an_observation_is_rejected_by_name(model, tmp_path, name):
    COPY_WRITERS[name](tmp_path / name)
    with pytest.raises(BadInput, match=rf"{name}.* repeats .*x\.npy"):
        reion.infer(model, ["x.npy", "other.npy", name], "posterior.h5", joint=True)
    assert not (tmp_path / "posterior.h5").exists()


def test_a_repeated_row_is_rejected_only_in_a_joint_posterior(model):
    with pytest.raises(BadInput, match="observation 2 repeats observation 0"):
        model.infer(OBSERVATIONS[[0, 1, 0]], joint=True)
    assert len(model.infer(OBSERVATIONS[[0, 0]], draws=100)) == 2


def validate_simulated_stack(simulate, observation_count, rng, repeat=False):
    """Fit the check to `simulate(theta)`, and apply it to independent observations at one theta."""
    theta = rng.random((400, 1))
    novelty = Novelty.fit(simulate(theta), theta, np.arange(len(theta)), rng)
    stack = simulate(np.full((observation_count, 1), 0.5))
    if repeat:
        stack[-1] = stack[0]
    validate_distinct_observations(stack, stack, novelty, [str(index) for index in range(len(stack))])


@pytest.mark.parametrize(("value_count", "offset"), [(1, 0.0), (2, 1e9), (30, 0.0)])
def test_one_repeat_is_found_among_many_independent_observations(value_count, offset):
    rng = np.random.default_rng(0)

    def simulate(theta):
        return offset + theta + 0.01 * rng.standard_normal((len(theta), value_count))

    validate_simulated_stack(simulate, 1000, rng)
    with pytest.raises(BadInput, match="999 repeats 0"):
        validate_simulated_stack(simulate, 1000, rng, repeat=True)


def test_equal_counts_are_accepted_only_if_simulations_coincide_too():
    rng = np.random.default_rng(0)
    validate_simulated_stack(lambda theta: rng.poisson(5 * theta).astype(float), 20, rng, repeat=True)
    with pytest.raises(BadInput, match="19 repeats 0"):
        validate_simulated_stack(lambda theta: rng.poisson(5 + theta * np.ones(30)).astype(float), 20, rng, repeat=True)


def compute_slope_likelihood(values):
    return -0.5 * ((values["slope"] - 0.2) / 0.1) ** 2


@pytest.mark.parametrize("likelihood", [None, compute_slope_likelihood])
def test_the_chains_have_the_negative_log_posterior_of_each_draw(model, monkeypatch, likelihood):
    monkeypatch.setattr("reion.reporting.figures.MAX_CONTOUR_PARAMETERS", 1)
    np.save("stack.npy", [OBSERVATIONS[0] + 50, *OBSERVATIONS[1:]])
    summary = reion.infer(model, "stack.npy", "posterior.h5", draws=500, chains=1, likelihood=likelihood)
    assert summary.flagged.tolist() == [True, False, False]
    chains = getdist.loadMCSamples("posterior.h5.chains/observation-1", no_cache=True)
    expected = model.log_prob(chains.samples, OBSERVATIONS[1])
    if likelihood:
        expected += likelihood({"slope": chains.samples[:, 0]})
    # The calibration's correction is placed by the mean and covariance of the draws, which have a sampling error.
    assert np.std(chains.loglikes + expected) < 0.1 * np.std(expected)
