"""Where the values of a sharded tensor are. Each rank holds a run of its flat elements."""

import contextlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.utils.dlpack import from_dlpack

from shardopt._engine import Engine, all_values, checksum, gather
from shardopt._native import UsageError
from shardopt._torch_private import backward_task, plain_tensors

if TYPE_CHECKING:
    from shardopt._mesh import Slice
    from shardopt._params import Param


class Partition(NamedTuple):
    #: The elements of each shard, which all ranks know. There is one if each rank has all.
    sizes: tuple[int, ...]
    own: slice

    @staticmethod
    def replicated(size: int) -> "Partition":
        return Partition((size,), slice(0, size))

    @property
    def is_replicated(self) -> bool:
        return len(self.sizes) == 1


class Source(ABC):
    """All tensors here are flat, and on the engine's device.

    Shards change only when all ranks write. A rank that writes alone gets a private copy, as it has
    under DDP. That ends when it writes the old values back, or all ranks turn out to have the same.
    """

    #: Where its elements lie in a `DTensor`.
    cut: "Slice | None" = None

    def __init__(self, engine: Engine, name: str, dtype: torch.dtype) -> None:
        self.engine = engine
        self.name = name
        self.dtype = dtype
        self.writes = 0
        #: All elements, on the CPU.
        self.private: torch.Tensor | None = None
        self._private_sum = self._shared_sum = 0

    @property
    @abstractmethod
    def partition(self) -> Partition: ...

    @abstractmethod
    def local(self) -> torch.Tensor:
        """This rank's elements. They may be a copy."""

    @abstractmethod
    def store(self, local: torch.Tensor) -> None:
        """Takes the result of `local` back, once it has been written."""

    @property
    def size(self) -> int:
        return sum(self.partition.sizes)

    @property
    def version(self) -> tuple[int, int]:
        return self.engine.version, self.writes

    @property
    def is_at_hand(self) -> bool:
        """Whether `whole` needs no other rank."""
        return self.partition.is_replicated

    @property
    def is_lent(self) -> bool:
        """Whether a rank can now read the others' elements without them."""
        return False

    @property
    def is_local(self) -> bool:
        """Whether a write to it concerns no other rank."""
        return False

    @property
    def subject(self) -> str:
        """Ranks that meet for an operator give the same."""
        return self.name if self.private is None else f"{self.name} {self._private_sum}"

    def is_same(self, other: "Source") -> bool:
        return other is self

    def read_alone(self) -> torch.Tensor:
        raise NotImplementedError

    def whole(self) -> torch.Tensor:
        """Collective unless it is at hand or lent. The result must not be written."""
        if self.private is not None:
            return self.private.to(self.engine.device)
        if self.is_lent and not self.is_at_hand and not self.engine.meet("read", self.subject):
            return self.read_alone().view(-1).to(self.engine.device, self.dtype)
        return self._read_together()

    def _read_together(self) -> torch.Tensor:
        return self.gathered(self.local())

    def whole_copy(self) -> torch.Tensor:
        whole = self.whole()
        is_shared = self.is_at_hand or self.partition.is_replicated or whole is self.private
        return whole.clone() if is_shared else whole

    def gathered(self, local: torch.Tensor) -> torch.Tensor:
        partition = self.partition
        if partition.is_replicated:
            return local
        whole = torch.empty(self.size, dtype=local.dtype, device="cpu")
        whole[partition.own] = local
        gather(self.engine.ranks, "read", self.name, whole, partition.own)
        return whole.to(self.engine.device)

    @contextlib.contextmanager
    def writing(self, overwrites: bool = False) -> Iterator[torch.Tensor]:
        """Gives this rank's elements to change in place. With `overwrites`, none is read."""
        local = self.local()
        yield local
        self.store(local)
        self.writes += 1

    def assign(self, whole: torch.Tensor) -> None:
        self.keep_private(None)
        with self.writing(overwrites=True) as local:
            local.copy_(whole.reshape(-1)[self.partition.own])

    def assign_alone(self, whole: torch.Tensor) -> None:
        if self.private is None:
            self._shared_sum = checksum(self.whole())
        self._private_sum = checksum(whole)
        self.keep_private(None if self._private_sum == self._shared_sum else whole.cpu())
        self.writes += 1

    def keep_private(self, whole: torch.Tensor | None) -> None:
        self.private = whole

    def commit(self) -> None:
        """Collective if there is a private copy, which then goes into the shards."""
        if (whole := self.private) is None:
            return
        own = torch.tensor(self._private_sum, device="cpu")
        if len(all_values(self.engine.ranks, "write", self.name, own).unique()) > 1:
            raise UsageError(
                f"the ranks have written different values to '{self.name}', and it can hold only "
                "one. Write the same on all, or broadcast it"
            )
        with plain_tensors():
            self.assign(whole)

    def follow(self, rank: int) -> None:
        """Collective. Keeps what that rank has written alone, and drops what the others have."""
        ranks, has_written = self.engine.ranks, torch.tensor(self.private is not None, device="cpu")
        if all_values(ranks, "write", self.name, has_written)[rank]:
            is_own = ranks.rank == rank and self.private is not None
            whole = self.private if is_own else torch.empty(self.size, dtype=self.dtype)
            assert whole is not None
            gather(ranks, "write", self.name, whole, slice(0, self.size if is_own else 0))
            with plain_tensors():
                self.assign(whole)
        self.keep_private(None)

    def expose(self, whole: torch.Tensor) -> torch.Tensor:
        """For NumPy or a pointer. What is written there counts from the next use on."""
        if self in self.engine.exposed:
            whole = self.engine.exposed[self][0].copy_(whole)
        self.engine.exposed[self] = whole, checksum(whole)
        return whole

    def stage(self) -> None:
        """Collective. Copies this rank's elements, to be written back at the next use."""
        self.take_exposed()
        self.commit()
        self.engine.staged[self] = self.local().clone()

    def take_exposed(self) -> None:
        if (staged := self.engine.staged.pop(self, None)) is not None:
            with plain_tensors(), self.writing() as local:
                local.copy_(staged)
        if self in self.engine.exposed:
            whole, before = self.engine.exposed[self]
            if (now := checksum(whole)) != before:
                self.engine.exposed[self] = whole, now
                self.assign(whole)


