"""Slices, gathers and scatters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kilnrt.frontends.imported import recurrent, slicing
from kilnrt.frontends.imported.values import Known, as_tensor
from kilnrt.frontends.onnx.ops import op
from kilnrt.torch_private import is_certain


@op("Slice")
def strided_slice(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    if steps:  # To ONNX Runtime, the largest integer means "to the end" backwards too.
        ends = [-e if s < 0 and is_certain(e >= slicing.ENDLESS) else e for e, s in zip(ends, steps, strict=True)]
    return slicing.strided_slice(x, range(len(starts)) if axes is None else axes, starts, ends, steps)


@op("Gather")
def gather(x: Tensor, indices: Any, *, axis: int = 0) -> Tensor:
    if isinstance(indices, Known) and indices.ndim == 0:
        return slicing.take(x, indices.items[0], axis)
    if isinstance(indices, Known) and indices.ndim == 1 and indices.items and not indices.is_symbolic:
        first, count = indices.items[0], len(indices.items)
        if list(indices.items) == list(range(first, first + count)) and (first >= 0 or first + count <= 0):
            return x.narrow(axis, first, count)
    return slicing.take(x, as_tensor(indices), axis)


@op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return slicing.gather_elements(x, indices, axis)


@op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return slicing.gather_nd(x, indices, batch_dims)


@op("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    return slicing.scatter_elements(x, indices, updates, axis, reduction)


@op("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    if is_certain(indices.shape[-1] == 0):  # Each index addresses the whole tensor.
        rows = indices.new_zeros(*indices.shape[:-1], 1)
        return slicing.scatter_nd(x.unsqueeze(0), rows, updates, reduction)[0]
    return slicing.scatter_nd(x, indices, updates, reduction)


@op("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    places = torch.arange(update.shape[axis]).reshape([-1] + [1] * (cache.ndim - 1 - axis % cache.ndim))
    places = places if starts is None else places + starts.reshape([-1] + [1] * (cache.ndim - 1))
    places = places % cache.shape[axis] if mode == "circular" else places
    return cache.scatter(axis, places.expand(update.shape), update)


@op("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    places = condition.nonzero().squeeze(1)
    return x.reshape(-1).index_select(0, places) if axis is None else x.index_select(axis, places)


@op("OneHot")
def one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int = -1) -> Tensor:
    indices, axis = indices.long().unsqueeze(axis), axis % (indices.ndim + 1)
    places = torch.arange(depth).reshape([-1] + [1] * (indices.ndim - 1 - axis))
    return torch.where((indices == places) | (indices == places - depth), values[1], values[0])


@op("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    axes = (time_axis, batch_axis)
    return recurrent.reverse_sequences(x.movedim(axes, (0, 1)), lengths).movedim((0, 1), axes)
