"""Where the values of a sharded tensor are. Each rank holds a run of its flat elements."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.utils.dlpack import from_dlpack

from shardopt._engine import Engine, checksum, gather
from shardopt._native import UsageError
from shardopt._torch_private import backward_task

if TYPE_CHECKING:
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
    """All tensors here are flat, and on the engine's device."""

    def __init__(self, engine: Engine, name: str, dtype: torch.dtype) -> None:
        self.engine = engine
        self.name = name
        self.dtype = dtype
        self.writes = 0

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

    def read_alone(self) -> torch.Tensor:
        raise NotImplementedError

    def whole(self) -> torch.Tensor:
        """Collective unless it is at hand or lent. The result must not be written."""
        if self.is_lent and not self.is_at_hand and not self.engine.ranks.meet("read", self.name):
            return self.read_alone().view(-1).to(self.engine.device, self.dtype)
        return self._read_together()

    def _read_together(self) -> torch.Tensor:
        return self.gathered(self.local())

    def whole_copy(self) -> torch.Tensor:
        whole = self.whole()
        return whole.clone() if self.is_at_hand or self.partition.is_replicated else whole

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
        with self.writing(overwrites=True) as local:
            local.copy_(whole.reshape(-1)[self.partition.own])

    def expose(self, whole: torch.Tensor) -> torch.Tensor:
        """For NumPy or a pointer. What is written there counts from the next use on."""
        if self in self.engine.exposed:
            whole = self.engine.exposed[self][0].copy_(whole)
        self.engine.exposed[self] = whole, checksum(whole)
        return whole

    def take_exposed(self) -> None:
        if self in self.engine.exposed:
            whole, before = self.engine.exposed[self]
            if (now := checksum(whole)) != before:
                self.engine.exposed[self] = whole, now
                self.assign(whole)


class Owned(Source):
    """Elements that are not the engine's: a clone, or the state of a user's optimizer."""

    def __init__(self, like: Source, local: torch.Tensor) -> None:
        super().__init__(like.engine, like.name, local.dtype)
        self._partition = like.partition
        self._local = local
        #: Its name among the arrays that the engine lends.
        self.lent_as: str | None = None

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
        return self.lent_as is not None and not Engine.is_updating

    def read_alone(self) -> torch.Tensor:
        assert self.lent_as is not None
        native, data = self.engine.native, bytearray()
        for shard in range(len(self.partition.sizes)):
            data += native.read_lent(native.owner_of(shard), self.lent_as)
        return torch.frombuffer(data, dtype=self.dtype)

    @contextlib.contextmanager
    def writing(self, overwrites: bool = False) -> Iterator[torch.Tensor]:
        if self.is_lent:
            self.engine.begin_write(self.name)
        with super().writing() as local:
            yield local
        if self.is_lent:
            self.engine.end_write()

    def replicate(self) -> None:
        """Collective. From now on the ranks may hold different values."""
        self._local, self._partition = self.whole(), Partition.replicated(self.size)
        self.lent_as = None


class Slot(Source):
    """One of the engine's tensors for a parameter, such as "master" or "exp_avg"."""

    def __init__(self, param: "Param", slot: str, dtype: torch.dtype = torch.float32) -> None:
        name = param.name if slot == "master" else f"{slot} of {param.name}"
        super().__init__(param.engine, name, dtype)
        self.param = param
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
        return is_between and self.slot != "gradient"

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
        return not self.param.is_narrow and (is_whole or self.param.unit.is_open)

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
        if param.unit.is_open and not param.is_narrow:
            engine.publish()
            return param.shown().view(-1)
        is_spread = not self.partition.is_replicated or engine.shows_ema
        if (param.is_narrow and is_spread) or engine.free_leases == 0:
            return super()._read_together()
        lease = engine.open(param.unit.index)
        try:
            if param.is_narrow:  # The lease has waited for the update, and needed no other rank.
                if engine.device.type == "cuda":
                    torch.cuda.current_stream(engine.device).synchronize()
                return self._read().to(engine.device)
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
        if self.engine.shows_ema:
            raise UsageError(f"'{self.name}' cannot be written while it shows the moving average")
        if not overwrites:
            self.param.require_set()
        self.engine.begin_write(self.name)
        local = super().local()
        yield local
        self.store(local)
        self.writes += 1


def in_partition(source: Source, partition: Partition) -> torch.Tensor:
    """This rank's elements by that partition. Collective if the source has another."""
    is_same = source.partition.sizes == partition.sizes
    return source.local() if is_same else source.whole()[partition.own]
