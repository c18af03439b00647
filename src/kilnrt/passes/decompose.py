"""Decomposes a node that a back end refuses, where the back end takes all of the pieces."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from kilnrt import torch_private
from kilnrt.ir.graph import Graph
from kilnrt.ir.inference import unshared
from kilnrt.ir.nodes import (
    ancestors,
    aten,
    is_aten,
    is_computed,
    is_random,
    is_tensor,
    op_name,
    producer,
    substituted,
    value,
)
from kilnrt.passes.canonical import canonicalize
from kilnrt.passes.constants import MAX_GROWN_ELEMENTS, fold_constants
from kilnrt.passes.decompositions import Undecomposable
from kilnrt.passes.pieces import Tracer, functions

_MAX_DEPTH = 8
_MAX_LITERAL_ELEMENTS = 64


def decompose_refused(graph: Graph, is_refused: Callable[[Node], bool], is_kept: Callable[[Node], bool]) -> None:
    """A node that stays refused gets the reason in `meta["undecomposed"]`, if there was a decomposition to try."""
    candidates = [node for node in graph.calls() if _is_op(node) and not is_kept(node) and is_refused(node)]
    decomposer = _Decomposer(graph, is_refused)
    for node in candidates:
        if node.users:
            decomposer.decompose(node)
    if candidates:
        graph.prune()
        fold_constants(graph)
        graph.prune()


class _Decomposer:
    def __init__(self, graph: Graph, is_refused: Callable[[Node], bool]) -> None:
        self._graph, self._is_refused, self._tracer = graph, is_refused, Tracer(graph)

    def decompose(self, node: Node, outer: tuple[Any, ...] = ()) -> bool:
        """Whether it worked. `outer` has the ops that this node is a piece of."""
        graph = self._graph
        if not _is_op(node) or len(outer) > _MAX_DEPTH or is_random(node):
            return False
        if any(map(graph.depends_on_data, (node, *node.all_input_nodes))):
            return False
        graph.skip_stand_ins(node)
        for function in functions(node.target, torchs_too=node.target not in outer):
            last = node.prev
            try:
                holder = _insert(graph, node, self._tracer.pieces(node, function))
                self._decompose_pieces(holder, last, (*outer, node.target))
            except Undecomposable as error:
                node.meta.setdefault("undecomposed", str(error))
                _erase_between(graph, last, node)
                continue
            results: Any = holder.args[0]
            graph.fx.erase_node(holder)
            for old, new in [(node, results)] if is_tensor(node) else [(u, results[u.args[1]]) for u in node.users]:
                graph.redirect(old, new)
            return True
        return False

    def _decompose_pieces(self, holder: Node, last: Node, outer: tuple[Any, ...]) -> None:
        """The pieces lie between `last` and the `holder` of their results."""
        live = ancestors(holder.all_input_nodes, stop=lambda node: node <= last)
        for piece in [node for node in live if node > last and is_computed(node) and producer(node) is node]:
            if self._is_refused(piece) and not _is_constant(piece, last) and not self.decompose(piece, outer):
                raise Undecomposable(piece.meta.get("undecomposed") or f"its decomposition needs {op_name(piece)}")


def _is_op(node: Node) -> bool:
    return isinstance(node.target, torch_private.OpOverload)


def _is_constant(piece: Node, last: Node) -> bool:
    """Such a piece is folded afterwards, so it may be in FP64 or of an op that the back end lacks."""
    steps = ancestors([piece], stop=lambda node: node <= last)
    return all(step > last and is_computed(step) and _will_fold(step) for step in steps)


def _will_fold(node: Node) -> bool:
    if not is_aten(node) or not is_tensor(node) or is_random(node):
        return False
    shape = value(node).shape
    return all(isinstance(size, int) for size in shape) and math.prod(shape) <= MAX_GROWN_ELEMENTS


def _erase_between(graph: Graph, first: Node, last: Node) -> None:
    node = last.prev
    while node is not first:
        node, piece = node.prev, node
        if not piece.users and is_computed(piece):
            graph.fx.erase_node(piece)


def _insert(graph: Graph, node: Node, pieces: fx.Graph) -> Node:
    """Copies the pieces in front of the node. Returns a holder, which follows their results through rewrites."""
    copies = dict(zip(pieces.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    added = []
    with graph.before(node):
        for piece in pieces.nodes:
            if piece.op == "get_attr":
                copies[piece] = _literal(graph, getattr(pieces.owning_module, piece.target))
            elif piece.op == "call_function":
                args, kwargs = substituted(piece, copies.__getitem__)
                copies[piece] = graph.call(piece.target, *args, like=piece, **kwargs)
                copies[piece].meta["val"] = unshared(value(piece))
                added.append(copies[piece])
        results: Any = fx.map_arg(pieces.output_node().args[0], copies.__getitem__)
        if is_tensor(node):
            results = _conformed(graph, results, node)
        elif isinstance(results, list | tuple):
            used = {user.args[1]: user for user in node.users}
            results = [_conformed(graph, item, used[n]) if n in used else None for n, item in enumerate(results)]
        else:
            raise Undecomposable("it gives no tensor")
        holder = graph.fx.call_function(tuple, (results,))
    canonicalize(graph, added)
    graph.skip_stand_ins(holder)
    return holder


def _conformed(graph: Graph, result: Any, like: Node) -> Node:
    """A decomposition may compute in a wider type than the op's."""
    if not is_tensor(result) or not is_tensor(like) or value(result).ndim != value(like).ndim:
        raise Undecomposable("torch cannot decompose it for these arguments")
    return graph.cast(result, value(like).dtype)


def _literal(graph: Graph, tensor: torch.Tensor) -> Node:
    """A tensor that a decomposition spelled out, as ops that fold into a weight with a recipe."""
    if not 0 < tensor.numel() <= _MAX_LITERAL_ELEMENTS or type(tensor) is not torch.Tensor:
        raise Undecomposable("its decomposition holds a table")
    settings: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
    parts = [graph.call(aten.full.default, [1], number, **settings) for number in tensor.flatten().tolist()]
    return graph.reshape(graph.call(aten.cat.default, parts), tensor.shape)
