"""Rewrites the ops that enlarge an image by a whole factor into views, which the templates read through."""

from __future__ import annotations

import math
from typing import Any

from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import arguments, aten, is_weight, value


def rewrite_enlargements(graph: Graph) -> None:
    for node in graph.calls(aten.upsample_nearest2d.vec, aten.convolution.default):
        if not graph.depends_on_data(node):
            with graph.before(node):
                rewrite = _transposed if node.target is aten.convolution.default else _nearest
                if new := rewrite(graph, node):
                    graph.replace(node, new)


def _nearest(graph: Graph, node: Any) -> Node | None:
    x, _, scales = node.args
    pairs = zip(graph.shape(node)[2:], graph.shape(x)[2:], strict=True)
    scales = scales or [new / old if isinstance(new, int) and isinstance(old, int) else 0 for new, old in pairs]
    if not all(isinstance(scale, int | float) and scale in (1, 2, 4, 8, 16) for scale in scales):
        return None  # torch multiplies by the rounded reciprocal, which is exact for these alone.
    batch, channels, height, width = value(x).shape
    spread = (batch, channels, height, int(scales[0]), width, int(scales[1]))
    x = graph.reshape(x, [batch, channels, height, 1, width, 1])
    return graph.reshape(graph.call(aten.expand.default, x, list(map(graph.size, spread))), value(node).shape, node)


def _transposed(graph: Graph, node: Node) -> Node | None:
    """With a window as large as the stride, each pixel makes a block of its own."""
    given = arguments(node)
    weight, bias, shape = given["weight"], given["bias"], value(given["weight"]).shape
    plain = given["groups"] == 1 and max(given["dilation"]) == 1 and not any(given["padding"] + given["output_padding"])
    stored = is_weight(weight) and (bias is None or is_weight(bias))
    if not (given["transposed"] and plain and stored and len(shape) == 4 and list(shape[2:]) == list(given["stride"])):
        return None
    weight = graph.reshape(graph.call(aten.permute.default, weight, [2, 3, 1, 0]), [-1, shape[0], 1, 1])
    bias = bias and graph.call(aten.repeat.default, bias, [math.prod(shape[2:])])
    blocks = graph.call(node.target, given["input"], weight, bias, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    batch, _, height, width = value(blocks).shape
    blocks = graph.reshape(blocks, [batch, *shape[2:], shape[1], height, width])
    return graph.reshape(graph.call(aten.permute.default, blocks, [0, 3, 4, 1, 5, 2]), value(node).shape, node)
