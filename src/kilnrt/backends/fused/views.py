"""Views as maps between indices. A kernel reads through them, so none of them moves any data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import Node

from kilnrt.backends.fused.source import Index, Writer
from kilnrt.core import sizes
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, is_op

VIEWS = (aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.expand.default, aten.contiguous.default)


def groups(old: Sequence[sizes.Expr], new: Sequence[sizes.Expr]) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of axes that a reshape maps onto each other. Axes of size 1 belong to none."""
    left, right = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    found = []
    while left or right:
        count, other = next(
            ((i, j) for i in range(1, len(left) + 1) for j in range(1, len(right) + 1)
             if _factors(old[a] for a in left[:i]) == _factors(new[a] for a in right[:j])),
            (len(left), len(right)),
        )  # fmt: skip
        found.append((left[:count], right[:other]))
        left, right = left[count:], right[other:]
    return found


def _factors(shape: Iterable[sizes.Expr]) -> tuple[int, Counter[sizes.Expr]]:
    """A product as its constant and its other factors. Equal ones are equal at every size."""
    constant, others, pending = 1, Counter[sizes.Expr](), list(shape)
    for size in pending:
        if isinstance(size, int):
            constant *= size
        elif size[0] == "*" and isinstance(size, tuple):
            pending += size[1:]
        else:
            others[size] += 1
    return constant, others


def follow_axis(graph: Graph, view: Any, axis: int, backwards: bool = False) -> int | None:
    """Where an axis of a view's input stands in its result, or the reverse, if the view keeps it whole."""
    old, new = graph.shape(view.args[0]), graph.shape(view)
    if is_op(view, aten.permute.default):
        return view.args[1][axis] if backwards else list(view.args[1]).index(axis)
    if is_op(view, aten.reshape.default):
        pairs = [pair[::-1] if backwards else pair for pair in groups(old, new)]
        return next((there[0] for here, there in pairs if here == [axis] and len(there) == 1), None)
    moved = axis + (len(old) - len(new)) * (1 if backwards else -1)
    source, result = (moved, axis) if backwards else (axis, moved)
    return moved if source >= 0 and old[source] == new[result] else None


class Indexer:
    """Index arithmetic for one kernel."""

    def __init__(self, graph: Graph, writer: Writer) -> None:
        self.graph, self.writer = graph, writer
        self._merged: dict[Any, Index] = {}

    def split(self, flat: Index, shape: Sequence[sizes.Expr]) -> list[Index]:
        index: list[Index] = []
        rest = flat
        for axis in reversed(range(len(shape))):
            outermost = all(size == 1 for size in shape[:axis])
            size = self.writer.size(shape[axis])
            index.insert(0, 0 if size == 1 else rest if outermost else rest % size)
            rest = rest if outermost else rest // size
        self._merged[self._key(index, shape)] = flat
        return index

    def merge(self, index: Sequence[Index], shape: Sequence[sizes.Expr]) -> Index:
        """The inverse of `split`. Where it undoes one, the original index is used again."""
        key, flat = self._key(index, shape), 0
        for position in range(len(key)):
            known = self._merged.get(key[: position + 1])
            flat = flat * self.writer.size(key[position][1]) + key[position][0] if known is None else known  # type: ignore[assignment]
        return flat

    def reshape(self, index: Sequence[Index], old: Sequence[sizes.Expr], new: Sequence[sizes.Expr]) -> list[Index]:
        result: list[Index] = [0] * len(new)
        for here, there in groups(old, new):
            flat = self.merge([index[axis] for axis in here], [old[axis] for axis in here])
            for axis, part in zip(there, self.split(flat, [new[axis] for axis in there]), strict=True):
                result[axis] = part
        return result

    def broadcast(self, index: Sequence[Index], operand: Node) -> list[Index]:
        shape = self.graph.shape(operand)
        return [0 if size == 1 else part for size, part in zip(shape, index[len(index) - len(shape) :], strict=True)]

    def into(self, view: Any, index: Sequence[Index]) -> list[Index]:
        """From an index into a view to the same element of the view's input."""
        source = view.args[0]
        if is_op(view, aten.reshape.default):
            return self.reshape(index, self.graph.shape(view), self.graph.shape(source))
        if is_op(view, aten.permute.default):
            return [index[list(view.args[1]).index(axis)] for axis in range(len(index))]
        if is_op(view, aten.slice.Tensor):
            _, axis, start, _, step = view.args
            moved = list(index)
            moved[axis] = index[axis] * step + self.writer.size(
                _first(self.graph.expr(start), self.graph.shape(source)[axis])
            )
            return moved
        return self.broadcast(index, source)

    def out_of(self, view: Any, index: Sequence[Index]) -> list[Index]:
        """The inverse of `into`, for the views that keep every element."""
        if is_op(view, aten.permute.default):
            return [index[axis] for axis in view.args[1]]
        return self.reshape(index, self.graph.shape(view.args[0]), self.graph.shape(view))

    @staticmethod
    def _key(index: Sequence[Index], shape: Sequence[sizes.Expr]) -> tuple[tuple[Index, sizes.Expr], ...]:
        return tuple(pair for pair in zip(index, shape, strict=True) if pair[1] != 1)


def _first(start: sizes.Expr | None, size: sizes.Expr) -> sizes.Expr:
    """Where a slice starts. A negative start counts from the end."""
    start = start or 0
    if isinstance(start, int) and start >= 0:
        return start
    expr = ("max", ("+", start, ("*", ("<", start, 0), size)), 0)
    return expr if sizes.dims_in(expr) else sizes.evaluate(expr, {})


def usual_count(graph: Graph, shape: Sequence[sizes.Expr]) -> int:
    """The number of elements at the usual sizes, which is what kernels are tuned for."""
    named = graph.signature.named(graph.signature.corner("opt"))
    return math.prod(sizes.evaluate(size, named) for size in shape)
