"""Diagonals and triangles."""

from __future__ import annotations

from kilnrt.backends.tensorrt.axes import clamped, counting, merged, take
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Operand, Size, Value
from kilnrt.ir.nodes import aten


def _offsets(net: Network, first: int = -2, second: int = -1) -> Value:
    """Which diagonal each element of the result lies on."""
    shape = net.shape
    return counting(net, shape[second], second, len(shape)) - counting(net, shape[first], first, len(shape))


@converter(aten.tril.default)
def lower(net: Network, x: Value, offset: Size) -> Value:
    return net.where(_offsets(net) > offset, 0, x)


@converter(aten.triu.default)
def upper(net: Network, x: Value, offset: Size) -> Value:
    return net.where(_offsets(net) < offset, 0, x)


def _others(rank: int, first: int, second: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in (first % rank, second % rank)]


@converter(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(net: Network, x: Value, offset: int, first: int, second: int) -> Value:
    x = net.permute(x, [*_others(x.ndim, first, second), first % x.ndim, second % x.ndim])
    width = x.size(-1)
    places = net.arange(net.shape[-1]) * (width + 1) + (offset if offset >= 0 else width * -offset)
    return take(net, merged(net, x, x.ndim - 2, 2), places, -1)


@converter(aten.diagonal_scatter.default)
def onto_diagonal(net: Network, x: Operand, source: Value, offset: int, first: int, second: int) -> Value:
    rank = source.ndim + 1
    rows = take(net, source, clamped(net, counting(net, net.shape[first], 0, 2) + min(offset, 0), 0,
                                     source.size(-1) - 1), -1)  # fmt: skip
    order = [*_others(rank, first, second), first % rank, second % rank]
    rows = net.permute(rows, [order.index(axis) for axis in range(rank)])
    return net.where(_offsets(net, first, second).equals(offset), rows, x, net.dtype)


@converter(aten.diag_embed.default)
def diag_embed(net: Network, source: Value, offset: int, first: int, second: int) -> Value:
    return onto_diagonal(net, 0, source, offset, first, second)
