"""Anchors, box decoding, suppression and region pooling."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from kilnrt.frontends.imported import detection, values
from kilnrt.frontends.imported.suppression import nms
from kilnrt.frontends.imported.table import Shaped, Unsupported
from kilnrt.frontends.paddle.ops.table import op


def _grid(height: int, width: int, dtype: torch.dtype) -> Tensor:
    """Each cell's (x, y)."""
    columns, rows = torch.arange(width, dtype=dtype), torch.arange(height, dtype=dtype)[:, None]
    return torch.stack([columns.expand(height, width), rows.expand(height, width)], -1)


def _round(number: float) -> int:
    return math.floor(number + 0.5)


@op("anchor_generator")
def anchor_generator(
    x: Shaped,
    anchor_sizes: list[float],
    aspect_ratios: list[float],
    variances: list[float],
    stride: list[float],
    offset: float = 0.5,
) -> tuple[Tensor, Tensor]:
    sides = []
    for ratio in aspect_ratios:
        width = _round(math.sqrt(stride[0] * stride[1] / ratio))
        sides += [[size / stride[0] * width, size / stride[1] * _round(width * ratio)] for size in anchor_sizes]
    steps, halves = values.constant(stride, x.dtype), (values.constant(sides, x.dtype) - 1) / 2
    centres = (_grid(x.shape[2], x.shape[3], x.dtype) * steps + (steps - 1) * offset)[:, :, None]
    anchors = torch.cat([centres - halves, centres + halves], -1)
    return anchors, values.constant(variances, x.dtype).expand(anchors.shape)


@op("prior_box")
def prior_box(
    x: Shaped,
    image: Shaped,
    min_sizes: list[float],
    max_sizes: list[float],
    aspect_ratios: list[float],
    variances: list[float],
    flip: bool = True,
    clip: bool = True,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[Tensor, Tensor]:
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - other) >= 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sides = []
    for index, size in enumerate(min_sizes):
        square, *others = ([size * math.sqrt(ratio), size / math.sqrt(ratio)] for ratio in ratios)
        large = [[math.sqrt(size * max_sizes[index])] * 2] if max_sizes else []
        sides += [square, *large, *others] if min_max_aspect_ratios_order else [square, *others, *large]
    extent = _pair(image.shape[3], image.shape[2], x.dtype)
    given = step_w and step_h
    steps = _pair(step_w, step_h, x.dtype) if given else extent / _pair(x.shape[3], x.shape[2], x.dtype)
    centres = ((_grid(x.shape[2], x.shape[3], x.dtype) + offset) * steps)[:, :, None]
    halves = values.constant(sides, x.dtype) / 2
    boxes = torch.cat([(centres - halves) / extent, (centres + halves) / extent], -1)
    return boxes.clamp(0, 1) if clip else boxes, values.constant(variances, x.dtype).expand(boxes.shape)


def _pair(first: float, second: float, dtype: torch.dtype) -> Tensor:
    return torch.cat([torch.full([1], first, dtype=dtype), torch.full([1], second, dtype=dtype)])


@op("box_coder")
def box_coder(
    prior_box: Tensor,
    prior_box_var: Tensor | None,
    target_box: Tensor,
    code_type: str = "encode_center_size",
    box_normalized: bool = True,
    axis: int = 0,
    variance: list[float] | None = None,
) -> Tensor:
    if code_type != "decode_center_size":
        raise Unsupported(f"code_type={code_type}, which only training needs")
    if prior_box_var is not None:
        target_box = target_box * prior_box_var.unsqueeze(axis)
    elif variance:
        target_box = target_box * values.constant(variance, target_box.dtype)
    return _decoded(prior_box.unsqueeze(axis), target_box, float(not box_normalized))


def _decoded(priors: Tensor, deltas: Tensor, border: float) -> Tensor:
    sides = priors[..., 2:] - priors[..., :2] + border
    centres = deltas[..., :2] * sides + (priors[..., :2] + sides / 2)
    halves = deltas[..., 2:].exp() * sides / 2
    return torch.cat([centres - halves, centres + halves - border], -1)


