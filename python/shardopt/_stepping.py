"""The optimizer's part in training: its param groups, its step, and what it reports."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.dlpack import from_dlpack

from shardopt import _gathered, _groups, _native
from shardopt._engine import Engine
from shardopt._model import ShardedModel
from shardopt._native import UsageError
from shardopt._rules import Kernels, OwnStep, StepOptions
from shardopt._tensor import ShardedTensor
from shardopt._torch_private import note_step, replace_step


@dataclass(frozen=True)
class StepResult:
    """The same on all ranks."""

    #: False if the step was skipped, as after an overflow. Nothing has then changed.
    applied: bool
    #: After averaging and unscaling, and before clipping.
    grad_norm: float
    #: That of the first param group.
    lr: float
    loss_scale: float
    #: The steps applied so far, this one included.
    step: int
    #: The first parameter whose gradient was not finite.
    non_finite: str | None = None


class Timings(NamedTuple):
    """The seconds that this rank waited in the last step."""

    gathers: float
    reductions: float
    other_ranks: float
    update: float


class Memory(NamedTuple):
    """What this rank's optimizer has allocated. Printed, it is itemised."""

    device_bytes: int
    host_bytes: int
    table: str
    disk_bytes: int = 0

    def __str__(self) -> str:
        return self.table


class SteppingOptimizer(torch.optim.Optimizer):
    """All of `Optimizer` but saving and loading."""

    def __init__(self, model: ShardedModel, holder: torch.optim.Optimizer) -> None:
        """`holder` has the param groups and the state. It may be the user's own optimizer."""
        self._model = model
        model.has_optimizer = True
        self._ranks = model.engine.ranks
        self._settings = model.settings
        self._holder = holder
        groups, state = holder.param_groups, holder.state
        self._is_built = False
        super().__init__([{"params": []}], holder.defaults)
        self._is_built = True
        holder.param_groups, holder.state = groups, state
        has_kernels = all("rule" in group for group in groups)
        self._update = Kernels(model, holder) if has_kernels else OwnStep(model, holder)
        self._add_group = holder.add_param_group
        self._peak_rates = (
            [group["lr"] for group in groups] if self._settings.written("schedule") else None
        )
        self._follow_config_schedule()

    def _stand_in_for_holder(self) -> None:
        """A script may go on calling the optimizer that it gave to `shard`."""

        def step(closure: Callable[[], Any] | None = None) -> Any:
            return self._step(closure, StepOptions(None, None, None, keeps_gradients=True))[1]

        replace_step(self._holder, step)
        vars(self._holder).update(
            state_dict=self.state_dict,
            load_state_dict=self.load_state_dict,
            add_param_group=self.add_param_group,
        )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._holder.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._holder.param_groups = groups

    @property
    def state(self) -> Any:
        return self._holder.state

    @state.setter
    def state(self, state: Any) -> None:
        self._holder.state = state

    @property
    def _engine(self) -> _native.Optimizer:
        self._model.engine.flush()
        return self._model.engine.native

    # Training.

    def backward(self, loss: torch.Tensor | None, **options: Any) -> None:
        """In place of `loss.backward(**options)`. It applies the loss scale, which fp16 needs.

        A rank with no data runs the model on any input, passes None, and steps with a weight of 0.
        """
        self._model.passes.settle("backward")
        self._model.passes.backward(loss, self.loss_scale, **options)

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        *,
        weight: float | None = None,
        max_grad_norm: float | None = None,
        skip_above_norm: float | None = None,
        tensor_norms: bool = False,
    ) -> StepResult:
        """Averages, clips and applies the gradients since the last step, and drops them.

        Args:
            closure: It is called first.
            weight: This rank's share of the batch, such as its tokens. The summed gradient is then
                divided by the sum of the ranks' weights, and not by ranks x accumulation_steps.
            max_grad_norm: Replaces that of `shard`, for this step.
            skip_above_norm: Skips the step if the norm is larger.
            tensor_norms: Also takes the norms that `grad_norm` and its kin give.
        """
        weight = None if weight is None else float(weight)
        options = StepOptions(weight, max_grad_norm, skip_above_norm, tensor_norms)
        return self._step(closure, options)[0]

    def _step(self, closure: Any, options: StepOptions) -> tuple[StepResult, Any]:
        """With what the closure gave."""
        Engine.end_update()  # PyTorch's hook has begun one, and the closure is no part of it.
        model = self._model
        model.require_ready("step")
        self._require_plain_step()
        rate = self.param_groups[0].get("lr") or 0
        if closure is None and options.weight is None:
            model.gradients.require_all_passes()
        result, norm, loss = self._update.step(closure, options)
        note_step(self._holder)
        note_step(self)
        self._follow_config_schedule()
        bad = None if result.non_finite is None else model.params[result.non_finite].name
        return StepResult(
            result.applied, norm, float(rate), result.loss_scale, result.step, bad
        ), loss

    def _require_plain_step(self) -> None:
        model = self._model
        has_gradients = any(param.has_gradient for param in self._update.params)
        if has_gradients and model.gradients.is_unscaled and self.loss_scale != 1:
            raise UsageError(
                "in fp16, call opt.backward(loss) in place of loss.backward(): "
                "it applies the loss scale. A GradScaler serves too"
            )
        if any(
            each not in model.by_tensor and each.grad is not None for each in self._update.tensors
        ):
            raise UsageError(
                "a parameter of the optimizer has a gradient, but is no longer in the model"
            )
        rates = [group["lr"] for group in self.param_groups] if self._peak_rates else None
        # With rates of 0, torch.distributed.checkpoint makes an optimizer create its state.
        if rates is not None and any(rates) and rates != self._scheduled_rates():
            raise UsageError(
                "the config has a scheduler, and something else has changed the rate too. "
                "Keep one of the two"
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients since the last step. It is local if there are none."""
        self._model.passes.settle("zero_grad")
        if set_to_none:
            self._model.gradients.discard(self._update.params)
        else:
            super().zero_grad(set_to_none=False)

    def synchronize(self) -> None:
        """Returns once no rank has a transfer or an update under way. It is for timing."""
        self._engine.synchronize()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Its parameters must be in the model. The next pass or step makes room for them."""
        if not self._is_built:
            return
        if isinstance(self._update, Kernels):
            first, (given,) = self.param_groups[0], _groups.as_groups([param_group])
            rule = _groups.rule_named(given.get("rule", first["rule"]))
            known = {
                key: self.defaults[key] for key in _groups.DEFAULTS[rule] if key in self.defaults
            }
            _groups.complete([given], rule, known if rule == first["rule"] else {}, {}, bool)
            given["rule"] = rule
            _groups.numbers_of(given)
        if isinstance(self._update, Kernels) and type(self._holder) is torch.optim.Optimizer:
            if set(self._update.tensors) & set(param_group["params"]):
                raise UsageError("some parameters appear in more than one parameter group")
            self.param_groups.append(param_group)
        else:
            self._add_group(param_group)
        if self._peak_rates is not None:
            self._peak_rates.append(param_group["lr"])
            self._follow_config_schedule()

    def _scheduled_rates(self) -> list[float]:
        return [
            self._settings.options.scheduled_rate(
                self.step_count, rate, group.get("rule") == "muon"
            )
            for rate, group in zip(self._peak_rates or [], self.param_groups, strict=False)
        ]

    def _follow_config_schedule(self) -> None:
        for rate, group in zip(self._scheduled_rates(), self.param_groups, strict=False):
            group["lr"] = rate

    # Whole weights.

    def gathered(self, ema: bool = False) -> contextlib.AbstractContextManager[None]:
        """Within it the model is an ordinary one, with a whole copy of the weights on every rank.

        It is for code that knows nothing of sharding, which may run on some ranks alone. What
        rank 0 writes to the weights is kept. With `ema`, they are the moving average.
        """
        return _gathered.gathered(self._model, ema)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within it the model runs with the moving average and no gradients. It stays sharded."""
        self._model.require_ready("averaged")
        self._model.engine.shows_ema = True
        self._model.engine.note_changed()
        torch.clear_autocast_cache()
        try:
            with torch.no_grad():
                yield
        finally:
            self._model.engine.shows_ema = False
            self._model.engine.note_changed()
            torch.clear_autocast_cache()

    def master_weight(self, param: str | nn.Parameter) -> torch.Tensor:
        """A whole fp32 copy on the CPU."""
        if (written := (found := self._model.find(param)).weight.private) is not None:
            return found.joined(written.to(torch.float32, copy=True).view(found.shape))
        return self._whole(_native.Optimizer.master_weight, param)

    def ema_weight(self, param: str | nn.Parameter) -> torch.Tensor:
        """A whole fp32 copy of the moving average of a weight, on the CPU."""
        return self._whole(_native.Optimizer.ema_weight, param)

    def moment(self, param: str | nn.Parameter, name: str) -> torch.Tensor:
        """A whole fp32 copy of a moment, such as "exp_avg", on the CPU."""
        if isinstance(self._update, Kernels):
            self._model.engine.commit()
            self._update.take_state()
            return self._whole(_native.Optimizer.moment, param, name)
        found = self._model.find(param)
        if not torch.is_tensor(moment := self.state.get(found.tensor, {}).get(name)):
            raise UsageError(f"the optimizer has no tensor '{name}' for '{found.name}'")
        whole = moment.whole() if isinstance(moment, ShardedTensor) else moment
        return whole.to("cpu", torch.float32, copy=True)

    def _whole(self, read: Any, param: str | nn.Parameter, *arguments: str) -> torch.Tensor:
        if not self._model.passes.is_gathered and not self._model.passes.is_running:
            self._model.refresh()
        found = self._model.find(param)
        return found.joined(from_dlpack(read(self._engine, found.index, *arguments)))

    def set_weight(
        self, param: str | nn.Parameter, values: torch.Tensor | None, *, keep_ema: bool = False
    ) -> None:
        """Rank 0's values win, and the others may pass None. The moments stay as they are."""
        self._model.require_ready("set_weight")
        self._model.set_weight(self._model.find(param), values, keep_ema)

    # The rest is local.

    def grad_norm(self, param: str | nn.Parameter) -> float:
        """Local. From the last step, which must have had `tensor_norms=True`. Before clipping."""
        return self._engine.grad_norm(self._index_for_norm(param))

    def weight_norm(self, param: str | nn.Parameter) -> float:
        """Local. The norm of a weight after the last step, which must have had `tensor_norms`."""
        return self._engine.weight_norm(self._index_for_norm(param))

    def update_norm(self, param: str | nn.Parameter) -> float:
        """Local. The norm of what the last step added to a weight. It needs `tensor_norms`."""
        return self._engine.update_norm(self._index_for_norm(param))

    def _index_for_norm(self, param: str | nn.Parameter) -> int:
        if (found := self._model.find(param)).cut is not None:
            raise UsageError(f"'{found.name}' is a DTensor, of which a rank knows only one slice")
        return found.index

    def timings(self) -> Timings:
        """Local. Where this rank waited in the last step."""
        return Timings(*self._engine.timings())

    def memory(self) -> Memory:
        """Local. It is the same on all ranks, and leaves out activations."""
        return Memory(*self._engine.memory())

    @property
    def nccl_bytes(self) -> int:
        """What NCCL has taken of this GPU for shardopt. Neither `memory` nor PyTorch counts it."""
        return self._ranks.nccl_bytes

    @property
    def rank(self) -> int:
        return self._ranks.rank

    @property
    def world_size(self) -> int:
        return self._ranks.size

    @property
    def device(self) -> torch.device:
        """Where the model's inputs must be."""
        return self._model.engine.device

    @property
    def loss_scale(self) -> float:
        """What `backward` multiplies the loss by. It is 1 but in fp16."""
        return self._model.engine.native.loss_scale

    @property
    def step_count(self) -> int:
        """The steps applied, which leaves out the skipped ones."""
        return self._model.engine.native.step_count

    @property
    def units(self) -> dict[str, list[str]]:
        """The names of each unit's parameters."""
        return {
            unit.name: [param.name for param in unit.params] for unit in self._model.units.values()
        }

    @property
    def config(self) -> str | None:
        """Each setting of the config with its source, and notes on the keys that have no effect."""
        return None if self._settings.config is None else str(self._settings.config)
