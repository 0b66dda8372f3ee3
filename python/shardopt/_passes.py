"""Opens each unit while its module runs, and again for its part of the backward pass.

Forward is simple: hooks on the units open and close them. A `Tape` notes which were open when.
Autograd runs its nodes from the newest to the oldest, so the backward pass plays the tape in
reverse. It learns how far it has got from hooks on the nodes that made a unit's outputs, and on
those that used a weight. A stretch that this rank's loss skips is played all the same, since from
stage 2 on all ranks must open the same leases.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn

from shardopt import _torch_private as private
from shardopt._engine import Engine
from shardopt._gradients import Gradients
from shardopt._native import UsageError
from shardopt._params import Param, Unit
from shardopt._torch_private import backward_task, tree_map_only, without_subclass_hooks


@dataclass(eq=False)
class Entry:
    """A module with hooks: a unit, or one around units, which users may call directly."""

    module: nn.Module
    units: list[Unit]
    is_root: bool
    #: Its lists of layers, in which ranks may drop different ones.
    layers: list[list["Entry"]] = field(default_factory=list)
    #: Its own place in such a list.
    position: int = 0


@dataclass(eq=False)
class Visit:
    unit: Unit
    needs_backward: bool = False
    takes_gradients: bool = False


#: The visits that were under way in each stretch of one outermost call.
Tape = list[tuple[Visit, ...]]


@dataclass
class _Call:
    """A module that is running."""

    entry: Entry
    first_node: int = field(default_factory=private.next_node_number)
    visits: list[Visit] = field(default_factory=list)
    contexts: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    has_autocast: bool = False
    #: For each list of layers, how many have been run or skipped.
    passed: dict[int, int] = field(default_factory=dict)


@dataclass
class _Backward:
    """One of autograd's passes. A reentrant checkpoint runs one inside another."""

    accumulates: bool
    #: Each with whether its lease takes gradients.
    held: dict[Unit, bool] = field(default_factory=dict)
    #: By the tape's id, the tape and the stretch that has been reached.
    reached: dict[int, tuple[Tape, int]] = field(default_factory=dict)
    current: Tape | None = None


class Owner(Protocol):
    def before_forward(self, entry: Entry) -> bool: ...
    def after_backward(self) -> None: ...
    def make_trainable(self, param: Param) -> None: ...


