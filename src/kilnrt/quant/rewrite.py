"""Puts the quantising op on both operands of each linear layer and convolution."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import ancestors, aten, is_op, is_weight, value
from kilnrt.ir.quantization import QUANTIZE, RANGES, smallest_scale
from kilnrt.passes.constants import fold_constants
from kilnrt.passes.selection import Selector
from kilnrt.quant.ranges import Range

PRODUCTS = (aten.linear.default, aten.convolution.default)


def layers_of(graph: Graph, keep: Selector) -> dict[str, Any]:
    """The layers to quantise, each under the name of its weight, which is the same at any sizes."""
    deciding_sizes = set(ancestors(graph.calls(aten.item.default, aten.nonzero.default)))
    layers, uses = {}, Counter[str]()
    for node in graph.calls(*PRODUCTS):
        weight: Any = node.args[1]
        if is_weight(weight) and (keys := graph.weights.sources(weight.target)) and _gains(node):
            uses[keys[0]] += 1
            if not keep(node) and node not in deciding_sizes:
                layers[keys[0] if uses[keys[0]] == 1 else f"{keys[0]}#{uses[keys[0]]}"] = node
    return layers


def _gains(node: Any) -> bool:
    """A depthwise convolution waits for memory, not for arithmetic, and loses much in 8 bits."""
    weight = value(node.args[1])
    if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16) or weight.ndim < 2 or not weight.numel():
        return False
    return is_op(node, aten.linear.default) or not (node.args[6] or (node.args[8] > 1 and weight.shape[1] == 1))


def column_peaks(graph: Graph, layers: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    linear = {name: node.args[1] for name, node in layers.items() if is_op(node, aten.linear.default)}
    return {name: graph.weights.host(weight.target).abs().amax(0) for name, weight in linear.items()}


def quantize_layers(graph: Graph, layers: Mapping[str, Any], ranges: Mapping[str, Range], format: str) -> None:
    """A weight's scales are part of its recipe, so they follow the weight. The inputs' are constants."""
    largest = RANGES[format][1]
    for name, found in ranges.items():
        layer = layers[name]
        x, weight = layer.args[:2]
        dtype, axes = value(weight).dtype, list(range(1, value(weight).ndim))
        with graph.before(layer):
            if found.smoothing is not None:
                inverse = _constant(graph, 1 / found.smoothing, weight)
                x, weight = graph.call(aten.mul.Tensor, x, inverse), graph.call(aten.div.Tensor, weight, inverse)
            peaks = graph.call(aten.amax.default, graph.call(aten.abs.default, weight), axes, True)
            steps = graph.call(aten.clamp.default, graph.call(aten.div.Tensor, peaks, largest), smallest_scale(dtype))
            # An input that was always 0 tells nothing of its range.
            step = (found.limit.where(found.limit > 0, 1) / largest).clamp(min=smallest_scale(dtype))
            layer.update_arg(0, graph.call(QUANTIZE, x, _constant(graph, step, weight), format, like=x))
            layer.update_arg(1, graph.call(QUANTIZE, weight, steps, format, like=weight))
    fold_constants(graph)
    graph.prune()


def _constant(graph: Graph, tensor: torch.Tensor, like: Node) -> Node:
    tensor = tensor.to(value(like).device, value(like).dtype)
    fake = graph.mode.from_tensor(tensor, static_shapes=True)
    node = graph.fx.get_attr(graph.weights.add_source(None, tensor, fake))
    node.meta["val"] = fake
    return node


def activations(graph: Graph) -> list[Any]:
    """The quantising ops whose operand is no weight."""
    return [node for node in graph.calls(QUANTIZE) if not is_weight(node.args[0])]


def drop_layouts(graph: Graph) -> None:
    """Every custom op is promised a contiguous input, which this one does not need."""
    for node in graph.calls(QUANTIZE):
        if is_op(x := node.args[0], aten.contiguous.default):
            node.update_arg(0, x.args[0])  # type: ignore[union-attr]
    graph.prune()


def nudged(graph: Graph) -> Graph:
    """A copy in which each quantised activation is off by one rounding of FP16, or of its own type if that is more."""
    copy = graph.copy()
    for node in activations(copy):
        x = node.args[0]
        factor = 1 + max(torch.finfo(value(x).dtype).eps, torch.finfo(torch.float16).eps / 2)
        with copy.before(node):
            node.update_arg(0, copy.call(aten.mul.Tensor, x, factor, like=x))
    return copy
