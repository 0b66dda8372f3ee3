"""The C++ engine, and what must happen between a touch of its shards and its next call."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, ClassVar

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardopt import _native
from shardopt._settings import Settings
from shardopt._torch_private import current_stream, plain_tensors

if TYPE_CHECKING:
    from shardopt._sources import Owned, Source


class Engine:
    """It outlasts `native`, which is replaced when the model is laid out again."""

    #: True within any optimizer's `step`, where every rank computes the same. New tensors are then
    #: sharded, and written weights are published together.
    is_updating = False
    #: True within an operator or a pass that the other ranks have not come to.
    is_alone = False
    _unpublished: ClassVar[dict["Engine", None]] = {}
    _counts: ClassVar[Counter[_native.Ranks]] = Counter()

    def __init__(self, ranks: _native.Ranks, settings: Settings, device: torch.device) -> None:
        self.ranks = ranks
        self.stage = settings.stage
        self.is_quantizing = settings.options.gather != "exact"
        self.device = device
        Engine._counts[ranks] += 1
        #: The same on all ranks.
        self.number = Engine._counts[ranks]
        #: Grows whenever the engine changes weights or state.
        self.version = 0
        self.shows_ema = False
        self.free_leases = 0
        #: Whole copies whose memory a user has, with their checksums at that time.
        self.exposed: dict[Source, tuple[torch.Tensor, int]] = {}
        #: Copies of this rank's shards, which a checkpoint of PyTorch's is loaded into.
        self.staged: dict[Source, torch.Tensor] = {}
        #: Weights and moments of which this rank has a private copy.
        self.written_alone: dict[Source, None] = {}
        #: The clones that other ranks can read, and the names of those that are no longer in use.
        self.clones: weakref.WeakSet[Owned] = weakref.WeakSet()
        self.dropped_clones: list[str] = []
        self.clones_made = 0
        #: Whether no rank has work under way. Only what all ranks do may change it.
        self._is_idle = False
        self._written: set[int] = set()
        self._gpu = device.index if device.type == "cuda" else None
        self._stream: int | None = None
        #: By unit, the backward leases of this step, and of the last.
        self._contributions: Counter[int] = Counter()
        self._last_contributions: Counter[int] = Counter()

    @property
    def native(self) -> _native.Optimizer:
        self.follow_stream()
        return self._current

    def bind(self, native: _native.Optimizer) -> None:
        self._current, self._stream = native, None

    def unbind(self) -> None:
        del self._current

    @property
    def stream(self) -> int:
        return 0 if self._gpu is None else int(current_stream(self._gpu))

    def follow_stream(self) -> None:
        """Before a use of a lease. PyTorch's current stream then waits for the last one."""
        if (stream := self.stream) != self._stream:
            if stream and torch.cuda.is_current_stream_capturing():
                raise _native.UsageError("a CUDA graph cannot capture a sharded model's transfers")
            self._current.set_stream(stream)
            self._stream = stream

    @property
    def has_collective_leases(self) -> bool:
        """For a forward pass."""
        return self.ranks.size > 1 and (self.stage == 3 or self.shows_ema)

    def open(self, unit: int, backward: bool = False) -> _native.Lease:
        self.publish()
        ema = self.shows_ema and not backward
        self._is_idle &= self.stage < 3 and not ema
        self._contributions[unit] += backward
        # A guess, which from stage 2 on may be wrong.
        last = self.stage >= 2 and self._contributions[unit] == self._last_contributions[unit]
        lease = self.native.open(unit, backward, backward and last, ema)
        self.free_leases -= 1
        return lease

    def close(self, lease: _native.Lease, abandoned: bool = False) -> None:
        self.free_leases += 1
        self.follow_stream()
        lease.close(abandoned)

    def meet(self, call: str, subject: str, patience: float | None = None) -> bool:
        """Whether all ranks come to this call. Otherwise each that comes must make it alone."""
        if Engine.is_alone or not self.ranks.meet(call, f"{subject} of {self.number}", patience):
            return False
        self.end_loans()
        return True

    def end_loans(self) -> None:
        """For a moment at which no rank reads alone."""
        while self.dropped_clones:
            self.native.end_loan(self.dropped_clones.pop())

    @staticmethod
    @contextlib.contextmanager
    def alone() -> Iterator[None]:
        was, Engine.is_alone = Engine.is_alone, True
        try:
            yield
        finally:
            Engine.is_alone = was

    def wait(self, name: str) -> None:
        """Collective. Before the shard of `name` is read or written."""
        if not self._is_idle:
            self.ranks.announce("use", name)
            self.native.synchronize()
            self._is_idle = True

    def begin_write(self, name: str) -> None:
        """Collective. A rank that reads alone must have finished before a shard changes."""
        self.ranks.announce("write", name)
        if self not in Engine._unpublished:
            self.ranks.barrier("write")
        if Engine.is_updating:
            Engine._unpublished[self] = None

    def end_write(self) -> None:
        """Collective. For a write that `publish` does not follow."""
        if not Engine.is_updating:
            self.native.synchronize()

    def note_written(self, param: int) -> None:
        self._written.add(param)
        if Engine.is_updating:
            Engine._unpublished[self] = None
        else:
            self.publish()

    def publish(self) -> None:
        """Collective if masters have been written."""
        if self._written:
            written, self._written = sorted(self._written), set()
            self.native.publish(written)

    def flush(self) -> None:
        """Gives the engine all that users have written."""
        for source in [*self.staged, *self.exposed]:
            source.take_exposed()
            self.exposed.pop(source, None)
        self.publish()

    def commit(self) -> None:
        """Collective if this rank has written alone. All ranks must then have written the same."""
        for source in list(self.written_alone):
            source.commit()

    def note_step(self) -> None:
        self._last_contributions, self._contributions = self._contributions, Counter()

    def note_changed(self) -> None:
        self.version += 1
        self._is_idle = False

    @staticmethod
    def begin_update(*_: object) -> None:
        Engine.is_updating = True

    @staticmethod
    def end_update(*_: object) -> None:
        Engine.is_updating = False
        engines, Engine._unpublished = Engine._unpublished, {}
        for engine in engines:
            engine.publish()


