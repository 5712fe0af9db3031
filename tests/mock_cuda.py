"""A mock GPU: the CPU's arithmetic under CUDA's rules, in every thread and in backward passes.

A tensor is on the mock GPU if its storage is marked. What CUDA would refuse raises `CudaRuleError`. The mock knows
nothing of speed, of streams or of a GPU's rounding.
"""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

GPU = torch.device("cuda", 0)
ATTRIBUTES_ON_GPU = {"device": GPU, "is_cuda": True, "is_cpu": False}
NO_ARITHMETIC = {"__set__", "device", "_parse_to", "_has_compatible_shallow_copy_type", "backward", "grad", "copy_"}
LIKE_FIRST_ARGUMENT = {"expand_as", "view_as", "reshape_as", "new_tensor", "tensor_split"}
HOST_ONLY = {"numpy", "__array__", "pin_memory", "histogram", "histogramdd"}
MATRIX_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm"}


class CudaRuleError(RuntimeError):
    """What a real GPU would have refused, or hung on."""


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "on_mock_gpu")


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def marked(result):
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in(result):
            tensor.untyped_storage().on_mock_gpu = True
    return result


def placed(result, gpu, inputs):
    """A result on the GPU or the host. Memory is never shared between the two."""
    if isinstance(result, torch.Tensor) and on_gpu(result) != gpu:
        storage = result.untyped_storage()
        if not storage.resizable() or any(storage is tensor.untyped_storage() for tensor in inputs):
            result = result.clone()
        vars(result.untyped_storage()).pop("on_mock_gpu", None)  # a backward pass marks every copy
    return marked(result) if gpu else result


def moved(function, name, tensor, *arguments, **options):
    """`to`, `cpu`, `cuda` and `type_as`."""
    if name in ("cpu", "cuda"):
        function, arguments, options = torch.Tensor.to, [name], {}
    gpu, arguments = on_gpu(tensor), list(arguments)
    if options.get("device") is not None:
        arguments.insert(0, options.pop("device"))
    if arguments and isinstance(arguments[0], torch.Tensor):
        gpu = on_gpu(arguments[0])
    elif arguments and isinstance(arguments[0], str | torch.device):
        gpu, arguments[0] = torch.device(arguments[0]).type == "cuda", "cpu"
    result = placed(function(tensor, *arguments, **options), gpu, [tensor])
    if result.requires_grad and on_gpu(tensor) != gpu:
        result.register_hook(lambda gradient: placed(gradient, not gpu, [gradient]))
    return result


def check_indexing(target, index, value=None):
    indices = tensors_in(index)
    if not on_gpu(target) and any(on_gpu(tensor) and tensor.ndim for tensor in indices):
        raise CudaRuleError("a tensor on the host is indexed by one on the GPU")
    scatters = any(tensor.ndim for tensor in indices) and isinstance(value, torch.Tensor) and value.ndim
    if scatters and on_gpu(value) != on_gpu(target):
        raise CudaRuleError("values are put at indices of a tensor on another device")


def check_call_on_gpu(name, tensors, options):
    if name in HOST_ONLY:
        raise CudaRuleError(f"{name} takes no tensor on the GPU")
    if any(tensor.ndim and not on_gpu(tensor) for tensor in tensors):
        raise CudaRuleError(f"{name} mixes tensors on the GPU and on the host")
    if name.endswith("_") and not name.startswith("_") and tensors and not on_gpu(tensors[0]):
        raise CudaRuleError(f"{name} writes the GPU's values into a scalar on the host")
    if options.get("generator") is not None:
        raise CudaRuleError(f"{name} draws on the GPU from a generator of the host")
    if name in MATRIX_PRODUCTS and not (tensors[0].is_floating_point() or tensors[0].is_complex()):
        raise CudaRuleError("CUDA has no matrix product of integers")
    if name == "linalg_lstsq" and options.get("driver") not in (None, "gels"):
        raise CudaRuleError("CUDA has no driver for lstsq but gels")