class Owned(Source):
    """Elements that are not the engine's: a clone, or the state of a user's optimizer."""

    def __init__(self, like: Source, local: torch.Tensor) -> None:
        super().__init__(like.engine, like.name, local.dtype)
        self._partition, self.cut = like.partition, like.cut
        self._local = local
        #: Its name among the arrays that the engine lends.
        self.lent_as: str | None = None
        #: The same, for a clone. No checkpoint has those.
        self._loan: str | None = None

    @property
    def partition(self) -> Partition:
        return self._partition

    @property
    def version(self) -> tuple[int, int]:
        return 0, self.writes

    def local(self) -> torch.Tensor:
        return self._local

    def store(self, local: torch.Tensor) -> None:
        pass

    @property
    def is_lent(self) -> bool:
        return (self.lent_as or self._loan) is not None and not Engine.is_updating

    @property
    def is_local(self) -> bool:
        return self.partition.is_replicated

    def lend(self) -> None:
        """Collective. It stays lent after its last use here, until the ranks next meet."""
        self.engine.clones_made += 1
        self._loan = f"clone {self.engine.number}.{self.engine.clones_made}"
        self.lend_through(self.engine)
        self.engine.native.synchronize()

    def lend_through(self, engine: Engine) -> None:
        assert self._loan is not None
        self.engine = engine
        engine.clones.add(self)
        with plain_tensors():
            engine.native.lend_unsaved(self._loan, self._local.view(torch.uint8))
        weakref.finalize(self, engine.dropped_clones.append, self._loan)

    @property
    def subject(self) -> str:
        return f"{super().subject} ({self.lent_as or self._loan})"

    def read_alone(self) -> torch.Tensor:
        native, data, name = self.engine.native, bytearray(), self.lent_as or self._loan
        assert name is not None
        for shard in range(len(self.partition.sizes)):
            data += native.read_lent(native.owner_of(shard), name)
        if len(data) != self.size * self.dtype.itemsize:
            raise UsageError(
                f"this rank reads a tensor that all have computed from '{self.name}', but another "
                "has dropped its part. Keep it on all ranks, or compute it on this one alone"
            )
        return torch.frombuffer(data, dtype=self.dtype)

    @contextlib.contextmanager
    def writing(self, overwrites: bool = False) -> Iterator[torch.Tensor]:
        if self.is_lent:
            self.engine.begin_write(self.name)
        with super().writing() as local:
            yield local
        if self.is_lent:
            self.engine.end_write()

    def replicate(self, whole: torch.Tensor) -> None:
        """Collective. From now on the ranks may hold different values."""
        self._local, self._partition = whole, Partition.replicated(self.size)
        self.engine.clones.discard(self)
        self.engine.dropped_clones += [self._loan] if self._loan else []
        self.lent_as = self._loan = self.private = None
        self.writes += 1


