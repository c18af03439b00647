"""Matches a tree of ops against the graph.

A pattern is `(op, *operand patterns)`, a name that binds whatever stands there, or a literal.
"""

import math
from typing import Any

from torch.fx import Node

from kilnrt.ir.nodes import aten

_COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)


def match(pattern: Any, item: Any) -> tuple[dict[str, Any], list[Node]] | None:
    """The bound names and the nodes covered, if no node outside the match reads one inside it."""
    for bound, covered in _matches(pattern, item, {}):
        if all(set(node.users) <= set(covered) for node in covered if node is not item):
            return bound, covered
    return None


def _matches(pattern: Any, item: Any, bound: dict[str, Any]) -> list[tuple[dict[str, Any], list[Node]]]:
    if isinstance(pattern, str):
        return [(bound | {pattern: item}, [])] if bound.get(pattern, item) == item else []
    if isinstance(pattern, float):
        return [(bound, [])] if isinstance(item, int | float) and math.isclose(item, pattern, rel_tol=1e-6) else []
    if not isinstance(pattern, tuple):
        return [(bound, [])] if item == pattern else []
    op, *operands = pattern
    if not isinstance(item, Node) or item.target is not op or item.kwargs.get("alpha", 1) != 1:
        return []
    found = []
    for args in (item.args, item.args[::-1]) if op in _COMMUTATIVE else (item.args,):
        partial = [(bound, [item])]
        for operand, argument in zip(operands, args, strict=False):
            partial = [
                (b, nodes + more) for so_far, nodes in partial for b, more in _matches(operand, argument, so_far)
            ]
        found += partial
    return found
