"""A parameter that is a `DTensor`. It stays one, and what the engine shards is its local tensor.

While its unit is open, that is an ordinary tensor over the lease. Otherwise, and for each write,
it is a `ShardedTensor` over the masters. Autograd and the mesh's collectives run as they always do.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardopt import _mesh
from shardopt import _torch_private as private
from shardopt._native import UsageError
from shardopt._parameter import (
    KEY,
    gradient_of,
    name_of,
    ordinary_attributes,
    set_gradient,
    tensors_in,
    written_in,
)
from shardopt._params import Param
from shardopt._tensor import ShardedTensor
from shardopt._torch_private import local_of, plain_tensors, without_subclass_hooks


class SlicedParam(Param):
    _leased: torch.Tensor

    def __init__(self, tensor: Any, *arguments: Any) -> None:
        super().__init__(tensor, *arguments)
        self.shape = local_of(tensor).shape
        self.cut = self.weight.cut = _mesh.slice_of(tensor)
        self._mesh, self._placements = tensor.device_mesh, tensor.placements
        self._whole = torch.empty(tensor.shape, device="meta")

    def wrap(self, local: torch.Tensor) -> torch.Tensor:
        with plain_tensors():
            return DTensor.from_local(
                local,
                self._mesh,
                self._placements,
                shape=self._whole.shape,
                stride=self._whole.stride(),
            )

    def unwrap(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's slice of a `DTensor` in any placement, or of a whole tensor."""
        with plain_tensors():
            if isinstance(tensor, DTensor):
                return local_of(tensor.redistribute(placements=self._placements))
            if self.cut is None or tensor.shape != self._whole.shape:
                return tensor
            dimension, first, _ = self.cut
            return tensor.narrow(dimension, first, self.shape[dimension])

    def joined(self, local: torch.Tensor) -> torch.Tensor:
        whole: torch.Tensor = self.wrap(local.to(self.engine.device)).full_tensor()  # type: ignore[attr-defined]
        return whole.to(local.device)

    def _show_storage(self, empty: torch.Tensor) -> None:
        self._leased = empty
        if self.tensor.is_meta:
            self._swap_in(
                nn.Parameter(self.wrap(torch.empty_like(empty)), self.tensor.requires_grad)
            )

    def _set_open(self, is_open: bool) -> None:
        self.tensor.__class__ = SlicedParameter  # type: ignore[assignment]
        masters = self._leased if is_open else ShardedTensor.dense(self.weight, self.shape)
        private.set_local(self.tensor, masters)

    def _set_values(self, values: torch.Tensor) -> None:
        private.set_local(self.tensor, values)

    def shown(self) -> torch.Tensor:
        return self._leased

    def _count_writes(self) -> int:
        return super()._count_writes() + private.version(self._leased)  # For `to_local`.

    @contextlib.contextmanager
    def showing_masters(self) -> Iterator[None]:
        self._set_open(False)
        try:
            yield
        finally:
            self._set_open(self.unit.is_open)
            self.note_version()


class SlicedParameter(DTensor):
    __slots__ = ()

    @classmethod
    @torch.compiler.disable(reason="shardopt follows a DTensor's uses")  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        with without_subclass_hooks(), contextlib.ExitStack() as stack:
            if name in ("__set__", "__delete__"):
                return _set(function.__self__.__name__, *args)  # type: ignore[attr-defined]
            if name == "grad" and function is not torch.autograd.grad:
                return gradient_of(args[0])
            ours = [each for each in tensors_in((*args, *kwargs.values())) if isinstance(each, cls)]
            is_detached = name in ("data", "detach")  # A write may follow.
            for each in ours if is_detached else written_in(function, name, args, kwargs, cls):
                stack.enter_context(vars(each)[KEY].showing_masters())
            params: list[Param] = [vars(each)[KEY] for each in ours]
            for param in params:
                param.engine.follow_stream()
            result = function(*args, **kwargs)
            for output in tensors_in([result]):
                for passes in {each.passes for each in params if each.unit.is_open}:
                    passes.watch(output)
            return result

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        param: Param = vars(self)[KEY]
        copy = nn.Parameter(
            param.wrap(ShardedTensor.dense(param.weight, param.shape).whole()), self.requires_grad
        )
        vars(copy).update(ordinary_attributes(self))
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def _set(attribute: str, tensor: torch.Tensor, value: Any = None) -> None:
    param: SlicedParam = vars(tensor)[KEY]
    if attribute == "grad":
        set_gradient(tensor, value)
    elif attribute != "data":
        setattr(tensor, attribute, value)
    elif value is not tensor:
        if (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
            raise UsageError(f"'{param.name}' is a DTensor, whose shape and type must stay")
        with plain_tensors():
            ShardedTensor.dense(param.weight, param.shape).copy_(param.unwrap(value.detach()))
