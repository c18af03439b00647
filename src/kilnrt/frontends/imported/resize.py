"""Resizing: PyTorch's own op where it samples at the same places, and else a weighted gather along each axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnrt.frontends.imported.table import Unsupported
from kilnrt.torch_private import is_certain

_LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}
_TORCH_CUBIC = -0.75


@dataclass(frozen=True)
class _Sampling:
    mode: str
    coordinates: str
    rounding: str
    cubic: float
    exclude_outside: bool
    antialias: bool
    outside: float


def resize(
    x: Tensor,
    sizes: Sequence[Any],
    scales: Sequence[Any] | None,
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    *,
    cubic: float = _TORCH_CUBIC,
    exclude_outside: bool = False,
    antialias: bool = False,
    regions: Sequence[tuple[float, float]] | None = None,
    outside: float = 0,
) -> Tensor:
    """The settings are those of ONNX's Resize. `sizes`, `scales` and `regions` have an item for every axis."""
    if mode not in ("nearest", "linear", "cubic"):
        raise Unsupported(f"the mode {mode!r}")
    how = _Sampling(mode, coordinates, rounding, cubic, exclude_outside, antialias, outside)
    crops = coordinates == "tf_crop_and_resize"
    given = list(scales or [None] * x.ndim)
    # A scale that gives a whole size says nothing that the size does not.
    given = [None if _is_exact(*axis) else axis[0] for axis in zip(given, x.shape, sizes, strict=True)]
    changed = [a for a in range(x.ndim) if crops or given[a] is not None or not is_certain(sizes[a] == x.shape[a])]
    if not changed:
        return x
    is_plain = (
        changed[0] >= 2
        and x.ndim in _LINEAR
        and x.is_floating_point()
        and (coordinates == "align_corners" or given == [None] * x.ndim)
    )
    if is_plain and (settings := _in_torch(how, x, sizes)) is not None:
        return F.interpolate(x, list(sizes[2:]), **settings)
    dtype = x.dtype
    x = x if mode == "nearest" or dtype.is_floating_point else x.float()
    inside = []
    for axis in changed:
        old, new = x.shape[axis], sizes[axis]
        places = _places(coordinates, old, new, given[axis], regions[axis] if regions else (0.0, 1.0))
        x = _sampled(x, axis, places, new / old if given[axis] is None else given[axis], how)
        inside.append(_along((places >= 0) & (places <= old - 1), axis, x))
    for mask in inside if crops else []:
        x = torch.where(mask, x, outside)
    return x if x.dtype == dtype else x.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _is_exact(scale: Any, old: Any, new: Any) -> bool:
    if not isinstance(scale, int | float):
        return False
    top, bottom = scale.as_integer_ratio()
    return bottom == 1 or is_certain(old * top == new * bottom)


def _in_torch(how: _Sampling, x: Tensor, sizes: Sequence[Any]) -> dict[str, Any] | None:
    pairs = list(zip(x.shape[2:], sizes[2:], strict=True))
    centred = how.coordinates in ("half_pixel", "half_pixel_symmetric") or (
        how.coordinates == "pytorch_half_pixel"
        and all(is_certain(new > 1) or is_certain(old == 1) for old, new in pairs)
    )
    if how.mode == "nearest":
        floors = how.coordinates == "asymmetric" and how.rounding == "floor"
        # Where each size grows by a whole factor, no sample falls on a tie, and the usual settings all agree.
        repeats = centred and how.rounding.startswith("round") and all(is_certain(new % old == 0) for old, new in pairs)
        return {"mode": "nearest"} if floors or repeats else None
    if how.antialias or not (centred or how.coordinates == "align_corners"):
        return None
    if how.mode == "cubic" and (x.ndim != 4 or how.cubic != _TORCH_CUBIC or how.exclude_outside):
        return None
    return {"mode": "bicubic" if how.mode == "cubic" else _LINEAR[x.ndim], "align_corners": not centred}


def _places(coordinates: str, old: Any, new: Any, scale: Any, region: tuple[float, float]) -> Tensor:
    """Where in the input each output sample lies."""
    index = torch.arange(new, dtype=torch.float32)

    def shrunk(places: Tensor) -> Tensor:
        return places * old / new if scale is None else places / scale

    exact, gaps = new if scale is None else scale * old, torch.sym_max(new - 1, 1)
    is_single = torch.full_like(index, new) == 1
    match coordinates:
        case "half_pixel":
            return shrunk(index + 0.5) - 0.5
        case "half_pixel_symmetric":
            return shrunk(index + 0.5) - 0.5 + old / 2 * (1 - new / exact)
        case "pytorch_half_pixel":
            return torch.where(is_single, 0.0, shrunk(index + 0.5) - 0.5)
        case "tf_half_pixel_for_nn":
            return shrunk(index + 0.5)
        case "asymmetric":
            return shrunk(index)
        case "align_corners":
            return index * (old - 1) / gaps
        case "tf_crop_and_resize":
            start, end = region
            return torch.where(is_single, (start + end) / 2, start + index / gaps * (end - start)) * (old - 1)
    raise Unsupported(f"the coordinates {coordinates!r}")


def _sampled(x: Tensor, axis: int, places: Tensor, scale: Any, how: _Sampling) -> Tensor:
    last = x.shape[axis] - 1
    if how.mode == "nearest":
        shift = {"floor": 0, "ceil": 0, "round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}[how.rounding]
        nearest = (
            (places + shift).floor() if how.rounding in ("floor", "round_prefer_ceil") else (places + shift).ceil()
        )
        return x.index_select(axis, nearest.long().clamp(0, last))
    squeeze = min(float(scale), 1.0) if how.antialias else 1.0
    reach = math.ceil((1 if how.mode == "linear" else 2) / squeeze)
    taps = places.floor() + torch.arange(1 - reach, reach + 1).unsqueeze(1)
    weights = _kernel(((taps - places) * squeeze).abs(), how)
    if how.exclude_outside:
        weights = torch.where((taps >= 0) & (taps <= last), weights, 0)
    if how.exclude_outside or how.antialias:
        weights = weights / weights.sum(0)
    rows = zip(taps.long().clamp(0, last).unbind(), weights.to(x.dtype).unbind(), strict=True)
    parts = [x.index_select(axis, tap) * _along(weight, axis, x) for tap, weight in rows]
    return sum(parts[1:], parts[0])


def _kernel(distance: Tensor, how: _Sampling) -> Tensor:
    if how.mode == "linear":
        return (1 - distance).clamp(min=0)
    a = how.cubic
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return torch.where(distance <= 1, near, torch.where(distance < 2, far, 0))


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    return values.reshape([-1] + [1] * (x.ndim - 1 - axis))
