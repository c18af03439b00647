"""Finds a LayerNorm or an RMSNorm that a model spells out. The whole op also keeps its squares from overflowing."""

from typing import Any

from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, is_op, is_tensor, is_weight, only_user, value
from kilnrt.passes.matching import ADD, DIV, MUL, Either, is_cast, match, number, power
from kilnrt.passes.selection import Selector


def _normalised(centred: Any, spread: Any) -> Either:
    shifted = (ADD, spread, "epsilon")
    root = Either((aten.sqrt.default, shifted), (aten.pow.Tensor_Scalar, shifted, 0.5))
    inverse = Either(
        (aten.rsqrt.default, shifted), (aten.pow.Tensor_Scalar, shifted, -0.5), (DIV, 1.0, root),
        (aten.reciprocal.default, root), (MUL, (aten.reciprocal.default, root), 1.0),
    )  # fmt: skip
    return Either((DIV, centred, root), (MUL, centred, inverse))


def _mean(pattern: Any) -> Any:
    return (aten.mean.dim, pattern, "axes", True)


_CENTRED = (aten.sub.Tensor, "x", _mean("x"))
_LAYER_NORM = _normalised(_CENTRED, Either(_mean(power(_CENTRED, 2)), (aten.var.dim, "x", "axes", False, True)))
_RMS_NORM = _normalised("x", _mean(power("wide", 2)))


def raise_norms(graph: Graph, keep: Selector) -> None:
    for node in graph.calls(MUL, DIV):
        found = match(graph, _LAYER_NORM, node) or match(graph, _RMS_NORM, node)
        if found and not keep(*found[1]):
            _replace(graph, node, found[1], **found[0])


def _replace(graph: Graph, node: Node, covered: list[Node], x: Any, axes: Any, epsilon: Any, wide: Any = None) -> None:
    """The usual spelling widens to FP32 and narrows again, as the whole op does within itself."""
    is_rms, wide, epsilon = wide is not None, wide or x, number(graph, epsilon)
    if epsilon is None or not is_tensor(x) or list(axes or ()) not in ([-1], [value(node).ndim - 1]):
        return
    narrow = wide.args[0] if is_cast(wide) and value(wide.args[0]).is_floating_point() else wide
    same_form = (value(wide).dtype, value(wide).ndim) == (value(node).dtype, value(node).ndim)
    if x not in (wide, narrow) or not same_form or not value(x).ndim or not isinstance(graph.shape(x)[-1], int):
        return
    last: Any = node
    if is_cast(cast := only_user(last)) and value(cast).dtype == value(narrow).dtype:
        last = cast
    operand = narrow if value(narrow).dtype == value(last).dtype else wide
    affine = []
    for op in (MUL,) if is_rms else (MUL, ADD):
        affine.append(weight := _row_weight(graph, last, op))
        last = only_user(last) if weight else last
    with graph.before(last, *covered):
        width = list(graph.shape(x)[-1:])
        affine = [w if w is None or value(w).ndim == 1 else graph.reshape(w, width) for w in affine]
        op = aten.rms_norm.default if is_rms else aten.layer_norm.default
        graph.redirect(last, graph.call(op, operand, width, *affine, epsilon, like=last))


def _row_weight(graph: Graph, node: Node, op: Any) -> Any:
    """The gain or bias with which `op` follows a norm."""
    user: Any = only_user(node)
    if not is_op(user, op) or user.kwargs.get("alpha", 1) != 1:
        return None
    other: Any = next((argument for argument in user.args if argument is not node), None)
    if (
        not is_weight(other)
        or value(other).dtype != value(node).dtype
        or not 1 <= value(other).ndim <= value(node).ndim
    ):
        return None
    return other if graph.shape(other)[-1] == value(other).numel() == graph.shape(node)[-1] else None
