"""Resizing, sampling and detection."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kilnrt.frontends.imported import detection, resize
from kilnrt.frontends.imported.graph import Node
from kilnrt.frontends.imported.table import Unsupported
from kilnrt.frontends.onnx.ops import op
from kilnrt.ir.symbolic import is_short
from kilnrt.torch_private import assume, is_certain

_SAMPLING = {"linear": "bilinear", "cubic": "bicubic"}


@op("Resize")
def resized(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    node: Node,
    antialias: bool = False,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if mode != "nearest" and not x.is_floating_point():  # ONNX's own evaluator rounds, and ONNX Runtime truncates.
        raise Unsupported(f"the mode {mode!r} on integers")
    if node.version < 11:
        return upsample(x, roi or [], mode=mode)
    axes = axes or list(range(x.ndim))
    old = [x.shape[axis] for axis in axes]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = list(zip(roi, roi[len(axes) :], strict=False)) if roi and crops else [(0.0, 1.0)] * len(axes)
    if sizes and keep_aspect_ratio_policy != "stretch":
        pick = torch.sym_min if keep_aspect_ratio_policy == "not_larger" else torch.sym_max
        scales = [reduce(pick, map(operator.truediv, sizes, old))] * len(axes)
        sizes = [math.floor(scales[0] * size + 0.5) for size in old]
    elif sizes:
        scales = None
    else:
        sizes = [_scaled(size, scale) for size, scale in zip(old, scales or [], strict=True)]

    def spread(items: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        placed = {axis % x.ndim: item for axis, item in zip(axes, items, strict=True)}
        return [placed.get(axis, other) for axis, other in enumerate(others)]

    return resize.resize(
        x,
        spread(sizes, x.shape),
        scales and spread(scales, [1.0] * x.ndim),
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic=cubic_coeff_a,
        exclude_outside=exclude_outside,
        antialias=antialias,
        regions=spread(regions, [(0.0, 1.0)] * x.ndim),
        outside=extrapolation_value,
    )


@op("Upsample")
def upsample(x: Tensor, scales: list[float], *, mode: str = "nearest") -> Tensor:
    """Also the Resize of opset 10, whose nearest sample is the one above along the axes that shrink."""

    def scaled(x: Tensor, scales: list[float], rounding: str) -> Tensor:
        sizes = [_scaled(size, scale) for size, scale in zip(x.shape, scales, strict=True)]
        return resize.resize(x, sizes, scales, mode.replace("bilinear", "linear"), "asymmetric", rounding)

    if mode == "nearest" and any(is_certain(scale < 1) for scale in scales):
        x, scales = scaled(x, [min(scale, 1.0) for scale in scales], "ceil"), [max(scale, 1.0) for scale in scales]
    return scaled(x, scales, "floor")


def _scaled(size: Any, scale: Any) -> Any:
    """ONNX rounds the product to FP32 first. Where that can matter for a size that varies, a tensor must do it."""
    if isinstance(scale, float) and isinstance(size, int):
        return math.floor(np.float32(scale) * np.float32(size))
    if isinstance(scale, float) and is_short(scale):
        top, bottom = scale.as_integer_ratio()
        return size * top // bottom
    scaled = (torch.full((), scale, dtype=torch.float32) * size).long().item()
    assume(scaled >= 0)
    return scaled


@op("GridSample", "com.microsoft.GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: bool = False, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    mode = _SAMPLING.get(mode, mode)
    if x.ndim not in (4, 5) or (mode == "bicubic" and x.ndim == 5) or not x.is_floating_point():
        raise Unsupported(f"the mode {mode} on {x.ndim - 2} axes of {x.dtype}")
    return F.grid_sample(x, grid if grid.dtype == x.dtype else grid.to(x.dtype), mode, padding_mode, align_corners)


@op("AffineGrid")
def affine_grid(theta: Tensor, size: list[int], *, align_corners: bool = False) -> Tensor:
    return F.affine_grid(theta, size, align_corners)


@op("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    node: Node,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    aligned = node.version >= 16 and coordinate_transformation_mode == "half_pixel"
    size = (output_height, output_width)
    return detection.roi_align(x, rois, batch_indices, size, spatial_scale, sampling_ratio, aligned, mode)


@op("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: int = 0,
    iou_threshold: float = 0.0,
    score_threshold: float | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = torch.cat([torch.minimum(first, second), torch.maximum(first, second)], -1)
    return detection.batched_nms(corners, scores, most, iou_threshold, score_threshold)
