"""Norms and softmax. All of them accumulate in FP32."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from kilnrt.backends.tensorrt.axes import lined_up
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Value
from kilnrt.ir.nodes import aten


def _affine(x: Value, gain: Value | None, bias: Value | None) -> Value:
    x = x if gain is None else x * gain
    return x if bias is None else x + bias


def _standardized(net: Network, x: Value, axes: Sequence[int], epsilon: float, centre: bool = True) -> Value:
    wide = x.to(torch.float32)
    wide = wide - net.reduce("AVG", wide, axes, True) if centre else wide
    return wide / net.unary("SQRT", net.reduce("AVG", wide * wide, axes, True) + epsilon)


def _layer_norm(kind: str, net: Network, x: Value, shape: Any, gain: Any, bias: Any, epsilon: float, *_: Any) -> Value:
    axes = range(-len(shape), 0)
    if not all(isinstance(size, int) for size in shape):
        return _affine(_standardized(net, x, axes, epsilon), gain, bias)
    gain = net.constant(torch.ones(shape)) if gain is None else gain
    bias = net.constant(torch.zeros(shape)) if bias is None else bias
    return net.apply(kind, *net.aligned(x, gain, bias, dtype=x.dtype), net.axes(x, axes), epsilon=epsilon)


converter(aten.layer_norm.default)(partial(_layer_norm, "normalization"))
converter(aten.layer_norm.default, since={"tensorrt": (10, 15)})(partial(_layer_norm, "normalization_v2"))


@converter(aten.rms_norm.default)
def rms_norm(net: Network, x: Value, shape: Any, gain: Value | None, epsilon: float | None) -> Value:
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    return _affine(_standardized(net, x, range(-len(shape), 0), epsilon, centre=False).to(x.dtype), gain, None)


@converter(aten.group_norm.default)
def group_norm(net: Network, x: Value, groups: int, gain: Any, bias: Any, epsilon: float, *_: Any) -> Value:
    normal = _standardized(net, net.reshape(x, [x.size(0), groups, -1]), [2], epsilon)
    return _affine(net.reshape(normal, x.shape), *_per_channel(net, x, gain, bias))


def _per_channel(net: Network, x: Value, *vectors: Any) -> list[Any]:
    return [vector if vector is None else lined_up(net, vector.to(torch.float32), 1, x.ndim) for vector in vectors]


def _channel_norm(first_axes: list[int], net: Network, x: Value, *args: Any) -> Value:
    """Batch and instance norm differ in whether their own statistics also run over the batch."""
    (gain, bias, mean, variance), (from_input, _, epsilon, _) = _per_channel(net, x, *args[:4]), args[4:]
    if from_input:
        return _affine(_standardized(net, x, [*first_axes, *range(2, x.ndim)], epsilon), gain, bias)
    return _affine((x - mean) / net.unary("SQRT", variance + epsilon), gain, bias)


converter(aten.batch_norm.default)(partial(_channel_norm, [0]))
converter(aten.instance_norm.default)(partial(_channel_norm, []))


@converter(aten.softmax.int)
def softmax(net: Network, x: Value, axis: int, *_: Any) -> Value:
    if x.ndim < 2:
        return net.reshape(softmax(net, net.with_rank(x, 2), -1), x.shape)
    return net.apply("softmax", x, axes=net.axes(x, [axis]))


@converter(aten.log_softmax.int, aten._log_softmax.default)
def log_softmax(net: Network, x: Value, axis: int, *_: Any) -> Value:
    wide = x.to(torch.float32)
    shifted = wide - net.reduce("MAX", wide, [axis], True)
    return shifted - net.unary("LOG", net.reduce("SUM", net.unary("EXP", shifted), [axis], True))
