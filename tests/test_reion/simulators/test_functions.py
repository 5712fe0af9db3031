import os
import random
import sys
import textwrap
import types

import numpy as np
import pytest
import support
import torch

import reion
from hpc.errors import BadInput
from hpc.settings import fingerprint
from hpc.streams import stream
from reion.config import parse_config

IMPORTS = "import ctypes, os, random, signal, sys\nimport numpy as np\n"


def settings(folder, code=None, function="sim:f", **more):
    folder.mkdir(exist_ok=True)
    if code:
        (folder / "sim.py").write_text(IMPORTS + textwrap.dedent(code))
    simulator = {"kind": "python", "function": function, "folder": str(folder), **more}
    sets = {"estimator": 300, "calibration": 0, "test": 0}
    return parse_config({"simulator": simulator, "prior": {"a": [0.0, 1.0]}, "sets": sets, "seed": 1})


def opened(folder, code=None, **more):
    config = settings(folder, code, **more)
    return config.open_simulator(folder / "run")


def outcomes(source, thetas, rows=None, name="test"):
    rows = np.arange(len(thetas)) if rows is None else np.array(rows)
    return [row if isinstance(row, str) else row["x"] for row in source.simulate(name, rows, np.c_[thetas])]


def in_notebook(monkeypatch, code):
    module = types.ModuleType("notebook")
    exec(IMPORTS + textwrap.dedent(code), vars(module))
    monkeypatch.setitem(sys.modules, "notebook", module)


OTHER_GENERATORS = """
    np.random.seed(0), random.seed(0)
    new, old, plain = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    class Model:
        def __init__(self):
            self.rng, self.weight = np.random.default_rng(0), None
    model = Model()
    def f(theta, rng):
        model.weight = model.weight or np.random.rand()
        noise = [np.random.normal(), random.gauss(), new.normal(), old.normal(), plain.gauss(), model.rng.normal()]
        return np.array([model.weight, *noise])
"""


def test_global_and_module_level_generators_give_distinct_and_repeatable_rows(tmp_path):
    one, other = opened(tmp_path, OTHER_GENERATORS), opened(tmp_path)
    rows = np.array(outcomes(one, [0.5] * 20) + outcomes(one, [0.5] * 20, name="estimator"))
    assert len(np.unique(rows[:, 1:])) == 40 * 6
    assert len(np.unique(rows[:, 0])) == 1  # what the first call sets up stays a part of the model
    other.place.child.close()  # as on another rank, or after a resume
    np.testing.assert_array_equal(outcomes(other, [0.5] * 2, [17, 3]), rows[[17, 3]])


NEEDS_ITS_RANK = """
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        from mpi4py import MPI
        assert MPI.COMM_WORLD.allgather(MPI.COMM_WORLD.rank) == [0, 1]
"""


@pytest.mark.parametrize("start", ["", pytest.param(NEEDS_ITS_RANK, marks=pytest.mark.long)], ids=["plain", "mpi"])
def test_rows_are_the_same_on_two_ranks(tmp_path, start):
    config = settings(tmp_path, start + OTHER_GENERATORS)
    (tmp_path / "c.json").write_text('{"format_version": 1,' + config.model_dump_json()[1:])
    reion.simulate(config, tmp_path / "one")
    support.reion("simulate", tmp_path / "c.json", "--out", tmp_path / "two", ranks=2)
    support.assert_same_simulations(tmp_path / "one", tmp_path / "two")


