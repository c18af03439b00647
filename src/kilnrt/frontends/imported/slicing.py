"""Slices, gathers and scatters, with NumPy's rules for negative and excessive indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnrt.frontends.imported.table import Unsupported
from kilnrt.torch_private import is_certain

ENDLESS = 2**31 - 1  # Files write "to the end" or "no limit" as the largest 32-bit or 64-bit integer.
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def strided_slice(
    x: Tensor, axes: Sequence[int], starts: Sequence[Any], ends: Sequence[Any], steps: Sequence[Any] | None = None
) -> Tensor:
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        if step < 0:
            # Position p is at -1 - p in the flipped tensor, whether p counts from the front or from the back.
            start = torch.sym_min(-1 - start, x.shape[axis] - 1) if is_certain(start < -1) else -1 - start
            x, end, step = x.flip(axis), -1 - end, -step
        start, end, step = map(_bounded, (start, end, step))
        reaches_end = is_certain(end == ENDLESS) or is_certain(end - x.shape[axis] == 0)
        if not (is_certain(start == 0) and reaches_end and step == 1):
            x = torch.ops.aten.slice.Tensor(x, axis, start, None if reaches_end else end, step)
    return x


def take(x: Tensor, indices: Any, axis: int) -> Tensor:
    """`indices` is a number or a tensor of any rank, whose axes replace `axis`."""
    axis %= x.ndim
    if not isinstance(indices, Tensor):
        return x.select(axis, indices)
    indices = _wrapped(indices, x.shape[axis])
    if axis == 0 and x.ndim == 2 and x.is_floating_point():
        return F.embedding(indices, x)
    taken = x.index_select(axis, indices.reshape(-1))
    return taken if indices.ndim == 1 else taken.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return x.gather(axis, _wrapped(indices, x.shape[axis]).long())


def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str = "none") -> Tensor:
    indices = _wrapped(indices, x.shape[axis]).long()
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    if reduction not in _REDUCTIONS:
        raise Unsupported(f"the reduction {reduction!r}")
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    batch = [torch.arange(x.shape[axis]).reshape([-1] + [1] * (indices.ndim - 2 - axis)) for axis in range(batch_dims)]
    return x[(*batch, *indices.long().unbind(-1))]


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    columns = indices.long().unbind(-1)
    if reduction in ("none", "add"):
        return x.index_put(columns, updates, accumulate=reduction == "add")
    rows, width = torch.zeros_like(columns[0]), math.prod(x.shape[len(columns) :])
    for size, column in zip(x.shape, columns, strict=False):
        rows = rows * size + column % size
    places = rows.reshape(-1, 1).expand(-1, width)
    return scatter_elements(x.reshape(-1, width), places, updates.reshape(-1, width), 0, reduction).reshape(x.shape)


def _wrapped(indices: Tensor, size: Any) -> Tensor:
    return torch.where(indices < 0, indices + size, indices)


def _bounded(position: Any) -> Any:
    return max(min(position, ENDLESS), -ENDLESS) if isinstance(position, int) else position
