"""Elementwise arithmetic."""

from __future__ import annotations

import math
from functools import partial, reduce

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.network import HALF_TYPES, Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Operand, Value
from kilnrt.ir.nodes import aten, value

_FLOAT_UNARY = "exp log sqrt sin cos tan sinh cosh asin acos atan asinh acosh atanh erf"


def _operands(net: Network, *operands: Operand) -> list[Value]:
    """In the result's type. As in torch, a number that a half type cannot hold lifts the op to FP32."""
    dtype = torch.int32 if net.dtype == torch.bool else net.dtype
    if dtype in HALF_TYPES and not all(_fits(operand, dtype) for operand in operands):
        dtype = torch.float32
    return net.aligned(*operands, dtype=dtype)


def _fits(operand: Operand, dtype: torch.dtype) -> bool:
    if isinstance(operand, Value):
        return operand.dtype == dtype or operand.ndim > 0
    limits = torch.finfo(dtype)
    return operand == 0 or math.isinf(operand) or limits.smallest_normal <= abs(operand) <= limits.max


@converter(aten.add.Tensor, aten.add.Scalar)
def add(net: Network, a: Operand, b: Operand, alpha: float = 1) -> Value:
    a, b, factor = _operands(net, a, b, alpha)
    return a + (b if alpha == 1 else b * factor)


@converter(aten.sub.Tensor, aten.sub.Scalar)
def sub(net: Network, a: Operand, b: Operand, alpha: float = 1) -> Value:
    a, b, factor = _operands(net, a, b, alpha)
    return a - (b if alpha == 1 else b * factor)


def _binary(name: str, net: Network, a: Operand, b: Operand) -> Value:
    return net.binary(name, *_operands(net, a, b))


converter(aten.mul.Tensor, aten.mul.Scalar)(partial(_binary, "PROD"))
converter(aten.div.Tensor, aten.div.Scalar)(partial(_binary, "DIV"))


def _extreme(name: str, net: Network, x: Operand, bound: Operand) -> Value:
    """A NaN in either operand is the result. TensorRT's own maximum and minimum may drop it."""
    x, limit = _operands(net, x, bound)
    if not x.dtype.is_floating_point:
        return net.binary(name, x, limit)
    passes = x < limit if name == "MAX" else x > limit
    is_number = limit.constant is not None and not limit.constant.isnan().any()
    return net.where(passes if is_number else passes | limit.is_nan(), limit, x)


converter(aten.maximum.default, aten.clamp_min.default, aten.clamp_min.Tensor)(partial(_extreme, "MAX"))
converter(aten.minimum.default, aten.clamp_max.default, aten.clamp_max.Tensor)(partial(_extreme, "MIN"))


def _integers_only(node: Node) -> str | None:
    return "TensorRT rounds a floating-point quotient first" if value(node).is_floating_point() else None


def _rounds_down(remainder: Value, divisor: Value) -> Value:
    """Whether a quotient that was rounded towards zero is one above its floor."""
    return ~remainder.equals(0) & ((remainder < 0) ^ (divisor < 0))


@converter(
    aten.floor_divide.default,
    aten.floor_divide.Scalar,
    aten.div.Tensor_mode,
    aten.div.Scalar_mode,
    check=_integers_only,
)
def integer_divide(net: Network, a: Operand, b: Operand, rounding_mode: str = "floor") -> Value:
    a, b = _operands(net, a, b)
    quotient = a / b
    return quotient if rounding_mode == "trunc" else quotient - _rounds_down(a - quotient * b, b).to(a.dtype)


@converter(aten.fmod.Tensor, aten.fmod.Scalar, check=_integers_only)
def fmod(net: Network, a: Operand, b: Operand) -> Value:
    a, b = _operands(net, a, b)
    return a - (a / b) * b


@converter(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, check=_integers_only)
def remainder(net: Network, a: Operand, b: Operand) -> Value:
    a, b = _operands(net, a, b)
    rest = fmod(net, a, b)
    return net.where(_rounds_down(rest, b), rest + b, rest)


def _exact_power(node: Node) -> str | None:
    exact = value(node).is_floating_point() or node.args[1] in (1, 2, 3, 4)
    return None if exact else "TensorRT raises integers to a power through floats"


@converter(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar, check=_exact_power)
def power(net: Network, base: Operand, exponent: Operand) -> Value:
    if not isinstance(exponent, Value) and exponent in (1, 2, 3, 4):
        return reduce(Value.__mul__, _operands(net, base) * int(exponent))
    if not isinstance(exponent, Value) and abs(exponent) == 0.5:
        root = net.unary("SQRT", net.cast(base, torch.float32))
        return root if exponent > 0 else net.unary("RECIP", root)
    return net.binary("POW", *net.aligned(base, exponent, dtype=torch.float32))


@converter(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default)
def clamp(net: Network, x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = x.to(net.dtype)
    x = x if low is None else _extreme("MAX", net, x, low)
    return x if high is None else _extreme("MIN", net, x, high)


def _unary(name: str, net: Network, x: Value) -> Value:
    return net.unary(name, x.to(net.dtype))


for _name in _FLOAT_UNARY.split():
    converter(getattr(aten, _name).default)(partial(_unary, _name.upper()))
converter(aten.reciprocal.default)(partial(_unary, "RECIP"))
converter(aten.abs.default)(partial(_unary, "ABS"))
converter(aten.neg.default)(partial(_unary, "NEG"))


def _rounding(name: str, net: Network, x: Value) -> Value:
    return net.unary(name, x) if x.dtype.is_floating_point else x


for _name in ("floor", "ceil", "round"):
    converter(getattr(aten, _name).default)(partial(_rounding, _name.upper()))


@converter(aten.rsqrt.default)
def rsqrt(net: Network, x: Value) -> Value:
    return net.unary("RECIP", _unary("SQRT", net, x))


@converter(aten.sign.default)
def sign(net: Network, x: Value) -> Value:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
