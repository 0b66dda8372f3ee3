"""`shard`, which checks all that it is given before it changes the model."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn

from shardopt import _groups, _launch, _mesh, _native, _settings, _units
from shardopt._model import ShardedModel, owner_of
from shardopt._native import UsageError
from shardopt._optimizer import Optimizer
from shardopt._settings import AUTOCAST, ConfigSource, Settings
from shardopt._torch_private import is_dtensor, uncompiled

Models = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]


def shard(
    model: Models,
    *,
    stage: int | None = None,
    precision: str | None = None,
    offload: str | None = None,
    shard_size: int | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    params: Iterable[Any] | None = None,
    rule: str | None = None,
    lr: float | None = None,
    betas: tuple[float, float] | None = None,
    eps: float | None = None,
    weight_decay: float | None = None,
    momentum: float | None = None,
    nesterov: bool | None = None,
    max_grad_norm: float | None = None,
    accumulation_steps: int | None = None,
    ema: float | Mapping[str, Any] | None = None,
    loss_scale: Mapping[str, Any] | None = None,
    units: Iterable[_units.UnitChoice] | None = None,
    config: ConfigSource | None = None,
    device: torch.device | str | None = None,
    group: dist.ProcessGroup | None = None,
    timeout: float = 1800,
    threads: int | None = None,
    keep_gathered: int | None = None,
    offload_path: str | os.PathLike[str] | None = None,
    offload_ratio: float | None = None,
    gather: str | None = None,
) -> Optimizer:
    """Shards a model in place, and returns its optimizer.

    All ranks call it, and rank 0's weights win.

    Args:
        model: A module, or a list or dictionary of them. Frozen ones are sharded too. In names, the
            list's indices or the dictionary's keys come first, as in "unet.conv_in.weight".
        stage: ZeRO's, from 0 to 3. The default is 2.
        precision: "fp32", which is the default, or autocast to "bf16" or "fp16". "bf16-lean" is
            "bf16" with less state.
        offload: "none", "cpu" for the optimizer's state, or "cpu-all" for stage 3's weights too.
            "disk" and "disk-all" do the same, but keep the masters and moments in a file.
        shard_size: Shards weights and gradients within each run of this many ranks, such as a
            machine's, and replicates them across the runs. The default is all ranks.
        optimizer: Any of PyTorch's kind, over the model's parameters. It takes the place of the
            next eight arguments, and its own calls then do what those of the result do.
        params: Parameters or param groups, as PyTorch's optimizers take them. A group may have its
            own "rule". The default is all that require a gradient.
        rule: "adamw" (the default), "adam", "adam8bit", "sgd", "lion" or "muon". Muon leaves
            vectors, embeddings and heads to AdamW.
        lr: With the next five, the defaults of the param groups, as in PyTorch's optimizers.
        max_grad_norm: Clips the norm over all parameters and ranks. The default is no clipping.
        accumulation_steps: The backward passes per step. The gradient is divided by it.
        ema: The decay of a moving average of the weights, or a dictionary of its settings.
        loss_scale: For fp16, settings such as {"initial": 1024}.
        units: The modules that are gathered together, as classes, class names or patterns such as
            "model.layers.*". By default they are the members of the model's lists of layers.
        config: A DeepSpeed or accelerate file, or its dictionary. The other arguments win over it.
        device: The default is this rank's GPU, if there is one.
        group: The ranks that train together. The default is all or, if the model has `DTensor`s,
            those that hold the same slices.
        timeout: The seconds that a rank waits for another.
        threads: For this rank's updates on the CPU. The default is PyTorch's number, or with a GPU
            an equal share of the machine's cores.
        keep_gathered: At stage 3, units of up to this many parameters in all stay gathered from
            forward to backward, and through `generate`.
        offload_path: The folder for each rank's file, best on a local SSD.
        offload_ratio: The share of the state that is offloaded. The default is all.
        gather: At stage 3, "int8" sends the 16-bit weights in 8 bits. The masters stay exact.
    """
    host = _launch.host_ranks(group, timeout)
    with _launch.together(host, "shard"):
        modules = _modules_of(model).values()
    host, parts = _mesh.split(modules, host, group, timeout)
    given = {
        "keep_gathered": keep_gathered,
        "offload_path": offload_path,
        "offload_ratio": offload_ratio,
        "gather": gather,
        "stage": stage,
        "precision": precision,
        "offload": offload,
        "shard_size": shard_size,
        "rule": rule,
        "lr": lr,
        "betas": betas,
        "eps": eps,
        "weight_decay": weight_decay,
        "momentum": momentum,
        "nesterov": nesterov,
        "max_grad_norm": max_grad_norm,
        "accumulation_steps": accumulation_steps,
    }
    with _launch.together(host, "shard"):
        settings = _settings.decide(given, config, fallbacks_of(optimizer), host.size)
        groups = None if params is None else [dict(each) for each in _groups.as_groups(params)]
        numbers = {"params": params, "rule": rule, "lr": lr, "betas": betas, "eps": eps}
        numbers |= {"weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        for name, value in numbers.items():
            if optimizer is not None and value is not None:
                raise UsageError(f"{name} would have no effect, since the optimizer has its own")
    return build(
        model,
        groups if optimizer is None else optimizer,
        settings,
        host,
        ema=ema,
        loss_scale=loss_scale,
        units=units,
        device=device,
        threads=threads,
        parts=parts,
    )


def build(
    model: Models,
    given: list[_groups.Group] | torch.optim.Optimizer | None,
    settings: Settings,
    host: _native.Ranks,
    *,
    ema: float | Mapping[str, Any] | None = None,
    loss_scale: Mapping[str, Any] | None = None,
    units: Iterable[_units.UnitChoice] | None = None,
    device: torch.device | str | None = None,
    threads: int | None = None,
    parts: _native.Ranks | None = None,
) -> Optimizer:
    with _launch.together(host, "shard"):
        if settings.precision not in AUTOCAST:
            raise UsageError(
                f"the precision is {settings.precision!r}, but must be one of {', '.join(AUTOCAST)}"
            )
        roots = _roots_of(model)
        chosen = None if units is None else _units.choose(roots, units)
        names = {each: spec.names for each, spec in _units.divide(roots, chosen).params.items()}
        if isinstance(given, torch.optim.Optimizer):
            holder, rules = given, _groups.rules_of(given)
            _require_agreement(given, rules, settings)
        else:
            holder, rules = _holder_of(given, names, settings), None
        _require_members(holder.param_groups, roots, names)

        options = settings.options
        _settings.fill(options.ema, "ema", ema if isinstance(ema, Mapping) else {"decay": ema or 0})
        _settings.fill(options.loss_scale, "loss_scale", loss_scale or {})
        place = _launch.select_device(device, list(names))
        _require_fit_for_slices(holder, rules, names, place)
        _warn_if_state_stays(holder, rules, settings, place)
        options.threads = _threads_on(place) if threads is None else threads

    for group, rule in zip(holder.param_groups, rules or [], strict=False):
        group["rule"] = rule
    ranks = _launch.ranks_on(place, host)
    sharded = ShardedModel(
        roots, chosen, lambda: holder.param_groups, settings, ranks, place, parts=parts
    )
    sharded.take_buffers()
    if options.gather == "int8" and all(each.shown_dtype.itemsize != 2 for each in sharded.params):
        warnings.warn(
            "shardopt: 8-bit gathers have no effect, since no weight of this model is gathered in "
            "16 bits. Cast the model to bf16 to get them",
            stacklevel=3,
        )
    optimizer = Optimizer(sharded, holder)
    if holder is given:
        optimizer._stand_in_for_holder()
    return optimizer


def build_without_optimizer(
    model: nn.Module,
    settings: Settings,
    host: _native.Ranks,
    device: torch.device | None,
    is_trained: bool,
) -> ShardedModel:
    """Its `take_buffers` must follow. A later `build` takes the model over."""
    with _launch.together(host, "shard"):
        roots = _roots_of(model)
        place = _launch.select_device(device, list(model.parameters()))
    settings.options.threads = _threads_on(place)
    return ShardedModel(
        roots, None, list, settings, _launch.ranks_on(place, host), place, is_trained
    )


def _threads_on(device: torch.device) -> int:
    """Launchers limit PyTorch to one thread, which would leave offload's update one core."""
    return torch.get_num_threads() if device.type == "cpu" else 0


