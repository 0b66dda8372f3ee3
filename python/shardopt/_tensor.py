"""A tensor of the whole shape, of which each rank holds a part. See also `_operators`."""

import contextlib
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

from shardopt import _torch_private as private
from shardopt._engine import Engine
from shardopt._native import UsageError
from shardopt._sources import Owned, Source, in_partition
from shardopt._torch_private import plain_tensors, tree_map_only

_GEOMETRY = torch.Tensor.size, torch.Tensor.stride, torch.Tensor.storage_offset


@dataclass
class _Copy:
    """All elements, as of that version of their source. Views share it."""

    values: torch.Tensor | None = None
    version: tuple[int, int] = (0, 0)


class ShardedTensor(torch.Tensor):
    """A read or a write is collective, unless the source is lent. So a gradient's always is."""

    source: Source
    _is_only_named: ClassVar[bool] = False
    _copy: _Copy
    __torch_function__ = private.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def of(
        source: Source,
        like: torch.Tensor,
        copy: _Copy | None = None,
        dtype: torch.dtype | None = None,
    ) -> "ShardedTensor":
        """`like` has the shape and strides, and says which of the source's elements it shows."""
        with plain_tensors():
            tensor: ShardedTensor = private.wrapper(
                ShardedTensor, like, dtype or like.dtype, source.engine.device
            )
        tensor.source, tensor._copy = source, copy or _Copy()
        return tensor

    @staticmethod
    def dense(source: Source, shape: torch.Size) -> "ShardedTensor":
        with plain_tensors():
            return ShardedTensor.of(source, torch.empty(shape, dtype=source.dtype, device="meta"))

    @property
    def is_dense(self) -> bool:
        """Whether its elements are those of its source, in their order."""
        is_all = self.numel() == self.source.size and self.dtype == self.source.dtype
        return is_all and self.is_contiguous()

    @property
    def is_at_hand(self) -> bool:
        is_whole = self.source.is_at_hand or self.source.private is not None
        return self._has_copy or (is_whole and not self._prefers_shard)

    @property
    def _prefers_shard(self) -> bool:
        return Engine.is_updating and not self.source.partition.is_replicated

    @property
    def _has_copy(self) -> bool:
        return self._copy.values is not None and self._copy.version == self.source.version

    def prefetch(self) -> "ShardedTensor":
        """Keeps a whole copy on the CPU, until the values change."""
        if not self.is_at_hand:
            with plain_tensors():
                self.source.take_exposed()
                self._copy.values = self.source.whole().cpu()
                self._copy.version = self.source.version
        return self

    def whole(self, copy: bool = True) -> torch.Tensor:
        """An ordinary tensor with the values. Without `copy`, it is only for reading at once."""
        with plain_tensors():
            return self.over(self._flat(copy))

    def _flat(self, copy: bool) -> torch.Tensor:
        self.source.take_exposed()
        if self._copy.values is not None and self._has_copy:
            return self._copy.values.to(self.device, copy=copy)
        return self.source.whole_copy() if copy else self.source.whole()

    def over(self, flat: torch.Tensor) -> torch.Tensor:
        """The same view of another source's elements."""
        start = flat.storage_offset() * flat.element_size() // self.element_size()
        return flat.new_empty(0, dtype=self.dtype).set_(
            flat.untyped_storage(), int(start + self.storage_offset()), self.shape, self.stride()
        )

    def _exposed(self) -> torch.Tensor:
        with plain_tensors():
            self.source.take_exposed()
            flat = self._copy.values if self._has_copy else None
            return self.over(self.source.expose(self._flat(True) if flat is None else flat))

    # What PyTorch does not dispatch.

    def data_ptr(self) -> int:
        return self._exposed().data_ptr()

    def __dlpack__(self, **options: Any) -> Any:
        return self._exposed().__dlpack__(**options)

    def untyped_storage(self) -> torch.UntypedStorage:
        if private.is_compiler_at_work():
            return super().untyped_storage()
        if ShardedTensor._is_only_named:
            size = self.source.size * self.source.dtype.itemsize
            return SimpleNamespace(data_ptr=lambda: id(self.source), nbytes=lambda: size)  # type: ignore[return-value]
        # Savers ask each tensor of a model for it, and the GPU has no room for all.
        return self.detach().prefetch()._exposed().untyped_storage()  # type: ignore[attr-defined, no-any-return]

    @staticmethod
    @contextlib.contextmanager
    def only_named() -> Iterator[None]:
        """For code that asks for storages only to find tied weights. None is then gathered."""
        was, ShardedTensor._is_only_named = ShardedTensor._is_only_named, True
        try:
            yield
        finally:
            ShardedTensor._is_only_named = was

    def numpy(self, *, force: bool = False) -> Any:
        return (self.cpu() if self.is_cuda and force else self._exposed()).numpy(force=force)

    def tolist(self) -> Any:
        return self.whole(copy=False).tolist()

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        args, kwargs = without_cpu_index((args, kwargs))
        return super().to(*args, **kwargs)

    def cpu(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """A rank can use the result alone."""
        return super().cpu(*args, **kwargs) if self.is_cuda else self.detach().prefetch()  # type: ignore[attr-defined]

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        is_alias = isinstance(values, ShardedTensor) and self.source.is_same(values.source)
        if is_alias and all(x(values) == x(self) for x in _GEOMETRY):
            return
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise UsageError(f"the shape and type of '{self.source.name}' cannot change in place")
        self.detach().copy_(values.detach())

    def __repr__(self) -> str:  # type: ignore[override]
        """Local."""
        if self.is_at_hand and not private.is_compiler_at_work():
            with contextlib.suppress(UsageError):
                return repr(self.whole(copy=False))
        return f"<sharded '{self.source.name}' of shape {list(self.shape)}, {self.dtype}>"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else repr(self)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._copy.values is not None and self._has_copy:
            return self.over(self._copy.values).__reduce_ex__(protocol)
        return self.whole().cpu().__reduce_ex__(protocol)

    # What torch.distributed.checkpoint asks of a tensor.

    def __create_write_items__(self, name: str, whole: torch.Tensor) -> Any:
        return _chunks().write_items(self, name, whole.shape)

    def __create_chunk_list__(self) -> Any:
        return _chunks().chunks_to_load(self)

    def __get_tensor_shard__(self, index: Any) -> Any:
        return _chunks().chunk_at(self, index.offset)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        from shardopt._operators import handler  # That module imports this one.

        kwargs = kwargs or {}
        # In inference mode, PyTorch has not yet taken composite operators apart.
        if torch.is_inference_mode_enabled():
            result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return handler(op)(op, args, kwargs)


private.allow_foreach(ShardedTensor)


def without_cpu_index(values: Any) -> Any:
    """accelerate's device is "cpu:0". A move there from the CPU would copy, and so gather."""
    return tree_map_only(
        torch.device, lambda x: torch.device("cpu") if x.type == "cpu" else x, values
    )


def _chunks() -> Any:
    """It takes a second to import."""
    return importlib.import_module("shardopt._distributed_checkpoint")


def shard_like(source: Source, values: torch.Tensor) -> Owned:
    """A copy of those values that this rank would hold of `source`."""
    with plain_tensors():
        values = values.detach()
        if isinstance(values, ShardedTensor) and values.is_dense:
            values.source.take_exposed()
            part = in_partition(values.source, source.partition)
        else:
            whole = values.whole() if isinstance(values, ShardedTensor) else values.to_dense()
            part = whole.reshape(-1)[source.partition.own]
        return Owned(source, part.to(source.engine.device, copy=True))
