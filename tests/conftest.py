from hpc.ranks import leave_mpi_unstarted

leave_mpi_unstarted()  # before h5py loads, or the mpirun of a test would find itself inside an MPI job

import pytest  # noqa: E402
import support  # noqa: E402
import torch  # noqa: E402

import reion  # noqa: E402


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def finished_run(folder, text):
    """A run from one process: its config file and its folder. Tests only read it."""
    config = support.write_config(folder, text)
    reion.run(config, folder / "run")
    return config, folder / "run"


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    return finished_run(tmp_path_factory.mktemp("tiny"), support.TINY_LIGHTCONES)


@pytest.fixture(scope="session")
def toy_run(tmp_path_factory):
    return finished_run(tmp_path_factory.mktemp("toy"), support.TOY)
