"""Quantisation, and products of quantised values."""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from kilnrt.frontends.imported import quantize
from kilnrt.frontends.onnx.ops import op
from kilnrt.frontends.onnx.ops.arithmetic import converted
from kilnrt.frontends.onnx.ops.convolution import conv
from kilnrt.frontends.onnx.types import NARROW, torch_type

_EXACT_IN_FP32 = 2**24 // 255**2
"""How many products of bytes can be added before FP32 rounds."""


@op("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    scale, zero_point = (_unblocked(item, x, axis, block_size) for item in (scale, zero_point))
    x, scale = (converted(item, torch_type(precision) if precision else scale.dtype) for item in (x, scale))
    if output_dtype in NARROW:
        return quantize.quantize(x, scale, zero_point, axis, *NARROW[output_dtype])
    dtype = zero_point.dtype if zero_point is not None else torch_type(output_dtype) if output_dtype else torch.uint8
    if dtype.is_floating_point and not saturate:
        return converted(x / quantize.along(scale, axis, x), dtype, saturate)
    return quantize.quantize(x, scale, zero_point, axis, dtype)


@op("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    scale, zero_point = (_unblocked(item, x, axis, block_size) for item in (scale, zero_point))
    if output_dtype:
        return converted(quantize.dequantize(x, scale.float(), zero_point, axis), torch_type(output_dtype))
    return quantize.dequantize(x, scale, zero_point, axis)


def _unblocked(values: Any, x: Tensor, axis: int, block_size: int) -> Any:
    if values is None or not block_size:
        return values
    return values.index_select(axis, torch.arange(x.shape[axis]) // block_size)


@op("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, ...]:
    low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / 255)
    zero_point = quantize.stored((-low / scale).round().clamp(0, 255), torch.uint8)
    return quantize.quantize(x, scale, zero_point, 0, torch.uint8), scale, zero_point


def _centred(x: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    return quantize.as_float(x) - (0 if zero_point is None else quantize.along(quantize.as_float(zero_point), axis, x))


@op("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    a, b = _centred(a, a_zero, -2), _centred(b, b_zero, -1)
    if not isinstance(a.shape[-1], int):
        return (a.double() @ b.double()).int()
    parts = zip(a.split(_EXACT_IN_FP32, -1), b.split(_EXACT_IN_FP32, max(b.ndim - 2, 0)), strict=True)
    return reduce(operator.add, ((left @ right).int() for left, right in parts))


@op("ConvInteger")
def conv_integer(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **settings: Any
) -> Tensor:
    x, weight = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    if math.prod(weight.shape[1:]) > _EXACT_IN_FP32:
        x, weight = x.double(), weight.double()
    return conv(x, weight, **settings).round().int()


@op("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    sums = _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)
    step = quantize.along(a_scale, -2, a).float() * quantize.along(b_scale, -1, b).float()
    return quantize.quantize(sums * step, scale.float(), zero, -1, zero.dtype)


@op("QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    operands = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0), None if bias is None else bias.float()
    sums = conv(*operands, **settings)
    return quantize.quantize(sums * (x_scale * quantize.along(weight_scale, 1, sums)), scale, zero, 1, zero.dtype)
