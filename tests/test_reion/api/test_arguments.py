"""Arguments of the Python API in the types that users of torch and sbi have."""

import numpy as np
import pandas
import pytest
import torch
from scipy import stats

import reion
from hpc.errors import BadInput

PRIOR = {"a": [0, 1], "b": [0, 1]}
THETA = np.random.default_rng(0).random((100, 2))
X = 2 * THETA
UNIFORM = torch.distributions.Uniform(torch.zeros(2), torch.ones(2))


def create_tensor(values):
    return torch.tensor(values, requires_grad=True)


class FitStarted(Exception):
    """Carries the arrays and the prior that `Model.fit` passes to the pipeline."""


@pytest.mark.parametrize(
    "arguments",
    [
        {"theta": create_tensor(THETA), "x": create_tensor(X)},
        {"theta": list(create_tensor(THETA)), "x": list(create_tensor(X))},
        {"theta": {"b": create_tensor(THETA[:, 1]), "a": create_tensor(THETA[:, 0])}},
        {"theta": THETA.tolist(), "x": X.tolist()},
        {"prior": {"a": torch.tensor([0.0, 1.0]), "b": (torch.tensor(0.0), torch.tensor(1.0))}},
        {"derived": {"q": create_tensor(THETA[:, 0])}},
        {"derived": pandas.DataFrame({"q": THETA[:, 0]})},
        {"groups": create_tensor(np.arange(100.0)[:, None])},
    ],
)
def test_fit_converts_tensors_lists_and_tables(arguments, monkeypatch):
    def capture_inputs(config, *_, **__):
        raise FitStarted(dict(np.load(config["simulator"]["path"])), config["prior"])

    monkeypatch.setattr("reion.pipeline.stages.run_stages", capture_inputs)
    defaults = {"theta": THETA, "x": X, "prior": PRIOR, "derived": {"q": THETA[:, 0]}, "groups": np.arange(100)}
    with pytest.raises(FitStarted) as started:
        reion.Model.fit(**defaults | arguments)
    arrays, prior = started.value.args
    np.testing.assert_equal(arrays, {"theta": THETA, "x": X, "q": THETA[:, 0], "group": np.arange(100)})
    assert prior == PRIOR


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prior": UNIFORM}, "prior must be a dict with an entry for each parameter.*Uniform"),
        ({"prior": stats.uniform()}, "prior must be a dict"),
        ({"prior": [[0, 1], [0, 1]]}, "prior must be a dict.*list"),
        ({"prior": None}, "has no entries"),
        ({"prior": {0: [0, 1], 1: [0, 1]}}, "the key 0 of prior must be a string"),
        ({"prior": {"a": UNIFORM, "b": [0, 1]}}, r"prior.a = .* must be \[low, high\]"),
        ({"theta": UNIFORM}, "theta is not an array of numbers"),
        ({"theta": THETA + 1j}, "complex"),
        ({"theta": {"a": THETA[:, 0], "b": THETA[1:, 1]}}, "equal lengths"),
        ({"derived": [THETA[:, 0]]}, "derived must be a dict"),
        ({"derived": {"q": [[1.0], [1.0, 2.0]]}}, r"derived\['q'\] is not an array of numbers"),
        ({"derived": {"file": THETA[:, 0]}}, "cannot be named file"),
        ({"groups": THETA}, r"must be \(N,\)"),
        ({"groups": [None, 1] * 50}, "groups must be an array"),
        ({"x": None}, "x"),
        ({"x": (row for row in X)}, "x"),
        ({"x": [[1.0], [1.0, 2.0]] * 50}, "x"),
        ({"estimator": torch.nn.Linear(2, 2)}, "estimator"),
        ({"device": torch.device("cpu")}, "device"),
        ({"seed": torch.tensor(1)}, "seed"),
    ],
)
def test_fit_rejects_other_types_and_names_the_accepted_form(arguments, message):
    with pytest.raises(BadInput, match=message):
        reion.Model.fit(**{"theta": THETA, "x": X, "prior": PRIOR} | arguments)


@pytest.fixture(scope="module")
def model(toy_run):
    return reion.Model.load(toy_run[1])


def test_infer_and_log_prob_give_the_same_results_for_tensors_as_for_arrays(model):
    x = np.array([0.0, 5.0])
    from_tensors = model.infer(create_tensor(x), draws=torch.tensor(50), first=np.int64(0))
    np.testing.assert_array_equal(from_tensors.samples, model.infer(x, draws=50).samples)
    assert model.log_prob(create_tensor(x), create_tensor(x)) == model.log_prob(x, x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"draws": (1000,)}, "draws must be an integer"),
        ({"draws": 1e3}, "draws must be an integer"),
        ({"first": -1}, "first = -1"),
        ({"map": ["a"]}, "map must be a dict"),
        ({"drop": 3}, "each item of drop must be a string"),
        ({"likelihood": UNIFORM}, "likelihood must be a function"),
    ],
)
def test_infer_rejects_other_types_and_names_the_accepted_form(model, arguments, message):
    with pytest.raises(BadInput, match=message):
        model.infer([0.0, 5.0], **arguments)
