"""Special functions, to about the precision of FP32. The polynomials are fitted to torch's FP64 answers."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from numpy.polynomial import Chebyshev
from numpy.polynomial.chebyshev import cheb2poly
from torch import Tensor, special

from kilnrt.ir.nodes import aten
from kilnrt.passes.decompositions import decomposition, require

_STIRLING_FROM = 6


def _fitted(
    function: Callable[[Tensor], Tensor], degree: int, middle: float, top: float = 1
) -> Callable[[Tensor], Tensor]:
    """A polynomial in `(x - middle) / (x + middle)`, which runs from -1 at 0 to 1 at infinity. It holds up to `top`."""

    def sampled(q):  # type: ignore[no-untyped-def]
        return function(torch.from_numpy(middle * (1 + q) / (1 - q))).numpy()

    coefficients = cheb2poly(Chebyshev.interpolate(sampled, degree, [-1, top]).coef).tolist()

    def evaluate(x: Tensor) -> Tensor:
        q = (3 - top) / (1 + top) - 4 * middle / (1 + top) / (x + middle)  # Stretched to end at 1.
        result = q * coefficients[-1] + coefficients[-2]
        for coefficient in reversed(coefficients[:-2]):
            result = result * q + coefficient
        return result

    return evaluate


def _single(x: Tensor) -> Tensor:
    require(x.dtype != torch.float64, "its approximation serves FP32 at most")
    return x.float()


def _quantile_ratio(w: Tensor) -> Tensor:
    """erfinv(x) / x / (1 + w), where w * w = -log(1 - x * x)."""
    x = (-torch.expm1(-w * w)).sqrt()
    return -special.ndtri(torch.exp(-w * w) / (1 + x) / 2) / math.sqrt(2) / x / (1 + w)


_erfcx = _fitted(lambda x: special.erfcx(x) * (1 + x), 11, 3)
_i0e = _fitted(lambda x: special.i0e(x) * (1 + x).sqrt(), 18, 5)
_i1e = _fitted(lambda x: special.i1e(x) * (1 + x) ** 1.5 / x, 18, 5)
_quantile = _fitted(_quantile_ratio, 20, 3, top=0.55)


@decomposition(aten.special_erfcx.default)
def erfcx(x: Tensor) -> Tensor:
    x = _single(x)
    positive = _erfcx(x.abs()) / (1 + x.abs())
    return torch.where(x < 0, 2 * torch.exp(x * x) - positive, positive)


@decomposition(aten.erfc.default)
def erfc(x: Tensor) -> Tensor:
    x = _single(x)
    return torch.where(x < 0.5, 1 - x.erf(), erfcx(x.abs()) * torch.exp(-x * x))


@decomposition(aten.special_log_ndtr.default)
def log_ndtr(x: Tensor) -> Tensor:
    t = _single(x) / math.sqrt(2)
    return torch.where(x < -1, torch.log(erfcx(t.abs()) / 2) - t * t, torch.log1p(-erfc(t) / 2))


def _inverse_erf(x: Tensor, one_minus_square: Tensor) -> Tensor:
    w = torch.where(one_minus_square > 1, 0, -torch.log(one_minus_square)).sqrt()
    return x * torch.where(w.isinf(), math.inf, _quantile(w) * (1 + w))


@decomposition(aten.erfinv.default)
def erfinv(x: Tensor) -> Tensor:
    x = _single(x)
    return _inverse_erf(x, (1 - x) * (1 + x))


@decomposition(aten.special_ndtri.default)
def ndtri(p: Tensor) -> Tensor:
    p = _single(p)
    return _inverse_erf(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2)


@decomposition(aten.special_i0e.default)
def i0e(x: Tensor) -> Tensor:
    x = _single(x).abs()
    return _i0e(x) / (1 + x).sqrt()


@decomposition(aten.special_i1e.default)
def i1e(x: Tensor) -> Tensor:
    size = _single(x).abs()
    return torch.where(size.isinf(), 0, _i1e(size) * (x / (1 + size)) / (1 + size).sqrt())


@decomposition(aten.i0.default, aten.special_modified_bessel_i0.default)
def i0(x: Tensor) -> Tensor:
    return i0e(x) * _single(x).abs().exp()


@decomposition(aten.special_i1.default, aten.special_modified_bessel_i1.default)
def i1(x: Tensor) -> Tensor:
    return i1e(x) * _single(x).abs().exp()


def _reflected(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A positive stand-in for `x`, the same moved up to where Stirling's series holds, and whether it moved."""
    positive = torch.where(x < 0, 1 - x, x)
    moves = positive < _STIRLING_FROM
    return positive, torch.where(moves, positive + _STIRLING_FROM, positive), moves


@decomposition(aten.lgamma.default)
def lgamma(x: Tensor) -> Tensor:
    x = _single(x)
    positive, z, moves = _reflected(x)
    series = (
        (z - 0.5) * (z.log() - 1)
        + (math.log(2 * math.pi) - 1) / 2
        + (1 / 12 - (1 / 360 - 1 / (1260 * z * z)) / (z * z)) / z
    )
    rising = math.prod((positive + step for step in range(1, _STIRLING_FROM)), start=positive)
    result = torch.where((positive == 1) | (positive == 2), 0, torch.where(moves, series - rising.log(), series))
    mirrored = math.log(math.pi) - torch.sin(math.pi * (x - x.round())).abs().log() - result
    return torch.where(x.isinf(), math.inf, torch.where(x < 0, mirrored, result))


@decomposition(aten.digamma.default)
def digamma(x: Tensor) -> Tensor:
    x = _single(x)
    positive, z, moves = _reflected(x)
    series = z.log() - 0.5 / z - (1 / 12 - (1 / 120 - 1 / (252 * z * z)) / (z * z)) / (z * z)
    steps = sum((1 / (positive + step) for step in range(1, _STIRLING_FROM)), start=1 / positive)
    result = torch.where(moves, series - steps, series)
    mirrored = torch.where(x == x.round(), math.nan, result - math.pi / torch.tan(math.pi * (x - x.round())))
    return torch.where(x < 0, mirrored, result)
