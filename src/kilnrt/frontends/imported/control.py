"""Branches and loops: folded where the host knows the way, else `cond` and `while_loop`, else on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from kilnrt import torch_private
from kilnrt.frontends.imported.evaluator import Body
from kilnrt.frontends.imported.slicing import ENDLESS
from kilnrt.frontends.imported.values import Known, NeedsHost, as_tensor, depends_on_data, in_traced_body, known, leaves
from kilnrt.ir.nodes import SYMBOLIC

_MAX_UNROLLED_NODES = 4096


def branch(condition: Any, then: Body, otherwise: Body) -> tuple[Any, ...]:
    if (taken := _decided(condition, then)) is not None:
        return tuple((then if taken else otherwise)())
    try:
        return _cond(condition, then, otherwise)
    except NeedsHost:  # As in an exported `squeeze(axis)`. The check at the smallest sizes tells whether it matters.
        if (taken := _decided(condition, replace(then, evaluator=replace(then.evaluator, may_be_one=())))) is None:
            raise
        return tuple((then if taken else otherwise)())


def _cond(condition: Any, then: Body, otherwise: Body) -> tuple[Any, ...]:
    closure, forms = _Closure(then, otherwise), set()

    def traced(body: Body) -> Callable[..., Any]:
        def run(*operands: Any) -> tuple[torch.Tensor, ...]:
            results = _fresh(closure.open(body, operands)())
            forms.add(tuple((result.dtype, result.ndim) for result in results))
            if len(forms) > 1:  # torch may notice only after the trace, when it is too late for the host.
                raise NeedsHost
            return results

        return run

    flag = as_tensor(condition).reshape(()).bool()
    return _traced(torch.ops.higher_order.cond, flag, traced(then), traced(otherwise), closure.operands)


def repeat(
    body: Body, condition: Any, carried: Sequence[Any], trips: Any = None, counted: bool = False
) -> tuple[Any, ...]:
    """Runs `body(*carried)`, which gives `(condition, *carried, *scanned)`, at most `trips` times.

    A `counted` body takes the iteration's number and the condition first. Returns the carried values, and then
    each scanned one stacked. With no condition, the one that the body gives is ignored.
    """
    ignores_condition = condition is None
    condition = known(True, torch.bool) if condition is None else condition

    def step(inner: Body, index: Any, flag: Any, values: Sequence[Any]) -> list[Any]:
        again, *rest = inner(index, flag, *values) if counted else inner(*values)
        return [flag if ignores_condition else again, *rest]

    limit = None if trips is None else _number(trips, body)
    flag, values, count = condition, list(carried), 0
    scanned: list[Sequence[Any]] = []
    # A loop that only its condition ends is written with the largest count there is.
    unrolls = trips is None or (isinstance(limit, int) and (limit >= ENDLESS or fits_unrolled(body, limit)))
    while unrolls and fits_unrolled(body, count):
        goes_on = False if limit is not None and count >= limit else _decided(flag, body)
        if goes_on is None:
            break
        if not goes_on:
            if not scanned and len(body.block.outputs) > len(values) + 1:
                first = step(body, known(0, torch.int64), flag, values)[len(values) + 1 :]
                return (*values, *(as_tensor(item).unsqueeze(0)[:0] for item in first))
            return (*values, *(torch.stack(list(map(as_tensor, items))) for items in zip(*scanned, strict=True)))
        flag, *results = step(body, known(count, torch.int64), flag, values)
        values, count = results[: len(values)], count + 1
        scanned.append(results[len(values) :])
    if len(body.block.outputs) > len(carried) + 1:
        raise NeedsHost
    return _while_loop(body, step, condition, carried, trips)


def fits_unrolled(body: Body, iterations: int) -> bool:
    return not body.evaluator.tracing or iterations * (len(body.block.nodes) + 1) <= _MAX_UNROLLED_NODES


def _while_loop(
    body: Body, step: Callable[..., list[Any]], condition: Any, carried: Sequence[Any], trips: Any
) -> tuple[Any, ...]:
    if any(isinstance(item, list) for item in carried):
        raise NeedsHost
    closure, count = _Closure(body), len(carried)
    limit = () if trips is None else (as_tensor(trips).reshape(()).clone(),)

    def goes_on(index: torch.Tensor, flag: torch.Tensor, *rest: Any) -> torch.Tensor:
        return flag & (index < rest[count]) if limit else flag.clone()

    def advance(index: torch.Tensor, flag: torch.Tensor, *rest: Any) -> tuple[Any, ...]:
        again, *values = step(closure.open(body, rest[count + len(limit) :]), index, flag, rest[:count])
        return (index + 1, *_fresh([as_tensor(again).reshape(()), *values]))

    start = _fresh([torch.zeros((), dtype=torch.int64), as_tensor(condition).reshape(()), *carried])
    results = _traced(torch.ops.higher_order.while_loop, goes_on, advance, start, (*limit, *closure.operands))
    return results[2:]


class _Closure:
    """A traced body sees only its operands, so every tensor and symbolic size that it reads must be one."""

    def __init__(self, *bodies: Body) -> None:
        self._read = {name: body.scope[name] for body in bodies for name in body.block.free}
        operands: list[Any] = []

        def collect(item: Any) -> Any:
            if isinstance(item, torch.SymFloat | torch.SymBool):
                raise NeedsHost
            operands.append(item.clone() if isinstance(item, torch.Tensor) else item)
            return item

        _mapped(list(self._read.values()), collect)
        self.operands = tuple(operands)

    def open(self, body: Body, operands: Sequence[Any]) -> Body:
        given = iter(operands)
        return replace(body, scope={name: _mapped(v, lambda _: next(given)) for name, v in self._read.items()})


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [_mapped(item, function) for item in value]
    if isinstance(value, Known):
        return replace(value, items=_mapped(list(value.items), function), traced=_mapped(value.traced, function))
    return function(value) if isinstance(value, (torch.Tensor, *SYMBOLIC)) else value


def _fresh(values: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    """A traced body may return neither its operands nor views of them."""
    return tuple(as_tensor(item).clone(memory_format=torch.contiguous_format) for item in values)


def _traced(op: Any, *args: Any) -> tuple[Any, ...]:
    guard, token = _assuming_nothing_of_data(leaves(args)), in_traced_body.set(True)
    try:
        with guard:
            return tuple(op(*args))
    except Exception as error:  # The bodies disagree on a shape or a type, or hold what a trace cannot.
        raise NeedsHost from error
    finally:
        in_traced_body.reset(token)


def _assuming_nothing_of_data(operands: list[Any]) -> AbstractContextManager[None]:
    """What a body assumes of a size, as that something was found, would be checked even where the body is skipped."""
    sizes = [size for item in operands for size in (item.shape if isinstance(item, torch.Tensor) else [item])]
    symbols = {s for size in sizes if depends_on_data(size) for s in torch_private.sympy_expr(size).free_symbols}
    if not symbols:
        return nullcontext()
    if in_traced_body.get():  # Vetting does not nest.
        raise NeedsHost

    def vet(assumption: Any, _: Any) -> None:
        if symbols & assumption.free_symbols:
            raise NeedsHost

    return torch_private.vetting_assumptions(torch_private.fake_mode_of(operands), vet)


def _number(value: Any, body: Body) -> Any:
    if isinstance(value, Known):
        return value.items[0]
    return None if body.evaluator.tracing else value.item()


def _decided(condition: Any, body: Body) -> bool | None:
    flag = _number(condition, body)
    if not isinstance(flag, SYMBOLIC):
        return None if flag is None else bool(flag)
    flag, small = flag if isinstance(flag, torch.SymBool) else flag != 0, body.evaluator.may_be_one
    if torch_private.is_certain_from_one(flag, small):
        return True
    return False if torch_private.is_certain_from_one(torch.sym_not(flag), small) else None
