"""Tensors that keep their shape and type, and raise when their values are touched."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from shardopt._native import UsageError
from shardopt._torch_private import is_compiling, without_subclass_hooks

_VIEWS = frozenset({"data", "detach"})
_PROPERTIES_WITH_VALUES = frozenset(
    {"T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
)
#: Each passes if it changes nothing, as in `model.to(device)`.
_CONVERSIONS = frozenset({"to", "cpu", "cuda", "float", "half", "bfloat16", "contiguous", "type"})
_WITHOUT_VALUES = frozenset(
    """size dim ndimension numel nelement element_size is_floating_point is_complex
    is_contiguous get_device stride is_inference __len__ __hash__ __dir__ requires_grad_
    detach_ register_hook register_post_accumulate_grad_hook new_empty new_zeros new_ones
    new_full new_tensor empty_like zeros_like ones_like full_like
    _has_compatible_shallow_copy_type""".split()  # noqa: SIM905
)


class Guard(torch.Tensor):
    """`refusal` says why there are no values, and what to do."""

    refusal: str

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        guard = next(_guards_in([*args, *kwargs.values()]))
        name = getattr(function, "__name__", "")
        with without_subclass_hooks():
            if name in ("__get__", "__set__"):
                attribute = getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
                if attribute == "data" and name == "__set__":
                    return None if args[1] is args[0] else guard.refuse()
                if attribute in _PROPERTIES_WITH_VALUES:
                    guard.refuse()
                name = attribute if attribute in _VIEWS else "size"
            if name in _VIEWS:
                return guard.alias()
            if name in _CONVERSIONS:
                if guard is not args[0]:  # Only its type and device are read.
                    return function(*args, **kwargs)
                probe = torch.empty(0, dtype=guard.dtype, device=guard.device)
                result = function(probe, *args[1:], **kwargs)
                return (
                    guard
                    if result is probe
                    else result
                    if isinstance(result, str)
                    else guard.refuse()
                )
            if name in _WITHOUT_VALUES or (
                name in ("type_as", "expand_as", "view_as") and guard is not args[0]
            ):
                return function(*args, **kwargs)
        return guard.touched(name)

    def touched(self, function: str) -> Any:
        self.refuse()

    def refuse(self) -> NoReturn:
        if is_compiling():
            raise UsageError("torch.compile cannot trace a sharded model. Run it uncompiled")
        raise UsageError(self.refusal)

    def alias(self) -> Any:
        return guard_like(self, Guard, self.refusal)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded tensor of shape {list(self.shape)}, {self.dtype}>"

    def __format__(self, _: str) -> str:
        return repr(self)

    def __deepcopy__(self, _: Any) -> NoReturn:
        self.refuse()

    def __reduce_ex__(self, _: Any) -> NoReturn:
        self.refuse()


class GuardedParameter(Guard, torch.nn.Parameter):
    """The class of a parameter while its unit is closed."""


class GuardedGradient(Guard):
    """A parameter's `grad`. Code that would clip or apply it fails, and does not skip it."""

    is_zeroed = False

    def touched(self, function: str) -> Any:
        if function != "zero_":
            self.refuse()
        self.is_zeroed = True
        return self


def placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """One NaN, so that even an extension which gets past the guard reads valid memory."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


def guard_like(tensor: torch.Tensor, kind: type[Guard], refusal: str) -> Any:
    guard = placeholder(tensor.shape, tensor.dtype, tensor.device).as_subclass(kind)
    guard.refusal = refusal
    return guard


def _guards_in(values: Any) -> Iterator[Guard]:
    for value in values:
        if isinstance(value, Guard):
            yield value
        elif isinstance(value, list | tuple):
            yield from _guards_in(value)
