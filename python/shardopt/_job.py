"""What accelerate, `Trainer`, Lightning and `deepspeed.initialize` share."""

import contextlib
import json
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardopt import _groups, _launch, _native, _settings, _shard, _stand_ins, _state, _units
from shardopt._model import ShardedModel, owner_of, owners_of
from shardopt._native import UsageError
from shardopt._optimizer import Optimizer
from shardopt._settings import ConfigSource, Found, Settings
from shardopt._torch_private import uncompiled
from shardopt.run import CONFIG_VARIABLE

#: What `accelerate launch` makes of a config's deepspeed_config.
_VARIABLES = {
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "offload_optimizer_nvme_path": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_NVME_PATH",
    "offload_param_nvme_path": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_NVME_PATH",
    "zero3_init_flag": "ACCELERATE_DEEPSPEED_ZERO3_INIT",
}
_PLACING: tuple[str, ...] = (
    "stage",
    "offload",
    "offload_path",
    "shard_size",
    "keep_gathered",
    "gather",
)
_launcher_config: ConfigSource | None = None
_timeout = 1800.0
has_sharded = False
has_optimizer = False
_optimizers: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
#: At stage 3, the settings by which `from_pretrained` shards.
loading: dict[str, Any] | None = None


def launcher_config() -> ConfigSource | None:
    """That of either launcher. accelerate no longer sees its own, and would start DeepSpeed."""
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
    elif _launcher_config is None and (text := os.environ.get(CONFIG_VARIABLE)):
        _launcher_config = json.loads(text) if text.startswith("{") else text
    return _launcher_config


def ranks(timeout: float | None = None) -> _native.Ranks:
    """Collective the first time."""
    global _timeout
    _timeout = timeout or _timeout
    return _launch.host_ranks(None, _timeout)


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def placement(config: ConfigSource | None, given: dict[str, Any]) -> dict[str, Any]:
    """Those settings that say where the weights are."""
    given = {key: given[key] for key in _PLACING if key in given}
    found = {} if config is None else _settings.found_in(config, given, {}, world_size())
    placed = {key: found[key].value for key in _PLACING if key in found}
    placed |= {key: value for key, value in given.items() if value is not None}
    if placed.get("shard_size", 0) >= world_size():
        del placed["shard_size"]
    return placed


def agreed_precision(found: dict[str, Found], own: str, name: str) -> str:
    """A config that spells one out may raise the script's own from fp32, and do no more."""
    precision = own
    if "precision" in found and found["precision"].is_written:
        precision, _, source = found["precision"]
        if own not in ("fp32", precision):
            raise UsageError(f"{name} is {own}, but {source} asks for {precision}. Make them agree")
    is_lean = precision == "bf16" and "lean" in found and found["lean"].value
    return "bf16-lean" if is_lean else precision


def require_same(found: dict[str, Found], own: dict[str, Any], owner: str) -> None:
    for name, value in own.items():
        if name in found and found[name].is_written and found[name].value != value:
            raise UsageError(
                f"{found[name].source} is {found[name].value}, but {owner} has {value}. "
                'Make them agree, or write "auto"'
            )


def no_unwritten_clipping(config: ConfigSource | None) -> dict[str, Any]:
    """An override for a launched script, which gives DDP's result. DeepSpeed would clip at 1."""
    if config is None or not _stand_ins.is_launched:
        return {}
    found = _settings.found_in(config, {}, {}, world_size()).get("max_grad_norm")
    return {} if found and found.is_written else {"max_grad_norm": 0}


def load_into_shards(config: ConfigSource | None, given: dict[str, Any]) -> None:
    """From now on `from_pretrained` does so, if the stage is 3 and zero3_init_flag allows it."""
    global loading
    section = config.get("deepspeed_config", {}) if isinstance(config, dict) else {}
    placed = placement(config, given)
    is_allowed = str(section.get("zero3_init_flag")).lower() != "false"
    loading = placed if placed.get("stage") == 3 and is_allowed and world_size() > 1 else None
    if placed.get("stage") == 3:
        _stand_ins.attach_to("transformers.modeling_utils")
    if loading:
        ranks()  # A later `from_pretrained` may be one rank's alone.


