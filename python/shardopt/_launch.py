"""Finds the other ranks."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

import torch
import torch.distributed as dist

from shardopt import _environment, _exit, _native
from shardopt._gloo import GlooTransport

T = TypeVar("T")

_hosts: dict[dist.ProcessGroup, _native.Ranks] = {}
_gpus: dict[tuple[_native.Ranks, int], _native.Ranks] = {}


def start_torch_distributed() -> None:
    """Unless the script has done so, or was started alone."""
    if dist.is_initialized():
        with contextlib.suppress(_native.UsageError):  # The script has found rank 0 its own way.
            _environment.follow_launcher()
        return
    _environment.follow_launcher()
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")


def select_device(
    given: torch.device | str | None, params: list[torch.nn.Parameter]
) -> torch.device:
    device = _default_device(params) if given is None else torch.device(given)
    if device.type == "cpu":
        return torch.device("cpu")  # accelerate's has an index, which tensors do not.
    if device.type == "cuda":
        if device.index is None:
            device = _own_gpu()
        torch.cuda.set_device(device)
    return device


def _default_device(params: list[torch.nn.Parameter]) -> torch.device:
    """The GPU that the model is on, or else this rank's, or else the CPU."""
    for param in params:
        if param.is_cuda:
            return param.device
    return _own_gpu() if torch.cuda.is_available() else torch.device("cpu")


def _own_gpu() -> torch.device:
    """GPU 0 is also current if the script never chose. A launcher may show each rank only one."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    return torch.device(
        "cuda", torch.cuda.current_device() or local_rank % torch.cuda.device_count()
    )


def host_ranks(group: dist.ProcessGroup | None, timeout: float) -> _native.Ranks:
    """Collective the first time. Optimizers share the result, so that their calls are compared."""
    _exit.watch()
    ranks = _native.Ranks.alone()
    ranks.set_timeout(timeout)  # It checks the value.
    _within(timeout, start_torch_distributed)
    if dist.is_initialized() and dist.get_world_size(group) > 1:
        members = group or dist.group.WORLD
        assert members is not None
        if members not in _hosts:
            transport = _within(timeout, lambda: GlooTransport(members))
            _hosts[members] = transport.connect(timeout)
            _exit.hosts.append(_hosts[members])
        ranks = _hosts[members]
        ranks.set_timeout(timeout)
    return ranks


def _within(timeout: float, set_up: Callable[[], T]) -> T:
    """PyTorch's set-up has timeouts of its own and ignores Ctrl-C, so a thread waits for it."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(set_up())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return result.result(min(timeout, threading.TIMEOUT_MAX))
    except TimeoutError:
        raise _native.GroupError(
            f"timeout: rank {os.environ.get('RANK') or dist.get_rank()} waited {timeout:g} s "
            "for the other ranks to start, and to call shard"
        ) from None
    except _native.Error:
        raise
    except RuntimeError as error:
        raise _native.GroupError(
            f"the ranks cannot connect: {error}. On several machines, check MASTER_ADDR, and set "
            "GLOO_SOCKET_IFNAME to the network interface that joins them"
        ) from error


def ranks_on(device: torch.device, host: _native.Ranks) -> _native.Ranks:
    if device.type == "cpu":
        return host
    if device.type != "cuda":
        raise _native.UsageError(f"the device is {device}, but must be the CPU or an NVIDIA GPU")
    if (key := (host, device.index)) not in _gpus:
        with together(host, "shard"):
            if host.size > 1 and not _environment.order_nccl():
                raise _native.UsageError(
                    "the script used NCCL before it imported shardopt, and their calls could "
                    f"deadlock. Import it first, or start with {_environment.NCCL_ORDER}=1"
                )
        _gpus[key] = host.on_gpu(device.index, functools.partial(_allocate, device))
    return _gpus[key]


def _allocate(device: torch.device, size: int) -> torch.Tensor | None:
    try:
        memory = torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return None
    torch.cuda.empty_cache()  # NCCL allocates next, and cannot use PyTorch's cache.
    return memory


@contextlib.contextmanager
def together(
    ranks: _native.Ranks, call: str, kind: type[Exception] = _native.UsageError
) -> Iterator[None]:
    """Collective. For local work that may fail on some ranks alone: all then raise."""
    try:
        yield
    except Exception as error:
        ranks.together(call, str(error) or repr(error))
        raise
    if message := ranks.together(call, ""):
        raise kind(message)
