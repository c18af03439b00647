"""Rewrites a convolution over an image's few channels into one that can load 16 bytes at a time.

Each block of stride by stride pixels becomes one pixel with that many times the channels, and the filter is
rearranged to match. The products are the same, apart from added zeros.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

from torch.fx import Node

from kilnrt.backends.fused import support
from kilnrt.backends.fused.source import ceil_div
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import arguments, aten

PACKED = "channels_last"
"""The key in a node's metadata that asks for it to be stored with its channels innermost."""

_VECTOR = 8


def pack_narrow_convolutions(graph: Graph) -> None:
    for node in graph.calls(aten.convolution.default):
        if _is_narrow(graph, node):
            with graph.before(node):
                graph.replace(node, _packed(graph, node))


def _is_narrow(graph: Graph, node: Node) -> bool:
    given = arguments(node)
    shape, (_, channels, *window) = graph.shape(given["input"]), graph.shape(given["weight"])
    fixed_image = len(shape) == 4 and all(isinstance(size, int) for size in shape[1:])
    rows_are_vectors = window[-1] % _VECTOR == given["stride"][-1] % _VECTOR == 0
    plain = given["groups"] == 1 and max(given["dilation"]) == 1 and math.prod(window) > 1
    return fixed_image and plain and channels < _VECTOR and not rows_are_vectors and not support.refusal(graph, node)


def _packed(graph: Graph, node: Node) -> Node:
    given = arguments(node)
    strides, (_, channels, *window) = given["stride"], graph.shape(given["weight"])
    wider = next(count for count in itertools.count(channels) if count * math.prod(strides) % _VECTOR == 0)
    taps = list(map(ceil_div, window, strides))

    def blocked(x: Any, counts: list[int], before: list[int]) -> Node:
        sizes, first = graph.shape(x)[2:], x.meta["val"].shape[0]
        after = [
            count * stride - size - pad for count, stride, size, pad in zip(counts, strides, sizes, before, strict=True)
        ]
        x = graph.call(
            aten.constant_pad_nd.default, x, [before[1], after[1], before[0], after[0], 0, wider - channels], 0
        )
        x = graph.reshape(x, [first, wider, counts[0], strides[0], counts[1], strides[1]])
        return graph.reshape(graph.call(aten.permute.default, x, [0, 1, 3, 5, 2, 4]), [first, -1, *counts])

    image = blocked(
        given["input"],
        [size + tap - 1 for size, tap in zip(graph.shape(node)[2:], taps, strict=True)],
        given["padding"],
    )
    image.meta[PACKED] = True
    weight = blocked(given["weight"], taps, [0, 0])
    return graph.call(node.target, image, weight, given["bias"], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, like=node)
