"""accelerate's `Accelerator`, which shards with shardopt where it would have used DeepSpeed."""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import accelerate
import torch
from accelerate.accelerator import Accelerator as _Original
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import PartialState
from accelerate.utils import DistributedType, GradScalerKwargs
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from torch import nn

from shardopt import (
    _accelerator_files,
    _environment,
    _groups,
    _job,
    _plugin,
    _private,
    _settings,
    _stand_ins,
)
from shardopt._accelerated import FusedOptimizer, SecondOptimizer
from shardopt._model import owner_of, owners_of
from shardopt._native import UsageError
from shardopt._optimizer import Optimizer
from shardopt._settings import ConfigSource
from shardopt._torch_private import uncompiled
from shardopt._units import UnitChoice

for _module in ("state", "accelerator", "optimizer"):
    _private.require(f"accelerate.{_module}")

_PRECISIONS = {"no": "fp32", "fp16": "fp16", "bf16": "bf16"}


class Accelerator(_Original):
    """Shards the models that it prepares.

    Args:
        config: A DeepSpeed or accelerate file, or its dictionary. A `deepspeed_plugin` serves too,
            and so do the DeepSpeed settings of the launcher.
        stage: With `offload`, `offload_path`, `gather`, `shard_size`, `ema`, `loss_scale` and
            `units`, as in `shard`.
        lean: With bf16, it chooses the precision "bf16-lean".
        The rest is accelerate's.
    """

    gradient_accumulation_steps: int
    _models: list[nn.Module]
    _optimizers: list[Any]

    def __init__(
        self,
        *args: Any,
        config: ConfigSource | None = None,
        stage: int | None = None,
        offload: str | None = None,
        offload_path: str | None = None,
        gather: str | None = None,
        shard_size: int | None = None,
        lean: bool = False,
        ema: float | Mapping[str, Any] | None = None,
        loss_scale: Mapping[str, Any] | None = None,
        units: Iterable[UnitChoice] | None = None,
        **kwargs: Any,
    ) -> None:
        from_launcher = _job.launcher_config()
        plugin = kwargs.pop("deepspeed_plugin", None) or kwargs.pop("deepspeed_plugins", None)
        if isinstance(plugin, Mapping) or (plugin is not None and config is not None):
            raise UsageError("shardopt's Accelerator takes one config, or one deepspeed_plugin")
        if kwargs.get("fsdp_plugin") or kwargs.get("megatron_lm_plugin"):
            raise UsageError("shardopt takes the place of fsdp_plugin and megatron_lm_plugin")
        self._plugin = _plugin.Plugin(config or from_launcher, plugin)
        self._given: dict[str, Any] = {"stage": stage, "offload": offload, "shard_size": shard_size}
        self._given |= {"offload_path": offload_path, "gather": gather}
        self._extras: dict[str, Any] = {"ema": ema, "loss_scale": loss_scale, "units": units}
        #: For the config's "auto".
        self.fallbacks: dict[str, Any] = {}
        self._max_grad_norm = 0.0
        self._prepared: dict[nn.Module, nn.Module] = {}
        #: `free_memory` leaves these, since an optimizer for one may still come.
        self._seen: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()

        _environment.follow_launcher()
        _leave_deepspeed_mode()
        if not torch.cuda.is_available() and not PartialState._shared_state:
            kwargs.setdefault("cpu", True)  # Otherwise each process would be a job of its own.
        super().__init__(*args, **kwargs)
        self.scaler = None  # The loss scale is the engine's.
        if self.scaler_handler is not None:
            self._extras["loss_scale"] = _loss_scale_of(self.scaler_handler) | dict(
                loss_scale or {}
            )
        if (
            self.distributed_type in (DistributedType.FSDP, DistributedType.MEGATRON_LM)
            or self.mixed_precision not in _PRECISIONS
            or self.parallelism_config is not None
        ):
            raise UsageError(
                "shardopt's Accelerator cannot be combined with FSDP, Megatron-LM, "
                "a parallelism_config or fp8"
            )
        timeout = self.init_handler and self.init_handler.timeout
        self._ranks = _job.ranks(timeout.total_seconds() if timeout else None)
        if self._ranks.size != self.num_processes:
            raise UsageError(
                f"the job has {self._ranks.size} ranks, but accelerate's state was made for "
                f"{self.num_processes}. Make the Accelerator before any other of its objects"
            )
        self._follow_config()
        self.native_amp = self.mixed_precision != "no"
        if self.native_amp and not torch.cuda.is_available():
            _autocast_cpu_for_cuda(_settings.AUTOCAST[self.mixed_precision])
        if lean:
            if self.mixed_precision != "bf16":
                raise UsageError(f"lean is for bf16, and mixed_precision is {self.mixed_precision}")
            self._given["precision"] = "bf16-lean"
        self._plugin.show(self.state)
        _job.load_into_shards(self._config if self._plugin.allows_init else None, self._given)

    @property
    def _config(self) -> ConfigSource | None:
        return self._plugin.config

    @property
    def _overrides(self) -> dict[str, Any]:
        return _job.no_unwritten_clipping(self._config) | self._given

    def _follow_config(self) -> None:
        """A script reads the precision and the accumulation before it calls `prepare`."""
        precision = _PRECISIONS[self.mixed_precision]
        steps = self.gradient_accumulation_steps
        self._given |= {"accumulation_steps": steps if steps != 1 else None}
        self.fallbacks |= {"precision": precision, "accumulation_steps": steps}
        if self._config is None:
            return
        fallbacks = self.fallbacks | {"accumulation_steps": None}
        found = _settings.found_in(self._config, self._overrides, fallbacks, self.num_processes)
        precision = _job.agreed_precision(found, precision, "mixed_precision")
        self.state._mixed_precision = "no" if precision == "fp32" else precision[:4]
        self._given["precision"] = precision
        if "max_grad_norm" not in found:  # It is "auto", which accelerate makes 1.
            self.fallbacks["max_grad_norm"] = 1.0
        self._max_grad_norm = found["max_grad_norm"].value if "max_grad_norm" in found else 1.0
        if "accumulation_steps" in found:
            self.gradient_accumulation_steps = found["accumulation_steps"].value

    @property
    def _fused(self) -> list[FusedOptimizer]:
        return [each for each in self._optimizers if isinstance(each, FusedOptimizer)]

    @property
    def sharded_optimizer(self) -> Optimizer:
        """The one that `prepare` made last, for its calls such as `export` and `memory`."""
        if not self._fused:
            raise UsageError("no optimizer has been prepared together with its model")
        return self._fused[-1].sharded

    def gathered(self, ema: bool = False) -> contextlib.ExitStack:
        """As `Optimizer.gathered`, for all that has been prepared. All ranks enter it."""
        with contextlib.ExitStack() as stack:
            for each in self._fused:
                stack.enter_context(each.sharded.gathered(ema))
            return stack.pop_all()

    # Preparing.

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        models = [_job.unwrapped(each) for each in args if isinstance(each, nn.Module)]
        self._seen.update(dict.fromkeys(models))
        loaders = [each for each in args if isinstance(each, torch.utils.data.DataLoader)]
        if loaders and (size := loaders[0].batch_size):
            size //= self.num_processes if self.split_batches else 1
            self.fallbacks.setdefault("micro_batch_size", size)

        results = list(args)
        places = [
            i for i, x in enumerate(args) if isinstance(x, torch.optim.Optimizer | DummyOptim)
        ]
        for index in places:
            if not isinstance(given := args[index], FusedOptimizer | SecondOptimizer):
                dummies = [each for each in args if isinstance(each, DummyScheduler)]
                dummy = next((each for each in dummies if each.optimizer is given), None)
                results[index] = self._take(given, models if index == places[-1] else [], dummy)
            if results[index] not in self._optimizers:
                self._optimizers.append(results[index])
        for index, each in enumerate(results):
            if index not in places:
                each = self._scheduler_for(each) if isinstance(each, DummyScheduler) else each
                placement = device_placement and [device_placement[index]]
                results[index] = super().prepare(each, device_placement=placement)
        for owner in owners_of(self._seen) if self.ddp_handler else ():
            owner.broadcast_buffers = self.ddp_handler.broadcast_buffers
        return tuple(results) if len(results) > 1 else results[0]

    def _take(self, optimizer: Any, companions: list[nn.Module], scheduler: Any) -> Any:
        """Shards its models with it, and the companions too, unless another has one of its own."""
        is_dummy = isinstance(optimizer, DummyOptim)
        groups = _groups.as_groups(optimizer.params) if is_dummy else optimizer.param_groups
        trained = {param for group in groups for param in group["params"]}
        taken = {each.sharded._model for each in self._fused}
        roots = [root for x in filter(None, map(owner_of, trained)) for root in x.roots.values()]
        free = [
            each
            for each in dict.fromkeys([*self._seen, *roots])
            if taken.isdisjoint(owners_of([each]))
        ]
        models = [each for each in free if each in companions or trained & set(each.parameters())]
        if not trained <= {param for each in models for param in each.parameters()}:
            if is_dummy:
                raise UsageError("prepare a DummyOptim together with all models that it trains")
            _job.say(
                f"{type(optimizer).__name__} runs its own step, since it has no model to itself"
            )
            return SecondOptimizer(optimizer, self._max_grad_norm)

        fallbacks = dict(self.fallbacks)
        if is_dummy:
            numbers = {
                "lr": optimizer.lr,
                "weight_decay": optimizer.weight_decay,
            } | optimizer.kwargs
            fallbacks |= {key: numbers.get(key) for key in ("lr", "betas", "eps", "weight_decay")}
        if scheduler is not None:
            fallbacks["warmup_steps"] = scheduler.warmup_num_steps
            fallbacks["total_steps"] = scheduler.total_num_steps
        given, options = groups if is_dummy else optimizer, self._extras | {"device": self.device}
        sharded = _job.shard(models, given, self._config, self._overrides, fallbacks, **options)
        return FusedOptimizer(sharded, optimizer)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Without an optimizer, it is sharded if it has gradients to average, or at stage 3."""
        inner = _job.unwrapped(model)
        self._seen[inner] = None
        is_trained = not evaluation_mode and any(each.requires_grad for each in inner.parameters())
        if is_trained or (self.device_placement if device_placement is None else device_placement):
            _job.place(inner, _job.placement(self._config, self._given), self.device, is_trained)
        if inner not in self._models:
            # In this mode, accelerate adds only autocast and the compiler.
            self._prepared[inner] = super().prepare_model(inner, False, evaluation_mode=True)
        result = self._prepared[inner] if model is inner else model
        # An unchanged script may expect the `module` of DDP or of DeepSpeed's engine.
        is_wrapped = _stand_ins.is_launched and is_trained and self.num_processes > 1
        return _job.Wrapper(inner) if is_wrapped and result is uncompiled(inner) else result

    def prepare_optimizer(
        self, optimizer: torch.optim.Optimizer, device_placement: Any = None
    ) -> Any:
        return self.prepare(optimizer)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if isinstance(scheduler, AcceleratedScheduler):
            return scheduler
        own = self._standing_for(getattr(scheduler, "optimizer", None)) or self._optimizers
        self._schedulers.append(
            AcceleratedScheduler(
                scheduler, own, self.step_scheduler_with_optimizer, self.split_batches
            )
        )
        return self._schedulers[-1]

    def _standing_for(self, optimizer: Any) -> list[Any]:
        return [x for x in self._optimizers if optimizer in (x, x.original, x.optimizer)]

    def _scheduler_for(self, dummy: Any) -> Any:
        optimizer = next((each.optimizer for each in self._standing_for(dummy.optimizer)), None)
        if optimizer is not None and dummy.lr_scheduler_callable is not None:
            return dummy.lr_scheduler_callable(optimizer)
        if not isinstance(optimizer, Optimizer) or not optimizer._settings.written("schedule"):
            raise UsageError(
                "a DummyScheduler needs a scheduler in the config, "
                "and its optimizer in the same call of prepare"
            )
        return _job.ConfigScheduler(optimizer)

    def free_memory(self, *objects: Any) -> Any:
        self._prepared = {}
        return super().free_memory(*objects)

    # Training.

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        loss = loss / self.gradient_accumulation_steps
        optimizers = [each.sharded for each in self._fused]
        if self.mixed_precision == "fp16" and not 0 < len(optimizers) == len(self._optimizers):
            raise UsageError(
                "in fp16, each optimizer must be prepared together with models that no other "
                "trains, since it has their loss scale. bf16 needs none"
            )
        if len(optimizers) == 1:
            optimizers[0].backward(loss, **kwargs)
            return
        scale = min((each.loss_scale for each in optimizers), default=1)
        with contextlib.ExitStack() as stack:
            for each in optimizers:
                stack.enter_context(each._model.passes.scaled(scale))
            (loss if scale == 1 else loss.float() * scale).backward(**kwargs)

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        """It takes the place of the config's `gradient_clipping`, for this step."""
        tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        given = set(tensors) if not math.isinf(max_norm) else set()
        for each in self._optimizers:
            each.is_clipped |= any(not given.isdisjoint(x["params"]) for x in each.param_groups)
        for each in self._fused if norm_type == 2 else ():
            if (norm := _job.clip(each.sharded, tensors, max_norm)) is not None:
                return torch.tensor(norm, device=self.device)
        return nn.utils.clip_grad_norm_(tensors, max_norm, norm_type)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """A `grad` never shows the loss scale."""

    # The barriers name a rank that is elsewhere, for which PyTorch's collective would only wait.

    def wait_for_everyone(self) -> None:
        self._ranks.barrier("wait_for_everyone")

    def gather(self, tensor: Any) -> Any:
        self._ranks.barrier("gather")
        return super().gather(tensor)

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        self._ranks.barrier("reduce")
        return super().reduce(tensor, *args, **kwargs)

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        self._ranks.barrier("pad_across_processes")
        return super().pad_across_processes(tensor, *args, **kwargs)

    # Files.

    def save_state(
        self, output_dir: str | None = None, safe_serialization: bool = True, **kwargs: Any
    ) -> Any:
        """All ranks call it, or rank 0 alone. If it fails, the older files are as they were.

        The script's own hooks write into a temporary folder.
        """
        write = functools.partial(
            super().save_state, safe_serialization=safe_serialization, **kwargs
        )
        return _accelerator_files.save(self, output_dir, write)

    def load_state(
        self, input_dir: str | None = None, load_kwargs: Any = None, **kwargs: Any
    ) -> None:
        """All ranks call it. It also takes what the original saved, with DeepSpeed or without."""
        read = functools.partial(super().load_state, load_kwargs=load_kwargs, **kwargs)
        _accelerator_files.load(self, input_dir, read)


