"""What a checkpoint holds for Python, beside the engine's tensors and the buffers."""

import contextlib
import io
import pickle
from pathlib import Path
from typing import Any

import torch

from shardopt import _groups, _native
from shardopt._importing import unsafe_cause
from shardopt._model import ShardedModel
from shardopt._native import FileError, UsageError
from shardopt._rules import OwnStep, Update
from shardopt._torch_private import tree_flatten

#: Each rank's array with the modules' extra state, and an outline of the optimizer's own.
_ARRAY = "python"


def _dumps(value: dict[str, Any], what: str) -> bytes:
    file = io.BytesIO()
    try:
        torch.save(value, file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise UsageError(
            f"save: {what} must be made of tensors, numbers, strings, lists and dictionaries, "
            "so that it loads safely"
        ) from error
    return file.getvalue()


def _loads(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.PickleError as error:
        raise FileError(unsafe_cause(error)) from error


def pack_state(state: Any, settings: dict[str, Any]) -> bytes:
    return (
        state
        if isinstance(state, bytes)
        else _dumps({"state": state, "optimizer": settings}, "state")
    )


def unpack_state(data: bytes) -> dict[str, Any]:
    """A C++ trainer's state is bytes of its own."""
    if data.startswith(b"PK\x03\x04"):
        try:
            value = _loads(data)
        except FileError:
            raise
        except RuntimeError:  # An archive, but not PyTorch's.
            value = None
        if isinstance(value, dict) and set(value) == {"state", "optimizer"}:
            return value
    return {"state": data or None}


def common_part(states: list[Any]) -> Any:
    """What all are agreed on. The rest, such as a seed or a place in the data, is a rank's own."""
    first = states[0]
    if all(_are_equal(first, each) for each in states):
        return first
    if not all(isinstance(each, dict) for each in states):
        return None
    return {
        key: value
        for key, value in first.items()
        if all(key in each and _are_equal(value, each[key]) for each in states)
    }


def _are_equal(one: Any, other: Any) -> bool:
    (ones, shape), (others, other_shape) = tree_flatten(one), tree_flatten(other)
    return shape == other_shape and all(
        type(a) is type(b) and (torch.equal(a, b) if torch.is_tensor(a) else a == b)
        for a, b in zip(ones, others, strict=True)
    )


def pack_arrays(update: Update) -> dict[str, torch.Tensor]:
    model = update.model
    outline = update.outline() if isinstance(update, OwnStep) else None
    rest = {"extra": model.buffers.extra_states(), "wide": sorted(model.wide), "own": outline}
    data = _dumps(rest, "the optimizer's state and the modules' extra state")
    return {_ARRAY: torch.frombuffer(bytearray(data), dtype=torch.uint8)}


def _read(folder: Path, rank: int) -> dict[str, Any] | None:
    """None if C++ saved it, or an earlier release."""
    try:
        data = _native.read_saved_array(folder, rank, _ARRAY)
    except FileError:
        return None
    return _loads(data)  # type: ignore[no-any-return]


def saved_rules(model: ShardedModel, run: Path, step: int | None) -> tuple[dict[str, str], bool]:
    """Collective. By name, the rules of the checkpoint that `resume` will try first.

    With them, whether it is from before a user's optimizer could run itself.
    """
    file = io.BytesIO()
    found: tuple[dict[str, str], bool] = {}, False
    if model.engine.ranks.rank == 0:
        with contextlib.suppress(FileError):  # `resume` will say why.
            folder, rules = _native.first_checkpoint(run, step)
            found = rules, _read(folder, 0) is None
    torch.save(found, file)
    return _loads(model.engine.ranks.broadcast("resume", file.getvalue()))  # type: ignore[no-any-return]


def rules_to_continue(update: OwnStep, saved: dict[str, str], is_old: bool) -> list[str] | None:
    """The groups' rules, if kernels made the checkpoint. Only they can use its moments."""
    known, rules = update.model.by_tensor, []
    for group in update.holder.param_groups:
        names = [known[each].name for each in group["params"] if each in known]
        rules.append(
            next((_groups.SAVED_RULES.get(saved[name]) for name in names if name in saved), None)
        )
    if (first := next(filter(None, rules), None)) is None:
        return None
    groups = update.holder.param_groups
    needed = set(_groups.DEFAULTS[first]) - {"ns_fp32"}
    if not is_old or not all(needed <= set(group) for group in groups):
        raise FileError(
            f"the checkpoint has the moments of the rule {first}, and not those of "
            f"{type(update.holder).__name__}. To take only its weights, give it to load_weights"
        )
    return [first] * len(groups)


def own_files(model: ShardedModel, found: _native.Resumed) -> range:
    """By rank, those of this part of the model. If it was in other parts, they are the first's."""
    part, parts = (0, 1) if model.parts is None else (model.parts.rank, model.parts.size)
    if parts != found.parts:
        return range(len(found.states) // found.parts)
    return range(part * len(found.states), (part + 1) * len(found.states))


def _read_own(model: ShardedModel, found: _native.Resumed) -> dict[str, Any] | None:
    files = own_files(model, found)
    return _read(found.folder, files[model.engine.ranks.rank % len(files)])


def fault_of(model: ShardedModel, found: _native.Resumed) -> str:
    """Why this rank could not unpack the checkpoint."""
    try:
        for data in found.states:
            unpack_state(data)
        _read_own(model, found)
    except FileError as error:
        return f"'{found.folder}': {error}. Nothing was loaded"
    return ""


def unpack_arrays(update: Update, found: _native.Resumed) -> None:
    model = update.model
    own = _read_own(model, found)
    if own is None:
        return
    model.buffers.set_extra_states(own["extra"])
    model.wide |= set(own["wide"])
    model.widen()
    if isinstance(update, OwnStep) and own["own"] is not None:
        update.load_outline(own["own"], found.folder, found.missing)
