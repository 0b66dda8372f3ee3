"""The package's calls of PyTorch's private functions. The import fails if one is missing."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

SavedTensorHooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

try:
    _c10d = torch._C._distributed_c10d
    _compile_context = torch._guards.CompileContext.try_get
    _graph_task_id = torch._C._current_graph_task_id
    _top_hooks = torch._C._autograd._top_saved_tensors_default_hooks
    _queue_callback = torch.autograd.Variable._execution_engine.queue_callback
    without_subclass_hooks = torch._C.DisableTorchFunctionSubclass
    _version = torch._C.TensorBase._version.__get__  # type: ignore[attr-defined]
except AttributeError as error:
    raise ImportError(
        "shardopt is tested with PyTorch 2.11 to 2.16, "
        f"and {torch.__version__} lacks a call that it needs: {error}"
    ) from error


def gloo_backend(group: dist.ProcessGroup) -> Any:
    """Collective. One of our own, which outlasts `destroy_process_group`."""
    store = _c10d.PrefixStore("shardopt/", group.get_group_store())
    return _c10d.ProcessGroupGloo(store, group.rank(), group.size())


def is_compiling() -> bool:
    """In PyTorch 2.11 the public call is False while the compiler inspects its inputs."""
    return torch.compiler.is_compiling() or _compile_context() is not None


def is_in_backward() -> bool:
    return bool(_graph_task_id() != -1)


def after_backward(callback: Callable[[], None]) -> None:
    """It is not called if the backward pass raises."""
    _queue_callback(callback)


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """The innermost pair, such as that of a checkpoint."""
    hooks: SavedTensorHooks | None = _top_hooks(False)
    return hooks


def version(tensor: torch.Tensor) -> int:
    """Grows with each write in place."""
    return int(_version(tensor))


def own_parameters(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """With each name of a tensor that the module has twice."""
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Keeps a scheduler from warning that its optimizer never stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
