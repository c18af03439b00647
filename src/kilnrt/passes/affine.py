"""Moves shifts and scales that follow a linear layer or a convolution into its bias and weights.

Model files keep a bias apart from its layer, and reparameterised networks leave a scale and a shift after each.
"""

from typing import Any

import torch
from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, has_stored_weights, is_op, is_weight, only_user, value
from kilnrt.passes.selection import Selector

_ADD, _SUB, _MUL, _DIV = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor
# A number further from 1 could push the weights out of FP16's range, where the result itself would fit.
_MAX_FACTOR = 256


def absorb_affine(graph: Graph, keep: Selector) -> None:
    layer: Any
    for layer in graph.calls(aten.linear.default, aten.convolution.default):
        is_constant = has_stored_weights(layer)
        while (user := only_user(layer)) and not keep(layer, user) and _fits(graph, layer, user, is_constant):
            with graph.before(user, layer):
                layer = _absorbed(graph, layer, user)
                graph.replace(user, layer)


def _other(layer: Node, user: Any) -> Any:
    return user.args[1] if user.args[0] is layer else user.args[0]


def _fits(graph: Graph, layer: Any, user: Any, is_constant: bool) -> bool:
    if not is_op(user, _ADD, _SUB, _MUL, _DIV) or user.kwargs or value(layer.args[1]).ndim < 2:
        return False
    other, is_convolution = _other(layer, user), is_op(layer, aten.convolution.default)
    if value(user).dtype != value(layer).dtype or (is_op(user, _SUB, _DIV) and user.args[0] is not layer):
        return False
    if is_weight(other):
        shape, own = graph.shape(layer), graph.shape(other)
        per_channel = [
            size if axis == (1 if is_convolution else len(shape) - 1) else 1 for axis, size in enumerate(shape)
        ]
        fits = len(own) <= len(shape) and all(a in (1, b) for a, b in zip(own[::-1], per_channel[::-1], strict=False))
        if not fits or value(other).dtype != value(layer).dtype:
            return False
    elif not isinstance(other, int | float):
        return False
    if is_op(user, _ADD) and layer.args[2] is None and is_weight(other):
        return True
    # Anything else rounds the weights again, which only a wide type can afford.
    if not is_constant or value(layer).dtype not in (torch.float32, torch.float64):
        return False
    if is_op(user, _ADD, _SUB):
        return True
    is_grouped_transpose = is_convolution and layer.args[6] and layer.args[8] != 1
    is_mild = is_weight(other) or 1 / _MAX_FACTOR <= abs(other) <= _MAX_FACTOR
    return is_convolution and is_mild and not is_grouped_transpose


def _absorbed(graph: Graph, layer: Any, user: Any) -> Node:
    x, weight, bias, *settings = layer.args
    other, channels = _other(layer, user), value(layer).shape[1 if settings else -1]
    if is_weight(other) and value(other).ndim != 1:
        other = graph.reshape(other, [-1])
    if is_op(user, _MUL, _DIV):
        along = [1] * value(weight).ndim
        along[1 if settings[3] else 0] = -1
        weight = graph.call(user.target, weight, graph.reshape(other, along) if isinstance(other, Node) else other)
        bias = bias and graph.call(user.target, bias, other)
    elif bias is None and is_op(user, _ADD) and isinstance(other, Node):
        bias = other if value(other).shape[0] == channels else graph.call(aten.repeat.default, other, [channels])
    else:
        kind = {"dtype": value(layer).dtype, "device": value(layer).device}
        bias = graph.call(user.target, bias or graph.call(aten.zeros.default, [channels], **kind), other)
    return graph.call(layer.target, x, weight, bias, *settings, like=user)
