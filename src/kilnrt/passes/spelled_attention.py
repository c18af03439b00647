"""Finds attention that a model spells out as two products around a softmax.

One thing changes: a query whose keys are all masked with minus infinity gets zeros, where the source has NaN.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, form, is_op, is_tensor, only_user, value
from kilnrt.passes.matching import ADD, DIV, MUL, Either, is_cast, match, number
from kilnrt.passes.selection import Selector

_PRODUCTS = (aten.matmul.default, aten.bmm.default)
_SELECTIONS = (aten.where.self, aten.where.ScalarOther, aten.where.ScalarSelf)
# How torch writes its own attention into an ONNX file.
_NAN_GUARD = Either(*((op, (aten.isnan.default, "weights"), 0.0, "weights") for op in _SELECTIONS))
# Adding such a number leaves nothing of a score, just as putting it in the score's place does.
_SWAMPING = -1e30
_MAX_STEPS = 8


@dataclass(frozen=True)
class _Fill:
    """A mask that puts `number` where `condition` is `when`."""

    condition: Node
    when: bool
    number: float


@dataclass
class _Scores:
    product: Any
    covered: list[Node]
    scale: float = 1.0
    masks: list[Node | _Fill] = field(default_factory=list)


def raise_attention(graph: Graph, keep: Selector) -> None:
    mixing: Any
    for mixing in graph.calls(*_PRODUCTS):
        covered, weights = [mixing], mixing.args[0]
        while only_user(weights) and is_cast(weights):
            covered, weights = [*covered, weights], weights.args[0]
        if not only_user(weights):
            continue
        if guard := match(graph, _NAN_GUARD, weights):
            covered, weights = covered + guard[1], guard[0]["weights"]
        if not is_op(weights, aten.softmax.int) or not set(weights.users) <= set(covered):
            continue
        scores = weights.args[1] in (-1, value(weights).ndim - 1) and _scores(graph, weights.args[0], _MAX_STEPS)
        if scores and _fits(graph, scores.product, weights, mixing):
            covered += [weights, *scores.covered]
            if not keep(*covered):
                with graph.before(*covered):
                    graph.redirect(mixing, _attention(graph, scores, mixing))


def _scores(graph: Graph, node: Any, steps: int) -> _Scores | None:
    """Follows a softmax's input back to the product of queries and keys."""
    if not steps or not is_tensor(node) or not only_user(node) or node.kwargs.get("alpha", 1) != 1:
        return None
    if is_op(node, *_PRODUCTS):
        return _Scores(node, [node])
    for inner, factor, mask in _readings(graph, node):
        if (scores := _scores(graph, inner, steps - 1)) and (factor == 1 or not scores.masks):
            return _Scores(scores.product, [node, *scores.covered], scores.scale * factor, scores.masks + mask)
    return None


def _readings(graph: Graph, node: Any) -> list[tuple[Any, float, list[Any]]]:
    """The ways in which a node could be a step on the scores: (the scores before it, a factor, a mask)."""
    args = node.args
    if is_cast(node) and value(args[0]).is_floating_point():
        return [(args[0], 1, [])]
    if is_op(node, ADD):
        return [(a, 1, [b]) for a, b in (args, args[::-1]) if is_tensor(b)]
    if is_op(node, aten.masked_fill.Scalar, aten.masked_fill.Tensor):
        fills = [(args[0], args[1], True, args[2])]
    elif is_op(node, *_SELECTIONS):
        fills = [(args[1], args[0], False, args[2]), (args[2], args[0], True, args[1])]
    else:
        inner, factor = _unscaled(graph, node)
        return [] if inner is node else [(inner, factor, [])]
    return [
        (inner, 1, [_Fill(condition, when, found)])
        for inner, condition, when, fill in fills
        if (found := number(graph, fill)) is not None and found <= _SWAMPING
    ]


def _unscaled(graph: Graph, node: Any) -> tuple[Any, float]:
    """What a node multiplies by a number, and that number."""
    if is_op(node, MUL, DIV):
        for inner, other in (node.args, node.args[::-1])[: 1 + is_op(node, MUL)]:
            factor = number(graph, other)
            if factor and is_tensor(inner) and form(inner) == form(node):
                return inner, factor if is_op(node, MUL) else 1 / factor
    return node, 1.0


def _fits(graph: Graph, product: Any, weights: Node, mixing: Any) -> bool:
    operands = (*product.args, mixing.args[1])
    query, key, values = map(graph.shape, operands)
    return (
        all(form(operand) == form(mixing) and not graph.depends_on_data(operand) for operand in operands)
        and value(mixing).is_floating_point()
        and len(query) in (3, 4)
        and query[:-2] == key[:-2] == values[:-2]
        and graph.shape(product) == graph.shape(weights)
        and all(isinstance(width, int) for width in (query[-1], values[-1]))
    )


def _attention(graph: Graph, scores: _Scores, mixing: Any) -> Node:
    (query, query_scale), (key, key_scale) = (_unscaled(graph, operand) for operand in scores.product.args)
    dtype, rank = form(mixing)
    order = [*range(rank - 2), rank - 1, rank - 2]
    if is_op(key, aten.permute.default):
        key, order = key.args[0], [key.args[1][axis] for axis in order]
    key = key if order == sorted(order) else graph.call(aten.permute.default, key, order)

    def additive(mask: Node | _Fill) -> Node:
        if isinstance(mask, Node):
            return mask
        sides = (mask.number, 0.0) if mask.when else (0.0, mask.number)
        return graph.call(aten.where.Scalar, mask.condition, *sides)

    def combined(so_far: Node, mask: Node | _Fill) -> Node:
        """A fill replaces what came before. Added to it, it would hide some keys more than others in a hidden row."""
        if isinstance(mask, Node):
            return graph.call(ADD, so_far, mask)
        sides = (additive(mask), so_far) if mask.when else (so_far, additive(mask))
        return graph.call(aten.where.self, mask.condition, *sides)

    def with_heads(x: Node) -> Node:
        shape = [1] * (rank - value(x).ndim) + list(value(x).shape)
        return x if value(x).ndim == 4 else graph.reshape(x, shape[:1] + [1] * (4 - rank) + shape[1:])

    mask = None
    if scores.masks:
        mask = reduce(combined, scores.masks[1:], additive(scores.masks[0]))
        mask = with_heads(graph.cast(mask, dtype))
    attended = graph.call(
        aten.scaled_dot_product_attention.default, *map(with_heads, (query, key, mixing.args[1])), mask,
        scale=scores.scale * query_scale * key_scale,
    )  # fmt: skip
    return attended if rank == 4 else graph.reshape(attended, value(mixing).shape, like=mixing)
