"""Writing into a copy of a tensor.

TensorRT's scatter only overwrites. To add or otherwise combine, every place is compared with every index.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt import axes
from kilnrt.backends.tensorrt.converters.indexing import Indexed, has_masks, running_sum, with_an_axis
from kilnrt.backends.tensorrt.network import HALF_TYPES, Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Operand, Size, Value
from kilnrt.ir.nodes import arguments, aten, is_multiple, usual_size, value

_MAX_COMPARISONS = 1 << 26
_REDUCTIONS = {
    "sum": "SUM", "add": "SUM", "mean": "SUM", "prod": "PROD", "multiply": "PROD", "amax": "MAX", "amin": "MIN",
}  # fmt: skip


def _write(
    net: Network, x: Value, axis: int, index: Value, source: Value, reduce: str | None = None, with_x: bool = True
) -> Value:
    """`index` has the shape of `source`, or is a vector that lies along `axis`."""
    axis %= x.ndim
    index = index if index.ndim == x.ndim else net.with_rank(axes.lined_up(net, index, axis, x.ndim), x.ndim)
    if reduce:
        return combined(net, x, axis, index, source, reduce, with_x)
    dtype = torch.int32 if x.dtype == torch.bool else x.dtype
    operands = x.to(dtype), net.expand(index, source.shape), source.to(dtype)
    return net.apply("scatter", *operands, net.trt.ScatterMode.ELEMENT, axis=axis)


def combined(net: Network, x: Value, axis: int, index: Value, source: Value, reduce: str, with_x: bool) -> Value:
    dtype = torch.float32 if x.dtype in HALF_TYPES else torch.int32 if x.dtype == torch.bool else x.dtype
    x, name = x.to(dtype), _REDUCTIONS[reduce]
    largest = math.inf if dtype.is_floating_point else torch.iinfo(dtype).max
    neutral = {"SUM": 0, "PROD": 1, "MAX": -largest - 1, "MIN": largest}[name]
    hits = axes.unsqueezed(net, index, axis).equals(axes.counting(net, x.size(axis), axis, x.ndim + 1))
    terms = net.where(hits, axes.unsqueezed(net, source, axis), neutral, dtype)
    result = (net.extreme if name in ("MAX", "MIN") else net.reduce)(name, terms, [axis + 1], False)
    if with_x:
        joined = net.binary(name, x, result)
        drops_nan = name in ("MAX", "MIN") and dtype.is_floating_point
        result = net.where(x.is_nan() | result.is_nan(), math.nan, joined) if drops_nan else joined
    count = net.reduce("SUM", hits.to(torch.int32), [axis + 1], False)
    if reduce == "mean":
        divisor = net.binary("MAX", count + int(with_x), 1)
        result = net.binary("DIV" if dtype.is_floating_point else "FLOOR_DIV", result, divisor)
    return result if with_x else net.where(count > 0, result, x)


def _few_pairs(node: Node) -> str | None:
    given, x = arguments(node), value(node)
    if "dim" in given and x.ndim and value(given["index"]).ndim:
        count = value(given["index"]).shape[given["dim"] if value(given["index"]).ndim > 1 else 0]
    else:
        indices = [value(index) for index in given.get("indices") or [given["index"]] if index is not None]
        count = math.prod(torch.broadcast_shapes(*([usual_size(size) for size in index.shape] for index in indices)))
    if usual_size(x.numel()) * usual_size(count) > _MAX_COMPARISONS or x.ndim > 7:
        return "TensorRT has no scatter that accumulates, and this one is too large to spell out"
    return None


def _shaped_like(net: Network, result: Value, x: Value) -> Value:
    return result if result.ndim == x.ndim else net.reshape(result, x.shape)


@converter(aten.scatter.src, aten.scatter.value)
@converter(aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce.two, check=_few_pairs)
def scatter(
    net: Network, x: Value, axis: int, index: Value, source: Operand, reduce: str | None = None,
    include_self: bool = True,
) -> Value:  # fmt: skip
    target, index, source = with_an_axis(net, x), with_an_axis(net, index), net.cast(source, x.dtype)
    source = axes.corner(net, source, index.shape) if source.ndim else net.expand(source, index.shape)
    sizes = zip(value(net.node).shape, value(net.node.args[2]).shape, strict=False)
    if reduce and not all(is_multiple(*pair) for other, pair in enumerate(sizes) if other != axis % target.ndim):
        shape = axes.replaced(target.shape, axis, index.size(axis))
        index, source = axes.corner(net, index, shape, -1), axes.corner(net, source, shape, 0)
    return _shaped_like(net, _write(net, target, axis, index, source, reduce, include_self), x)


converter(aten.scatter_add.default, check=_few_pairs)(partial(scatter, reduce="sum"))


@converter(aten.index_copy.default)
@converter(aten.index_reduce.default, check=_few_pairs)
def index_copy(
    net: Network, x: Value, axis: int, index: Value, source: Value, reduce: str | None = None, include_self: bool = True
) -> Value:
    target, index, source = (with_an_axis(net, operand) for operand in (x, index, source))
    return _shaped_like(net, _write(net, target, axis, index, source, reduce, include_self), x)


@converter(aten.index_add.default, check=_few_pairs)
def index_add(net: Network, x: Value, axis: int, index: Value, source: Value, alpha: Operand = 1) -> Value:
    source = source.to(torch.int32) if source.dtype == torch.bool else source
    return index_copy(net, x, axis, index, source if alpha == 1 else source * alpha, "sum")


@converter(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(net: Network, x: Value, axis: int, index: Value, fill: Operand) -> Value:
    target, index = with_an_axis(net, x), with_an_axis(net, index)
    source = net.expand(net.cast(fill, x.dtype), axes.replaced(target.shape, axis, index.size(0)))
    return index_copy(net, x, axis, axes.from_the_start(net, index, target.size(axis)), source)


def _few_pairs_if_adding(node: Node) -> str | None:
    return _few_pairs(node) if arguments(node)["accumulate"] else None


@converter(aten.put.default, check=_few_pairs_if_adding)
def put(net: Network, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    flat, index, source = (net.reshape(operand, [-1]) for operand in (x, index, source))
    index = axes.from_the_start(net, index, flat.size(0))
    return net.reshape(_write(net, flat, 0, index, source, "sum" if accumulate else None), x.shape)


def _simple_indices(node: Node) -> str | None:
    if not has_masks(node):
        return _few_pairs_if_adding(node)
    indices: Any = node.args[1]
    return None if sum(index is not None for index in indices) == 1 else "it mixes a mask with other indices"


@converter(aten.index_put.default, aten._unsafe_index_put.default, check=_simple_indices)
def index_put(net: Network, x: Value, indices: Sequence[Value | None], source: Value, accumulate: bool) -> Value:
    if has_masks(net.node):
        axis, mask = next((axis, index) for axis, index in enumerate(indices) if index is not None)
        return _put_under_mask(net, x, axis, mask.to(torch.bool), source, accumulate)
    indexed = Indexed.of(net, x, indices)
    target, axis, positions = indexed.merged, indexed.axis, with_an_axis(net, indexed.positions)
    shape = [*target.shape[:axis], *indexed.positions.shape, *target.shape[axis + 1 :]]
    source = net.expand(_with_rank(net, source.to(x.dtype), len(shape)), shape)
    positions = axes.merged(net, positions, 0, positions.ndim)
    source = net.reshape(source, axes.replaced(target.shape, axis, positions.size(0)))
    result = _write(net, target, axis, positions, source, "sum" if accumulate else None)
    result = net.reshape(result, [x.size(axis) for axis in indexed.order])
    return net.permute(result, [indexed.order.index(axis) for axis in range(x.ndim)])


def _with_rank(net: Network, x: Value, rank: int) -> Value:
    """An assigned tensor may have leading ones to spare."""
    return net.with_rank(x, rank) if x.ndim <= rank else net.reshape(x, x.shape[x.ndim - rank :])


def _put_under_mask(net: Network, x: Value, axis: int, mask: Value, source: Value, accumulate: bool) -> Value:
    """The n-th place that the mask picks takes the n-th row of `source`, or its only one."""
    target, mask = axes.merged(net, x, axis, mask.ndim), net.reshape(mask, [-1])
    source = _with_rank(net, source.to(x.dtype), target.ndim)
    if source.static_shape[axis] != 1:
        rows = axes.clamped(net, running_sum(net, mask.to(torch.int32)) - 1, 0, source.size(axis) - 1)
        source = axes.take(net, source, rows, axis)
    if accumulate:
        source = source | target if x.dtype == torch.bool else source + target
    return net.reshape(net.where(axes.lined_up(net, mask, axis, target.ndim), source, target), x.shape)


@converter(aten.masked_scatter.default)
def masked_scatter(net: Network, x: Value, mask: Value, source: Value) -> Value:
    x, mask = (with_an_axis(net, net.expand(operand, net.shape)) for operand in (x, mask))
    return net.reshape(_put_under_mask(net, x, 0, mask, net.reshape(source, [-1]), False), net.shape)


@converter(aten.select_scatter.default)
def select_scatter(net: Network, x: Value, source: Value, axis: int, position: Size) -> Value:
    chosen = axes.from_the_start(net, net.cast(position, torch.int64), x.size(axis))
    hit = axes.counting(net, x.size(axis), axis, x.ndim).equals(chosen)
    return net.where(hit, axes.unsqueezed(net, source, axis), x, x.dtype)


@converter(aten.slice_scatter.default)
def slice_scatter(net: Network, x: Value, source: Value, axis: int, start: Size | None, _: Any, step: Size) -> Value:
    steps = net.arange(x.size(axis)) - axes.slice_start(net, start, x.size(axis))
    rows = net.binary("FLOOR_DIV", steps, step)
    hit = axes.is_inside(rows, source.size(axis)) & steps.equals(rows * step)
    spread = axes.take(net, source, net.where(hit, rows, 0), axis)
    return net.where(axes.lined_up(net, hit, axis, x.ndim), spread, x, x.dtype)


def _unpool(rank: int, net: Network, x: Value, places: Value, *_: Any) -> Value:
    x, places = (axes.merged(net, operand, operand.ndim - rank, rank) for operand in (x, places))
    zeros = net.expand(net.constant(0, x.dtype), [*x.shape[:-1], math.prod(net.shape[-rank:])])
    return net.reshape(_write(net, zeros, -1, places, x), net.shape)


converter(aten.max_unpool2d.default)(partial(_unpool, 2))
converter(aten.max_unpool3d.default)(partial(_unpool, 3))


def _bags_alone(node: Node) -> str | None:
    if any(user.args[1] for user in node.users):
        return "it gives results that only training needs"
    bags, indices = value(node)[0], value(node.args[1])
    too_large = usual_size(bags.numel()) * usual_size(indices.numel()) > _MAX_COMPARISONS
    return "its bags are too many to spell out" if too_large else None


@converter(aten.embedding_bag.default, aten.embedding_bag.padding_idx, check=_bags_alone)
def embedding_bag(
    net: Network, table: Value, indices: Value, offsets: Value, _: bool, mode: int, __: bool, shares: Value | None,
    ___: bool, padding: int | None = None,
) -> list[Value]:  # fmt: skip
    started = offsets < axes.counting(net, indices.size(0), 0, 2) + 1
    bags = net.reduce("SUM", started.to(torch.int32), [1], True) - 1
    if padding is not None:
        skipped = indices.equals(padding if padding >= 0 else table.size(0) + padding)
        bags = net.where(axes.unsqueezed(net, skipped, 1), -1, bags)
    rows = axes.take(net, table, indices, 0)
    rows = rows if shares is None else rows * axes.unsqueezed(net, shares, 1)
    zeros = net.expand(net.constant(0, table.dtype), net.shape)
    return [combined(net, zeros, 0, bags, rows, ("sum", "mean", "amax")[mode], False)]
