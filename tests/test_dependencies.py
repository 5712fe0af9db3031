"""What this program needs of its libraries. `make test-lowest` runs these with the oldest versions that are allowed."""

import numpy as np
import pytest
import support
import threadpoolctl
import torch
import typer.main
from typer.testing import CliRunner

from hpc.devices import threads
from reion import cli
from reion.inference.estimators.bnre import Bnre
from reion.inference.estimators.delfi import Delfi
from reion.inference.estimators.npe import Npe
from reion.inference.samplers.base import LogDensity
from reion.inference.samplers.emcee import Emcee
from reion.inference.samplers.nuts import Nuts


def test_the_thread_limit_reaches_the_linear_algebra_of_numpy():
    for count in (2, 1):
        with threads(count):
            pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
        assert {pool["num_threads"] for pool in pools} == {count}


def test_every_command_has_its_help():
    for command in typer.main.get_command(cli.app).commands:
        result = CliRunner().invoke(cli.app, [command, "--help"], catch_exceptions=False)
        assert result.exit_code == 0 and "Usage" in result.output


def test_the_command_line_writes_a_report_and_chains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", [0.0, 5.0])
    config = support.write_config(tmp_path, support.TOY)
    for arguments in (["run", str(config), "--out=run"], ["infer", "run", "x.npy", "--out=posterior.h5"]):
        result = CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert (tmp_path / "run/report.html").exists() and (tmp_path / "posterior.h5.chains/observation-0.nc").exists()


@pytest.mark.parametrize(
    "estimator", [Delfi(kind="delfi"), Npe(kind="npe"), Bnre(kind="bnre")], ids=lambda one: one.kind
)
def test_every_estimator_builds_its_networks(estimator):
    for index in range(estimator.members):
        assert estimator.member(index, 2, 3).log_density(torch.rand(8, 2), torch.randn(8, 3)).isfinite().all()


@pytest.mark.parametrize(
    "sampler",
    [
        Emcee(sampler="emcee", walkers=20, steps=200, burn_in=50, extensions=0),
        Nuts(sampler="nuts", chains=2, steps=30, burn_in=20, extensions=0),
    ],
    ids=lambda sampler: sampler.sampler,
)
def test_the_chain_samplers_find_a_peak(sampler):
    density = LogDensity(lambda points, _: -((points - 0.2) / 0.03).square().sum(1) / 2, count=1, dimensions=2)
    draws = sampler.sample(density, 100, np.random.default_rng(0))
    np.testing.assert_allclose(draws.unit[0].mean(0), 0.2, atol=0.03)