@contextlib.contextmanager
def loading_as(config: ConfigSource | None) -> Iterator[None]:
    """With None, `from_pretrained` loads whole within it."""
    global loading
    before = loading
    load_into_shards(config, {})
    try:
        yield
    finally:
        loading = before


def shard(
    models: list[nn.Module],
    given: list[_groups.Group] | torch.optim.Optimizer,
    config: ConfigSource | None,
    overrides: dict[str, Any],
    fallbacks: dict[str, Any],
    **options: Any,
) -> Optimizer:
    """Collective. The caller divides the loss by the accumulation steps.

    A model that an earlier optimizer has trained leaves that one.
    """
    global has_optimizer
    host = ranks()
    with _launch.together(host, "prepare"):
        if isinstance(given, torch.optim.Optimizer):
            fallbacks = fallbacks | _shard.fallbacks_of(given)
        settings = _settings.decide(overrides, config, fallbacks, host.size)
    for owner in owners_of(models):
        owner.has_optimizer = False
    optimizer = _shard.build(
        models[0] if len(models) == 1 else models, given, settings, host, **options
    )
    optimizer._model.gradients.share = 1
    has_optimizer = True
    _optimizers.add(optimizer)
    report(optimizer._model, settings)
    return optimizer


def shard_without_optimizer(
    model: nn.Module, placed: dict[str, Any], device: torch.device | None, is_trained: bool
) -> ShardedModel:
    """Collective, and its `take_buffers` must follow. It adds no autocast."""
    host = ranks()
    if all(each.element_size() != 2 for each in model.parameters()):  # They travel as they are.
        placed = placed | {"gather": None}
    settings = _settings.decide(placed, None, {}, host.size)
    sharded = _shard.build_without_optimizer(model, settings, host, device, is_trained)
    report(sharded, settings)
    return sharded


def place(model: nn.Module, placed: dict[str, Any], device: torch.device, is_trained: bool) -> None:
    """Shards a model that has no optimizer if that saves memory or averages its gradients.

    One that only some ranks have stays whole.
    """
    params = [each for each in model.parameters() if _units.is_shardable(each)]
    if owners_of([model]) or any(each.is_meta for each in params):
        return
    subject = f"{type(model).__name__} {sum(each.numel() for each in params)}"
    is_wanted = bool(params) and world_size() > 1 and (is_trained or placed.get("stage") == 3)
    if is_wanted and (is_trained or ranks().meet("prepare", subject, patience_for(model))):
        shard_without_optimizer(model, placed, device, is_trained).take_buffers()
    else:
        model.to(device)


def patience_for(model: nn.Module) -> float:
    """How long a rank waits for the others to come with the same model. At first, most will."""
    size = sum(each.numel() * each.element_size() for each in model.parameters())
    return 2 if has_optimizer else min(10 + size / 1e8, 600)


def optimizer_of(model: ShardedModel | None) -> Optimizer | None:
    return next((each for each in _optimizers if each._model is model), None)


def share_state(optimizer: torch.optim.Optimizer) -> None:
    """Collective. Shards the state of one that has no model to itself, for any rank to read."""
    owners = (owner_of(param) for group in optimizer.param_groups for param in group["params"])
    for owner in filter(None, dict.fromkeys(owners)):
        _state.shard_state(owner, optimizer)
    for source in _state.lendable(list(optimizer.state.values())):
        if not source.is_lent:
            source.lend()


def say(text: str) -> None:
    """Only the launcher prints."""
    if _stand_ins.is_launched and os.environ.get("RANK", "0") == "0":
        print(f"shardopt: {text}", file=sys.stderr, flush=True)


