"""Finds what tensor parallelism has cut, and the ranks over which that can be sharded."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from shardopt import _launch, _native
from shardopt._engine import all_values
from shardopt._native import UsageError
from shardopt._parameter import KEY
from shardopt._torch_private import is_dtensor, local_of


class Slice(NamedTuple):
    """As in C++: what this rank has of one dimension."""

    dimension: int
    first: int
    whole: int


_KEY = f"{KEY}_slice"


def is_on_mesh(tensor: torch.Tensor) -> bool:
    """Whether it is a `DTensor` that `split` has met."""
    return _KEY in vars(tensor)


def slice_of(tensor: torch.Tensor) -> Slice | None:
    """None unless the ranks of a mesh hold different parts of it."""
    return vars(tensor).get(_KEY)


def split(
    roots: Iterable[nn.Module], host: _native.Ranks, group: dist.ProcessGroup | None, timeout: float
) -> tuple[_native.Ranks, _native.Ranks | None]:
    """Collective. The ranks that hold the same slices, and those that hold the other ones."""
    tensors: dict[str, Any] = {
        name: each for root in roots for name, each in root.named_parameters() if is_dtensor(each)
    }
    if not tensors:
        return host, None
    mesh = next(iter(tensors.values())).device_mesh
    with _launch.together(host, "shard"):
        found = {tensor: _find_slice(name, tensor, mesh) for name, tensor in tensors.items()}
        members = set(dist.get_process_group_ranks(group)) if group else set()
        if len(members & set(mesh.mesh.tolist())) > 1:
            raise UsageError(
                "group has several ranks of the DTensors' mesh. Give the group of the mesh's other "
                "dimension, or none"
            )
    for tensor, cut in found.items():
        vars(tensor)[_KEY] = cut
    if mesh.size() == 1:
        return host, None
    if group is None:
        places = all_values(
            host, "shard", "mesh", torch.tensor(mesh.get_local_rank(), device="cpu")
        )
        host = _launch.host_ranks(_group_of_place(dist.group.WORLD, *places.tolist()), timeout)
    return host, _launch.host_ranks(mesh.get_group(), timeout)


@functools.cache  # Optimizers share it, so that their calls are compared.
def _group_of_place(world: Any, *places: int) -> Any:
    """Collective. The ranks that have this one's place in their mesh."""
    rows = [[rank for rank, each in enumerate(places) if each == at] for at in sorted(set(places))]
    return dist.new_subgroups_by_enumeration(rows)[0]


def _find_slice(name: str, tensor: Any, mesh: Any) -> Slice | None:
    from torch.distributed.tensor import Replicate, Shard

    placement = tensor.placements[0]
    if mesh.ndim > 1 or tensor.device_mesh != mesh or type(placement) not in (Shard, Replicate):
        raise UsageError(
            f"'{name}' has {tensor.placements} on {tensor.device_mesh}, but all DTensors must be "
            "Shard or Replicate on one mesh of one dimension. Leave out fully_shard"
        )
    if local_of(tensor).numel() == 0:
        raise UsageError(f"'{name}' is too small for its mesh, and a rank has none of it")
    if placement.is_replicate():
        return None
    whole = tensor.shape[placement.dim]
    return Slice(placement.dim, mesh.get_local_rank() * -(-whole // mesh.size()), whole)
