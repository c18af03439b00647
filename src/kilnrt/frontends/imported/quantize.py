"""Quantisation, spelled out as arithmetic. A scale is one number, one for each index of `axis`, or full size."""

from __future__ import annotations

import torch
from torch import Tensor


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
        steps = steps + along(zero_point, axis, x).float()
    return steps.clamp(low, high).to(dtype)


def dequantize(x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    """The result has the scale's type."""
    steps = x.float() if zero_point is None else x.float() - along(zero_point, axis, x).float()
    return (steps * along(scale, axis, x).float()).to(scale.dtype)


def along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    if values.numel() == 1:
        return values.reshape(())
    return values if values.ndim == x.ndim else values.reshape([-1] + [1] * (x.ndim - 1 - axis % x.ndim))
