"""The `shardopt` command. All but `launch` and plans of Hugging Face models is the C++ program."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from shardopt import _native
from shardopt._native import Error, UsageError

if TYPE_CHECKING:
    from torch import nn

_PROGRAM = Path(_native.__file__).with_name("shardopt")
#: The flags of `plan` that take no value.
_SWITCHES = ("--json", "--adam8bit", "--ema", "--help", "-h")


def main() -> int:
    command, *arguments = sys.argv[1:] or [""]
    try:
        if command == "launch":
            from shardopt import _launcher

            _launcher.launch(arguments)
            return 0
        if command == "plan" and (index := _place_of_model(arguments)) is not None:
            return _plan_model(arguments.pop(index), arguments)
    except Error as error:
        print(f"shardopt: {error}", file=sys.stderr)
        return 1
    os.execv(_PROGRAM, ["shardopt", *sys.argv[1:]])


def _place_of_model(arguments: list[str]) -> int | None:
    """Among the arguments of `plan`, that of a Hugging Face model's name or folder."""
    for index, (before, each) in enumerate(zip(["--json", *arguments], arguments, strict=False)):
        is_value = before.startswith("-") and "=" not in before and before not in _SWITCHES
        if not each.startswith("-") and not is_value:
            path = Path(each)
            is_file = path.suffix in (".safetensors", ".json", ".csv", ".tsv", ".txt", ".md")
            is_name = not path.exists() and not is_file and each.count("/") < 2
            return index if is_name or (path / "config.json").is_file() else None
    return None


def _plan_model(name: str, arguments: list[str]) -> int:
    """The table has each parameter once, with the unit that `shard` would give it."""
    from shardopt import _units

    try:
        division = _units.divide({"": _empty_model(name)}, None)
    except (ImportError, OSError, ValueError) as error:
        if any(Path(name).glob("*.safetensors")):
            print(f"shardopt: planning from the weights' shapes, since: {error}", file=sys.stderr)
            return subprocess.call([_PROGRAM, "plan", name, *arguments])
        raise UsageError(f"'{name}' is no file, and no model that opens: {error}") from error
    has_units = any(each.partition("=")[0] == "--unit" for each in arguments)
    table = {
        ("" if has_units else f"{spec.chain[-1].name}/") + spec.names[0]: list(tensor.shape)
        for tensor, spec in division.params.items()
    }
    arguments += [] if has_units else ["--unit=^(.*)/"]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(table, file)
        file.flush()
        return subprocess.call([_PROGRAM, "plan", file.name, *arguments])


def _empty_model(name: str) -> "nn.Module":
    """It needs only the model's config.json, and runs no code from it."""
    import torch

    path = Path(name, "config.json")
    if path.is_file() and "_diffusers_version" in (config := json.loads(path.read_bytes())):
        with torch.device("meta"):
            kind = getattr(importlib.import_module("diffusers"), config["_class_name"])
            return kind.from_config(config)  # type: ignore[no-any-return]
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(
        transformers, (config.architectures or [""])[0], transformers.AutoModel.from_config
    )
    with torch.device("meta"):
        return kind(config)  # type: ignore[no-any-return]
