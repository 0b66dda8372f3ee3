"""The two ways in which a step updates the weights: the engine's kernels, or a user's optimizer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardopt import _groups, _native, _state
from shardopt._engine import Engine, all_values
from shardopt._gradients import Used
from shardopt._model import ShardedModel
from shardopt._native import UsageError
from shardopt._params import Param
from shardopt._sources import Owned
from shardopt._torch_private import plain_tensors


@dataclass(frozen=True)
class StepOptions:
    weight: float | None
    max_grad_norm: float | None
    skip_above_norm: float | None
    tensor_norms: bool = False
    #: As PyTorch's optimizers do, until `zero_grad`.
    keeps_gradients: bool = False

    def clipping(self, norm: float, model: ShardedModel) -> float:
        given = self.max_grad_norm
        most = model.settings.options.max_grad_norm if given is None else given
        return min(1, most / (norm + 1e-6)) if most else 1


class Update:
    """`holder` has the param groups and the state."""

    def __init__(self, model: ShardedModel, holder: torch.optim.Optimizer) -> None:
        self.model = model
        self.holder = holder

    @property
    def tensors(self) -> list[nn.Parameter]:
        return [each for group in self.holder.param_groups for each in group["params"]]

    @property
    def params(self) -> list[Param]:
        """Those that the groups have, and that the engine can have a gradient of."""
        found = map(self.model.by_tensor.get, self.tensors)
        return [param for param in found if param is not None and param.is_trained]

    def _others(self) -> list[Param]:
        own = set(self.params)
        return [param for param in self.model.params if param.has_gradient and param not in own]

    def _finish(
        self, rates: list[float], options: StepOptions, kept: dict[Param, Used]
    ) -> _native.StepResult:
        gradients = self.model.gradients
        weight = gradients.step_weight(options.weight, self._others())
        kept = gradients.used() if options.keeps_gradients else kept
        updated = [param for param in self.model.params if param.is_in_sums]
        try:
            result = self.model.engine.native.step(
                [*rates, 0],
                weight,
                options.max_grad_norm,
                options.skip_above_norm,
                options.tensor_norms,
            )
        except _native.DivergenceError:
            gradients.note_step({})
            raise
        for each in kept.values():
            each.factor *= options.clipping(result.grad_norm, self.model)
        gradients.note_step(kept)
        self.model.note_step(updated if result.applied else [])
        return result


class Kernels(Update):
    def __init__(self, model: ShardedModel, holder: torch.optim.Optimizer) -> None:
        super().__init__(model, holder)
        self._moments = _state.Moments(model)
        self._native: _native.Optimizer | None = None
        self._numbers: dict[int, Any] = {}
        self._follow_groups()
        self._moments.take(holder.state, self.params)

    def _follow_groups(self) -> None:
        """A scheduler such as OneCycleLR changes more than the rate."""
        native, groups = self.model.engine.native, self.holder.param_groups
        if self._native is not native:
            used = set(self.model.plan.group_of.values()) & set(self.model.plan.groups)
            self._native, self._numbers = native, dict.fromkeys(sorted(used))
        for index, known in self._numbers.items():
            if (numbers := _groups.numbers_of(groups[index])) != known:
                native.set_group(index, _groups.to_native(groups[index]))
                self._numbers[index] = numbers

    def take_state(self) -> None:
        self._moments.take(self.holder.state, self.params)

    def show_state(self) -> None:
        self._moments.show(self.holder.state, self.params)

    def step(self, closure: Any, options: StepOptions) -> tuple[_native.StepResult, float, Any]:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.take_state()
        self._follow_groups()
        groups = self.holder.param_groups
        if any(group["rule"] == "muon" for group in groups):  # It works in place of its gradients.
            options = replace(options, keeps_gradients=False)
        result = self._finish([float(group["lr"]) for group in groups], options, {})
        self.show_state()
        return result, result.grad_norm, loss

    def state_dict(self) -> dict[str, Any]:
        self.take_state()
        state = {}
        for index, tensor in enumerate(self.tensors):
            entry = dict(self.holder.state.get(tensor, {}))
            if "momentum_buffer" in entry:
                del entry["step"]
            elif "step" in entry:
                entry["step"] = entry["step"].float()
            param = self.model.by_tensor.get(tensor)
            if self.model.settings.options.ema.decay > 0 and param and param.is_trained:
                entry["ema"] = _state.tensor_of(param, "ema")
            if entry:
                state[index] = entry
        indices = iter(range(len(self.tensors)))
        groups = [
            _groups.as_in_pytorch(group) | {"params": [next(indices) for _ in group["params"]]}
            for group in self.holder.param_groups
        ]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        model = self.model
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        entries = {
            model.by_tensor[tensor]: state_dict["state"][key]
            for key, tensor in zip(keys, self.tensors, strict=True)
            if state_dict["state"].get(key) and tensor in model.by_tensor
        }
        if frozen := [param for param in entries if not param.is_trained]:
            model.make_trainable(*frozen)
        for param, entry in entries.items():
            self._moments.require_fit(param, entry, model.engine.native.moment_names(param.index))
        self.holder.state.clear()
        for param, entry in entries.items():
            self.holder.state[param.tensor].update({k: v for k, v in entry.items() if k != "ema"})
            if "ema" in entry and model.settings.options.ema.decay > 0:
                _state.write(param, "ema", entry["ema"])
        self.take_state()
        self.show_state()


class _Skipped(Exception):
    pass


class OwnStep(Update):
    """The optimizer runs on sharded tensors. The engine decides on skips, and counts the steps."""

    def __init__(self, model: ShardedModel, holder: torch.optim.Optimizer) -> None:
        super().__init__(model, holder)
        self._step: Callable[..., Any] = holder.step
        self._state_dict = holder.state_dict
        self._load_state_dict = holder.load_state_dict
        self._lent: list[Owned] = []
        self._shard_state()

    def _shard_state(self) -> None:
        """Collective. It also lends the shards, so that any rank can save them."""
        _state.shard_state(self.model, self.holder)
        sources = _state.lendable(dict(self.holder.state))
        if sources == self._lent and all(each.lent_as for each in sources):
            return
        engine = self.model.engine
        engine.ranks.barrier("optimizer state")
        for each in self._lent:
            each.lent_as = None
        with plain_tensors():
            arrays = {str(i): each.local().view(torch.uint8) for i, each in enumerate(sources)}
        for name, each in zip(arrays, sources, strict=True):
            each.lent_as = name
        self._lent = sources
        engine.native.lend(arrays)
        engine.native.synchronize()

    def step(self, closure: Any, options: StepOptions) -> tuple[_native.StepResult, float, Any]:
        if options.tensor_norms:
            raise UsageError("tensor_norms needs an optimizer that shardopt has a kernel for")
        norms: list[float] = []

        def evaluate() -> Any:
            Engine.end_update()
            loss = closure()
            self._clip(options, norms)
            Engine.begin_update()
            return loss

        rates = [0.0] * len(self.holder.param_groups)
        try:
            if closure is None:
                self._clip(options, norms)
            Engine.begin_update()
            loss = self._step() if closure is None else self._step(evaluate)
        except _Skipped:
            skipping = StepOptions(None, 0, 0, keeps_gradients=options.keeps_gradients)
            return self._finish(rates, skipping, {}), norms[0], None
        finally:
            Engine.end_update()
        self.model.engine.flush()
        self._shard_state()
        kept = self.model.gradients.used() if options.keeps_gradients else {}
        self.model.gradients.discard(self.params)
        return self._finish(rates, StepOptions(None, 0, None), kept), (norms or [0])[0], loss

    def _clip(self, options: StepOptions, norms: list[float]) -> None:
        gradients, ranks = self.model.gradients, self.model.engine.ranks
        norm = gradients.norm(self._others())
        factor = 1.0
        if options.weight is not None:
            total = float(
                all_values(ranks, "step", "", torch.tensor(options.weight).double()).sum()
            )
            factor = ranks.size * gradients.share / total if total else math.inf
        norms.append(norm * factor)
        limit = math.inf if options.skip_above_norm is None else options.skip_above_norm
        if len(norms) == 1 and not (math.isfinite(norms[0]) and norms[0] <= limit):
            raise _Skipped
        gradients.scale(factor * options.clipping(norms[-1], self.model))

    def state_dict(self) -> dict[str, Any]:
        return self._state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._load_state_dict(state_dict)
        self._shard_state()

    def outline(self) -> Any:
        """For a checkpoint, which goes by the parameters' names."""
        saved, known = dict(self._state_dict()), self.model.by_tensor
        names = {
            index: known[each].name for index, each in enumerate(self.tensors) if each in known
        }
        saved["state"] = {names[key]: each for key, each in saved["state"].items() if key in names}
        return _state.outline_of(saved)

    def load_outline(self, outline: dict[str, Any], folder: Path, skip: list[str]) -> None:
        device, known = self.model.engine.device, self.model.by_tensor
        saved = _state.from_outline(outline | {"state": {}}, folder, None, device)
        groups = self._state_dict()["param_groups"]
        if len(saved["param_groups"]) == len(groups):
            groups = [
                old | {"params": now["params"]}
                for old, now in zip(saved["param_groups"], groups, strict=True)
            ]
        for index, tensor in enumerate(self.tensors):
            param = known.get(tensor)
            if param and param.name in outline["state"] and param.name not in skip:
                entry = outline["state"][param.name]
                saved["state"][index] = _state.from_outline(entry, folder, param, device)
        self.load_state_dict(saved | {"param_groups": groups})