register_optimizer_step_pre_hook(Engine.begin_update)
register_optimizer_step_post_hook(Engine.end_update)


def gather(ranks: _native.Ranks, call: str, name: str, whole: torch.Tensor, own: slice) -> None:
    """Collective. Fills in the other ranks' parts of a flat tensor on the CPU."""
    width = whole.element_size()
    ranks.gather(call, name, whole.view(torch.uint8), width * own.start, width * own.stop)


def all_values(ranks: _native.Ranks, call: str, name: str, mine: torch.Tensor) -> torch.Tensor:
    """Collective. Each rank's tensor, stacked on the CPU."""
    with plain_tensors():
        values = mine.cpu().expand(ranks.size, *mine.shape).contiguous()
        if ranks.size > 1 and mine.numel() > 0:
            own = slice(ranks.rank * mine.numel(), (ranks.rank + 1) * mine.numel())
            gather(ranks, call, name, values.view(-1), own)
        return values


def on_any_rank(ranks: _native.Ranks, call: str, flags: Iterable[object]) -> list[bool]:
    """Collective. For each flag, whether it is true on some rank."""
    mine = [bool(each) for each in flags]
    if ranks.size == 1:
        return mine
    with plain_tensors():
        return all_values(ranks, call, "", torch.tensor(mine, device="cpu")).any(0).tolist()


def checksum(tensor: torch.Tensor) -> int:
    """It also notices a write through `.data` or a pointer, which PyTorch does not count."""
    with plain_tensors():
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        whole_rows = len(data) - len(data) % 4096
        sums = [data[whole_rows:].long()]
        if whole_rows:
            aligned = data[:whole_rows].clone() if data.storage_offset() % 8 else data[:whole_rows]
            table = aligned.view(torch.int64).view(-1, 512)
            sums += [table.sum(0), table.sum(1)]
        return hash(tuple(torch.cat(sums).tolist()))
