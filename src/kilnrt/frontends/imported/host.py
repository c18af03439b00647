"""Runs an op's own function on small values that the host knows, symbolic sizes included.

Done on tensors, shape arithmetic would reach the graph, where no size has a bound. So the function runs on
stand-ins outside of the trace, while a dispatch mode notes what each ATen op does to the symbolic elements.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np
import torch

from kilnrt import torch_private
from kilnrt.frontends.imported.values import MAX_KNOWN, Known, known_from, leaves
from kilnrt.ir.nodes import SYMBOLIC
from kilnrt.ir.symbolic import is_short
from kilnrt.torch_private import is_certain, is_certain_from_one


class NotOnHost(Exception):
    """The result is large or random, or it is more than arithmetic on sizes can express."""


@dataclass(eq=False)
class _Term:
    """Arithmetic to be done once tracing resumes: the trace must see it to know the result."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return a * (1 / b) if isinstance(b, int) and b.bit_count() == 1 and is_short(1 / b) else a / b
    if _is_float(a) or _is_float(b):
        return (math.floor if rounding_mode == "floor" else math.trunc)(a / b)
    if rounding_mode == "floor" or (is_certain(a >= 0) and is_certain(b >= 0)):
        return a // b
    if b < 0:
        return -_divide(a, -b, rounding_mode)
    return torch.sym_max(a, 0) // b - torch.sym_max(-a, 0) // b


def _is_float(number: Any) -> bool:
    return isinstance(number, float | torch.SymFloat)


def _rounding(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(x) if _is_float(x) else x


def _clamp(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else torch.sym_max(x, low)
    return x if high is None else torch.sym_min(x, high)


def _holds(condition: Any) -> bool:
    """That a size is not -1 or 0 may be assumed, for the planner to check. One that is compared may go either way."""
    if isinstance(condition, torch.SymBool) and not is_certain(condition) and not is_certain(torch.sym_not(condition)):
        test = torch_private.sympy_expr(condition)
        if type(test).__name__ not in ("Equality", "Unequality"):
            raise NotOnHost
        if any(type(side).__name__.endswith("Mod") or (side.is_Number and side > 0) for side in test.args):
            raise NotOnHost  # As in `n % 2 == 0` and `n == 3`.
    return bool(condition)


def _typed(number: Any, dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        number = number if isinstance(number, bool | torch.SymBool) else number != 0
        return True if is_certain_from_one(number) else False if is_certain_from_one(torch.sym_not(number)) else number
    if isinstance(number, bool | torch.SymBool):
        number = int(_holds(number))
    if dtype.is_floating_point:  # A size stays whole, so that torch can still tell which others it equals.
        return number if isinstance(number, torch.SymInt) else torch.sym_float(number)
    return math.trunc(number) if _is_float(number) else number


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else b * alpha),
    "sub": lambda a, b, alpha=1: a - (b if alpha == 1 else b * alpha),
    "rsub": lambda a, b: b - a,
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, "floor"),
    "fmod": lambda a, b: a - _divide(a, b, "trunc") * b,
    "remainder": operator.mod,
    "reciprocal": lambda x: 1 / x,
    "abs": lambda x: torch.sym_max(x, -x),
    "relu": lambda x: torch.sym_max(x, 0),
    "maximum": torch.sym_max,
    "minimum": torch.sym_min,
    "clamp": _clamp,
    "where": lambda condition, a, b: a if _holds(condition) else b,
    "_to_copy": lambda x, **_: x,
    **{name: getattr(operator, name) for name in ("mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: _rounding(getattr(math, name)) for name in ("floor", "ceil", "trunc")},
    "round": _rounding(round),
    **dict.fromkeys(("logical_and", "bitwise_and"), operator.and_),
    **dict.fromkeys(("logical_or", "bitwise_or"), operator.or_),
    "logical_not": torch.sym_not,
    "bitwise_not": lambda x: torch.sym_not(x) if isinstance(x, bool | torch.SymBool) else -1 - x,
}
_ROUNDS = ("floor", "ceil", "trunc", "_to_copy")
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": operator.add, "prod": operator.mul, "all": operator.and_, "any": operator.or_,
    "amax": torch.sym_max, "max": torch.sym_max, "amin": torch.sym_min, "min": torch.sym_min,
}  # fmt: skip
_MOVES_FIRST = """alias cat clone detach expand flip gather index index_select permute repeat select slice split
    split_with_sizes squeeze stack t transpose unbind unsqueeze view _unsafe_view"""
# Ops that only move elements, and the positions of the arguments that they move.
_MOVES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_MOVES_FIRST.split(), (0,)),
    "select_scatter": (0, 1),
    "slice_scatter": (0, 1),
    "index_put": (0, 2),
    "index_copy": (0, 3),
    "scatter": (0, 3),
}


