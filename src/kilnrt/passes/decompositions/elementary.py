"""Elementary functions that keep torch's accuracy near zero, and its answers for infinities, NaN and -0."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from kilnrt.ir.nodes import aten
from kilnrt.passes.decompositions import decomposition, promoted, widened


@decomposition(aten.log1p.default)
def log1p(x: Tensor) -> Tensor:
    x = widened(x)
    return torch.where(x.abs() < 0.5, 2 * torch.atanh(x / (x + 2)), torch.log(x + 1))


@decomposition(aten.expm1.default)
def expm1(x: Tensor) -> Tensor:
    x = widened(x)
    return torch.where(x.abs() < 0.5, 2 * torch.exp(x / 2) * torch.sinh(x / 2), torch.exp(x) - 1)


@decomposition(aten.exp2.default)
def exp2(x: Tensor) -> Tensor:
    return torch.pow(2.0, widened(x))


@decomposition(aten.log2.default)
def log2(x: Tensor) -> Tensor:
    """Exact at powers of two, where models take its floor."""
    return _logarithm(widened(x), 2.0)


@decomposition(aten.log10.default)
def log10(x: Tensor) -> Tensor:
    return _logarithm(widened(x), 10.0)


def _logarithm(x: Tensor, base: float) -> Tensor:
    rough = torch.log(x) / math.log(base)
    whole = rough.round().clamp(-30, 30)
    return whole + torch.log(x / torch.pow(base, whole)) / math.log(base)


@decomposition(aten.trunc.default)
def trunc(x: Tensor) -> Tensor:
    return torch.where(x < 0, x.ceil(), x.floor()) if x.is_floating_point() else x.clone()


@decomposition(aten.frac.default)
def frac(x: Tensor) -> Tensor:
    return x - x.trunc()


@decomposition(aten.round.decimals)
def round_decimals(x: Tensor, *, decimals: int) -> Tensor:
    x, scale = widened(x), 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


@decomposition(aten.signbit.default)
def signbit(x: Tensor) -> Tensor:
    """A NaN counts as positive: no arithmetic shows its sign."""
    return (x < 0) | (widened(x).reciprocal() < 0) if x.is_floating_point() else x < 0


@decomposition(aten.copysign.Tensor, aten.copysign.Scalar)
def copysign(magnitude: Tensor, sign: Any) -> Tensor:
    magnitude, sign = map(widened, promoted(magnitude, sign))
    return torch.where(sign.signbit(), -magnitude.abs(), magnitude.abs())


@decomposition(aten.atan2.default)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = map(widened, promoted(y, x))
    slope = torch.where(y.isinf() & x.isinf(), 1, torch.where((y == 0) & (x == 0), 0, y.abs() / x.abs()))
    return torch.copysign(torch.where(x.signbit(), math.pi - slope.atan(), slope.atan()), y)


@decomposition(aten.angle.default)
def angle(x: Tensor) -> Tensor:
    x = widened(x)
    return torch.where(x.isnan(), x, torch.where(x < 0, math.pi, 0.0))


@decomposition(aten.hypot.default)
def hypot(a: Tensor, b: Tensor) -> Tensor:
    a, b = (widened(x).abs() for x in promoted(a, b))
    large = torch.maximum(a, b)
    ratio = torch.where(large > 0, torch.minimum(a, b) / large, 0)
    return torch.where(a.isinf() | b.isinf(), math.inf, large * (1 + ratio * ratio).sqrt())


@decomposition(aten.fmax.default)
def fmax(a: Tensor, b: Tensor) -> Tensor:
    a, b = promoted(a, b)
    return torch.where((a < b) | a.isnan(), b, a)


@decomposition(aten.fmin.default)
def fmin(a: Tensor, b: Tensor) -> Tensor:
    a, b = promoted(a, b)
    return torch.where((a > b) | a.isnan(), b, a)


@decomposition(aten.ldexp.Tensor)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """In two steps, since the power alone may leave the range of a float."""
    half = widened(exponent) / 2
    return widened(x) * torch.exp2(half.floor()) * torch.exp2(torch.where(half.isinf(), 0, exponent - half.floor()))


@decomposition(aten.sinc.default)
def sinc(x: Tensor) -> Tensor:
    x = widened(x) * math.pi
    return torch.where(x == 0, 1, x.sin() / x)


@decomposition(aten.log_sigmoid.default)
def log_sigmoid(x: Tensor) -> Tensor:
    x = widened(x)
    return x.clamp(max=0) - torch.log1p(torch.exp(-x.abs()))
