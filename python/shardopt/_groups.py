"""PyTorch's param groups, as the engine's."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from shardopt import _native
from shardopt._native import UsageError
from shardopt._torch_private import has_own_step

Group = dict[str, Any]

_ADAM: Group = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
#: Each rule's settings, with the names and the defaults of its class in PyTorch.
DEFAULTS: dict[str, Group] = {
    "adamw": _ADAM,
    "adam": _ADAM | {"weight_decay": 0.0},
    "adam8bit": _ADAM,
    "sgd": {"lr": 1e-3, "momentum": 0.0, "nesterov": False, "weight_decay": 0.0},
    "lion": {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0},
    "muon": {
        "lr": 1e-3,
        "momentum": 0.95,
        "nesterov": True,
        "weight_decay": 0.1,
        "ns_steps": 5,
        "ns_fp32": False,
        "adjust_lr_fn": None,
    },
}
_SETTINGS = {key for defaults in DEFAULTS.values() for key in defaults}
#: What PyTorch's optimizers can do and the engine cannot, with the value that turns each off.
_UNSUPPORTED = {
    "amsgrad": False,
    "maximize": False,
    "dampening": 0,
    "differentiable": False,
    "ns_coefficients": (3.4445, -4.775, 2.0315),
}
#: Those whose `step` is known, by module and name. A subclass may do anything.
_CLASSES = {
    "torch.optim.adamw.AdamW": "adamw",
    "torch.optim.adam.Adam": "adam",
    "torch.optim.sgd.SGD": "sgd",
    "deepspeed.ops.adam.fused_adam.FusedAdam": "adam",
    "deepspeed.ops.adam.cpu_adam.DeepSpeedCPUAdam": "adam",
    "deepspeed.ops.lion.fused_lion.FusedLion": "lion",
    "deepspeed.ops.lion.cpu_lion.DeepSpeedCPULion": "lion",
    "apex.optimizers.fused_adam.FusedAdam": "adam",
}
_KNOWN_KEYS = {*_SETTINGS, *_UNSUPPORTED, "foreach", "fused", "capturable"}
_KNOWN_KEYS |= {"decoupled_weight_decay", "bias_correction"}
#: The engine's names for them, which checkpoints have.
SAVED_RULES = {
    "Adam": "adamw",
    "Adam8bit": "adam8bit",
    "Sgd": "sgd",
    "Lion": "lion",
    "Muon": "muon",
}


def rule_named(name: Any) -> str:
    if not isinstance(name, str) or name.lower() not in DEFAULTS:
        raise UsageError(f"the rule is {name!r}, but must be one of {', '.join(DEFAULTS)}")
    return name.lower()


def rules_of(optimizer: torch.optim.Optimizer) -> list[str] | None:
    """For each group, the rule whose kernel computes what the optimizer's `step` would.

    None if there is a group with no such rule, so that the optimizer must run itself.
    """
    kind = type(optimizer)
    rule = _CLASSES.get(f"{kind.__module__}.{kind.__qualname__}")
    if rule is None or has_own_step(optimizer) or not set(optimizer.defaults) <= _KNOWN_KEYS:
        return None
    if any(getattr(optimizer, mode, False) for mode in ("adam_w_mode", "adamw_mode")):
        rule = "adamw"
    groups: list[Group] = [
        group | {"rule": "adamw" if group.get("decoupled_weight_decay") else rule}
        for group in optimizer.param_groups
    ]
    try:
        is_decoupled(groups)
        corrects_bias(groups)
        for group in groups:
            numbers_of(group)
    except UsageError:
        return None
    is_in_range = all(
        each.get("eps", 1) >= 1e-37 and each.get("momentum", 0) < 1 for each in groups
    )
    return [group["rule"] for group in groups] if is_in_range else None


def as_in_pytorch(group: Group) -> Group:
    """With the keys that PyTorch's class for the rule has, so that each loads the other's."""
    kinds = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}
    kind = kinds.get(group["rule"])
    usual = kind([{"params": []}]).defaults if kind else {}
    return usual | {key: value for key, value in group.items() if key != "rule"}


def as_groups(params: Iterable[Any]) -> list[Group]:
    """From what an optimizer of PyTorch's takes. The dictionaries stay the same objects."""
    if isinstance(params, torch.Tensor | set | dict):
        raise UsageError("params must be a list of parameters, or of dictionaries")
    given = list(params)
    groups: list[Group] = given if given and isinstance(given[0], dict) else [{"params": given}]
    for group in groups:
        members = (
            [group["params"]] if isinstance(group["params"], torch.Tensor) else group["params"]
        )
        group["params"] = [each[1] if isinstance(each, tuple) else each for each in members]
    return groups


