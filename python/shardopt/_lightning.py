"""A strategy for Lightning, under either of its package names. It is DDP's, with our sharding."""

import functools
import importlib
import inspect
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from shardopt import _job, _private, _settings, _stand_ins
from shardopt._model import owners_of
from shardopt._native import FileError, UsageError
from shardopt._optimizer import Optimizer
from shardopt._settings import ConfigSource
from shardopt._units import UnitChoice

_PRECISIONS = {"bf16-mixed": "bf16", "16-mixed": "fp16"}


class Sharding:
    """It comes before `DDPStrategy` among a class's bases."""

    #: Lightning's summary would look for DeepSpeed's partitions.
    zero_stage_3 = False
    #: What `shard` would give. It exists once fitting has begun.
    sharded_optimizer: Optimizer | None = None

    def __init__(
        self,
        stage: int | None = None,
        *,
        offload: str | None = None,
        offload_path: str | None = None,
        gather: str | None = None,
        shard_size: int | None = None,
        config: ConfigSource | None = None,
        ema: float | Mapping[str, Any] | None = None,
        units: Iterable[UnitChoice] | None = None,
        **kwargs: Any,
    ) -> None:
        """The arguments are those of `shardopt.shard`, and the rest those of `DDPStrategy`."""
        if kwargs.get("ddp_comm_hook") or kwargs.get("ddp_comm_state"):
            raise UsageError("shardopt reduces the gradients itself, and takes no ddp_comm_hook")
        super().__init__(**kwargs)
        self.config = config
        self._given = {"stage": stage, "offload": offload, "shard_size": shard_size}
        self._given |= {"offload_path": offload_path, "gather": gather}
        self._extras = {"ema": ema, "units": units}

    def _configure_launcher(self: Any) -> None:
        is_started = self.cluster_environment.creates_processes_externally
        if _stand_ins.is_launched and not is_started and self.num_processes > 1:
            raise UsageError(
                f"Lightning wants {self.num_processes} processes. "
                f"Start the job with `shardopt launch --num_processes {self.num_processes}`"
            )
        super()._configure_launcher()  # type: ignore[misc]

    def setup_environment(self: Any) -> None:
        super().setup_environment()  # type: ignore[misc]
        _job.ranks(self._timeout.total_seconds() if self._timeout else None)
        _job.load_into_shards(self.config, self._given)

    def setup(self: Any, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        is_fitting = trainer.state.fn == "fit"
        if is_fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        module = self.precision_plugin.convert_module(self.model)
        if is_fitting:
            self._shard(trainer, module)
            for owner in owners_of([module]):
                owner.broadcast_buffers = self._ddp_kwargs.get("broadcast_buffers", True)
        else:
            _job.place(module, _job.placement(self.config, self._given), self.root_device, False)
        self.model = _job.Wrapper(module)  # Each step is then one forward pass of the module.
        self.setup_precision_plugin()

    def _shard(self: Any, trainer: Any, module: Any) -> None:
        precision = _PRECISIONS.get(self.precision_plugin.precision, "fp32")
        own = {"accumulation_steps": trainer.accumulate_grad_batches}
        has_optimizer = False
        if self.config is not None:
            ranks = self.world_size
            has_optimizer = _settings.read_config(self.config, {}, {}, ranks).has_optimizer
            found = _settings.found_in(self.config, {}, {}, ranks)
            clipping = (
                {"max_grad_norm": trainer.gradient_clip_val} if trainer.gradient_clip_val else {}
            )
            _job.require_same(found, own | clipping, "Lightning's Trainer")
            agreed = _job.agreed_precision(found, precision, "the Trainer's precision")
            if agreed == "fp16" and precision != "fp16":
                raise UsageError('the config asks for fp16. Give the Trainer precision="16-mixed"')
            precision = agreed
        if trainer.gradient_clip_val:
            own["max_grad_norm"] = 0  # Lightning clips.
        if has_optimizer:
            given: Any = [{"params": [each for each in module.parameters() if each.requires_grad]}]
        else:
            self.setup_optimizers(trainer)
            given = self.optimizers[0]
        own = _job.no_unwritten_clipping(self.config) | own
        overrides = self._given | own | {"precision": precision}
        self.sharded_optimizer = _job.shard(
            [module], given, self.config, overrides, {}, device=self.root_device, **self._extras
        )
        module.to(self.root_device)  # It tells the module and its metrics where they are.
        if has_optimizer:
            self.optimizers = [self.sharded_optimizer]
            self.lr_scheduler_configs.clear()

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        """There is no reducer to prepare."""

    post_backward = pre_backward

    def optimizer_state(self: Any, optimizer: torch.optim.Optimizer) -> Any:
        if optimizer in self.optimizers[1:]:
            _job.share_state(optimizer)
        return super().optimizer_state(optimizer)  # type: ignore[misc]

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        if Path(checkpoint_path, "latest").is_file():
            raise FileError(
                f"'{checkpoint_path}' is a checkpoint of Lightning's DeepSpeed strategy. Make it "
                "one file with convert_zero_checkpoint_to_fp32_state_dict, and load its weights"
            )
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)  # type: ignore[misc]

    def teardown(self: Any) -> None:
        """The original moves the module to the CPU, where each rank would hold all of it."""
        self.model = module = self.lightning_module
        if self._layer_sync and module is not None and module.trainer.state.fn == "fit":
            self.model = self._layer_sync.revert(module)
        for each in self.cluster_environment, self.precision_plugin, self.accelerator:
            each.teardown()
        self.checkpoint_io.teardown()


