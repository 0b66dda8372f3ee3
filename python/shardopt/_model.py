"""Joins the user's modules to an engine, and gives them back whole for a while."""

import contextlib
import functools
import io
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardopt import _native
from shardopt._buffers import Buffers
from shardopt._guards import Guard
from shardopt._launch import together
from shardopt._native import UsageError
from shardopt._params import Param, Unit
from shardopt._passes import Passes
from shardopt._tied import sum_in_place
from shardopt._torch_private import own_parameters
from shardopt._units import Division

DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "bf16-lean": torch.bfloat16,
}
#: transformers then keeps the ranks in step in `generate`, and where it drops layers at random.
_IN_STEP = "_is_fsdp_managed_module"


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """As the engine takes values."""
    return tensor.detach().to("cpu", torch.float32).contiguous().view(-1)


class ShardedModel:
    def __init__(
        self,
        roots: dict[str, nn.Module],
        division: Division,
        trained: set[nn.Parameter],
        engine: _native.Optimizer,
        ranks: _native.Ranks,
        stage: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """Collective. Rank 0's weights and buffers win."""
        self.roots = roots
        self._engine = engine
        self._ranks = ranks
        self._stage = stage
        self._handles: list[RemovableHandle] = []
        self.is_gathered = False

        units = {spec: Unit(index, spec.name) for index, spec in enumerate(division.units)}
        self.units = list(units.values())
        self.params: list[Param] = []
        for tensor, spec in division.params.items():
            unit = units[spec.chain[-1]]
            self.params.append(Param(len(self.params), tensor, spec.names, unit, tensor in trained))
            unit.params.append(self.params[-1])
            unit.is_trained |= tensor in trained
        for unit_spec, unit in units.items():
            unit.chain = {units[each] for each in unit_spec.chain if each in units}
        self.by_name = {name: param for param in self.params for name in param.names}
        self.by_tensor = {param.tensor: param for param in self.params}
        self.passes = Passes(engine, self.units, dtype, device, regathers=stage == 3)
        self.passes.needs = {
            module: [units[each] for each in needed] for module, needed in division.needs.items()
        }

        self.buffers = Buffers(roots)
        self._take_values(dtype, device)
        # Neither autograd nor the engine may keep the model alive, as the collector cannot see in.
        weak = weakref.proxy(self)
        for param in self.params:
            if param.is_trained:
                param.tensor.register_hook(
                    functools.partial(ShardedModel._before_gradient, weak, param.index)
                )
                param.tensor.register_post_accumulate_grad_hook(
                    functools.partial(ShardedModel._after_gradient, weak, param.index)
                )
        buffers = weakref.proxy(self.buffers)
        engine.use_buffers(lambda: buffers.read(), lambda stored: buffers.write(stored))
        self._attach()
        self.note_new_weights()

    def _take_values(self, dtype: torch.dtype, device: torch.device) -> None:
        is_root = self._ranks.rank == 0
        self.buffers.materialize()
        has_values = self._ranks.max(
            [is_root and not param.tensor.is_meta for param in self.params]
        )
        for param, has in zip(self.params, has_values, strict=True):
            if has:
                self._engine.set_weight(
                    param.index, on_host(param.tensor) if is_root else None, False
                )
            param.drop_values(dtype, device)
        if self._ranks.size > 1:
            file = io.BytesIO()
            torch.save(
                {
                    name: each
                    for name, each in self.buffers.read().items()
                    if is_root and name not in self.buffers.unset
                },
                file,
            )
            self.buffers.write(
                torch.load(
                    io.BytesIO(self._ranks.broadcast("shard", file.getvalue())), weights_only=True
                )
            )
        self.buffers.convert(dtype, device)

    def find(self, param: str | nn.Parameter) -> Param:
        found = self.by_name.get(param) if isinstance(param, str) else self.by_tensor.get(param)
        if found is None:
            raise UsageError(
                f"the model has no parameter {param!r}"
                if isinstance(param, str)
                else "that tensor is no parameter of the model"
            )
        return found

    def note_new_weights(self) -> None:
        self.passes.note_new_weights()
        self.passes.obstacle = None
        if unset := [param.name for param in self.params if not self._engine.is_set(param.index)]:
            self.passes.obstacle = (
                f"'{unset[0]}' was on the meta device, and has no values yet. "
                "Call opt.load_weights or opt.resume"
            )
        elif self.buffers.unset:
            self.passes.obstacle = (
                f"the buffer '{min(self.buffers.unset)}' was on the meta device, "
                "and no file has given it values. "
                "Build the model under accelerate.init_empty_weights(), which keeps buffers"
            )

    def require_sharded(self, call: str) -> None:
        if self.is_gathered:
            raise UsageError(f"{call} cannot be called inside `with opt.gathered():`")
        self.passes.settle(call)

    def _before_gradient(self, index: int, _: torch.Tensor) -> None:
        param = self.params[index]
        if self.is_gathered:
            raise UsageError(
                f"the gradient of '{param.name}' would be lost inside `with opt.gathered():`. "
                "Use torch.no_grad()"
            )
        self.passes.before_gradient(param)

    def _after_gradient(self, index: int, _: torch.Tensor) -> None:
        param = self.params[index]
        assert param.unit.lease is not None
        param.take_gradient(param.unit.lease)

    def _attach(self) -> None:
        before = torch.compiler.disable(self.passes.before_module)
        after = torch.compiler.disable(self.passes.after_module)
        in_place = torch.compiler.disable(sum_in_place)
        copies: weakref.WeakValueDictionary[tuple[int, int], torch.Tensor] = (
            weakref.WeakValueDictionary()
        )
        tied = {param.tensor for param in self.params if len(param.names) > 1}
        for module in self.passes.needs:
            self._handles.append(
                module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            )
            self._handles.append(module.register_forward_hook(after, always_call=True))
            if isinstance(module, nn.Linear) and not tied.isdisjoint(module.parameters(False)):
                self._handles.append(module.register_forward_hook(in_place))
            self._handles.append(
                module.register_state_dict_post_hook(
                    functools.partial(self._fill_state_dict, copies)
                )
            )
        for module in self._modules():
            if self._ranks.size > 1 and self._stage >= (3 if hasattr(module, "generate") else 2):
                setattr(module, _IN_STEP, True)

    def _detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        for module in self._modules():
            vars(module).pop(_IN_STEP, None)

    def _modules(self) -> Iterator[nn.Module]:
        for root in self.roots.values():
            yield from root.modules()

    def _fill_state_dict(
        self,
        copies: weakref.WeakValueDictionary[tuple[int, int], torch.Tensor],
        module: nn.Module,
        state: dict[str, Any],
        prefix: str,
        _: Any,
    ) -> None:
        """Puts whole copies in place of the guards. Tied weights share theirs."""
        for name, tensor in own_parameters(module).items():
            param, entry = self.by_tensor.get(tensor), state.get(prefix + name)
            if (
                param is None
                or not isinstance(entry, Guard)
                or isinstance(entry, nn.Parameter)
                or not self._engine.is_set(param.index)
            ):
                continue
            copy = copies.get((id(state), param.index))
            # A new dictionary may have the id of an earlier one.
            if not any(each is copy for each in state.values()) or copy is None:
                lease = self._engine.open(param.unit.index, False, False)
                try:
                    copy = copies[id(state), param.index] = param.view(lease, False).to(
                        "cpu", copy=True
                    )
                finally:
                    lease.close(False)
            state[prefix + name] = copy

    @contextlib.contextmanager
    def gathered(self, ema: bool) -> Iterator[None]:
        self.require_sharded("gathered")
        if self.passes.obstacle:
            raise UsageError(self.passes.obstacle)
        self._ranks.barrier("gathered with ema" if ema else "gathered")
        self.passes.follow_zero_grad()
        copies: dict[Param, torch.Tensor] = {}
        for unit in self.units:
            with unit.opened(self._engine, ema), torch.inference_mode(False):
                copies |= {param: param.tensor.detach().clone() for param in unit.params}
        with self.showing(copies):
            sums = [_checksum(copies[param]) for param in self.params]
            yield
            # A cast such as `model.half()` is no change of the weights.
            now = [
                param.tensor.detach()
                if param.tensor.dtype == copies[param].dtype
                else copies[param]
                for param in self.params
            ]
        changed = self._ranks.max(
            [_checksum(each) != before for each, before in zip(now, sums, strict=True)]
        )
        for param, values, is_changed in zip(self.params, now, changed, strict=True):
            if is_changed and ema:
                raise UsageError(
                    f"'{param.name}' was changed while it showed the moving average, "
                    "which cannot be kept"
                )
            if is_changed:
                self.set_weight(param, values, keep_ema=True)

    @contextlib.contextmanager
    def showing(self, values: dict[Param, torch.Tensor]) -> Iterator[None]:
        """Local. Meanwhile the modules have no hooks, and these parameters are ordinary ones."""
        self._detach()
        self.is_gathered = True
        for param, tensor in values.items():
            param.tensor.grad = None
            param.show(tensor)
        try:
            yield
        finally:
            for param in values:
                param.hide()
                param.guard_gradient()
            self.is_gathered = False
            self._attach()
            torch.clear_autocast_cache()

    def set_weight(self, param: Param, values: torch.Tensor | None, keep_ema: bool = False) -> None:
        with together(self._ranks, "set_weight"):
            if self._ranks.rank == 0 and (values is None or values.shape != param.tensor.shape):
                given = "nothing" if values is None else list(values.shape)
                raise UsageError(
                    f"'{param.name}' has shape {list(param.tensor.shape)}, but rank 0 gave {given}"
                )
        self._engine.set_weight(
            param.index,
            on_host(values) if self._ranks.rank == 0 and values is not None else None,
            keep_ema,
        )
        self.note_new_weights()


def _checksum(tensor: torch.Tensor) -> tuple[int, ...]:
    """It also notices a write through `.data`, which PyTorch does not count."""
    bits = (
        tensor.contiguous()
        .view(-1)
        .view(torch.int32 if tensor.element_size() == 4 else torch.int16)
    )
    sums = []
    for chunk in bits.split(1 << 22):
        weights = torch.arange(1, 2 * len(chunk), 2, device=chunk.device)
        sums.append((chunk * weights).sum())
    return tuple(torch.stack(sums).tolist())
