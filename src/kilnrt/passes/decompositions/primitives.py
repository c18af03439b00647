"""The primitives in which torch's reference implementations end, as ATen ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kilnrt.ir.nodes import aten
from kilnrt.passes.decompositions import decomposition

prims = torch.ops.prims

_SAME = """abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor cat ceil cos
cosh digamma eq erf erfc exp exp2 expm1 floor fmax fmin fmod ge gt hypot isfinite le lgamma log log10 log1p log2 lt
maximum minimum mul ne neg pow reciprocal remainder reshape round rsqrt sign signbit sin sinh sqrt sub tan tanh trunc
where amax amin squeeze"""

for _name in _SAME.split():
    decomposition(getattr(prims, _name).default)(getattr(aten, _name))
decomposition(prims.convert_element_type.default)(Tensor.to)
decomposition(prims.transpose.default)(torch.permute)
decomposition(prims.rev.default)(torch.flip)
decomposition(prims.erf_inv.default)(torch.erfinv)
decomposition(prims.erfcx.default)(torch.special.erfcx)
decomposition(prims.fill.default)(torch.full_like)


@decomposition(prims.view_of.default, prims.clone.default)
def same(x: Tensor, **_: Any) -> Tensor:
    return x.clone()


@decomposition(prims.div.default)
def divide(a: Any, b: Any) -> Tensor:
    return torch.div(a, b, rounding_mode=None if torch.result_type(a, b).is_floating_point else "trunc")


@decomposition(prims.broadcast_in_dim.default)
def broadcast_in_dim(x: Tensor, shape: list[int], axes: list[int]) -> Tensor:
    own = dict(zip(axes, x.shape, strict=True))
    return x.reshape([own.get(axis, 1) for axis in range(len(shape))]).expand(shape)


@decomposition(prims.collapse_view.default, prims.collapse.default)
def collapse(x: Tensor, start: int, end: int) -> Tensor:
    return x.flatten(start, end)


@decomposition(prims.split_dim.default)
def split_dim(x: Tensor, axis: int, outer: int) -> Tensor:
    return x.unflatten(axis, (outer, x.shape[axis] // outer))


@decomposition(prims.iota.default)
def iota(length: int, *, start: int, step: int, dtype: torch.dtype, device: torch.device, **_: Any) -> Tensor:
    return torch.arange(length, dtype=dtype, device=device) * step + start


@decomposition(prims.sum.default)
def total(x: Tensor, axes: list[int], **_: Any) -> Tensor:
    return x.sum(axes) if axes else x.clone()


@decomposition(prims.prod.default)
def product(x: Tensor, axes: list[int], **_: Any) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis)
    return x.clone()


@decomposition(prims.var.default)
def variance(x: Tensor, axes: list[int], correction: float = 1, **_: Any) -> Tensor:
    return x.var(axes, correction=correction)
