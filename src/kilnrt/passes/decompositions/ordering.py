"""Sorting, and what follows from it. Every sort is stable, puts NaN last, and is exact for int64."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kilnrt.ir.nodes import aten
from kilnrt.passes.decompositions import always, decomposition, promoted, require
from kilnrt.passes.decompositions.cumulative import positions

# Comparing all pairs is one fused kernel, and beyond this many it is slower than leaving the engine.
_MAX_PAIRS = 1 << 26


def _pairs(x: Tensor) -> tuple[Tensor, Tensor]:
    require(x.numel() * x.shape[-1] <= _MAX_PAIRS, f"it would compare over {_MAX_PAIRS} pairs")
    return x[..., None], x[..., None, :]


@decomposition(aten.sort.stable)
def stable_sort(x: Tensor, *, stable: Any, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """An element's rank is the number of those that come before it."""
    if x.ndim == 0 or always(x.shape[dim] == 1):
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    rows = x.transpose(dim, -1)
    own, other = _pairs(rows)
    low, high = (own, other) if descending else (other, own)
    place = positions(rows, -1)
    precedes, ties = low < high, low == high
    if x.is_floating_point():
        precedes, ties = precedes | (high.isnan() & ~low.isnan()), ties | (high.isnan() & low.isnan())
    ranks = (precedes | (ties & (place < place[:, None]))).sum(-1, dtype=torch.int32)
    order = torch.where(ranks[..., None, :] == place.int()[:, None], place.int(), 0).sum(-1, dtype=torch.int32).long()
    return rows.gather(-1, order).transpose(dim, -1), order.transpose(dim, -1)


@decomposition(aten.sort.default)
def sort(x: Tensor, axis: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    return stable_sort(x, stable=True, dim=axis, descending=descending)


@decomposition(aten.topk.default)
def topk(x: Tensor, k: int, axis: int = -1, largest: bool = True, *_: Any) -> list[Tensor]:
    return [part.narrow(axis, 0, k) if x.ndim else part for part in sort(x, axis, largest)]


def _at_rank(x: Tensor, rank: Any, axis: int, keepdim: bool) -> list[Tensor]:
    """`rank` is a function of the sorted values."""
    ordered = sort(torch.atleast_1d(x), axis)
    is_single = always(ordered[0].shape[axis] == 1)
    picked = ordered if is_single else [part.gather(axis, rank(ordered[0])) for part in ordered]
    return [part if keepdim and x.ndim else part.squeeze(axis) for part in picked]


def _count(mask: Tensor, axis: int) -> Tensor:
    return mask.sum(axis, keepdim=True)


@decomposition(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, axis: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _at_rank(
        x, lambda values: torch.full_like(values.narrow(axis, 0, 1), k - 1, dtype=torch.int64), axis, keepdim
    )


@decomposition(aten.median.dim)
def median(x: Tensor, axis: int, keepdim: bool = False) -> list[Tensor]:
    def rank(values: Tensor) -> Tensor:
        numbers = _count(~values.isnan(), axis)
        return torch.where(numbers < values.shape[axis], numbers, (numbers - 1) // 2)

    return _at_rank(x, rank, axis, keepdim)


@decomposition(aten.nanmedian.dim)
def nanmedian(x: Tensor, axis: int, keepdim: bool = False) -> list[Tensor]:
    return _at_rank(x, lambda values: (_count(~values.isnan(), axis) - 1).clamp(min=0) // 2, axis, keepdim)


decomposition(aten.median.default)(lambda x: median(x.flatten(), 0)[0])
decomposition(aten.nanmedian.default)(lambda x: nanmedian(x.flatten(), 0)[0])


@decomposition(aten.mode.default)
def mode(x: Tensor, axis: int = -1, keepdim: bool = False) -> list[Tensor]:
    """The smallest of the most frequent values, at its last place."""

    def rank(values: Tensor) -> Tensor:
        rows = values.transpose(axis, -1)
        own, other = _pairs(rows)
        so_far = ((own == other) & (positions(rows, -1) <= positions(rows, -1)[:, None])).sum(-1)
        return so_far.argmax(-1, keepdim=True).transpose(axis, -1)

    return _at_rank(x, rank, axis, keepdim)


@decomposition(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    ordered: Tensor, x: Any, *, right: bool = False, side: str | None = None, sorter: Tensor | None = None, **_: Any
) -> Tensor:
    """torch's own bisection, step for step, so that it agrees on NaN and on unsorted boundaries too."""
    ordered, x = promoted(ordered if sorter is None else ordered.gather(-1, sorter), x)
    wanted, length = x.flatten() if ordered.ndim == 1 else x, ordered.shape[-1]
    low = torch.zeros_like(wanted, dtype=torch.int64)
    high, searched = low + length, 0
    while not always(length <= searched):
        middle = torch.div(low + high, 2, rounding_mode="trunc")
        found = ordered.gather(-1, middle.clamp(max=length - 1))
        goes_left = (low >= high) | (found > wanted if right or side == "right" else found >= wanted)
        low, high = torch.where(goes_left, low, middle + 1), torch.where(goes_left, middle, high)
        searched = 2 * searched + 1
    return low.reshape(x.shape)


@decomposition(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Any, boundaries: Tensor, **settings: Any) -> Tensor:
    return searchsorted(boundaries, x, **settings)


@decomposition(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(x: Any, members: Any, *, invert: bool = False, **_: Any) -> Tensor:
    x, members = promoted(x, members)
    require(x.numel() * members.numel() <= _MAX_PAIRS, f"it would compare over {_MAX_PAIRS} pairs")
    found = (x[..., None] == members.flatten()).any(-1)
    return ~found if invert else found
