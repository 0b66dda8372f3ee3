"""What is attached to the user's modules. A copy or a pickle of them has none of it."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardopt._params import Unit
from shardopt._passes import Entry, Passes
from shardopt._tensor import ShardedTensor
from shardopt._torch_private import children, own_parameters
from shardopt._units import Division, walk

#: transformers then keeps the ranks in step in `generate`.
_IN_STEP = "_is_fsdp_managed_module"


def ignore(*_: Any) -> None:
    """A copy's hook."""


def itself(value: Any) -> Any:
    return value


class _Attached:
    def __init__(self, function: Callable[..., Any], in_a_copy: Any = ignore) -> None:
        self._function = function
        self._in_a_copy = in_a_copy

    @torch.compiler.disable(reason="shardopt opens and closes a unit here. Compile the units")  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return itself, (self._in_a_copy,)


class _Flag(_Attached):
    def __bool__(self) -> bool:
        return bool(self._function())


class Hooks:
    def __init__(self, passes: Passes, no_sync: Callable[[], Any]) -> None:
        self._passes = passes
        self._no_sync = no_sync
        self._handles: list[RemovableHandle] = []
        self._attributes: list[tuple[nn.Module, str]] = []

    def attach(
        self, roots: dict[str, nn.Module], division: Division, units: dict[nn.Module, Unit]
    ) -> None:
        self.remove()
        entries = {
            module: Entry(
                module, [units[each.module] for each in needs], module in division.outermost
            )
            for module, needs in division.needs.items()
        }
        engine = self._passes.engine
        for entry in entries.values():
            self._attach_entry(entry)
            entry.layers = _layers_of(entry.module, entries) if engine.ranks.size > 1 else []
        for _, module in walk(roots):
            specs = [division.params.get(each) for each in own_parameters(module).values()]
            if any(spec and len(spec.names) > 1 for spec in specs):
                hook = _Attached(self._tie_state_dict)
                self._handles.append(module.register_state_dict_post_hook(hook))
            if engine.ranks.size > 1 and engine.stage == 3 and hasattr(module, "generate"):
                self._set(module, _IN_STEP, _Flag(self._generate_together, False))
        for root in roots.values():
            if not hasattr(root, "no_sync"):
                self._set(root, "no_sync", _Attached(self._no_sync, contextlib.nullcontext))

    def _generate_together(self) -> bool:
        return not self._passes.is_gathered and self._passes.engine.meet("generate", "")

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        while self._attributes:
            module, name = self._attributes.pop()
            vars(module).pop(name, None)

    def _set(self, module: nn.Module, name: str, value: Any) -> None:
        vars(module)[name] = value
        self._attributes.append((module, name))

    def _attach_entry(self, entry: Entry) -> None:
        before = _Attached(lambda *_: self._passes.enter(entry))
        after = _Attached(lambda _, __, output: self._passes.leave(entry, output))
        self._handles += [
            entry.module.register_forward_pre_hook(before, prepend=True),
            entry.module.register_forward_hook(after, prepend=True, always_call=True),
        ]

    def _tie_state_dict(self, module: nn.Module, state: Any, prefix: str, _: Any) -> None:
        """Tied weights share their entry, so that it is gathered and saved once."""
        for name in own_parameters(module):
            if isinstance(entry := state.get(prefix + name), ShardedTensor):
                state[prefix + name] = next(
                    other
                    for other in state.values()
                    if isinstance(other, ShardedTensor) and other.source is entry.source
                )


def _layers_of(module: nn.Module, entries: dict[nn.Module, Entry]) -> list[list[Entry]]:
    lists = []
    for _, child in children(module):
        if isinstance(child, nn.ModuleList):
            members = [entries[each] for _, each in children(child) if each in entries]
            for position, member in enumerate(members):
                member.position = position
            if len(set(members)) == len(members) > 1:
                lists.append(members)
    return lists
