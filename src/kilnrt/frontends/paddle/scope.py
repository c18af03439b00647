"""Turns ops that overwrite variables into blocks in which each value has one definition."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kilnrt.core import limits
from kilnrt.core.errors import CaptureError
from kilnrt.frontends.imported.graph import Block, Declared, Node
from kilnrt.frontends.paddle.schema import Malformed


@dataclass(frozen=True)
class Step:
    """A program of one op. `counts` has, for each of the op's results, None for a tensor or the length of a list."""

    program: bytes
    counts: list[int | None]


@dataclass
class Program:
    """What both readers give. `steps` makes, for a node's name, a program that holds only that op.

    `misread` says what Paddle 3 itself gets wrong in this program, which rules it out as the reference.
    `vectors` marks the results of a legacy program that have the shape [1], where Paddle 3 may give a scalar.
    """

    is_pir: bool
    inputs: list[Declared] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    parameters: dict[str, Declared] = field(default_factory=dict)
    main: Block = field(default_factory=lambda: Block([], [], []))
    op_names: set[str] = field(default_factory=set)
    steps: dict[str, Callable[[], Step]] = field(default_factory=dict)
    misread: str = ""
    vectors: list[bool] = field(default_factory=list)


class Scope:
    """One block while it is read. A variable is what the file names, and a value is one assignment to it."""

    def __init__(self, outer: Scope | None = None, repeats: bool = False) -> None:
        self.depth: int = outer.depth + 1 if outer else 0
        limits.BODY_DEPTH.require(self.depth, "it", Malformed)
        self.nodes: list[Node] = []
        self._outer, self._repeats = outer, repeats
        self._values: dict[str, str] = {}
        self._on_entry: dict[str, str] = {}
        self._count: itertools.count[int] = outer._count if outer else itertools.count()
        self._was_read: dict[str, bool] = outer._was_read if outer else {}

    def define(self, variable: str, name: str, is_parameter: bool = False) -> None:
        """An input or a parameter, whose value keeps the name that the user knows."""
        self._values[variable] = name
        if is_parameter:
            self._was_read[variable] = False

    def knows(self, variable: str) -> bool:
        return variable in self._values or bool(self._outer and self._outer.knows(variable))

    def read(self, variable: str) -> str:
        if variable in self._was_read:
            self._was_read[variable] = True
        if variable in self._values:
            return self._values[variable]
        if self._outer is None or not self.knows(variable):
            raise Malformed(f"it reads {variable!r:.80} before any op has written it")
        if not self._repeats:
            return self._outer.read(variable)
        # Whether the loop carries this variable is known only at the end of its body.
        return self._on_entry.setdefault(variable, self.fresh(variable))

    def write(self, variable: str) -> str:
        if self._was_read.pop(variable, False):
            raise CaptureError(
                f"The model writes to its parameter {variable!r}, so each call depends on the last. "
                "Pass that state in as an input, and return it."
            )
        self._values[variable] = self.fresh(variable)
        return self._values[variable]

    def fresh(self, hint: str) -> str:
        return f"{hint}#{next(self._count)}"

    def add(self, op: str, inputs: Sequence[str | None], like: Node, **attributes: Any) -> str:
        """A helper node on values, which the op `like` needs. Returns its result."""
        result = self.fresh(op)
        self.nodes.append(Node(op, list(inputs), [result], attributes, result, like.module))
        return result

    def branch(self, node: Node, arms: Sequence[tuple[Scope, Sequence[str]]], results: Sequence[str]) -> None:
        """Completes an `if`. Each arm gives variables for `results`; what it overwrites is a result too."""
        changed = list(dict.fromkeys(variable for arm, _ in arms for variable in arm._overwritten()))
        if len(arms) != 2 or any(len(given) != len(results) for _, given in arms):
            raise Malformed("the branches of an if do not fit its results")
        for name, (arm, given) in zip(("then", "otherwise"), arms, strict=True):
            node.attributes[name] = Block([], arm.nodes, [arm.read(variable) for variable in (*given, *changed)])
        node.outputs = [self.write(variable) for variable in (*results, *changed)]
        self.nodes.append(node)

    def loop(
        self, node: Node, body: Scope, arguments: Sequence[str], yields: Sequence[str], results: Sequence[str]
    ) -> None:
        """Completes a `while`, whose inputs and `yields` are the condition and then one item for each argument."""
        if not len(node.inputs) == len(yields) == len(arguments) + 1 == len(results) + 1:
            raise Malformed("the body of a while does not fit its operands")
        changed = body._overwritten()
        outputs = [body.read(variable) for variable in (*yields, *changed)]
        carried = [body._on_entry.pop(variable, "") or self.fresh(variable) for variable in changed]
        unchanged = [Node("assign", [self.read(v)], [value], {}, value) for v, value in body._on_entry.items()]
        node.attributes["body"] = Block([*arguments, *carried], unchanged + body.nodes, outputs)
        node.inputs = [*node.inputs, *map(self.read, changed)]
        node.outputs = [self.write(variable) for variable in (*results, *changed)]
        self.nodes.append(node)

    def _overwritten(self) -> list[str]:
        return [variable for variable in self._values if self._outer and self._outer.knows(variable)]


def layer_path(text: Any) -> str:
    """Paddle writes "/Sequential/Linear_1/"."""
    return text.strip("/").replace("/", ".") if isinstance(text, str) else ""


def declared_shape(sizes: Sequence[int]) -> tuple[int | None, ...]:
    limits.RANK.require(len(sizes), "a tensor in it", Malformed)
    return tuple(size if size >= 0 else None for size in sizes)
