"""Ops that reshape or rearrange tensors. `passes.canonical` reduces the many views to these few."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from kilnrt.backends.tensorrt.axes import counting, flipped, replaced, slice_start, take
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Size, Value
from kilnrt.ir.nodes import arguments, aten, is_multiple, is_op, value


@converter(aten._to_copy.default, aten.contiguous.default)
def identity(net: Network, x: Value, **_: Any) -> Value:
    return x.to(net.dtype)


@converter(aten.reshape.default)
def reshape(net: Network, x: Value, _: Any) -> Value:
    return net.reshape(x, net.shape)


@converter(aten.permute.default)
def permute(net: Network, x: Value, order: list[int]) -> Value:
    return net.permute(x, [axis % x.ndim for axis in order])


@converter(aten.expand.default)
def expand(net: Network, x: Value, _: Any, implicit: bool = False) -> Value:
    return net.expand(x, net.shape)


@converter(aten.slice.Tensor)
def slice_(net: Network, x: Value, axis: int, start: Size | None, end: Any, step: Size) -> Value:
    first = replaced([0] * x.ndim, axis, slice_start(net, start, x.size(axis)))
    return net.window(x, first, net.shape, replaced([1] * x.ndim, axis, step))


@converter(aten.flip.default)
def flip(net: Network, x: Value, axes: list[int]) -> Value:
    return flipped(net, x, axes) if x.ndim else x


@converter(aten.roll.default)
def roll(net: Network, x: Value, shifts: Sequence[Size], axes: Sequence[int]) -> Value:
    rolled = x if axes and x.ndim else net.reshape(x, [-1])
    for shift, axis in zip(shifts, axes or [0], strict=True):
        size = rolled.size(axis)
        positions = net.arange(size) - shift
        rolled = take(net, rolled, positions - net.binary("FLOOR_DIV", positions, size) * size, axis)
    return rolled if axes and x.ndim else net.reshape(rolled, x.shape)


@converter(aten.repeat.default)
def repeat(net: Network, x: Value, repeats: Sequence[Size]) -> Value:
    if not repeats:
        return x
    x = net.with_rank(x, len(repeats))
    layer = net.layer("slice", x, [0] * x.ndim, [1] * x.ndim, [1] * x.ndim, mode=net.trt.SampleMode.WRAP)
    return net.output(net.sized(layer, shape=(2, net.shape)), x.dtype)


@converter(aten.cat.default)
def cat(net: Network, parts: Sequence[Value], axis: int) -> Value:
    return net.concatenate([part.to(net.dtype) for part in parts], axis)


def _within_its_input(node: Node) -> str | None:
    """Strides count through the source's memory, which only a contiguous tensor shares with an engine."""
    source, shape, strides, offset = arguments(node).values()
    x, numbers = value(source), [*shape, *strides, offset or 0]
    if not is_op(source, aten.contiguous.default) or not (offset is None or is_multiple(x.storage_offset(), 0)):
        return "it depends on how its input lies in memory"
    if not all(isinstance(number, int) for number in (*numbers, x.numel())):
        return "its strides cannot be checked against a size that varies"
    last = numbers[-1] + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return None if last < x.numel() else "it reads beyond its input"


@converter(aten.as_strided.default, aten.as_strided_copy.default, check=_within_its_input)
def as_strided(net: Network, x: Value, shape: list[int], strides: list[int], offset: int | None) -> Value:
    places = net.constant(offset or 0)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        places = places + counting(net, size, axis, len(shape)) * stride
    return take(net, net.reshape(x, [-1]), places, 0)
