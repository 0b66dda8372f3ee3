"""The classes that a sharded parameter and its views have. They see each of its uses.

While its unit is open, a parameter is an ordinary tensor over the lease, and a use only tells the
backward pass where it will need the weight again. Any other use is of a `ShardedTensor` over the
master weights, or of a whole copy of them: a use outside the unit, a write, or one of a narrow
parameter that autocast would not have rounded.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn

from shardopt import _direct
from shardopt import _torch_private as private
from shardopt._native import UsageError
from shardopt._tensor import ShardedTensor, without_cpu_index
from shardopt._torch_private import plain_tensors, tree_map_only, without_subclass_hooks

if TYPE_CHECKING:
    from shardopt._params import Param

#: The attribute of a tensor that has its `Param`.
KEY = "_shardopt"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: They are about the tensor itself, whatever it shows.
_OF_THE_TENSOR = _names(
    """size dim ndimension numel nelement stride storage_offset is_contiguous is_floating_point
    is_complex get_device is_inference is_conj is_neg is_signed __len__ __hash__ __dir__ grad
    backward requires_grad_ detach_ register_hook register_post_accumulate_grad_hook retain_grad
    _is_view _use_count _has_compatible_shallow_copy_type"""
)
#: They read its type, and no value.
_OF_THE_TYPE = _names(
    """dtype element_size itemsize nbytes result_type new new_empty new_zeros new_ones new_full
    new_tensor empty_like zeros_like ones_like full_like"""
)
_ATTRIBUTES_WITH_VALUES = _names("data T mT H mH real imag __cuda_array_interface__")
#: Each gives the tensor itself if it changes nothing. One that is no first operand lends its type.
_CONVERSIONS = _names("to cpu cuda float half bfloat16 contiguous type type_as")
_WITHOUT_GRADIENT = _names(
    "data detach tolist numpy item data_ptr untyped_storage __array__ __dlpack__"
)
#: Autocast rounds all their operands.
_AUTOCAST = _names(
    "linear addmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
_ASSIGNMENTS = _names(
    """__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__
    __iand__ __ior__ __ixor__ __ilshift__ __irshift__ broadcast all_reduce"""
)


class Tracked(torch.Tensor):
    """A parameter, or a view of its storage."""

    # For the compiler, which can then share one graph among equal blocks.
    is_open: ClassVar[bool] = False
    is_narrow: ClassVar[bool] = False

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            name = name_of(function)
            if name == "dtype" and cls.is_narrow:
                return torch.float32
            if _is_traceable(function, name, types, args, kwargs):
                with without_subclass_hooks():
                    return function(*args, **kwargs)
        return _use(function, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        with without_subclass_hooks():
            return repr(_sharded(self))

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        ordinary = _ordinary(self)
        vars(ordinary).update(copy.deepcopy(vars(ordinary), memo))
        return ordinary

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _ordinary(self).__reduce_ex__(protocol)


private.compile_only_inlined(Tracked.__torch_function__)


@functools.cache
def parameter_class(kind: type[nn.Parameter], is_open: bool, is_narrow: bool) -> type:
    flags = {"is_open": is_open, "is_narrow": is_narrow, "__module__": "shardopt"}
    return type(kind.__name__, (Tracked, kind), flags)


def param_of(tensor: object) -> "Param | None":
    return vars(tensor).get(KEY) if isinstance(tensor, torch.Tensor) else None


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


def _is_about_the_tensor(function: Any, name: str) -> bool:
    if getattr(function, "__name__", "") == "__get__":
        return name not in _ATTRIBUTES_WITH_VALUES and name not in _OF_THE_TYPE
    return name in _OF_THE_TENSOR


def _may_write(name: str, kwargs: dict[str, Any]) -> bool:
    """By PyTorch's conventions. An operator of `torch.ops` has a schema instead."""
    is_in_place = name.endswith("_") and not name.endswith("__")
    if is_in_place or name in _ASSIGNMENTS or kwargs.get("inplace"):
        return True
    return kwargs.get("out") is not None or kwargs.get("max_norm") is not None


def _is_traceable(function: Any, name: str, types: Any, args: Any, kwargs: Any) -> bool:
    if _is_about_the_tensor(function, name) or (name == "dtype" and types[0] is not Tracked):
        return True
    is_written = _may_write(name, kwargs) and (len(kwargs) > 0 or isinstance(args[0], Tracked))
    if is_written or name == "data" or name == "__set__":
        return False
    for kind in types:
        if issubclass(kind, Tracked):
            if not kind.is_open:
                return False
            if kind.is_narrow and not _is_rounded(name, args[0].device.type):
                return False
    return True