class Slot(Source):
    """One of the engine's tensors for a parameter, such as "master" or "exp_avg"."""

    def __init__(self, param: "Param", slot: str, dtype: torch.dtype = torch.float32) -> None:
        name = param.name if slot == "master" else f"{slot} of {param.name}"
        super().__init__(param.engine, name, dtype)
        self.param, self.cut = param, param.cut
        self.slot = slot

    @property
    def partition(self) -> Partition:
        return self.param.partition

    @property
    def is_at_hand(self) -> bool:
        return self.engine.ranks.size == 1

    @property
    def is_lent(self) -> bool:
        """Not where all ranks are known to be at work together, which spares the meeting."""
        passes = self.param.passes
        is_between = not (Engine.is_updating or passes.is_running or backward_task() != -1)
        return (is_between or Engine.is_alone) and self.slot != "gradient"

    def keep_private(self, whole: torch.Tensor | None) -> None:
        self.private = whole
        self.engine.written_alone.pop(self, None)
        if whole is not None:
            self.engine.written_alone[self] = None

    def read_alone(self) -> torch.Tensor:
        native, index = self.engine.native, self.param.index
        read = {"master": native.master_weight, "ema": native.ema_weight}.get(self.slot)
        return from_dlpack(read(index) if read else native.moment(index, self.slot))

    def stored(self) -> torch.Tensor:
        """This rank's elements, in the type and the memory that the engine has them in."""
        self.engine.wait(self.name)
        return self._read()

    def _read(self) -> torch.Tensor:
        view = self.param.shard_view(self.slot)
        if view is None:
            own = self.param.partition.own
            view = torch.empty(own.stop - own.start, dtype=torch.float32, device="cpu")
            self.engine.native.read_shard(self.param.index, self.slot, view)
        return view

    def local(self) -> torch.Tensor:
        return self.stored().to(self.engine.device, self.dtype)

    def store(self, local: torch.Tensor) -> None:
        view = self.param.shard_view(self.slot)
        if view is None:
            self.engine.native.write_shard(self.param.index, self.slot, local.cpu().float())
        elif view.data_ptr() != local.data_ptr():
            view.copy_(local)

    @contextlib.contextmanager
    def writing(self, overwrites: bool = False) -> Iterator[torch.Tensor]:
        if self.slot == "gradient":
            self.engine.ranks.announce("write", self.name)
        else:
            self.engine.begin_write(self.name)
        with super().writing() as local:
            yield local
        if self.is_lent:
            self.engine.end_write()


class Weight(Slot):
    """A parameter's values. In `gathered` they are those of its stand-in."""

    def __init__(self, param: "Param") -> None:
        super().__init__(param, "master", param.dtype)

    @property
    def partition(self) -> Partition:
        if self.param.stand_in is not None:
            return Partition.replicated(self.param.shape.numel())
        return self.param.partition

    @property
    def is_at_hand(self) -> bool:
        if self.partition.is_replicated:
            return True
        is_whole = self.engine.stage < 3 and not self.engine.shows_ema
        return not self.param.is_rounded and (is_whole or self.param.unit.is_open)

    @property
    def is_lent(self) -> bool:
        """The first values of a model that is too large for a rank must go into its shards."""
        param = self.param
        return super().is_lent and param.index >= 0 and self.engine.native.is_set(param.index)

    @property
    def is_local(self) -> bool:
        return self.param.stand_in is not None

    def assign_alone(self, whole: torch.Tensor) -> None:
        self._require_writable()
        super().assign_alone(whole)
        if self.param.unit.is_open:
            self.param.show_copy(whole)
        torch.clear_autocast_cache()

    def _require_writable(self) -> None:
        if self.engine.shows_ema:
            raise UsageError(f"'{self.name}' cannot be written while it shows the moving average")

    def local(self) -> torch.Tensor:
        param = self.param
        if param.stand_in is not None:
            return param.stand_in.detach().to(self.engine.device, self.dtype).view(-1)
        param.require_set()
        if self.engine.shows_ema and param.is_trained:
            return Slot(param, "ema", self.dtype).local()
        return super().local()

    def read_alone(self) -> torch.Tensor:
        self.param.require_set()
        if self.engine.shows_ema and self.param.is_trained:
            return Slot(self.param, "ema").read_alone()
        return super().read_alone()

    def _read_together(self) -> torch.Tensor:
        param, engine = self.param, self.engine
        if param.stand_in is not None:
            return self.local()
        param.require_set()
        if param.unit.is_open and not param.is_rounded:
            engine.publish()
            return param.shown().view(-1)
        is_spread = not self.partition.is_replicated or engine.shows_ema
        if (param.is_rounded and is_spread) or engine.free_leases == 0:
            return super()._read_together()
        lease = engine.open(param.unit.index)
        try:
            if param.is_rounded:  # The lease has waited for the update, and needed no other rank.
                if engine.device.type == "cuda":
                    torch.cuda.current_stream(engine.device).synchronize()
                return self._read().to(engine.device, self.dtype)
            whole = from_dlpack(lease.tensor(param.index, False)).view(-1)
            return whole if self.is_at_hand else whole.clone()
        finally:
            engine.close(lease)

    def store(self, local: torch.Tensor) -> None:
        if (stand_in := self.param.stand_in) is not None:
            stand_in.data.copy_(local.view(stand_in.shape))
            return
        if (stored := self.stored()).element_size() > local.element_size():
            # The model is of 16 bits. A master stays unrounded unless its weight has changed.
            stored = stored.to(local.device)
            local = torch.where(local == stored.to(local.dtype), stored, local)
        super().store(local)
        self.engine.note_written(self.param.index)

    @contextlib.contextmanager
    def writing(self, overwrites: bool = False) -> Iterator[torch.Tensor]:
        if self.param.stand_in is not None:
            with Source.writing(self) as local:
                yield local
            return
        self._require_writable()
        if not overwrites:
            self.param.require_set()
        self.engine.begin_write(self.name)
        local = super().local()
        yield local
        self.store(local)
        self.writes += 1


def in_partition(source: Source, partition: Partition) -> torch.Tensor:
    """This rank's elements by that partition. Collective if the source has another."""
    is_same = source.partition.sizes == partition.sizes and source.private is None
    return source.local() if is_same else source.whole()[partition.own]
