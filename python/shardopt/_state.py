"""An optimizer's `state`, which is the engine's moments or that of the user's own optimizer."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardopt import _native
from shardopt._model import ShardedModel
from shardopt._native import UsageError
from shardopt._params import Param
from shardopt._sources import Owned, Slot
from shardopt._tensor import ShardedTensor, shard_like
from shardopt._torch_private import plain_tensors, tree_leaves, tree_map_only

State = dict[Any, dict[str, Any]]


def tensor_of(param: Param, slot: str) -> torch.Tensor:
    return param.wrap(ShardedTensor.dense(Slot(param, slot), param.shape))


def write(param: Param, slot: str, values: torch.Tensor | None) -> None:
    """Collective. None stands for zeros."""
    target = ShardedTensor.dense(Slot(param, slot), param.shape)
    with plain_tensors():
        target.zero_() if values is None else target.copy_(param.unwrap(values))


class Moments:
    """Shows the engine's moments as PyTorch's optimizers show theirs, and takes changes back."""

    def __init__(self, model: ShardedModel) -> None:
        self._model = model
        self._shown: dict[Param, tuple[dict[str, Any], int]] = {}

    def show(self, state: State, params: list[Param]) -> None:
        native = self._model.engine.native
        for param in params:
            count = native.update_count(param.index)
            names = native.moment_names(param.index)
            entry = self._shown[param][0] if param in self._shown else {}
            if count == 0 or not names:
                self._shown.pop(param, None)
                state.pop(param.tensor, None)
                continue
            with plain_tensors():
                if list(entry)[1:] != names:
                    entry = {"step": torch.zeros((), dtype=torch.float64, device="cpu")}
                    entry |= {name: tensor_of(param, name) for name in names}
                entry["step"].fill_(count)
            state[param.tensor].update(entry)
            self._shown[param] = entry, count

    def take(self, state: State, params: list[Param]) -> None:
        """Collective if the user has removed or replaced something."""
        native, changed = self._model.engine.native, []
        for old in [each for each in self._shown if each.index < 0]:  # It was sharded anew.
            del self._shown[old]
            state.pop(old.tensor, None)
            self.show(state, [each for each in params if each.tensor is old.tensor])
        for param in params:
            given = state.get(param.tensor, {})
            entry, count = self._shown.get(param, ({}, 0))
            names = native.moment_names(param.index) if given or entry else []
            for name in [name for name in names if given.get(name) is not entry.get(name)]:
                write(param, name, given.get(name))
                changed.append(param)
            # SGD has no count, and the engine's only says that there is a moment.
            wanted = int(given.get("step", count or 1)) if given else 0
            if names and wanted != count:
                native.set_update_count(param.index, wanted)
                changed.append(param)
        self.show(state, changed)

    def require_fit(self, param: Param, entry: Mapping[str, Any], wanted: list[str]) -> None:
        given = [
            name for name, each in entry.items() if name not in ("step", "ema") and each is not None
        ]
        if given and set(given) != set(wanted):
            raise UsageError(
                f"'{param.name}' was saved with the moments {sorted(given)}, "
                f"but its rule has {wanted}"
            )
        for name in given:
            if entry[name].shape != param.tensor.shape:
                raise UsageError(
                    f"'{param.name}' has shape {list(param.tensor.shape)}, "
                    f"but its moments have {list(entry[name].shape)}"
                )


def shard_state(model: ShardedModel, optimizer: torch.optim.Optimizer) -> None:
    """Keeps only this rank's part of each whole tensor that has its parameter's shape."""
    for tensor, entry in optimizer.state.items():
        param = model.by_tensor.get(tensor) if isinstance(tensor, nn.Parameter) else None
        if param is None or param.partition.is_replicated or param.shape.numel() == 1:
            continue
        for name, value in entry.items():
            if type(value) is torch.Tensor and value.shape == param.shape:
                entry[name] = ShardedTensor.dense(shard_like(param.weight, value), param.shape)


def lendable(value: Any) -> list[Owned]:
    """The sources in `value` of which each rank has only a part."""
    sharded = [each for each in tree_leaves(value) if isinstance(each, ShardedTensor)]
    sources = dict.fromkeys(each.source for each in sharded if each.is_dense)
    return [s for s in sources if isinstance(s, Owned) and not s.partition.is_replicated]


def outline_of(value: Any) -> Any:
    """`value` with a note in place of each tensor that is lent. It is the same on all ranks."""

    def note(tensor: ShardedTensor) -> Any:
        source = tensor.source
        if not isinstance(source, Owned) or source.lent_as is None or not tensor.is_dense:
            return tensor.whole()
        sizes = source.partition.sizes
        pieces = [(source.engine.native.owner_of(i), size) for i, size in enumerate(sizes)]
        described = {"array": source.lent_as, "dtype": tensor.dtype, "shape": list(tensor.shape)}
        return {_NOTE: described | {"pieces": pieces}}

    with plain_tensors():
        return tree_map_only(ShardedTensor, note, value)


_NOTE = "shardopt array"


def from_outline(outline: Any, folder: Path, param: Param | None, device: torch.device) -> Any:
    """The reverse. Of what has the shape of `param`, it reads only a shard."""
    if isinstance(outline, dict) and _NOTE in outline:
        return _read(outline[_NOTE], folder, param, device)
    if isinstance(outline, dict):
        return {key: from_outline(each, folder, param, device) for key, each in outline.items()}
    if isinstance(outline, list | tuple):
        return type(outline)(from_outline(each, folder, param, device) for each in outline)
    return outline


def _read(
    note: dict[str, Any], folder: Path, param: Param | None, device: torch.device
) -> torch.Tensor:
    shape, dtype = torch.Size(note["shape"]), note["dtype"]
    if param is not None and (shape != param.shape or math.prod(shape) == 1):
        param = None
    own = param.partition.own if param else slice(0, shape.numel())
    values = torch.empty(own.stop - own.start, dtype=dtype, device="cpu")
    first = 0
    for rank, size in note["pieces"]:
        start, stop = max(own.start, first), min(own.stop, first + size)
        if start < stop:
            data = bytearray(_native.read_saved_array(folder, rank, note["array"]))
            saved = torch.frombuffer(data, dtype=dtype)
            values[start - own.start : stop - own.start] = saved[start - first : stop - first]
        first += size
    if param is None or param.partition.is_replicated:
        return values.view(shape).to(device)
    return ShardedTensor.dense(Owned(param.weight, values.to(device)), shape)
