"""The names of other libraries that we use, override or replace, and that are not public.

Each integration checks them when it is imported. PyTorch's are in `_torch_private`.
"""

import importlib.metadata
import pkgutil
import re
import sys
from typing import Any

#: The first version that works, and the first that has not been tried.
_VERSIONS = {
    "accelerate": ((1, 13), (2, 0)),
    "transformers": ((5, 3), (6, 0)),
    "lightning": ((2, 5), (3, 0)),
    "pytorch_lightning": ((2, 5), (3, 0)),
}
#: By module. A name with a dot is a member of a class, or an attribute that its constructor sets.
_NAMES = {
    "accelerate.commands.launch": "_validate_launch_command multi_gpu_launcher simple_launcher",
    "accelerate.state": "PartialState._shared_state AcceleratorState._mixed_precision",
    "accelerate.accelerator": "Accelerator._models Accelerator._optimizers Accelerator._schedulers",
    "accelerate.optimizer": "AcceleratedOptimizer._is_overflow",
    "transformers.trainer": """Accelerator Trainer._prepare_for_training
        Trainer._move_model_to_device Trainer._save_optimizer_and_scheduler
        Trainer._load_optimizer_and_scheduler Trainer._load_from_checkpoint
        Trainer._load_best_model""",
    "transformers.modeling_utils": """safe_open safe_save_file
        PreTrainedModel._load_pretrained_model PreTrainedModel._finalize_model_loading""",
    "transformers.core_model_loading": "set_param_for_module",
    "transformers.integrations.deepspeed": "set_hf_deepspeed_config",
    "lightning.pytorch.strategies": """DDPStrategy._timeout DDPStrategy._layer_sync
        DDPStrategy._configure_launcher""",
}


def require(module: str) -> None:
    """Raises ImportError unless that module has the names. It may be half imported."""
    library = module.partition(".")[0]
    version = importlib.metadata.version(library)
    first, last = _VERSIONS[library]
    known = f"shardopt works with {library} from {first[0]}.{first[1]} and below {last[0]}"
    if not first <= tuple(map(int, re.findall(r"\d+", version)[:2])) < last:
        raise ImportError(f"{known}, and this is {version}")
    found = sys.modules.get(module) or pkgutil.resolve_name(module)
    for name in _NAMES[module.replace("pytorch_lightning", "lightning.pytorch")].split():
        owner, _, member = name.rpartition(".")
        if not _has(getattr(found, owner, None) if owner else found, member):
            raise ImportError(f"{known}, but {version} lacks {module}.{name}")


def _has(owner: Any, member: str) -> bool:
    constructors = [vars(each).get("__init__") for each in getattr(owner, "__mro__", ())]
    codes = [each.__code__ for each in constructors if hasattr(each, "__code__")]
    return hasattr(owner, member) or any(member in code.co_names for code in codes)
