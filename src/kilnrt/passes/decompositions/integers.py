"""Bitwise operations and powers of integers, in integer arithmetic alone. Products wrap around, as torch's do."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kilnrt.ir.nodes import aten
from kilnrt.passes.decompositions import decomposition, promoted, require


def _overloads(*names: str) -> list[Any]:
    packets = [getattr(aten, name) for name in names]
    return [
        getattr(p, o) for p in packets for o in ("Tensor", "Scalar", "Tensor_Scalar", "Scalar_Tensor") if hasattr(p, o)
    ]


def _signed(a: Any, b: Any) -> tuple[Tensor, Tensor, int]:
    a, b = promoted(a, b)
    require(a.dtype in (torch.int32, torch.int64), "only int32 and int64 have bitwise operations")
    return a, b, torch.iinfo(a.dtype).bits


def powers_of_two(exponents: Tensor, dtype: torch.dtype) -> Tensor:
    """For exponents from 0 to one less than the type's bits."""
    table = torch.ones((), dtype=dtype, device=exponents.device) << torch.arange(
        torch.iinfo(dtype).bits, dtype=dtype, device=exponents.device
    )
    return table.index_select(0, exponents.reshape(-1)).reshape(exponents.shape)


@decomposition(aten.bitwise_not.default)
def bitwise_not(x: Tensor) -> Tensor:
    return -1 - x


@decomposition(*_overloads("bitwise_and", "__and__"))
def bitwise_and(a: Any, b: Any) -> Tensor:
    """Four bits at a time, by a table. A mask of low bits is only a remainder."""
    if isinstance(b, int) and a.dtype == torch.int64 and 0 < b < 1 << 62 and b & (b + 1) == 0:
        return a % (b + 1)
    a, b, bits = _signed(a, b)
    places = powers_of_two(torch.arange(0, bits, 4, device=a.device), a.dtype)
    digits = torch.arange(16, dtype=a.dtype, device=a.device)
    pairs = a[..., None] // places % 16 * 16 + b[..., None] // places % 16
    table = (digits[:, None] & digits).flatten()
    return (table.index_select(0, pairs.flatten()).reshape(pairs.shape) * places).sum(-1, dtype=a.dtype)


@decomposition(*_overloads("bitwise_or", "__or__"))
def bitwise_or(a: Any, b: Any) -> Tensor:
    a, b, _ = _signed(a, b)
    return a - (a & b) + b


@decomposition(*_overloads("bitwise_xor", "__xor__"))
def bitwise_xor(a: Any, b: Any) -> Tensor:
    a, b, _ = _signed(a, b)
    both = a & b
    return (a - both) + (b - both)


@decomposition(*_overloads("bitwise_left_shift", "__lshift__"))
def left_shift(a: Any, b: Any) -> Tensor:
    a, b, bits = _signed(a, b)
    return torch.where((b < 0) | (b >= bits), 0, a * powers_of_two(b.clamp(0, bits - 1), a.dtype))


@decomposition(*_overloads("bitwise_right_shift", "__rshift__"))
def right_shift(a: Any, b: Any) -> Tensor:
    a, b, bits = _signed(a, b)
    only_sign = (b < 0) | (b >= bits - 1)
    return torch.where(only_sign, -(a < 0).to(a.dtype), a // powers_of_two(b.clamp(0, bits - 2), a.dtype))


@decomposition(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(base: Any, exponent: Any) -> Tensor:
    """By repeated squaring: TensorRT's own power of integers goes through FP32."""
    known = exponent if isinstance(exponent, int) else None
    base, exponent = promoted(base, exponent)
    require(base.dtype in (torch.int32, torch.int64), "only powers of int32 and int64 are spelled out")
    result, square = torch.ones_like(base), base
    for place in range(torch.iinfo(base.dtype).bits - 1 if known is None else known.bit_length()):
        if known is None:
            result = torch.where(
                torch.div(exponent, 1 << place, rounding_mode="trunc").fmod(2) == 0, result, result * square
            )
        elif known >> place & 1:
            result = result * square
        square = square * square
    return result if known is not None else torch.where((exponent < 0) & (base.abs() != 1), 0, result)
