"""Saves a copy of the gradient of an embedding that is tied to the output layer.

Autograd adds a weight's second gradient to its first in place, unless the first is a view. That of
a `Linear` is the transpose of a product, so the sum would be a third tensor of that size.
"""

from typing import Any

import torch

from shardopt._torch_private import leaf_of

#: From a `Linear`'s output: the reshaping, the product, and the transpose.
_DEPTH = 3


def sum_in_place(weight: torch.Tensor, output: torch.Tensor) -> None:
    """`output` is that of `linear` with this weight. No value changes."""
    nodes = [output.grad_fn]
    for _ in range(_DEPTH):
        edges = [(node, each) for node in nodes if node for each, _ in node.next_functions]
        for node, target in edges:
            if leaf_of(target) is weight:
                node.register_hook(_detached)
        nodes = [target for _, target in edges]


def _detached(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...] | None:
    if torch.is_grad_enabled():  # With create_graph, they are part of a graph.
        return None
    return tuple(each if each is None else each.detach() for each in gradients)
