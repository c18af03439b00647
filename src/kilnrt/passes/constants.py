"""Constant folding: a node that needs only weights becomes a weight, and its op joins the recipe."""

import math
from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import ancestors, apply, descendants, is_aten, is_random, is_tensor, is_weight, value

# Reading a large expanded constant from memory costs more than expanding it again.
MAX_GROWN_ELEMENTS = 1 << 20


def fold_constants(graph: Graph, also: Container[Any] = ()) -> None:
    """ATen's ops fold, and those in `also`."""
    for node in graph.calls():
        graph.skip_stand_ins(node)
        if (is_aten(node) or node.target in also) and _is_foldable(graph, node):
            name = graph.weights.derive(node, {source: str(source.target) for source in node.all_input_nodes})
            with graph.before(node):
                weight = graph.fx.get_attr(name)
            weight.meta["val"] = value(node)
            graph.replace(node, weight)


def varying_nodes(graph: Graph) -> set[Node]:
    """Those whose value the inputs or a state dict can change."""

    def varies(node: Node) -> bool:
        return graph.weights.is_trained(str(node.target)) if is_weight(node) else not is_aten(node) or is_random(node)

    return descendants(graph.fx.nodes, varies)


def constant_value(graph: Graph, node: Node) -> torch.Tensor:
    """Of a node that does not vary."""
    results: dict[Node, Any] = {}
    for step in ancestors([node]):
        known = is_weight(step)
        results[step] = graph.weights.evaluate(str(step.target)) if known else apply(step, results.__getitem__)
    return results[node]


def _is_foldable(graph: Graph, node: Node) -> bool:
    if not (is_tensor(node) and all(map(is_weight, node.all_input_nodes))):
        return False
    if is_random(node) or graph.depends_on_data(node):
        return False
    read = sum(value(source).numel() for source in node.all_input_nodes)
    return math.prod(graph.shape(node)) <= max(read, MAX_GROWN_ELEMENTS)
