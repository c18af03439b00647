"""Folds a batch norm into the convolution or linear layer before it, or else into a scale and a shift."""

from typing import Any

import torch
from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, has_stored_weights, is_op, is_weight, only_user, value
from kilnrt.passes.selection import Selector


def fold_batch_norms(graph: Graph, keep: Selector) -> None:
    for node in graph.calls(aten.batch_norm.default):
        x: Any = node.args[0]
        constants, training = node.args[1:5], node.args[5]
        if training or not all(is_weight(item) for item in constants if item is not None):
            continue
        folds = _accepts_fold(x) and not keep(x, node)
        with graph.before(node, *[x] * folds):
            scale, shift = _scale_and_shift(graph, node)
            graph.replace(node, (_folded if folds else _spelled_out)(graph, x, scale, shift))


def _accepts_fold(x: Any) -> bool:
    if is_op(x, aten.convolution.default):
        transposed, groups = x.args[6], x.args[8]
        channels_lead = not transposed or groups == 1
    else:
        channels_lead = is_op(x, aten.linear.default) and value(x).ndim == 2
    return channels_lead and bool(only_user(x)) and has_stored_weights(x)


def _wide(graph: Graph, node: Any) -> Any:
    return node and graph.cast(node, torch.promote_types(value(node).dtype, torch.float32))


def _scale_and_shift(graph: Graph, node: Node) -> tuple[Node, Node]:
    gain, bias, mean, variance = (_wide(graph, item) for item in node.args[1:5])
    scale = graph.call(aten.rsqrt.default, graph.call(aten.add.Tensor, variance, node.args[7]))
    scale = graph.call(aten.mul.Tensor, scale, gain) if gain else scale
    shift = graph.call(aten.neg.default, graph.call(aten.mul.Tensor, mean, scale))
    return scale, graph.call(aten.add.Tensor, shift, bias) if bias else shift


def _folded(graph: Graph, layer: Any, scale: Node, shift: Node) -> Node:
    x, weight, bias, *settings = layer.args
    shape = [1] * value(weight).ndim
    shape[1 if settings and settings[3] else 0] = -1
    scaled = graph.call(aten.mul.Tensor, _wide(graph, weight), graph.reshape(scale, shape))
    if bias is not None:
        shift = graph.call(aten.add.Tensor, shift, graph.call(aten.mul.Tensor, _wide(graph, bias), scale))
    dtype = value(weight).dtype
    return graph.call(layer.target, x, graph.cast(scaled, dtype), graph.cast(shift, dtype), *settings, like=layer)


def _spelled_out(graph: Graph, x: Node, scale: Node, shift: Node) -> Node:
    shape = [-1] + [1] * (value(x).ndim - 2)
    scaled = graph.call(aten.mul.Tensor, _wide(graph, x), graph.reshape(scale, shape))
    return graph.cast(graph.call(aten.add.Tensor, scaled, graph.reshape(shift, shape)), value(x).dtype)
