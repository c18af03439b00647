"""From a region to the outline that its step keeps for the profiler."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from pathlib import PurePath
from typing import Any

from torch.fx import Node

from kilnrt.core.sizes import Expr
from kilnrt.ir.costs import kind_of, multiplications
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import dtype_name, is_computed, op_name, substituted, tensors, value
from kilnrt.ir.origins import Origin, origins
from kilnrt.ir.region import Region
from kilnrt.runtime.outline import Op, Place, Result


def outline(region: Region) -> tuple[Op, ...]:
    """The region's inputs, then its body in order, then one op that reads its outputs."""
    graph = region.graph

    def results(node: Node) -> tuple[Result, ...]:
        return tuple(Result(dtype_name(t.dtype), tuple(map(graph.expr, t.shape))) for t in tensors(node))

    def data(node: Node) -> Op:
        return Op(node.name, "", "data", (), results(node))

    def computed(node: Node) -> Op:
        places = tuple(dict.fromkeys(map(_place, origins(node))))
        reads = _names(node.all_input_nodes)
        return Op(node.name, op_name(node), kind_of(node.target), reads, results(node), places, _flops(graph, node))

    body = (computed(node) if is_computed(node) else data(node) for node in region.body)
    return (*map(data, region.inputs), *body, Op("", "", "data", _names(region.outputs), ()))


def _place(origin: Origin) -> Place:
    line = f"{PurePath(origin.file).name}:{origin.line}" if origin.line else ""
    return Place(origin.module, origin.module_type, line, origin.op)


def _names(items: Iterable[Any]) -> tuple[str, ...]:
    return tuple(item.name for item in items if isinstance(item, Node))


def _flops(graph: Graph, node: Node) -> Expr:
    terms = [
        list(map(graph.expr, term)) for term in multiplications(node.target, substituted(node, value)[0], value(node))
    ]
    return reduce(_add, (reduce(_multiply, term, 2) for term in terms if None not in term), 0)


def _add(left: Expr, right: Expr) -> Expr:
    return left + right if isinstance(left, int) and isinstance(right, int) else ("+", left, right)


def _multiply(left: Expr, right: Expr) -> Expr:
    return left * right if isinstance(left, int) and isinstance(right, int) else ("*", left, right)
