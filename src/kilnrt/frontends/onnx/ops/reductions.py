"""Reductions, scans, sorting and searching."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from kilnrt.frontends.imported import windows
from kilnrt.frontends.imported.values import depends_on_data
from kilnrt.frontends.onnx.ops import op
from kilnrt.torch_private import is_certain


def _extreme(largest: bool) -> Callable[..., Tensor]:
    def extreme(x: Tensor, axes: list[int], keep: bool) -> Tensor:
        if x.dtype == torch.bool:
            return x.any(axes, keep) if largest else x.all(axes, keep)
        limits = (
            (-math.inf, math.inf) if x.is_floating_point() else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        )
        for axis in axes:  # PyTorch refuses an empty axis, where ONNX gives the type's limit.
            if is_certain(x.shape[axis] == 0) or (depends_on_data(x.shape[axis]) and not is_certain(x.shape[axis] > 0)):
                shape = list(x.shape)
                shape[axis] = 1
                x = torch.cat([x, x.new_full(shape, limits[not largest])], axis)
        return x.amax(axes, keep) if largest else x.amin(axes, keep)

    return extreme


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return reduce(lambda y, axis: y.prod(axis, keep), sorted((axis % x.ndim for axis in axes), reverse=True), x)


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Sum": torch.sum,
    "Mean": lambda x, *how: _real(x).mean(*how),
    "Max": _extreme(largest=True),
    "Min": _extreme(largest=False),
    "Prod": _product,
    "L1": lambda x, *how: x.abs().sum(*how),
    "L2": lambda x, *how: torch.linalg.vector_norm(_real(x), 2, *how),
    "LogSum": lambda x, *how: x.sum(*how).log(),
    "LogSumExp": lambda x, *how: (x.float() if x.dtype == torch.float16 else _real(x)).logsumexp(*how),
    "SumSquare": lambda x, *how: (x * x).sum(*how),
}


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, axes: list[int] | None = None, *, keepdims: bool = True, noop_with_empty_axes: int = 0) -> Any:
        axes = axes or ([] if noop_with_empty_axes else list(range(x.ndim)))
        result = function(x, axes, keepdims) if axes else function(x.unsqueeze(0), [0], False)
        return result if result.dtype == x.dtype else result.to(x.dtype)

    return apply


for _name, _function in _REDUCTIONS.items():
    op(f"Reduce{_name}")(_reduction(_function))


def _position(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, keepdims)
        return function(x, axis, keepdims)

    return apply


op("ArgMax")(_position(torch.argmax))
op("ArgMin")(_position(torch.argmin))


def _scan(function: Callable[..., Tensor], neutral: int) -> Callable[..., Tensor]:
    def apply(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        y = x.flip(axis) if reverse else x
        if exclusive:
            shift = [int(other == axis % x.ndim) for other in range(x.ndim)]
            y = windows.pad(y, shift, [-step for step in shift], value=neutral)
        y = function(y, axis) if x.is_floating_point() or x.dtype == torch.int64 else function(y, axis).to(x.dtype)
        return y.flip(axis) if reverse else y

    return apply


op("CumSum")(_scan(torch.cumsum, 0))
op("CumProd")(_scan(torch.cumprod, 1))


@op("LogCumSumExp")
def log_cumulative_sum(x: Tensor, *, axis: int = 0) -> Tensor:
    return x.logcumsumexp(axis)


@op("TopK")
def top_k(x: Tensor, k: int, *, axis: int = -1, largest: bool = True, sorted: int = 1) -> tuple[Tensor, ...]:
    """ONNX gives a tie to the lower index, which `torch.topk` does not promise. Ties are rare among floats."""
    if x.is_floating_point():
        return tuple(x.topk(k, axis, largest))
    keys = x.long() ^ -(2**63) if x.dtype == torch.uint64 else x if x.dtype.is_signed else x.long()
    order = keys.sort(dim=axis, descending=largest, stable=True).indices.narrow(axis, 0, k)
    return x.long().gather(axis, order).to(x.dtype), order


@op("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return x.nonzero().t()


@op("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    values, inverse, counts = torch.unique(x, True, True, True, dim=None if x.ndim == 1 else axis)
    places = torch.arange(inverse.shape[0])
    first = torch.zeros_like(counts).scatter_reduce(0, inverse, places, "amin", include_self=False)
    if sorted:
        return values, first, inverse, counts
    order = first.argsort()
    return values.index_select(axis, order), first[order], order.argsort()[inverse], counts[order]
