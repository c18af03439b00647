"""Reductions along axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.axes import counting
from kilnrt.backends.tensorrt.network import HALF_TYPES, Network
from kilnrt.backends.tensorrt.registry import converter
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


def _quantify(name: str, net: Network, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    """Unlike a sum, these reduce nothing over an empty list of axes."""
    return x if axes == [] else _reduce(name, net, x, axes, keepdim)


converter(aten.any.default, aten.any.dim, aten.any.dims)(partial(_quantify, "MAX"))
converter(aten.all.default, aten.all.dim, aten.all.dims)(partial(_quantify, "MIN"))


def _extreme(name: str, net: Network, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    return net.extreme(name, x.to(torch.int32) if x.dtype == torch.bool else x, _axes(x, axes), keepdim)


converter(aten.amax.default, aten.max.default)(partial(_extreme, "MAX"))
converter(aten.amin.default, aten.min.default)(partial(_extreme, "MIN"))


def _located(name: str, net: Network, x: Value, axis: int, keepdim: bool) -> tuple[Value, Value]:
    """The extreme and its first position. TensorRT's top-k promises no order among ties."""
    if x.ndim == 0:
        return x, net.constant(0)
    x = x.to(torch.int32) if x.dtype == torch.bool else x
    best = _extreme(name, net, x, axis, True)
    positions = counting(net, x.size(axis), axis, x.ndim)
    found = x.equals(best) | x.is_nan() if x.dtype.is_floating_point else x.equals(best)
    first = net.reduce("MIN", net.where(found, positions.to(torch.int32), 2**31 - 1), [axis], keepdim)
    return net.reshape(best, first.shape), first


def _position(name: str, net: Network, x: Value, axis: int | None, keepdim: bool) -> Value:
    x, axis = (net.reshape(x, [-1]), 0) if axis is None else (x, axis)
    return net.reshape(_located(name, net, x, axis, True)[1], net.shape)


converter(aten.max.dim)(partial(_located, "MAX"))
converter(aten.min.dim)(partial(_located, "MIN"))
converter(aten.argmax.default)(partial(_position, "MAX"))
converter(aten.argmin.default)(partial(_position, "MIN"))


@converter(aten.cumsum.default)
def cumsum(net: Network, x: Value, axis: int, **_: Any) -> Value:
    if x.ndim == 0:
        return x
    along = net.constant(axis % x.ndim, torch.int32)
    return net.apply("cumulative", _accumulator(net, x), along, net.trt.CumulativeOperation.SUM, False, False)


@converter(aten.var.correction)
def variance(net: Network, x: Value, axes: Axes, correction: float | None = None, keepdim: bool = False) -> Value:
    x, axes = _accumulator(net, x), _axes(x, axes)
    centred = x - net.reduce("AVG", x, axes, True)
    count: Any = math.prod(x.size(axis) for axis in axes if x.ndim)
    degrees = net.cast(count, x.dtype) - (1 if correction is None else correction)
    return net.reduce("SUM", centred * centred, axes, keepdim) / net.binary("MAX", degrees, 0)


def _euclidean(node: Node) -> str | None:
    return None if node.args[1] == 2 else "its order is not 2"


@converter(aten.linalg_vector_norm.default, check=_euclidean)
def vector_norm(net: Network, x: Value, order: float, axes: Axes, keepdim: bool, **_: Any) -> Value:
    x = _accumulator(net, x)
    return net.unary("SQRT", net.reduce("SUM", x * x, _axes(x, axes), keepdim))
