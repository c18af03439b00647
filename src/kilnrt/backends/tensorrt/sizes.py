"""Sizes that Python computes through floats, in the integer arithmetic that TensorRT has for shapes."""

from __future__ import annotations

from fractions import Fraction
from functools import lru_cache

from kilnrt.core import sizes
from kilnrt.core.inputs import Dim
from kilnrt.core.sizes import Expr
from kilnrt.ir.symbolic import points

_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_WHOLE = {"+", "*", "//", "%", "max", "min"}
_REAL = _WHOLE - {"//", "%"} | {"/", "**", "float"}


@lru_cache(maxsize=4096)
def computable(expr: Expr, dims: tuple[Dim, ...]) -> Expr | None:
    """The same number with no rounding of a float in it, or `None`.

    TensorRT has no float64 to repeat Python's rounding with, so a float may only be a final result.
    """
    if not isinstance(expr, tuple):
        return expr
    name, *operands = expr[0], *(computable(operand, dims) for operand in expr[1:])
    if None in operands:
        return None
    if name in _ROUNDINGS:
        return _rounded(name, operands[0], dims)
    return (name, *operands) if name in _REAL or not any(map(_is_real, operands)) else None


def _is_real(expr: Expr) -> bool:
    if isinstance(expr, tuple):
        return expr[0] in _REAL - _WHOLE or any(map(_is_real, expr[1:]))
    return isinstance(expr, float)


def _rounded(name: str, real: Expr, dims: tuple[Dim, ...]) -> Expr | None:
    """A division of integers, if it agrees with Python's floats over the dims' ranges."""
    if (fraction := _fraction(real)) is None:
        return None
    top, bottom = fraction
    whole = ("//", ("+", top, ("+", bottom, -1)) if name == "ceil" else top, bottom)
    used = [dim for dim in dims if dim.name in sizes.dims_in(real)]
    try:
        agrees = all(sizes.evaluate(whole, point) == sizes.evaluate((name, real), point) for point in points(used))
    except ZeroDivisionError:
        return None
    return whole if agrees else None


def _fraction(expr: Expr) -> tuple[Expr, Expr] | None:
    if not _is_real(expr):
        return expr, 1
    if isinstance(expr, float):
        return Fraction(expr).limit_denominator(10_000).as_integer_ratio()
    match expr[0], *map(_fraction, expr[1:]):
        case "float", same:
            return same
        case "+", (a, b), (c, d):
            return ("+", ("*", a, d), ("*", c, b)), ("*", b, d)
        case "*", (a, b), (c, d):
            return ("*", a, c), ("*", b, d)
        case "/", (a, b), (c, d):
            return ("*", a, d), ("*", b, c)
    return None