@op("yolo_box")
def yolo_box(
    x: Tensor,
    img_size: Tensor,
    anchors: list[int],
    class_num: int = 1,
    conf_thresh: float = 0.01,
    downsample_ratio: int = 32,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> tuple[Tensor, Tensor]:
    height, width = x.shape[2:]
    count = len(anchors) // 2
    entries = x[:, count * iou_aware :].unflatten(1, (count, class_num + 5)).permute(0, 1, 3, 4, 2)
    confidence = entries[..., 4:5].sigmoid()
    if iou_aware:
        confidence = confidence ** (1 - iou_aware_factor) * x[:, :count, :, :, None].sigmoid() ** iou_aware_factor
    image = img_size.flip(1).to(x.dtype).reshape(-1, 1, 1, 1, 2)
    cell = image / _pair(width, height, x.dtype)
    centres = (_grid(height, width, x.dtype) + entries[..., :2].sigmoid() * scale_x_y - (scale_x_y - 1) / 2) * cell
    priors = values.constant([side / downsample_ratio / 2 for side in anchors], x.dtype).reshape(count, 1, 1, 2)
    halves = entries[..., 2:4].exp() * priors * cell
    lower, upper = centres - halves, centres + halves
    boxes = torch.cat([lower.clamp(min=0), torch.minimum(upper, image - 1)] if clip_bbox else [lower, upper], -1)
    scores = confidence * entries[..., 5:].sigmoid()
    boxes, scores = (item.masked_fill(confidence < conf_thresh, 0).flatten(1, 3) for item in (boxes, scores))
    return boxes, scores


@op("multiclass_nms3")
def multiclass_nms(
    bboxes: Tensor,
    scores: Tensor,
    rois_num: Tensor | None,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Scores are [images, classes, boxes], or [regions, classes] where each class has its own boxes."""
    if bboxes.shape[-1] != 4 or (nms_eta < 1 and nms_threshold > 0.5):
        raise Unsupported("polygons" if bboxes.shape[-1] != 4 else "a threshold that adapts (nms_eta)")
    by_region = scores.ndim == 2
    if by_region:
        if rois_num is None:
            raise Unsupported("regions that are grouped by LoD instead of rois_num")
        owned = _images_of(rois_num, scores.shape[0]) == torch.arange(rois_num.shape[0])[:, None]
        scores = torch.where(owned[:, None], scores.t(), -math.inf)
    images, classes, count = scores.shape
    boxes = bboxes.transpose(0, 1).expand(images, -1, -1, -1) if by_region else bboxes[:, None]
    if 0 <= background_label < classes:
        scores = scores.masked_fill(torch.arange(classes)[:, None] == background_label, -math.inf)
    kept = nms(boxes, scores, nms_threshold, score_threshold, nms_top_k, -1, keep_top_k, float(not normalized))
    if by_region:
        kept = kept[((kept[:, 0] * classes + kept[:, 1]) * count + kept[:, 2]).argsort()]
    image, label, box = kept.unbind(1)
    index = box * classes + label if by_region else image * count + box
    rows = [label[:, None].to(bboxes.dtype), scores[image, label, box][:, None], bboxes.reshape(-1, 4)[index]]
    return torch.cat(rows, 1), index[:, None].int(), _counts(image, images)


@op("nms")
def nms_in_order(boxes: Tensor, threshold: float = 1.0) -> Tensor:
    """The boxes come sorted, best first."""
    return nms(boxes[None, None], torch.zeros(1, 1, boxes.shape[0]), threshold, None, -1, -1, -1, None)[:, 2]


@op("generate_proposals")
def generate_proposals(
    scores: Tensor,
    bbox_deltas: Tensor,
    im_shape: Tensor,
    anchors: Tensor,
    variances: Tensor,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    nms_thresh: float,
    min_size: float,
    eta: float = 1.0,
    pixel_offset: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    if nms_thresh <= 0 or (eta < 1 and nms_thresh > 0.5):
        raise Unsupported("a threshold that adapts or is zero")
    images, border = scores.shape[0], float(pixel_offset)
    scores, anchors = scores.permute(0, 2, 3, 1).flatten(1), anchors.reshape(-1, 4)
    deltas = bbox_deltas.permute(0, 2, 3, 1).reshape(*scores.shape, 4) * variances.reshape(-1, 4)
    scores, best = scores.topk(torch.sym_min(pre_nms_top_n, scores.shape[1]) if pre_nms_top_n > 0 else scores.shape[1])
    deltas = deltas.gather(1, best[..., None].expand(-1, -1, 4))
    deltas = torch.cat([deltas[..., :2], deltas[..., 2:].clamp(max=math.log(1000 / 16))], -1)
    limits = im_shape[:, :2].flip(1).repeat(1, 2)[:, None] - border
    boxes = torch.minimum(_decoded(anchors[best], deltas, border), limits).clamp(min=0)
    is_large = (boxes[..., 2:] - boxes[..., :2] + border >= max(min_size, 1)).all(-1)
    # An image without any proposal gets one empty box.
    spare = torch.zeros_like(scores[:, :1]).masked_fill(is_large.any(1, keepdim=True), -math.inf)
    scores, boxes = torch.cat([scores.masked_fill(~is_large, -math.inf), spare], 1), F.pad(boxes, [0, 0, 0, 1])
    kept = nms(boxes[:, None], scores[:, None], nms_thresh, -math.inf, -1, post_nms_top_n or -1, -1, border)
    image, _, box = kept.unbind(1)
    return boxes[image, box], scores[image, box][:, None], _counts(image, images)


@op("distribute_fpn_proposals")
def distribute_fpn_proposals(
    rois: Tensor,
    rois_num: Tensor | None,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool = True,
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    if rois_num is None:
        raise Unsupported("regions that are grouped by LoD instead of rois_num")
    sides = rois[:, 2:] - rois[:, :2]
    areas = torch.where((sides >= 0).all(1), (sides + pixel_offset).prod(1), 0)
    levels = ((areas.sqrt() / refer_scale + 1e-6).log2() + refer_level).floor().clamp(min_level, max_level)
    chosen = [(levels == level).nonzero()[:, 0] for level in range(min_level, max_level + 1)]
    images = _images_of(rois_num, rois.shape[0])
    restoring = levels.argsort(stable=True).argsort()[:, None].int()
    return [rois[rows] for rows in chosen], [_counts(images[rows], rois_num.shape[0]) for rows in chosen], restoring


def _counts(images: Tensor, total: int) -> Tensor:
    """The number of regions in each image, from the image of each region."""
    return (images == torch.arange(total)[:, None]).sum(1).int()


def _images_of(counts: Tensor, total: int) -> Tensor:
    """The image of each region, from the number of regions in each image."""
    return (torch.arange(total)[:, None] >= counts.cumsum(0)).sum(1)


@op("roi_align")
def roi_align(
    x: Tensor,
    boxes: Tensor,
    boxes_num: Tensor | None = None,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    if boxes_num is None:
        raise Unsupported("regions that are grouped by LoD instead of boxes_num")
    images = _images_of(boxes_num, boxes.shape[0]).clamp(max=x.shape[0] - 1)
    return detection.roi_align(x, boxes, images, [pooled_height, pooled_width], spatial_scale, sampling_ratio, aligned)


@op("deformable_conv")
def deformable_conv(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    deformable_groups: int = 1,
    groups: int = 1,
    im2col_step: int = 1,
) -> Tensor:
    settings = strides, paddings, paddings, dilations, groups, deformable_groups
    return detection.deform_conv(x, weight, offset, None, mask, *settings)
