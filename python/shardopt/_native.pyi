"""The C++ engine. python/src has its source. Parameters, units and groups go by their index."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

version: str

class Error(RuntimeError): ...
class UsageError(Error): ...
class MemoryError(Error): ...
class DeviceError(Error): ...
class GroupError(Error): ...
class FileError(Error): ...
class DivergenceError(Error): ...

class Ranks:
    rank: int
    size: int
    @staticmethod
    def alone() -> Ranks: ...
    @staticmethod
    def connect(
        rank: int,
        size: int,
        send: Callable[[int, Any], None],
        receive: Callable[[int, Any], None],
        shared_memory: bool,
        /,
    ) -> Ranks: ...
    def on_gpu(self, index: int, stream: int, /) -> Ranks: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def barrier(self, call: str, /) -> None: ...
    def max(self, values: Sequence[float], /) -> list[float]: ...
    def together(self, call: str, error: str, /) -> str: ...
    def broadcast(self, call: str, given: bytes, /) -> bytes: ...
    def fail(self, why: str, /) -> None: ...
    def depart(self) -> None: ...

class Rule:
    @staticmethod
    def adam() -> Rule: ...
    @staticmethod
    def adam8bit() -> Rule: ...
    @staticmethod
    def lion() -> Rule: ...
    @staticmethod
    def sgd(momentum: float, nesterov: bool, /) -> Rule: ...
    @staticmethod
    def muon(momentum: float, nesterov: bool, steps: int, match_rms: bool, /) -> Rule: ...

def is_hidden_matrix(name: str, shape: Sequence[int], /) -> bool: ...

class ParamGroup:
    def __init__(
        self,
        rule: Rule,
        weight_decay: float,
        beta1: float | None = None,
        beta2: float | None = None,
        eps: float | None = None,
    ) -> None: ...

class AdamOptions:
    decoupled: bool
    bias_correction: bool

class Options:
    adam: AdamOptions
    max_grad_norm: float
    accumulation_steps: int
    loss_scale: Any
    ema: Any
    shard_size: int
    threads: int
    max_open_leases: int
    prefetch_depth: int
    def scheduled_rate(self, step: int, lr: float, is_muon: bool, /) -> float: ...

class Config:
    def __init__(
        self,
        path: os.PathLike[str] | str,
        overrides: dict[str, Any],
        fallbacks: dict[str, Any],
        ranks: int,
        /,
    ) -> None: ...
    def warnings(self) -> list[str]: ...
    def settings(self) -> dict[str, tuple[Any, bool, str]]: ...
    def options(self) -> Options: ...

class Lease:
    def address(self, param: int, of_gradient: bool, /) -> int: ...
    def tensor(self, param: int, of_gradient: bool, /) -> Any: ...
    def close(self, abandoned: bool, /) -> None: ...

class StepResult:
    applied: bool
    grad_norm: float
    loss_scale: float
    step: int
    non_finite: int | None

class Resumed:
    step: int
    folder: Path
    states: list[bytes]
    damaged: list[Path]
    missing: list[str]
    unused: list[str]

class LoadedWeights:
    missing: list[str]
    unused: list[str]
    resized: list[str]
    missing_buffers: list[str]

_Buffers = dict[str, tuple[str, list[int], bytes]]
_Path = os.PathLike[str] | str

class Optimizer:
    loss_scale: float
    step_count: int
    @staticmethod
    def make(
        ranks: Ranks,
        units: Sequence[str],
        params: Sequence[tuple[int, Sequence[str], Sequence[int], int | None, int, Sequence[int]]],
        groups: Mapping[int, ParamGroup],
        options: Options,
        stage: int,
        precision: str,
        offload: str,
        /,
    ) -> Optimizer: ...
    def open(self, unit: int, backward: bool, ema: bool, /) -> Lease: ...
    def step(
        self,
        rates: Sequence[float],
        weight: float | None,
        max_grad_norm: float | None,
        skip_above_norm: float | None,
        tensor_norms: bool,
        /,
    ) -> StepResult: ...
    def discard_gradients(self) -> None: ...
    def synchronize(self) -> None: ...
    def set_group(self, index: int, group: ParamGroup, /) -> None: ...
    def set_weight(self, param: int, values: Any, keep_ema: bool, /) -> None: ...
    def set_moment(self, param: int, name: str, values: Any, /) -> None: ...
    def set_update_count(self, param: int, count: int, /) -> None: ...
    def set_step_count(self, count: int, /) -> None: ...
    def master_weight(self, param: int, /) -> Any: ...
    def ema_weight(self, param: int, /) -> Any: ...
    def moment(self, param: int, name: str, /) -> Any: ...
    def moment_names(self, param: int, /) -> list[str]: ...
    def is_set(self, param: int, /) -> bool: ...
    def grad_norm(self, param: int, /) -> float: ...
    def weight_norm(self, param: int, /) -> float: ...
    def update_norm(self, param: int, /) -> float: ...
    def timings(self) -> tuple[float, float, float, float]: ...
    def memory(self) -> tuple[int, int, str]: ...
    def use_buffers(
        self, read: Callable[[], _Buffers], write: Callable[[_Buffers], None], /
    ) -> None: ...
    def save(
        self,
        folder: _Path,
        state: bytes,
        keep: int | None,
        keep_every: int | None,
        background: bool,
        frozen: bool,
        /,
    ) -> Path: ...
    def wait_for_save(self) -> None: ...
    def finish_own_save(self) -> None: ...
    def resume(
        self,
        folder: _Path,
        step: int | None,
        fall_back: bool,
        allow_missing: bool,
        skip: Sequence[str],
        /,
    ) -> Resumed | None: ...
    def load_weights(
        self,
        path: _Path,
        prefix: str,
        allow_missing: bool,
        rename: Callable[[str], str],
        allow_resize: bool,
        /,
    ) -> LoadedWeights: ...
    def export(
        self,
        path: _Path,
        prefix: str,
        trainable_only: bool,
        dtype: str,
        ema: bool,
        max_shard_bytes: int | None,
        /,
    ) -> None: ...
