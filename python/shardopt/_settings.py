"""Decides an optimizer's settings, from the caller's arguments and a config."""

import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardopt import _groups, _native
from shardopt._native import UsageError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

AUTOCAST = {
    "fp32": None,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "bf16-lean": torch.bfloat16,
}
_USUAL: dict[str, Any] = {
    "stage": 2,
    "precision": "fp32",
    "offload": "none",
    "accumulation_steps": 1,
}
#: They go into the engine's options as they are.
_PLAIN_OPTIONS = ("keep_gathered", "offload_path", "offload_ratio", "gather")


class Found(NamedTuple):
    value: Any
    #: Whether a file spells it out.
    is_written: bool
    source: str


@dataclass
class Settings:
    stage: int
    precision: str
    offload: str
    rule: str
    #: The defaults of the param groups, and those of Muon's alone.
    numbers: _groups.Group
    muon: _groups.Group = field(default_factory=dict)
    options: _native.Options = field(default_factory=_native.Options)
    config: _native.Config | None = None

    @property
    def autocast(self) -> torch.dtype | None:
        return AUTOCAST[self.precision]

    def written(self, name: str) -> tuple[Any, str] | None:
        """The value and the place of a setting that the config file spells out."""
        value, is_written, source = (
            self.config.settings().get(name, (None, False, ""))
            if self.config
            else (None, False, "")
        )
        return (value, source) if is_written else None


def read_config(
    source: ConfigSource, overrides: dict[str, Any], fallbacks: dict[str, Any], ranks: int
) -> _native.Config:
    def flat(values: dict[str, Any]) -> dict[str, Any]:
        values = {key: value for key, value in values.items() if value is not None}
        return values | dict(zip(("beta1", "beta2"), values.get("betas", ()), strict=False))

    if not isinstance(source, Mapping):
        return _native.Config(source, "", flat(overrides), flat(fallbacks), ranks)
    # accelerate makes this one infinite, which JSON cannot say.
    text = json.dumps({k: v for k, v in source.items() if k != "steps_per_print"}, indent=1)
    return _native.Config("config", text, flat(overrides), flat(fallbacks), ranks)


def found_in(
    source: ConfigSource, given: dict[str, Any], fallbacks: dict[str, Any], ranks: int
) -> dict[str, Found]:
    """The settings that have a value."""
    settings = read_config(source, given, fallbacks, ranks).settings()
    return {name: Found(*each) for name, each in settings.items()}


def decide(
    given: dict[str, Any], config: ConfigSource | None, fallbacks: dict[str, Any], ranks: int
) -> Settings:
    """`given` wins over the config, and `fallbacks` fill its "auto"."""
    given = {key: value for key, value in given.items() if value is not None}
    if "offload_path" in given:
        given["offload_path"] = os.fspath(given["offload_path"])
    settings = _decide(given, config, fallbacks, ranks)
    fill(settings.options, "shard", {key: given[key] for key in _PLAIN_OPTIONS if key in given})
    return settings


def _decide(
    given: dict[str, Any], config: ConfigSource | None, fallbacks: dict[str, Any], ranks: int
) -> Settings:
    for name in given.keys() & {"offload", "precision"}:
        given[name] = str(given[name]).replace("_", "-")
    if not isinstance(given.get("shard_size", 0), int):
        raise UsageError(f"shard_size is {given['shard_size']!r}, but must be a whole number")
    rule = _groups.rule_named(given["rule"]) if "rule" in given else None
    numbers: _groups.Group = {
        key: given[key]
        for key in ("lr", "betas", "eps", "weight_decay", "momentum", "nesterov")
        if key in given
    }
    if config is None:
        values = (
            _USUAL | {key: value for key, value in fallbacks.items() if value is not None} | given
        )
        settings = Settings(
            values["stage"], values["precision"], values["offload"], rule or "adamw", numbers
        )
        settings.options.max_grad_norm = values.get("max_grad_norm", 0)
        settings.options.accumulation_steps = values["accumulation_steps"]
        settings.options.shard_size = values.get("shard_size", 0)
        return settings

    usual = _USUAL | _groups.DEFAULTS["adamw"] | {"max_grad_norm": None}
    read = read_config(
        config,
        given,
        usual | {key: value for key, value in fallbacks.items() if value is not None},
        ranks,
    )
    for warning in read.warnings:
        warnings.warn(f"shardopt: {warning}", stacklevel=5)
    values = {name: value for name, (value, _, _) in read.settings().items()}
    try:
        options = read.options()
    except UsageError as error:
        raise UsageError(str(error).replace("Give it to read_config", "Pass it")) from None
    rule = rule or values.get("rule", "adamw" if options.adam.decoupled else "adam").lower()
    if "beta1" in values:
        values["betas"] = (values["beta1"], values["beta2"])
    keys = set(_groups.DEFAULTS[rule]) | set(_groups.DEFAULTS["adamw"] if rule == "muon" else ())
    numbers = {key: values[key] for key in keys & set(values)} | numbers
    muon = {"lr": values["muon_lr"]} if "muon_lr" in values else {}
    if values.get("lean"):
        values["precision"] = "bf16-lean"
    return Settings(
        values["stage"], values["precision"], values["offload"], rule, numbers, muon, options, read
    )


def fill(target: Any, name: str, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if key.startswith("_") or not hasattr(target, key):
            known = ", ".join(each for each in dir(target) if not each.startswith("_"))
            raise UsageError(f"{name} has no setting '{key}'. It has {known}")
        setattr(target, key, value)