class Host(torch_private.TorchDispatchMode):
    """A tensor with symbolic elements holds ones. Its true elements are in `_terms`."""

    def __init__(self) -> None:
        super().__init__()
        self._terms: dict[int, tuple[torch.Tensor, list[Any]]] = {}

    def stand_in(self, value: Known) -> torch.Tensor:
        with torch_private.untraced():
            if value.is_symbolic:
                return self._note(torch.ones(value.shape, dtype=value.dtype), list(value.items))
            return torch.tensor(value.items, dtype=value.dtype, device="cpu").reshape(value.shape)

    @contextmanager
    def running(self) -> Iterator[None]:
        with torch_private.untraced(), self:
            yield

    def known(self, result: Any) -> Any:
        """What the function returned, with a `Known` for each tensor."""
        if isinstance(result, list | tuple):
            return (list if isinstance(result, list) else tuple)(map(self.known, result))
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) not in self._terms:
            return known_from(result)

        @cache
        def resolve(term: _Term) -> Any:
            return term.function(*map(number, term.operands))

        def number(item: Any) -> Any:
            return resolve(item) if isinstance(item, _Term) else item

        return Known(list(map(number, self._terms[id(result)][1])), tuple(result.shape), result.dtype)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in op.tags or _asks_for_much(op, args):
            raise NotOnHost
        if not self._is_symbolic([*args, *kwargs.values()]) or name in ("ones_like", "zeros_like", "full_like"):
            result = op(*args, **kwargs)
        elif torch_private.schema(op).is_mutable:
            raise NotOnHost
        elif name in _ELEMENTWISE:
            result = self._elementwise(op, _ELEMENTWISE[name], args, kwargs)
        elif name in _REDUCTIONS:
            result = self._reduced(op(*args, **kwargs), _REDUCTIONS[name], args[0])
        elif name in _MOVES and not kwargs and not (name == "index_put" and args[3:] == (True,)):
            result = self._moved(op, _MOVES[name], args)
        else:
            raise NotOnHost
        if any(isinstance(item, torch.Tensor) and item.numel() > MAX_KNOWN for item in leaves(result)):
            raise NotOnHost
        return result

    def _is_symbolic(self, values: Any) -> bool:
        return any(id(leaf) in self._terms for leaf in leaves(values))

    def _note(self, tensor: torch.Tensor, items: list[Any]) -> torch.Tensor:
        if not any(isinstance(item, (_Term, *SYMBOLIC)) for item in items):
            return torch.tensor(items, dtype=tensor.dtype).reshape(tensor.shape)
        tensor = torch.ones(tensor.shape, dtype=tensor.dtype)
        self._terms[id(tensor)] = tensor, items
        return tensor

    def _items(self, tensor: torch.Tensor) -> list[Any]:
        return self._terms[id(tensor)][1] if id(tensor) in self._terms else tensor.reshape(-1).tolist()

    def _elementwise(self, op: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> torch.Tensor:
        result = op(*args, **kwargs)
        if result.itemsize < 4 and result.dtype != torch.bool:  # A size may not fit.
            raise NotOnHost

        def spread(argument: Any) -> list[Any]:
            if not isinstance(argument, torch.Tensor):
                return [argument] * result.numel()
            items = self._items(argument)
            positions = torch.arange(len(items)).reshape(argument.shape).expand(result.shape)
            return [items[position] for position in positions.reshape(-1).tolist()]

        def element(*operands: Any) -> Any:
            if any(isinstance(item, SYMBOLIC) for item in operands):
                operands = _exact(op.overloadpacket.__name__, operands)
            number = _typed(function(*operands, **kwargs), result.dtype)
            return float(np.float32(number)) if type(number) is float and result.dtype == torch.float32 else number

        return self._note(result, [_Term(element, operands) for operands in zip(*map(spread, args), strict=True)])

    def _reduced(self, result: Any, function: Callable[..., Any], x: torch.Tensor) -> torch.Tensor:
        if not isinstance(result, torch.Tensor) or result.numel() != 1:
            raise NotOnHost
        return self._note(result, [reduce(lambda a, b: _Term(function, (a, b)), self._items(x))])

    def _moved(self, op: Any, moved: Sequence[int], args: Sequence[Any]) -> Any:
        """Runs the op on the elements' serial numbers, to see where each one goes."""
        items: list[Any] = []

        def numbered(argument: Any) -> Any:
            if isinstance(argument, list | tuple):
                return list(map(numbered, argument))
            if not isinstance(argument, torch.Tensor):
                raise NotOnHost
            items.extend(self._items(argument))
            return torch.arange(len(items) - argument.numel(), len(items)).reshape(argument.shape)

        def gathered(serials: torch.Tensor) -> torch.Tensor:
            like = torch.empty(serials.shape, dtype=leaves(args[0])[0].dtype)
            return self._note(like, [items[serial] for serial in serials.reshape(-1).tolist()])

        if self._is_symbolic([argument for index, argument in enumerate(args) if index not in moved]):
            raise NotOnHost
        result = op(*(numbered(argument) if index in moved else argument for index, argument in enumerate(args)))
        return gathered(result) if isinstance(result, torch.Tensor) else list(map(gathered, result))


def _exact(name: str, operands: Sequence[Any]) -> tuple[Any, ...]:
    """Sizes are computed in double precision, but the file means FP32, where 0.7 times 90 is 63 and not just under.

    So the host keeps to numbers that both hold exactly. A quotient is no such number, but rounds alike in both.
    """
    for item in operands:
        if type(item) is float and not is_short(item):
            raise NotOnHost
        if isinstance(item, torch.SymFloat) and name not in _ROUNDS and torch_private.has_quotient(item):
            raise NotOnHost
    return tuple(int(item) if type(item) is float and item.is_integer() else item for item in operands)


def _asks_for_much(op: Any, args: Sequence[Any]) -> bool:
    if op.overloadpacket is torch.ops.aten.arange:
        start, end, step = (0, args[0], 1) if len(args) == 1 else (*args, 1)[:3]
        return bool(step) and (end - start) / step > MAX_KNOWN
    names = (argument.name for argument in torch_private.schema(op).arguments)
    return any(n in ("size", "repeats") and math.prod(v) > MAX_KNOWN for n, v in zip(names, args, strict=False))
