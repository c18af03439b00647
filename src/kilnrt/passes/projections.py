"""Merges linear layers that read the same input, such as attention's three, into one product."""

from collections import defaultdict
from typing import Any

from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, is_weight, value
from kilnrt.passes.selection import Selector


def merge_projections(graph: Graph, keep: Selector) -> None:
    siblings: dict[Any, list[Any]] = defaultdict(list)
    for node in graph.calls(aten.linear.default):
        weight: Any = node.args[1]
        own_weights = all(is_weight(w) and len(w.users) == 1 for w in node.all_input_nodes[1:])
        # A ragged width would misalign every slice after it.
        if own_weights and value(weight).ndim == 2 and value(weight).shape[0] % 8 == 0 and not keep(node):
            siblings[node.args[0]].append(node)
    for group in siblings.values():
        if len(group) > 1:
            _merge(graph, group)


def _merge(graph: Graph, group: list[Any]) -> None:
    first = group[0]
    for node in group:
        for weight in node.all_input_nodes[1:]:
            first.prepend(weight)
    with graph.before(*group):
        weight = graph.call(aten.cat.default, [node.args[1] for node in group], 0)
        biased = any(node.args[2] is not None for node in group)
        bias = graph.call(aten.cat.default, [_bias(graph, node) for node in group], 0) if biased else None
        merged = graph.call(aten.linear.default, first.args[0], weight, bias)
    start = 0
    for node in group:
        end = start + value(node).shape[-1]
        with graph.before(node):
            graph.replace(node, graph.call(aten.slice.Tensor, merged, -1, start, end, 1, like=node))
        start = end


def _bias(graph: Graph, node: Any) -> Node:
    like = value(node)
    return node.args[2] or graph.call(aten.zeros.default, [like.shape[-1]], dtype=like.dtype, device=like.device)
