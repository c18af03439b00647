"""Finds operations that a model spells out, and puts the whole op in their place."""

import math
from typing import Any

from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, is_op, is_tensor, is_weight, only_user, value
from kilnrt.passes.matching import match
from kilnrt.passes.selection import Selector

_ADD, _MUL, _POW = aten.add.Tensor, aten.mul.Tensor, aten.pow.Tensor_Scalar

_CUBIC = (_ADD, "x", (_MUL, (_POW, "x", 3.0), 0.044715))
_TANH_GATE = (_ADD, (aten.tanh.default, (_MUL, _CUBIC, math.sqrt(2 / math.pi))), 1.0)
_ERF_GATE = (_ADD, (aten.erf.default, (aten.div.Tensor, "x", math.sqrt(2))), 1.0)
_ACTIVATIONS: list[tuple[Any, Any, dict[str, str]]] = [
    ((_MUL, (_MUL, "x", 0.5), _TANH_GATE), aten.gelu.default, {"approximate": "tanh"}),
    ((_MUL, (_MUL, "x", 0.5), _ERF_GATE), aten.gelu.default, {}),
    ((_MUL, "x", (aten.sigmoid.default, "x")), aten.silu.default, {}),
]
_MEAN_SQUARE = (aten.mean.dim, (_POW, "wide", 2.0), [-1], True)
_RMS_NORM = (_MUL, "x", (aten.rsqrt.default, (_ADD, _MEAN_SQUARE, "epsilon")))


def raise_patterns(graph: Graph, keep: Selector) -> None:
    for node in graph.calls(_MUL):
        for pattern, op, settings in _ACTIVATIONS:
            found = match(pattern, node)
            if found and not keep(*found[1]) and value(found[0]["x"]).dtype == value(node).dtype:
                with graph.before(*found[1]):
                    node.replace_all_uses_with(graph.call(op, found[0]["x"], like=node, **settings))
        if (found := match(_RMS_NORM, node)) and not keep(*found[1]):
            _rms_norm(graph, node, found[1], **found[0])


def _rms_norm(graph: Graph, node: Node, covered: list[Node], x: Any, wide: Any, epsilon: Any) -> None:
    """The usual spelling widens to FP32 and narrows again, as `rms_norm` does within itself."""
    if not isinstance(epsilon, float) or not is_tensor(x) or not isinstance(graph.shape(x)[-1], int):
        return
    narrow = wide.args[0] if _is_cast(wide) and value(wide.args[0]).is_floating_point() else wide
    if x not in (wide, narrow):
        return
    last: Any = node
    if _is_cast(cast := only_user(last)) and value(cast).dtype == value(narrow).dtype:
        last = cast
    operand = narrow if value(narrow).dtype == value(last).dtype else wide
    gain, width = None, graph.shape(x)[-1:]
    if is_op(scaled := only_user(last), _MUL):
        other = next((argument for argument in scaled.args if argument is not last), None)  # type: ignore[union-attr]
        if is_weight(other) and graph.shape(other) == width and value(other).dtype == value(last).dtype:  # type: ignore[arg-type]
            gain, last = other, scaled
    with graph.before(last, *covered):
        last.replace_all_uses_with(graph.call(aten.rms_norm.default, operand, list(width), gain, epsilon, like=last))


def _is_cast(node: Any) -> bool:
    return is_op(node, aten._to_copy.default) and "device" not in node.kwargs