def fallbacks_of(optimizer: Any) -> dict[str, Any]:
    """For a config's "auto"."""
    if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"optimizer is a {type(optimizer).__name__}, and no torch.optim.Optimizer")
    numbers = {} if optimizer is None else optimizer.defaults
    betas = numbers.get("betas")
    plain = {key: numbers.get(key) for key in ("lr", "eps", "weight_decay")}
    usable = {key: each for key, each in plain.items() if isinstance(each, int | float)}
    return usable | ({"betas": betas} if betas is not None and len(betas) == 2 else {})


def _require_agreement(
    optimizer: torch.optim.Optimizer, rules: list[str] | None, settings: Settings
) -> None:
    decay = max(group.get("weight_decay", 0) for group in optimizer.param_groups)
    own = dict(optimizer.defaults, weight_decay=decay)
    own |= dict(zip(("beta1", "beta2"), own.get("betas") or (), strict=False))
    own["rule"] = rules[0] if rules else type(optimizer).__name__.lower()
    for name in ("rule", "lr", "beta1", "beta2", "eps", "weight_decay", "momentum"):
        written = settings.written(name)
        if (
            written
            and str(written[0]).lower() != str(own.get(name))
            and written[0] != own.get(name)
        ):
            raise UsageError(
                f"{written[1]} is {written[0]}, but the script's optimizer has {own.get(name)}. "
                'Make them agree, or write "auto"'
            )


