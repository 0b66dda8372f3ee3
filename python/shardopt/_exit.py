"""The end of a rank: it finishes its saves, and tells the others why it ends."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import sys
import traceback
import weakref
from types import TracebackType
from typing import TYPE_CHECKING

import torch.distributed as dist

from shardopt import _gloo, _native
from shardopt._torch_private import users_gloo_backend

if TYPE_CHECKING:
    from shardopt._engine import Engine

#: Those that may have a save under way.
engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()
hosts: list[_native.Ranks] = []


def watch() -> None:
    _watch(os.getpid())


@functools.cache
def _watch(owner: int) -> None:
    previous = sys.excepthook

    def on_exception(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        previous(kind, error, trace)
        if os.getpid() == owner:
            _tell(error)

    def on_exit() -> None:
        if os.getpid() == owner:  # And not a data loader's worker.
            _leave()

    def on_end_of_child() -> None:
        """multiprocessing calls no excepthook and no atexit, and runs this in a `finally`."""
        if (error := sys.exception()) is not None:
            cause = error.__context__ if isinstance(error, SystemExit) else error
            if cause is not None:
                _tell(cause)
        on_exit()
        if _native.has_lost_save():
            raise SystemExit(1)

    sys.excepthook = on_exception
    atexit.register(on_exit)
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, on_end_of_child, exitpriority=-100)


def _tell(error: BaseException) -> None:
    where = "".join(
        f" at {frame.filename}:{frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)[-1:]
    )
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    for ranks in hosts:
        ranks.fail(f"rank {ranks.rank} raised {cause}{where}")


def _leave() -> None:
    """A rank stays until the others end too, since one may yet save its shards."""
    for engine in list(engines):
        engine.native.finish_own_save()
    if not all([ranks.announce_departure(2) for ranks in hosts]) and dist.is_initialized():
        # One that waits for this rank in a collective of PyTorch's must still see it end.
        with contextlib.suppress(RuntimeError):
            _gloo.close(users_gloo_backend())
    for engine in list(engines):  # Another rank may need a gather that the last step began.
        engine.native.finish_on_device()
    while hosts:
        hosts.pop(0).leave()