class DeviceRules(TorchFunctionMode):
    """Follows each call from Python, and keeps track of which tensors are on the GPU."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), getattr(function, "__name__", "").removesuffix(".default")
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in ATTRIBUTES_ON_GPU and on_gpu(arguments[0]):
                return ATTRIBUTES_ON_GPU[attribute]
            return function(*arguments)
        if name in NO_ARITHMETIC:
            return function(*arguments, **options)
        if name in ("to", "cpu", "cuda", "type_as"):
            return moved(function, name, *arguments, **options)
        options.pop("pin_memory", None)
        tensors = tensors_in([*arguments, *options.values()])
        gpu = any(map(on_gpu, tensors))
        if options.get("device") is not None:
            gpu, options["device"] = torch.device(options["device"]).type == "cuda", "cpu"
            if gpu:
                check_call_on_gpu(name, [], options)
        elif name in ("__getitem__", "__setitem__"):
            check_indexing(*arguments)
            gpu = on_gpu(arguments[0])
        elif name in LIKE_FIRST_ARGUMENT:
            gpu = on_gpu(arguments[0])
        elif gpu:
            check_call_on_gpu(name, tensors, options)
        else:
            return function(*arguments, **options)
        return placed(function(*arguments, **options), gpu, tensors)


class BackwardRules(TorchDispatchMode):
    """Follows the kernels of a backward pass, which Python does not call."""

    def __torch_dispatch__(self, kernel, types, arguments=(), options=None):
        with torch._C.DisableTorchFunction():
            result = kernel(*arguments, **(options or {}))
        if not any(map(on_gpu, tensors_in(arguments))):
            return result
        if kernel is torch.ops.aten.native_batch_norm_backward.default and any(a is None for a in arguments[5:7]):
            raise CudaRuleError("batch normalisation's backward kernel needs a saved mean and 1/σ")
        return marked(result)


@contextlib.contextmanager
def mock_gpu(uuid="first", free_bytes=80 * 10**9):
    """Within the block, torch finds one GPU, with index 0."""
    import torch._dynamo  # optimisers import it, and it would take the mock for a real GPU

    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "get_device_properties": SimpleNamespace(uuid=uuid),
        "mem_get_info": (free_bytes, free_bytes),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "max_memory_allocated": 0,
        "get_rng_state": None,
        "set_rng_state": None,
    }
    autocast, backward = torch.autocast, torch.autograd._engine_run_backward

    def backward_from_gpu(outputs, gradients, *arguments, **options):
        marked([g for output, g in zip(outputs, gradients) if any(map(on_gpu, tensors_in(output)))])
        with DeviceRules(), BackwardRules():
            return backward(outputs, gradients, *arguments, **options)

    def run_thread(thread, run=threading.Thread.run):
        with DeviceRules():
            run(thread)

    with pytest.MonkeyPatch.context() as patch, DeviceRules():
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)  # a CUDA build would ask its driver
        patch.setattr(torch.cuda, "default_generators", (torch.default_generator,))
        # oneDNN's bfloat16 convolutions read unset memory when their inputs are tiny.
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        patch.setattr(torch, "autocast", lambda _, *arguments, **options: autocast("cpu", *arguments, **options))
        patch.setattr(torch.autograd, "_engine_run_backward", backward_from_gpu)
        patch.setattr(threading.Thread, "run", run_thread)
        yield


@contextlib.contextmanager
def mock_collectives(has_nccl):
    """Horovod and torch.distributed, as built with or without NCCL, for ranks that each have a mock GPU."""
    import horovod.torch as hvd
    import torch.distributed as distributed

    from hpc.ranks import world

    gpus = world().gather(torch.cuda.get_device_properties(0).uuid)
    allreduce, start_group = hvd.allreduce, distributed.init_process_group

    def require_nccl():
        if not has_nccl or len(set(gpus)) < len(gpus):
            raise CudaRuleError("a sum on GPUs needs NCCL, and a GPU for each rank")

    def checked_allreduce(tensor, **options):
        if on_gpu(tensor):
            require_nccl()
        return allreduce(tensor.cpu(), **options).to(tensor.device)

    def checked_start(backend, **options):
        if backend == "nccl":
            require_nccl()
        start_group("gloo", **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hvd, "nccl_built", lambda: has_nccl)
        patch.setattr(hvd, "allreduce", checked_allreduce)
        patch.setattr(distributed, "is_nccl_available", lambda: has_nccl)
        patch.setattr(distributed, "init_process_group", checked_start)
        yield


def any_gpu():
    """The real GPU where there is one, and otherwise the mock."""
    return contextlib.nullcontext() if torch.cuda.is_available() else mock_gpu()
