"""Moves a bias that is added after a linear layer or a convolution into it, as model files keep the two apart."""

from typing import Any

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, is_op, is_weight, only_user, value
from kilnrt.passes.selection import Selector


def absorb_biases(graph: Graph, keep: Selector) -> None:
    layer: Any
    for layer in graph.calls(aten.linear.default, aten.convolution.default):
        total: Any = only_user(layer)
        if layer.args[2] is not None or not is_op(total, aten.add.Tensor) or total.kwargs or keep(layer, total):
            continue
        bias: Any = next((argument for argument in total.args if argument is not layer), None)
        if not is_weight(bias) or value(bias).dtype != value(layer).dtype or value(layer.args[1]).ndim < 2:
            continue
        shape, own = graph.shape(layer), graph.shape(bias)
        axis = len(shape) - 1 if is_op(layer, aten.linear.default) else 1
        per_channel = tuple(size if index == axis else 1 for index, size in enumerate(shape))
        if (1,) * (len(shape) - len(own)) + own == per_channel:
            with graph.before(total, layer):
                flat = bias if len(own) == 1 else graph.reshape(bias, [-1])
                graph.replace(total, graph.call(layer.target, *layer.args[:2], flat, *layer.args[3:], like=total))
