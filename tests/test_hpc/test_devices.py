"""A rank's free memory respects the limits of cgroups and Slurm, and the sharing of a GPU."""

import pytest
from mock_cuda import GPU, mock_gpu

from hpc import devices
from hpc.errors import BadInput

MB = 2**20
CGROUPS = {
    "0::/job/step": {
        "job/memory.max": 100 * MB,
        "job/memory.stat": f"anon {20 * MB}\nanon_thp {9 * MB}\nfile {70 * MB}\nshmem {10 * MB}",
        "job/step/memory.max": "max",
    },
    # A container sees its own group at the root.
    "4:memory:/docker/a:b\n3:cpu:/\n0::/": {
        "memory/memory.limit_in_bytes": 100 * MB,
        "memory/memory.stat": f"rss {MB}\ntotal_rss {30 * MB}\ntotal_cache {70 * MB}",
    },
}


@pytest.mark.parametrize("own", CGROUPS, ids=["version 2", "version 1"])
def test_a_cgroups_limit_counts_and_its_file_cache_does_not(own, tmp_path, monkeypatch):
    for name, text in {"own": own, **CGROUPS[own]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(devices, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "CGROUP_ROOT", tmp_path)
    assert devices.free_memory(devices.CPU) == 70 * MB
    with pytest.raises(BadInput, match="GB of memory"):
        devices.require_memory(71 * MB, "this")


def test_slurms_memory_for_each_gpu_counts(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_GPU", "10")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "4")
    assert devices.free_memory(devices.CPU) == 40 * MB


@pytest.mark.parametrize(("others", "sharing"), [(["b", "c", "d"], 1), (["a", "b", "b"], 2)])
def test_ranks_that_all_see_gpu_0_share_its_memory_only_if_it_is_one_card(others, sharing, monkeypatch):
    class FourRanks:
        size = 4

        def gather(self, own):
            return [own, *others]

    monkeypatch.setattr(devices, "place_on_node", lambda: (0, 4))
    monkeypatch.setattr(devices, "_ranks_on_gpu", {})
    with mock_gpu(uuid="a", free_bytes=1000):
        assert devices.compare_gpus(FourRanks(), GPU) == (sharing == 1)
        assert devices.free_memory(GPU) == 1000 // sharing