def _is_rounded(name: str, device: str) -> bool:
    return name in _AUTOCAST and torch.is_autocast_enabled(device)


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for each in values:
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, list | tuple):
            yield from tensors_in(each)


def _tracked_in(args: Any, kwargs: dict[str, Any]) -> list[Tracked]:
    return [each for each in tensors_in((*args, *kwargs.values())) if isinstance(each, Tracked)]


def _require_no_statistics(name: str, args: Any) -> None:
    """These kernels write them without saying so."""
    for each in args[1:3] if name in ("batch_norm", "instance_norm") else ():
        if param := param_of(each):
            raise UsageError(
                f"'{param.name}' is a parameter that holds running statistics. Make it a buffer"
            )


@torch.compiler.disable(reason="shardopt gathers a weight for this use")  # type: ignore[untyped-decorator]
def _use(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = name_of(function)
    with without_subclass_hooks():
        if name == "__set__" or name == "__delete__":
            return _set(function, *args)
        if name == "grad" and function is not torch.autograd.grad:
            return gradient_of(args[0])
        if _is_about_the_tensor(function, name) or private.is_compiler_at_work():
            return function(*args, **kwargs)
        if private.is_in_compiled_graph():
            return function(*args, **kwargs)
        if name == "_cudnn_rnn_flatten_weight":  # It would give the weights another storage.
            return None

        ours = _tracked_in(args, kwargs)
        if kwargs.get("training") or kwargs.get("use_input_stats"):
            _require_no_statistics(name, args)
        if written := written_in(function, name, args, kwargs, Tracked):
            return _write(function, name, args, kwargs, written)
        if all(_is_in_lease(vars(each)[KEY], name) for each in ours):
            return _use_lease(function, name, args, kwargs, ours)
        return _use_masters(function, name, args, kwargs)


def _is_in_lease(param: "Param", name: str) -> bool:
    if param.is_released or not param.unit.is_open:
        return False
    if not param.is_narrow:
        return name != "numpy" and name != "__array__"  # NumPy would not follow the storage.
    device = param.engine.device.type
    return _is_rounded(name, device) and torch.get_autocast_dtype(device) == param.shown_dtype


def _use_lease(function: Any, name: str, args: Any, kwargs: Any, ours: list[Tracked]) -> Any:
    params: list[Param] = [vars(each)[KEY] for each in ours]
    for param in params:
        param.engine.follow_stream()
    result = _direct.call(function, args, kwargs, params)
    for output in tensors_in([result]):
        base = next((each for each in ours if private.is_alias_of(output, each)), None)
        if base is None:
            for passes in {each.passes for each in params}:
                passes.watch(output)
        elif type(output) is torch.Tensor:
            output.__class__ = Tracked
            vars(output)[KEY] = vars(base)[KEY]
    return result


def _sharded(tensor: torch.Tensor) -> ShardedTensor:
    param: Param = vars(tensor)[KEY]
    if tensor is param.tensor:
        return ShardedTensor.dense(param.weight, param.shape)
    return ShardedTensor.of(param.weight, tensor, dtype=param.dtype if param.is_narrow else None)


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    param: Param = vars(tensor)[KEY]
    with without_subclass_hooks():
        values = _sharded(tensor).whole()
        if tensor is not param.tensor:
            return values.requires_grad_(tensor.requires_grad)
        ordinary: nn.Parameter = private.as_parameter(param.kind, values, tensor.requires_grad)
    vars(ordinary).update(ordinary_attributes(tensor))
    return ordinary


def ordinary_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {key: value for key, value in vars(tensor).items() if not key.startswith(KEY)}


class _Gathered(torch.autograd.Function):
    """Whole values, whose gradient goes to the tensor that they are of."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return values.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def _use_masters(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if name in _CONVERSIONS:
        args, kwargs = without_cpu_index((args, kwargs))
        args = (first, *tree_map_only(Tracked, _sharded, args[1:]))
        if isinstance(first, Tracked):
            probe = _sharded(first).new_empty(0)
            if (converted := function(probe, *args[1:], **kwargs)) is probe:
                return first
            if isinstance(converted, str):
                return converted

    has_data = any(
        each.dim() > 0 and not isinstance(each, Tracked | ShardedTensor)
        for each in tensors_in((*args, *kwargs.values()))
    )

    copies: list[torch.Tensor] = []

    def resolve(tensor: Tracked) -> torch.Tensor:
        param, sharded = vars(tensor)[KEY], _sharded(tensor)
        if name in _OF_THE_TYPE:
            return sharded
        is_differentiated = (
            torch.is_grad_enabled() and tensor.requires_grad and name not in _WITHOUT_GRADIENT
        )
        param.needs_fp32 |= is_differentiated or (param.unit.is_open and param.passes.is_training)
        if not (is_differentiated or has_data or name in _CONVERSIONS):
            return sharded
        copies.append(sharded.whole())
        return _Gathered.apply(tensor, copies[-1]) if is_differentiated else copies[-1]

    given, named = tree_map_only(Tracked, resolve, (args, kwargs))
    if name in _WITHOUT_GRADIENT and function.__name__ != "__get__":
        return getattr(given[0], name)(*given[1:], **named)  # ShardedTensor has its own.
    result = given[0].detach() if name == "data" else function(*given, **named)

    # A view must not be of a copy, where a write would be lost.
    view = next(tensors_in([result]), None)
    if view is None or not any(private.is_alias_of(view, each) for each in copies):
        return result
    if view.requires_grad:
        return _use_lease(function, name, args, kwargs, _tracked_in(args, kwargs))
    given, named = tree_map_only(Tracked, _sharded, (args, kwargs))
    return function(*given, **named)


def written_in(
    function: Any, name: str, args: Any, kwargs: dict[str, Any], kind: type
) -> list[Any]:
    """The arguments of that class which a call changes in place."""
    if operators := private.operators_of(function):
        targets: list[Any] = [private.written_arguments(each, args, kwargs) for each in operators]
    elif not _may_write(name, kwargs):
        return []
    elif kwargs.get("out") is not None:
        targets = [kwargs["out"]]
    elif kwargs.get("max_norm") is not None:
        targets = [args[1]]
    else:
        targets = [args[0] if args else kwargs.get("tensor")]
    return [each for each in tensors_in(targets) if isinstance(each, kind)]


def _write(function: Any, name: str, args: Any, kwargs: Any, written: list[Tracked]) -> Any:
    if kwargs.get("max_norm") is not None:
        with torch.no_grad():
            rows = args[0].contiguous()
            torch.embedding_renorm_(
                _sharded(args[1]), rows, kwargs["max_norm"], kwargs["norm_type"]
            )
        return _use(function, args, kwargs | {"max_norm": None})

    is_autograd_off = getattr(function, "__module__", None) in (
        "torch.nn.init",
        "torch.distributed.distributed_c10d",
    )
    is_autograd_off |= any(each.namespace != "aten" for each in private.operators_of(function))
    if torch.is_grad_enabled() and not is_autograd_off and any(t.requires_grad for t in written):
        raise RuntimeError(
            "a leaf Variable that requires grad, or a view of one, is being used in an in-place "
            f"operation: '{vars(written[0])[KEY].name}'"
        )
    standing = {id(each): _sharded(each) for each in written}
    given = tree_map_only(
        Tracked,
        lambda each: standing[id(each)] if id(each) in standing else _sharded(each),
        (args, kwargs),
    )
    result = function(*given[0], **given[1])
    with plain_tensors():
        torch.autograd.graph.increment_version(written)
    for each in written:
        vars(each)[KEY].note_version()
    return next((each for each in written if standing[id(each)] is result), result)


def gradient_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Within a hook it is this rank's own, as under DDP."""
    param: Param = vars(tensor)[KEY]
    is_local = tensor is not param.tensor or private.is_compiler_at_work()
    if is_local or (private.backward_task() != -1 and tensor.grad is not None):
        return tensor.grad
    gradient = param.passes.gradients.of(param)
    return None if gradient is None else param.wrap(gradient)


def set_gradient(tensor: torch.Tensor, value: torch.Tensor | None) -> None:
    param: Param = vars(tensor)[KEY]
    is_own = private.backward_task() != -1 and tensor.grad is not None
    tensor.grad = None
    local = None if value is None else param.unwrap(value)
    if not is_own:
        param.passes.gradients.replace(param, local)
    elif local is not None:
        param.add_gradient(local)


def _set(function: Any, tensor: torch.Tensor, value: Any = None) -> None:
    param: Param = vars(tensor)[KEY]
    attribute = function.__self__.__name__
    if attribute == "data":
        _set_data(tensor, value)
    elif attribute != "grad" or tensor is not param.tensor:
        setattr(tensor, attribute, value)
    else:
        set_gradient(tensor, value)


def _set_data(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if values is tensor:
        return
    param, target = vars(tensor)[KEY], _sharded(tensor)
    values = _sharded(values) if isinstance(values, Tracked) else values.detach()
    if (values.shape, values.dtype, values.device) == (target.shape, target.dtype, target.device):
        target.data = values
    elif param.stand_in is not None:
        param.stand_in.data = values.whole() if isinstance(values, ShardedTensor) else values
    else:
        # As in `model.half()` or a resized embedding. The next pass or step shards it anew.
        param.release(values.whole() if isinstance(values, ShardedTensor) else values)
