"""Gives the engine another optimizer's state. Each rank reads only its own share of it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from shardopt import _buffers, _groups
from shardopt._layout import TYPES
from shardopt._model import ShardedModel
from shardopt._native import UsageError
from shardopt._tensor import ShardedTensor

#: A tensor's elements in order, in one or more pieces.
Pieces = list[torch.Tensor]


@dataclass
class ParamState:
    shape: torch.Size
    weight: Pieces = field(default_factory=list)
    moments: dict[str, Pieces] = field(default_factory=dict)
    updates: int | None = None


@dataclass
class Run:
    origin: str
    params: dict[str, ParamState]
    steps: int
    allow_missing: bool = False
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    groups: list[_groups.Group] | None = None

    def for_engine(self) -> tuple[str, list[Any], int, bool, _buffers.Stored]:
        params = [
            (
                name,
                list(state.shape),
                _array(state.weight) if state.weight else None,
                {slot: _array(pieces) for slot, pieces in state.moments.items()},
                state.updates,
            )
            for name, state in self.params.items()
        ]
        buffers = {name: _buffers.pack(each) for name, each in self.buffers.items()}
        return self.origin, params, self.steps, self.allow_missing, buffers


def _array(pieces: Pieces) -> tuple[str, list[torch.Tensor]]:
    dtype = pieces[0].dtype if pieces[0].dtype in TYPES else torch.float32
    whole = (each.whole() if isinstance(each, ShardedTensor) else each for each in pieces)
    flat = [each.detach().to("cpu", dtype).contiguous().view(-1) for each in whole]
    return TYPES[dtype], [each.view(torch.uint8) for each in flat if len(each)]


def unsafe_cause(error: Exception) -> str:
    """Of an error of `torch.load`."""
    unknown = re.search(r"GLOBAL (\S+) was not", str(error))
    if unknown is None:
        return str(error)
    return f"it holds an object of the class {unknown[1]}, which is not safe to load"


def moments_in(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {
        name: each
        for name, each in state.items()
        if name not in ("step", "ema") and isinstance(each, torch.Tensor)
    }


def from_state_dict(
    state_dict: Mapping[str, Any], model: ShardedModel, groups: list[_groups.Group]
) -> Run:
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
        raise UsageError(
            "import_state_dict needs an optimizer's state_dict, "
            "which has 'state' and 'param_groups'"
        )
    saved_groups = state_dict["param_groups"]
    keys = [key for group in saved_groups for key in group["params"]]
    if all("param_names" in group for group in saved_groups):
        tensors = [
            model.find(name).tensor for group in saved_groups for name in group["param_names"]
        ]
    else:
        own = [tensor for group in groups for tensor in group["params"]]
        everything = [tensor for root in model.roots.values() for tensor in root.parameters()]
        tensors = own if len(own) == len(keys) else everything
        if len(tensors) != len(keys):
            raise UsageError(
                f"the state_dict has {len(keys)} parameters, and the optimizer {len(own)}"
            )
        if len(saved_groups) > 1 and [len(group["params"]) for group in saved_groups] != [
            len(group["params"]) for group in groups
        ]:
            raise UsageError(
                "the state_dict has no names, so shard() must be given the same param groups, "
                "in the same order"
            )
        if (
            len(saved_groups) == 1
        ):  # The model's order, which splitting a group for Muon would change.
            tensors = (
                tensors
                if len(groups) == 1
                else [tensor for tensor in everything if tensor in set(tensors)]
            )

    run = Run("the state_dict", {}, 0, allow_missing=True)
    for key, tensor in zip(keys, tensors, strict=True):
        if not (state := state_dict["state"].get(key)) or tensor not in model.by_tensor:
            continue
        param, moments = model.by_tensor[tensor], moments_in(state)
        for moment in moments.values():
            if moment.shape != tensor.shape:
                raise UsageError(
                    f"'{param.name}' has shape {list(tensor.shape)}, "
                    f"but its moments have {list(moment.shape)}"
                )
        run.params[param.name] = ParamState(
            param.shape,
            [],
            {name: [each] for name, each in moments.items()},
            int(state["step"]) if "step" in state else None,
        )
        run.steps = max(run.steps, int(state.get("step", 0)))
    if len(saved_groups) == len(groups):
        run.groups = saved_groups
    return run
