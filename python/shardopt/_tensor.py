"""A tensor of the whole shape, of which each rank holds a part.

An elementwise operator works on the parts, and a norm adds up theirs. Any other gathers its
operands, runs, and keeps this rank's part of what it wrote. If some ranks do not run an operator,
the others read its operands whole, and keep what it writes to themselves.
"""

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

from shardopt import _torch_private as private
from shardopt._engine import Engine, all_values, checksum
from shardopt._native import UsageError
from shardopt._sources import Owned, Source, Weight, in_partition
from shardopt._torch_private import aten, plain_tensors, tree_leaves, tree_map_only

#: Elementwise, though PyTorch does not tag them so.
_ELEMENTWISE = {"clone", "_to_copy", "copy", "fill", "zero", "lerp", "pow", "where"}
_FACTORIES = {"empty_like", "zeros_like", "ones_like", "full_like"}
_GEOMETRY = torch.Tensor.size, torch.Tensor.stride, torch.Tensor.storage_offset
#: They do not read their first operand.
_OVERWRITING = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_"}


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
        kwargs = kwargs or {}
        # In inference mode, PyTorch has not yet taken composite operators apart.
        if torch.is_inference_mode_enabled():
            result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return _handler(op)(op, args, kwargs)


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


def _sharded_in(values: Any) -> list[ShardedTensor]:
    return [each for each in tree_leaves(values) if isinstance(each, ShardedTensor)]


