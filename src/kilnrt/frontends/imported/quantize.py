"""Quantisation, spelled out as arithmetic. A scale is one number, one for each index of `axis`, or full size."""

from __future__ import annotations

import torch
from torch import Tensor

_AS_FLOAT = "kilnrt_as_float"


def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    axis: int,
    dtype: torch.dtype,
    low: float | None = None,
    high: float | None = None,
) -> Tensor:
    """Rounds halves to even, and saturates at `low` and `high`, which default to the limits of `dtype`."""
    if low is None or high is None:
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        low, high = limits.min if low is None else low, limits.max if high is None else high
    steps = (x / along(scale, axis, x)).float()
    is_float8 = dtype.is_floating_point and dtype.itemsize == 1
    steps = steps if is_float8 else steps.round()
    if zero_point is not None:
        steps = steps + along(as_float(zero_point), axis, x)
    steps = steps.clamp(low, high)
    return steps.to(dtype) if is_float8 else stored(steps, dtype)


def stored(whole_numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """FP32 values that `dtype` holds exactly, in that type. `as_float` then needs no cast, which TensorRT may lack."""
    result = whole_numbers.to(dtype)
    if dtype.itemsize <= 2:
        vars(result)[_AS_FLOAT] = whole_numbers
    return result


def as_float(x: Tensor) -> Tensor:
    return vars(x)[_AS_FLOAT] if _AS_FLOAT in vars(x) else x.float()


def dequantize(x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    """The result has the scale's type."""
    steps = as_float(x) if zero_point is None else as_float(x) - along(as_float(zero_point), axis, x)
    return (steps * along(scale, axis, x).float()).to(scale.dtype)


def along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    if values.numel() == 1:
        return values.reshape(())
    return values if values.ndim == x.ndim else values.reshape([-1] + [1] * (x.ndim - 1 - axis % x.ndim))
