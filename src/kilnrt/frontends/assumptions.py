"""What an earlier export took for granted of its inputs.

The exported graph is its own reference, so no check of results can show that other inputs get wrong answers.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

from kilnrt.core import sizes
from kilnrt.core.errors import InputError
from kilnrt.core.inputs import Dim
from kilnrt.core.signature import Signature, TensorSpec
from kilnrt.ir.symbolic import OPERATION_OF

_OPERATORS: dict[type, str] = {
    ast.Add: "+", ast.Mult: "*", ast.FloorDiv: "//", ast.Div: "/", ast.Mod: "%", ast.Pow: "**", ast.Eq: "==",
    ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.And: "and", ast.Or: "or",
}  # fmt: skip
_FUNCTIONS = {name: name for name in sizes.OPERATIONS} | OPERATION_OF | {"Pow": "**"}
UNBOUNDED = 2**31 - 1
_AGAIN = "Export it again for these inputs, with dynamic_shapes for the sizes that vary."


@dataclass(frozen=True)
class Assumptions:
    """`operands` has each flat input by its name: a tensor's sizes as a list, a fixed Python value, or `...`.

    A size that varies is sympy's `srepr` of it, and `ranges` has the bounds of its symbols, where a lower one of 2
    means any size. `guards` are torch's further conditions, as Python.
    """

    operands: dict[str, Any]
    ranges: dict[str, tuple[int, int | None]]
    guards: Sequence[str]

    def shape(self, name: str, hints: Sequence[int]) -> list[int | Dim]:
        """An operand's sizes as they were exported. `hints` are those of the example."""
        highs = {symbol: high or UNBOUNDED for symbol, (_, high) in self.ranges.items()}

        def dim(size: sizes.Expr, hint: int) -> int | Dim:
            if any(highs[symbol] >= UNBOUNDED for symbol in sizes.dims_in(size)):
                return Dim("", opt=max(hint, 1), max=UNBOUNDED)
            low, high = sorted(int(sizes.evaluate(size, ends)) for ends in (self._lows, highs))
            return size if isinstance(size, int) else Dim(sizes.text(size), min=low, opt=max(hint, low), max=high)

        return list(map(dim, self._shapes[name], hints))

    def conditions(self, given: Sequence[Any], signature: Signature) -> tuple[sizes.Expr, ...]:
        """Those that each call must meet. `given` has a `TensorSpec` or a Python value for each operand."""
        shapes = {}
        for (name, exported), own in zip(self.operands.items(), given, strict=True):
            if isinstance(exported, list):
                if not isinstance(own, TensorSpec) or len(own.shape) != len(exported):
                    raise InputError(f"The program was exported with a tensor of {len(exported)} axes as {name!r}.")
                shapes[name] = own.shape
            elif exported is not ... and own != exported and repr(own) != repr(exported):
                raise InputError(f"The program was exported with {name}={exported!r}. {_AGAIN}")
        claims = dict(self._claims(shapes))
        for corner in ("opt", "min", "max"):
            named = signature.named(values := signature.corner(corner))
            for claim, text in claims.items():
                if not sizes.holds(claim, named):
                    where = signature.sizes_text(values) or "these shapes"
                    raise InputError(f"The program was exported for {text}, which does not hold at {where}. {_AGAIN}")
        return tuple(claim for claim in claims if sizes.dims_in(claim) and not _is_implied(claim))

    @cached_property
    def _shapes(self) -> dict[str, list[sizes.Expr]]:
        reader = _Reader({}, [], {symbol: symbol for symbol in self.ranges})
        tensors = {name: shape for name, shape in self.operands.items() if isinstance(shape, list)}
        try:
            return {name: [reader.read(str(size)) for size in shape] for name, shape in tensors.items()}
        except LookupError as error:
            raise InputError(f"An input's size cannot be read from the program: it needs {error}.") from error

    @cached_property
    def _lows(self) -> dict[str, int]:
        """A bound of 2 is meant as it stands only where a size of 1 would break a condition."""
        lows = {symbol: low if low > 2 else 1 for symbol, (low, _) in self.ranges.items()}
        broken = [claim for claim, _ in self._claims(self._shapes) if not sizes.holds(claim, lows)]
        return lows | {symbol: self.ranges[symbol][0] for claim in broken for symbol in sizes.dims_in(claim)}

    def _claims(self, shapes: Mapping[str, Any]) -> Iterator[tuple[sizes.Expr, str]]:
        reader, axes = _Reader(shapes, list(self.operands), {}), []
        for name, shape in shapes.items():
            for axis, (own, exported) in enumerate(zip(shape, self.operands[name], strict=True)):
                place, symbol = f"{name}.shape[{axis}]", _symbol_in(str(exported))
                if symbol is None or symbol in reader.symbols:
                    axes.append((own, exported, place))
                    continue
                reader.symbols[symbol], (low, high) = own, self.ranges.get(symbol, (0, None))
                if low > 2:
                    yield (">=", own, low), f"{place} >= {low}"
                if high is not None:
                    yield ("<=", own, high), f"{place} <= {high}"
        for own, exported, place in axes:
            with suppress(LookupError):
                yield ("==", own, size := reader.read(str(exported))), f"{place} == {sizes.text(size)}"
        for guard in self.guards:
            with suppress(LookupError):  # It is about something else than sizes, such as strides.
                yield reader.read(guard), re.sub(r"L\['(\w+)'\]", r"\1", guard).replace(".size()", ".shape")


