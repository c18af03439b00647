"""Constant folding: a node that needs only weights becomes a weight, and its op joins the recipe."""

import math
from collections.abc import Container
from typing import Any

from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import is_aten, is_random, is_tensor, is_weight, value

# Reading a large expanded constant from memory costs more than expanding it again.
_MAX_GROWN_ELEMENTS = 1 << 20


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


def _is_foldable(graph: Graph, node: Node) -> bool:
    if not (is_tensor(node) and all(map(is_weight, node.all_input_nodes))):
        return False
    if is_random(node) or graph.depends_on_data(node):
        return False
    read = sum(value(source).numel() for source in node.all_input_nodes)
    return math.prod(graph.shape(node)) <= max(read, _MAX_GROWN_ELEMENTS)
