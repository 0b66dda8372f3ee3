"""Joins the user's modules to an engine, and follows them when they change."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import nn

from shardopt import _exit, _groups, _native
from shardopt._buffers import Buffers
from shardopt._engine import Engine, on_any_rank
from shardopt._gradients import Gradients
from shardopt._hooks import Hooks
from shardopt._launch import together
from shardopt._layout import Held, Plan, is_left_to_autocast, leaving_gpu, on_host
from shardopt._native import UsageError
from shardopt._parameter import param_of
from shardopt._params import Param, Unit
from shardopt._passes import Entry, Passes
from shardopt._settings import Settings
from shardopt._tensor import ShardedTensor
from shardopt._torch_private import is_dtensor, local_of, own_parameters, plain_tensors
from shardopt._units import divide, is_shardable, walk


class ShardedModel:
    def __init__(
        self,
        roots: dict[str, nn.Module],
        chosen: set[nn.Module] | None,
        groups: Callable[[], list[_groups.Group]],
        settings: Settings,
        ranks: _native.Ranks,
        device: torch.device,
        expects_gradients: bool = True,
        parts: _native.Ranks | None = None,
    ) -> None:
        """Collective, and `take_buffers` must follow. Rank 0's weights win.

        A group with no "rule" has no kernel. Parameters that another model has sharded move here,
        which ends that one. `parts` are the ranks of the `DTensor`s' mesh.
        """
        self.roots = roots
        #: False while no optimizer has it, so that `shard` may take it over.
        self.has_optimizer = False
        #: As DDP's argument.
        self.broadcast_buffers = True
        self._has_ended = False
        self._expects_gradients = expects_gradients
        self.settings = settings
        self.engine = Engine(ranks, settings, device)
        self.parts = parts
        self.passes = Passes(self, self.engine, settings.autocast)
        self.gradients = Gradients(self.engine, settings.options.accumulation_steps)
        self.passes.gradients = self.gradients
        self.buffers = Buffers(roots, ranks)
        self.params: list[Param] = []
        self.units: dict[nn.Module, Unit] = {}
        self.by_tensor: dict[torch.Tensor, Param] = {}
        #: The names of those that the ranks have found to need fp32.
        self.wide: set[str] = set()
        self._may_widen = True
        self._chosen = chosen
        self._groups = groups
        self._hooks = Hooks(self.passes, self._no_sync)
        self._syncs_gradients = True
        self._buffers_may_differ = False
        self._lone_passes = 0
        self._unset: list[Param] = []

        self._lay_out(set(), owners_of(roots.values()))

    def take_buffers(self) -> None:
        """Collective. Rank 0's win."""
        self.buffers.materialize()
        self.buffers.follow_rank_0(with_params=True)
        self.buffers.move_to(self.engine.device)
        self.note_new_weights()

    def find(self, param: str | nn.Parameter) -> Param:
        if isinstance(param, str):
            if param not in self.by_name:
                raise UsageError(f"the model has no parameter {param!r}")
            return self.by_name[param]
        found = self.by_tensor.get(param) or next(
            (each for each in self.params if each.stand_in is param), None
        )
        if found is None:
            raise UsageError("that tensor is no parameter of the model")
        return found

    # The layout.

    def _structure(self) -> list[Any]:
        """All that the layout depends on, in the modules."""
        return [
            (prefix, name, id(tensor), param_of(tensor) is None)
            for prefix, module in walk(self.roots)
            for name, tensor in own_parameters(module).items()
            if (tensor is not None and is_shardable(tensor)) or isinstance(tensor, ShardedTensor)
        ]

    def _grouping(self) -> list[Any]:
        """The same in the param groups."""
        ruled = [group for group in self._groups() if "rule" in group]
        return [_groups.is_decoupled(ruled)] + [
            (group.get("rule"), group.get("momentum") == 0, list(map(id, group["params"])))
            for group in self._groups()
        ]

    def refresh(self) -> None:
        """Collective if the modules or the groups have changed."""
        if self._structure() != self._laid_out[0] or self._grouping() != self._laid_out[1]:
            self.lay_out()

    def make_trainable(self, *params: Param) -> None:
        """Collective."""
        self.lay_out({param.tensor for param in params})

    def _plan(self, wanted: set[nn.Parameter]) -> Plan:
        division = divide(self.roots, self._chosen)
        groups = self._groups()
        listed = {each: index for index, group in enumerate(groups) for each in group["params"]}
        # Another optimizer may train the rest. In a root with none of ours, that is only awaited.
        in_use = {division.params[each].chain[0] for each in listed if each in division.params}
        group_of, shown_dtypes = {}, {}
        for tensor, spec in division.params.items():
            old = self.by_tensor.get(tensor)
            is_in_use = spec.chain[0] in in_use or (not listed and self._expects_gradients)
            is_expected = tensor.requires_grad and is_in_use
            if is_expected or tensor in wanted or (old is not None and old.is_trained):
                group_of[tensor] = listed.get(tensor, len(groups))
            is_narrow = (
                tensor.dtype == torch.float32
                and is_left_to_autocast(spec)
                and spec.names[0] not in self.wide
            )
            shown_dtypes[tensor] = (self.settings.autocast if is_narrow else None) or tensor.dtype
        ruled = {index: group for index, group in enumerate(groups) if "rule" in group}
        return Plan(division, ruled, group_of, shown_dtypes)

    def lay_out(self, wanted: set[nn.Parameter] | None = None) -> None:
        """Collective. If there is no room for the new engine beside the old, nothing changes."""
        self._lay_out(
            wanted or set(), [each for each in owners_of(self.roots.values()) if each is not self]
        )

    @plain_tensors()
    def _lay_out(self, wanted: set[nn.Parameter], others: list["ShardedModel"]) -> None:
        engine, ranks, has_ema = self.engine, self.engine.ranks, self.settings.options.ema.decay > 0
        for each in [self, *others]:
            each.engine.flush()
            each.engine.commit()
        for _, module in walk(self.roots):
            for tensor in own_parameters(module).values():
                if isinstance(tensor, ShardedTensor):  # A parameter made of a clone.
                    torch.utils.swap_tensors(
                        tensor, nn.Parameter(tensor.whole(), tensor.requires_grad)
                    )
        with together(ranks, "shard"):
            plan = self._plan(wanted)
            specs = plan.division.params
            new = [tensor for tensor in specs if param_of(tensor) is None]
            _require_own(plan, self)
            if ranks.rank == 0:
                plan.require_usable(new)
        for each in [self, *others] if self.params else others:
            each.engine.native.wait_for_save()
        with leaving_gpu(new):
            native = plan.make_engine(ranks, self.parts, self.settings, engine.stream)

        self.gradients.set_aside(self.params)
        self.gradients.follow_drops()
        held = {}
        for param in self.params:
            if param.tensor in specs and local_of(param.tensor).shape == param.shape:
                held[param.tensor] = Held.of(param, has_ema)
            elif not param.is_released:
                _release(param)
            if param.is_released and param.tensor in held:
                held[param.tensor].slots.pop("master", None)
        if self.params:
            sources = [held[each].index if each in held else None for each in specs]
            native.take_over(engine.native, sources)
        for other in others:
            held |= other._hand_over(plan, self.passes)
        self._bind(plan, native, new)
        for clone in [clone for other in others for clone in other.engine.clones]:
            clone.lend_through(engine)

        native.synchronize()
        restored = [each for each in self.params if each.tensor in held]
        for param in restored:
            held[param.tensor].restore(param, has_ema)
        if published := [each.index for each in restored if "master" in held[each.tensor].slots]:
            native.publish(published)
        self._hooks.attach(self.roots, plan.division, self.units)
        self._laid_out = self._structure(), self._grouping()
        self.plan = plan

    def _hand_over(self, plan: Plan, passes: Passes) -> dict[nn.Parameter, Held]:
        """Collective. Weights and gradients move. Those that the plan lacks become ordinary."""
        self.passes.settle("shard")
        self._hooks.remove()
        self._has_ended = True
        self.gradients.set_aside(self.params)
        present = [param for param in self.params if not param.is_released]
        held = {each.tensor: Held.weight_of(each) for each in present}
        for param in present:
            if param.tensor not in plan.division.params:
                _release(param)
        for param in self.params:
            param.leave()
            param.join(passes)
        _exit.engines.discard(self.engine)
        self.engine.unbind()
        return held

    def _bind(self, plan: Plan, native: _native.Optimizer, new: list[nn.Parameter]) -> None:
        engine, is_root = self.engine, self.engine.ranks.rank == 0
        engine.bind(native)
        engine.free_leases = self.settings.options.max_open_leases
        engine.note_changed()
        _exit.engines.add(engine)
        # The engine may not keep the model alive, as the collector cannot see in.
        buffers = weakref.proxy(self.buffers)
        native.use_buffers(lambda: buffers.read(), lambda stored: buffers.write(stored))

        for param in self.params:
            param.leave()
        earlier, self.units = self.units, {}
        for unit in earlier.values():
            unit.index, unit.params = -1, []
        for index, spec in enumerate(plan.division.units):
            unit = self.units[spec.module] = earlier.get(spec.module) or Unit(engine, index, "")
            unit.index, unit.name = index, spec.name

        flags = on_any_rank(engine.ranks, "shard", [is_root and not each.is_meta for each in new])
        has_values = dict(zip(new, flags, strict=True))
        self.params = []
        for index, (tensor, param_spec) in enumerate(plan.division.params.items()):
            if has_values.get(tensor):
                native.set_weight(index, on_host(local_of(tensor)) if is_root else None, False)
            param = param_of(tensor) or _kind_for(tensor)(tensor, param_spec.names, self.passes)
            param.names, unit = param_spec.names, self.units[param_spec.chain[-1].module]
            param.bind(index, unit, tensor in plan.group_of, plan.shown_dtypes[tensor])
            unit.params.append(param)
            self.params.append(param)
        self.by_name = {name: param for param in self.params for name in param.names}
        self.by_tensor = {param.tensor: param for param in self.params}
        self._elements = sum(param.shape.numel() for param in self.params)
        self.gradients.follow(self.params)
        self.gradients.rounds_sums = (
            engine.stage < 2
            and self.settings.options.accumulation_steps == 1
            and any(param.is_narrow and param.is_trained for param in self.params)
        )
        self.passes.widens_outputs = any(param.is_narrow for param in self.params)

    # Around the passes.

    def before_forward(self, entry: Entry) -> bool:
        """False if this rank must run it alone."""
        if self.passes.is_gathered:
            return True
        self.require_values()
        self.engine.flush()
        # As DDP does: before each training pass, and before the first pass after one.
        is_training = torch.is_grad_enabled() and entry.module.training
        moves_buffers = is_training and self.broadcast_buffers
        syncs = (
            entry.is_root and self._syncs_gradients and (moves_buffers or self._buffers_may_differ)
        )
        if is_training and not Engine.is_alone:
            self.engine.commit()
        elif not self._meet_for(entry, syncs):
            return False
        if syncs:
            self._sync_buffers()
        self._buffers_may_differ |= moves_buffers
        return True

    def _meet_for(self, entry: Entry, syncs_buffers: bool) -> bool:
        name = entry.units[0].name if entry.units else ""
        if self.engine.has_collective_leases:
            # A rank waits about as long as it would take to read the model alone, and ever more
            # seldom while no other comes.
            waits = self._lone_passes.bit_count() <= 1
            patience = min(0.1 + self._elements * 4 / 1e9, 10) if waits else None
            has_met = self.engine.meet("forward", name, patience)
            self._lone_passes = 0 if has_met else self._lone_passes + 1
            return has_met
        if syncs_buffers and not self.buffers.is_empty():
            return self.engine.meet("forward", name)
        return True

    def _sync_buffers(self) -> None:
        self._buffers_may_differ = False
        if self.engine.ranks.size > 1 and not self.buffers.is_empty():
            with plain_tensors():
                self.buffers.follow_rank_0()

    def after_backward(self) -> None:
        """Takes the gradients that no lease has, and agrees on which parameters have one."""
        params = [param for param in self.params if not param.is_released]
        flags = [
            [each.is_in_sums for each in params],
            [each.local_gradient is not None for each in params],
            [each.needs_fp32 for each in params],
        ]
        if is_agreed := self._syncs_gradients or self.engine.stage >= 2:
            agreed = iter(
                on_any_rank(self.engine.ranks, "end of backward", itertools.chain(*flags))
            )
            flags = [[next(agreed) for _ in params] for _ in flags]
        waiting = []
        for param, is_in_sums, is_waiting, needs_fp32 in zip(params, *flags, strict=True):
            param.is_in_sums = is_in_sums
            if needs_fp32 and param.is_narrow and is_agreed:
                self.wide.add(param.name)
            param.has_gradient |= is_in_sums
            waiting += [param] if is_waiting else []

        may_lay_out = not self.passes.is_running and not self.passes.is_gathered
        unfrozen = {param.tensor for param in waiting if not param.is_trained}
        if may_lay_out and (unfrozen or self._structure() != self._laid_out[0]):
            loss_scale = self.gradients.loss_scale
            self.lay_out(unfrozen)
            self.gradients.begin_pass(loss_scale)
            return self.after_backward()
        for unit in dict.fromkeys(param.unit for param in waiting if param.is_trained):
            unit.acquire(backward=True)
            unit.release(backward=True)
        for param in waiting:
            param.has_gradient = param.is_in_sums = param.is_trained
        return None

    @contextlib.contextmanager
    def _no_sync(self) -> Iterator[None]:
        """As DDP's. Below stage 2 the ranks may then make different numbers of passes."""
        was, self._syncs_gradients = self._syncs_gradients, False
        try:
            yield
        finally:
            self._syncs_gradients = was

    # Between them.

    def require_ready(self, call: str) -> None:
        """Collective if the user has changed the model."""
        if self.passes.is_gathered:
            raise UsageError(f"{call} cannot be called inside `with opt.gathered():`")
        if self._has_ended:
            raise UsageError(f"{call}: the model has been sharded again, for another optimizer")
        self.passes.settle(call)
        self.engine.flush()
        self.engine.commit()
        self.refresh()

    def require_values(self) -> None:
        for param in self._unset:
            param.require_set()
        self._unset = []
        if self.buffers.unset:
            raise UsageError(
                f"the buffer '{min(self.buffers.unset)}' was on the meta device, "
                "and no file has given it values. "
                "Build the model under accelerate.init_empty_weights(), which keeps buffers"
            )

    def note_step(self, updated: list[Param]) -> None:
        self.note_new_weights(updated)
        self._lone_passes = 0
        self.engine.end_loans()
        if self._buffers_may_differ:
            self._sync_buffers()
        self.widen()

    def widen(self) -> None:
        """Collective. Each use of a narrow parameter in fp32 is right, but gathers it."""
        if self._may_widen and any(
            each.is_narrow and each.name in self.wide for each in self.params
        ):
            try:
                self.lay_out()
            except _native.MemoryError:
                self._may_widen = False

    def note_new_weights(self, changed: list[Param] | None = None) -> None:
        """A backward pass through the old ones then raises, as in PyTorch."""
        if changed is None:
            changed = self.params
            self._unset = [each for each in changed if not self.engine.native.is_set(each.index)]
        self.engine.note_changed()
        self.passes.forget_tapes()
        torch.autograd.graph.increment_version([param.tensor for param in changed])
        for param in self.params:
            param.forget_kept()
        torch.clear_autocast_cache()

    def set_weight(self, param: Param, values: torch.Tensor | None, keep_ema: bool = False) -> None:
        ranks = self.engine.ranks
        values = None if values is None else param.unwrap(values.detach())
        if isinstance(values, ShardedTensor):
            values = values.whole()
        with together(ranks, "set_weight"):
            if ranks.rank == 0 and (values is None or values.shape != param.shape):
                given = "nothing" if values is None else list(values.shape)
                raise UsageError(
                    f"'{param.name}' has shape {list(param.shape)}, but rank 0 gave {given}"
                )
        given_values = on_host(values) if ranks.rank == 0 and values is not None else None
        self.engine.native.set_weight(param.index, given_values, keep_ema)
        self.engine.note_changed()
        torch.clear_autocast_cache()


