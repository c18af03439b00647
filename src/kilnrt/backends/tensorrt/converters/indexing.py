"""Reading a tensor at positions that another tensor gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Value
from kilnrt.ir.nodes import aten, value


@converter(aten.embedding.default)
def embedding(net: Network, table: Value, indices: Value, *_: Any) -> Value:
    return net.apply("gather", table, indices, 0)


def _has_axes(node: Node) -> str | None:
    return None if value(node.args[0]).ndim and value(node.args[2]).ndim else "an operand has no dimensions"


@converter(aten.index_select.default, check=_has_axes)
def index_select(net: Network, x: Value, axis: int, indices: Value) -> Value:
    return net.apply("gather", x, indices, axis % x.ndim)


@converter(aten.gather.default, check=_has_axes)
def gather(net: Network, x: Value, axis: int, indices: Value, sparse_grad: bool = False) -> Value:
    return net.apply("gather_v2", x, indices, net.trt.GatherMode.ELEMENT, axis=axis % x.ndim)


def _by_position(node: Node) -> str | None:
    masks = any(value(index).dtype in (torch.bool, torch.uint8) for index in node.args[1] if index is not None)  # type: ignore[union-attr]
    return "a mask as an index gives a size that depends on data" if masks else None


@converter(aten.index.Tensor, aten._unsafe_index.Tensor, check=_by_position)
def index(net: Network, x: Value, indices: Sequence[Value | None]) -> Value:
    """The indexed axes are merged into one, which a single gather reads."""
    used = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    axes, flat = [axis for axis, _ in used], None
    for axis, index in used:
        position = net.where(index < 0, index.to(torch.int64) + x.size(axis), index)
        flat = position if flat is None else flat * x.size(axis) + position
    first = axes[0]
    if axes != list(range(first, first + len(axes))):  # Scattered axes put their result in front.
        x, first = net.permute(x, axes + [axis for axis in range(x.ndim) if axis not in axes]), 0
    if len(axes) > 1:
        shape, last = x.shape, first + len(axes)
        x = net.reshape(x, [*shape[:first], math.prod(shape[first:last]), *shape[last:]])
    return net.apply("gather", x, flat, first)
