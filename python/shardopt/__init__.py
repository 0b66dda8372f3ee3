"""ZeRO-style sharded training for PyTorch.

opt = shardopt.shard(model, stage=3, precision="bf16", lr=1e-4, max_grad_norm=1.0)
opt.backward(model(**batch).loss)
opt.step()
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardopt import _environment, _native
from shardopt._native import (
    DeviceError,
    DivergenceError,
    Error,
    FileError,
    GroupError,
    MemoryError,
    UsageError,
)

if TYPE_CHECKING:
    from shardopt._optimizer import Optimizer, Resumed
    from shardopt._shard import shard
    from shardopt._stepping import Memory, StepResult, Timings

_environment.order_nccl()

__version__ = _native.version
__all__ = [
    "DeviceError",
    "DivergenceError",
    "Error",
    "FileError",
    "GroupError",
    "Memory",
    "MemoryError",
    "Optimizer",
    "Resumed",
    "StepResult",
    "Timings",
    "UsageError",
    "shard",
]


def __getattr__(name: str) -> Any:
    """PyTorch is imported late, since a launched script may first set its environment."""
    if name in ("accelerate", "lightning", "transformers"):
        return importlib.import_module(f"shardopt.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'shardopt' has no attribute '{name}'")
    homes = {"shard": "_shard", "Optimizer": "_optimizer", "Resumed": "_optimizer"}
    return getattr(importlib.import_module(f"shardopt.{homes.get(name, '_stepping')}"), name)


def __dir__() -> list[str]:
    return __all__
