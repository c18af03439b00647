"""The converters, by op."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.fx import Node

from kilnrt.core.errors import KilnError
from kilnrt.ir.nodes import value
from kilnrt.runtime.tensorrt_library import Library
from kilnrt.torch_private import HigherOrderOperator, OpOverload

Check = Callable[[Node], str | None]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    convert: Callable[..., Any]
    check: Check | None
    since: Mapping[str, tuple[int, int]]
    needs: Callable[[Library], str | None] | None = None

    def refusal(self, node: Node, library: Library) -> str | None:
        if library.version < (first := self.since.get(library.name, (0, 0))):
            return f"it needs {library.name} {'.'.join(map(str, first))} or later"
        return (self.needs and self.needs(library)) or (self.check and self.check(node)) or None


# By op, or by its name.
CONVERTERS: dict[Any, list[Converter]] = defaultdict(list)


def converter(
    *ops: Any,
    check: Check | None = None,
    since: Mapping[str, tuple[int, int]] | None = None,
    needs: Callable[[Library], str | None] | None = None,
) -> Callable[[F], F]:
    """Register a function that takes the `Network` and the op's arguments, with tensors as `Value`s.

    An op is `torch.ops.lib.name`, one overload of it, a `torch.library.custom_op`, or "lib::name" for one that is
    not defined yet. `check` gives a reason for refusing a node, and `needs` one for refusing a TensorRT library.
    `since` gives the first release of each library that it serves. The newest converter that takes a node is used.
    """
    keys = [key for op in ops or [None] for key in _keys(op)]

    def register(function: F) -> F:
        for key in keys:
            CONVERTERS[key].insert(0, Converter(function, check, since or {}, needs))
        return function

    return register


def _keys(op: Any) -> list[Any]:
    if isinstance(op, OpOverload | HigherOrderOperator):
        return [op]
    if hasattr(op, "overloads"):
        return [getattr(op, name) for name in op.overloads()]
    if isinstance(op, torch.library.CustomOpDef):
        op = repr(op).removeprefix("<CustomOpDef(").removesuffix(")>")
    if isinstance(op, str) and len(parts := op.strip().replace("::", ".").split(".")) in (2, 3):
        return [".".join([*parts, "default"][:3])]
    raise KilnError(
        f"A converter is registered for an op, as in @kilnrt.converter(torch.ops.lib.name), not for {op!r}. "
        "A Python function becomes an op through torch.library.custom_op."
    )


def find(node: Node, library: Library) -> Converter | str:
    """The newest converter that takes a node, or the reason that none does."""
    reason = "it has no converter"
    for candidate in (*CONVERTERS.get(str(node.target), ()), *CONVERTERS.get(node.target, ())):
        if not (refused := candidate.refusal(node, library)):
            return candidate
        reason = refused
    return reason


def has_axis(node: Node) -> str | None:
    """The check for ops that work along an axis, which torch also allows on a scalar."""
    return None if value(node.args[0]).ndim else "its input has no dimensions"
