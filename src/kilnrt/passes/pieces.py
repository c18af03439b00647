"""Traces the decomposition of one node into a small graph of its own."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from kilnrt import torch_private
from kilnrt.core import sizes
from kilnrt.ir.graph import Graph
from kilnrt.ir.inference import call_type, unshared
from kilnrt.ir.nodes import aten, substituted, value
from kilnrt.ir.symbolic import from_sympy, points
from kilnrt.passes.decompositions import DECOMPOSITIONS, Undecomposable

# torch unrolls an RNN into hundreds of nodes, which build and run slower than the library's one op.
_MAX_TORCH_PIECES = 150


def functions(op: Any, torchs_too: bool) -> Iterator[Callable[..., Any]]:
    """Ours, or else the op's own composite form and then torch's reference."""
    if op in DECOMPOSITIONS:
        yield DECOMPOSITIONS[op]
    elif torchs_too and op.namespace == "aten":
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            yield op
        if op in _torch_decompositions():
            yield _torch_decompositions()[op]


class Tracer:
    """Repeated layers share one trace, or the reason that there is none."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._traces: dict[Hashable, fx.Graph | str] = {}

    def pieces(self, node: Node, function: Callable[..., Any]) -> fx.Graph:
        """Its placeholders are the node's inputs."""
        key = function, call_type(node) or node
        if key not in self._traces:
            try:
                self._traces[key] = _trace(self._graph, node, function)
            except Undecomposable as error:
                self._traces[key] = str(error)
        if isinstance(found := self._traces[key], str):
            raise Undecomposable(found)
        return found


@cache
def _torch_decompositions() -> dict[Any, Callable[..., Any]]:
    """Less its running sum, which takes quadratic time."""
    return {op: function for op, function in torch_private.decompositions().items() if op is not aten.cumsum.default}


def _trace(graph: Graph, node: Node, function: Callable[..., Any]) -> fx.Graph:
    def call(*values: Any) -> Any:
        args, kwargs = substituted(node, dict(zip(node.all_input_nodes, values, strict=True)).__getitem__)
        results = function(*args, **kwargs)
        return list(results) if isinstance(results, tuple) else results

    _require_few(node, len(node.all_input_nodes))
    # Aliases, since a trace tells its inputs apart by identity and two nodes may share one fake tensor.
    fakes = [unshared(value(source)) for source in node.all_input_nodes]
    try:
        with torch_private.vetting_assumptions(graph.mode, partial(_require_always, graph)):
            pieces = torch_private.trace(call, fakes, graph.mode, {})
            if any(map(_writes, pieces.nodes)):
                traced: Any = pieces.owning_module
                pieces = torch_private.trace(torch.func.functionalize(traced), fakes, graph.mode, {})
    except Undecomposable:
        raise
    except Exception as error:
        raise Undecomposable("torch cannot decompose it for these arguments") from error
    if any(map(_writes, pieces.nodes)):
        raise Undecomposable("its decomposition writes to an input")
    _require_few(node, len(pieces.nodes))
    return pieces


def _require_few(node: Node, count: int) -> None:
    if node.target not in DECOMPOSITIONS and count > _MAX_TORCH_PIECES:
        raise Undecomposable(f"its decomposition has over {_MAX_TORCH_PIECES} ops")


def _writes(piece: Any) -> bool:
    return isinstance(piece.target, torch_private.OpOverload) and torch_private.schema(piece.target).is_mutable


def _require_always(graph: Graph, expr: Any, assumed: Any) -> None:
    """The model's conditions on its sizes are settled, so a decomposition may assume only what they imply."""
    claim = from_sympy(expr, graph.symbols), from_sympy(assumed, graph.symbols)
    if None in claim:
        raise Undecomposable("its decomposition depends on the data")
    names = sizes.dims_in(claim[0])
    conditions = [condition for condition in graph.signature.conditions if set(sizes.dims_in(condition)) <= set(names)]
    for point in points(graph.signature.dims_in(claim[0])):
        possible = min(point.values(), default=2) > 1 and all(sizes.holds(c, point) for c in conditions)
        if possible and sizes.evaluate(claim[0], point) != claim[1]:
            raise Undecomposable(f"its decomposition would fix {sizes.text(claim[0])} at {claim[1]}")