@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_notebook_function_keeps_its_state_and_leaves_the_generators_alone(tmp_path, monkeypatch, has_gpu):
    code = """
        import threading, torch
        lock, scale = threading.Lock(), 1.0
        def f(theta, rng):
            os.chdir("/")
            return scale * torch.tensor([torch.randn(()), np.random.normal(), random.gauss()], requires_grad=True)
    """
    in_notebook(monkeypatch, code)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)  # which keeps the function in this process

    def states():
        return np.random.get_state()[1].tolist(), random.getstate(), torch.get_rng_state().tolist(), os.getcwd()  # noqa: PTH109

    before, source = states(), opened(tmp_path, function="notebook:f")
    rows = np.array(outcomes(source, [0.5] * 5))
    assert len(np.unique(rows)) == 15 and states() == before
    sys.modules["notebook"].scale = 2.0
    doubled = opened(tmp_path, function="notebook:f")
    np.testing.assert_array_equal(outcomes(doubled, [0.5], [3]), 2 * rows[[3]])
    assert doubled.identity("test") != source.identity("test")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("np.random.seed(0); return theta + np.random.normal(size=3)", r"np.random.seed\(0\).*sim.py, line 4"),
        ("return theta + np.random.default_rng(42).normal(size=3)", r"default_rng\(42\)"),
        ("return np.random.RandomState(1).poisson(9 * theta)", r"RandomState\(1\)"),
        ("reset = random.seed; reset(1); return theta + random.gauss()", "something that it calls"),
        ("return theta**2", None),
        ("np.random.seed(0); return theta**2", None),
        ("if theta < 0:\n        np.random.default_rng(0).normal()\n    return theta", None),
        ("return np.random.random() < 1e-9 * np.random.default_rng(0).random()", None),
        ("return rng.poisson(1e-9 * np.random.default_rng(0).random(3))", None),
        ("np.random.seed(rng.integers(2**32)); return theta + np.random.normal()", None),
    ],
)
def test_only_a_function_that_repeats_its_noise_is_stopped(tmp_path, body, cause):
    code = f"def f(theta, rng):\n    {body}\n"
    if cause:
        with pytest.raises(BadInput, match=f"repeats its noise: .*{cause}"):
            opened(tmp_path, code)
    assert not isinstance(outcomes(opened(tmp_path, code, deterministic=bool(cause)), [0.5])[0], str)


ENDINGS = """
    def f(theta, rng):
        if theta[0] == 2: sys.exit()
        if theta[0] == 3: ctypes.CDLL(None).exit(0)
        if theta[0] == 4: ctypes.string_at(0)
        if theta[0] == 5: os.kill(os.getpid(), signal.SIGKILL)
        if theta[0] == 6: open("/no/such/folder/grid.dat")
        here = os.getcwd()
        os.chdir("/")
        return np.array([rng.random(), len(here)])
"""


@pytest.mark.parametrize("function", ["sim:f", "notebook:f"])
def test_an_exit_a_crash_or_a_change_of_folder_costs_one_simulation(tmp_path, monkeypatch, function):
    monkeypatch.chdir(tmp_path)
    in_notebook(monkeypatch, "import faulthandler; faulthandler.disable()" + textwrap.dedent(ENDINGS))
    rows = outcomes(opened(tmp_path, ENDINGS, function=function), [0, 2, 3, 4, 5, 6, 0, 0])
    for row, cause in zip(rows[1:5], ["sys.exit(None)", "status 0", "Segmentation fault", "Killed"]):
        assert cause in row and "at a = " in row
    assert rows[1].startswith("sys.exit")
    assert "'grid.dat'" in rows[5]
    for row in (0, 6, 7):
        assert rows[row].tolist() == [stream(1, "test", row).random(), len(str(tmp_path))]


def test_a_function_may_return_the_same_array_each_time(tmp_path, monkeypatch):
    in_notebook(monkeypatch, "x = np.zeros(1)\ndef f(theta, rng):\n    x[:] = theta\n    return x")
    assert np.ravel(outcomes(opened(tmp_path, function="notebook:f"), [1, 2, 3])).tolist() == [1, 2, 3]


def test_a_finished_run_leaves_its_folder_free_for_the_next(tmp_path, monkeypatch):
    in_notebook(monkeypatch, "def f(theta, rng):\n    return theta + rng.normal()")
    config = settings(tmp_path, function="notebook:f")
    for size in (200, 300):
        reion.simulate(
            config.model_copy(update={"sets": config.sets.model_copy(update={"estimator": size})}), tmp_path / "run"
        )
    assert support.rows_done(tmp_path / "run", "estimator") == 300


