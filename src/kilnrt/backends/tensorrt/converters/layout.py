"""Ops that create, reshape or rearrange tensors. `passes.canonical` reduces the many views to these few."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Operand, Size, Value
from kilnrt.ir.nodes import aten, value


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


def _along(x: Value, axis: int, special: Size, other: int) -> list[Size]:
    return [special if index == axis % x.ndim else other for index in range(x.ndim)]


@converter(aten.slice.Tensor)
def slice_(net: Network, x: Value, axis: int, start: Size | None, end: Any, step: Size) -> Value:
    first: Size = 0 if start is None else start
    if isinstance(first, Value):
        first = net.binary("MAX", first + net.binary("MAX", net.binary("MIN", first * -1, 1), 0) * x.size(axis), 0)
    elif first < 0:
        size = x.size(axis)
        first = max(size + first, 0) if isinstance(size, int) else net.binary("MAX", size + first, 0)
    return net.window(x, _along(x, axis, first, 0), net.shape, _along(x, axis, step, 1))


@converter(aten.flip.default)
def flip(net: Network, x: Value, axes: list[int]) -> Value:
    flipped = {axis % x.ndim for axis in axes}
    start = [size - 1 if axis in flipped else 0 for axis, size in enumerate(x.shape)]
    return net.window(x, start, x.shape, [-1 if axis in flipped else 1 for axis in range(x.ndim)])


@converter(aten.repeat.default)
def repeat(net: Network, x: Value, repeats: Sequence[Size]) -> Value:
    x = net.with_rank(x, len(repeats))
    layer = net.layer("slice", x, [0] * x.ndim, [1] * x.ndim, [1] * x.ndim, mode=net.trt.SampleMode.WRAP)
    return net.output(net.sized(layer, shape=(2, net.shape)), x.dtype)


@converter(aten.cat.default)
def cat(net: Network, parts: Sequence[Value], axis: int) -> Value:
    return net.concatenate([part.to(net.dtype) for part in parts], axis)


def _filled(fill: Operand, net: Network, *_: Any, **__: Any) -> Value:
    return net.expand(net.cast(fill, net.dtype), net.shape)


converter(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)(partial(_filled, 0))
converter(aten.ones.default, aten.ones_like.default, aten.new_ones.default)(partial(_filled, 1))


@converter(aten.full.default, aten.full_like.default, aten.new_full.default, aten.scalar_tensor.default)
def full(net: Network, *args: Any, **_: Any) -> Value:
    return _filled(args[-1], net)


def _whole_steps(node: Node) -> str | None:
    whole = all(isinstance(value(bound), int | torch.SymInt) for bound in node.args)
    return None if whole else "its start or step is no integer"


@converter(aten.arange.default, aten.arange.start, aten.arange.start_step, check=_whole_steps)
def arange(net: Network, *bounds: Size, **_: Any) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return net.arange(net.shape[0]) * step + start
