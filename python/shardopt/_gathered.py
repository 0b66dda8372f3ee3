"""Gives the modules ordinary, whole parameters for a while."""

import contextlib
import functools
import weakref
from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.dlpack import from_dlpack

from shardopt._engine import checksum, on_any_rank
from shardopt._model import ShardedModel
from shardopt._native import UsageError
from shardopt._parameter import ordinary_attributes
from shardopt._params import Param
from shardopt._torch_private import as_parameter, is_dtensor, own_parameters, plain_tensors
from shardopt._units import walk


@contextlib.contextmanager
def gathered(model: ShardedModel, ema: bool) -> Iterator[None]:
    model.require_ready("gathered")
    model.require_values()
    if any(is_dtensor(each.tensor) for each in model.params):
        raise UsageError("gathered cannot undo tensor parallelism. Use each DTensor's full_tensor")
    engine = model.engine
    engine.ranks.barrier("gathered with ema" if ema else "gathered")
    engine.shows_ema = ema
    try:
        with plain_tensors():
            values = {each: each.weight.whole_copy().view(each.shape) for each in model.params}
    finally:
        engine.shows_ema = False
    sums = {param: checksum(each) for param, each in values.items()}
    with showing(model, values) as last:
        del values
        yield
    is_root = engine.ranks.rank == 0
    changed = on_any_rank(
        engine.ranks,
        "gathered",
        [is_root and each in last and checksum(last[each]) != sums[each] for each in model.params],
    )
    for param in [
        param for param, is_changed in zip(model.params, changed, strict=True) if is_changed
    ]:
        _keep_writes(model, param, last.get(param), ema)


def _keep_writes(model: ShardedModel, param: Param, now: torch.Tensor | None, ema: bool) -> None:
    """A cast such as `model.half()` is no write, so elements that were only rounded stay."""
    native = model.engine.native
    read = native.ema_weight if ema and param.is_trained else native.master_weight
    masters = from_dlpack(read(param.index))
    is_written = False
    if model.engine.ranks.rank == 0 and now is not None:
        written = now.cpu() != masters.to(param.dtype).to(now.dtype)
        masters, is_written = torch.where(written, now.cpu().float(), masters), bool(written.any())
    if on_any_rank(model.engine.ranks, "gathered", [is_written])[0]:
        if ema:
            raise UsageError(
                f"'{param.name}' was changed while it showed the moving average, "
                "which cannot be kept"
            )
        model.set_weight(param, masters, keep_ema=True)


@contextlib.contextmanager
def showing(
    model: ShardedModel, values: dict[Param, torch.Tensor]
) -> Iterator[dict[Param, torch.Tensor]]:
    """Local. Its result is filled at the end, with the values that the modules then had."""
    for param, tensor in values.items():
        param.stand_in = _stand_in(param, tensor)
    values.clear()
    places = {}
    for _, module in walk(model.roots):
        for name, tensor in own_parameters(module).items():
            if (found := model.by_tensor.get(tensor)) is not None and found.stand_in is not None:
                places[module, name] = found
                own_parameters(module)[name] = found.stand_in
    model.passes.is_gathered = True
    last: dict[Param, torch.Tensor] = {}
    try:
        yield last
    finally:
        model.passes.is_gathered = False
        _put_back(model, places, last)
        torch.clear_autocast_cache()


def _stand_in(param: Param, values: torch.Tensor) -> nn.Parameter:
    with plain_tensors():
        stand_in: nn.Parameter = as_parameter(param.kind, values, values.is_floating_point())
    vars(stand_in).update(ordinary_attributes(param.tensor))
    if stand_in.requires_grad:
        stand_in.register_post_accumulate_grad_hook(functools.partial(_pass_on, weakref.ref(param)))
    stand_in.requires_grad_(param.tensor.requires_grad)
    return stand_in


def _pass_on(reference: "weakref.ref[Param]", stand_in: torch.Tensor) -> None:
    if (param := reference()) is not None and stand_in.grad is not None:
        param.passes.note_gradient()
        param.add_gradient(stand_in.grad)
        stand_in.grad = None


def _put_back(
    model: ShardedModel, places: dict[tuple[nn.Module, str], Param], last: dict[Param, torch.Tensor]
) -> None:
    shown = {param.stand_in: param for param in model.params if param.stand_in is not None}
    for (module, name), param in places.items():
        now = own_parameters(module).get(name)
        # As after `load_state_dict(assign=True)`.
        if type(now) is nn.Parameter and now not in shown and now.shape == param.shape:
            last[param] = now.detach()
            own_parameters(module)[name] = param.tensor
    for module in {module for _, module in walk(model.roots)} | {module for module, _ in places}:
        for name, tensor in own_parameters(module).items():
            if tensor in shown:
                own_parameters(module)[name] = shown[tensor].tensor
    for stand_in, param in shown.items():
        param.stand_in = None
        param.weight.writes += 1
        param.tensor.requires_grad_(stand_in.requires_grad)
        if stand_in.shape == param.shape:
            last.setdefault(param, stand_in.detach())
        else:
            param.release(stand_in.detach())
