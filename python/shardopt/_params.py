"""A parameter's lasting storage, which leases point at the engine's memory, and its unit."""

import functools
import weakref
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.utils.dlpack import from_dlpack

from shardopt import _native
from shardopt import _torch_private as private
from shardopt._engine import Engine
from shardopt._native import UsageError
from shardopt._parameter import KEY, parameter_class
from shardopt._sources import Owned, Partition, Weight
from shardopt._torch_private import plain_tensors, without_subclass_hooks

if TYPE_CHECKING:
    from shardopt._mesh import Slice
    from shardopt._passes import Passes


class Param:
    """One of the user's parameters. It stays the same object, so that all references to it hold.

    A *narrow* one is fp32 to the user, and 16 bits in its lease, where autocast alone reads it.
    """

    index: int
    unit: "Unit"
    partition: Partition

    def __init__(self, tensor: nn.Parameter, names: list[str], passes: "Passes") -> None:
        self.tensor = tensor
        self.names = names
        self.passes = passes
        self.engine = passes.engine
        self.kind = type(tensor)
        #: Of what the engine has, which for a `DTensor` is this rank's slice.
        self.shape = tensor.shape
        self.cut: Slice | None = None
        self.dtype = tensor.dtype
        self.shown_dtype = tensor.dtype
        #: Whether the engine has room for its gradient.
        self.is_trained = False
        #: Whether something but autocast has used it, so that it should not be narrow.
        self.needs_fp32 = False
        self.is_released = False
        #: What the modules have in its place, in `gathered`.
        self.stand_in: nn.Parameter | None = None
        self.weight = Weight(self)

        # The gradient, as `Gradients` keeps it.
        self.has_gradient = False
        self.is_in_sums = False
        #: Averaged already, and to be added to the sums.
        self.carried: Owned | None = None
        #: Grows whenever the gradient is dropped.
        self.round = 0

        self._storage: torch.UntypedStorage | None = None
        self._views: dict[int | str, torch.Tensor | None] = {}
        self._resting_address: int | None = None
        self._kept: torch.Tensor | None = None
        #: What the storage shows in place of a lease.
        self._copy: torch.Tensor | None = None
        self._version = 0
        self._is_contributed = False

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_narrow(self) -> bool:
        return self.shown_dtype != self.dtype

    @property
    def is_rounded(self) -> bool:
        """Whether its lease is less exact than the user's tensor."""
        return self.is_narrow or (self.engine.is_quantizing and self.shown_dtype.itemsize == 2)

    # Between the user's tensors and those of `shape`. Only a `DTensor` has two kinds.

    def wrap(self, local: torch.Tensor) -> torch.Tensor:
        return local

    def unwrap(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def joined(self, local: torch.Tensor) -> torch.Tensor:
        """Collective over the mesh. An ordinary, whole tensor."""
        return local

    # Joining and leaving the engine.

    def bind(self, index: int, unit: "Unit", is_trained: bool, shown_dtype: torch.dtype) -> None:
        """To the engine's present layout. The first call drops the tensor's own values."""
        self.index, self.unit, self.is_trained = index, unit, is_trained
        self._views.clear()
        self._resting_address = self._kept = None
        native = self.engine.native
        _, first, size, is_replicated = native.shard(index, "master")
        sizes = (size,) if is_replicated else tuple(native.shard_sizes(index))
        self.partition = Partition(sizes, slice(first, first + size))
        if self._storage is None or shown_dtype != self.shown_dtype:
            self.shown_dtype = shown_dtype
            self._replace_storage()
        vars(self._storage)["memory"] = native  # A view may outlive all else.
        self.close()

    def _replace_storage(self) -> None:
        tensor, device, is_first = self.tensor, self.engine.device, self._storage is None
        self._storage = private.empty_storage(
            self.shape.numel() * self.shown_dtype.itemsize, device
        )
        with without_subclass_hooks():
            gradient, tensor.grad = tensor.grad, None
            empty = torch.empty(0, dtype=self.shown_dtype, device=device)
            empty.set_(self._storage, 0, self.shape)  # type: ignore[call-overload]
            self._show_storage(empty)
            vars(tensor)[KEY] = self
            if gradient is not None:
                self.add_gradient(self.unwrap(gradient))
            if is_first and tensor.is_floating_point():  # It may be unfrozen later.
                requires_grad = tensor.requires_grad
                self._hook = tensor.requires_grad_().register_post_accumulate_grad_hook(
                    functools.partial(_on_gradient, weakref.ref(self))
                )
                tensor.requires_grad_(requires_grad)

    def _show_storage(self, empty: torch.Tensor) -> None:
        if self.tensor.is_meta:
            self._swap_in(private.as_parameter(self.kind, empty, self.tensor.requires_grad))
        else:
            self.tensor.data = empty

    def _swap_in(self, replacement: torch.Tensor) -> None:
        attributes = dict(vars(self.tensor))
        torch.utils.swap_tensors(self.tensor, replacement)
        vars(self.tensor).update(attributes)

    def _set_open(self, is_open: bool) -> None:
        self.tensor.__class__ = parameter_class(self.kind, is_open, self.is_narrow)

    def _set_values(self, values: torch.Tensor) -> None:
        self.tensor.data = values

    def join(self, passes: "Passes") -> None:
        """Moves it to another model, whose `bind` must follow."""
        self.passes, self.engine, self.weight.engine = passes, passes.engine, passes.engine

    def release(self, values: torch.Tensor) -> None:
        """Makes it an ordinary parameter again."""
        self.is_released = True
        self.weight.keep_private(None)
        self.tensor.__class__ = self.kind
        del vars(self.tensor)[KEY]
        if self.dtype.is_floating_point:
            self._hook.remove()
        self.tensor.grad = None
        self._set_values(values)

    def leave(self) -> None:
        """Lets go of an engine that is being replaced."""
        self.index = -1
        self._views.clear()
        if self._storage is not None:
            private.forbid_access(self._storage, f"'{self.name}' has left the sharded model")
            vars(self._storage).clear()

    def require_set(self) -> None:
        if self.index < 0:
            raise UsageError(f"'{self.name}' has left the sharded model. Clone it before that")
        if not self.engine.native.is_set(self.index):
            raise UsageError(
                f"'{self.name}' was on the meta device, and has no values yet. "
                "Call opt.load_weights or opt.resume"
            )

    def forget_view(self, slot: str) -> None:
        self._views.pop(slot, None)

    def shard_view(self, slot: str) -> torch.Tensor | None:
        """The engine's own memory. None if it is no plain array."""
        if slot not in self._views:
            view = self.engine.native.shard(self.index, slot)[0]
            with plain_tensors():
                self._views[slot] = None if view is None else from_dlpack(view)
        return self._views[slot]

    # During a lease.

    def open(self, lease: _native.Lease | None) -> None:
        """A rank that runs the model alone has no lease, and reads the others' shards."""
        assert self._storage is not None
        if lease is None or self.weight.private is not None:
            self.show_copy(self.weight.whole())
        else:
            address = lease.address(self.index, False)
            if address != self._resting_address:
                private.point_storage(self._storage, address)
            if self.engine.stage < 3 and not self.engine.shows_ema:
                self._resting_address = address  # Every rank has the whole weight, for good.
        self._set_open(True)
        self.note_version()

    def show_copy(self, values: torch.Tensor) -> None:
        assert self._storage is not None
        with plain_tensors():
            self._copy = values.to(self.engine.device, self.shown_dtype)
            private.point_storage(self._storage, self._copy.data_ptr())

    def close(self) -> None:
        assert self._storage is not None
        self._set_open(False)
        if self._resting_address is None:
            private.forbid_access(
                self._storage,
                f"shardopt: compiled code or an extension read '{self.name}' while its unit "
                f"'{self.unit.name}' was not running. Pass it a clone, or choose a larger unit",
            )
        elif self.engine.stage == 3 or self.engine.shows_ema or self._copy is not None:
            private.point_storage(self._storage, self._resting_address)
        self._copy = None

    def shown(self) -> torch.Tensor:
        """An ordinary tensor over the lease."""
        with without_subclass_hooks():
            return self.tensor.detach()

    def _count_writes(self) -> int:
        return private.version(self.tensor)

    def note_version(self) -> None:
        with without_subclass_hooks():
            self._version = self._count_writes()

    def was_written_unseen(self) -> bool:
        return self._count_writes() != self._version

    def keep(self) -> None:
        """From the end of this lease until `forget_kept`, the storage has a copy of the weight."""
        if self._resting_address is None:
            with plain_tensors():
                self._kept = self.shown().clone()
            self._resting_address = self._kept.data_ptr()

    def forget_kept(self) -> None:
        if self._kept is not None:
            self._resting_address = None
            self.close()
            self._kept = None

    # Autograd leaves this rank's gradient in the tensor, from where it moves to a backward lease.

    @property
    def local_gradient(self) -> torch.Tensor | None:
        with without_subclass_hooks():
            return self.tensor.grad

    def drop_local_gradient(self) -> None:
        with without_subclass_hooks():
            self.tensor.grad = None

    def add_gradient(self, gradient: torch.Tensor) -> None:
        with without_subclass_hooks():
            gradient = self.wrap(gradient.to(self.engine.device, self.shown_dtype))
            self.tensor.grad = gradient if self.tensor.grad is None else self.tensor.grad + gradient

    def contribute(self, lease: _native.Lease) -> None:
        """A parameter that never has a gradient here is not updated."""
        gradient, self.tensor.grad = self.tensor.grad, None
        if gradient is not None:
            target, is_new = self.leased_gradient(lease)
            gradient = self.unwrap(gradient).detach().to_dense()
            target.copy_(gradient) if is_new else target.add_(gradient)

    def leased_gradient(self, lease: _native.Lease) -> tuple[torch.Tensor, bool]:
        """With True, the caller must write all of it. Otherwise it adds to what is there."""
        self.engine.follow_stream()
        address = lease.address(self.index, True)
        if (target := self._views.get(address)) is None:
            target = self._views[address] = from_dlpack(lease.tensor(self.index, True))
        is_new = not self._is_contributed
        self._is_contributed = self.is_in_sums = True
        return target, is_new

    def end_contribution(self) -> None:
        self._is_contributed = False


def _on_gradient(reference: "weakref.ref[Param]", tensor: torch.Tensor) -> None:
    if (param := reference()) is None:
        return
    param.passes.note_gradient()
    lease = param.unit.backward_lease
    with without_subclass_hooks():
        # A hook of the user's runs after this one, and must still find the gradient.
        if lease is not None and param.is_trained and private.post_accumulate_hooks(tensor) == 1:
            param.contribute(lease)


class Unit:
    """Closed, open, or open with a backward lease. Each `acquire` needs a `release`."""

    def __init__(self, engine: Engine, index: int, name: str) -> None:
        self.index = index
        self.name = name
        self.params: list[Param] = []
        self.backward_lease: _native.Lease | None = None
        self._engine = engine
        self._lease: _native.Lease | None = None
        self._holders = 0

    @property
    def is_open(self) -> bool:
        return self._holders > 0

    @property
    def takes_gradients(self) -> bool:
        with without_subclass_hooks():
            return any(param.is_trained and param.tensor.requires_grad for param in self.params)

    def acquire(self, backward: bool = False) -> None:
        if backward:
            self.backward_lease = self._engine.open(self.index, backward=True)
        elif self._lease is None and not (Engine.is_alone and self._engine.has_collective_leases):
            self._lease = self._engine.open(self.index)
        if self._holders == 0:
            for param in self._present():
                param.open(self.backward_lease or self._lease)
        self._holders += 1

    def release(self, backward: bool = False, abandoned: bool = False) -> None:
        """The gradients of a lease that is abandoned do not count, and the step refuses to run."""
        self._holders -= 1
        ending, written = [], []
        with without_subclass_hooks():
            if backward:
                ending.append(self._take_gradients())
            if self._holders == 0:
                written = [param for param in self._present() if param.was_written_unseen()]
                for param in self._present():
                    param.close()
                ending += [self._lease] if self._lease else []
                self._lease = None
        for lease in ending:
            self._engine.close(lease, abandoned)
        if written and not abandoned:
            raise UsageError(
                f"an extension wrote to '{written[0].name}' or its local tensor while its unit "
                "ran, which cannot be kept. Let it write to a clone, and copy that back"
            )

    def _take_gradients(self) -> _native.Lease:
        lease, self.backward_lease = self.backward_lease, None
        assert lease is not None
        for param in self._present():
            if param.is_trained:
                param.contribute(lease)
                param.end_contribution()
        return lease

    def _present(self) -> list[Param]:
        return [param for param in self.params if not param.is_released]