def _holder_of(
    groups: list[_groups.Group] | None, names: dict[nn.Parameter, list[str]], settings: Settings
) -> torch.optim.Optimizer:
    if groups is None:
        groups = [{"params": [tensor for tensor in names if tensor.requires_grad]}]
    groups = _groups.complete(
        groups,
        settings.rule,
        settings.numbers,
        settings.muon,
        lambda tensor: _is_for_muon(names.get(tensor, []), tensor, settings),
    ) or [{"params": [], "rule": "adamw"} | _groups.DEFAULTS["adamw"]]
    _groups.is_decoupled(groups)
    for group in groups:
        _groups.numbers_of(group)
        _groups.to_native(group)
    defaults = _groups.DEFAULTS[groups[0]["rule"]]
    holder = torch.optim.Optimizer(
        [{"params": []}], {key: settings.numbers.get(key, each) for key, each in defaults.items()}
    )
    holder.param_groups = groups
    return holder


def _rules_in_use(holder: torch.optim.Optimizer, rules: list[str] | None) -> list[str | None]:
    """By group. None where the optimizer runs its own `step`."""
    return [*rules] if rules else [group.get("rule") for group in holder.param_groups]


def _require_fit_for_slices(
    holder: torch.optim.Optimizer,
    rules: list[str] | None,
    names: dict[nn.Parameter, list[str]],
    place: torch.device,
) -> None:
    for group, rule in zip(holder.param_groups, _rules_in_use(holder, rules), strict=True):
        for tensor in filter(is_dtensor, group["params"]):
            if rule in (None, "muon"):
                raise UsageError(
                    f"'{names[tensor][0]}' is a DTensor, which {rule or type(holder).__name__} "
                    "cannot update in slices. Use Adam, AdamW, SGD or Lion for it"
                )
    for tensor in filter(is_dtensor, names):
        if (kind := cast(Any, tensor).device_mesh.device_type) != place.type:
            raise UsageError(f"the DTensors' mesh is on {kind}, but the device is {place}")


