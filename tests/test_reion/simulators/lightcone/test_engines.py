import itertools
import os

import numpy as np
import pytest
import support
from engine_agreement import differences

import reion
from hpc import devices
from hpc.child import Child
from hpc.errors import JobError
from reion.config import load_config
from reion.simulators.lightcone.engines.torch_engine import TorchEngine

CORNERS_AND_MIDDLE = np.array([[4, 1], [4, 2.398], [6, 1], [6, 2.398], [5, 1.699], [5.3, 1.699], [5, 1.4]])


def simulate(folder, theta, *overrides, name="test", row=0):
    config = load_config("zhao2022", overrides)
    rows = config.open_simulator(folder).simulate(name, row + np.arange(len(theta)), theta)
    return list(rows)


@pytest.mark.parametrize(
    "settings",
    [
        ["box_mpc=60", "cells=40", "snapshots=4"],
        [
            "box_mpc=30",
            "cells=35",
            "snapshots=2",
            "z_min=9",
            "r_max_mpc=10",
            "cosmology={omega_m=0.33, h=0.7, n_s=0.95, sigma_8=0.85, omega_b=0.044}",
        ],
    ],
)
def test_both_engines_agree_cell_by_cell_and_each_parameter_matters(tmp_path, monkeypatch, settings):
    support.need_module("py21cmfast")
    monkeypatch.setenv("HOME", str(tmp_path))
    overrides = [f"simulator.{setting}" for setting in [*settings, "boxes=1"]]
    ours = simulate(tmp_path, CORNERS_AND_MIDDLE, *overrides)
    theirs = simulate(tmp_path, CORNERS_AND_MIDDLE, *overrides, "simulator.engine=21cmfast")
    for row, reference in zip(ours, theirs, strict=True):
        flags, neutral_fraction, power = differences(row, reference)
        assert flags <= 0.001 and neutral_fraction <= 0.001 and power <= 0.01
    for rows in (ours, theirs):
        middle, hotter, fainter = (row["x_hi"].mean() for row in rows[-3:])
        assert 0.1 < middle < min(hotter, fainter) - 0.05
    assert not list(tmp_path.rglob("*.h5")), "21cmFAST wrote a disk cache"


SMALL = ("simulator.cells=12", "simulator.boxes=3", "simulator.box_mpc=48")


def test_a_row_does_not_depend_on_the_rows_beside_it(tmp_path):
    together = simulate(tmp_path, CORNERS_AND_MIDDLE, *SMALL)
    (alone,) = simulate(tmp_path, CORNERS_AND_MIDDLE[4:5], *SMALL)
    assert alone["x"].tobytes() == together[4]["x"].tobytes()


def test_seeds_sets_rows_and_boxes_are_separate_realisations(tmp_path):
    neutral = CORNERS_AND_MIDDLE[2:3]
    cones = [
        simulate(tmp_path, neutral, *SMALL, f"seed={seed}", name=name, row=row)[0]["x"]
        for seed, name, row in [(1, "test", 0), (1 + 2**32, "test", 0), (1, "calibration", 0), (1, "test", 2**32)]
    ]
    boxes = [box.ravel() for cone in cones for box in np.split(cone, 3, -1)]
    assert np.abs(np.corrcoef(boxes) - np.eye(12)).max() < 0.35


def test_the_line_of_sight_is_last_and_runs_away_in_mk(tmp_path):
    config = load_config("demo")
    source = config.open_simulator(tmp_path)
    neutral, midway = source.simulate("test", np.arange(2), CORNERS_AND_MIDDLE[[2, 4]])
    z = source.axes["redshifts"]
    assert z[0] == pytest.approx(7.51) and (np.diff(z) > 0).all()
    assert midway["x_hi"][:32].mean() < 0.7 < midway["x_hi"][-32:].mean()
    equation_one = 27 * np.sqrt((1 + z) / 10 * 0.15 / (0.308 * 0.678**2)) * 0.0484 * 0.678**2 / 0.023
    assert neutral["x"].mean(dtype=float) == pytest.approx(equation_one.mean(), rel=0.01)


def test_a_group_that_outgrows_the_memory_gives_the_same_rows(tmp_path, monkeypatch):
    overrides = "simulator.cells=8", "simulator.box_mpc=40", "simulator.boxes=1"
    whole = simulate(tmp_path, CORNERS_AND_MIDDLE, *overrides)
    monkeypatch.setattr(devices, "free_memory", lambda device: 2 * 3 * whole[0]["x"].nbytes)
    realisations, realise = [], TorchEngine._realise
    monkeypatch.setattr(TorchEngine, "_realise", lambda *arguments: realisations.append(1) or realise(*arguments))
    np.testing.assert_equal(simulate(tmp_path, CORNERS_AND_MIDDLE, *overrides), whole)
    assert len(realisations) == 4


def test_a_crash_of_21cmfast_costs_one_recorded_row(tmp_path, monkeypatch):
    support.need_module("py21cmfast")
    calls, call = itertools.count(), Child.call
    monkeypatch.setattr(Child, "call", lambda child, *task: call(child, *((os.abort,) if next(calls) == 1 else task)))
    small = ["simulator={kind='lightcone', engine='21cmfast', cells=8, box_mpc=40, boxes=1, snapshots=2}"]
    with pytest.raises(JobError, match="21cmFAST: the child process died"):  # a third of the set is too many
        reion.simulate("demo", tmp_path, [*small, "sets={compressor=0, estimator=0, calibration=0, test=3}"])
    assert support.datasets(tmp_path / "simulations" / "test.h5")["status"].tolist() == [1, 2, 1]
