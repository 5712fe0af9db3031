"""The package as others install it: into a new venv, far from the checkout."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
import support
import torch
from test_manual import LIGHTCONES

from reion.presets import shipped_models

ROOT = support.TESTS.parent
OUTSIDE = {"PYTHONPATH": ""}


@pytest.fixture(scope="module")
def origins(tmp_path_factory):
    """A git repository of the files as they are now, and a wheel built from it."""
    folder = tmp_path_factory.mktemp("origin")
    for name in ("hpc", "reion", "jobs"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True)
    for name in ("setup.cfg", "pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
    support.call(["bash", "-c", commit], cwd=folder)
    support.call([sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "."], cwd=folder)
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+{folder.as_uri()}"}


def run_the_demo(folder, overrides):
    def reion(*arguments):
        return support.call([folder / "venv/bin/reion", *arguments], cwd=folder, environment=OUTSIDE, timeout=1800)

    where = "import hpc, reion.presets as p; print(hpc.__file__, *p.shipped_models().values())"
    paths = support.call([folder / "venv/bin/python", "-c", where], cwd=folder, environment=OUTSIDE).split()
    assert all(Path(path).is_relative_to(folder) for path in paths)
    assert sorted(Path(path).stem for path in paths[1:]) == sorted(shipped_models())
    assert all(Path(path).stat().st_size < 15e6 for path in paths[1:])  # the paper's network alone has 10.3 MB
    assert "#SBATCH" in reion("submit", "demo", "--out", "run", "--dry-run")
    reion("run", "demo", "--out", "run", *(f"--set={override}" for override in overrides))
    assert (folder / "run" / "report.html").exists()


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_it_ships_all_that_the_demo_needs(origins, tmp_path, origin):
    """The libraries are borrowed from this environment, whose own link to the checkout stays inactive."""
    support.call([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"])
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    install = ["-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", origins[origin]]
    support.call([tmp_path / "venv/bin/python", *install], cwd=tmp_path, environment=OUTSIDE)
    run_the_demo(tmp_path, LIGHTCONES)


@pytest.mark.long
def test_the_whole_demo_runs_on_the_declared_dependencies_alone(origins, tmp_path):
    support.call([os.environ.get("PYTHON", sys.executable), "-m", "venv", tmp_path / "venv"])
    install = '"$@" || "$@" --extra-index-url https://download.pytorch.org/whl/cpu'
    packages = f"torch=={torch.__version__.partition('+')[0]}+cpu", origins["wheel"]
    support.call(
        ["bash", "-c", install, "-", "venv/bin/pip", "install", *packages],
        cwd=tmp_path,
        environment=OUTSIDE,
        timeout=1800,
    )
    run_the_demo(tmp_path, [])
