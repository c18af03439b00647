"""Remainders of floats. `a - trunc(a / b) * b` rounds twice, so the division is done on integer mantissas."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from kilnrt.ir.nodes import aten
from kilnrt.passes.decompositions import decomposition, promoted, require, widened
from kilnrt.passes.decompositions.integers import powers_of_two

_LOWEST, _HIGHEST = -149, 104  # The exponents of the last bit of an FP32 number.
_STEP_BITS = 36  # What an int64 has room for beside a mantissa.


def _floats(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    a, b = promoted(a, b)
    require(a.dtype in (torch.float16, torch.bfloat16, torch.float32), "only remainders of floats are spelled out")
    return a, b


def _unit_exponent(x: Tensor) -> Tensor:
    """`x` is a whole multiple of two to this power, and under 2**27 times it."""
    return ((torch.log(x) / math.log(2)).floor() - 24).clamp(_LOWEST, _HIGHEST).long()


def _unit(exponent: Tensor) -> Tensor:
    table = torch.arange(_LOWEST, _HIGHEST + 1, dtype=torch.float64, device=exponent.device).exp2().float()
    return table.index_select(0, (exponent - _LOWEST).reshape(-1)).reshape(exponent.shape)


@decomposition(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(a: Any, b: Any) -> Tensor:
    a, b = _floats(a, b)
    span = 41 if a.dtype == torch.float16 else _HIGHEST - _LOWEST
    a, b = widened(a), widened(b)
    dividend = torch.where(a.abs() < math.inf, a.abs(), 1)
    divisor = torch.where((b.abs() < math.inf) & (b != 0), b.abs(), 1)
    low = _unit_exponent(divisor)
    high = torch.maximum(_unit_exponent(dividend), low)
    rest, modulus = (dividend / _unit(high)).long(), (divisor / _unit(low)).long()
    for done in range(0, span, _STEP_BITS):
        rest = (rest * powers_of_two((high - low - done).clamp(0, _STEP_BITS), torch.int64)).fmod(modulus)
    size = rest.float() * _unit(low)
    is_defined = (a.abs() < math.inf) & (b.abs() > 0)
    return torch.where(a.abs() < b.abs(), a, torch.where(is_defined, torch.where(a < 0, -size, size), math.nan))


def _wraps(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


@decomposition(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(a: Any, b: Any) -> Tensor:
    a, b = _floats(a, b)
    rest = a.fmod(b)
    return torch.where(_wraps(rest, b), rest + b, rest)


@decomposition(aten.floor_divide.default, aten.floor_divide.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(a: Any, b: Any, *, rounding_mode: str | None = "floor") -> Tensor:
    if rounding_mode is None:
        return torch.div(a, b)
    a, b = _floats(a, b)
    if rounding_mode == "trunc":
        return (a / b).trunc()
    rest, a, b = widened(a.fmod(b)), widened(a), widened(b)
    return torch.where(b == 0, a / b, ((a - rest) / b - _wraps(rest, b).float()).round())
