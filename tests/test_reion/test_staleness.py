"""No result is reused after a change to a likelihood, to a plug-in or to the data that they read."""

import ast
import json
import sys
import types
from pathlib import Path

import h5py
import numpy as np
import pytest

import reion
from hpc.errors import BadInput
from hpc.store import Column
from hpc.weights import load_weights, save_weights
from reion.config import parts, user_modules
from reion.inference.prior import Prior
from reion.model.likelihood import FunctionTerm
from reion.pipeline.stages import run_stages
from reion.simulators.builder import DERIVED

BUILDER = types.SimpleNamespace(
    prior=Prior({"a": [0.0, 1.0]}), derived_names=["tau"], columns={DERIVED + "tau": Column((), "float64")}
)
IMPORTS = "import functools, pathlib, h5py, numpy as np, pandas, scipy.interpolate, scipy.stats\n"
# The cut leaves no probe point a finite value, so that ln L alone cannot show a change.
NARROW_CUT = """
def cut(values, mean):
    return np.where(abs(values["tau"] - mean) < 1e-9, 0.0, -np.inf)
"""
DEFINITIONS = {
    "dict": "DATA = {'tau': (MEAN, 1)}\ndef log_l(values): return cut(values, DATA['tau'][0])",
    "object": "class Data: pass\nDATA = Data()\nDATA.mean = MEAN\ndef log_l(values): return cut(values, DATA.mean)",
    "default": "def log_l(values, mean=MEAN): return cut(values, mean)",
    "keyword default": "def log_l(values, *, mean=MEAN): return cut(values, mean)",
    "closure": "def create(mean): return lambda values: cut(values, mean)\nlog_l = create(MEAN)",
    "partial": "log_l = functools.partial(cut, mean=MEAN)",
    "instance": "class Cut:\n __slots__ = ['mean']\n def __call__(self, values): return cut(values, self.mean)\n"
    "log_l = Cut()\nlog_l.mean = MEAN",
    "bound method": "class Cut:\n mean = MEAN\n def run(self, values): return cut(values, self.mean)\n"
    "log_l = Cut().run",
    "table": "DATA = pandas.DataFrame({'tau': [MEAN]})\ndef log_l(values): return cut(values, DATA.tau[0])",
    "distribution": "DATA = scipy.stats.norm(MEAN)\ndef log_l(values): return cut(values, DATA.mean())",
}
READERS = {
    "text at import": "MEAN = np.loadtxt('tau.txt')\ndef log_l(values): return cut(values, MEAN)",
    "HDF5 at import": "with h5py.File('tau.h5') as file: MEAN = file['tau'][()]\n"
    "def log_l(values): return cut(values, MEAN)",
    "computed path": "def log_l(values): return cut(values, np.loadtxt(pathlib.Path('tau').with_suffix('.txt')))",
    "cached": "@functools.cache\ndef read(stem): return np.loadtxt(stem + '.txt')\n"
    "def log_l(values): return cut(values, read('tau'))",
    "HDF5": "def log_l(values):\n with h5py.File('tau.h5') as file: return cut(values, file['tau'][()])",
    "HDF5 at a computed path": "def log_l(values, stem='tau'):\n"
    " with h5py.File(stem + '.h5') as file: return -(values['tau'] - file['tau'][()]) ** 2",
    "bounded interpolation": "def log_l(values, stem='tau'):\n"
    " with h5py.File(stem + '.h5') as file: nodes = [0, file['tau'][()], 0.2]\n"
    " return scipy.interpolate.interp1d(nodes, [-9, 0, -9])(values['tau'])",
    "imported module": "import measured\ndef log_l(values): return cut(values, measured.MEAN)",
    "module imported at the call": "def log_l(values):\n from measured import MEAN\n return cut(values, MEAN)",
}


@pytest.fixture(autouse=True)
def isolate_user_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(user_modules, "_records", {})
    monkeypatch.setitem(parts._registered, "compressor", {})
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def compute_hash(function_name):
    return FunctionTerm(function_name, BUILDER).contents()[0].tolist()


def create_notebook(monkeypatch, source):
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    exec(source, vars(notebook))
    return notebook


@pytest.mark.parametrize("in_notebook", [False, True], ids=["file", "notebook"])
@pytest.mark.parametrize("name", DEFINITIONS)
def test_a_likelihoods_hash_changes_with_any_value_that_it_uses(monkeypatch, name, in_notebook):
    hashes = []
    for mean in ("0.04", "0.07", "0.04"):
        source = IMPORTS + NARROW_CUT + DEFINITIONS[name].replace("MEAN", mean) + f"  # version {len(hashes)}"
        Path("data.py").write_text(source)
        create_notebook(monkeypatch, source)
        hashes.append(compute_hash("__main__:log_l" if in_notebook else "data.py:log_l"))
    assert hashes[0] == hashes[2] != hashes[1]