def owner_of(tensor: torch.Tensor) -> ShardedModel | None:
    param = param_of(tensor)
    return None if param is None else cast(ShardedModel, param.passes.owner)


def owners_of(modules: Iterable[nn.Module]) -> list[ShardedModel]:
    owners = (owner_of(each) for module in modules for each in module.parameters())
    return [each for each in dict.fromkeys(owners) if each is not None]


def _kind_for(tensor: nn.Parameter) -> type[Param]:
    if not is_dtensor(tensor):
        return Param
    from shardopt._sliced import SlicedParam  # It imports DTensor, which takes a second.

    return SlicedParam


def _release(param: Param) -> None:
    """One that never had values becomes empty."""
    if param.engine.native.is_set(param.index):
        param.release(param.weight.whole_copy().view(param.shape))
    else:
        param.release(torch.empty(0, dtype=param.dtype, device=param.engine.device))


def _require_own(plan: Plan, model: ShardedModel) -> None:
    starts: dict[tuple[torch.device, int], str] = {}
    for tensor, spec in plan.division.params.items():
        name = spec.names[0]
        if (owner := owner_of(tensor)) is not None:
            if owner is not model and owner.has_optimizer:
                raise UsageError(f"'{name}' is sharded already")
        elif not tensor.is_meta:
            other = starts.setdefault((tensor.device, local_of(tensor).data_ptr()), name)
            if other != name:
                raise UsageError(
                    f"'{other}' and '{name}' share their memory, and would come apart. "
                    "Make them one parameter, as in `head.weight = embedding.weight`"
                )
