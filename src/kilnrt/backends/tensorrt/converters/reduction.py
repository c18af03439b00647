"""Reductions along axes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.network import HALF_TYPES, Network
from kilnrt.backends.tensorrt.registry import converter, has_axis
from kilnrt.backends.tensorrt.value import Value
from kilnrt.ir.nodes import aten

Axes = Sequence[int] | int | None


def _axes(x: Value, axes: Axes) -> Sequence[int]:
    return [axes] if isinstance(axes, int) else axes or range(x.ndim)


def _accumulator(net: Network, x: Value) -> Value:
    x = x.to(net.dtype)
    return x.to(torch.float32 if x.dtype in HALF_TYPES else torch.int32 if x.dtype == torch.bool else x.dtype)


def _reduce(name: str, net: Network, x: Value, axes: Axes = None, keepdim: bool = False, **_: Any) -> Value:
    return net.reduce(name, _accumulator(net, x), _axes(x, axes), keepdim)


converter(aten.sum.default, aten.sum.dim_IntList)(partial(_reduce, "SUM"))
converter(aten.mean.default, aten.mean.dim)(partial(_reduce, "AVG"))
converter(aten.prod.default, aten.prod.dim_int)(partial(_reduce, "PROD"))
converter(aten.amax.default, aten.max.default, aten.any.default, aten.any.dim, aten.any.dims)(partial(_reduce, "MAX"))
converter(aten.amin.default, aten.min.default, aten.all.default, aten.all.dim, aten.all.dims)(partial(_reduce, "MIN"))


def _extreme(name: str, net: Network, x: Value, axis: int, keepdim: bool) -> tuple[Value, Value]:
    """The extreme and its first position. TensorRT's top-k promises no order among ties."""
    x = x.to(torch.int32) if x.dtype == torch.bool else x
    best = net.reduce(name, x, [axis], True)
    positions = net.reshape(net.arange(x.size(axis)), [x.size(axis)] + [1] * (x.ndim - 1 - axis % x.ndim))
    found = x.equals(best) | net.unary("ISNAN", x) if x.dtype.is_floating_point else x.equals(best)
    first = net.reduce("MIN", net.where(found, positions.to(torch.int32), 2**31 - 1), [axis], keepdim)
    return net.reshape(best, first.shape), first


def _position(name: str, net: Network, x: Value, axis: int | None, keepdim: bool) -> Value:
    x, axis = (net.reshape(x, [-1]), 0) if axis is None else (x, axis)
    return net.reshape(_extreme(name, net, x, axis, True)[1], net.shape)


converter(aten.max.dim, check=has_axis)(partial(_extreme, "MAX"))
converter(aten.min.dim, check=has_axis)(partial(_extreme, "MIN"))
converter(aten.argmax.default, check=has_axis)(partial(_position, "MAX"))
converter(aten.argmin.default, check=has_axis)(partial(_position, "MIN"))


@converter(aten.cumsum.default, check=has_axis)
def cumsum(net: Network, x: Value, axis: int, **_: Any) -> Value:
    along = net.constant(axis % x.ndim, torch.int32)
    return net.apply("cumulative", _accumulator(net, x), along, net.trt.CumulativeOperation.SUM, False, False)


@converter(aten.var.correction, check=has_axis)
def variance(net: Network, x: Value, axes: Axes, correction: float | None = None, keepdim: bool = False) -> Value:
    x, axes = _accumulator(net, x), _axes(x, axes)
    centred = x - net.reduce("AVG", x, axes, True)
    count: Any = 1
    for axis in axes:
        count = count * x.size(axis)
    degrees = net.cast(count, x.dtype) - (1 if correction is None else correction)
    return net.reduce("SUM", centred * centred, axes, keepdim) / net.binary("MAX", degrees, 0)


def _euclidean(node: Node) -> str | None:
    return None if node.args[1] == 2 else "its order is not 2"


@converter(aten.linalg_vector_norm.default, check=_euclidean)
def vector_norm(net: Network, x: Value, order: float, axes: Axes, keepdim: bool, **_: Any) -> Value:
    x = _accumulator(net, x)
    return net.unary("SQRT", net.reduce("SUM", x * x, _axes(x, axes), keepdim))
