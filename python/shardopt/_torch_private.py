"""The package's uses of PyTorch's private names. The import fails if one is missing."""

import contextlib
import ctypes
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

try:
    from torch._dynamo.eval_frame import OptimizedModule, skip_code
    from torch._functorch._aot_autograd.utils import call_func_at_runtime_with_args
    from torch.utils import _foreach_utils
    from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

    aten: Any = torch.ops.aten
    _Operator, _Overloads = torch._ops.OpOverload, torch._ops.OpOverloadPacket
    no_torch_function = torch._C._disabled_torch_function_impl
    without_subclass_hooks = torch._C.DisableTorchFunctionSubclass
    is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
    #: The running backward pass, or -1.
    backward_task: Callable[[], int] = torch._C._current_graph_task_id
    #: False in `autograd.grad`, and with `inputs`.
    is_full_backward: Callable[[], bool] = torch.autograd._is_checkpoint_valid
    #: It is not called if the backward pass raises.
    after_backward = torch.autograd.Variable._execution_engine.queue_callback

    #: The number of the next autograd node that this thread makes.
    next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr

    #: The handle of a GPU's current stream. A build for CPUs lacks it.
    current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

    _c10d = torch._C._distributed_c10d
    _compile_context = torch._guards.CompileContext.try_get
    _functorch: Any = torch._C._functorch
    _without_transforms = torch._C._DisableFuncTorch
    _storage_at: Any = torch._C._construct_storage_from_data_pointer
    _forbid_access = torch._C._set_storage_data_ptr_access_error_msg
    _version = torch._C.TensorBase._version.__get__  # type: ignore[attr-defined]
    _foreach_types = _foreach_utils._foreach_supported_types
except (AttributeError, ImportError) as error:
    raise ImportError(
        "shardopt is tested with PyTorch 2.11 to 2.16, "
        f"and {torch.__version__} lacks a call that it needs: {error}"
    ) from error

__all__ = ["tree_flatten", "tree_leaves", "tree_map_only"]


def gloo_backend(group: dist.ProcessGroup) -> Any:
    """Collective. One of our own, which outlasts `destroy_process_group`."""
    store = _c10d.PrefixStore("shardopt/", group.get_group_store())
    return _c10d.ProcessGroupGloo(store, group.rank(), group.size())


def users_gloo_backend() -> Any:
    """The default group's. It raises RuntimeError if there is none."""
    backend = dist.distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))
    if not isinstance(backend, _c10d.ProcessGroupGloo):
        raise RuntimeError("the default group does not use Gloo")
    return backend


def has_used_nccl() -> bool:
    groups = dist.distributed_c10d._world.pg_map if dist.is_nccl_available() else ()
    gpu = torch.device("cuda")
    backends: Any = {each: each._get_backend(gpu) for each in groups if gpu in each._device_types}
    return any(
        group.bound_device_id is not None or backend._get_sequence_number_for_group() > 0
        for group, backend in backends.items()
        if backend.name().startswith("nccl")
    )


# Storages.


def empty_storage(size: int, device: torch.device) -> torch.UntypedStorage:
    """A storage of so many bytes, with no memory behind it."""
    storage: torch.UntypedStorage = _storage_at(0, device, size)
    return storage


def point_storage(storage: torch.UntypedStorage, address: int) -> None:
    """Gives an `empty_storage`, and so all its views, memory that it does not own."""
    if hasattr(storage, "_swap_data_ptr_"):
        if hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg"):
            torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
        storage._swap_data_ptr_(_storage_at(address, storage.device, storage.nbytes()))
        return
    ctypes.c_void_p.from_address(storage._cdata + _POINTER).value = address
    for flag in _ACCESS_FLAGS:
        ctypes.c_bool.from_address(storage._cdata + flag).value = False


def forbid_access(storage: torch.UntypedStorage, message: str) -> None:
    """Until `point_storage`, a kernel that reads the storage raises this."""
    _forbid_access(storage._cdata, message)


# PyTorch 2.11 has no call for that, so it is done to the fields of its c10::StorageImpl.
_POINTER, _ACCESS_FLAGS = 16, (59, 61)


