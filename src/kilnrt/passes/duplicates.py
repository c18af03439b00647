"""Computes a repeated expression once."""

from collections import defaultdict
from typing import Any

from torch import fx

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import is_aten, is_random
from kilnrt.ir.origins import origins


def merge_duplicates(graph: Graph) -> None:
    seen: dict[Any, fx.Node] = {}
    merged: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in graph.calls():
        graph.skip_stand_ins(node)
        if is_aten(node) and not is_random(node):
            # By repr, which tells 1 from 1.0 and 0.0 from -0.0. A node's repr is its unique name.
            first = seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if first is not node:
                merged[first].append(node)
                graph.replace(node, first)
    for first, others in merged.items():
        first.meta["origins"] = origins(first, *others)
