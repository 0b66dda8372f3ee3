"""The connections between the ranks' hosts. On one machine, they only lead to shared memory."""

import contextlib
import datetime
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.dlpack import from_dlpack

from shardopt import _native
from shardopt._torch_private import gloo_backend

#: The library keeps the timeout.
_FOREVER = datetime.timedelta(days=3650)


class GlooTransport:
    def __init__(self, group: dist.ProcessGroup) -> None:
        """Collective."""
        before = _sockets()
        self._gloo = gloo_backend(group)
        self._sockets = _sockets() - before
        os.register_at_fork(after_in_child=self._drop_sockets)

    def connect(self, timeout: float) -> _native.Ranks:
        gloo, shares = self._gloo, os.environ.get("SHARDOPT_SHARED_MEMORY") != "0"

        def send(to: int, data: Any) -> None:
            gloo.send([from_dlpack(data)], to, 0).wait(_FOREVER)

        def receive(source: int, data: Any) -> None:
            gloo.recv([from_dlpack(data)], source, 0).wait(_FOREVER)

        return _native.Ranks.connect(
            gloo.rank(), gloo.size(), send, receive, lambda: close(gloo), shares, timeout
        )

    def _drop_sockets(self) -> None:
        """A child that kept them open would hide its parent's death."""
        with open(os.devnull, "rb") as nothing:
            for descriptor, _ in self._sockets & _sockets():
                os.dup2(nothing.fileno(), descriptor)


def close(gloo: Any) -> None:
    """Ends all waits on it, here and on other ranks. Gloo does that only when one times out."""
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with contextlib.suppress(RuntimeError):
            unsent = gloo.recv([torch.empty(1, device="cpu")], peer, 2**31 - 1)
            unsent.wait(datetime.timedelta(milliseconds=1))


def _sockets() -> set[tuple[int, str]]:
    found = set()
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if (target := os.readlink(path)).startswith("socket:"):
                found.add((int(path.name), target))
    return found
