"""Reading a tensor at positions that another tensor gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.axes import corner, counting, from_the_start, merged, replaced, take, unsqueezed
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Size, Value
from kilnrt.ir.nodes import aten, value


def with_an_axis(net: Network, x: Value) -> Value:
    """torch lets a scalar stand for a vector of one element."""
    return net.with_rank(x, max(x.ndim, 1))


@converter(aten.embedding.default)
def embedding(net: Network, table: Value, indices: Value, *_: Any) -> Value:
    return take(net, net.table(table), indices, 0)


@converter(aten.index_select.default)
def index_select(net: Network, x: Value, axis: int, indices: Value) -> Value:
    return take(net, x, with_an_axis(net, indices), axis) if x.ndim else x


@converter(aten.select.int)
def select(net: Network, x: Value, axis: int, position: Size) -> Value:
    return take(net, x, from_the_start(net, net.cast(position, torch.int64), x.size(axis)), axis)


@converter(aten.gather.default)
def gather(net: Network, x: Value, axis: int, indices: Value, sparse_grad: bool = False) -> Value:
    x, rows = with_an_axis(net, x), with_an_axis(net, indices)
    x = corner(net, x, replaced(rows.shape, axis, x.size(axis)))
    found = net.apply("gather_v2", x, rows, net.trt.GatherMode.ELEMENT, axis=axis % x.ndim)
    return found if indices.ndim else net.reshape(found, [])


@converter(aten.take.default)
def take_flat(net: Network, x: Value, indices: Value) -> Value:
    flat = net.reshape(x, [-1])
    return take(net, flat, from_the_start(net, indices, flat.size(0)), 0)


@dataclass
class Indexed:
    """Advanced indexing as `positions` on one `axis` of `merged`, which is the tensor in `order` and reshaped."""

    merged: Value
    positions: Value
    axis: int
    order: list[int]

    @classmethod
    def of(cls, net: Network, x: Value, indices: Sequence[Value | None]) -> Indexed:
        used = {axis: index for axis, index in enumerate(indices) if index is not None}
        flat: Any = None
        for axis, index in used.items():
            position = from_the_start(net, index, x.size(axis))
            flat = position if flat is None else flat * x.size(axis) + position
        first, order = min(used), list(range(x.ndim))
        if max(used) - first >= len(used):  # Scattered axes put their result in front.
            first, order = 0, [*used, *(axis for axis in order if axis not in used)]
            x = net.permute(x, order)
        return cls(merged(net, x, first, len(used)), flat, first, order)


def has_masks(node: Node) -> bool:
    indices: Any = node.args[1]
    return any(value(index).dtype in (torch.bool, torch.uint8) for index in indices if index is not None)


def _by_position(node: Node) -> str | None:
    return "a mask as an index gives a size that depends on data" if has_masks(node) else None


@converter(aten.index.Tensor, aten._unsafe_index.Tensor, check=_by_position)
def index(net: Network, x: Value, indices: Sequence[Value | None]) -> Value:
    indexed = Indexed.of(net, x, indices)
    return take(net, indexed.merged, indexed.positions, indexed.axis)


@converter(aten.one_hot.default)
def one_hot(net: Network, indices: Value, _: Any) -> Value:
    return unsqueezed(net, indices, -1).equals(net.arange(net.shape[-1]))


@converter(aten.repeat_interleave.Tensor)
def repeated_positions(net: Network, repeats: Value, **_: Any) -> Value:
    """A place belongs to the position after all those whose runs have ended by then."""
    ends = running_sum(net, repeats.to(torch.int64))
    return net.reduce("SUM", (ends < counting(net, net.shape[0], 0, 2) + 1).to(torch.int32), [1], False)


def running_sum(net: Network, vector: Value) -> Value:
    along = net.constant(0, torch.int32)
    return net.apply("cumulative", vector, along, net.trt.CumulativeOperation.SUM, False, False)
