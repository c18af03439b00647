"""Running products, extremes and log-sums, in log2(n) steps that each reach twice as far back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kilnrt.ir.nodes import aten
from kilnrt.passes.decompositions import always, decomposition, widened

Combine = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def positions(x: Tensor, axis: int) -> Tensor:
    """Each element's place along an axis, in a shape that broadcasts."""
    return torch.arange(x.shape[axis], device=x.device).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _scan(combine: Combine, parts: Sequence[Tensor], axis: int) -> Sequence[Tensor]:
    """`combine` takes the earlier parts and then the later ones."""
    place, reach = positions(parts[0], axis), 1
    while not always(parts[0].shape[axis] <= reach):
        earlier = [part.index_select(axis, (place.flatten() - reach).clamp(min=0)) for part in parts]
        parts = [torch.where(place >= reach, *pair) for pair in zip(combine(earlier, parts), parts, strict=True)]
        reach *= 2
    return parts


def _running(function: Callable[[Tensor, Tensor], Tensor], x: Tensor, axis: int) -> Tensor:
    return _scan(lambda a, b: [function(a[0], b[0])], [torch.atleast_1d(x)], axis)[0].reshape(x.shape)


@decomposition(aten.cumprod.default)
def cumprod(x: Tensor, axis: int, *, dtype: Any = None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64))
    return _running(torch.mul, widened(x) if x.is_floating_point() else x, axis)


@decomposition(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(x: Tensor, axis: int) -> Tensor:
    return _running(torch.logaddexp, widened(x), axis)


def _running_extreme(keeps: Callable[[Tensor, Tensor], Tensor], x: Tensor, axis: int) -> list[Tensor]:
    """The last of equal extremes wins, and a NaN beats any number."""

    def combine(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        stays = keeps(earlier[0], later[0]) | (earlier[0].isnan() & ~later[0].isnan())
        return [torch.where(stays, a, b) for a, b in zip(earlier, later, strict=True)]

    whole = torch.atleast_1d(x)
    return [part.reshape(x.shape) for part in _scan(combine, [whole, positions(whole, axis).expand_as(whole)], axis)]


decomposition(aten.cummax.default)(partial(_running_extreme, torch.gt))
decomposition(aten.cummin.default)(partial(_running_extreme, torch.lt))