def complete(
    groups: list[Group],
    rule: str,
    given: Group,
    muon: Group,
    is_for_muon: Callable[[nn.Parameter], bool],
) -> list[Group]:
    """Fills in each group's rule and settings.

    If `rule` is Muon, a group that names no rule is split, and AdamW gets what is not for Muon.
    `muon` then has the settings for Muon's part alone.
    """
    result = []
    for group in groups:
        if "rule" in group or rule != "muon":
            group["rule"] = rule_named(group.get("rule", rule))
            result.append(group)
            continue
        for part, takes in (("muon", True), ("adamw", False)):
            own = {
                key: value
                for key, value in group.items()
                if key not in _SETTINGS or key in DEFAULTS[part]
            }
            members = [param for param in group["params"] if is_for_muon(param) == takes]
            if members:
                result.append((muon if takes else {}) | own | {"rule": part, "params": members})
    unused = set(given) - {key for group in result for key in DEFAULTS[group["rule"]]}
    if unused and result:
        raise UsageError(f"{unused.pop()} is given, but no param group has a rule that reads it")
    for index, group in enumerate(result):
        defaults = DEFAULTS[group["rule"]]
        foreign = (
            (set(group) & _SETTINGS)
            - set(defaults)
            - ({"eps"} if group["rule"] == "muon" else set())
        )
        if foreign:
            raise UsageError(
                f"param group {index} sets {foreign.pop()}, which {group['rule']} does not have"
            )
        for key, value in defaults.items():
            group.setdefault(key, given.get(key, value))
        if not 0 <= group["lr"] < math.inf:
            raise UsageError(
                f"param group {index} has lr={group['lr']}, which must be finite and at least 0"
            )
    return result


def is_decoupled(groups: list[Group]) -> bool:
    """Whether Adam's decay shrinks the weight. The engine has one answer for all groups."""
    decaying = {
        group["rule"]
        for group in groups
        if group["rule"].startswith("adam") and group["weight_decay"]
    }
    if "adam" in decaying and len(decaying) > 1:
        raise UsageError(
            "the rule adam, with a weight decay, cannot stand beside adamw or adam8bit"
        )
    return "adam" not in (decaying or {group["rule"] for group in groups})


def corrects_bias(groups: list[Group]) -> bool | None:
    """None unless the groups say, as those of DeepSpeed's classes do."""
    answers = {bool(group["bias_correction"]) for group in groups if "bias_correction" in group}
    if len(answers) > 1:
        raise UsageError("bias_correction must be the same in all param groups")
    return next(iter(answers), None)


def numbers_of(group: Group) -> tuple[Any, ...]:
    """All but the rate, which is passed in each step. A change of these needs `set_group`."""
    for key, off in _UNSUPPORTED.items():
        if group.get(key, off) != off:
            raise UsageError(
                f"a param group has {key}={group[key]}, which shardopt does not support"
            )
    values = [group.get(key) for key in DEFAULTS[group["rule"]] if key != "lr"]
    return (group["rule"], *(tuple(each) if isinstance(each, list) else each for each in values))


def to_native(group: Group) -> _native.ParamGroup:
    rule, decay = group["rule"], float(group["weight_decay"])
    if rule == "sgd":
        return _native.ParamGroup(_native.Rule.sgd(group["momentum"], group["nesterov"]), decay)
    if rule == "muon":
        scale = group["adjust_lr_fn"]
        if scale not in (None, "original", "match_rms_adamw"):
            raise UsageError(
                f"adjust_lr_fn is {scale!r}, but must be 'original' or 'match_rms_adamw'"
            )
        muon = _native.Rule.muon(
            group["momentum"],
            group["nesterov"],
            group["ns_steps"],
            scale == "match_rms_adamw",
            group.get("ns_fp32", False),
        )
        return _native.ParamGroup(muon, decay)
    beta1, beta2 = map(float, group["betas"])
    if rule == "lion":
        return _native.ParamGroup(_native.Rule.lion(), decay, beta1, beta2)
    adam = _native.Rule.adam8bit() if rule == "adam8bit" else _native.Rule.adam()
    return _native.ParamGroup(adam, decay, beta1, beta2, group["eps"])
