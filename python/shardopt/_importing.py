"""Reads another optimizer's state. Files are mapped, and only rank 0 joins one tensor at a time."""

import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from shardopt import _groups, _native
from shardopt._layout import on_host
from shardopt._model import ShardedModel
from shardopt._native import FileError, UsageError
from shardopt._params import Param

#: A tensor's elements in order, in one or more pieces.
Pieces = list[torch.Tensor]

_DEEPSPEED_CLASSES = (
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaleConfig",
    "deepspeed.runtime.fp16.loss_scaler.LossScaleProfile",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
)


@dataclass
class ParamState:
    weight: Pieces = field(default_factory=list)
    moments: dict[str, Pieces] = field(default_factory=dict)
    updates: int | None = None


@dataclass
class Run:
    params: dict[Param, ParamState]
    steps: int
    error: Callable[[str], Exception]
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    groups: list[_groups.Group] | None = None

    def check(self, model: ShardedModel, engine: _native.Optimizer) -> None:
        """Before anything changes."""
        for param, state in self.params.items():
            for pieces in filter(None, (state.weight, *state.moments.values())):
                if (count := sum(piece.numel() for piece in pieces)) != param.shape.numel():
                    raise self.error(
                        f"'{param.name}' has {param.shape.numel()} elements, "
                        f"but was saved with {count}"
                    )
            wanted = engine.moment_names(param.index)
            if param.is_trained and state.moments and set(state.moments) != set(wanted):
                raise self.error(
                    f"'{param.name}' was saved with the moments {sorted(state.moments)}, "
                    f"but its rule has {wanted}"
                )

    def apply(self, model: ShardedModel, engine: _native.Optimizer, rank: int) -> None:
        def joined(pieces: Pieces) -> torch.Tensor | None:
            return torch.cat([on_host(piece) for piece in pieces]) if rank == 0 else None

        for param in model.params:
            state = self.params.get(param, ParamState())
            if state.weight:
                engine.set_weight(param.index, joined(state.weight), False)
            if param.is_trained and engine.moment_names(param.index):
                for name in engine.moment_names(param.index):
                    zeros = [torch.zeros(()).expand(param.shape.numel())]
                    engine.set_moment(param.index, name, joined(state.moments.get(name, zeros)))
                updates = self.steps if state.updates is None else state.updates
                engine.set_update_count(param.index, updates if state.moments else 0)
        engine.set_step_count(self.steps)
        model.buffers.assign(self.buffers)


