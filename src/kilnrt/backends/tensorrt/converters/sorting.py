"""The largest or smallest elements. `passes.decompositions.ordering` has the sorts."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.axes import moved
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter, has_axis
from kilnrt.backends.tensorrt.value import Size, Value
from kilnrt.ir.nodes import aten, value
from kilnrt.torch_private import is_certain

_MAX_K = 3840


def _few_floats(node: Node) -> str | None:
    if not value(node.args[0]).is_floating_point():
        return "TensorRT's top-k is not exact for large integers"
    return has_axis(node) if is_certain(value(node.args[1]) <= _MAX_K) else f"TensorRT's top-k keeps at most {_MAX_K}"


@converter(aten.topk.default, check=_few_floats)
def topk(net: Network, x: Value, k: Size, axis: int, largest: bool, *_: Any) -> list[Value]:
    """As in torch, NaN is the largest of all, and the order among equal elements is open."""
    x = moved(net, x, axis, -1)
    rows = net.reshape(x, [math.prod(x.shape[:-1]), x.size(-1)])
    keys, top = rows.to(torch.float32), torch.finfo(torch.float32).max
    keys = net.where(keys.is_nan(), math.inf, net.binary("MIN", keys, top))
    operation = net.trt.TopKOperation.MAX if largest else net.trt.TopKOperation.MIN
    layer = net.layer("topk", keys, operation, k if isinstance(k, int) else 1, net.axes(keys, [1]))
    if isinstance(k, Value):
        layer.set_input(1, k.tensor)
    places = net.output(layer, torch.int32, 1)
    picked = net.apply("gather_v2", rows, places, net.trt.GatherMode.ELEMENT, axis=1)
    return [moved(net, net.reshape(part, [*x.shape[:-1], k]), -1, axis) for part in (picked, places)]
