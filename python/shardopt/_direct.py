"""Writes the gradient of a large matrix or table straight into its lease.

Autograd would make a tensor of it, to be copied there. For a tied embedding it would make two, and
keep the first through the whole backward pass. Where anything could see that tensor, such as a hook
or `autograd.grad`, these functions return it as usual.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional

from shardopt import _torch_private as private

if TYPE_CHECKING:
    from shardopt._params import Param

#: For a smaller weight, the copy takes less time than a function in Python.
LEAST_ELEMENTS = 1 << 18


def call(function: Callable[..., Any], args: Any, kwargs: Any, params: list["Param"]) -> Any:
    """As `function(*args, **kwargs)`, which uses those parameters. Its result has the same bits."""
    way = _WAYS.get(function)
    result = None
    if way is not None and torch.is_grad_enabled():
        weight = next(filter(_is_large_and_trained, params), None)
        if weight is not None and not private.is_transformed():
            result = way(weight, *args, **kwargs)
    return function(*args, **kwargs) if result is None else result


def _is_large_and_trained(param: "Param") -> bool:
    is_large = len(param.shape) == 2 and param.shape.numel() >= LEAST_ELEMENTS
    return is_large and param.tensor.requires_grad


def _leased(param: "Param") -> tuple[torch.Tensor, bool] | None:
    lease, weight = param.unit.backward_lease, param.tensor
    is_seen = private.has_gradient_hooks(weight) or private.post_accumulate_hooks(weight) > 1
    if lease is None or is_seen or torch.is_grad_enabled() or not private.is_full_backward():
        return None
    return param.leased_gradient(lease) if param.is_trained and weight.requires_grad else None


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested


def _linear(param: "Param", *args: Any, **kwargs: Any) -> torch.Tensor | None:
    if kwargs or len(args) < 2 or args[1] is not param.tensor:
        return None
    return _product(param, args[0], args[2] if len(args) > 2 else None, is_linear=True)


def _addmm(param: "Param", *args: Any, **kwargs: Any) -> torch.Tensor | None:
    if kwargs or len(args) != 3 or args[2] is not param.tensor:
        return None
    return _product(param, args[1], args[0], is_linear=False)


def _product(param: "Param", x: Any, bias: Any, is_linear: bool) -> torch.Tensor | None:
    weight, device = param.tensor, param.engine.device.type
    if not _is_plain(x) or x.dim() < 2 or (bias is not None and bias.dim() != 1):
        return None
    if torch.is_autocast_enabled(device):
        if weight.dtype != torch.get_autocast_dtype(device):
            is_tied = is_linear and len(param.names) > 1
            return functional.linear(x, _Early.apply(weight, param), bias) if is_tied else None
        if not x.is_floating_point() or x.dtype == torch.float64:
            return None
        x = x.to(weight.dtype)
    if bias is not None and bias.dtype != weight.dtype:
        return None
    return _Product.apply(x, weight, bias, param, is_linear)  # type: ignore[no-any-return]


def _embedding(param: "Param", ids: Any, weight: Any, **options: Any) -> torch.Tensor | None:
    # In 16 bits, adding row by row would round more often than PyTorch does.
    is_usual = not options.get("scale_grad_by_freq") and not options.get("sparse")
    if weight is not param.tensor or weight.dtype != torch.float32 or not is_usual:
        return None
    padding = options.get("padding_idx")
    return _Lookup.apply(ids, weight, param, padding) if _is_plain(ids) else None


_WAYS: dict[Any, Callable[..., torch.Tensor | None]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    functional.embedding: _embedding,
}


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, param: "Param", is_linear: bool) -> Any:
        ctx.param, ctx.is_linear = param, is_linear
        ctx.save_for_backward(x, weight if ctx.needs_input_grad[0] else None)
        result = functional.linear(x, weight, bias) if is_linear else torch.addmm(bias, x, weight)
        return result.detach()  # A view could not be written in place.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        x, weight = ctx.saved_tensors
        with private.without_subclass_hooks():
            rows, x_rows = gradient.flatten(0, -2), x.flatten(0, -2)
            for_x = for_weight = None
            if weight is not None:
                for_x = rows.mm(weight if ctx.is_linear else weight.t()).view(x.shape)
            factors = (rows.t(), x_rows) if ctx.is_linear else (x_rows.t(), rows)
            if (leased := _leased(ctx.param)) is None:
                for_weight = torch.mm(*factors)
            elif leased[1]:
                torch.mm(*factors, out=leased[0])
            else:
                leased[0].addmm_(*factors)
            return for_x, for_weight, rows.sum(0) if ctx.needs_input_grad[2] else None, None, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Any, weight: Any, param: "Param", padding: int | None) -> Any:
        ctx.param, ctx.padding = param, -1 if padding is None else padding % len(weight)
        ctx.save_for_backward(ids)
        return functional.embedding(ids, weight, padding).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (ids,), (size, width) = ctx.saved_tensors, ctx.param.shape
        with private.without_subclass_hooks():
            leased = _leased(ctx.param)
        if leased is None:
            whole = private.aten.embedding_dense_backward(gradient, ids, size, ctx.padding, False)
            return None, whole, None, None
        table, ids, rows = leased[0], ids.flatten(), gradient.reshape(-1, width)
        if leased[1]:
            table.zero_()
        if ctx.padding >= 0:
            rows = rows.masked_fill((ids == ctx.padding).unsqueeze(1), 0)
        # Each is the one that adds in a fixed order on its device.
        table.index_put_((ids,), rows, True) if table.is_cuda else table.index_add_(0, ids, rows)
        return None, None, None, None


class _Early(torch.autograd.Function):
    """The weight itself, for autocast to round. Its gradient does not wait for the other uses'."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, param: "Param") -> torch.Tensor:
        ctx.param = param
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        with private.without_subclass_hooks():
            if (leased := _leased(ctx.param)) is None:
                return gradient, None
        leased[0].copy_(gradient) if leased[1] else leased[0].add_(gradient)
        return None, None
