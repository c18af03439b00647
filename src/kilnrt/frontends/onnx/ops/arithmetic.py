"""Elementwise arithmetic, logic and casts."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any

import torch
from torch import Tensor

from kilnrt.frontends.imported.table import Operand, Shaped, Unsupported
from kilnrt.frontends.imported.values import Known, as_tensor, constant
from kilnrt.frontends.onnx.ops import op
from kilnrt.frontends.onnx.types import torch_type

_UNARY: dict[str, Any] = {
    "Abs": torch.abs, "Acos": torch.acos, "Acosh": torch.acosh, "Asin": torch.asin, "Asinh": torch.asinh,
    "Atan": torch.atan, "Atanh": torch.atanh, "BitwiseNot": torch.bitwise_not, "Ceil": torch.ceil, "Cos": torch.cos,
    "Cosh": torch.cosh, "Erf": torch.erf, "Exp": torch.exp, "Expm1": torch.expm1, "Floor": torch.floor,
    "IsNaN": torch.isnan, "Log": torch.log, "Log1p": torch.log1p, "Neg": torch.neg, "Not": torch.logical_not,
    "Reciprocal": torch.reciprocal, "Round": torch.round, "Sign": torch.sign, "Sin": torch.sin, "Sinh": torch.sinh,
    "Sqrt": torch.sqrt, "Tan": torch.tan,
}  # fmt: skip
_BINARY = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Equal": operator.eq,
    "And": torch.logical_and, "Or": torch.logical_or, "Xor": torch.logical_xor,
    "BitwiseAnd": operator.and_, "BitwiseOr": operator.or_, "BitwiseXor": operator.xor,
}  # fmt: skip
_ORDERS = {"Less": operator.lt, "LessOrEqual": operator.le, "Greater": operator.gt, "GreaterOrEqual": operator.ge}
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_SIGN_BIT = -(2**63)


def signed(function: Callable[..., Any], uint64: str = "refuse") -> Callable[..., Any]:
    """PyTorch stores the wider unsigned types but cannot compute with them, so they pass through int64.

    There a uint64 keeps its "bits", or has its top bit flipped to keep its "order".
    """

    @wraps(function)
    def widened(*args: Any, **settings: Any) -> Any:
        dtype = next((item.dtype for item in args if isinstance(item, Tensor)), None)
        if dtype not in _WIDE_UNSIGNED:
            return function(*args, **settings)
        if dtype == torch.uint64 and uint64 == "refuse":
            raise Unsupported("the type uint64")
        flips = dtype == torch.uint64 and uint64 == "order"

        def wide(item: Any) -> Any:
            item = constant(item, dtype) if isinstance(item, int) else item
            if not isinstance(item, Tensor) or item.dtype != dtype:
                return item
            return item.long() ^ _SIGN_BIT if flips else item.long()

        result = function(*map(wide, args), **settings)
        return result if result.dtype == torch.bool else (result ^ _SIGN_BIT if flips else result).to(dtype)

    return widened


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor) -> Tensor:
        result = function(x)
        return result if result.dtype in (x.dtype, torch.bool) else result.to(x.dtype)

    return apply


def _binary(function: Callable[[Any, Any], Any]) -> Callable[..., Tensor]:
    def apply(a: Operand, b: Operand) -> Tensor:
        return function(a, b)

    return apply


for _name, _function in _UNARY.items():
    op(_name)(signed(_unary(_function), "bits" if _name == "BitwiseNot" else "refuse"))
for _name, _function in _BINARY.items():
    op(_name)(signed(_binary(_function), "bits"))
for _name, _function in _ORDERS.items():
    op(_name)(signed(_binary(_function), "order"))


@op("Div")
@signed
def divide(a: Operand, b: Operand) -> Tensor:
    if not (a if isinstance(a, Tensor) else b).is_floating_point():
        return torch.div(a, b, rounding_mode="trunc")
    return b.reciprocal() if isinstance(a, float) and a == 1 else torch.div(a, b)


@op("Mod")
@signed
def modulo(a: Tensor, b: Operand, *, fmod: int = 0) -> Tensor:
    if fmod:
        return torch.fmod(a, b)
    result = torch.remainder(a, b)
    return result.copysign(b) if result.is_floating_point() else result


@op("Pow")
def power(x: Tensor, exponent: Any) -> Tensor:
    is_scalar = isinstance(exponent, Known) and len(exponent.items) == 1 and exponent.traced is None
    if is_scalar and exponent.ndim <= x.ndim and x.is_floating_point():
        return x ** exponent.items[0]
    exponent = as_tensor(exponent)
    if x.is_floating_point():
        return (x ** exponent.to(x.dtype if exponent.itemsize <= x.itemsize else torch.float32)).to(x.dtype)
    return (x.double() ** exponent).to(x.dtype) if exponent.is_floating_point() else x ** exponent.to(x.dtype)


@partial(signed, uint64="bits")
def _shift(x: Tensor, amount: Tensor, *, direction: str, bits: int, is_signed: bool) -> Tensor:
    inside = (amount >= 0) & (amount < bits)
    steps = torch.where(inside, amount, bits - 1)
    if direction == "LEFT":
        return torch.where(inside, x << steps, 0)
    if is_signed:
        return x >> steps
    filled = torch.where(x < 0, (torch.full_like(x, -1) << (bits - 1 - steps)) << 1, 0) if bits == 64 else 0
    return torch.where(inside, (x >> steps) ^ filled, 0)


@op("BitShift")
def shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    return _shift(x, amount, direction=direction, bits=8 * x.itemsize, is_signed=x.dtype.is_signed)


def _extreme(pairwise: Callable[..., Tensor], limit: str) -> Callable[..., Tensor]:
    def extreme(*operands: Operand) -> Tensor:
        result = reduce(pairwise, (item for item in operands if isinstance(item, Tensor)))
        numbers = (item for item in operands if not isinstance(item, Tensor))
        return reduce(lambda x, number: x.clamp(**{limit: number}), numbers, result)

    return signed(extreme, "order")


op("Max")(_extreme(torch.maximum, "min"))
op("Min")(_extreme(torch.minimum, "max"))


@op("Sum")
def total(*operands: Operand) -> Tensor:
    return reduce(operator.add, operands)


@op("Mean")
def mean(*operands: Operand) -> Tensor:
    return total(*operands) / len(operands)


@op("Clip")
@partial(signed, uint64="order")
def clip(x: Tensor, min: Operand = None, max: Operand = None) -> Tensor:
    if min is None and max is None:
        return x
    min, max = _in_range(min, x.dtype), _in_range(max, x.dtype)
    if min is not None and max is not None and isinstance(min, Tensor) != isinstance(max, Tensor):
        return x.clamp(min=min).clamp(max=max)
    return x.clamp(*(limit.reshape(()) if isinstance(limit, Tensor) else limit for limit in (min, max)))


def _in_range(limit: Any, dtype: torch.dtype) -> Any:
    """Before opset 11 a limit is FP32 whatever the input's type, and PyTorch refuses one that overflows."""
    overflows = isinstance(limit, float) and dtype.is_floating_point and abs(limit) > torch.finfo(dtype).max
    return math.copysign(math.inf, limit) if overflows else limit


@op("Where")
def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return torch.where(condition, a, b)


@op("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative == detect_positive:
        return x.isinf() if detect_positive else torch.zeros_like(x, dtype=torch.bool)
    return x == (math.inf if detect_positive else -math.inf)


def converted(x: Tensor, dtype: torch.dtype, saturate: int = 1) -> Tensor:
    if x.dtype == dtype:
        return x
    if not (dtype.is_floating_point and dtype.itemsize == 1):
        return x.to(dtype)
    x, largest = x.float(), torch.finfo(dtype).max
    if saturate:
        return x.clamp(-largest, largest).to(dtype)
    # PyTorch's own cast to this type saturates in some releases. Past 464, a value no longer rounds to 448.
    return (torch.where(x.abs() > 464, math.nan, x) if dtype == torch.float8_e4m3fn else x).to(dtype)


@op("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return converted(x, torch_type(to), saturate)


@op("CastLike")
def cast_like(x: Tensor, like: Shaped, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return converted(x, like.dtype, saturate)


@op("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return x.view(torch_type(to))
