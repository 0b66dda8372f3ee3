"""What `param.grad` is: the gradient so far, averaged over the ranks.

The engine holds sums, and a step divides them. So until a user touches a gradient's values, nothing
is reduced early, and averaging or clipping only changes the factor by which the sums count.
"""

import torch

from shardopt._engine import Engine, all_values
from shardopt._native import UsageError
from shardopt._params import Param
from shardopt._sources import Owned, Slot, Source, in_partition
from shardopt._tensor import ShardedTensor, shard_like
from shardopt._torch_private import plain_tensors


class Gradient(Slot):
    def __init__(self, param: Param) -> None:
        super().__init__(param, "gradient", param.dtype)
        self._gradients = param.passes.gradients
        self._round = param.round

    @property
    def version(self) -> tuple[int, int]:
        return self._round, self._gradients.changes

    def is_same(self, other: Source) -> bool:
        is_current = isinstance(other, Gradient) and other._round == self.param.round
        return is_current and other.param is self.param  # type: ignore[attr-defined]

    def stored(self) -> torch.Tensor:
        if self._round != self.param.round:
            raise UsageError(
                f"the {self.name} has been dropped since, by a step or by zero_grad. "
                "Clone it to keep it"
            )
        self._gradients.average()
        return _sums(self.param)

    def store(self, local: torch.Tensor) -> None:
        if (sums := _sums(self.param)).data_ptr() != local.data_ptr():
            sums.copy_(local)
        self._gradients.changes += 1
        self._gradients.is_unscaled = False


def _sums(param: Param) -> torch.Tensor:
    view = param.shard_view("gradient")
    return torch.empty(0, device="cpu") if view is None else view


class Used(Owned):
    """The sums that a step has applied. They are copied only if the engine needs their room."""

    def __init__(self, param: Param, factor: float) -> None:
        super().__init__(Slot(param, "gradient"), _sums(param))
        self.factor = factor
        self._is_copy = False

    def local(self) -> torch.Tensor:
        if not self._is_copy:
            self._local, self._is_copy = self._local * self.factor, True
        return self._local


