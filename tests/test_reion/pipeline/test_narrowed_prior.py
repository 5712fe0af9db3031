import numpy as np
import pytest
import support

import reion
from hpc.errors import BadInput
from reion.pipeline.stages import checked_run

TABLES = {
    "simulator": {
        "kind": "lightcone",
        "template": "simple",
        "options": {"ZPRIME_STEP_FACTOR": 1.3},
        "cells": 8,
        "box_mpc": 40.0,
        "boxes": 1,
        "observable": "mean_brightness",
    },
    "prior": {"F_STAR10": [-3.0, 0.0], "F_ESC10": [-2.0, -1.0]},
    "prior_likelihoods": {"luminosity_function": {}},
    "sets": {"estimator": 200, "calibration": 0, "test": 20},
    "design": {"share": {"estimator": 10}},
    "estimator": {"training": {"epochs": 10}},
}


def test_the_sets_follow_the_measurements_and_the_posterior_holds_them(tmp_path):
    metrics, run = reion.run(TABLES, tmp_path), checked_run(TABLES, tmp_path, [])
    # The luminosity functions depend on F_STAR10 alone, so quadrature gives the narrowed prior.
    f_star = np.linspace(-3, 0, 30_001)
    term = run.config.prior_likelihoods.terms(run.builder)["luminosity_function"]
    log_likelihood = term.log_likelihood(term.predict(np.column_stack([f_star, 0 * f_star - 1.5])), None)
    weights = np.exp(log_likelihood - log_likelihood.max())
    mean = np.average(f_star, weights=weights)
    sigma = np.average((f_star - mean) ** 2, weights=weights) ** 0.5

    simulations = support.datasets(tmp_path / "simulations" / "estimator.h5")
    theta = simulations["theta"]
    assert theta[:, 0].mean() == pytest.approx(mean, abs=0.25 * sigma)
    np.testing.assert_allclose(theta.std(0), [sigma, 12**-0.5], rtol=0.15)
    gain = np.log(3 / sigma) - np.log(2 * np.pi * np.e) / 2
    assert metrics["prior_likelihoods"]["information_gain"] == pytest.approx(gain, abs=0.5)
    assert metrics["prior_likelihoods"]["added"] > 0.5

    model = reion.Model.load(tmp_path)
    assert np.abs(np.median(model.infer(simulations["x"][0]).samples[0, :, 0]) - mean) < 3 * sigma
    with pytest.raises(BadInput, match="would repeat them"):
        model.infer(simulations["x"][:2], joint=True)
    with pytest.raises(BadInput, match=r"simulated with other settings \(prior_likelihoods"):
        reion.simulate(TABLES, tmp_path, ["prior_likelihoods.luminosity_function.brightest=-19.0"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("prior_likelihoods.tau={}", "prior_likelihoods.tau needs simulations"),
        ("estimator.kind=delfi", "would leave them out"),
        ("targets=['F_ESC10']", "marginalised parameters"),
    ],
)
def test_what_would_not_hold_the_measurements_is_refused(tmp_path, override, message):
    with pytest.raises(BadInput, match=message):
        checked_run(TABLES, tmp_path, [override])
