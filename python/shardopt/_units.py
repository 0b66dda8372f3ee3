"""Divides a module's parameters into units, which are gathered and reduced together."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from shardopt import _mesh
from shardopt._native import UsageError
from shardopt._parameter import Tracked
from shardopt._torch_private import children, has_own_memory, own_parameters, uncompiled

UnitChoice = str | type[nn.Module] | nn.Module

#: A smaller block is not worth a collective of its own.
LEAST_ELEMENTS = 1 << 16
#: Ranks may call different members of these, and all must open the same units.
_ALTERNATIVES = re.compile(r"expert|head|branch|adapter|lora_|modules_to_save", re.IGNORECASE)


@dataclass(eq=False)
class UnitSpec:
    name: str
    module: nn.Module
    #: The units around it, from the outermost, and itself.
    chain: list["UnitSpec"]


@dataclass(eq=False)
class ParamSpec:
    tensor: nn.Parameter
    chain: list[UnitSpec]
    names: list[str] = field(default_factory=list)
    #: The modules that have it.
    owners: list[nn.Module] = field(default_factory=list)


@dataclass
class Division:
    units: list[UnitSpec] = field(default_factory=list)
    params: dict[nn.Parameter, ParamSpec] = field(default_factory=dict)
    #: For the roots, the units and the modules around units: what must be open while each runs.
    needs: dict[nn.Module, list[UnitSpec]] = field(default_factory=dict)
    #: The roots, or the members of one that is only a container.
    outermost: set[nn.Module] = field(default_factory=set)


def is_shardable(param: nn.Parameter) -> bool:
    """Others, such as counters, stay as they are on every rank."""
    if isinstance(param, Tracked) or _mesh.is_on_mesh(param):
        return True
    is_dense = param.layout is torch.strided and has_own_memory(param) and param.numel() > 0
    if param.dtype in (torch.int8, torch.uint8):
        return is_dense
    # A frozen subclass may pack integers into floats.
    is_plain = type(param) is nn.Parameter or param.requires_grad
    return is_dense and is_plain and param.dtype in (torch.float32, torch.float16, torch.bfloat16)


def walk(roots: dict[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, with the prefix of its members' names."""
    seen = set()
    waiting = list(roots.items())[::-1]
    while waiting:
        prefix, module = waiting.pop()
        if module not in seen:
            seen.add(module)
            yield prefix, module
            waiting += [(f"{prefix}{name}.", child) for name, child in children(module)][::-1]


def divide(roots: dict[str, nn.Module], chosen: set[nn.Module] | None) -> Division:
    """Each root is a unit too, and has what is in no other. `roots` are by their prefix."""
    if chosen is None:
        chosen = {block for root in roots.values() for block in _blocks(root, "")}
    division = Division()
    chains: dict[nn.Module, list[UnitSpec]] = {}
    units: dict[nn.Module, UnitSpec] = {}

    def visit(module: nn.Module, prefix: str, chain: list[UnitSpec]) -> None:
        if module not in units and (not chain or module in chosen):
            units[module] = UnitSpec(prefix.removesuffix(".") or "(root)", module, list(chain))
            units[module].chain.append(units[module])
        chain = units[module].chain if module in units else chain
        chains[module] = _shared_start(chains.get(module, chain), chain) or chains[module]
        for name, tensor in own_parameters(module).items():
            if tensor is not None and is_shardable(tensor):
                param = division.params.setdefault(tensor, ParamSpec(tensor, chain))
                param.names.append(prefix + name)
                param.owners.append(module)
                # A tied weight goes to the innermost unit around all its uses.
                param.chain = _shared_start(param.chain, chain) or param.chain[:1]
        for name, child in children(module):
            visit(child, f"{prefix}{name}.", chain)

    for prefix, root in roots.items():
        visit(root, prefix, [])

    used = {param.chain[-1] for param in division.params.values()}
    division.units = [unit for unit in units.values() if unit in used]
    division.outermost = {each for root in roots.values() for each in _outermost(root)}
    for module, chain in chains.items():
        if module not in division.outermost and not any(each in units for each in module.modules()):
            continue
        owners = {
            division.params[each].chain[-1]
            for each in module.parameters()
            if each in division.params
        }
        needed = [unit for unit in chain if unit in owners]
        # A weight that is tied to one of another root belongs to that root.
        needed += [
            unit for unit in division.units if unit in owners and unit.chain[0] is not chain[0]
        ]
        if _is_called(module):
            division.needs[module] = needed
    return division


def _is_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _outermost(module: nn.Module) -> list[nn.Module]:
    if _is_called(module):
        return [module]
    return [each for _, child in children(module) for each in _outermost(child)]


def _shared_start(first: list[UnitSpec], second: list[UnitSpec]) -> list[UnitSpec]:
    return [unit for unit, other in zip(first, second, strict=False) if unit is other]


def _elements(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _blocks(module: nn.Module, name: str) -> Iterator[nn.Module]:
    """The members of the innermost lists of layers that still hold large modules."""
    if _ALTERNATIVES.search(name) or _elements(module) < LEAST_ELEMENTS:
        return
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    for child_name, child in children(module):
        inner = list(_blocks(child, child_name))
        # A stage that is mostly a list of further blocks, as in a U-Net, is divided into those.
        is_stage = not _is_called(child) or (
            _is_stack(child) and 2 * sum(map(_elements, inner)) > _elements(child)
        )
        if is_list and not is_stage and _elements(child) >= LEAST_ELEMENTS:
            yield child
        else:
            yield from inner


def _is_stack(module: nn.Module) -> bool:
    """Whether it has a list of several blocks of one class, which are more than single layers."""
    for each in module.modules():
        if isinstance(each, nn.ModuleList | nn.Sequential):
            kinds = [type(member) for _, member in children(each) if any(children(member))]
            if len(set(kinds)) < len(kinds):
                return True
    return False


def choose(roots: dict[str, nn.Module], choices: Iterable[UnitChoice]) -> set[nn.Module]:
    named = [(prefix.removesuffix("."), module) for prefix, module in walk(roots)]
    chosen: set[nn.Module] = set()
    for choice in [choices] if isinstance(choices, str | type) else choices:
        found = {module for name, module in named if _matches(choice, name, module)}
        if not found:
            raise UsageError(f"units: the model has no module like {choice!r}")
        chosen |= found
    return chosen


def _matches(choice: UnitChoice, name: str, module: torch.nn.Module) -> bool:
    if isinstance(choice, type):
        return isinstance(module, choice)
    if not isinstance(choice, str):
        return module is uncompiled(choice)
    same_depth = choice.count(".") == name.count(".")
    return choice == type(module).__name__ or (same_depth and fnmatch.fnmatchcase(name, choice))
