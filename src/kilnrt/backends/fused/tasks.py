"""What each kernel computes, and where its results live."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch.fx import Node

from kilnrt.backends.fused.source import EIGHT_BITS
from kilnrt.core.sizes import Expr
from kilnrt.ir.graph import Graph
from kilnrt.ir.packing import Packing


@dataclass(eq=False)
class Buffer:
    """`make` computes a constant from the weights. A buffer without it is written at run time."""

    dtype: torch.dtype
    count: Expr
    make: Callable[[], torch.Tensor] | None = None


@dataclass(frozen=True)
class Stored:
    """A node's value in memory. `order` lists its axes from the outermost to the innermost."""

    buffer: Buffer
    order: tuple[int, ...]


@dataclass(frozen=True)
class Sums:
    """The sum and the sum of squares of each row of `holder`, in `slots` parts of `group` columns.

    The kernel that writes `holder` writes these too, so a norm needs no kernel of its own.
    """

    buffer: Buffer
    holder: Node
    axis: int
    group: int
    slots: int


@dataclass(eq=False)
class Task:
    """One kernel, which writes `root`. A tile's columns run along its `axis`.

    A product's `chain` leads from its `accumulators` to `root`. There are two of them for a gated layer.
    """

    kind: Literal["product", "attention", "mean", "any", "pointwise"]
    node: Node
    root: Node
    axis: int = 0
    accumulators: tuple[Node, ...] = ()
    chain: tuple[Node, ...] = ()
    sums: Sums | None = None
    stores: bool = True


@dataclass
class Schedule:
    """A node that is not in `stored` is computed inside each kernel that reads it.

    `counters` has one for each tile of a split product. They are zero between kernels, so all share them.
    """

    graph: Graph
    counters: Buffer
    tasks: list[Task] = field(default_factory=list)
    stored: dict[Node, Stored] = field(default_factory=dict)
    sums: dict[Node, Sums] = field(default_factory=dict)
    constants: dict[Any, Buffer] = field(default_factory=dict)

    @cached_property
    def packing(self) -> Packing:
        return Packing(self.graph.weights)

    def weight(self, node: Any) -> torch.Tensor:
        return self.packing.weight(str(node.target))

    def is_quantized(self, node: Node) -> bool:
        """Whether memory holds a node's steps in 8 bits, in place of its values."""
        return node in self.stored and self.stored[node].buffer.dtype in EIGHT_BITS.values()

    def constant(self, key: Any, dtype: torch.dtype, make: Callable[[], torch.Tensor]) -> Buffer:
        return self.constants.setdefault(key, Buffer(dtype, 0, make))