class Passes:
    gradients: Gradients

    def __init__(self, owner: Owner, engine: Engine, autocast: torch.dtype | None) -> None:
        self.engine = engine
        self.make_trainable = owner.make_trainable
        #: Whether the modules have whole weights, and need no lease.
        self.is_gathered = False
        #: Whether inner modules that are called directly should give fp32, as their callers expect.
        self.widens_outputs = False
        self.owner = owner
        self._autocast = autocast
        self._calls: list[_Call] = []
        self._tape: Tape = []
        self._first_node = 0
        #: Those since the last backward pass, for a rank that has no loss.
        self._tapes: list[Tape] = []
        self._passes: dict[int, _Backward] = {}
        #: What the running `backward` has multiplied its loss by.
        self._loss_scale: float | None = None
        self._is_accumulating = False

    @property
    def is_running(self) -> bool:
        return bool(self._calls)

    @property
    def is_training(self) -> bool:
        return any(call.entry.module.training for call in self._calls)

    # Forward.

    def enter(self, entry: Entry) -> None:
        call = _Call(entry)
        is_outermost = not self._calls
        if is_outermost:
            self._tape = []
        if is_outermost and backward_task() == -1:
            self._end_backward(abandoned=True)
            if not self.owner.before_forward(entry):
                call.contexts.enter_context(Engine.alone())
        if not is_outermost:
            self._skip_layers_before(entry)
        self._calls.append(call)
        if is_outermost and self._autocast is not None:
            device = self.engine.device.type
            if entry.is_root or not torch.is_autocast_enabled(device):
                call.has_autocast = True
                call.contexts.enter_context(torch.autocast(device, self._autocast))
        running = [visit.unit for visit in self._visits()]
        for unit in entry.units:
            if unit not in running and not self.is_gathered:
                unit.acquire()
                call.visits.append(Visit(unit))
        if call.visits or is_outermost:
            self._begin_stretch()

    def leave(self, entry: Entry, output: Any) -> Any:
        if not self._calls or self._calls[-1].entry is not entry:  # An earlier hook has raised.
            return None
        call = self._calls[-1]
        try:
            if output is not None:
                for index, layers in enumerate(entry.layers):
                    if index in call.passed or len(entry.layers) == 1:
                        self._skip_layers(call, index, len(layers))
            if torch.is_grad_enabled():
                self._watch_outputs(call, output)
        finally:
            self._pop()
        if not call.has_autocast or entry.is_root or not self.widens_outputs:
            return None
        if backward_task() != -1:
            return None
        return tree_map_only(
            torch.Tensor,
            lambda each: each.float() if each.dtype == self._autocast else each,
            output,
        )

    def _pop(self) -> None:
        call = self._calls.pop()
        with call.contexts as ending:
            for visit in call.visits:
                ending.callback(visit.unit.release)
        if call.visits:
            self._begin_stretch()
        if not self._calls and torch.is_grad_enabled() and backward_task() == -1:
            self._tapes = [*self._tapes[-1000:], self._tape]

    def _begin_stretch(self) -> None:
        self._tape.append(self._visits())
        self._first_node = private.next_node_number()

    def _visits(self) -> tuple[Visit, ...]:
        return tuple(visit for call in self._calls for visit in call.visits)

    def _watch_outputs(self, call: _Call, output: Any) -> None:
        for visit in call.visits:
            visit.takes_gradients = visit.unit.takes_gradients
            visit.needs_backward |= visit.takes_gradients
        with without_subclass_hooks():
            for tensor in _tensors_in(output, set()):
                self.watch(tensor, call)

    def watch(self, tensor: torch.Tensor, output_of: _Call | None = None) -> None:
        """The backward pass must be in the present stretch when it comes to this tensor."""
        if not self._calls or not torch.is_grad_enabled():
            return
        for each in private.with_unwrapped(tensor):
            # A view loses its own node if it is written to.
            for node in {each.grad_fn, getattr(private.base_of(each), "grad_fn", None)} - {None}:
                first = output_of.first_node if output_of else self._first_node
                if private.node_number(node) < first:  # The tensor only passed through.
                    continue
                for visit in output_of.visits if output_of else self._visits():
                    visit.needs_backward = True
                node.register_prehook(  # type: ignore[union-attr]
                    functools.partial(_reach, weakref.ref(self), self._tape, len(self._tape) - 1)
                )

    # Layer drop. A rank that skips a layer opens it all the same, for the ranks that do not.

    def _skip_layers_before(self, entry: Entry) -> None:
        call = self._calls[-1]
        for index, layers in enumerate(call.entry.layers):
            position = entry.position
            if entry in layers[position : position + 1]:
                if position < call.passed.get(index, 0):  # They do not run in their order.
                    layers.clear()
                self._skip_layers(call, index, position)
                call.passed[index] = position + 1

    def _skip_layers(self, call: _Call, index: int, end: int) -> None:
        is_local = self.engine.stage < 2 or self.is_gathered or Engine.is_alone
        if is_local or not call.entry.module.training:
            return
        for layer in call.entry.layers[index][call.passed.get(index, 0) : end]:
            call.passed[index] = layer.position
            follows_graph = any(visit.needs_backward for stretch in self._tape for visit in stretch)
            self.enter(layer)
            for visit in self._calls[-1].visits:
                visit.needs_backward = follows_graph and torch.is_grad_enabled()
            self.leave(layer, ())

    # Backward.

    def _running_pass(self) -> _Backward:
        task = backward_task()
        if task not in self._passes:
            accumulates = private.is_full_backward()
            if accumulates:
                self._begin_accumulating()
            self._passes[task] = _Backward(accumulates)
            private.after_backward(functools.partial(self._finish_pass, task))
        return self._passes[task]

    def _begin_accumulating(self) -> None:
        if not self._is_accumulating:
            self.gradients.begin_pass(self._loss_scale or 1)
            self._is_accumulating = True

    def note_gradient(self) -> None:
        """One has arrived at a parameter."""
        self._running_pass()
        self._begin_accumulating()

    def reach(self, tape: Tape, stretch: int, state: _Backward | None = None) -> None:
        self.engine.follow_stream()
        state = state or self._running_pass()
        if id(tape) not in state.reached:
            self._play_to_start(state)
            state.current, state.reached[id(tape)] = tape, (tape, len(tape))
        reached = state.reached[id(tape)][1]
        for each in range(reached - 1, stretch - 1, -1) if state.accumulates else [stretch]:
            self._hold(state, tape[each])
        if stretch >= reached:
            self._hold(state, tape[stretch], only=False)
        state.reached[id(tape)] = tape, min(stretch, reached)

    def _play_to_start(self, state: _Backward) -> None:
        if state.current is not None and state.accumulates and state.reached[id(state.current)][1]:
            self.reach(state.current, 0, state)

    def _hold(self, state: _Backward, visits: tuple[Visit, ...], only: bool = True) -> None:
        """Opens the units of these visits, in place of the others."""
        wanted = {visit.unit: visit.takes_gradients for visit in visits if visit.needs_backward}
        if not only and all(unit.is_open for unit in wanted):
            return
        for unit in [each for each in reversed(state.held) if each not in wanted]:
            unit.release(state.held.pop(unit))
        for unit, takes_gradients in wanted.items():
            if unit not in state.held and unit.index >= 0:
                backward = state.accumulates and takes_gradients and unit.backward_lease is None
                unit.acquire(backward)
                state.held[unit] = backward
                # With create_graph, new nodes use the weights, and no tape says when they will run.
                if torch.is_grad_enabled() and backward_task() != -1:
                    for param in unit.params:
                        param.keep()

    def _finish_pass(self, task: int) -> None:
        state = self._passes[task]
        with torch.no_grad():
            self._play_to_start(state)
            self._hold(state, ())
        del self._passes[task]
        if not self._passes and self._loss_scale is None:
            self._end_backward()

    def _end_backward(self, abandoned: bool = False) -> None:
        while self._passes:
            state = self._passes.popitem()[1]
            while state.held:
                unit, backward = state.held.popitem()
                unit.release(backward, abandoned=True)
        was_accumulating, self._is_accumulating = self._is_accumulating, False
        if was_accumulating and abandoned:
            for param in self.gradients.params:
                param.has_gradient |= param.is_in_sums
        elif was_accumulating:
            self._tapes = []
            with private.plain_tensors():
                self.owner.after_backward()

    def backward(self, loss: torch.Tensor | None, loss_scale: float, **options: Any) -> None:
        """With no loss, it goes back through the forward passes since the last backward one."""
        with self.scaled(loss_scale):
            self._begin_accumulating()
            if loss is not None:
                (loss if loss_scale == 1 else loss.float() * loss_scale).backward(**options)
            else:
                state = self._passes[-1] = _Backward(accumulates=True)
                for tape in reversed(self._tapes):
                    self.reach(tape, 0, state)
                self._finish_pass(-1)

    @contextlib.contextmanager
    def scaled(self, loss_scale: float) -> Iterator[None]:
        """For a backward pass whose loss has been multiplied by this."""
        self._loss_scale = loss_scale
        try:
            yield
            self._end_backward()
        finally:
            self._loss_scale = None
            self._end_backward(abandoned=True)

    # Between the passes.

    def settle(self, call: str) -> None:
        """Ends what an exception has left open. PyTorch calls no hook after Ctrl-C."""
        if backward_task() != -1:
            raise UsageError(f"{call} cannot be called during a backward pass")
        while self._calls:
            self._pop()
        self._end_backward(abandoned=True)

    def forget_tapes(self) -> None:
        self._tapes = []


def _reach(passes: "weakref.ref[Passes]", tape: Tape, stretch: int, _: Any) -> None:
    if (alive := passes()) is not None:
        alive.reach(tape, stretch)


def _tensors_in(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, nn.Module | type):
        seen.add(id(value))
        if isinstance(value, dict | list | tuple):
            members = value.values() if isinstance(value, dict) else value
        elif dataclasses.is_dataclass(value):
            members = [getattr(value, each.name, None) for each in dataclasses.fields(value)]
        else:
            members = [
                each for each in getattr(value, "__dict__", {}).values() if torch.is_tensor(each)
            ]
        for each in members:
            yield from _tensors_in(each, seen)
