"""What `deepspeed.initialize` returns under the launcher."""

import argparse
import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from shardopt import _groups, _job, _launch, _settings
from shardopt._native import FileError, UsageError
from shardopt._optimizer import Optimizer, StrPath
from shardopt._rules import StepOptions
from shardopt._settings import AUTOCAST, ConfigSource

#: Scripts put their arguments into `client_state`.
_SAFE_CLASSES: list[Any] = [argparse.Namespace]


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
) -> tuple["DeepSpeedEngine", Any, Any, Any]:
    if mpu is not None or mesh_param is not None:
        raise UsageError("deepspeed.initialize: shardopt does not support mpu and mesh_param")
    config = config or config_params or getattr(args, "deepspeed_config", None)
    if model is None or not (config := config or _job.launcher_config()):
        raise UsageError("deepspeed.initialize needs a model and a config")
    os.environ.setdefault("MASTER_PORT", str(distributed_port))
    engine = DeepSpeedEngine(model, optimizer, model_parameters, lr_scheduler, config)
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data, collate_fn=collate_fn)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


class DeepSpeedEngine(_job.Wrapper):
    def __init__(
        self, model: nn.Module, optimizer: Any, params: Any, scheduler: Any, config: ConfigSource
    ) -> None:
        super().__init__(model)
        ranks = _job.ranks()
        self.global_rank, self.world_size = ranks.rank, ranks.size
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.device = _launch.select_device(None, list(model.parameters()))
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self.training_dataloader: Any = None
        self.tput_timer = SimpleNamespace(update_epoch_count=lambda: None)  # It only logs.
        self.optimizer = self.lr_scheduler = None
        self._source, self._found = config, _settings.found_in(config, {}, {}, ranks.size)
        self._sharded: Optimizer | None = None
        self._is_boundary: bool | None = None
        self._was_applied = False
        self._grad_norm: float | None = None

        if (
            optimizer is None
            and not _settings.read_config(config, {}, {}, ranks.size).has_optimizer
        ):
            _job.place(model, _job.placement(config, {}), self.device, is_trained=False)
            return
        if not isinstance(optimizer, torch.optim.Optimizer):
            params = (
                [x for x in model.parameters() if x.requires_grad] if params is None else params
            )
            optimizer = _groups.as_groups(params) if optimizer is None else optimizer(params)
        sharded = self._sharded = _job.shard([model], optimizer, config, {}, {}, device=self.device)
        sharded._model.gradients.share = self.gradient_accumulation_steps()
        self.optimizer = optimizer if isinstance(optimizer, torch.optim.Optimizer) else sharded
        self.lr_scheduler = scheduler(self.optimizer) if callable(scheduler) else scheduler
        if scheduler is None and sharded._settings.written("schedule"):
            self.lr_scheduler = _job.ConfigScheduler(sharded)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(
                f"neither the model nor shardopt's stand-in for DeepSpeed's engine has '{name}'"
            ) from None

    @property
    def sharded_optimizer(self) -> Optimizer:
        """For its calls such as `export` and `memory`."""
        if self._sharded is None:
            raise UsageError("deepspeed.initialize got no optimizer, and the config has none")
        return self._sharded

    # Training.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        dtype = AUTOCAST[self._found["precision"].value] if self._sharded is None else None
        with torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext():
            return self.module(*args, **kwargs)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        steps = self.gradient_accumulation_steps()
        given = loss if scale_wrt_gas else loss * steps
        self.sharded_optimizer.backward(given, retain_graph=retain_graph)
        return given / steps

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        self._was_applied = False
        if self.is_gradient_accumulation_boundary():
            options = StepOptions(self.gradient_accumulation_steps(), None, None)
            result = self.sharded_optimizer._step(None, options)[0]
            self._was_applied, self._grad_norm = result.applied, result.grad_norm
            if result.applied and self.lr_scheduler is not None:
                self.lr_scheduler.step(**lr_kwargs or {})
            self.skipped_steps += not result.applied
            self.global_steps += 1
            self.global_samples += self.train_batch_size() if "batch_size" in self._found else 0
        self.micro_steps += 1

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._is_boundary is not None:
            return self._is_boundary
        return (self.micro_steps + 1) % self.gradient_accumulation_steps() == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._is_boundary = is_boundary

    def was_step_applied(self) -> bool:
        return self._was_applied

    def get_global_grad_norm(self) -> float | None:
        return self._grad_norm

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.sharded_optimizer.param_groups]

    def compile(self, backend: Any = "inductor", compile_kwargs: Any = None) -> None:
        self.module.compile(**{"backend": backend} | (compile_kwargs or {}))

    def destroy(self) -> None:
        """The shards go with the model. Another `initialize` may take it over."""
        self._sharded = self.optimizer = self.lr_scheduler = None

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Any = None,
        num_local_io_workers: int | None = None,
    ) -> "DataLoader[Any]":
        shuffle = route == "train"
        return DataLoader(
            dataset,
            batch_size or self.train_micro_batch_size_per_gpu(),
            sampler=data_sampler
            or DistributedSampler(dataset, self.world_size, self.global_rank, shuffle),
            num_workers=num_local_io_workers or 0,
            collate_fn=collate_fn,
            pin_memory=pin_memory and self.device.type == "cuda",
            drop_last=self.config.get("dataloader_drop_last", False),
        )

    # The config.

    @property
    def config(self) -> Any:
        source = self._source
        return source if isinstance(source, Mapping) else json.loads(Path(source).read_bytes())

    def _setting(self, name: str) -> int:
        if name not in self._found:
            raise UsageError(f"the config does not give the {name.replace('_', ' ')}")
        return int(self._found[name].value)

    def train_batch_size(self) -> int:
        return self._setting("batch_size")

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._setting("micro_batch_size")

    def gradient_accumulation_steps(self) -> int:
        return self._setting("accumulation_steps")

    def zero_optimization_stage(self) -> int:
        return self._setting("stage")

    def steps_per_print(self) -> Any:
        return self.config.get("steps_per_print")

    def fp16_enabled(self) -> bool:
        return bool(self._found["precision"].value == "fp16")

    def bfloat16_enabled(self) -> bool:
        return bool(self._found["precision"].value == "bf16")

    # Files.

    def save_checkpoint(
        self,
        save_dir: StrPath,
        tag: Any = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """All ranks call it, or rank 0 alone."""
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        state = {name: getattr(self, name) for name in _COUNTS}
        state["lr_scheduler"] = self.lr_scheduler and self.lr_scheduler.state_dict()
        with torch.serialization.safe_globals(_SAFE_CLASSES):
            self.sharded_optimizer.save(
                Path(save_dir, tag),
                state | dict(client_state or {}),
                keep=1,
                frozen=not exclude_frozen_parameters,
                allow_gradients=True,
            )
        if save_latest:  # Each rank, so that none can go on before the file is there.
            partial = Path(save_dir, f".latest.{self.global_rank}")
            partial.write_text(tag, "utf-8")
            partial.replace(Path(save_dir, "latest"))
        return True

    def load_checkpoint(
        self,
        load_dir: StrPath,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """It also takes DeepSpeed's own."""
        if tag is None and not Path(load_dir, "latest").is_file():
            _job.say(f"'{load_dir}' has no file 'latest', so nothing was loaded")
            return None, None
        tag = Path(load_dir, "latest").read_text("utf-8-sig").strip() if tag is None else str(tag)
        folder, optimizer = Path(load_dir, tag), self.sharded_optimizer
        wants_all = load_optimizer_states and not load_module_only
        with torch.serialization.safe_globals(_SAFE_CLASSES):
            if any(folder.glob("*model_states.pt")):
                if not wants_all:
                    raise UsageError(
                        f"'{folder}' is DeepSpeed's, and loads only with its optimizer"
                    )
                state = optimizer.import_deepspeed(folder)
            elif not wants_all:
                optimizer.load_weights(folder, allow_missing=not load_module_strict)
                return str(folder), {}
            elif resumed := optimizer.resume(folder, allow_missing=not load_module_strict):
                state = resumed.states[0] | resumed.state
            else:
                raise FileError(f"there is no checkpoint in '{folder}'")
        for name in _COUNTS:
            setattr(self, name, state.get(name) or 0)
        self.micro_steps = self.global_steps * self.gradient_accumulation_steps()
        if self.lr_scheduler is not None and load_lr_scheduler_states:
            _job.restore_schedule(self.lr_scheduler, state.get("lr_scheduler"), optimizer)
        return str(folder), state

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """On rank 0. The weights are unrounded, and are gathered when they are used."""
        named = self.module.named_parameters(remove_duplicate=False)
        left_out = {name for name, x in named if exclude_frozen_parameters and not x.requires_grad}
        state = {key: x for key, x in self.module.state_dict().items() if key not in left_out}
        return state if self.global_rank == 0 else None

    def save_16bit_model(
        self,
        save_dir: StrPath,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        if state := self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters):
            Path(save_dir).mkdir(parents=True, exist_ok=True)
            torch.save(state, partial := Path(save_dir, f".{save_filename}.partial"))
            partial.replace(Path(save_dir, save_filename))
        return True

    save_fp16_model = save_16bit_model


_COUNTS = ("global_steps", "global_samples", "skipped_steps")
