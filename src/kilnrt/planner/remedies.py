"""The changes to a plan's graph that can cure a back end's fault, the cheapest at run time first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.base import NO_TF32
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import ancestors, aten, is_aten, is_computed, is_op, is_tensor, tensors, value
from kilnrt.passes.constants import fold_constants
from kilnrt.planner.measured import DECIDES_SIZE
from kilnrt.planner.partition import BARRED, EXPOSED
from kilnrt.planner.probe import operations, with_results

_NARROW = (torch.float16, torch.bfloat16)
_PRODUCTS = (aten.convolution.default, aten.linear.default, aten.matmul.default, aten.bmm.default)


def break_fusion(graph: Graph, nodes: Sequence[Node]) -> list[Node]:
    """A value that must be stored cannot be fused away. Like `raise_precision`, returns what takes the nodes' place."""
    for node in filter(is_tensor, with_results(nodes)):
        node.meta[EXPOSED] = True
    return list(nodes)


def can_raise_precision(nodes: Sequence[Node]) -> bool:
    is_narrow = any(t.dtype in _NARROW for node in nodes for n in (node, *node.all_input_nodes) for t in tensors(n))
    return is_narrow and all(is_aten(node) and node.target is not aten.view.dtype for node in nodes)


def raise_precision(graph: Graph, nodes: Sequence[Node]) -> list[Node]:
    """The nodes compute in FP32. Their neighbours see the types that they saw before."""
    group, earlier = with_results(nodes), set(graph.fx.nodes)
    types = {node: value(node).dtype for node in filter(is_tensor, group)}
    for node in group:
        with graph.before(node):
            for source in node.all_input_nodes:
                if is_tensor(source) and value(source).dtype in _NARROW:
                    node.replace_input_with(source, graph.cast(source, torch.float32))
        if node.kwargs.get("dtype") in _NARROW:
            node.update_kwarg("dtype", torch.float32)
        graph.infer(node)
    for node, dtype in types.items():
        readers = [user for user in node.users if user not in group]
        if readers and value(node).dtype != dtype:
            with graph.before(min(readers), node):
                narrowed = graph.cast(node, dtype)
            narrowed.meta["origins"] = node.meta["origins"]
            for reader in readers:
                reader.replace_input_with(node, narrowed)
    fold_constants(graph)
    graph.prune()
    return operations(n for n in filter(is_computed, graph.fx.nodes) if n in group or n not in earlier)


def rounded_before_sizes(graph: Graph, *ops: Any) -> list[Node]:
    """The products that may be in TF32 and that a size depends on: any size, or one that these `ops` give.

    There, the least rounding can change a shape.
    """

    def decides(node: Node) -> bool:
        if isinstance(value(node), torch.SymFloat | torch.SymBool):
            return False
        is_first = graph.depends_on_data(node) and not any(map(graph.depends_on_data, node.all_input_nodes))
        return is_first or DECIDES_SIZE in node.meta

    return tf32_products(ancestors(filter(decides, graph.calls(*ops))))


def tf32_products(nodes: Sequence[Node]) -> list[Node]:
    return [n for n in nodes if is_op(n, *_PRODUCTS) and value(n).dtype == torch.float32 and NO_TF32 not in n.meta]


def forbid_tf32(nodes: Sequence[Node]) -> None:
    for node in nodes:
        node.meta[NO_TF32] = True


def bar(nodes: Sequence[Node], backend: str, reason: str) -> None:
    """The nodes go to the plan's next back end, or to PyTorch."""
    for node in nodes:
        node.meta[BARRED] = node.meta.get(BARRED, {}) | {backend: reason}