@functools.cache
def _is_elementwise(name: str) -> bool:
    name = name.removesuffix("_")
    packet = getattr(aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    is_reduction = name in ("max", "min")
    return name in _ELEMENTWISE or (
        not is_reduction and any(torch.Tag.pointwise in each.tags for each in overloads)
    )


@functools.cache
def _handler(op: Any) -> Callable[[Any, Any, dict[str, Any]], Any]:
    name = op.overloadpacket.__name__
    if op.namespace != "aten":
        return _on_wholes
    if op.is_view:
        return _view
    if torch.Tag.inplace_view in op.tags:
        return _refuse
    if name in _FACTORIES:
        return _factory
    if name.startswith("new_"):
        return _new
    if name in ("linalg_vector_norm", "_foreach_norm"):
        return _norms
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return _unscale
    if name.startswith("_fused_") or (name.startswith("_foreach_") and _is_elementwise(name[9:])):
        return _for_each
    is_tagged = torch.Tag.pointwise in op.tags or name.removesuffix("_") in _ELEMENTWISE
    return _elementwise if is_tagged else _on_wholes


def _refuse(op: Any, args: Any, _: Any) -> Any:
    raise UsageError(f"{op} cannot be applied to '{_sharded_in(args)[0].source.name}'. Clone it")


def _view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    base: ShardedTensor = args[0]
    with plain_tensors():
        flat = torch.empty(base.source.size, dtype=base.source.dtype, device="meta")
        views = op(base.over(flat), *args[1:], **kwargs)
    return tree_map_only(
        torch.Tensor, lambda view: ShardedTensor.of(base.source, view, base._copy), views
    )


def _factory(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    like: ShardedTensor = args[0]
    source = like.source
    if like._prefers_shard and like.is_dense and kwargs.get("device") in (None, like.device):
        own = source.partition.own
        part = torch.empty(own.stop - own.start, dtype=like.dtype, device=like.device)
        return ShardedTensor.dense(Owned(source, op(part, *args[1:], **kwargs)), like.shape)
    return op(torch.empty(like.shape, dtype=like.dtype, device=like.device), *args[1:], **kwargs)


def _new(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)


def _on_wholes(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    is_collective = op.namespace == "c10d"  # Its schemas do not say what it writes.
    written = _sharded_in(args[0] if is_collective else private.written_arguments(op, args, kwargs))
    targets = {each.source for each in written}
    is_shared = not is_collective and any(not each.is_local for each in targets)
    if is_shared and not Engine.is_alone and _have_met(op, args, kwargs) is False:
        with Engine.alone():
            return _on_wholes(op, args, kwargs)
    flats: dict[Source, torch.Tensor] = {}
    if written and written[0].is_dense and op.overloadpacket.__name__ in _OVERWRITING:
        first = written[0]
        if all(each.source is not first.source for each in _sharded_in(args[1:])):
            flats[first.source] = torch.empty(first.numel(), dtype=first.dtype, device=first.device)

    originals: dict[int, ShardedTensor] = {}
    wholes = []

    def whole(tensor: ShardedTensor) -> torch.Tensor:
        if tensor.source not in flats:
            flats[tensor.source] = tensor._flat(copy=tensor.source in targets)
        wholes.append(tensor.over(flats[tensor.source]))
        originals[id(wholes[-1])] = tensor
        return wholes[-1]

    with plain_tensors():
        given = tree_map_only(ShardedTensor, whole, (args, kwargs))
    result = op(*given[0], **given[1])
    if is_collective:
        private.wait_for_collective(result)
    with plain_tensors():
        for source in dict.fromkeys(each.source for each in written):
            _keep(source, flats[source], is_shared and Engine.is_alone)
    return tree_map_only(torch.Tensor, lambda each: originals.get(id(each), each), result)


def _keep(source: Source, whole: torch.Tensor, is_alone: bool) -> None:
    if is_alone and source.is_lent and not source.is_local:
        source.assign_alone(whole)
        return
    if isinstance(source, Owned) and not source.is_local and not Engine.is_updating:
        source.replicate(whole)
        return
    if isinstance(source, Weight) and source.param.unit.is_open:
        sums = all_values(source.engine.ranks, "write", source.name, torch.tensor(checksum(whole)))
        if len(sums.unique()) > 1:
            raise UsageError(
                f"the ranks write different values to '{source.name}' while the model runs, and "
                "it can hold only one. Make that change between steps, alike on all ranks"
            )
    source.assign(whole)


def _lead(operands: list[torch.Tensor], written: list[torch.Tensor]) -> ShardedTensor | None:
    """The operand on whose shard an elementwise operator can run, if there is one."""
    sharded = [each for each in operands if isinstance(each, ShardedTensor)]
    lead = written[0] if written else sharded[0]
    if not isinstance(lead, ShardedTensor) or not all(_is_like(each, lead) for each in written):
        return None
    # Any other operand may differ from rank to rank, as data does. The result then differs too.
    others = [
        each
        for each in operands
        if not _is_like(each, lead) and (each.dim() > 0 or isinstance(each, ShardedTensor))
    ]
    if not written:
        return None if others or all(each.is_at_hand for each in sharded) else lead
    if any(not isinstance(each, ShardedTensor) for each in others) and not Engine.is_updating:
        if isinstance(lead.source, Weight) and lead.source.param.unit.is_open:
            return None
        if isinstance(lead.source, Owned):
            return lead if lead.source.partition.is_replicated else None
    return lead


def _is_like(tensor: torch.Tensor, lead: ShardedTensor) -> bool:
    return (
        isinstance(tensor, ShardedTensor)
        and tensor.is_dense
        and tensor.shape == lead.shape
        and tensor.source.partition.sizes == lead.source.partition.sizes
    )


def _shard_of(tensor: torch.Tensor, lead: ShardedTensor) -> torch.Tensor:
    if isinstance(tensor, ShardedTensor):
        if _is_like(tensor, lead):
            tensor.source.take_exposed()
            return in_partition(tensor.source, lead.source.partition)
        tensor = tensor.whole(copy=False)
    if tensor.dim() == 0:
        return tensor
    return tensor.expand(lead.shape).reshape(-1)[lead.source.partition.own]


def _have_met(op: Any, args: Any, kwargs: dict[str, Any]) -> bool | None:
    """False if other ranks stay away from this operator, or only read and give it other numbers.

    None if it is not one that a rank may run alone.
    """
    sources = [each.source for each in _sharded_in((args, kwargs)) if not each.source.is_local]
    if not sources or not all(each.is_lent for each in sources):
        return None
    has_numbers = not private.written_arguments(op, args, kwargs)

    def describe(operand: Any) -> str:
        if isinstance(operand, ShardedTensor):
            return operand.source.subject
        if isinstance(operand, torch.device) or not has_numbers:
            return ""
        if isinstance(operand, torch.Tensor):
            return repr(operand.item()) if operand.dim() == 0 else "tensor"
        return repr(operand)

    with plain_tensors():
        subject = ", ".join(filter(None, map(describe, tree_leaves((args, kwargs)))))
    return sources[0].engine.meet(str(op), subject)


def _elementwise(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    operands = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    written = tree_leaves(private.written_arguments(op, args, kwargs))
    lead = _lead(operands, written)
    if lead is None or (kwargs.get("device") is not None and not Engine.is_updating):
        return _on_wholes(op, args, kwargs)
    if (have_met := _have_met(op, args, kwargs)) is False:
        with Engine.alone():
            return _on_wholes(op, args, kwargs)

    overwrites = op.overloadpacket.__name__ in _OVERWRITING
    with plain_tensors(), contextlib.ExitStack() as stores:
        shards = {
            id(each): _shard_of(each, lead)
            for each in operands
            if all(each is not other for other in written)
        }
        for each in written:
            each.source.take_exposed()
            each.source.commit()
            shards[id(each)] = stores.enter_context(each.source.writing(overwrites))
        given = tree_map_only(torch.Tensor, lambda each: shards[id(each)], (args, kwargs))
        result = op(*given[0], **given[1])
    if written:
        return None if result is None else written[0]

    def sharded(part: torch.Tensor) -> ShardedTensor:
        source = Owned(lead.source, part)
        if have_met and not source.is_local:
            source.lend()
        return ShardedTensor.dense(source, lead.shape)

    return tree_map_only(torch.Tensor, sharded, result)


def _for_each(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    results: list[Any] = []
    for index in range(len(args[0])):
        row = [[each[index]] if isinstance(each, list) and each else each for each in args]
        result = _elementwise(op, row, kwargs) if _sharded_in(row) else op(*row, **kwargs)
        results += result or []
    return results or None


def _is_spread(tensor: ShardedTensor) -> bool:
    return tensor.is_dense and not tensor.is_at_hand and not tensor.source.partition.is_replicated


def _norms(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One exchange serves all tensors of a list."""
    is_list = isinstance(args[0], list)
    tensors, order = args[0] if is_list else [args[0]], args[1] if len(args) > 1 else 2
    sharded = [each for each in _sharded_in(tensors) if _is_spread(each)]
    if not sharded or order <= 0 or any(args[2:]) or any(kwargs.values()):
        return _on_wholes(op, args, kwargs)
    if _have_met(op, args, kwargs) is False:
        return _on_wholes(op, args, kwargs)

    with plain_tensors():
        parts = []
        for each in sharded:
            shard = _shard_of(each, each)
            parts.append(shard.to(torch.promote_types(shard.dtype, torch.float32)))
        own = torch.stack(
            [torch.linalg.vector_norm(each, order) if len(each) else each.sum() for each in parts]
        )
        source = sharded[0].source
        by_rank = all_values(source.engine.ranks, "norm", source.name, own).double()
        totals = by_rank.amax(0) if order == math.inf else by_rank.pow(order).sum(0).pow(1 / order)
        known = dict(zip(map(id, sharded), totals.to(own.device), strict=True))
    norms = [
        known[id(each)].to(each.dtype, copy=True)
        if id(each) in known
        else torch.linalg.vector_norm(each, order)
        for each in tensors
    ]
    return norms if is_list else norms[0]


def _unscale(op: Any, args: Any, _: Any) -> None:
    """`GradScaler`'s. All ranks must find the same overflows."""
    tensors, found, inverse_scale = args
    with plain_tensors():
        for each in tensors:
            is_sharded = isinstance(each, ShardedTensor)
            with each.source.writing() if is_sharded else contextlib.nullcontext(each) as shard:
                op([shard], found, inverse_scale)
        ranks = _sharded_in(tensors)[0].source.engine.ranks
        found.copy_(all_values(ranks, "unscale", "", found).amax(0))
