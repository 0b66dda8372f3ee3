"""Replaces the files of `save_state` all at once. Rank 0 acts, and `ranks` all call it.

They are written into a hidden folder, and its renaming is what completes the save. If the target
exists, it may hold the user's other files. The new ones then move there from `.complete`.
"""

import os
import re
import shutil
from pathlib import Path

from shardopt._launch import together
from shardopt._native import FileError, Ranks

#: The subfolder with the checkpoints of the engine.
SHARDS = "shardopt"
_COMPLETE = ".complete"


def begin(ranks: Ranks, folder: Path, is_numbered: bool) -> Path:
    """Returns an empty folder to write into."""
    finish(ranks, folder)
    partial = folder / ".partial"
    with together(ranks, "save_state", FileError):
        if ranks.rank == 0:
            # A rank that came before rank 0 has left only the state of its generators.
            if is_numbered and set(folder.glob("*")) - set(folder.glob("random_states_[1-9]*")):
                raise ValueError(f"'{folder}' exists. Set project_configuration.iteration past it")
            if is_numbered or not folder.exists():
                # accelerate takes all beside a numbered one for checkpoints.
                beside = folder.parent if is_numbered else folder
                partial = beside.with_name(f".{beside.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
    return Path(os.fsdecode(ranks.broadcast("save_state", os.fsencode(partial))))


def commit(ranks: Ranks, partial: Path, folder: Path, keep: int | None) -> None:
    """It then leaves only the last `keep` of the numbered folders."""
    with together(ranks, "save_state", FileError):
        if ranks.rank == 0:
            folder.parent.mkdir(exist_ok=True)
            try:
                partial.rename(folder)
            except OSError:  # It has files.
                partial.rename(folder / _COMPLETE)
            if keep is not None:
                numbers = [
                    re.fullmatch(r"checkpoint_(\d+)", each.name) for each in folder.parent.iterdir()
                ]
                older = sorted(
                    (int(each[1]), each[0]) for each in numbers if each and each[0] != folder.name
                )
                for _, name in older[: max(0, len(older) + 1 - keep)]:
                    shutil.rmtree(folder.parent / name)
    finish(ranks, folder)


def finish(ranks: Ranks, folder: Path) -> None:
    """Ends the moves, which a crash may have cut short."""
    with together(ranks, "save_state", FileError):
        if ranks.rank == 0 and (folder / _COMPLETE).is_dir():
            if (folder / _COMPLETE / SHARDS).exists() and (folder / SHARDS).exists():
                shutil.rmtree(folder / SHARDS)
            _merge(folder / _COMPLETE, folder)


def _merge(source: Path, target: Path) -> None:
    if not (source.is_dir() and target.is_dir()):
        source.replace(target)
        return
    for each in list(source.iterdir()):
        _merge(each, target / each.name)
    source.rmdir()
