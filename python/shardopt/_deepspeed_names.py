"""The package `deepspeed`, as a launched script sees it.

Any other name can be imported, since scripts import much that they do not use. Calling one raises.
"""

import argparse
import contextlib
import functools
import importlib
import logging
import operator
import os
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import from_dlpack

from shardopt import _job, _launch
from shardopt._deepspeed_engine import DeepSpeedEngine, initialize
from shardopt._model import owner_of
from shardopt._native import UsageError
from shardopt._parameter import param_of
from shardopt._settings import ConfigSource
from shardopt._stand_ins import DEEPSPEED_VERSION
from shardopt._tensor import ShardedTensor


def init_distributed(
    *_: Any, timeout: Any = None, distributed_port: int = 29500, **__: Any
) -> None:
    os.environ.setdefault("MASTER_PORT", str(distributed_port))
    _job.ranks(timeout and timeout.total_seconds())
    _launch.select_device(None, [])
    if not dist.is_initialized():  # Even one rank may call PyTorch's collectives.
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(store=store, rank=0, world_size=1)


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--deepspeed", action="store_true")
    parser.add_argument("--deepspeed_config", help="a DeepSpeed JSON file")
    return parser


@contextlib.contextmanager
def zero_init(
    *_: Any,
    config_dict_or_path: ConfigSource | None = None,
    config: ConfigSource | None = None,
    enabled: bool = True,
    **__: Any,
) -> Iterator[None]:
    """`from_pretrained` loads into shards within it. Other models are whole until `initialize`."""
    source = config_dict_or_path or config or {"zero_optimization": {"stage": 3}}
    with _job.loading_as(source) if enabled else contextlib.nullcontext():
        yield


class GatheredParameters:
    """Parameters are always readable, so it only keeps what `modifier_rank` has written."""

    def __init__(
        self,
        params: Iterable[torch.Tensor] | torch.Tensor,
        modifier_rank: int | None = None,
        fwd_module: Any = None,
        enabled: bool = True,
    ) -> None:
        tensors = [params] if isinstance(params, torch.Tensor) else params
        self._tensors = list(tensors) if enabled and modifier_rank is not None else []
        self._rank = modifier_rank or 0

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: type[BaseException] | None, *_: Any) -> None:
        for tensor in self._tensors if error is None else ():
            if (param := param_of(tensor)) is not None:
                param.weight.follow(self._rank)
            elif dist.is_initialized():
                values = [tensor.detach().cpu()]
                dist.broadcast_object_list(values, self._rank)
                tensor.detach().copy_(values[0])


def _whole(tensor: torch.Tensor | None) -> torch.Tensor | None:
    tensor = None if tensor is None else tensor.detach()
    whole = tensor.whole() if isinstance(tensor, ShardedTensor) else tensor
    return None if whole is None else whole.float()


def safe_get_full_fp32_param(tensor: nn.Parameter) -> torch.Tensor | None:
    if (param := param_of(tensor)) is None or param.dtype == torch.float32:
        return _whole(tensor)
    return from_dlpack(param.engine.native.master_weight(param.index)).to(tensor.device)


def safe_get_full_optimizer_state(
    tensor: nn.Parameter, optim_state_key: str
) -> torch.Tensor | None:
    optimizer = _job.optimizer_of(owner_of(tensor))
    return optimizer.moment(tensor, optim_state_key).to(tensor.device) if optimizer else None


def safe_set_full_fp32_param(tensor: nn.Parameter, value: torch.Tensor) -> None:
    if (owner := owner_of(tensor)) is not None:
        owner.set_weight(owner.find(tensor), value)


def _adam(params: Any, lr: float, decoupled: bool, corrects: bool, **rest: Any) -> Any:
    if not corrects:
        raise UsageError("bias_correction must be True. Or name the optimizer in the config")
    return (torch.optim.AdamW if decoupled else torch.optim.Adam)(params, lr, **rest)