def _symbol_in(size: str) -> str | None:
    """The name, if the `srepr` is of a symbol alone."""
    return match[1] if (match := re.fullmatch(r"Symbol\('(\w+)'[^()]*\)", size)) else None


def _is_implied(claim: sizes.Expr) -> bool:
    """It holds at every size, once it does at the ends of the ranges."""
    is_bound = claim[0] in ("<=", ">=") and isinstance(claim[1], str) and isinstance(claim[2], int)
    return is_bound or (claim[0] == "==" and claim[1] == claim[2])


class _Reader:
    """Python's syntax for sizes, as plain expressions. The text may come from a file, so it is never run."""

    def __init__(self, shapes: Mapping[str, Any], names: list[str], symbols: dict[str, sizes.Expr]) -> None:
        self._shapes, self._names, self.symbols = shapes, names, symbols

    def read(self, text: str) -> sizes.Expr:
        try:
            return self._expr(ast.parse(text, mode="eval").body)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise InputError(f"The program's condition {text!r:.80} cannot be read.") from error

    def _expr(self, node: ast.expr) -> sizes.Expr:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Call(ast.Name("Integer"), [number]):
                return self._expr(number)
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
                return self.symbols[name]
            case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
                return self._shapes[self._name(tensor)][axis]
            case ast.UnaryOp(ast.USub(), operand):
                return ("*", -1, self._expr(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return ("not", self._expr(operand))
            case ast.BinOp(left, ast.Sub(), right):
                return ("+", self._expr(left), ("*", -1, self._expr(right)))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return (_OPERATORS[type(op)], self._expr(left), self._expr(right))
            case ast.BoolOp(joint, operands):
                return self._applied(_OPERATORS[type(joint)], operands)
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [_, *_] as operands):
                return self._applied(_FUNCTIONS[name.removeprefix("sym_")], operands)
        raise LookupError(ast.unparse(node))

    def _applied(self, operation: str, operands: list[ast.expr]) -> sizes.Expr:
        first, *rest = map(self._expr, operands)
        return reduce(lambda left, right: (operation, left, right), rest, first) if rest else (operation, first)

    def _name(self, tensor: ast.expr) -> str:
        """Export names the input at `L['batch']['ids']` batch_ids, and that at `L['kwargs']['ids']` ids."""
        keys = re.findall(r"[a-z0-9]+", ast.unparse(tensor).lower())[1:]
        if keys[:2] == ["flat", "args"]:
            return self._names[int(keys[2])]
        by_keys = {tuple(re.findall(r"[a-z0-9]+", name.lower())): name for name in self._names}
        return by_keys.get(tuple(keys)) or by_keys[tuple(keys[1:])]
