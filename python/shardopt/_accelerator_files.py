"""`save_state` and `load_state`. accelerate handles all but the optimizers' shards."""

import contextlib
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

from accelerate.utils import MODEL_NAME, SCHEDULER_NAME

from shardopt import _job, _launch, _state_folder
from shardopt._accelerated import SecondOptimizer
from shardopt._model import owners_of
from shardopt._native import FileError, Ranks, UsageError
from shardopt._state_folder import SHARDS
from shardopt._tensor import ShardedTensor

if TYPE_CHECKING:
    from shardopt.accelerate import Accelerator

#: The seconds that another rank waits for rank 0, which often removes old checkpoints first.
_PATIENCE = 30


def save(accelerator: "Accelerator", given: str | None, write: Callable[[str], Any]) -> Path:
    project, ranks = accelerator.project_configuration, accelerator._ranks
    if is_numbered := project.automatic_checkpoint_naming:
        folder = Path(project.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
    elif given is None:
        raise UsageError("save_state needs a folder, or automatic_checkpoint_naming")
    else:
        folder = Path(given)

    if not ranks.meet("save_state", ascii(str(folder)), _PATIENCE if ranks.rank else None):
        if ranks.rank != 0:  # As under DDP, such a rank writes only the state of its generators.
            with _without_shards(accelerator):
                write(str(folder))
            return folder
        ranks = Ranks.alone()
    partial, iteration = _state_folder.begin(ranks, folder, is_numbered), project.iteration
    try:
        with _without_shards(accelerator), _launch.together(ranks, "save_state", FileError):
            write(str(partial))
        for index, each in enumerate(accelerator._fused):
            each.sharded.save(partial / SHARDS / str(index), allow_gradients=True)
    except BaseException:
        project.iteration = iteration
        shutil.rmtree(partial, ignore_errors=True)
        raise
    _state_folder.commit(ranks, partial, folder, project.total_limit if is_numbered else None)
    return folder


@contextlib.contextmanager
def _without_shards(accelerator: "Accelerator") -> Iterator[None]:
    """The script's hooks see all weights. accelerate then writes no second copy of any."""
    engines = {each.sharded._model.engine for each in accelerator._fused}

    def is_in_shards(state: dict[str, Any]) -> bool:
        return any(
            isinstance(x, ShardedTensor) and x.source.engine in engines for x in state.values()
        )

    def drop(_: Any, weights: list[dict[str, Any]], __: str) -> None:
        weights[:] = [each for each in weights if not is_in_shards(each)]

    with contextlib.ExitStack() as stack:
        stack.enter_context(accelerator.register_save_state_pre_hook(drop))
        project = accelerator.project_configuration
        stack.enter_context(mock.patch.object(project, "automatic_checkpoint_naming", False))
        for each in accelerator._fused:
            stack.enter_context(mock.patch.object(each, "hides_state", True))
        yield


def load(accelerator: "Accelerator", given: str | None, read: Callable[[str], None]) -> None:
    folder = _last_numbered(accelerator) if given is None else Path(given).expanduser()
    _state_folder.finish(accelerator._ranks, folder)
    if (folder / SHARDS).is_dir():
        _load_ours(accelerator, folder, read)
    elif (folder / MODEL_NAME).is_dir():
        _load_deepspeeds(accelerator, folder, read)
    else:
        read(str(folder))
    for each in accelerator._optimizers:
        if isinstance(each, SecondOptimizer):
            _job.share_state(each.original)


def _last_numbered(accelerator: "Accelerator") -> Path:
    if not accelerator.project_configuration.automatic_checkpoint_naming:
        raise UsageError("load_state needs a folder, or automatic_checkpoint_naming")
    parent = Path(accelerator.project_dir, "checkpoints")
    matches = (re.fullmatch(r"checkpoint_(\d+)", each.name) for each in parent.iterdir())
    if not (numbers := [int(each[1]) for each in matches if each]):
        raise FileError(f"there is no checkpoint in '{parent}'")
    return parent / f"checkpoint_{max(numbers)}"


def _skipping_sharded_models(accelerator: "Accelerator") -> Any:
    """After the script's own hooks, which get all models."""
    owners = {each.sharded._model for each in accelerator._fused}

    def drop(models: list[Any], _: str) -> None:
        models[:] = [each for each in models if owners.isdisjoint(owners_of([each]))]

    return accelerator.register_load_state_pre_hook(drop)


def _load_ours(accelerator: "Accelerator", folder: Path, read: Callable[[str], None]) -> None:
    if not accelerator._fused:
        raise UsageError(
            f"'{folder}' has an optimizer's shards. Prepare the optimizer together with its models "
            f"first, or write the weights to a file: shardopt export {folder / SHARDS / '0'} FILE"
        )
    for index, each in enumerate(accelerator._fused):
        if each.sharded.resume(path := folder / SHARDS / str(index)) is None:
            raise FileError(f"there is no checkpoint in '{path}'")
    with _skipping_sharded_models(accelerator):
        read(str(folder))


def _load_deepspeeds(accelerator: "Accelerator", folder: Path, read: Callable[[str], None]) -> None:
    """It has one model and one optimizer, and may hold the scheduler's state itself."""
    optimizer, schedulers = accelerator.sharded_optimizer, accelerator._schedulers
    rest = optimizer.import_deepspeed(folder / MODEL_NAME)
    has_file = (folder / f"{SCHEDULER_NAME}.bin").exists()
    with (
        _skipping_sharded_models(accelerator),
        mock.patch.object(accelerator, "_optimizers", []),
        mock.patch.object(accelerator, "_schedulers", schedulers if has_file else []),
    ):
        read(str(folder))
    for each in schedulers:
        state = each.state_dict() if has_file else rest.get("lr_scheduler")
        _job.restore_schedule(each.scheduler, state, optimizer)