def _moments(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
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

    run = Run({}, 0, UsageError)
    for key, tensor in zip(keys, tensors, strict=True):
        if not (state := state_dict["state"].get(key)) or tensor not in model.by_tensor:
            continue
        param, moments = model.by_tensor[tensor], _moments(state)
        for moment in moments.values():
            if moment.shape != tensor.shape:
                raise UsageError(
                    f"'{param.name}' has shape {list(tensor.shape)}, "
                    f"but its moments have {list(moment.shape)}"
                )
        run.params[param] = ParamState(
            [],
            {name: [each] for name, each in moments.items()},
            int(state["step"]) if "step" in state else None,
        )
        run.steps = max(run.steps, int(state.get("step", 0)))
    if len(saved_groups) == len(groups):
        run.groups = saved_groups
    return run


class _StandIn:
    """Takes the place of one of DeepSpeed's classes, and only keeps its fields."""

    def __init__(self, *_: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


def _load(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals([(_StandIn, name) for name in _DEEPSPEED_CLASSES]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, EOFError, pickle.PickleError) as error:
        unknown = re.search(r"GLOBAL (\S+) was not", str(error))
        cause = (
            f"it holds an object of the class {unknown[1]}, which is not safe to load"
            if unknown
            else error
        )
        raise FileError(f"cannot read '{path}': {cause}") from error


def _by_rank(folder: Path, pattern: str) -> list[Any]:
    paths = {
        int(match[1]): path
        for path in folder.glob(pattern)
        if (match := re.search(r"pp_rank_(\d+)", path.name))
    }
    if missing := set(range(len(paths))) - set(paths):
        raise FileError(f"'{folder}' lacks the file {pattern} of rank {min(missing)}")
    return [_load(paths[rank]) for rank in range(len(paths))]


def from_deepspeed(folder: Path, model: ShardedModel) -> tuple[Run, dict[str, Any]]:
    if (folder / "latest").is_file():
        folder /= (folder / "latest").read_text().strip()
    if next(folder.glob("*mp_rank_01*"), None):
        raise FileError(
            f"'{folder}' is of a model with tensor or pipeline parallelism, "
            "which shardopt cannot import"
        )
    shards = [
        each["optimizer_state_dict"] for each in _by_rank(folder, "*zero_pp_rank_*_optim_states.pt")
    ]
    if not shards:
        raise FileError(
            f"'{folder}' is no checkpoint of ZeRO stage 1, 2 or 3: "
            "it has no file zero_pp_rank_0_..._optim_states.pt"
        )
    counts = shards[0]["partition_count"]
    if (count := max(counts) if isinstance(counts, list) else counts) != len(shards):
        raise FileError(
            f"'{folder}' was saved by {count} ranks, but has the files of {len(shards)}"
        )
    is_stage_3 = "fp32_flat_groups" in shards[0]
    files = (
        _by_rank(folder, "zero_pp_rank_*_model_states.pt")
        if is_stage_3
        else [_load(folder / "mp_rank_00_model_states.pt")]
    )
    if is_stage_3 and len(files) != len(shards):
        raise FileError(
            f"'{folder}' has the model's files of {len(files)} ranks, and not of all {len(shards)}"
        )
    first = files[0]

    shapes = {name: shape for group in first["param_shapes"] for name, shape in group.items()}
    states = _join_stage_3(shards, shapes) if is_stage_3 else _join_stage_2(shards)
    for name, shape in (first.get("frozen_param_shapes") or {}).items():
        shapes[name] = shape
        states[name] = ParamState(
            _cut([each["frozen_param_fragments"][name].flatten() for each in files], shape.numel())
        )

    # Stage 1 has the frozen weights only in the module's state_dict.
    for name, weight in () if is_stage_3 else first["module"].items():
        if name in model.by_name and not set(model.by_name[name].names) & set(states):
            shapes[name], states[name] = weight.shape, ParamState([weight])

    run = Run({}, first["global_steps"] - first["skipped_steps"], FileError)
    for name, state in states.items():
        if shapes[name].numel() == 0:
            continue
        param = model.by_name.get(name)
        if param is None or param.tensor.shape != shapes[name]:
            raise FileError(
                f"'{folder}' is of another model: "
                f"this one has no '{name}' of shape {list(shapes[name])}"
            )
        run.params[param] = state
    if missing := [
        param.name for param in model.params if param.is_trained and param not in run.params
    ]:
        raise FileError(f"'{folder}' is of another model: it has no '{missing[0]}'")
    run.buffers = {
        name: first["module"][name] for name in first["buffer_names"] if name in first["module"]
    }
    bulky = ("module", "optimizer", "frozen_param_fragments")
    return run, {key: value for key, value in first.items() if key not in bulky}


def _cut(pieces: Pieces, count: int) -> Pieces:
    """Without the padding at the end."""
    kept = []
    for piece in pieces:
        kept.append(piece[:count])
        count -= kept[-1].numel()
    return kept


def _inner_state(optimizer: Any, group: int) -> Mapping[str, Any]:
    state: Mapping[str, Any] = (
        optimizer[group] if isinstance(optimizer, list) else optimizer["state"].get(group, {})
    )
    return state


def _add_piece(
    state: ParamState, master: torch.Tensor, inner: Mapping[str, Any], part: slice
) -> None:
    state.weight.append(master[part])
    for name, moment in _moments(inner).items():
        state.moments.setdefault(name, []).append(moment[part])
    if "step" in inner:
        state.updates = int(inner["step"])


def _join_stage_2(shards: list[Any]) -> dict[str, ParamState]:
    """Each group lies end to end, and is cut into one run for each rank. Stage 1 does the same."""
    states: dict[str, ParamState] = {}
    for shard in shards:
        for group, places in enumerate(shard["param_slice_mappings"]):
            master = shard["single_partition_of_fp32_groups"][group]
            inner = _inner_state(shard["base_optimizer_state"], group)
            for name, place in places.items():
                _add_piece(
                    states.setdefault(name, ParamState()),
                    master,
                    inner,
                    slice(place.start, place.start + place.numel),
                )
    return states


def _join_stage_3(shards: list[Any], shapes: dict[str, torch.Size]) -> dict[str, ParamState]:
    """Each rank has an equal part of each tensor. They lie end to end in the sub-groups."""
    states: dict[str, ParamState] = {}
    group = start = 0
    for name, shape in shapes.items():
        size = -(-shape.numel() // len(shards))
        while size > 0 and start + size > shards[0]["fp32_flat_groups"][group].numel():
            group, start = group + 1, 0
        state = states[name] = ParamState()
        for rank, shard in enumerate(shards):
            own = max(0, min(size, shape.numel() - rank * size))
            inner = _inner_state(shard["optimizer_state_dict"], group)
            _add_piece(state, shard["fp32_flat_groups"][group], inner, slice(start, start + own))
        start += size
    return states