@pytest.mark.parametrize("name", READERS)
def test_a_likelihood_and_its_hash_follow_the_files_that_it_reads(name):
    Path("data.py").write_text(IMPORTS + NARROW_CUT + READERS[name])
    hashes = []
    for mean in (0.04, 0.07, 0.04):
        Path("tau.txt").write_text(str(mean))
        Path("measured.py").write_text(f"MEAN = {mean}")
        with h5py.File("tau.h5", "w") as file:
            file["tau"] = mean
        term = FunctionTerm("data:log_l", BUILDER)
        assert term.log_likelihood(np.array([[mean]]), np.array([[0.5]])) == 0
        hashes.append(term.contents()[0].tolist())
    assert compute_hash("data:log_l") == hashes[0] == hashes[2] != hashes[1]


def test_a_counter_a_log_and_noise_do_not_change_a_likelihoods_hash(monkeypatch):
    source = """
import numpy as np
calls, count = [], 0
def log_l(values):
    global count
    count += 1
    calls.append(count)
    with open("calls.log", "a") as log:
        log.write("call")
    return np.random.default_rng().random(len(values["tau"]))
"""
    create_notebook(monkeypatch, source)
    assert compute_hash("__main__:log_l") == compute_hash("__main__:log_l")


PLUGIN = """
import numpy as np
import reduction
import reion

@reion.register("band_means")
class BandMeans(reion.plugins.Statistic):
    def compute(self, x):
        return [np.loadtxt("gain.txt") * reduction.reduce(band) for band in np.array_split(x, 2)]
"""
ORIGINAL_FILES = {
    "bands.py": PLUGIN,
    "reduction.py": "def reduce(band): return band.mean()",
    "gain.txt": "1.0",
    "line.py": "def simulate(theta, rng): return theta[0] + 0.1 * rng.standard_normal(4)",
}
CONFIG = {
    "plugins": ["bands.py"],
    "simulator": {"kind": "python", "function": "line:simulate"},
    "compressor": {"kind": "band_means"},
    "prior": {"offset": [0.0, 1.0]},
    "sets": {"estimator": 60, "calibration": 0, "test": 0},
    "estimator": {"kind": "delfi", "components": [1], "transforms": 0, "training": {"epochs": 1}},
}


def write_files(files):
    for name, text in files.items():
        Path(name).write_text(text)


def load_model():
    return reion.Model.load("run", plugins=["bands.py"])


def test_a_model_loads_only_with_the_plug_in_that_it_was_trained_with():
    write_files(ORIGINAL_FILES)
    run_stages(CONFIG, "run", skip=["report"])
    edits = {
        "bands.py": (PLUGIN.replace("x, 2", "x[::-1], 2"), 'plug-in compressor.kind = "band_means" .* in: its module'),
        "reduction.py": ("def reduce(band): return band.sum()", "has changed .* in: reduction"),
        "gain.txt": ("1.01", "gives other summaries"),
    }
    for name, (text, message) in edits.items():
        write_files(ORIGINAL_FILES | {name: text})
        with pytest.raises(BadInput, match=message):
            load_model()
    write_files(ORIGINAL_FILES | {"bands.py": "# A comment.\n" + ast.unparse(ast.parse(PLUGIN))})
    load_model()

    tensors, settings = load_weights(Path("run/model.safetensors"))
    del settings["plugin_hashes"], settings["probe_summaries"]  # as earlier releases wrote it
    save_weights(Path("run/model.safetensors"), tensors, settings)
    assert load_model().compression(np.ones((1, 4)))["summaries"].tolist() == [[1.0, 1.0]]


def test_a_run_redoes_its_stages_when_a_plug_ins_import_or_data_file_changes():
    inputs = []
    for edit in ({}, {"gain.txt": "2.0"}, {"reduction.py": "def reduce(band): return band.sum()"}, {}):
        write_files(ORIGINAL_FILES | edit)
        run_stages(CONFIG, "run", skip=["report"])
        assert load_model().compression(np.ones((1, 4)))["summaries"][0, 0] == (2 if edit else 1)
        inputs.append(json.loads(Path("run/metrics.json").read_text())["inputs"])
    assert len(set(inputs)) == 3 and inputs[0] == inputs[3]


def test_a_notebook_plug_in_changes_with_its_definitions_but_not_with_its_own_state(monkeypatch):
    source = """
import reion
SETTINGS, cache = {"gain": 1}, {}
class Base(reion.plugins.Statistic):
    def compute(self, x):
        return cache.setdefault("gain", SETTINGS["gain"]) * reduce(x)
@reion.register("derived")
class Derived(Base): pass
def reduce(x): return x.mean()
"""
    notebook = create_notebook(monkeypatch, source)
    statistic = notebook.Derived(kind="derived")
    identities = [statistic.identity()]
    statistic.compute(np.ones(2))
    assert statistic.identity() == identities[0]
    for cell in ("def reduce(x): return x.sum()", "SETTINGS = {'gain': 2}"):
        exec(cell, vars(notebook))
        assert statistic.identity() not in identities
        identities.append(statistic.identity())
