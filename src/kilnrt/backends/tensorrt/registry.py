"""The converters, by op."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.fx import Node

from kilnrt.ir.nodes import value
from kilnrt.runtime.tensorrt_library import Library

Check = Callable[[Node], str | None]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    convert: Callable[..., Any]
    check: Check | None
    since: Mapping[str, tuple[int, int]]

    def serves(self, library: Library) -> bool:
        return library.version >= self.since.get(library.name, (0, 0))


CONVERTERS: dict[Any, list[Converter]] = defaultdict(list)


def converter(
    *ops: Any, check: Check | None = None, since: Mapping[str, tuple[int, int]] | None = None
) -> Callable[[F], F]:
    """Register a function that takes the `Network` and the op's arguments, with tensors as `Value`s.

    `check` gives a reason for refusing a node. `since` gives the first release of each library that it serves.
    """

    def register(function: F) -> F:
        for op in ops:
            CONVERTERS[op].insert(0, Converter(function, check, since or {}))
        return function

    return register


def find(node: Node, library: Library) -> Converter | str:
    """The newest converter that takes a node, or the reason that none does."""
    reason = "it has no converter"
    for candidate in CONVERTERS.get(node.target, ()):
        if not candidate.serves(library):
            reason = f"it needs {library.name} {'.'.join(map(str, candidate.since[library.name]))} or later"
        elif refused := candidate.check and candidate.check(node):
            reason = refused
        else:
            return candidate
    return reason


def has_axis(node: Node) -> str | None:
    """The check for ops that work along an axis, which torch also allows on a scalar."""
    return None if value(node.args[0]).ndim else "its input has no dimensions"
