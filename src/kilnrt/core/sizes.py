"""Arithmetic on dynamic sizes, as plain data: a number, a `Dim`'s name, or `(operation, *operands)`."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

Expr = Any

OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "/": operator.truediv,
    "%": operator.mod,
    "**": math.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "max": max,
    "min": min,
    "float": float,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
}


def evaluate(expr: Expr, dims: Mapping[str, Any], operations: Mapping[str, Any] = OPERATIONS) -> Any:
    if isinstance(expr, str):
        return dims[expr]
    if isinstance(expr, tuple | list):
        return operations[expr[0]](*[evaluate(operand, dims, operations) for operand in expr[1:]])
    return expr


def holds(condition: Expr, dims: Mapping[str, Any]) -> bool:
    """One that divides by zero at these sizes does not."""
    try:
        return bool(evaluate(condition, dims))
    except ZeroDivisionError:
        return False


def dims_in(expr: Expr) -> set[str]:
    if isinstance(expr, tuple | list):
        return set().union(*map(dims_in, expr[1:]))
    return {expr} if isinstance(expr, str) else set()


def operations_in(expr: Expr) -> set[str]:
    return {expr[0]}.union(*map(operations_in, expr[1:])) if isinstance(expr, tuple | list) else set()


def text(expr: Expr) -> str:
    if not isinstance(expr, tuple | list):
        return str(expr)
    name, operands = expr[0], [text(operand) for operand in expr[1:]]
    if len(operands) == 2 and name not in ("max", "min"):
        return f"({operands[0]} {name} {operands[1]})"
    return f"{name}({', '.join(operands)})"
