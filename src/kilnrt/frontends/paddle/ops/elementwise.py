"""Arithmetic, comparisons and casts."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from kilnrt.frontends.imported.table import Number, Operand, Scalar, Shaped
from kilnrt.frontends.paddle.ops.table import is_exactly, op

_UNARY = """abs acos acosh asin asinh atan atanh bitwise_not cos cosh erf exp expm1 isfinite isinf isnan log log10
    log1p log2 logical_not reciprocal rsqrt sin sinh sqrt tan"""
_ROUNDINGS = {"ceil": torch.ceil, "floor": torch.floor, "trunc": torch.trunc, "rint": torch.round}
_OF_TENSORS = """atan2 bitwise_and bitwise_or bitwise_xor fmax fmin logical_and logical_or logical_xor maximum
    minimum"""
_OPERATORS = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "remainder": operator.mod,
    "floor_divide": operator.floordiv, "elementwise_pow": operator.pow, "equal": operator.eq, "not_equal": operator.ne,
    "less_than": operator.lt, "less_equal": operator.le, "greater_than": operator.gt, "greater_equal": operator.ge,
}  # fmt: skip


def unary(name: str, function: Callable[[Tensor], Tensor]) -> None:
    @op(name)
    def apply(x: Tensor) -> Tensor:
        return function(x)


def _of_tensors(name: str) -> None:
    @op(name)
    def apply(x: Tensor, y: Tensor) -> Tensor:
        return getattr(torch, name)(x, y)


def _of_operands(name: str) -> None:
    @op(name)
    def apply(x: Operand, y: Operand) -> Tensor:
        return _OPERATORS[name](x, y)


for _name in _UNARY.split():
    unary(_name, getattr(torch, _name))
for _name, _rounding in _ROUNDINGS.items():
    unary(_name, _rounding)
for _name in _OF_TENSORS.split():
    _of_tensors(_name)
for _name in _OPERATORS:
    _of_operands(_name)
unary("square", lambda x: x**2)
unary("sign", lambda x: torch.where(x.isnan(), x, x.sign()) if x.is_floating_point() else x.sign())


@op("align")
def align(x: Tensor, other: Shaped, axis: int) -> Tensor:
    """Legacy broadcasting, in which the operand of lower rank starts at `axis` of the other."""
    missing = other.ndim - axis % max(other.ndim, 1) - x.ndim
    return x.reshape([*x.shape] + [1] * missing) if missing > 0 and x.ndim < other.ndim else x


@op("divide")
def divide(x: Operand, y: Operand) -> Tensor:
    if (x if isinstance(x, Tensor) else y).is_floating_point():
        return x / y
    return torch.div(x, y, rounding_mode="trunc")


@op("add_n")
def add_n(inputs: list[Tensor]) -> Tensor:
    return reduce(operator.add, inputs)


@op("pow")
def power(x: Tensor, y: Scalar = 1.0) -> Tensor:
    return x ** as_type_of(x, y)


@op("round")
def round_(x: Tensor, decimals: int = 0) -> Tensor:
    if not x.is_floating_point():
        return x
    return (x * 10.0**decimals).round() / 10.0**decimals if decimals else x.round()


@op("scale")
def scale(x: Tensor, scale: Scalar = 1.0, bias: Number = 0.0, bias_after_scale: bool = True) -> Tensor:
    factor, shift = as_type_of(x, scale), as_type_of(x, bias)
    y = x if bias_after_scale or is_exactly(shift, 0) else x + shift
    y = y if is_exactly(factor, 1) else y * factor
    return (y if not bias_after_scale or is_exactly(shift, 0) else y + shift).to(x.dtype)


@op("increment")
def increment(x: Tensor, value: Number = 1.0) -> Tensor:
    return x + as_type_of(x, value)


@op("clip")
def clip(x: Tensor, min: Scalar, max: Scalar) -> Tensor:
    """Paddle gives a missing bound as the largest number of 32 bits, which clips infinities too."""
    limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
    low = None if isinstance(min, int | float) and min < limits.min else as_type_of(x, min)
    high = None if isinstance(max, int | float) and max > limits.max else as_type_of(x, max)
    if isinstance(low, Tensor) != isinstance(high, Tensor) and low is not None and high is not None:
        return x.clamp(min=low).clamp(max=high)
    return x if low is None and high is None else x.clamp(low, high)


@op("cast")
def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


@op("where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)


@op("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Scalar) -> Tensor:
    return torch.where(mask, as_type_of(x, value), x)


@op("lerp")
def lerp(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    return x + weight * (y - x)


@op("logit")
def logit(x: Tensor, eps: float = 1e-6) -> Tensor:
    x = x.clamp(eps, 1 - eps) if eps else x
    return (x / (1 - x)).log()


def as_type_of(x: Tensor, number: Any) -> Any:
    """Paddle converts a scalar to its tensor's type before it computes."""
    return as_type(number, x.dtype)


def as_type(number: Any, dtype: torch.dtype) -> Any:
    if isinstance(number, Tensor):
        return number.reshape(()).to(dtype)
    if dtype == torch.bool:
        return number != 0
    if dtype.is_floating_point or dtype.is_complex:
        return number
    if isinstance(number, float) and not (math.isfinite(number) and abs(number) < 2**63):
        return torch.iinfo(dtype).max if number > 0 else torch.iinfo(dtype).min
    return torch.sym_int(number)
