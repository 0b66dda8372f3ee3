"""Puts our classes in place of other libraries' own, as a launched script imports each library."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

#: Whether this process is a rank of `shardopt launch` or `shardopt.run`.
is_launched = False
#: The release of DeepSpeed whose calls ours follow.
DEEPSPEED_VERSION = "0.20.3"

#: By another library's module, one of ours and its function that is given the former. Those with
#: no function act when they are imported, which the script itself may have begun.
_AFTER_IMPORT = {
    "accelerate": ("accelerate", ""),
    "transformers.training_args": ("_training_arguments", "stand_in"),
    "transformers.trainer": ("transformers", ""),
    "transformers.integrations.deepspeed": ("_pretrained", "stand_in"),
    "transformers.modeling_utils": ("_pretrained", "attach"),
    "lightning.pytorch": ("_lightning", "stand_in"),
    "pytorch_lightning": ("_lightning", "stand_in"),
}
_waiting: dict[str, Callable[[ModuleType], None]] = {}


def install() -> None:
    global is_launched
    is_launched = True
    sys.meta_path.insert(0, _DeepSpeedFinder())
    for name in _AFTER_IMPORT:
        attach_to(name)


def attach_to(name: str) -> None:
    """Now if the module has been imported, and otherwise once it is."""

    def call(module: ModuleType) -> None:
        own, function = _AFTER_IMPORT[name]
        ours = importlib.import_module(f"shardopt.{own}")
        if function:
            getattr(ours, function)(module)

    if name in sys.modules:
        call(sys.modules[name])
        return
    _waiting[name] = call
    if not any(isinstance(each, _Watcher) for each in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


class _Watcher(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        others = [each for each in sys.meta_path if each is not self] if name in _waiting else []
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if (call := _waiting.pop(self.name, None)) is not None:
            call(module)


class _DeepSpeedFinder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    """A run then goes the same way whether DeepSpeed is installed or not."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != "deepspeed":
            return None
        return importlib.util.spec_from_loader(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        importlib.import_module("shardopt._deepspeed_names").fill(module)

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        if getattr(context, "name", None) == "deepspeed":
            yield _DeepSpeedMetadata()


class _DeepSpeedMetadata(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: deepspeed\nVersion: {DEEPSPEED_VERSION}\n" * (filename == "METADATA") or None

    def locate_file(self, path: Any) -> Any:
        return path
