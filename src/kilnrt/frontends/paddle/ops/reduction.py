"""Reductions, scans and searches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kilnrt.frontends.paddle.ops.table import op


def _axes(x: Tensor, axis: Sequence[int] | None, reduce_all: bool = False) -> list[int]:
    return list(axis) if axis and not reduce_all else list(range(x.ndim))


def _reduction(name: str, function: Callable[[Tensor, list[int], bool], Tensor]) -> None:
    @op(name)
    def reduce(x: Tensor, axis: list[int] | None = None, keepdim: bool = False, reduce_all: bool = False) -> Tensor:
        return function(x, _axes(x, axis, reduce_all), keepdim) if x.ndim else function(x.reshape(1), [0], False)


def _mean(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return x.mean(axes, keepdim) if x.is_floating_point() else x.float().mean(axes, keepdim).to(x.dtype)


def _product(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
        x = x.prod(axis, keepdim, dtype=x.dtype)
    return x


_REDUCTIONS: dict[str, Any] = {
    "max": torch.amax, "amax": torch.amax, "min": torch.amin, "amin": torch.amin, "all": torch.all, "any": torch.any,
    "mean": _mean, "mean_all": _mean, "prod": _product, "logsumexp": torch.logsumexp,
}  # fmt: skip
for _name, _function in _REDUCTIONS.items():
    _reduction(_name, _function)


@op("sum")
def sum_(x: Tensor, axis: list[int] | None = None, dtype: torch.dtype | None = None, keepdim: bool = False) -> Tensor:
    dtype = dtype or (torch.int64 if x.dtype in (torch.bool, torch.int32) else x.dtype)
    return x.to(dtype).sum(_axes(x, axis), keepdim).to(dtype)


@op("var")
def var(
    x: Tensor, axis: list[int] | None = None, keepdim: bool = False, unbiased: bool = True, correction: float = 1
) -> Tensor:
    return x.var(_axes(x, axis), correction=correction if unbiased else 0, keepdim=keepdim)


@op("std")
def std(
    x: Tensor, axis: list[int] | None = None, keepdim: bool = False, unbiased: bool = True, correction: float = 1
) -> Tensor:
    return var(x, axis, keepdim, unbiased, correction).sqrt()


@op("p_norm")
def p_norm(
    x: Tensor, porder: float = 2, axis: int = -1, epsilon: float = 0, keepdim: bool = False, asvector: bool = False
) -> Tensor:
    return torch.linalg.vector_norm(x, porder, _axes(x, [axis], asvector), keepdim)


@op("frobenius_norm")
def frobenius_norm(x: Tensor, axis: list[int], keep_dim: bool = False, reduce_all: bool = False) -> Tensor:
    return torch.linalg.vector_norm(x, 2, _axes(x, axis, reduce_all), keep_dim)


def _scan(x: Tensor, axis: int, exclusive: bool, reverse: bool, function: Callable[..., Tensor], start: int) -> Tensor:
    x = x.flip(axis) if reverse else x
    if exclusive:
        x = torch.cat([torch.full_like(x.narrow(axis, 0, 1), start), x], axis).narrow(axis, 0, x.shape[axis])
    y = function(x, axis).to(x.dtype)
    return y.flip(axis) if reverse else y


@op("cumsum")
def cumsum(x: Tensor, axis: int = -1, flatten: bool = False, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _scan(x.reshape(-1) if flatten else x, -1 if flatten else axis, exclusive, reverse, torch.cumsum, 0)


@op("cumprod")
def cumprod(x: Tensor, dim: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return _scan(x, dim, exclusive, reverse, torch.cumprod, 1)


def _position(name: str) -> None:
    @op(name)
    def find(
        x: Tensor, axis: int = 0, keepdims: bool = False, flatten: bool = False, dtype: torch.dtype | None = None
    ) -> Tensor:
        search = getattr(torch, name)
        found = search(x.reshape(-1), 0).reshape([1] * x.ndim * keepdims) if flatten else search(x, axis, keepdims)
        return found.to(dtype or torch.int64)


_position("argmax")
_position("argmin")


@op("argsort")
def argsort(x: Tensor, axis: int = -1, descending: bool = False, stable: bool = False) -> tuple[Tensor, ...]:
    return tuple(x.sort(dim=axis, descending=descending, stable=True) if stable else x.sort(axis, descending))


@op("topk")
def topk(x: Tensor, k: int = 1, axis: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, ...]:
    return tuple(x.topk(k, axis, largest))


@op("nonzero")
def nonzero(condition: Tensor) -> Tensor:
    return condition.nonzero()
