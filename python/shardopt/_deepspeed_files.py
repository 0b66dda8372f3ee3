"""Reads a checkpoint of DeepSpeed's ZeRO. Files are mapped, and no code in them runs."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardopt._importing import ParamState, Pieces, Run, moments_in, unsafe_cause
from shardopt._model import ShardedModel
from shardopt._native import FileError

_DEEPSPEED_CLASSES = (
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.fp16.loss_scaler.LossScaleConfig",
    "deepspeed.runtime.fp16.loss_scaler.LossScaleProfile",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
)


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
        raise FileError(f"cannot read '{path}': {unsafe_cause(error)}") from error


def _verify(path: Path) -> None:
    """`torch.load` passes over the archive's checksums. One of 0 was never computed."""
    try:
        with zipfile.ZipFile(path) as archive:
            for member in filter(lambda each: each.CRC, archive.infolist()):
                with archive.open(member) as file:
                    while file.read(1 << 24):
                        pass
    except (OSError, EOFError, zipfile.BadZipFile) as error:
        raise FileError(f"'{path}' is damaged or cut short: {error}") from error


def folder_of(path: Path, rank: int, ranks: int) -> Path:
    """The step's folder. Each rank verifies some of its files."""
    if (path / "latest").is_file():
        path /= (path / "latest").read_text("utf-8-sig", "replace").strip()
    for file in sorted(path.glob("*mp_rank_*_states.pt"))[rank::ranks]:
        _verify(file)
    return path


def _by_rank(folder: Path, pattern: str) -> list[Any]:
    paths = {
        int(match[1]): path
        for path in folder.glob(pattern)
        if (match := re.search(r"pp_rank_(\d+)", path.name))
    }
    if missing := set(range(len(paths))) - set(paths):
        raise FileError(f"'{folder}' lacks the file {pattern} of rank {min(missing)}")
    return [_load(paths[rank]) for rank in range(len(paths))]


def read(folder: Path, model: ShardedModel) -> tuple[Run, dict[str, Any]]:
    """With the rest of the model's file."""
    try:
        return _read(folder, model)
    except (LookupError, TypeError, AttributeError) as error:
        raise FileError(
            f"a file in '{folder}' is not as DeepSpeed's ZeRO writes it: {error!r}"
        ) from error


def _read(folder: Path, model: ShardedModel) -> tuple[Run, dict[str, Any]]:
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
    _require_one_step(folder, [each["global_steps"] for each in files])
    inner = [
        each["optimizer_state_dict" if is_stage_3 else "base_optimizer_state"] for each in shards
    ]
    _require_one_step(folder, [_step_of(each) for each in inner])

    shapes = {name: shape for group in first["param_shapes"] for name, shape in group.items()}
    states = _join_stage_3(shards, shapes) if is_stage_3 else _join_stage_2(shards, shapes)
    for name, shape in (first.get("frozen_param_shapes") or {}).items():
        states[name] = ParamState(
            shape,
            _cut([each["frozen_param_fragments"][name].flatten() for each in files], shape.numel()),
        )

    # Stage 1 has the frozen weights only in the module's state_dict.
    for name, weight in () if is_stage_3 else first["module"].items():
        if name in model.by_name and not set(model.by_name[name].names) & set(states):
            states[name] = ParamState(weight.shape, [weight])

    states = {name: state for name, state in states.items() if state.shape.numel() > 0}
    run = Run(str(folder), states, first["global_steps"] - first["skipped_steps"])
    run.buffers = {
        name: first["module"][name] for name in first["buffer_names"] if name in first["module"]
    }
    bulky = ("module", "optimizer", "frozen_param_fragments")
    return run, {key: value for key, value in first.items() if key not in bulky}


def _step_of(optimizer: Any) -> int | None:
    """It is in the state or in the groups, as the optimizer has it."""
    if not isinstance(optimizer, list):
        optimizer = [*optimizer["state"].values(), *optimizer.get("param_groups", ())]
    return max((int(each["step"]) for each in optimizer if "step" in each), default=None)


def _require_one_step(folder: Path, by_rank: list[int | None]) -> None:
    if len(set(by_rank) - {None}) > 1:
        raise FileError(f"the files in '{folder}' are of different steps. By rank: {by_rank}")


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
    for name, moment in moments_in(inner).items():
        state.moments.setdefault(name, []).append(moment[part])
    if "step" in inner:
        state.updates = int(inner["step"])


def _join_stage_2(shards: list[Any], shapes: dict[str, torch.Size]) -> dict[str, ParamState]:
    """Each group lies end to end, and is cut into one run for each rank. Stage 1 does the same."""
    states: dict[str, ParamState] = {}
    for shard in shards:
        for group, places in enumerate(shard["param_slice_mappings"]):
            master = shard["single_partition_of_fp32_groups"][group]
            inner = _inner_state(shard["base_optimizer_state"], group)
            for name, place in places.items():
                _add_piece(
                    states.setdefault(name, ParamState(shapes[name])),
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
        state = states[name] = ParamState(shape)
        for rank, shard in enumerate(shards):
            own = max(0, min(size, shape.numel() - rank * size))
            inner = _inner_state(shard["optimizer_state_dict"], group)
            _add_piece(state, shard["fp32_flat_groups"][group], inner, slice(start, start + own))
        start += size
    return states
