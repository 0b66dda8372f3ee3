"""transformers' `Trainer`, which shards with shardopt where it would have used DeepSpeed."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from accelerate.utils import DummyOptim
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME

from shardopt import _gathered, _launch, _settings
from shardopt._native import FileError, UsageError
from shardopt._optimizer import Optimizer
from shardopt._state_folder import SHARDS
from shardopt.accelerate import (
    Accelerator,
    _ConfigScheduler,
    take_launcher_config,
    wants_cpu,
)


@dataclass
class TrainingArguments(transformers.TrainingArguments):
    """The original, but `deepspeed` neither needs DeepSpeed nor starts its zero.Init."""

    def __post_init__(self) -> None:
        take_launcher_config()
        self.shardopt_config, self.deepspeed = self.deepspeed, None  # type: ignore[has-type]
        self.use_cpu = self.use_cpu or wants_cpu()  # type: ignore[has-type]
        super().__post_init__()


def _is_finished(checkpoint: Path) -> bool:
    """The Trainer writes its state last."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


class Trainer(transformers.Trainer):
    """Takes its stage and the rest from the `deepspeed` config of its arguments.

    `sharding` has further arguments of `shardopt.accelerate.Accelerator`, such as {"stage": 3}.
    """

    def __init__(self, *args: Any, sharding: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self._sharding = dict(sharding or {})
        super().__init__(*args, **kwargs)

    @property
    def sharded_optimizer(self) -> Optimizer:
        """For its calls such as `gathered` and `export`. It exists once training has begun."""
        optimizer: Optimizer = self.accelerator.sharded_optimizer
        return optimizer

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        if args.deepspeed:
            args.shardopt_config = args.deepspeed
        args.deepspeed = args.deepspeed_plugin = args.hf_deepspeed_config = None
        unset_hf_deepspeed_config()
        if args.n_gpu > 1:
            raise UsageError("shardopt needs one process for each GPU. Start it with torchrun")
        self._sharding.setdefault("config", getattr(args, "shardopt_config", None))
        self.place_model_on_device = False
        with mock.patch(
            "transformers.trainer.Accelerator", functools.partial(Accelerator, **self._sharding)
        ):
            super().create_accelerator_and_postprocess()
        # The Trainer accumulates, and divides the loss, by itself.
        accelerator = self.accelerator
        wanted = accelerator.gradient_accumulation_steps
        if wanted not in (1, args.gradient_accumulation_steps):
            raise UsageError(
                f"the config accumulates {wanted} steps, but gradient_accumulation_steps is "
                f'{args.gradient_accumulation_steps}. Write "auto"'
            )
        accelerator.gradient_accumulation_steps = 1
        accelerator._given["accumulation_steps"] = args.gradient_accumulation_steps
        accelerator.fallbacks |= {
            "max_grad_norm": args.max_grad_norm,
            "micro_batch_size": args.per_device_train_batch_size,
        }
        if accelerator._config is not None:
            config = _settings.read_config(accelerator._config, {}, {}, accelerator.num_processes)
            found, self._config_has_optimizer = config.settings(), config.has_optimizer
            self._written = {name for name, (_, is_written, _) in found.items() if is_written}
            if "max_grad_norm" in self._written and found["max_grad_norm"][0] != args.max_grad_norm:
                raise UsageError(
                    f"{found['max_grad_norm'][2]} is {found['max_grad_norm'][0]}, "
                    f'but max_grad_norm is {args.max_grad_norm}. Write "auto"'
                )
        accelerator._given["max_grad_norm"] = max(0, args.max_grad_norm or 0)

    _config_has_optimizer = False
    _written: frozenset[str] | set[str] = frozenset()

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        """Sharding moves it, and it may not fit whole."""

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`True` passes over the checkpoints whose save did not finish."""
        if resume_from_checkpoint is True:
            folders = Path(self.args.output_dir).glob("checkpoint-*")
            by_step = {
                int(m[1]): each
                for each in folders
                if (m := re.fullmatch(r"checkpoint-(\d+)", each.name))
            }
            finished = [step for step, each in by_step.items() if _is_finished(each)]
            if by_step:
                resume_from_checkpoint = str(by_step[max(finished or by_step)])
        if isinstance(resume_from_checkpoint, str | Path):
            folder = Path(resume_from_checkpoint)
            if folder.is_dir() and not _is_finished(folder):
                raise FileError(
                    f"the save into '{folder}' did not finish: it has no whole "
                    f"{TRAINER_STATE_NAME}. Resume from the checkpoint before it"
                )
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        self.accelerator.fallbacks |= {
            "total_steps": max_steps,
            "warmup_steps": self.args.get_warmup_steps(max_steps),
        }
        return super()._prepare_for_training(max_steps, *args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None and self._config_has_optimizer:  # type: ignore[has-type]
            trained = [param for param in self.model.parameters() if param.requires_grad]
            self.optimizer = DummyOptim(
                trained,
                self.args.learning_rate,
                self.args.weight_decay,
                betas=(self.args.adam_beta1, self.args.adam_beta2),
                eps=self.args.adam_epsilon,
            )
            return self.optimizer
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        if self.lr_scheduler is None and "schedule" in self._written:  # type: ignore[has-type]
            self.lr_scheduler = _ConfigScheduler(self.optimizer)
        return super().create_scheduler(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """All ranks call it. Only the one that writes gets the whole model, and on the CPU."""
        optimizer = self.accelerator._owner_of(self.model)
        if optimizer is None:
            super().save_model(output_dir, _internal_call)
            return
        optimizer._ranks.barrier("save_model")
        optimizer._model.require_ready("save_model")
        is_adapter = hasattr(self.model, "peft_config")
        masters = {}
        for param in optimizer._model.params:
            if (
                param.is_trained
                or not is_adapter
                or "embed" in param.name
                or "lm_head" in param.name
            ):
                master = optimizer.master_weight(param.name)
                if self.args.should_save:
                    masters[param] = master.to(param.dtype)
        with (
            _gathered.showing(optimizer._model, masters),
            _launch.together(optimizer._ranks, "save_model", FileError),
        ):
            super().save_model(output_dir, _internal_call)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.sharded_optimizer.save(
            Path(output_dir, SHARDS), keep=1, frozen=not hasattr(self.model, "peft_config")
        )
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights come with the optimizer's state, once the model is sharded."""
        folder = Path(resume_from_checkpoint)
        if not (folder / SHARDS).is_dir() and not (folder / "latest").is_file():
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """It also takes a checkpoint that the original saved, with DeepSpeed or without."""
        if checkpoint is None:
            return
        folder, optimizer = Path(checkpoint), self.sharded_optimizer
        if (folder / SHARDS).is_dir():
            if optimizer.resume(folder / SHARDS) is None:
                raise FileError(
                    f"the save into '{folder}' did not finish. Resume from the checkpoint before it"
                )
        elif (folder / "latest").is_file():
            optimizer.import_deepspeed(folder)
        elif (folder / "optimizer.pt").is_file():
            optimizer.import_state_dict(
                torch.load(folder / "optimizer.pt", "cpu", weights_only=True, mmap=True)
            )
        if (folder / SCHEDULER_NAME).is_file() and not isinstance(
            self.lr_scheduler, _ConfigScheduler
        ):
            self.lr_scheduler.load_state_dict(
                torch.load(folder / SCHEDULER_NAME, weights_only=True)
            )
            for group, rate in zip(
                optimizer.param_groups, self.lr_scheduler.get_last_lr(), strict=False
            ):
                group["lr"] = rate

    def _load_best_model(self) -> None:
        shards = Path(self.state.best_model_checkpoint, SHARDS)
        if shards.is_dir():
            self.sharded_optimizer.load_weights(shards, allow_missing=True)
        else:
            with self.accelerator.gathered():
                super()._load_best_model()
