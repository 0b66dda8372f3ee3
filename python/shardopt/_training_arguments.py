"""Makes the `deepspeed` of `TrainingArguments` neither need DeepSpeed nor start it."""

import json
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from shardopt import _environment, _job


def post_init(args: Any, original: Callable[[Any], None]) -> None:
    _environment.follow_launcher()
    from_launcher, config = _job.launcher_config(), args.deepspeed
    if isinstance(config, str) and config.startswith("{"):
        config = json.loads(config)
    args.deepspeed = None
    # Otherwise accelerate would make each process a job of its own.
    args.use_cpu = args.use_cpu or not torch.cuda.is_available()
    original(args)
    args.deepspeed = config
    _job.ranks(args.ddp_timeout)
    _job.load_into_shards(config or from_launcher, {})


def stand_in(module: ModuleType) -> None:
    """The class stays, so that the saved arguments load where shardopt is not installed."""
    original = module.TrainingArguments.__post_init__
    module.TrainingArguments.__post_init__ = lambda args: post_init(args, original)
