"""transformers' `from_pretrained` and `save_pretrained`, for a model that is larger than a rank.

transformers builds a model on the meta device, and then renames, converts and sets one tensor after
another. We shard the empty model in between, and take each tensor as it is set.
"""

import contextlib
import functools
import inspect
import json
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import nn

from shardopt import _buffers, _job, _private
from shardopt._model import owners_of
from shardopt._parameter import param_of
from shardopt._tensor import ShardedTensor
from shardopt._torch_private import own_parameters, plain_tensors


def stand_in(integration: ModuleType) -> None:
    """`HfDeepSpeedConfig` then turns our loading on, and not DeepSpeed's."""
    _private.require(integration.__name__)
    kind = integration.HfDeepSpeedConfig
    construct = kind.__init__

    def __init__(self: Any, config: Any) -> None:
        construct(self, config)
        _job.load_into_shards(self.config, {})

    kind.__init__ = __init__
    vars(integration)["set_hf_deepspeed_config"] = lambda _: None


@functools.cache
def attach(modeling: ModuleType) -> None:
    _private.require(modeling.__name__)
    _private.require("transformers.core_model_loading")
    kind = modeling.PreTrainedModel
    load, finalize, save = (
        kind._load_pretrained_model,
        kind._finalize_model_loading,
        kind.save_pretrained,
    )
    save_file = modeling.safe_save_file

    def load_into_shards(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(load).bind(*args, **kwargs).arguments
        if not _all_load(given["model"], given["load_config"]):
            return load(*args, **kwargs)
        with _into_shards(modeling, given["model"]):
            return load(*args, **kwargs)

    def finalize_shards(model: Any, *args: Any, **kwargs: Any) -> Any:
        owners = owners_of([model])
        result = finalize(model, *args, **kwargs)
        for owner in owners:
            owner.refresh()  # What the files lacked has been replaced.
            owner.take_buffers()
        return result

    @functools.wraps(save)
    def save_pretrained(*args: Any, **kwargs: Any) -> Any:
        with ShardedTensor.only_named():
            return save(*args, **kwargs)

    def save_shard(tensors: dict[str, torch.Tensor], path: str, metadata: Any = None) -> None:
        is_sharded = any(isinstance(each, ShardedTensor) for each in tensors.values())
        (write_safetensors if is_sharded else save_file)(tensors, path, metadata)

    kind._load_pretrained_model = staticmethod(load_into_shards)
    kind._finalize_model_loading = staticmethod(finalize_shards)
    kind.save_pretrained = save_pretrained
    vars(modeling)["safe_save_file"] = save_shard


def _all_load(model: Any, config: Any) -> bool:
    """A model that is quantized, placed by the script or loaded by some ranks alone stays whole."""
    params = list(model.parameters())
    if _job.loading is None or not params or not all(each.is_meta for each in params):
        return False
    name = config.pretrained_model_name_or_path
    subject = f"{type(model).__name__} {name}"
    if config.hf_quantizer or config.device_map or config.device_mesh:
        cause = "it is quantized, or has a device_map"
    elif not _job.ranks().meet("from_pretrained", subject, _job.patience_for(model)):
        cause = "not all ranks load it together"
    else:
        return True
    _job.say(f"{subject} is loaded whole, since {cause}")
    return False


@contextlib.contextmanager
def _into_shards(modeling: ModuleType, model: nn.Module) -> Iterator[None]:
    from transformers import core_model_loading

    assert _job.loading is not None
    sharded = _job.shard_without_optimizer(model, _job.loading, None, is_trained=False)
    set_whole, safe_open = core_model_loading.set_param_for_module, modeling.safe_open

    def set_param(
        model: nn.Module, name: str, value: torch.Tensor, info: Any, *args: Any, **kwargs: Any
    ) -> None:
        path, _, leaf = name.rpartition(".")
        tensor = own_parameters(model.get_submodule(path)).get(leaf)
        param = param_of(tensor)
        # A second name of a tied weight stays whole, until transformers has compared the two.
        if param is None or value.shape != param.shape or param.engine.native.is_set(param.index):
            set_whole(model, name, value, info, *args, **kwargs)
            return
        with plain_tensors():
            param.weight.assign(value)
        tensor._is_hf_initialized = True  # type: ignore[union-attr]
        info.missing_keys.discard(name)

    def open_unmapped(*args: Any, **kwargs: Any) -> Any:
        """A rank would hold each page of a mapped file that it has read."""
        return safe_open(*args, **kwargs | ({"backend": "pread"} if "backend" in kwargs else {}))

    with (
        mock.patch.object(core_model_loading, "set_param_for_module", set_param),
        mock.patch.object(modeling, "safe_open", open_unmapped),
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # It would read all ahead.
    ):
        yield
    # What the files lacked is transformers' to make or to tie, and it expects that on meta.
    empty = {
        each: nn.Parameter(torch.empty_like(each, device="meta"), each.requires_grad)
        for each, param in sharded.by_tensor.items()
        if not sharded.engine.native.is_set(param.index)
    }
    for own in map(own_parameters, model.modules()):
        own.update({name: empty[each] for name, each in own.items() if each in empty})


def write_safetensors(tensors: dict[str, torch.Tensor], path: str, metadata: Any) -> None:
    """One tensor at a time. The library's own writer needs all at once."""
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    header, end = {"__metadata__": metadata or {}}, 0
    for name in names:
        tensor, start = tensors[name], end
        end += tensor.numel() * tensor.element_size()
        dtype = _buffers.NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    partial = Path(path).with_name(f".{Path(path).name}.partial")
    try:
        with partial.open("wb") as file, plain_tensors():
            file.write(len(text).to_bytes(8, "little") + text)
            for tensor in map(tensors.__getitem__, names):
                whole = tensor.whole(copy=False) if isinstance(tensor, ShardedTensor) else tensor
                file.write(whole.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
