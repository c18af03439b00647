"""From torch's symbolic sizes to the plain expressions of `core.sizes`."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any

import sympy

from kilnrt.core import sizes
from kilnrt.core.inputs import Dim

_SEARCH_LIMIT = 4096
_MAX_DENOMINATOR = 64
OPERATION_OF = {
    "Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "IntTrueDiv": "/", "FloatTrueDiv": "/",
    "Mod": "%", "PythonMod": "%", "FloatPow": "**", "Max": "max", "Min": "min", "ToFloat": "float",
    "Equality": "==", "Unequality": "!=", "StrictLessThan": "<", "LessThan": "<=",
    "StrictGreaterThan": ">", "GreaterThan": ">=", "And": "and", "Or": "or", "Not": "not",
    "FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil",
    "TruncToInt": "trunc", "RoundToInt": "round",
}  # fmt: skip


def from_sympy(expr: Any, symbols: Mapping[Any, str]) -> sizes.Expr | None:
    """`None` if the value depends on more than the dims, as the size of a `nonzero` does."""
    if expr in symbols:
        return symbols[expr]
    if expr in (sympy.true, sympy.false):
        return bool(expr)
    if expr.is_Number:
        return int(expr) if expr.is_Integer else float(expr)
    operands = [from_sympy(operand, symbols) for operand in expr.args]
    name = type(expr).__name__
    if None in operands:
        return None
    if name in ("Pow", "PowByNatural") and isinstance(operands[1], int) and operands[1] > 0:
        name, operands = "Mul", operands[:1] * operands[1]
    if name == "OpaqueUnaryFn_sqrt":
        return ("**", operands[0], 0.5)
    if name not in OPERATION_OF:
        return None
    if len(operands) == 1 and (whole := _rounded(OPERATION_OF[name], operands[0])) is not None:
        return whole
    if len(operands) == 1:
        return (OPERATION_OF[name], operands[0])
    return reduce(lambda left, right: (OPERATION_OF[name], left, right), operands)


def is_short(number: float) -> bool:
    """Whether a number has so few binary digits, as 1.5 has, that its product with a size needs no rounding."""
    return abs(number) < 2**24 and number.as_integer_ratio()[1] <= _MAX_DENOMINATOR


def _rounded(rounding: str, number: sizes.Expr) -> sizes.Expr | None:
    """A rounded fraction in whole numbers, which are all that a back end can compute sizes with."""
    if rounding not in ("floor", "ceil", "trunc") or (fraction := _fraction(number, is_last=True)) is None:
        return None
    top, bottom = fraction
    if bottom == 1:
        return top
    if rounding == "trunc":
        return ("+", ("//", ("max", top, 0), bottom), ("//", ("+", ("min", top, 0), bottom - 1), bottom))
    return ("//", top if rounding == "floor" else ("+", top, bottom - 1), bottom)


def _fraction(number: sizes.Expr, is_last: bool = False) -> tuple[sizes.Expr, int] | None:
    """A numerator and a positive denominator, if floating-point arithmetic gives that very number.

    Only the last step may round: that cannot carry a small fraction across a whole number.
    """
    if isinstance(number, float):
        return number.as_integer_ratio() if is_short(number) else None
    if not isinstance(number, tuple) or number[0] in ("floor", "ceil", "trunc", "round", "//"):
        return number, 1
    parts: list[Any] = [_fraction(operand) for operand in number[1:]]
    if None in parts or number[0] not in ("float", "+", "*", "/", "%", "max", "min"):
        return None
    if number[0] == "float":
        return parts[0]
    (a, below_a), (b, below_b) = parts
    if number[0] == "*":
        return _times(a, b), below_a * below_b
    if number[0] == "/":
        is_exact = isinstance(b, int) and b > 0 and (is_last or b.bit_count() == 1)
        return (_times(a, below_b), below_a * b) if is_exact else None
    return (number[0], _times(a, below_b), _times(b, below_a)), below_a * below_b


def _times(a: sizes.Expr, b: sizes.Expr) -> sizes.Expr:
    return a * b if isinstance(a, int) and isinstance(b, int) else a if b == 1 else b if a == 1 else ("*", a, b)


def points(dims: Sequence[Dim]) -> Iterator[dict[str, int]]:
    """Every combination of sizes if there are few. Otherwise the corners and a seeded sample."""
    names = [dim.name for dim in dims]
    combinations: Iterator[Sequence[int]]
    if math.prod(dim.max - dim.min + 1 for dim in dims) <= _SEARCH_LIMIT:
        combinations = itertools.product(*(range(dim.min, dim.max + 1) for dim in dims))
    else:
        generator = random.Random(0)
        corners = itertools.product(*((dim.min, dim.opt, dim.max) for dim in dims))
        combinations = itertools.chain(
            itertools.islice(corners, _SEARCH_LIMIT),
            ([generator.randint(dim.min, dim.max) for dim in dims] for _ in range(_SEARCH_LIMIT)),
        )
    return (dict(zip(names, combination, strict=True)) for combination in combinations)


def size_range(expr: sizes.Expr, dims: Sequence[Dim]) -> tuple[int, int, int]:
    """The smallest, usual and largest value of a size, which need not grow with its dims."""
    names = sizes.dims_in(expr)
    return _size_range(expr, tuple(dim for dim in dims if dim.name in names))


@lru_cache(maxsize=4096)
def _size_range(expr: sizes.Expr, used: tuple[Dim, ...]) -> tuple[int, int, int]:
    values = [max(sizes.evaluate(expr, point), 0) for point in points(used)]
    return min(values), sizes.evaluate(expr, {dim.name: dim.opt for dim in used}), max(values)