def report(model: ShardedModel, settings: Settings) -> None:
    global has_sharded
    has_sharded = True
    names = " and ".join(type(each).__name__ for each in model.roots.values())
    count = sum(each.shape.numel() for each in model.params)
    trained = sum(each.shape.numel() for each in model.params if each.is_trained)
    units = f"{len(model.units)} unit" + "s" * (len(model.units) != 1)
    say(f"{names}: {count:,} parameters, {trained:,} trained, in {units}")
    engine, options = model.engine, settings.options
    choices = [f"stage {settings.stage} on {engine.ranks.size} {engine.device.type} ranks"]
    choices += [f"shard size {options.shard_size}"] if options.shard_size else []
    choices += [f"offload {settings.offload}"] if settings.offload != "none" else []
    choices += [f"{options.gather} gathers"] if engine.is_quantizing else []
    if model.has_optimizer:
        choices += [settings.precision, f"accumulation {options.accumulation_steps}"]
        choices += [
            f"clipping {options.max_grad_norm:g}"
            if options.max_grad_norm
            else "no clipping of its own"
        ]
    source = settings.written("stage")
    say(f"  {', '.join(choices)}" + (f" (stage from {source[1]})" if source else ""))
    on_device, on_host, _, on_disk = engine.native.memory()
    offloaded = f", and {on_host / 2**20:,.1f} MiB on its host" if on_host else ""
    offloaded += f", and {on_disk / 2**20:,.1f} MiB in {options.offload_path}" if on_disk else ""
    say(f"  each rank holds {on_device / 2**20:,.1f} MiB{offloaded}, besides activations")


class Wrapper(nn.parallel.DistributedDataParallel):
    """Gives a script the `module` that it expects of a parallel model. It does nothing itself."""

    def __init__(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.module = module

    __getstate__ = object.__getstate__
    __setstate__ = nn.Module.__setstate__
    train = nn.Module.train

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> Any:
        return getattr(self.module, "no_sync", contextlib.nullcontext)()

    def join_hook(self, **_: Any) -> Any:
        raise UsageError("ranks cannot join with uneven inputs. Give each as many batches")

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)


def unwrapped(model: nn.Module) -> nn.Module:
    model = uncompiled(model)
    return unwrapped(model.module) if isinstance(model, Wrapper) else model


class ConfigScheduler(torch.optim.lr_scheduler.LRScheduler):
    """Stands for the config's scheduler, which the optimizer follows by itself."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._step_count = 0

    def step(self, epoch: int | None = None) -> None:
        pass

    def get_last_lr(self) -> list[float | torch.Tensor]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr


def restore_schedule(scheduler: Any, state: Any, optimizer: torch.optim.Optimizer) -> None:
    """For a checkpoint whose param groups did not come along, as DeepSpeed's."""
    if isinstance(scheduler, ConfigScheduler):
        return
    if not state or "last_batch_iteration" in state:
        raise UsageError(
            "the checkpoint has no state for the script's scheduler, whose rates would start "
            "again. If the old run's config had a scheduler, keep that"
        )
    scheduler.load_state_dict(state)
    rates = scheduler.get_last_lr() if "_last_lr" in state else []
    for group, rate in zip(optimizer.param_groups, rates, strict=False):
        group["lr"] = rate


def clip(optimizer: Optimizer, tensors: list[torch.Tensor], max_norm: float) -> float | None:
    """Returns the norm, if these have all its gradients. The reduction has then taken it."""
    own = {param.tensor for param in optimizer._update.params if param.has_gradient}
    if not own or own != {each for each in tensors if each.grad is not None}:
        return None
    gradients = optimizer._model.gradients
    norm = gradients.norm(optimizer._update._others())
    factor = max_norm / (norm + 1e-6)
    gradients.scale(factor if 0 < factor < 1 else 1)
    return norm