def _loss_scale_of(handler: GradScalerKwargs) -> dict[str, Any]:
    if (handler.growth_factor, handler.backoff_factor) != (2, 0.5):
        raise UsageError("GradScalerKwargs must keep growth_factor at 2, and backoff_factor at 0.5")
    if not handler.enabled:
        return {"initial": 1, "dynamic": False}
    return {"initial": handler.init_scale, "window": handler.growth_interval, "hysteresis": 1}


def _leave_deepspeed_mode() -> None:
    """transformers' own `TrainingArguments` may have begun it."""
    if PartialState._shared_state.get("distributed_type") == DistributedType.DEEPSPEED:
        state = PartialState()
        is_gpu = state.device.type == "cuda"
        several = DistributedType.MULTI_GPU if is_gpu else DistributedType.MULTI_CPU
        state.distributed_type = several if state.num_processes > 1 else DistributedType.NO


@functools.cache
def _autocast_cpu_for_cuda(precision: torch.dtype | None) -> None:
    """A script for GPUs relies on its `autocast("cuda")` where it mixes 16 bits with fp32."""
    construct = torch.autocast.__init__

    @functools.wraps(construct)
    def __init__(
        self: Any,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if device_type == "cuda" and enabled:
            device_type, dtype = "cpu", dtype or precision
        construct(self, device_type, dtype, enabled, *args, **kwargs)

    torch.autocast.__init__ = __init__  # type: ignore[method-assign]


def _stand_in() -> None:
    construct = PartialState.__init__

    def __init__(self: Any, cpu: bool = False, **kwargs: Any) -> None:
        construct(self, cpu or not torch.cuda.is_available(), **kwargs)

    _job.launcher_config()
    PartialState.__init__ = __init__
    accelerate.Accelerator = accelerate.accelerator.Accelerator = Accelerator


if _stand_ins.is_launched:
    _stand_in()
