"""accelerate's `Accelerator`, which shards with shardopt where it would have used DeepSpeed."""

import contextlib
import math
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, DummyOptim, DummyScheduler, GradScalerKwargs
from torch import nn

from shardopt import _groups, _launch, _settings, _shard, _state_folder, _units
from shardopt._native import FileError, UsageError
from shardopt._optimizer import Optimizer, StepResult
from shardopt._parameter import param_of
from shardopt._rules import StepOptions
from shardopt._settings import ConfigSource
from shardopt._state_folder import SHARDS
from shardopt._torch_private import uncompiled

_PRECISIONS = {"no": "fp32", "fp16": "fp16", "bf16": "bf16"}
#: What `accelerate launch` makes of a config's deepspeed_config.
_VARIABLES = {
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
}
_launcher_config: dict[str, Any] | None = None


def take_launcher_config() -> dict[str, Any] | None:
    """The DeepSpeed settings of `accelerate launch`, which accelerate then no longer sees."""
    global _launcher_config
    if os.environ.pop("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        given = {key: os.environ.get(name, "none") for key, name in _VARIABLES.items()}
        given = {key: value for key, value in given.items() if value.lower() != "none"}
        if "deepspeed_config_file" in given:
            given["deepspeed_config_file"] = os.path.abspath(given["deepspeed_config_file"])
        _launcher_config = {
            "distributed_type": "DEEPSPEED",
            "deepspeed_config": given or {"zero_stage": 2},
        }
    if PartialState._shared_state.get("distributed_type") == DistributedType.DEEPSPEED:
        state = PartialState()
        several = (
            DistributedType.MULTI_GPU if state.device.type == "cuda" else DistributedType.MULTI_CPU
        )
        state.distributed_type = several if state.num_processes > 1 else DistributedType.NO
    return _launcher_config


def wants_cpu() -> bool:
    """Without this, accelerate runs each of torchrun's processes on the CPU as a job of its own."""
    return not torch.cuda.is_available()


class _Optimizer(AcceleratedOptimizer):
    """Steps when the accumulation is complete. `sharded` is what `shard` would give."""

    def __init__(self, sharded: Optimizer, original: Any) -> None:
        super().__init__(sharded, device_placement=False)
        self.sharded = sharded
        self.original = original
        self.max_grad_norm: float | None = None
        #: True while accelerate saves, since `save_state` writes the shards itself.
        self.hides_state = False
        self.result: StepResult | None = None

    def step(self, closure: Any = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        options = StepOptions(1, self.max_grad_norm, None, keeps_gradients=True)
        self.result = self.sharded._step(closure, options)[0]
        self._is_overflow = not self.result.applied
        self.max_grad_norm = None

    def state_dict(self) -> dict[str, Any]:
        return self.sharded._settings_dict() if self.hides_state else self.sharded.state_dict()

    def train(self) -> None:
        """For a schedule-free optimizer."""
        getattr(self.original, "train", lambda: None)()

    def eval(self) -> None:
        getattr(self.original, "eval", lambda: None)()


class _ConfigScheduler(torch.optim.lr_scheduler.LRScheduler):
    """Stands for the config's scheduler, which the optimizer follows by itself."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._step_count = 0

    def step(self, epoch: int | None = None) -> None:
        pass

    def get_last_lr(self) -> list[float | torch.Tensor]:
        return [group["lr"] for group in self.optimizer.param_groups]


class Accelerator(accelerate.Accelerator):
    """Shards the models that are prepared together with an optimizer.

    Args:
        config: A DeepSpeed or accelerate file, or its dictionary. A `deepspeed_plugin` serves too,
            and so do the DeepSpeed settings of `accelerate launch`.
        stage: With `offload`, `shard_size`, `ema`, `loss_scale` and `units`, as in `shard`.
        lean: With bf16, it chooses the precision "bf16-lean".
        The rest is accelerate's.
    """

    gradient_accumulation_steps: int
    _models: list[nn.Module]

    def __init__(
        self,
        *args: Any,
        config: ConfigSource | None = None,
        stage: int | None = None,
        offload: str | None = None,
        shard_size: int | None = None,
        lean: bool = False,
        ema: float | Mapping[str, Any] | None = None,
        loss_scale: Mapping[str, Any] | None = None,
        units: Iterable[_units.UnitChoice] | None = None,
        **kwargs: Any,
    ) -> None:
        from_launcher = take_launcher_config()
        plugin = kwargs.pop("deepspeed_plugin", None) or kwargs.pop("deepspeed_plugins", None)
        if isinstance(plugin, Mapping) or (plugin is not None and config is not None):
            raise UsageError("shardopt's Accelerator takes one config, or one deepspeed_plugin")
        self._config = config or (plugin.deepspeed_config if plugin is not None else from_launcher)
        self._given: dict[str, Any] = {"stage": stage, "offload": offload, "shard_size": shard_size}
        self._extras: dict[str, Any] = {"ema": ema, "loss_scale": loss_scale, "units": units}
        #: For the config's "auto".
        self.fallbacks: dict[str, Any] = {}
        self._sharded: list[_Optimizer] = []
        #: The models that were prepared with no optimizer. They stay whole.
        self._replicated: dict[nn.Module, Optimizer] = {}
        self._prepared: dict[nn.Module, nn.Module] = {}

        # The loss scale is shardopt's.
        handlers = list(kwargs.pop("kwargs_handlers", None) or [])
        if any(isinstance(each, GradScalerKwargs) for each in handlers):
            raise UsageError(
                "GradScalerKwargs has no effect, since shardopt scales the loss. "
                "Pass loss_scale instead"
            )
        if not AcceleratorState._shared_state and PartialState._shared_state.get("_cpu", True):
            kwargs.setdefault("cpu", wants_cpu())
        super().__init__(*args, kwargs_handlers=handlers, **kwargs)
        self.scaler = None
        if (
            self.distributed_type in (DistributedType.FSDP, DistributedType.MEGATRON_LM)
            or self.mixed_precision not in _PRECISIONS
        ):
            raise UsageError(
                "shardopt's Accelerator cannot be combined with FSDP, Megatron-LM or fp8"
            )
        self._ranks = _launch.host_ranks(
            None,
            self.init_handler.timeout.total_seconds()
            if self.init_handler and self.init_handler.timeout
            else 1800,
        )
        self._follow_config()
        self.native_amp = self.mixed_precision != "no"
        if lean:
            if self.mixed_precision != "bf16":
                raise UsageError(f"lean is for bf16, and mixed_precision is {self.mixed_precision}")
            self._given["precision"] = "bf16-lean"
        self.register_load_state_pre_hook(self._load_shards)

    def _follow_config(self) -> None:
        """A script reads the precision and the accumulation before it calls `prepare`."""
        precision = _PRECISIONS[self.mixed_precision]
        steps = self.gradient_accumulation_steps
        self._given |= {"accumulation_steps": steps if steps != 1 else None}
        self.fallbacks |= {"precision": precision, "accumulation_steps": steps}
        if self._config is None:
            return
        fallbacks = self.fallbacks | {"accumulation_steps": None}
        found = _settings.read_config(
            self._config, self._given, fallbacks, self.num_processes
        ).settings()
        if "precision" in found and found["precision"][1]:
            wanted, _, source = found["precision"]
            if precision not in ("fp32", wanted):
                raise UsageError(
                    f"mixed_precision is {precision}, but {source} asks for {wanted}. "
                    "Make them agree"
                )
            self.state._mixed_precision = "no" if wanted == "fp32" else wanted
        elif precision != "fp32":
            self._given["precision"] = "bf16-lean" if "lean" in found else precision
        if "max_grad_norm" not in found:  # It is "auto", which accelerate makes 1.
            self.fallbacks["max_grad_norm"] = 1.0
        if "accumulation_steps" in found:
            self.gradient_accumulation_steps = found["accumulation_steps"][0]

    @property
    def sharded_optimizer(self) -> Optimizer:
        """The one that `prepare` made last, for its calls such as `export` and `memory`."""
        if not self._sharded:
            raise UsageError("no optimizer has been prepared yet")
        return self._sharded[-1].sharded

    def gathered(self, ema: bool = False) -> contextlib.ExitStack:
        """As `Optimizer.gathered`, for all that has been prepared. All ranks enter it."""
        with contextlib.ExitStack() as stack:
            for each in self._sharded:
                stack.enter_context(each.sharded.gathered(ema))
            return stack.pop_all()

    # Preparing.

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        results = list(args)
        modules = [uncompiled(each) for each in args if isinstance(each, nn.Module)]
        models = [each for each in modules if not self._owner_of(each)]
        optimizers = [each for each in args if isinstance(each, torch.optim.Optimizer | DummyOptim)]
        fresh = [each for each in optimizers if not isinstance(each, _Optimizer)]
        batch_sizes = [
            each.batch_size for each in args if isinstance(each, torch.utils.data.DataLoader)
        ]
        if batch_sizes and batch_sizes[0]:
            self.fallbacks.setdefault(
                "micro_batch_size",
                batch_sizes[0] // (self.num_processes if self.split_batches else 1),
            )
        # A model that was prepared before its optimizer, or is being prepared now.
        waiting = list(
            dict.fromkeys([each for each in self._models if not self._owner_of(each)] + models)
        )

        for optimizer in fresh:
            groups = (
                _groups.as_groups(optimizer.params)
                if isinstance(optimizer, DummyOptim)
                else optimizer.param_groups
            )
            trained = {param for group in groups for param in group["params"]}
            is_last = optimizer is fresh[-1]
            own = [
                each
                for each in waiting
                if trained & set(each.parameters()) or (is_last and each in models)
            ]
            waiting = [each for each in waiting if each not in own]
            if not own:
                raise UsageError("prepare an optimizer together with the models that it trains")
            dummies = [
                each
                for each in args
                if isinstance(each, DummyScheduler) and each.optimizer is optimizer
            ]
            for each in own:
                if each in self._replicated:
                    self._replicated.pop(each)._model.release()
            made = self._shard(own, optimizer, groups, dummies[0] if dummies else None)
            results = [made if each is optimizer else each for each in results]

        for optimizer in (
            each
            for each in results
            if isinstance(each, _Optimizer) and each not in self._optimizers
        ):
            self._optimizers.append(optimizer)
        for index, each in enumerate(results):
            if isinstance(each, DummyScheduler):
                results[index] = self._scheduler_for(each)
            if not isinstance(each, _Optimizer):
                results[index] = super().prepare(
                    results[index], device_placement=device_placement and [device_placement[index]]
                )
        return tuple(results) if len(results) > 1 else results[0]

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """One that no optimizer trains stays whole. Only `torch.compile` ever wraps a model."""
        inner = uncompiled(model)
        is_new = not self._owner_of(inner) and inner not in self._replicated
        if is_new and not any(each.is_meta for each in inner.parameters()):
            if self.device_placement if device_placement is None else device_placement:
                inner.to(self.device)
            is_trained = any(each.requires_grad for each in inner.parameters())
            if is_trained and not evaluation_mode and self.num_processes > 1:
                self._replicate(inner)
        if inner in self._models:
            return self._prepared.get(inner, model)
        # In this mode, accelerate adds only autocast and the compiler.
        self._prepared[inner] = super().prepare_model(inner, False, evaluation_mode=True)
        return self._prepared[inner] if model is inner else model

    def _replicate(self, model: nn.Module) -> None:
        """Averages its gradients, for an optimizer that the script has kept to itself."""
        settings = _settings.decide({"stage": 0}, None, {}, self.num_processes)
        device = next(model.parameters()).device
        self._replicated[model] = _shard.build(model, [], settings, self._ranks, device=device)

    def prepare_optimizer(
        self, optimizer: torch.optim.Optimizer, device_placement: Any = None
    ) -> Any:
        return self.prepare(optimizer)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if isinstance(scheduler, AcceleratedScheduler):
            return scheduler
        own = [
            each
            for each in self._sharded
            if getattr(scheduler, "optimizer", None) in (each, each.original, each.sharded)
        ]
        prepared = AcceleratedScheduler(
            scheduler,
            own or self._optimizers,
            self.step_scheduler_with_optimizer,
            self.split_batches,
        )
        self._schedulers.append(prepared)
        return prepared

    def _owner_of(self, model: nn.Module) -> Optimizer | None:
        first = next((each for each in model.parameters() if param_of(each)), None)
        return next(
            (each.sharded for each in self._sharded if first in each.sharded._model.by_tensor), None
        )

    def _shard(
        self, models: list[nn.Module], optimizer: Any, groups: list[_groups.Group], scheduler: Any
    ) -> _Optimizer:
        with _launch.together(self._ranks, "prepare"):
            if isinstance(optimizer, DummyOptim):
                numbers = {
                    "lr": optimizer.lr,
                    "weight_decay": optimizer.weight_decay,
                } | optimizer.kwargs
            else:
                numbers = _shard.fallbacks_of(optimizer)
            fallbacks = self.fallbacks | {
                key: numbers.get(key) for key in ("lr", "betas", "eps", "weight_decay")
            }
            if scheduler is not None:
                fallbacks |= {
                    "warmup_steps": scheduler.warmup_num_steps,
                    "total_steps": scheduler.total_num_steps,
                }
            settings = _settings.decide(self._given, self._config, fallbacks, self.num_processes)
        sharded = _shard.build(
            models[0] if len(models) == 1 else models,
            groups if isinstance(optimizer, DummyOptim) else optimizer,
            settings,
            self._ranks,
            device=self.device,
            **self._extras,
        )
        sharded._model.gradients.share = 1  # `backward` divides by the accumulation steps.
        self._sharded.append(_Optimizer(sharded, optimizer))
        return self._sharded[-1]

    def _scheduler_for(self, dummy: Any) -> Any:
        optimizer = next(
            (each for each in self._sharded if dummy.optimizer in (each, each.original)), None
        )
        if optimizer is not None and dummy.lr_scheduler_callable is not None:
            return dummy.lr_scheduler_callable(optimizer.sharded)
        if optimizer is None or not optimizer.sharded._settings.written("schedule"):
            raise UsageError(
                "a DummyScheduler needs a scheduler in the config, "
                "and its optimizer in the same call of prepare"
            )
        return _ConfigScheduler(optimizer.sharded)

    # Training.

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        loss = loss / self.gradient_accumulation_steps
        is_scaled = self.mixed_precision == "fp16"
        if len(self._sharded) == 1 and not (is_scaled and self._replicated):
            self._sharded[0].sharded.backward(loss, **kwargs)
        elif is_scaled:
            raise UsageError(
                "in fp16 each optimizer has its own loss scale. Prepare all trained models with "
                "one optimizer, or call optimizer.sharded.backward(loss)"
            )
        else:
            loss.backward(**kwargs)

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        """It takes the place of the config's `gradient_clipping`, for this step."""
        tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        given = {each for each in tensors if each.grad is not None}
        for each in self._sharded:
            params = [param for param in each.sharded._update.params if param.has_gradient]
            own = {param.tensor for param in params}
            if own & given and not math.isinf(max_norm):
                each.max_grad_norm = 0
            if own and own == given and norm_type == 2:  # The reduction has taken this norm.
                gradients = each.sharded._model.gradients
                norm = gradients.norm(each.sharded._update._others())
                factor = max_norm / (norm + 1e-6)
                gradients.scale(factor if factor < 1 and math.isfinite(norm) else 1)
                return torch.tensor(norm, device=self.device)
        return nn.utils.clip_grad_norm_(tensors, max_norm, norm_type)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """A `grad` never shows the loss scale."""

    def _meet(self, call: str) -> None:
        """Before a collective of PyTorch's, so that a rank which is elsewhere gets named.

        On GPUs it also keeps two NCCL communicators from being busy at once, which can deadlock.
        """
        self._ranks.barrier(call)
        for each in self._sharded if self.device.type == "cuda" else ():
            each.sharded._engine.synchronize()

    def wait_for_everyone(self) -> None:
        self._ranks.barrier("wait_for_everyone")

    def gather(self, tensor: Any) -> Any:
        self._meet("gather")
        return super().gather(tensor)

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        self._meet("reduce")
        return super().reduce(tensor, *args, **kwargs)

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        self._meet("pad_across_processes")
        return super().pad_across_processes(tensor, *args, **kwargs)

    # Files.

    def save_state(
        self, output_dir: str | None = None, safe_serialization: bool = True, **kwargs: Any
    ) -> Any:
        """All ranks call it. If it fails, the folder and the older checkpoints are as they were.

        The script's own hooks run with the model whole, and write into a temporary folder.
        """
        self._ranks.barrier("save_state")
        project = self.project_configuration
        is_automatic = project.automatic_checkpoint_naming
        if is_automatic:
            folder = Path(self.project_dir, "checkpoints", f"checkpoint_{self.save_iteration}")
        elif output_dir is None:
            raise UsageError("save_state needs a folder, or automatic_checkpoint_naming")
        else:
            folder = Path(output_dir)
        partial = _state_folder.begin(self._ranks, folder, is_automatic)
        iteration = project.iteration
        project.automatic_checkpoint_naming = False
        try:
            self._write_state(partial, safe_serialization, kwargs)
        except BaseException:
            project.iteration = iteration
            shutil.rmtree(partial, ignore_errors=True)
            raise
        finally:
            project.automatic_checkpoint_naming = is_automatic
        keep = project.total_limit if is_automatic else None
        _state_folder.commit(self._ranks, partial, folder, keep)
        return folder

    def _write_state(self, folder: Path, safe_serialization: bool, kwargs: dict[str, Any]) -> None:
        hooks = self._save_model_state_pre_hook
        models = self._models
        if not hooks:  # Otherwise accelerate would write a second copy of the weights.
            self._models = [each for each in models if not self._owner_of(each)]
        for each in self._sharded:
            each.hides_state = True
        try:
            with (
                self.gathered() if hooks else contextlib.nullcontext(),
                _launch.together(self._ranks, "save_state", FileError),
            ):
                super().save_state(str(folder), safe_serialization, **kwargs)
        finally:
            self._models = models
            for each in self._sharded:
                each.hides_state = False
        for index, each in enumerate(self._sharded):
            each.sharded.save(folder / SHARDS / str(index))

    def load_state(
        self, input_dir: str | None = None, load_kwargs: Any = None, **kwargs: Any
    ) -> None:
        """All ranks call it. The script's own hooks get only the models that are not sharded."""
        if input_dir is not None:
            _state_folder.finish(self._ranks, Path(input_dir))
        models = self._models
        self._models = [each for each in models if not self._owner_of(each)]
        try:
            super().load_state(input_dir, load_kwargs, **kwargs)
        finally:
            self._models = models

    def _load_shards(self, _: Any, folder: str) -> None:
        for index, each in enumerate(self._sharded):
            path = Path(folder, SHARDS, str(index))
            if each.sharded.resume(path) is None:
                raise FileError(
                    f"there is no checkpoint in '{path}'. For one of DeepSpeed's, "
                    "call sharded_optimizer.import_deepspeed"
                )
