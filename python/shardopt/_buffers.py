"""A model's buffers, such as running means. Each rank has a whole copy, and files carry them."""

import io
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardopt import _native
from shardopt._engine import all_values, checksum
from shardopt._torch_private import (
    has_own_memory,
    is_persistent,
    own_buffers,
    own_parameters,
    version,
)
from shardopt._units import is_shardable, walk

#: By name: the type as safetensors names it, the shape, the bytes, and whether it is a parameter.
Stored = dict[str, tuple[str, list[int], bytes, bool]]

_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
NAMES = {dtype: name for name, dtype in _TYPES.items()}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def pack(buffer: torch.Tensor) -> tuple[str, list[int], bytes, bool]:
    """Floats are fp32, so that a model that was cast can resume too."""
    dense = torch.view_as_real(buffer.resolve_conj()) if buffer.is_complex() else buffer
    dtype = torch.float32 if dense.dtype in _FLOATS else dense.dtype
    data = bytearray(dense.numel() * dtype.itemsize)
    if data:
        torch.frombuffer(data, dtype=dtype).copy_(dense.detach().flatten())
    return NAMES[dtype], list(dense.shape), bytes(data), isinstance(buffer, nn.Parameter)


class Buffers:
    """With the parameters that cannot be sharded, which files carry in the same way."""

    def __init__(self, roots: dict[str, nn.Module], ranks: _native.Ranks) -> None:
        self._roots = roots
        self._ranks = ranks
        #: Those that were on the meta device, and have no values yet.
        self.unset: set[str] = set()

    def _all(self, with_params: bool = True) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
        for prefix, module in walk(self._roots):
            for name, buffer in list(own_buffers(module).items()):
                if buffer is not None:
                    yield prefix + name, module, name, buffer
            for name, param in list(own_parameters(module).items()) if with_params else ():
                if param is not None and not is_shardable(param) and has_own_memory(param):
                    yield prefix + name, module, name, param

    def materialize(self) -> None:
        """Gives memory to those on the meta device. A transformers model can then compute some."""
        lost: dict[str, tuple[nn.Module, str]] = {}
        for path, module, name, buffer in self._all():
            if buffer.is_meta:
                zeros = torch.zeros_like(buffer, device="cpu")
                is_param = isinstance(buffer, nn.Parameter)
                setattr(module, name, nn.Parameter(zeros, False) if is_param else zeros)
                lost[path] = (module, name)
        given = {path: getattr(*place) for path, place in lost.items()}
        modules = {module for module, name in lost.values() if not is_persistent(module, name)}
        model: Any
        for _, model in walk(self._roots):
            if hasattr(model, "_init_weights") and hasattr(model, "config"):
                for module in modules & set(model.modules()):
                    if all(param.is_meta for param in module.parameters()):
                        model._init_weights(module)
        for path, place in lost.items():
            buffer = getattr(*place)
            if buffer.numel() > 0 and buffer is given[path] and version(buffer) == 0:
                self.unset.add(path)

    def move_to(self, device: torch.device) -> None:
        for _, _, _, buffer in self._all():
            buffer.data = buffer.to(device)

    def follow_rank_0(self, with_params: bool = False) -> None:
        """Collective. Only a checksum travels unless they differ."""
        if self._ranks.size == 1:
            return
        buffers = {
            path: buffer.detach()
            for path, _, _, buffer in self._all(with_params)
            if buffer.layout is torch.strided and has_own_memory(buffer)
        }
        # A rank may have made a cache that the others lack, so even one with none takes part.
        small = [each for each in buffers.values() if 0 < each.numel() <= 1 << 16]
        large = [each for each in buffers.values() if each.numel() > 1 << 16]
        packed = [
            each.resolve_conj().flatten().contiguous().view(torch.uint8).to(small[0].device)
            for each in small
        ]
        mine = hash(tuple(map(checksum, [torch.cat(packed), *large] if packed else large)))
        if (
            len(all_values(self._ranks, "buffers", "", torch.tensor(mine, device="cpu")).unique())
            == 1
        ):
            return
        file = io.BytesIO()
        is_root = self._ranks.rank == 0
        torch.save(
            {path: each for path, each in buffers.items() if is_root and path not in self.unset},
            file,
        )
        data = self._ranks.broadcast("buffers", file.getvalue())
        for path, given in torch.load(io.BytesIO(data), "cpu", weights_only=True).items():
            if not is_root and path in buffers and buffers[path].shape == given.shape:
                if 0 not in buffers[path].stride():  # An expanded one cannot be written.
                    buffers[path].data.copy_(given)  # A pass that saved it can still go backward.
                self.unset.discard(path)

    def is_empty(self) -> bool:
        return not any(own_buffers(module) for _, module in walk(self._roots))

    def read(self) -> Stored:
        return {
            path: pack(buffer)
            for path, module, name, buffer in self._all()
            if is_persistent(module, name) and buffer.layout is torch.strided
        }

    def write(self, stored: Stored) -> None:
        tensors = {}
        for path, (dtype, shape, data, _) in stored.items():
            if data:
                tensors[path] = torch.frombuffer(bytearray(data), dtype=_TYPES[dtype]).view(shape)
        for path, _, _, buffer in self._all():
            if (given := tensors.get(path)) is not None:
                if buffer.is_complex() and not given.is_complex():
                    given = torch.view_as_complex(given.double())
                buffer.data = given.to(buffer.device, buffer.dtype, copy=True)
                self.unset.discard(path)

    def extra_states(self) -> dict[str, Any]:
        return {
            prefix: module.get_extra_state()
            for prefix, module in walk(self._roots)
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def set_extra_states(self, states: dict[str, Any]) -> None:
        for prefix, module in walk(self._roots):
            if prefix in states and type(module).set_extra_state is not nn.Module.set_extra_state:
                module.set_extra_state(states[prefix])
