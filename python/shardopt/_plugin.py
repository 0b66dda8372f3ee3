"""`accelerator.state.deepspeed_plugin`, through which scripts read and change their config."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from accelerate.state import AcceleratorState
from accelerate.utils import DeepSpeedPlugin

from shardopt import _job
from shardopt._settings import ConfigSource

_KEY = "shardopt_plugin"
_original = AcceleratorState.deepspeed_plugin.fget
# The original has a plugin only in DeepSpeed's mode, where it refuses much that DDP's allows.
AcceleratorState.deepspeed_plugin = property(
    lambda state: vars(state)[_KEY].get(state) if _KEY in vars(state) else _original(state)
)


class Plugin:
    """It makes accelerate's own only if the script asks, since that reads fewer files than ours."""

    def __init__(self, source: ConfigSource | None, given: DeepSpeedPlugin | None) -> None:
        self._source = source if given is None else given.deepspeed_config
        self._made, self._is_shown = given, False
        self._at_first: dict[str, Any] | None = None
        self.allows_init = given is None or bool(given.zero3_init_flag)

    @property
    def config(self) -> ConfigSource | None:
        now = self._made.deepspeed_config if self._made is not None else None
        return now if self._at_first is not None and now != self._at_first else self._source

    def show(self, state: AcceleratorState) -> None:
        vars(state)[_KEY] = self

    @staticmethod
    def hide(state: AcceleratorState) -> None:
        vars(state).pop(_KEY, None)

    def get(self, state: AcceleratorState) -> DeepSpeedPlugin | None:
        if not self._is_shown:
            self._made = self._made or _plugin_of(self._source)
            self._is_shown = True
            if self._made is not None:
                self._made.set_mixed_precision(state.mixed_precision)
                self._made.zero3_init_context_manager = lambda enable=False: _job.loading_as(
                    self.config if enable else None
                )
                self._at_first = copy.deepcopy(self._made.deepspeed_config)
        return self._made


def _plugin_of(source: ConfigSource | None) -> DeepSpeedPlugin | None:
    if source is None:
        return None
    if isinstance(source, Mapping):
        folder, config = Path(), copy.deepcopy(dict(source))
    else:
        path = Path(source)
        read = json.loads if path.suffix == ".json" else yaml.safe_load
        folder, config = path.parent, read(path.read_bytes())
    if "distributed_type" not in config:
        return DeepSpeedPlugin(hf_ds_config={"zero_optimization": {"stage": 0}} | config)
    if config["distributed_type"] != "DEEPSPEED":
        return None
    section = config.get("deepspeed_config", {})
    if file := section.get("deepspeed_config_file"):
        return _plugin_of(file if Path(file).exists() else folder / file)
    known = section.keys() & DeepSpeedPlugin.__dataclass_fields__.keys()
    numbers = {"zero_stage": int, "gradient_clipping": float}
    values = {key: section[key] for key in known if section[key] != "auto"}
    return DeepSpeedPlugin(**{k: numbers[k](v) if k in numbers else v for k, v in values.items()})
