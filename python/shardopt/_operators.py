"""How PyTorch's operators run on a `ShardedTensor`.

An elementwise operator works on the parts, and a norm adds up theirs. Any other gathers its
operands, runs, and keeps this rank's part of what it wrote. If some ranks do not run an operator,
the others read its operands whole, and keep what it writes to themselves.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from shardopt import _torch_private as private
from shardopt._engine import Engine, all_values, checksum
from shardopt._native import UsageError
from shardopt._sources import Owned, Source, Weight, in_partition
from shardopt._tensor import ShardedTensor
from shardopt._torch_private import aten, plain_tensors, tree_leaves, tree_map_only

#: Elementwise, though PyTorch does not tag them so.
_ELEMENTWISE = {"clone", "_to_copy", "copy", "fill", "zero", "lerp", "pow", "where"}
_FACTORIES = {"empty_like", "zeros_like", "ones_like", "full_like"}
#: They do not read their first operand.
_OVERWRITING = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_"}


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
def handler(op: Any) -> Callable[[Any, Any, dict[str, Any]], Any]:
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
