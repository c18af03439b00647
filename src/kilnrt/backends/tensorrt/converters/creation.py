"""New tensors. Small ones of a fixed size have become weights before they get here."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from kilnrt.backends.tensorrt.axes import counting
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Operand, Value
from kilnrt.ir.nodes import aten


def _filled(fill: Operand, net: Network, *_: Any, **__: Any) -> Value:
    return net.expand(net.cast(fill, net.dtype), net.shape)


converter(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)(partial(_filled, 0))
converter(aten.ones.default, aten.ones_like.default, aten.new_ones.default)(partial(_filled, 1))
converter(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)(partial(_filled, 0))
converter(aten.empty_strided.default, aten.new_empty_strided.default, aten.empty_permuted.default)(partial(_filled, 0))


@converter(aten.full.default, aten.full_like.default, aten.new_full.default, aten.scalar_tensor.default,
           aten.fill.Scalar, aten.fill.Tensor)  # fmt: skip
def full(net: Network, *args: Any, **_: Any) -> Value:
    return _filled(args[-1], net)


def _is_real(number: Operand) -> bool:
    return number.dtype.is_floating_point if isinstance(number, Value) else isinstance(number, float)


@converter(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(net: Network, *bounds: Operand, **_: Any) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    dtype = torch.float32 if net.dtype.is_floating_point and (_is_real(start) or _is_real(step)) else torch.int64
    return net.arange(net.shape[0]).to(dtype) * net.cast(step, dtype) + net.cast(start, dtype)


@converter(aten.eye.default, aten.eye.m)
def eye(net: Network, *_: Any, **__: Any) -> Value:
    return counting(net, net.shape[0], 0, 2).equals(net.arange(net.shape[1]))
