"""The resources that a rank computes with: its GPU, its CPU threads and its share of the memory."""

import contextvars
import ctypes
import math
import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from hpc.errors import BadInput, JobError
from hpc.ranks import World, place_on_node

CPU = torch.device("cpu")
BATCH_MEMORY_FRACTION = 0.5  # of the free memory
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h
OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For versions 2 and 1 of cgroups: the controller's name, the file of the limit, and the use that cannot be reclaimed.
CGROUP_MEMORY = {"": ("memory.max", "anon|shmem"), "memory": ("memory.limit_in_bytes", "total_rss|total_shmem")}

_on_login_node = contextvars.ContextVar("whether the work is for other nodes", default=False)
_ranks_on_gpu: dict[torch.device, int] = {}


def rank_device(wanted: str = "auto") -> torch.device:
    """Return the device for this rank: its own GPU if the node has any, or else the CPU.

    `wanted` is "auto", or "cpu" or "cuda" to insist on that kind of device.
    """
    if _on_login_node.get():
        return CPU
    if wanted == "cuda" and not torch.cuda.is_available():
        raise BadInput('device = "cuda", but torch finds no GPU here; allowed here: "auto", "cpu"')
    if wanted == "cpu" or not torch.cuda.is_available():
        return CPU
    device = torch.device("cuda", place_on_node()[0] % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


@contextmanager
def on_login_node() -> Iterator[None]:
    """Within the block every device is the CPU, so that a job for GPU nodes can be checked from a node without one."""
    token = _on_login_node.set(True)
    try:
        yield
    finally:
        _on_login_node.reset(token)


def compare_gpus(members: World, device: torch.device) -> bool:
    """Return whether every member has a GPU to itself, and note for `free_memory` how many share this one. Collective.

    GPUs are compared by UUID, because under Slurm's --gpus-per-task every rank sees its own GPU as number 0.
    """
    own_uuid = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    gpus = members.gather(own_uuid)
    _ranks_on_gpu[device] = gpus.count(own_uuid)
    return None not in gpus and len(set(gpus)) == members.size


def cores_of_rank() -> int:
    """Return how many cores this rank may use without crowding the other ranks on its node."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return max(1, int(asked))
    return max(1, min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // place_on_node()[1]))


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Run torch and numpy on `count` threads. With one, their rounding does not depend on how a job was launched."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count, "blas"):
            yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def reusing_memory(even_huge: bool = True) -> Iterator[None]:
    """Within the block, memory that is freed is kept for the next array and not given back to the system.

    glibc maps each large array afresh, and the page faults then take longer than the arithmetic. Without
    `even_huge`, arrays of over 32 MB are still given back, because those of many sizes leave gaps that add up.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(*((M_MMAP_MAX, 0) if even_huge else (M_MMAP_THRESHOLD, 2**25)))  # glibc's own would rise to that
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(M_MMAP_MAX, 2**16)  # glibc's default
        libc.mallopt(M_TRIM_THRESHOLD, 2**26)  # the most that glibc would choose by itself
        libc.malloc_trim(0)


def batch_that_fits(wanted: int, bytes_each: int, device: torch.device) -> int:
    """Return a batch size that fits in memory, by halving `wanted` as often as needed.

    With memory to spare the result is always `wanted`, so that rounding does not vary between runs.
    """
    available = BATCH_MEMORY_FRACTION * free_memory(device)
    while wanted > 1 and wanted * bytes_each > available:
        wanted //= 2
    return max(1, wanted)


def free_memory(device: torch.device) -> int:
    """Return the bytes that this rank may still allocate on a device, if the ranks that share it take equal parts."""
    ranks = place_on_node()[1]
    if device.type == "cuda":
        sharing = _ranks_on_gpu.get(device) or math.ceil(ranks / torch.cuda.device_count())
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] // sharing + cached
    return min(_node_memory() // ranks, _free_under_ulimit())


def _node_memory() -> int:
    """Return the bytes that are free on this node, within the limits of Slurm and of control groups."""
    free = 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])
    # A job is killed at its own limit, however much the node has free.
    return min(free, _slurm_limit() or free, *_free_in_cgroups())


def _slurm_limit() -> int:
    """Return the bytes that Slurm has granted this job on this node, or 0 if it has set no limit."""

    def number(name: str, default: int = 0) -> int:
        return int(os.environ.get(f"SLURM_{name}", default))

    megabytes = number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE", 1)
    if per_gpu := number("MEM_PER_GPU"):  # it overrides a site's default for the other two
        megabytes = per_gpu * (number("GPUS_ON_NODE") or max(1, torch.cuda.device_count()))
    return megabytes * 2**20


def _free_in_cgroups() -> Iterator[int]:
    """Yield the bytes left under the limit of each control group (a job's, a container's) that holds this process."""
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text(errors="replace").splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in CGROUP_MEMORY:
            continue
        (limit_file, in_use), own_group = CGROUP_MEMORY[controller], Path(name.lstrip("/"))
        for group in (own_group, *own_group.parents):
            folder = CGROUP_ROOT / controller / group
            with suppress(OSError, ValueError):  # the group is not visible from here, or its limit is "max"
                limit = int((folder / limit_file).read_text())
                used = re.findall(rf"^(?:{in_use}) (\d+)$", (folder / "memory.stat").read_text(), re.MULTILINE)
                yield max(0, limit - sum(map(int, used)))


def _free_under_ulimit() -> int:
    """Return the bytes that this process may still map under `ulimit -v` and `ulimit -d`."""
    status, free = Path("/proc/self/status").read_text(errors="replace"), sys.maxsize
    for limit, key in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
        if (cap := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            free = min(free, cap - 1024 * int(status.split(key)[1].split()[0]))
    return max(0, free)


def require_memory(needed: int, purpose: str, device: torch.device = CPU) -> None:
    """Raise BadInput if work cannot fit in memory. `needed` is a lower bound, in bytes, on what one rank takes."""
    if device.type == "cuda":
        free, kind, remedy = free_memory(device), "GPU memory", '; use device = "cpu", or a larger GPU'
    else:
        free, kind, remedy = min(_node_memory(), _free_under_ulimit()), "memory", ""
    if needed > free:
        raise BadInput(
            f"{purpose} needs at least {needed / 1e9:,.1f} GB of {kind}, and {free / 1e9:,.1f} GB are free{remedy}"
        )


def peak_gpu_memory(device: torch.device) -> int:
    """Return the peak memory of this rank's tensors on its GPU so far, in bytes. It is 0 for a CPU."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    """Turn a failed allocation in numpy or torch into a JobError that says what to do."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("can't allocate memory|out of memory", str(error)):
            raise
        raise JobError(
            f"out of memory ({str(error).strip() or 'no size given'}). Finished work is saved; "
            "run again with more memory, or with smaller sets, networks or numbers of draws"
        ) from error
