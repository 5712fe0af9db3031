"""A team is the ranks that train one network together, through Horovod if it is installed or else torch.distributed."""

import importlib.util
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from hpc.devices import compare_gpus
from hpc.errors import BadInput
from hpc.ranks import World, world


@dataclass(frozen=True)
class Team:
    """This rank's place in a team, and the function `sum` that adds up a tensor over all its ranks.

    The default is a single process, which needs no communication.
    """

    rank: int = 0
    size: int = 1
    sum: Callable[[Tensor], Tensor] = lambda tensor: tensor
    backend: str = "one process"


ALONE = Team()


def _make_team(members: World, add: Callable[[Tensor], Tensor], library: str, device: torch.device, nccl: bool) -> Team:
    """Wrap a library's all-reduce as a Team. Without NCCL, tensors go through host memory, or Horovod would hang."""
    if nccl:
        return Team(members.rank, members.size, add, f"{library}, with NCCL")
    backend = library if device.type == "cpu" else f"{library}, through host memory"
    return Team(members.rank, members.size, lambda tensor: add(tensor.cpu()).to(tensor.device), backend)


@contextmanager
def _horovod(members: World, device: torch.device, has_own_gpu: bool) -> Iterator[Team]:
    """Connect the members through Horovod for the length of the block."""
    import horovod.torch as hvd

    def add(tensor: Tensor) -> Tensor:
        return hvd.allreduce(tensor, name="sum", op=hvd.Sum)

    hvd.init(comm=members.comm)
    yield _make_team(members, add, "Horovod", device, nccl=has_own_gpu and bool(hvd.nccl_built()))
    hvd.shutdown()


@contextmanager
def _torch_distributed(members: World, device: torch.device, has_own_gpu: bool) -> Iterator[Team]:
    """Connect the members through torch.distributed for the length of the block."""
    import torch.distributed as distributed

    hosts = members.gather(socket.gethostname())
    host = "127.0.0.1" if len(set(hosts)) == 1 else hosts[0]
    store = distributed.TCPStore(host, 0, members.size, True, wait_for_workers=False) if members.is_root else None
    port = members.gather(store and store.port)[0]
    store = store or distributed.TCPStore(host, port, members.size)  # type: ignore[arg-type]
    nccl = has_own_gpu and distributed.is_nccl_available()
    distributed.init_process_group("nccl" if nccl else "gloo", store=store, rank=members.rank, world_size=members.size)

    def add(tensor: Tensor) -> Tensor:
        total = tensor.clone()
        distributed.all_reduce(total)
        return total

    yield _make_team(members, add, "torch.distributed", device, nccl)
    distributed.destroy_process_group()


@contextmanager
def training_team(max_ranks: int, device: torch.device, backend: str = "auto") -> Iterator[Team | None]:
    """Form a team of the first `max_ranks` ranks; the others get None and wait. Collective."""
    everyone = world()
    has_horovod = importlib.util.find_spec("horovod") is not None
    if backend == "horovod" and not has_horovod:
        raise BadInput('backend = "horovod", but Horovod is not installed; allowed here: "auto", "torch"')
    size = min(everyone.size, max_ranks)
    if size == 1:
        yield ALONE if everyone.is_root else None
    else:
        members = World(everyone.comm.Split(everyone.rank < size, everyone.rank))
        if everyone.rank >= size:
            yield None
        else:
            connect = _horovod if has_horovod and backend != "torch" else _torch_distributed
            # NCCL refuses two ranks on one GPU.
            with connect(members, device, has_own_gpu=compare_gpus(members, device)) as team:
                yield team
    everyone.barrier()
