"""The shipped model `zhao2022`, on a lightcone that it has not seen."""

import numpy as np

import reion

FAINT_GALAXIES, PAPER_SIGMA = np.array([4.699, 1.477]), np.array([0.024, 0.023])


def test_it_has_the_presets_settings():
    stored, preset = reion.Model.load("zhao2022").config, reion.load_config("zhao2022")
    for section in ("compressor", "estimator", "posterior", "sets", "prior", "errors"):
        assert getattr(stored, section) == getattr(preset, section)


def test_it_recovers_the_faint_model_and_flags_a_gain_of_three_percent():
    model = reion.Model.load("zhao2022")
    (lightcone,) = reion.forward("zhao2022", FAINT_GALAXIES[None], seed=12345)["x"]
    posteriors = model.infer(np.stack([lightcone, 0.97 * lightcone]), draws=1000)
    draws = posteriors.samples[0]
    assert (draws.std(0) < PAPER_SIGMA).all()
    assert (np.abs(draws.mean(0) - FAINT_GALAXIES) < 4 * draws.std(0)).all()
    assert posteriors.flagged.tolist() == [False, True]
    assert "likely cause: gain" in posteriors.reason[1]