def test_the_code_that_is_fingerprinted_is_the_code_that_runs(tmp_path, monkeypatch):
    code = "def f(theta, rng):\n    return {} + 0 * theta if theta < 2 else os._exit(1)\n"
    first, second = opened(tmp_path / "a", code.format(1)), opened(tmp_path / "b", code.format(2))
    stamp = (tmp_path / "a" / "sim.py").stat().st_mtime_ns
    support.call([sys.executable, "-m", "py_compile", tmp_path / "a" / "sim.py"])
    settings(tmp_path / "a", code.format(3))
    os.utime(tmp_path / "a" / "sim.py", ns=(stamp, stamp))  # so the .pyc passes for fresh
    edited = opened(tmp_path / "a")
    sources = first, second, edited
    assert [outcomes(source, [2, 0])[1].item() for source in sources] == [1, 2, 3]  # each after a restart
    assert len({fingerprint(source.identity("test")) for source in sources}) == 3
    assert str(tmp_path) not in str(first.identity("test"))


def test_the_identity_is_that_of_the_first_release(tmp_path):
    identity = opened(tmp_path, "def f(theta, rng):\n    return theta  # a remark\n", deterministic=True).identity(
        "test"
    )
    assert identity["simulator"] == {"kind": "python", "function": "sim:f"}
    assert identity["code of the simulator's module"] == fingerprint(IMPORTS + "\ndef f(theta, rng):\n    return theta")


def test_stray_and_truncated_files_among_the_sets_do_not_stop_it_opening(tmp_path):
    (tmp_path / "run" / "simulations").mkdir(parents=True)
    for name in ("mine.h5", "test.h5"):
        (tmp_path / "run" / "simulations" / name).write_bytes(b"\x89HDF\r\n\x1a\n")
    assert opened(tmp_path, "def f(theta, rng):\n    return theta").columns["x"].shape == (1,)


@pytest.mark.parametrize(("offset", "dtype"), [(0, "float32"), (1234567891.4, "float64")])
def test_long_rows_are_kept_in_float32_unless_that_would_lose_them(tmp_path, monkeypatch, offset, dtype):
    in_notebook(monkeypatch, f"def f(theta, rng):\n    return {offset} + theta + 0.1 * rng.normal(size=5000)")
    assert opened(tmp_path, function="notebook:f").columns["x"].dtype == dtype


@pytest.mark.parametrize(
    ("usual", "other", "expected"),
    [
        ("pd.Series({'p': 1.0, 'q': 2.0})", "pd.Series({'q': 4.0, 'p': 3.0})", [3, 4]),
        ("{'p': np.ones(2), 'q': 2 * u.K}", "{'q': 5 * u.mK, 'p': [3, 4]}", [3, 4, 0.005]),
        ("pd.DataFrame({'p': [1.0], 'q': [2.0]})", "Table({'q': [4], 'p': [3]})", [[3, 4]]),
        ("[1 * u.K, 2 * u.s]", "[3000 * u.mK, 1 * u.min]", [3, 60]),
        ("np.ones(2) * u.K", "np.ones(2) * u.Jy", "'Jy', which does not convert to the model's 'K'"),
        ("np.ma.ones(2)", "np.ma.masked_array([1.0, 2.0], [False, True])", "not finite"),
        ("{'x': np.ones(2), 'mask': [False] * 2}", "{'x': np.ones(2), 'mask': [True, False]}", "`mask` is not 0"),
        ("{'p': 1, 'q': 2}", "{'p': 1, 'r': 2}", "no column `q`"),
        ("np.ones(2)", "np.ones(2) * 1j", "complex128; it is not an array of real numbers"),
        ("np.ones(2)", "['1', '2']", "not an array of real numbers"),
    ],
)
def test_names_units_and_masks_of_what_is_returned_survive_or_fail_the_row(
    tmp_path, monkeypatch, usual, other, expected
):
    imports = "import pandas as pd\nfrom astropy import units as u\nfrom astropy.table import Table\n"
    in_notebook(monkeypatch, f"{imports}def f(theta, rng):\n    return {usual} if theta < 2 else {other}")
    (row,) = outcomes(opened(tmp_path, function="notebook:f"), [2])
    if isinstance(expected, str):
        assert expected in row
    else:
        np.testing.assert_allclose(row, expected)