def _has_those_fields() -> bool:
    probe = _storage_at(0x5A5A00, torch.device("cpu"), 1)
    flags = [ctypes.c_bool.from_address(probe._cdata + flag) for flag in _ACCESS_FLAGS]
    were_clear = not any(flags)
    forbid_access(probe, "")
    pointer = ctypes.c_void_p.from_address(probe._cdata + _POINTER)
    return pointer.value == 0x5A5A00 and were_clear and all(flags)


if not hasattr(torch.UntypedStorage, "_swap_data_ptr_") and not _has_those_fields():
    raise ImportError(f"this build of PyTorch {torch.__version__} has unknown storages. Use 2.12")


# Tensors.


def version(tensor: torch.Tensor) -> int:
    """Grows with each write in place."""
    return int(_version(tensor))


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def wrapper(
    kind: type[torch.Tensor], like: torch.Tensor, dtype: torch.dtype, device: torch.device
) -> Any:
    """A tensor of that class with the shape and strides of `like`, and no memory."""
    tensor = torch.Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=device
    )
    message = "shardopt: an extension asked for the memory of a sharded tensor. Pass its whole()"
    forbid_access(torch.Tensor.untyped_storage(tensor), message)
    return tensor


def has_own_memory(tensor: torch.Tensor) -> bool:
    """False for a subclass that only wraps other tensors."""
    return not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def is_dtensor(tensor: object) -> bool:
    """Without the import, which takes a second."""
    return hasattr(type(tensor), "_local_tensor")


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank has of a `DTensor`, unseen by autograd. Any other tensor is its own."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def set_local(tensor: torch.Tensor, local: torch.Tensor) -> None:
    tensor._local_tensor = local  # type: ignore[attr-defined]


def as_parameter(kind: type[nn.Parameter], values: torch.Tensor, requires_grad: bool) -> Any:
    """Without calling the constructor of a subclass."""
    return torch.Tensor._make_subclass(kind, values, requires_grad)


def allow_foreach(kind: type[torch.Tensor]) -> None:
    _foreach_types.append(kind)


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operator's schema marks as changed in place."""
    schema = operator._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    return [given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write]


def operators_of(function: Any) -> list[Any]:
    """If it is of `torch.ops`, the overloads that it may stand for."""
    if isinstance(function, _Overloads):
        return [getattr(function, each) for each in function.overloads()]
    return [function] if isinstance(function, _Operator) else []


def post_accumulate_hooks(tensor: torch.Tensor) -> int:
    return len(tensor._post_accumulate_grad_hooks or ())


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


def wait_for_collective(result: Any) -> None:
    """`result` is that of an operator of c10d's."""
    for each in tree_leaves(result):
        if isinstance(each, torch.ScriptObject):
            dist.Work.unbox(each).wait()


# torch.func and torch.compile.


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode AD or a tracer is at work."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def with_unwrapped(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensor, and what it is outside each enclosing transform of `torch.func`."""
    yield tensor
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
        yield tensor


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """For our own work, which neither autograd nor a transform of `torch.func` must see."""
    with _without_transforms(), torch.inference_mode(False), torch.no_grad():
        yield


def is_compiler_at_work() -> bool:
    """The public call is False while the compiler inspects its inputs."""
    return _compile_context() is not None


def is_in_compiled_graph() -> bool:
    """PyTorch keeps no flag for it, and calls `__torch_function__` again as the graph runs."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not call_func_at_runtime_with_args.__code__:
        frame = frame.f_back
    return frame is not None


def compile_only_inlined(function: Callable[..., Any]) -> None:
    """The compiler then traces the function as a part of its caller, and never by itself."""
    skip_code(function.__code__)


# Modules and optimizers.


def uncompiled(module: nn.Module) -> nn.Module:
    """What `torch.compile` was given, if it made this module."""
    return uncompiled(module._orig_mod) if isinstance(module, OptimizedModule) else module


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table, which has None for an absent one."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """With each name of a child that the module has twice."""
    for name, child in module._modules.items():
        if child is not None:
            yield name, uncompiled(child)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Keeps a scheduler from warning that its optimizer never stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def has_own_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it has hooks, or something but a scheduler has replaced its `step`."""
    is_replaced = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return is_replaced or bool(hooks)


def replace_step(optimizer: torch.optim.Optimizer, step: Any) -> None:
    step._wrapped_by_lr_sched = True  # Or a scheduler would take it for a bound method.
    optimizer.step = step  # type: ignore[method-assign]
