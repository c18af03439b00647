"""A model file's graph, in a form that belongs to no format. Values are known by their names."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch

if TYPE_CHECKING:
    from kilnrt.frontends.imported.table import OpTable

Shape = tuple[int | str | None, ...]
"""A string names a size that varies, and `None` stands for one without a name."""


@dataclass(eq=False)
class Node:
    """`None` marks an absent input or output. A branch or loop body is an attribute that holds a `Block`.

    `module` is the path of the layer that the node came from, and `version` that of the format's op set.
    `shapes` holds what the file says of each output, which matters only for an op that runs on the host.
    """

    op: str
    inputs: list[str | None]
    outputs: list[str | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    module: str = ""
    version: int = 0
    shapes: list[Shape | None] = field(default_factory=list)

    @property
    def blocks(self) -> list[Block]:
        return [item for item in self.attributes.values() if isinstance(item, Block)]

    @property
    def reads(self) -> list[str]:
        """The inputs, and the values that the node's blocks take from around them."""
        named = [name for name in self.inputs if name is not None]
        return list(dict.fromkeys([*named, *(name for block in self.blocks for name in block.free)]))

    def __str__(self) -> str:
        label = self.name or self.module or next(filter(None, self.outputs), "")
        return f"{self.op} ({label!r:.120})" if label else self.op


@dataclass(eq=False)
class Block:
    """Nodes in the order in which they run. They also see the values of the blocks around this one."""

    inputs: list[str]
    nodes: list[Node]
    outputs: list[str]

    @cached_property
    def free(self) -> list[str]:
        """The names that the block reads before it defines them."""
        defined: set[str | None] = set(self.inputs)
        free: list[str] = []
        for node in self.nodes:
            free += [name for name in node.reads if name not in defined]
            defined.update(node.outputs)
        return list(dict.fromkeys([*free, *(name for name in self.outputs if name not in defined)]))

    @cached_property
    def schedule(self) -> list[tuple[Node, list[str]]]:
        """The nodes that the outputs need, each with the values that nothing reads after it."""
        live, steps = set(self.outputs), []
        for node in reversed(self.nodes):
            if live.intersection(node.outputs):
                live.difference_update(node.outputs)
                last_read = [name for name in node.reads if name not in live]
                steps.append((node, [name for name in last_read if name not in node.outputs]))
                live.update(last_read)
        return steps[::-1]

    def walk(self) -> Iterator[Node]:
        """Every node that can run, at any depth."""
        for node, _ in self.schedule:
            yield node
            for block in node.blocks:
                yield from block.walk()


@dataclass(frozen=True)
class Declared:
    """An input as the file describes it. `shape` is `None` where not even the rank is given."""

    name: str
    dtype: torch.dtype
    shape: Shape | None


class Runtime(Protocol):
    """The format's own runtime. It is the reference, and it runs the ops that the table lacks."""

    @property
    def name(self) -> str: ...

    def load(self) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
        """The whole model, as a function of its inputs in their declared order."""

    def describe(self, node: Node, inputs: list[Any]) -> str:
        """One op as text, for the front end's `run_step`. The inputs' types and ranks are known, not their data."""


@dataclass(eq=False)
class Model:
    """`inputs` runs parallel to `main.inputs`. A refit may change `weights`, but never `constants`.

    `nest` puts the outputs into the structure that a live model returns. `result_names` are the outputs'
    names for other tools, where they differ from `main.outputs`.
    """

    ops: OpTable
    main: Block
    inputs: list[Declared]
    weights: dict[str, torch.Tensor]
    constants: dict[str, torch.Tensor] = field(default_factory=dict)
    name: str = "the model"
    path: Path | None = None
    runtime: Runtime | None = None
    nest: Callable[[list[Any]], Any] | None = None
    result_names: list[str] | None = None
