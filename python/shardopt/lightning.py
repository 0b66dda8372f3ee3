"""A strategy for Lightning.

lightning.Trainer(strategy=shardopt.lightning.Strategy(stage=3))
"""

import importlib.util
import sys

from shardopt._lightning import strategy_of

_uses_old_name = "lightning" not in sys.modules and (
    "pytorch_lightning" in sys.modules or importlib.util.find_spec("lightning") is None
)
Strategy = strategy_of("pytorch_lightning" if _uses_old_name else "lightning.pytorch")
