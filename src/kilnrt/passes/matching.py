"""Matches a tree of ops against the graph.

A pattern is `(op, *operand patterns)`, an `Either`, a name that binds whatever stands there, or a literal.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, is_op, is_weight, value

Match = tuple[dict[str, Any], list[Node]]

ADD, MUL, DIV = aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor


class Either:
    def __init__(self, *patterns: Any) -> None:
        self.patterns = patterns


def match(graph: Graph, pattern: Any, item: Any) -> Match | None:
    """The bound names and the nodes covered, if no node outside the match reads one inside it."""
    for bound, covered in _matches(graph, pattern, item, {}):
        if all(set(node.users) <= set(covered) for node in covered if node is not item):
            return bound, covered
    return None


def number(graph: Graph, item: Any, relied_on: bool = True) -> float | None:
    """A plain number, or a weight that holds one. Model files write their numbers as tensors.

    A PyTorch model's own parameters and buffers do not count, since a refit may change them.
    """
    if is_weight(item) and value(item).numel() == 1 and not value(item).is_complex():
        weights, name = graph.weights, str(item.target)
        if weights.catalog.structure is None and weights.is_trained(name):
            return None
        return float((weights.evaluate if relied_on else weights.peek)(name))
    return float(item) if isinstance(item, int | float) else None


def is_cast(node: Any) -> bool:
    return is_op(node, aten._to_copy.default) and "device" not in node.kwargs and value(node).is_floating_point()


def times(pattern: Any, factor: float) -> Either:
    return Either((MUL, pattern, factor), (DIV, pattern, 1 / factor))


def scaled_product(a: Any, b: Any, factor: float) -> Either:
    """`a * b * factor`, in any order."""
    return Either((MUL, times(a, factor), b), (MUL, a, times(b, factor)), times((MUL, a, b), factor))


def power(base: Any, exponent: int) -> Any:
    lower = base if exponent == 2 else power(base, exponent - 1)
    whole = ((op, base, float(exponent)) for op in (aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor))
    return Either(*whole, (MUL, lower, base), *[(aten.square.default, base)] * (exponent == 2))


def _matches(graph: Graph, pattern: Any, item: Any, bound: dict[str, Any]) -> list[Match]:
    if isinstance(pattern, str):
        return [(bound | {pattern: item}, [])] if bound.get(pattern, item) == item else []
    if isinstance(pattern, Either):
        return [found for option in pattern.patterns for found in _matches(graph, option, item, bound)]
    if isinstance(pattern, float):
        return [(bound, [])] if _is_close(graph, item, pattern) else []
    if not isinstance(pattern, tuple):
        return [(bound, [])] if item == pattern else []
    op, *operands = pattern
    if not isinstance(item, Node) or item.target is not op or item.kwargs.get("alpha", 1) != 1:
        return []
    found = []
    for args in (item.args, item.args[::-1]) if op in (ADD, MUL) else (item.args,):
        partial = [(bound, [item])]
        for operand, argument in zip(operands, args, strict=False):
            partial = [
                (b, nodes + more) for so_far, nodes in partial for b, more in _matches(graph, operand, argument, so_far)
            ]
        found += partial
    return found


def _is_close(graph: Graph, item: Any, wanted: float) -> bool:
    """As close as the number's own type can come."""
    if (found := number(graph, item, relied_on=False)) is None:
        return False
    rounding = torch.finfo(value(item).dtype).eps / 2 if is_weight(item) and value(item).is_floating_point() else 0
    return math.isclose(found, wanted, rel_tol=max(rounding, 2e-6)) and number(graph, item) is not None