@functools.cache
def strategy_of(package: str) -> type:
    _private.require(f"{package}.strategies")
    original = importlib.import_module(f"{package}.strategies").DDPStrategy
    return type("Strategy", (Sharding, original), {"__module__": "shardopt.lightning"})


def stand_in(package: ModuleType) -> None:
    """For its `DeepSpeedStrategy`, by class and by name."""
    strategies = package.strategies
    original = strategies.DeepSpeedStrategy

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs)
        given.apply_defaults()
        values = given.arguments
        shared = values.keys() & inspect.signature(strategies.DDPStrategy).parameters.keys()
        config = (
            values["config"] or os.environ.get(original.DEEPSPEED_ENV_VAR) or _config_of(values)
        )
        Sharding.__init__(self, config=config, **{key: values[key] for key in shared})

    ours = type("DeepSpeedStrategy", (strategy_of(package.__name__),), {"__init__": __init__})
    strategies.DeepSpeedStrategy = strategies.deepspeed.DeepSpeedStrategy = ours
    for entry in strategies.StrategyRegistry.values():
        if entry["strategy"] is original:
            entry["strategy"] = ours

    files = importlib.import_module(f"{package.__name__}.utilities.deepspeed")
    vars(files)["convert_zero_checkpoint_to_fp32_state_dict"] = _copy_checkpoint


def _config_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """The other arguments tune DeepSpeed's buffers, and change no result."""
    zero = {"stage": values["stage"] if values["zero_optimization"] else 0}
    path = {"nvme_path": values["nvme_path"]}
    if values["offload_optimizer"]:
        zero["offload_optimizer"] = {"device": values["offload_optimizer_device"]} | path
    if values["offload_parameters"]:
        zero["offload_param"] = {"device": values["offload_params_device"]} | path
    return {"zero_optimization": zero}


def _copy_checkpoint(checkpoint_dir: Any, output_file: Any, tag: str | None = None) -> Any:
    """Ours is already the one file that the script wants."""
    if Path(checkpoint_dir).is_dir():
        raise FileError(f"'{checkpoint_dir}' is DeepSpeed's. Convert it without the launcher")
    shutil.copyfile(checkpoint_dir, output_file)
    return torch.load(output_file, "cpu", weights_only=False, mmap=True)