def _warn_if_state_stays(
    holder: torch.optim.Optimizer, rules: list[str] | None, settings: Settings, place: torch.device
) -> None:
    leaves = settings.offload.startswith("disk") or (
        settings.offload != "none" and place.type != "cpu"
    )
    if leaves and None in _rules_in_use(holder, rules):
        warnings.warn(
            f"shardopt: {type(holder).__name__} runs its own step, so its state stays on {place}. "
            "Only the master weights and the gradients are offloaded",
            stacklevel=4,
        )


def _modules_of(model: Models) -> dict[str, nn.Module]:
    """By the prefix of their names."""
    if isinstance(model, nn.Module):
        roots = {"": model}
    elif isinstance(model, Mapping | list | tuple):
        roots = {
            f"{key}.": each
            for key, each in (model.items() if isinstance(model, Mapping) else enumerate(model))
        }
    else:
        raise UsageError(
            "shard needs a module, or a list or dictionary of them, "
            f"and not a {type(model).__name__}"
        )
    for root in roots.values():
        if not isinstance(root, nn.Module):
            raise UsageError(f"shard needs modules, and one is a {type(root).__name__}")
        if isinstance(root, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise UsageError(
                "shard takes the place of DistributedDataParallel. Give it the module itself"
            )
    return roots


def _roots_of(model: Models) -> dict[str, nn.Module]:
    roots = _modules_of(model)
    for root in roots.values():
        if any(each.is_meta for each in root.parameters()) and hasattr(root, "tie_weights"):
            cast(Any, root).tie_weights()  # accelerate's init_empty_weights unties them.
        for name, param in root.named_parameters():
            if (owner := owner_of(param)) is not None and owner.has_optimizer:
                raise UsageError(f"'{name}' is sharded already")
            if hasattr(param, "ds_id"):
                raise UsageError(
                    f"DeepSpeed's zero.Init has partitioned '{name}'. Load the model without it"
                )
            if isinstance(param, nn.UninitializedParameter):
                raise UsageError(
                    f"'{name}' is of a lazy module, and has no shape yet. Run the model once first"
                )
            if param.requires_grad and param.numel() > 0 and not _units.is_shardable(param):
                raise UsageError(
                    f"'{name}' is a {type(param).__name__} of {param.dtype}, "
                    "and shardopt trains plain fp32, fp16 and bf16"
                )
    if not any(
        _units.is_shardable(param) for root in roots.values() for param in root.parameters()
    ):
        raise UsageError("the model has no parameters")
    return {prefix: uncompiled(root) for prefix, root in roots.items()}


def _is_for_muon(names: list[str], tensor: nn.Parameter, settings: Settings) -> bool:
    if settings.written("rule"):  # As DeepSpeed chooses.
        return tensor.dim() >= 2 and not any(
            part in name.lower() for name in names[:1] for part in ("embed", "lm_head")
        )
    return all(_native.is_hidden_matrix(name, tensor.shape) for name in names)


def _require_members(
    groups: list[_groups.Group], roots: dict[str, nn.Module], names: dict[nn.Parameter, list[str]]
) -> None:
    everything = {param for root in roots.values() for param in root.parameters()}
    group_of: dict[nn.Parameter, int] = {}
    for index, group in enumerate(groups):
        for tensor in group["params"]:
            if not isinstance(tensor, nn.Parameter) or tensor not in everything:
                raise UsageError(
                    f"param group {index} has something that is no parameter of the model. "
                    "Pass all modules that it trains"
                )
            if tensor in names and group_of.setdefault(tensor, index) != index:
                raise UsageError(f"'{names[tensor][0]}' is in two param groups")
