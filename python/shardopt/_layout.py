"""Builds the engine for a model as it is now, and moves an earlier engine's state into it.

So a model may change after `shard`: a weight is unfrozen, a head replaced or a group added.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from shardopt import _groups, _mesh, _native
from shardopt._native import UsageError
from shardopt._params import Param
from shardopt._settings import Settings
from shardopt._sources import Owned, Slot, in_partition
from shardopt._torch_private import is_dtensor, local_of, own_parameters
from shardopt._units import Division, ParamSpec

TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int8: "int8",
    torch.uint8: "uint8",
}
_AUTOCAST_LAYERS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """As the engine takes values."""
    return tensor.detach().to("cpu", torch.float32).contiguous().view(-1)


@contextlib.contextmanager
def leaving_gpu(tensors: list[nn.Parameter]) -> Iterator[None]:
    """Makes room for the engine, which takes values from the host. They return if it fails."""
    homes = {
        tensor: tensor.device for tensor in tensors if tensor.is_cuda and not is_dtensor(tensor)
    }
    try:
        for tensor in homes:
            tensor.data = tensor.data.cpu()
        yield
    except BaseException:
        for tensor, device in homes.items():
            tensor.data = tensor.data.to(device)
        raise


def is_left_to_autocast(spec: ParamSpec) -> bool:
    """Whether its layers are expected to use it only where autocast rounds it.

    A wrong answer costs time and changes no value, since each use is checked.
    """
    return not is_dtensor(spec.tensor) and all(map(_is_stock_layer, spec.owners))


def _is_stock_layer(module: nn.Module) -> bool:
    kind = type(module)
    if (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return True
    return kind in _AUTOCAST_LAYERS and set(own_parameters(module)) == {"weight", "bias"}


@dataclass
class Plan:
    """What the engine must know of the parameters."""

    division: Division
    #: The param groups that have rules, by their index.
    groups: dict[int, _groups.Group]
    #: For each parameter that needs a gradient. No kernel updates one of another index.
    group_of: dict[nn.Parameter, int]
    shown_dtypes: dict[nn.Parameter, torch.dtype]

    def require_usable(self, tensors: list[nn.Parameter]) -> None:
        """As the engine will, but before the model has lost any."""
        for tensor in tensors:
            dtype, values = self.shown_dtypes[tensor], local_of(tensor).detach()
            if tensor.is_meta or not dtype.is_floating_point or _fits(values, dtype):
                continue
            is_mask = tensor not in self.group_of and _fits(
                values.masked_fill(values.isinf() | (values <= -1e9), 0), dtype
            )
            if not is_mask:
                name = self.division.params[tensor].names[0]
                raise UsageError(f"'{name}' has a value that is not finite in {dtype}")

    def make_engine(
        self, ranks: _native.Ranks, parts: _native.Ranks | None, settings: Settings, stream: int
    ) -> _native.Optimizer:
        """Collective."""
        division, options = self.division, settings.options
        groups = list(self.groups.values())
        options.adam.decoupled = _groups.is_decoupled(groups)
        if (corrects_bias := _groups.corrects_bias(groups)) is not None:
            options.adam.bias_correction = corrects_bias
        # The units that are open around each other, and one for the transfers that run ahead.
        options.max_open_leases = max(3, 1 + max(len(unit.chain) for unit in division.units))
        unchanging = _native.ParamGroup(_native.Rule.sgd(0, False), 0)
        native_groups = {
            index: _groups.to_native(self.groups[index]) if index in self.groups else unchanging
            for index in set(self.group_of.values())
        }
        unit_index = {unit: index for index, unit in enumerate(division.units)}
        specs = []
        for tensor, spec in division.params.items():
            group = self.groups.get(self.group_of.get(tensor, -1), {})
            shown = self.shown_dtypes[tensor]
            specs.append(
                (
                    *(unit_index[spec.chain[-1]], spec.names, local_of(tensor).shape),
                    *(TYPES[shown], shown != tensor.dtype, self.group_of.get(tensor)),
                    *(group.get("row_blocks", 1), group.get("row_splits", [])),
                    _mesh.slice_of(tensor),
                )
            )
        names = [unit.name for unit in division.units]
        policies = settings.stage, settings.precision, settings.offload
        return _native.Optimizer.make(
            ranks, parts, names, specs, native_groups, options, *policies, stream
        )


def _fits(values: torch.Tensor, dtype: torch.dtype) -> bool:
    return bool(torch.stack(values.aminmax()).to(dtype).isfinite().all())


class _Earlier(Owned):
    """A slot of an engine, read only when it is needed. All of them may not fit in memory."""

    def __init__(self, slot: Slot) -> None:
        slot.engine.wait(slot.name)
        super().__init__(slot, torch.empty(0, dtype=torch.float32, device="cpu"))
        self._read = functools.partial(slot.engine.native.read_shard, slot.param.index, slot.slot)

    def local(self) -> torch.Tensor:
        values = self._local.new_empty(self.partition.own.stop - self.partition.own.start)
        self._read(values)
        return values


@dataclass
class Held:
    """A parameter's shards in an engine that is about to be replaced. They keep it alive."""

    #: None if only the weight goes on.
    index: int | None
    slots: dict[str, Owned] = field(default_factory=dict)

    @staticmethod
    def of(param: Param, has_ema: bool) -> "Held":
        names = _slot_names(param, has_ema) if param.engine.native.is_set(param.index) else ()
        return Held(param.index, {name: _Earlier(Slot(param, name)) for name in names})

    @staticmethod
    def weight_of(param: Param) -> "Held":
        is_set = param.engine.native.is_set(param.index)
        return Held(None, {"master": _Earlier(Slot(param, "master"))} if is_set else {})

    def restore(self, param: Param, has_ema: bool) -> None:
        """Collective. The engine must then publish the master, if there is one."""
        for name in _slot_names(param, has_ema):
            source = self.slots.get(name, self.slots.get("master") if name == "ema" else None)
            if source is not None:
                values = on_host(in_partition(source, param.partition))
                param.engine.native.write_shard(param.index, name, values)


def _slot_names(param: Param, has_ema: bool) -> Iterator[str]:
    yield "master"
    if param.is_trained:
        yield from param.engine.native.moment_names(param.index)
        yield from ["ema"] if has_ema else []
