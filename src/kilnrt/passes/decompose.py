"""Decomposes a node that a back end refuses, where the back end takes all of the pieces."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import fx
from torch.fx import Node

from kilnrt import torch_private
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import ancestors, apply, is_aten, is_computed, is_random, is_tensor, substituted, value
from kilnrt.passes.canonical import canonicalize
from kilnrt.passes.constants import fold_constants

# An unrolled RNN makes hundreds of nodes, and builds and runs slower than the library's one op.
_MAX_PIECES = 100


def decompose_refused(graph: Graph, is_refused: Callable[[Node], bool], is_kept: Callable[[Node], bool]) -> None:
    candidates = [node for node in graph.calls() if is_aten(node) and not is_kept(node) and is_refused(node)]
    for node in candidates:
        if node.users and not is_random(node) and not any(map(graph.depends_on_data, (node, *node.all_input_nodes))):
            _decompose(graph, node, is_refused)
    if candidates:
        graph.prune()
        fold_constants(graph)
        graph.prune()


def _decompose(graph: Graph, node: Node, is_refused: Callable[[Node], bool]) -> None:
    pieces = _trace(graph, node)
    if pieces is None:
        return
    existing = set(node.all_input_nodes)
    copies = dict(zip(pieces.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    with graph.before(node):
        for piece in pieces.nodes:
            if piece.op == "call_function":
                args, kwargs = substituted(piece, copies.__getitem__)
                copies[piece] = graph.call(piece.target, *args, like=piece, **kwargs)
        results = fx.map_arg(pieces.output_node().args[0], copies.__getitem__)
        holder = graph.fx.call_function(tuple, (results,))  # Follows the results through the rewrites.
    canonicalize(graph, [copy for copy in copies.values() if copy not in existing])
    results = holder.args[0]
    new = ancestors(holder.all_input_nodes, stop=existing.__contains__)
    graph.fx.erase_node(holder)
    if any(is_computed(piece) and piece not in existing and is_refused(piece) for piece in new):
        return
    if is_tensor(node):
        node.replace_all_uses_with(results)  # type: ignore[arg-type]
    else:
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index,arg-type]


def _trace(graph: Graph, node: Node) -> fx.Graph | None:
    def call(*values: Any) -> Any:
        return apply(node, dict(zip(sources, values, strict=True)).__getitem__)

    sources = node.all_input_nodes
    try:
        pieces = torch_private.trace(call, [value(source) for source in sources], graph.mode, _table())
    except Exception:  # torch has no decomposition for these arguments, so the node stays refused.
        return None
    usable = len(pieces.nodes) <= _MAX_PIECES and not pieces.find_nodes(op="get_attr")
    return pieces if usable else None


@cache
def _table() -> dict[Any, Any]:
    return torch_private.core_decompositions()
