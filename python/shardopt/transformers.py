"""transformers' `Trainer`, which shards with shardopt where it would have used DeepSpeed."""

import functools
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from accelerate.utils.deepspeed import DummyOptim
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer import Trainer as _Original
from transformers.training_args import TrainingArguments as _OriginalArguments

from shardopt import _job, _private, _settings, _stand_ins, _training_arguments
from shardopt._native import FileError, UsageError
from shardopt._optimizer import Optimizer
from shardopt._plugin import Plugin
from shardopt._state_folder import SHARDS
from shardopt.accelerate import Accelerator

_private.require("transformers.trainer")


class _OnlyForOurTrainer(dict[str, Any]):
    """In the place of the DeepSpeed plugins. Without it, the original would run as plain DDP."""

    def values(self) -> Any:
        raise UsageError(
            "these TrainingArguments are shardopt's, but the Trainer is not. "
            "Import it from shardopt.transformers too, or start the job with `shardopt launch`"
        )


@dataclass
class TrainingArguments(_OriginalArguments):
    """The original, but `deepspeed` neither needs DeepSpeed nor starts it."""

    def __post_init__(self) -> None:
        if _stand_ins.is_launched:
            super().__post_init__()
            return
        _training_arguments.post_init(self, _OriginalArguments.__post_init__)
        if self.deepspeed or _job.launcher_config():
            self.deepspeed_plugin = _OnlyForOurTrainer()


def _is_finished(checkpoint: Path) -> bool:
    """The Trainer writes its state last."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


class Trainer(_Original):
    """Takes its stage and the rest from the `deepspeed` config of its arguments.

    `sharding` has further arguments of `shardopt.accelerate.Accelerator`, such as {"stage": 3}.
    """

    _config_has_optimizer = _config_has_scheduler = False

    # Some libraries read its signature.
    @functools.wraps(_Original.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, sharding: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self._sharding = sharding
        super().__init__(*args, **kwargs)

    @property
    def sharded_optimizer(self) -> Optimizer:
        """For its calls such as `gathered` and `export`. It exists once training has begun."""
        optimizer: Optimizer = self.accelerator.sharded_optimizer
        return optimizer

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        args.deepspeed_plugin = args.hf_deepspeed_config = None
        unset_hf_deepspeed_config()
        if args.n_gpu > 1:
            raise UsageError("shardopt needs one process for each GPU. Use `shardopt launch`")
        sharding = {"config": args.deepspeed} | (getattr(self, "_sharding", None) or {})

        def make(**given: Any) -> Accelerator:
            accelerator = Accelerator(**given, **sharding)
            Plugin.hide(accelerator.state)  # The Trainer and its subclasses then act as under DDP.
            return accelerator

        with mock.patch("transformers.trainer.Accelerator", make):
            super().create_accelerator_and_postprocess()
        accelerator = self.accelerator
        accelerator.gradient_accumulation_steps = 1  # The Trainer accumulates by itself.
        own = {
            "accumulation_steps": args.gradient_accumulation_steps,
            "max_grad_norm": max(0, args.max_grad_norm or 0),
        }
        accelerator._given |= own
        accelerator.fallbacks["micro_batch_size"] = args.per_device_train_batch_size
        if (config := accelerator._config) is not None:
            ranks = accelerator.num_processes
            self._config_has_optimizer = _settings.read_config(config, {}, {}, ranks).has_optimizer
            found = _settings.found_in(config, {}, {}, ranks)
            self._config_has_scheduler = "schedule" in found and found["schedule"].is_written
            _job.require_same(found, own, "the Trainer")

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        """Preparing it moves it, and it may not fit whole. TRL may run it before that."""
        if getattr(self.args, "precompute_ref_log_probs", False):
            accelerator = self.accelerator
            _job.place(
                model, _job.placement(accelerator._config, accelerator._given), device, False
            )

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        # The original prepares its model only if none has been, and a subclass may have another.
        if self.accelerator._models and not self.is_in_train:
            self.accelerator.prepare_model(self.model, evaluation_mode=True)
        return super().evaluation_loop(*args, **kwargs)

    @functools.wraps(_Original.train)
    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:  # The last one whose save finished.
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
        if self.lr_scheduler is None and self._config_has_scheduler:  # type: ignore[has-type]
            self.lr_scheduler = _job.ConfigScheduler(self.optimizer)
        return super().create_scheduler(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.accelerator._fused:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        self.accelerator.wait_for_everyone()  # Rank 0 has been writing the model.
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
        folder, schedule = Path(checkpoint), None
        if (folder / SHARDS).is_dir():
            if self.sharded_optimizer.resume(folder / SHARDS) is None:
                raise FileError(
                    f"the save into '{folder}' did not finish. Resume from the checkpoint before it"
                )
        elif (folder / "latest").is_file():
            schedule = self.sharded_optimizer.import_deepspeed(folder).get("lr_scheduler")
        elif self.accelerator._fused and (folder / OPTIMIZER_NAME).is_file():
            state = torch.load(folder / OPTIMIZER_NAME, "cpu", weights_only=True, mmap=True)
            self.sharded_optimizer.import_state_dict(state)
        else:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        if (folder / SCHEDULER_NAME).is_file():
            schedule = torch.load(folder / SCHEDULER_NAME, weights_only=True)
        _job.restore_schedule(self.lr_scheduler, schedule, self.sharded_optimizer)

    def _load_best_model(self) -> None:
        shards = Path(self.state.best_model_checkpoint, SHARDS)
        if shards.is_dir():
            self.sharded_optimizer.load_weights(shards, allow_missing=True)
        else:
            super()._load_best_model()


if _stand_ins.is_launched:
    vars(sys.modules["transformers.trainer"])["Trainer"] = Trainer
