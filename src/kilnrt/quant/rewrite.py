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
from kilnrt.passes.precision import takes_lower_type
from kilnrt.passes.selection import Selector
from kilnrt.quant.ranges import Range

PRODUCTS = (aten.linear.default, aten.convolution.default)


def layers_of(graph: Graph, keep: Selector) -> dict[str, Any]:
    """The layers to quantise, each under the name of its weight, which is the same at any sizes and precision."""
    layers, uses, kept = {}, Counter[str](), reasons_to_keep(graph, keep)
    for node in graph.calls(*PRODUCTS):
        weight: Any = node.args[1]
        if is_weight(weight) and (keys := graph.weights.sources(weight.target)):
            uses[keys[0]] += 1
            if node.name not in kept:
                layers[keys[0] if uses[keys[0]] == 1 else f"{keys[0]}#{uses[keys[0]]}"] = node
    return layers


def reasons_to_keep(graph: Graph, keep: Selector) -> dict[str, str]:
    """Why products cannot be quantised, by their nodes' names."""
    deciding_sizes = set(ancestors(graph.calls(aten.item.default, aten.nonzero.default)))

    def reason(node: Any) -> str | None:
        if keep(node):
            return "fp32_ops names it"
        if node in deciding_sizes:
            return "it decides a size"
        if not (is_op(node, *PRODUCTS) and is_weight(node.args[1]) and graph.weights.sources(node.args[1].target)):
            return "only linear layers and convolutions with trained weights are quantised"
        weight = value(node.args[1])
        if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16) or weight.ndim < 2 or not weight.numel():
            return "its weight has no 8-bit form"
        # A depthwise convolution waits for memory, not for arithmetic, and loses much in 8 bits.
        if is_op(node, aten.convolution.default) and (node.args[6] or (node.args[8] > 1 and weight.shape[1] == 1)):
            return "depthwise and transposed convolutions are not quantised"
        return None

    return {node.name: found for node in filter(takes_lower_type, graph.calls()) if (found := reason(node))}


def column_peaks(graph: Graph, layers: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    linear = {name: node.args[1] for name, node in layers.items() if is_op(node, aten.linear.default)}
    return {name: graph.weights.host(weight.target).abs().amax(0) for name, weight in linear.items()}


def quantize_layers(graph: Graph, chosen: Mapping[str, tuple[str, Range]]) -> Graph:
    """Rewrites the graph itself. `chosen` has a format and a range for some layers, by the names of their nodes.

    A weight's scales are part of its recipe, so they follow the weight. The inputs' are constants.
    """
    for layer in graph.calls(*PRODUCTS):
        if layer.name in chosen:
            with graph.before(layer):
                _quantize(graph, layer, *chosen[layer.name])
    fold_constants(graph)
    graph.prune()
    return graph


def step_of(limit: torch.Tensor, format: str) -> torch.Tensor:
    """An input that was always 0 tells nothing of its range."""
    return (limit.float().where(limit > 0, 1) / RANGES[format][1]).clamp(min=smallest_scale(torch.float32))


def _quantize(graph: Graph, layer: Any, format: str, found: Range) -> None:
    x, weight, bias = layer.args[:3]
    dtype, axes = value(weight).dtype, list(range(1, value(weight).ndim))
    if found.centre is not None:
        centre = _constant(graph, found.centre.to(dtype), weight)
        x = graph.call(aten.sub.Tensor, x, centre, like=x)
        wide = [item and graph.cast(item, torch.float32) for item in (centre, weight, bias)]
        layer.update_arg(2, graph.cast(graph.call(aten.linear.default, *wide), dtype))
    if found.smoothing is not None:
        inverse = _constant(graph, (1 / found.smoothing).to(dtype), weight)
        x = graph.call(aten.mul.Tensor, x, inverse, like=x)
        weight = graph.call(aten.div.Tensor, weight, inverse, like=weight)
    peaks = graph.call(aten.amax.default, graph.call(aten.abs.default, weight, like=weight), axes, True)
    peaks = graph.cast(peaks, torch.float32)
    steps = graph.call(aten.div.Tensor, peaks, RANGES[format][1], like=peaks)
    steps = graph.call(aten.clamp.default, steps, smallest_scale(torch.float32), like=peaks)
    layer.update_arg(0, graph.call(QUANTIZE, x, _constant(graph, step_of(found.limit, format), weight), format, like=x))
    layer.update_arg(1, graph.call(QUANTIZE, weight, steps, format, like=weight))


def _constant(graph: Graph, tensor: torch.Tensor, beside: Node) -> Node:
    tensor = tensor.to(value(beside).device)
    fake = graph.mode.from_tensor(tensor, static_shapes=True)
    node = graph.fx.get_attr(graph.weights.add_source(None, tensor, fake))
    node.meta["val"] = fake
    return node


def without_quantization(graph: Graph) -> Graph:
    copy = graph.copy()
    for node in copy.calls(QUANTIZE):
        copy.replace(node, node.args[0])
    copy.prune()
    return copy


def activations(graph: Graph) -> list[Any]:
    """The quantising ops whose operand is no weight."""
    return [node for node in graph.calls(QUANTIZE) if not is_weight(node.args[0])]


def drop_layouts(graph: Graph) -> None:
    """Every custom op is promised a contiguous input, which this one does not need."""
    for node in graph.calls(QUANTIZE):
        if is_op(x := node.args[0], aten.contiguous.default):
            node.update_arg(0, x.args[0])  # type: ignore[union-attr]
    graph.prune()


def nudge(dtype: torch.dtype) -> float:
    """The factor of one rounding of FP16, or of this type if that is more."""
    return 1 + max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps / 2)


def nudged(graph: Graph) -> Graph:
    """A copy in which each quantised activation is off by one rounding."""
    copy = graph.copy()
    for node in activations(copy):
        x = node.args[0]
        with copy.before(node):
            node.update_arg(0, copy.call(aten.mul.Tensor, x, nudge(value(x).dtype), like=x))
    return copy
