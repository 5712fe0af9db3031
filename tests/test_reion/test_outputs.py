"""Chains and figures of parameters with awkward names and values."""

import re

import getdist
import numpy as np
import pytest
import xarray
from matplotlib.mathtext import MathTextParser

from hpc.errors import JobError
from hpc.row_status import FAILED
from hpc.store import Column, Store
from reion.inference.prior import Prior
from reion.pipeline.failures import require_few_failures
from reion.reporting.chains import write_chains
from reion.reporting.figures import contours
from reion.reporting.style import named_values

GPS_TIME = [1234567891.3, 1234567891.5]


def draws_of(prior):
    return prior.from_unit(np.random.default_rng(0).normal(0.6, 0.05, (2000, len(prior))))


def test_chains_keep_every_parameter_and_every_digit(tmp_path, monkeypatch):
    monkeypatch.setattr("reion.reporting.figures.MAX_CONTOUR_PARAMETERS", 1)
    prior = Prior({"m 1": GPS_TIME, "m_1": [0, 1e-20], "draw": [1e40, 1e42], "chain": [0, 1], "a/b": [0, 1]})
    samples, names = draws_of(prior), ["m_1_2", "m_1", "draw_2", "chain_2", "a_b"]
    write_chains(tmp_path / "one", samples, prior, {}, np.zeros(len(samples)))
    chains = getdist.loadMCSamples(str(tmp_path / "one"), no_cache=True)
    assert chains.getParamNames().list() == names and (chains.samples == samples).all()
    assert chains.ranges.getUpper("m_1_2") == GPS_TIME[1]
    with xarray.open_dataset(tmp_path / "one.nc", group="posterior", engine="h5netcdf") as posterior:
        assert [posterior[name].long_name for name in names] == prior.names
        assert (np.stack([posterior[name][0] for name in names], 1) == samples).all()


def test_getdist_finds_the_best_fit_and_its_bounds_and_can_draw_every_label(tmp_path):
    prior = Prior({"a": {"uniform": [0, 1], "label": r"\log\!M\,n!\,\#"}})
    samples = draws_of(prior)
    write_chains(tmp_path / "one", samples, prior, {}, -0.5 * ((samples[:, 0] - 0.6) / 0.05) ** 2)
    (parameter,) = getdist.loadMCSamples(str(tmp_path / "one"), no_cache=True).getLikeStats().names
    assert parameter.bestfit_sample == pytest.approx(0.6, abs=0.001)
    assert [parameter.ND_limit_bot[0], parameter.ND_limit_top[0]] == pytest.approx([0.55, 0.65], abs=0.004)
    assert parameter.label == "\\log M\\,n\N{LATIN LETTER RETROFLEX CLICK}\\,{\\sharp}"
    assert MathTextParser("path").parse(parameter.latexLabel()).width > 0


def test_a_contour_plot_shows_the_posterior_beside_its_offset():
    prior = Prior({"time": GPS_TIME})
    (axes,) = contours({"posterior": draws_of(prior)}, None, prior).axes
    assert axes.get_xlabel() == "time − 1234567891"
    values, density = axes.lines[0].get_data()
    mean = np.average(values, weights=density)
    assert mean == pytest.approx(0.42, abs=0.001)
    assert np.average((values - mean) ** 2, weights=density) ** 0.5 == pytest.approx(0.01, rel=0.1)


def test_legends_and_the_map_of_failures_keep_the_digits_after_an_offset(tmp_path):
    prior = Prior({"time": GPS_TIME})
    assert named_values(prior, [1234567891.42]) == "time = 1234567891.42"
    theta = prior.from_unit((np.arange(10.0)[:, None] + 0.5) / 10)
    store = Store.create(tmp_path / "test.h5", {"theta": theta}, {"x": Column((), "float64")}, {})
    with store.writer() as write:
        write(np.array([8, 9]), None)
    assert (store.status()[8:] == FAILED).all()
    with pytest.raises(JobError, match=re.escape("[1234567891.46, 1234567891.5] 100%")):
        require_few_failures(store, 10, prior)
