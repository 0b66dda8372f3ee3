"""The optimizers that `Accelerator.prepare` returns. They step when an accumulation is complete."""

from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from shardopt import _job
from shardopt._optimizer import Optimizer
from shardopt._rules import StepOptions
from shardopt._stepping import StepResult


class FusedOptimizer(AcceleratedOptimizer):
    """One whose models were sharded with it. `sharded` is what `shard` would give."""

    def __init__(self, sharded: Optimizer, original: Any) -> None:
        super().__init__(sharded, device_placement=False)
        self.sharded = sharded
        self.original = original
        #: Whether the script has clipped since the last step, in the config's place.
        self.is_clipped = False
        #: True while accelerate saves, since `save_state` writes the shards itself.
        self.hides_state = False
        self.result: StepResult | None = None

    def step(self, closure: Any = None) -> None:
        if self.gradient_state.sync_gradients:
            options = StepOptions(1, 0 if self.is_clipped else None, None, keeps_gradients=True)
            self.result = self.sharded._step(closure, options)[0]
            self._is_overflow, self.is_clipped = not self.result.applied, False

    def state_dict(self) -> dict[str, Any]:
        return self.sharded._settings_dict() if self.hides_state else self.sharded.state_dict()

    def train(self) -> None:
        """For a schedule-free optimizer."""
        getattr(self.original, "train", lambda: None)()

    def eval(self) -> None:
        getattr(self.original, "eval", lambda: None)()


class SecondOptimizer(AcceleratedOptimizer):
    """One that shares a model with another, or has tensors of no model. It runs its own step."""

    def __init__(self, original: torch.optim.Optimizer, max_grad_norm: float) -> None:
        super().__init__(original, device_placement=False)
        self.original = original
        self.is_clipped = False
        self._max_grad_norm = max_grad_norm

    def step(self, closure: Any = None) -> None:
        if self.gradient_state.sync_gradients:
            if self._max_grad_norm and not self.is_clipped:
                params = [param for group in self.param_groups for param in group["params"]]
                torch.nn.utils.clip_grad_norm_(params, self._max_grad_norm)
            super().step(closure)
            self.is_clipped = False
            _job.share_state(self.original)