class FusedAdam:
    """It gives PyTorch's optimizer of the same formula, which our kernels then run."""

    def __new__(
        cls,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> Any:
        numbers = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        return _adam(params, lr, adam_w_mode, bias_correction, **numbers)


class DeepSpeedCPUAdam:
    def __new__(
        cls,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> Any:
        numbers = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        return _adam(model_params, lr, adamw_mode, bias_correction, **numbers)


class _Device:
    """What `get_accelerator` gives. The rest of its calls are those of `torch.cuda`."""

    def device_name(self, device_index: int | None = None) -> str:
        if not torch.cuda.is_available():
            return "cpu"
        return "cuda" if device_index is None else f"cuda:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(torch.cuda.current_device() if torch.cuda.is_available() else None)

    def communication_backend_name(self) -> str:
        return "nccl" if torch.cuda.is_available() else "gloo"

    def __getattr__(self, name: str) -> Any:
        use_cpu = not torch.cuda.is_available() and hasattr(torch.cpu, name)
        return getattr(torch.cpu if use_cpu else torch.cuda, name)


_logger = logging.getLogger("DeepSpeed")


def log_dist(message: str, ranks: list[int] | None = None, level: int = logging.INFO) -> None:
    if not dist.is_initialized() or {-1, dist.get_rank()} & set(ranks or ()):
        _logger.log(level, message)


def _checkpoint(function: Any, *args: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=True)


def _set_attribute(module: nn.Module, path: str, value: Any) -> None:
    parent, _, name = path.rpartition(".")
    setattr(module.get_submodule(parent), name, value)


def _hint(*_: Any, **__: Any) -> None:
    """For the calls that tell DeepSpeed's stage 3 what ours finds by itself."""


_ZERO = {
    "Init": zero_init,
    "GatheredParameters": GatheredParameters,
    "register_external_parameter": _hint,
}
_LOGGING = {"logger": _logger, "log_dist": log_dist}
_CHECKPOINTING = {"checkpoint": _checkpoint, "configure": _hint, "is_configured": lambda: True}
_ADAM = {"FusedAdam": FusedAdam, "DeepSpeedCPUAdam": DeepSpeedCPUAdam}
_MODULES: dict[str, dict[str, Any]] = {
    "": {
        "__version__": DEEPSPEED_VERSION,
        "initialize": initialize,
        "init_distributed": init_distributed,
        "add_config_arguments": add_config_arguments,
        "DeepSpeedEngine": DeepSpeedEngine,
        "get_accelerator": _Device,
        **_LOGGING,
    },
    ".accelerator": {"get_accelerator": _Device},
    ".checkpointing": _CHECKPOINTING,
    ".comm": {
        **{name: each for name, each in vars(dist).items() if not name.startswith("_")},
        "init_distributed": init_distributed,
        "get_local_rank": lambda: int(os.environ.get("LOCAL_RANK", 0)),
    },
    ".compression": {},
    ".compression.helper": {
        "recursive_getattr": lambda module, path: operator.attrgetter(path)(module),
        "recursive_setattr": _set_attribute,
    },
    ".ops": {},
    ".ops.adam": _ADAM,
    ".ops.adam.cpu_adam": _ADAM,
    ".ops.adam.fused_adam": _ADAM,
    ".runtime": {},
    ".runtime.engine": {"DeepSpeedEngine": DeepSpeedEngine},
    ".runtime.zero": _ZERO,
    ".runtime.zero.partition_parameters": _ZERO,
    ".utils": {
        "safe_get_full_fp32_param": safe_get_full_fp32_param,
        "safe_get_full_grad": lambda tensor: _whole(tensor.grad),
        "safe_get_full_optimizer_state": safe_get_full_optimizer_state,
        "safe_set_full_fp32_param": safe_set_full_fp32_param,
        "set_z3_leaf_modules": _hint,
        **_LOGGING,
    },
    ".utils.logging": _LOGGING,
    ".zero": _ZERO,
}


class _Missing(type):
    """Of a class that stands for a name which we lack. Nothing is an instance of one."""

    def __getattr__(cls, name: str) -> Any:
        return _find(cls.__name__, name)

    def __call__(cls, *_: Any, **__: Any) -> Any:
        name = next(each for each in cls.__mro__ if each.__bases__ == (object,)).__name__
        raise UsageError(f"shardopt has no {name}. docs/integrations.md lists its calls")


@functools.cache
def _find(owner: str, name: str) -> Any:
    path = f"{owner}.{name}"
    if name.startswith("_"):
        raise AttributeError(f"shardopt has no {path}")
    is_module = path.removeprefix("deepspeed") in _MODULES
    return importlib.import_module(path) if is_module else _Missing(path, (), {})


def fill(module: ModuleType) -> None:
    vars(module).update(_MODULES.get(module.__name__.removeprefix("deepspeed"), {}))
    vars(module)["__getattr__"] = functools.partial(_find, module.__name__)
