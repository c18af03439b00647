"""Slices, gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kilnrt.frontends.imported import slicing
from kilnrt.frontends.imported.table import Unsupported
from kilnrt.frontends.paddle.ops.creation import filled_from
from kilnrt.frontends.paddle.ops.table import along, is_exactly, op

_REDUCTIONS = {"add": "sum", "mul": "prod", "multiply": "prod", "mean": "mean", "amax": "amax", "amin": "amin"}


@op("slice")
def slice_(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int],
    infer_flags: Any = (),
    decrease_axis: list[int] | None = None,
) -> Tensor:
    return strided_slice(x, starts, ends, [1] * len(axes), axes, infer_flags, decrease_axis)


@op("strided_slice")
def strided_slice(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    strides: list[int],
    axes: list[int],
    infer_flags: Any = (),
    decrease_axis: list[int] | None = None,
) -> Tensor:
    dropped = {axis % x.ndim for axis in decrease_axis or ()}
    ranges = {axis % x.ndim: bounds for axis, *bounds in zip(axes, starts, ends, strides, strict=True)}
    for axis, (start, end, step) in sorted(ranges.items(), reverse=True):
        x = x.select(axis, start) if axis in dropped else _sliced(x, axis, start, end, step)
    return x


def _sliced(x: Tensor, axis: int, start: int, end: int, step: int) -> Tensor:
    """A backward slice that starts before the front is empty, as in NumPy. In ONNX it holds the first element."""
    if step < 0:
        x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
    return slicing.strided_slice(x, [axis], [start], [end], [step])


@op("set_value")
def set_value(
    x: Tensor,
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    steps: Sequence[int] = (),
    source: Tensor | None = None,
    axes: Sequence[int] = (),
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
    shape: Sequence[int] = (),
    values: Any = (),
) -> Tensor:
    source = filled_from(values, shape, x.dtype) if source is None else source
    return set_value_with_tensor(x, source, starts, ends, steps, axes, decrease_axes, none_axes)


@op("set_value_with_tensor")
def set_value_with_tensor(
    x: Tensor,
    values: Tensor,
    starts: Sequence[int],
    ends: Sequence[int],
    steps: Sequence[int],
    axes: Sequence[int],
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
) -> Tensor:
    # An index of -1 comes as the range from -1 to 0.
    ends = [
        x.shape[axis] if axis in decrease_axes and is_exactly(start, -1) else end
        for axis, start, end in zip(axes, starts, ends, strict=True)
    ]
    nested = [x]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        nested.append(_sliced(nested[-1], axis, start, end, step))
    shape = list(nested.pop().shape)
    seen = [size for axis, size in enumerate(shape) if axis not in decrease_axes]
    for axis in sorted(none_axes):
        seen.insert(axis, 1)
    result = values.to(x.dtype).expand([1] * (values.ndim - len(seen)) + seen).reshape(shape)
    for whole, axis, start, end, step in reversed(list(zip(nested, axes, starts, ends, steps, strict=True))):
        if step > 0:
            result = whole.slice_scatter(result, axis, start, end, step)
        else:
            index = _sliced(torch.arange(whole.shape[axis]), 0, start, end, step)
            result = whole.index_copy(axis, index, result)
    return result


@op("gather")
def gather(x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    return slicing.take(x, index.reshape(-1) if index.ndim else index, axis)


@op("index_select")
def index_select(x: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    return slicing.take(x, index.reshape(-1), axis)


@op("gather_nd")
def gather_nd(x: Tensor, index: Tensor) -> Tensor:
    return slicing.gather_nd(x, index)


@op("take_along_axis")
def take_along_axis(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return slicing.gather_elements(x, indices, axis)


@op("index_sample")
def index_sample(x: Tensor, index: Tensor) -> Tensor:
    return x.gather(1, index.long())


@op("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    return x.masked_select(mask)


@op("embedding")
def embedding(x: Tensor, weight: Tensor, padding_idx: int = -1, sparse: bool = False) -> Tensor:
    if padding_idx >= 0:
        weight = weight.masked_fill(torch.arange(weight.shape[0])[:, None] == padding_idx, 0)
    return F.embedding(x, weight)


@op("lookup_table")
def lookup_table(weight: Tensor, x: Tensor, padding_idx: int = -1) -> Tensor:
    return embedding(x.squeeze(-1), weight, padding_idx)


@op("index_put")
def index_put(x: Tensor, indices: list[Tensor], value: Tensor, accumulate: bool = False) -> Tensor:
    if len(indices) == 1 and indices[0].dtype == torch.bool and is_exactly(value.numel(), 1):
        mask, value = indices[0].reshape([*indices[0].shape] + [1] * (x.ndim - indices[0].ndim)), value.reshape(())
        return torch.where(mask, x + value if accumulate else value, x)
    return x.index_put([index if index.dtype == torch.bool else index.long() for index in indices], value, accumulate)


@op("index_add")
def index_add(x: Tensor, index: Tensor, add_value: Tensor, axis: int = 0) -> Tensor:
    return x.index_add(axis, _from_start(index, x.shape[axis]), add_value)


@op("scatter")
def scatter(x: Tensor, index: Tensor, updates: Tensor, overwrite: bool = True) -> Tensor:
    rows = _from_start(index.reshape(-1), x.shape[0])
    updates = updates[: rows.shape[0]] if index.ndim else updates.reshape(1, *x.shape[1:])
    places = along(rows, 0, x.ndim).expand_as(updates)
    return x.scatter(0, places, updates) if overwrite else x.scatter(0, places, 0).scatter_add(0, places, updates)


@op("scatter_nd_add")
def scatter_nd_add(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    return slicing.scatter_nd(x, index, updates, "add")


@op("put_along_axis")
def put_along_axis(
    x: Tensor, indices: Tensor, values: Tensor, axis: int, reduce: str = "assign", include_self: bool = True
) -> Tensor:
    indices = _from_start(indices, x.shape[axis])
    if reduce == "assign":
        return x.scatter(axis, indices, values)
    if reduce not in _REDUCTIONS:
        raise Unsupported(f"reduce={reduce}")
    return x.scatter_reduce(axis, indices, values, _REDUCTIONS[reduce], include_self=include_self)


def _from_start(indices: Tensor, size: int) -> Tensor:
    indices = indices.long()
    return torch.where(indices < 0, indices + size, indices)
