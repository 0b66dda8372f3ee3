"""Shows `torch.distributed.checkpoint` the part of a tensor that this rank holds.

That is a run of its flat elements, and the checkpoint's chunks are boxes. So a run is cut into the
rest of a row, whole rows, and the start of a row, and likewise within those.
"""

import math
from collections.abc import Iterator

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from shardopt._native import UsageError
from shardopt._tensor import ShardedTensor
from shardopt._torch_private import plain_tensors

Box = tuple[tuple[int, ...], tuple[int, ...]]


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """The offsets and sizes of those that make up these flat elements, in their order."""
    if not shape and start < stop:
        yield (), ()
    row = math.prod(shape[1:])
    while shape and start < stop:
        index, within = divmod(start, row)
        if within == 0 and (rows := (stop - start) // row):
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(row, within + stop - start)
            for offsets, sizes in boxes(shape[1:], within, end):
                yield (index, *offsets), (1, *sizes)
            start += end - within


def _chunks(tensor: ShardedTensor) -> list[ChunkStorageMetadata]:
    if not tensor.is_dense:
        raise UsageError(
            f"torch.distributed.checkpoint got a view of '{tensor.source.name}'. Clone it"
        )
    own = tensor.source.partition.own
    dimension, first, _ = tensor.source.cut or (0, 0, 0)
    return [
        ChunkStorageMetadata(
            torch.Size(each + first * (axis == dimension) for axis, each in enumerate(offsets)),
            torch.Size(sizes),
        )
        for offsets, sizes in boxes(tuple(tensor.shape), own.start, own.stop)
    ]


def write_items(tensor: ShardedTensor, name: str, shape: torch.Size) -> list[WriteItem]:
    """Collective. It waits for the last update, which the threads that write must not."""
    with plain_tensors():
        tensor.source.take_exposed()
        tensor.source.commit()
        tensor.source.local()
    return [
        WriteItem(
            MetadataIndex(name, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, TensorProperties(tensor.dtype), shape),
        )
        for chunk in _chunks(tensor)
    ]


def chunks_to_load(tensor: ShardedTensor) -> list[ChunkStorageMetadata]:
    """Collective."""
    chunks = _chunks(tensor)
    with plain_tensors():
        tensor.source.stage()
    return chunks


def chunk_at(tensor: ShardedTensor, offsets: torch.Size) -> torch.Tensor:
    source, chunks = tensor.source, _chunks(tensor)
    with plain_tensors():
        local = source.engine.staged[source] if source in source.engine.staged else source.local()
        parts: list[torch.Tensor] = local.split([chunk.sizes.numel() for chunk in chunks])
        return next(
            part.view(chunk.sizes)
            for part, chunk in zip(parts, chunks, strict=True)
            if chunk.offsets == offsets
        )
