"""Moving axes about, and reading along them. What TensorRT has no layer for is mostly built from these."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.value import Operand, Size, Value


def take(net: Network, x: Value, positions: Value, axis: int) -> Value:
    """The axes of `positions` stand in for `axis`."""
    return net.apply("gather", x, positions, axis % x.ndim)


def lined_up(net: Network, x: Value, axis: int, rank: int) -> Value:
    """Broadcasts against a tensor of `rank`, with its own first axis at `axis`."""
    trailing = rank - axis % rank - x.ndim
    return net.reshape(x, x.shape + [1] * trailing) if trailing else x


def counting(net: Network, count: Size, axis: int, rank: int) -> Value:
    """0, 1, 2 and so on along one axis."""
    return lined_up(net, net.arange(count), axis, rank)


def unsqueezed(net: Network, x: Value, axis: int) -> Value:
    axis %= x.ndim + 1
    return net.reshape(x, [*x.shape[:axis], 1, *x.shape[axis:]])


def merged(net: Network, x: Value, first: int, count: int) -> Value:
    """`count` axes as one."""
    shape, last = x.shape, first + count
    return x if count == 1 else net.reshape(x, [*shape[:first], math.prod(shape[first:last]), *shape[last:]])


def moved(net: Network, x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(target % x.ndim, source % x.ndim)
    return x if order == sorted(order) else net.permute(x, order)


def corner(net: Network, x: Value, shape: Sequence[Size], fill: Operand | None = None) -> Value:
    """Cut to a shape at the far end of each axis, or with `fill` also extended."""
    if x.static_shape == tuple(shape):
        return x
    return net.window(x, [0] * x.ndim, shape, [1] * x.ndim, fill)


def replaced(numbers: Sequence[Size], axis: int, number: Size) -> list[Size]:
    return [number if index == axis % len(numbers) else other for index, other in enumerate(numbers)]


def clamped(net: Network, x: Value, low: Operand, high: Operand) -> Value:
    return net.binary("MIN", net.binary("MAX", x, low), high)


def floor_divided(net: Network, a: Size, b: Size) -> Size:
    return a // b if isinstance(a, int) and isinstance(b, int) else net.binary("FLOOR_DIV", a, b)


def is_inside(positions: Value, size: Size) -> Value:
    return (positions > -1) & (positions < size)


def from_the_start(net: Network, positions: Value, size: Size) -> Value:
    """torch counts a negative position from the end."""
    positions = positions.to(torch.int64)
    if positions.constant is not None and bool((positions.constant >= 0).all()):
        return positions
    return net.where(positions < 0, positions + size, positions)


def sliding(net: Network, count: Size, width: Size, stride: Size, padding: Size = 0, dilation: int = 1) -> Value:
    """The positions that `count` windows cover, one window a row."""
    return counting(net, count, 0, 2) * stride + (net.arange(width) * dilation - padding)


def flipped(net: Network, x: Value, axes: Iterable[int]) -> Value:
    chosen = {axis % x.ndim for axis in axes}
    start = [size - 1 if axis in chosen else 0 for axis, size in enumerate(x.shape)]
    return net.window(x, start, x.shape, [-1 if axis in chosen else 1 for axis in range(x.ndim)])


def narrowed(net: Network, x: Value, axis: int, start: Size, count: Size, step: Size = 1) -> Value:
    zeros, ones = [0] * x.ndim, [1] * x.ndim
    return net.window(x, replaced(zeros, axis, start), replaced(x.shape, axis, count), replaced(ones, axis, step))


def slice_start(net: Network, start: Size | None, size: Size) -> Size:
    """As Python reads it: from the end if negative, and never before 0."""
    if isinstance(start, Value):
        return net.binary("MAX", start + clamped(net, start * -1, 0, 1) * size, 0)
    if start is None or start >= 0:
        return start or 0
    return max(size + start, 0) if isinstance(size, int) else net.binary("MAX", size + start, 0)
