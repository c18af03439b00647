"""Finds `x[..., a:b] = y` behind the grid of indices that exporters write for it."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, is_multiple, is_op, is_weight, value
from kilnrt.passes.selection import Selector


@dataclass(frozen=True)
class _Ramp:
    """Indices that count up from `start` along `axis`, and repeat along the others. With no axis, all are equal."""

    start: int
    step: int = 1
    axis: int | None = None


def raise_assignments(graph: Graph, keep: Selector) -> None:
    for node in graph.calls(aten.index_put.default):
        target, indices, source, accumulates = node.args
        if not accumulates and not keep(node) and (spans := _spans(graph, target, indices, source)):  # type: ignore[arg-type]
            with graph.before(node):
                if (assigned := _assigned(graph, target, source, spans)) is not None:  # type: ignore[arg-type]
                    graph.replace(node, assigned)


def _spans(graph: Graph, target: Node, indices: list[Node], source: Node) -> list[tuple[int, int, Any]] | None:
    """The start, step and count along each indexed axis."""
    if any(index is None or value(index).dtype not in (torch.int32, torch.int64) for index in indices):
        return None
    grid, sizes = value(indices[0]).shape, value(target).shape
    ramps: list[Any] = [_ramp(graph, index) for index in indices]
    fits = all(_same(value(index).shape, grid) for index in indices)
    if None in ramps or not fits or not _same(value(source).shape, (*grid, *sizes[len(indices) :])):
        return None
    if [ramp.axis for ramp in ramps if ramp.axis is not None] != _long_axes(grid):
        return None
    spans = []
    for ramp, size in zip(ramps, sizes, strict=False):
        start = ramp.start + size if ramp.start < 0 and ramp.axis is None else ramp.start
        spans.append((start, ramp.step, 1 if ramp.axis is None else grid[ramp.axis]))
    return spans if all(isinstance(start, int) and start >= 0 for start, _, _ in spans) else None


def _assigned(graph: Graph, target: Node, source: Node, spans: list[tuple[int, int, Any]]) -> Node | None:
    sizes = value(target).shape
    shape = [*(count for _, _, count in spans), *sizes[len(spans) :]]
    partial = [axis for axis, (_, _, count) in enumerate(spans) if not is_multiple(count, sizes[axis])]
    needed = [shape[axis] for axis in partial] if _same(value(source).shape, shape) else shape
    if any(graph.expr(size) is None for size in needed):
        return None

    def written(whole: Node, axes: list[int]) -> Node:
        if not axes:
            return source if _same(value(source).shape, shape) else graph.reshape(source, shape)
        start, step, count = spans[axes[0]]
        where = (axes[0], start, graph.size(start + (count - 1) * step + 1), step)
        part = written(graph.call(aten.slice.Tensor, whole, *where), axes[1:])
        return graph.call(aten.slice_scatter.default, whole, part, *where, like=whole)

    return written(target, partial)


def _ramp(graph: Graph, node: Node) -> _Ramp | None:
    if is_weight(node):
        name = str(node.target)
        return None if graph.weights.is_trained(name) else _ramp_of_values(graph.weights.evaluate(name))
    args: Any = node.args
    if is_op(node, aten.arange.default):
        return _Ramp(0, 1, 0 if _long_axes(value(node).shape) else None)
    if is_op(node, operator.getitem) and is_op(args[0], aten.unbind.int):
        return _column(graph, args[0].args[0], args[0].args[1], args[1])
    if is_op(node, aten.slice.Tensor) and isinstance(args[2], int) and args[2] >= 0 and isinstance(args[4], int):
        x, axis, start, _, step = args
        if (ramp := _ramp(graph, x)) is None:
            return _column(graph, x, axis, start) if is_multiple(value(node).shape[axis], 1) else None
        if ramp.axis != axis % value(x).ndim:
            return ramp
        stays = ramp.axis in _long_axes(value(node).shape)
        return _Ramp(ramp.start + start * ramp.step, ramp.step * step, ramp.axis if stays else None)
    if not is_op(node, aten.expand.default, aten.reshape.default, aten.unsqueeze.default):
        return None
    if (ramp := _ramp(graph, args[0])) is None or ramp.axis is None:
        return ramp
    old, new = value(args[0]).shape, value(node).shape
    if is_op(node, aten.expand.default):
        return replace(ramp, axis=ramp.axis + len(new) - len(old))
    if not _same([old[axis] for axis in _long_axes(old)], [new[axis] for axis in _long_axes(new)]):
        return None
    return replace(ramp, axis=_long_axes(new)[_long_axes(old).index(ramp.axis)])


def _column(graph: Graph, table: Any, axis: Any, index: int) -> _Ramp | None:
    """One coordinate of indices that were joined along their last axis."""
    last = value(table).ndim - 1
    if not is_op(table, aten.cat.default) or {axis % (last + 1), table.args[1] % (last + 1)} != {last}:
        return None
    parts = table.args[0]
    return _ramp(graph, parts[index]) if all(is_multiple(value(part).shape[-1], 1) for part in parts) else None


def _ramp_of_values(values: torch.Tensor) -> _Ramp | None:
    if not values.numel():
        return None
    start = int(values.reshape(-1)[0])
    if (values == start).all():
        return _Ramp(start)
    for axis in _long_axes(values.shape):
        rows = values.movedim(axis, -1)
        step = int(rows[..., 1].reshape(-1)[0]) - start
        if step > 0 and (rows == start + step * torch.arange(rows.shape[-1], device=rows.device)).all():
            return _Ramp(start, step, axis)
    return None


def _long_axes(shape: Any) -> list[int]:
    return [axis for axis, size in enumerate(shape) if not is_multiple(size, 1)]


def _same(shape: Any, other: Any) -> bool:
    return len(shape) == len(other) and all(map(is_multiple, shape, other))
