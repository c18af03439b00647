"""The ops of detection models that ONNX and Paddle share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from kilnrt.frontends.imported.suppression import nms


def batched_nms(
    boxes: Tensor, scores: Tensor, max_per_class: int, iou_threshold: float, score_threshold: float | None
) -> Tensor:
    """Rows of (image, class, box) for `boxes` [images, count, 4] and `scores` [images, classes, count]."""
    return nms(boxes[:, None], scores, iou_threshold, score_threshold, -1, torch.sym_max(max_per_class, 0), -1, None)


def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    mode: str = "avg",
) -> Tensor:
    """`rois` holds rows of (left, top, right, bottom). "max" takes the largest weighted neighbour, as ONNX does."""
    corners = rois.to(torch.promote_types(rois.dtype, torch.float32)) * spatial_scale - 0.5 * aligned
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    extents = extents if aligned else extents.clamp(min=1)
    if sampling_ratio > 0:
        return _pooled(x, batch_indices, starts, extents, output_size, [sampling_ratio] * 2, mode)
    return _pooled_by_extent(x, batch_indices, starts, extents, list(output_size), mode)


@torch.library.custom_op("kilnrt::adaptive_roi_align", mutates_args=())
def _pooled_by_extent(x: Tensor, images: Tensor, starts: Tensor, extents: Tensor, size: list[int], mode: str) -> Tensor:
    """A bin has one sample for each pixel that it spans, so the work depends on the data."""
    result = x.new_zeros((len(images), x.shape[1], *size))
    counts = (extents.flip(1) / extents.new_tensor(size)).ceil().long()
    distinct, kinds = counts.unique(dim=0, return_inverse=True)
    for kind, samples in enumerate(distinct.tolist()):
        if min(samples) > 0:
            rows = (kinds == kind).nonzero()[:, 0]
            result[rows] = _pooled(x, images[rows], starts[rows], extents[rows], size, samples, mode)
    return result


@_pooled_by_extent.register_fake
def _(x: Tensor, images: Tensor, starts: Tensor, extents: Tensor, size: list[int], mode: str) -> Tensor:
    return x.new_empty((images.shape[0], x.shape[1], *size))


def _pooled(
    x: Tensor, images: Tensor, starts: Tensor, extents: Tensor, size: Sequence[int], samples: Sequence[int], mode: str
) -> Tensor:
    _, channels, height, width = x.shape
    rows = _neighbours(starts[:, 1:], extents[:, 1:], size[0] * samples[0], height)
    columns = _neighbours(starts[:, :1], extents[:, :1], size[1] * samples[1], width)
    pixels, first_row = x.permute(0, 2, 3, 1).reshape(-1, channels), images.long()[:, None] * height
    total = None
    for (row, row_weight), (column, column_weight) in itertools.product(rows, columns):
        weight = (row_weight[:, :, None] * column_weight[:, None]).to(x.dtype)
        term = F.embedding((first_row + row)[:, :, None] * width + column[:, None], pixels) * weight[..., None]
        total = term if total is None else torch.maximum(total, term) if mode == "max" else total + term
    assert total is not None
    bins = total.reshape(images.shape[0], size[0], samples[0], size[1], samples[1], channels)
    return (bins.amax((2, 4)) if mode == "max" else bins.mean((2, 4))).permute(0, 3, 1, 2)


def _neighbours(starts: Tensor, extents: Tensor, count: int, size: int) -> list[tuple[Tensor, Tensor]]:
    """The pixels below and above `count` evenly spread samples, with their weights."""
    at = starts + (torch.arange(count, dtype=starts.dtype, device=starts.device) + 0.5) * (extents / count)
    inside = ((at >= -1) & (at <= size)).to(at.dtype)
    at = at.clamp(min=0).clamp(max=size - 1)
    below = at.long()
    fraction = at - below
    return [(below, (1 - fraction) * inside), ((below + 1).clamp(max=size - 1), fraction * inside)]


def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    strides: Sequence[int],
    begins: Sequence[int],
    ends: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    offset_groups: int,
) -> Tensor:
    """Samples every tap of the kernel into channels, and then convolves those with a kernel of one pixel."""
    batch, channels, *sizes = x.shape
    kernel, outputs, rank = weight.shape[2:], offset.shape[2:], len(sizes)
    taps, wide = math.prod(kernel), torch.promote_types(x.dtype, torch.float32)
    shifts = offset.to(wide).reshape(batch * offset_groups, *kernel, rank, *outputs)
    coordinates = []
    for axis, size in enumerate(sizes):
        along = [-1] + [1] * (rank - 1 - axis)
        tap = torch.arange(kernel[axis], dtype=wide).reshape(along + [1] * rank) * dilations[axis]
        place = torch.arange(outputs[axis], dtype=wide).reshape(along) * strides[axis] - begins[axis]
        coordinates.append(((shifts.select(rank + 1, axis) + tap + place) * 2 + 1) / size - 1)
    grid = torch.stack(coordinates[::-1], -1).reshape(batch * offset_groups, taps * outputs[0], *outputs[1:], rank)
    source = x.to(wide).reshape(batch * offset_groups, channels // offset_groups, *sizes)
    sampled = F.grid_sample(source, grid, align_corners=False).to(x.dtype)
    sampled = sampled.reshape(batch, offset_groups, channels // offset_groups, taps, *outputs)
    if mask is not None:
        sampled = sampled * mask.reshape(batch, offset_groups, 1, taps, *outputs)
    convolve = F.conv2d if rank == 2 else F.conv3d
    pointwise = weight.reshape(weight.shape[0], -1, *[1] * rank)
    return convolve(sampled.reshape(batch, channels * taps, *outputs), pointwise, bias, groups=groups)