class Gradients:
    """All members are collective, but for `of` and `replace`."""

    def __init__(self, engine: Engine, share: float) -> None:
        self.engine = engine
        self.params: list[Param] = []
        #: The passes whose mean is the gradient.
        self.share = share
        self.changes = 0
        #: Whether a loss was not scaled, and no gradient has been written since, as a scaler would.
        self.is_unscaled = False
        #: Whether a rank's own sum over several passes would be rounded to 16 bits.
        self.rounds_sums = False
        #: Whether no backward pass has run since the last step.
        self.are_applied = True
        self._has_carried = False
        self._reset()

    def _reset(self) -> None:
        self._has_sums = False
        self._passes = 0
        self._is_reduced = False
        self._has_dropped = False
        self.loss_scale = 1.0
        #: The sums times this are the gradient.
        self._factor = self._plain_factor

    @property
    def _plain_factor(self) -> float:
        return 1 / (self.engine.ranks.size * self.share * self.loss_scale)

    def follow(self, params: list[Param]) -> None:
        self.params = params
        self._has_carried = any(param.carried for param in params)

    def of(self, param: Param) -> torch.Tensor | None:
        if not param.has_gradient:
            return None
        return ShardedTensor.dense(Gradient(param), param.shape)

    def replace(self, param: Param, values: torch.Tensor | None) -> None:
        """As `param.grad = values`."""
        if values is None and not param.has_gradient and not param.is_in_sums:
            return
        is_dense = isinstance(values, ShardedTensor) and values.is_dense
        if is_dense and Gradient(param).is_same(values.source):  # type: ignore[union-attr]
            return  # As in `param.grad *= 2`.
        if values is not None:
            if values.shape != param.shape:
                raise UsageError(
                    f"'{param.name}' has shape {list(param.shape)}, "
                    f"but the gradient has {list(values.shape)}"
                )
            if not param.is_trained:
                param.passes.make_trainable(param)
            self.is_unscaled = False
        self._set(param, self._shard(param, values))

    @staticmethod
    def _shard(param: Param, values: torch.Tensor | None) -> Owned | None:
        return None if values is None else shard_like(Slot(param, "gradient"), values)

    def _set(self, param: Param, carried: Owned | None) -> None:
        self._has_dropped |= param.is_in_sums
        param.is_in_sums, param.has_gradient, param.carried = False, carried is not None, carried
        param.round += 1
        self._has_carried |= carried is not None

    def begin_pass(self, loss_scale: float) -> None:
        """Before a backward pass adds to the sums."""
        self.are_applied = False
        self._copy_used()
        self._follow_drops()
        if self._has_sums and self.rounds_sums:
            self._reduce()
        self.loss_scale = loss_scale
        self.is_unscaled = loss_scale == 1 or (self.is_unscaled and self._has_sums)
        if self._has_sums:
            self._rescale(self._plain_factor)
        self._factor = self._plain_factor
        self._has_sums, self._is_reduced = True, False
        self._passes += 1
        self.changes += 1

    def average(self) -> None:
        """Afterwards the sums are the gradients."""
        self._merge()
        if not self._is_reduced:
            self._reduce()
        self._rescale(1)

    def norm(self, aside: list[Param]) -> float:
        """The L2 norm over all parameters but these."""
        self._merge_without(aside)
        return self._reduce()

    def scale(self, factor: float) -> None:
        """Of the parameters that `norm` has just counted."""
        if 1e-20 < self._factor * factor < 1e20:
            self._factor *= factor
        else:
            self._rescale(1 / factor if factor else float("inf"))
            self._factor = 1
        self.changes += 1

    def set_aside(self, params: list[Param]) -> None:
        """Takes their gradients out of the engine, so that a step leaves them alone."""
        # Each copy comes before any drop, which would make the next one reduce again.
        kept = {each: self._shard(each, self.of(each)) for each in params if each.is_in_sums}
        for param, carried in kept.items():
            self._set(param, carried)

    def require_all_passes(self) -> None:
        """Before a step that would divide by more passes than any rank has made."""
        if self.share > 1:
            own = torch.tensor(self._passes, device="cpu")
            if (
                0
                < (passes := int(all_values(self.engine.ranks, "step", "", own).max()))
                < self.share
            ):
                raise UsageError(
                    f"step: accumulation_steps is {self.share}, but only {passes} backward passes "
                    "have run. Call step after the last, or give it their number as its weight"
                )

    def step_weight(self, weight: float | None, aside: list[Param]) -> float:
        """Readies the sums for a step, which needs this as its `weight`."""
        self._merge_without(aside)
        change = self._plain_factor / self._factor * self.loss_scale / self.engine.native.loss_scale
        return (self.share if weight is None else weight) * (change if self._has_sums else 1)

    def used(self) -> dict[Param, Used]:
        """Before a step, after which `note_step` may keep them."""
        return {param: Used(param, self._factor) for param in self.params if param.is_in_sums}

    def note_step(self, kept: dict[Param, Used]) -> None:
        for param in self.params:
            if param in kept:
                param.is_in_sums, param.has_gradient, param.carried = False, True, kept[param]
            elif param.is_in_sums:
                self.replace(param, None)
        self._has_carried |= bool(kept)
        self.are_applied = True
        self.changes += 1
        self.engine.note_step()
        self._reset()
        # The sums now last as long as a `grad` does. The earlier stages are for speed.
        if self.engine.stage == 3 and self.engine.device.type == "cpu":
            for param in self.params:
                param.forget_view("gradient")
            self.engine.native.release_gradient_memory()

    def _copy_used(self) -> None:
        with plain_tensors():
            for param in self.params if self._has_carried else ():
                if param.carried is not None:
                    param.carried.local()

    def discard(self, params: list[Param]) -> None:
        for param in params:
            param.drop_local_gradient()
            self.replace(param, None)
        self._has_carried = any(param.carried for param in self.params)
        self.follow_drops()

    def follow_drops(self) -> None:
        """Also ends a pass that gave nothing, or that an exception cut short."""
        self._has_dropped |= not any(param.is_in_sums for param in self.params)
        self._follow_drops()

    def _follow_drops(self) -> None:
        if self._has_dropped and self._has_sums:
            if any(param.is_in_sums for param in self.params):
                self._reduce()
            else:
                self.engine.native.discard_gradients()
                self._reset()
        self._has_dropped = False

    def _reduce(self) -> float:
        """Returns the norm from before any drop."""
        self._copy_used()
        norm = self.engine.native.reduce_gradients() * self._factor
        self._has_sums = self._is_reduced = True
        for param in self.params:
            if param.is_trained and (self._has_dropped or param.is_in_sums):
                self.engine.native.set_has_gradient(param.index, param.is_in_sums)
        self._has_dropped = False
        return norm

    def _merge_without(self, aside: list[Param]) -> None:
        self.set_aside(aside)
        held = {param: param.carried for param in aside}
        for param in aside:
            param.carried = None
        self._has_carried = any(param.carried for param in self.params)
        self._follow_drops()
        self._merge()
        for param, carried in held.items():
            param.carried = carried
        self._has_carried = any(held.values())

    def _merge(self) -> None:
        """Brings the sums in line with what has been dropped and assigned."""
        if not self._has_dropped and not self._has_carried:
            return
        self._reduce()
        self._has_carried = False
        with plain_tensors():
            for param in self.params:
                if param.carried is not None:
                    sums, carried = _sums(param), param.carried
                    sums.add_(
                        in_partition(carried, param.partition).to(sums.device),
                        alpha=1 / self._factor,
                    )
                    self.engine.native.set_has_gradient(param.index, True)
                    param.carried, param.is_in_sums = None, True

    def _rescale(self, factor: float) -> None:
        """Changes the sums, so that they count by another factor."""
        if factor != self._factor:
            if not self._is_reduced:
                self._reduce()
            with plain_tensors():
                for param in self.params:
                    if param.is_in_sums:
                        _sums(param).mul_(self._factor / factor)
        self._factor = factor
