"""Non-maximum suppression, as the one op `kilnrt::nms`. It gives what the greedy algorithm gives, box for box."""

from __future__ import annotations

import math

import torch
from torch import Tensor

# Boxes and (image, class) pairs that are compared at once. They bound the memory, whatever the number of boxes.
_BOXES, _GROUPS = 256, 256


@torch.library.custom_op("kilnrt::nms", mutates_args=())
def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    score_threshold: float | None,
    max_candidates: int,
    max_per_class: int,
    max_per_image: int,
    border: float | None,
) -> Tensor:
    """Rows of (image, class, box), in order of image, class and falling score.

    `boxes` is [images, 1 or classes, count, 4], lower corner first, and `scores` [images, classes, count].
    A negative limit is none. With a `border`, boxes include their edges, which add that much to each side's length.
    """
    images, classes, count = scores.shape
    ranked, order = scores.flatten(0, 1).sort(descending=True, stable=True)
    if max_candidates >= 0:
        ranked, order = ranked[:, :max_candidates], order[:, :max_candidates]
    kept = torch.ones_like(order, dtype=torch.bool) if score_threshold is None else ranked > score_threshold
    lengths, by_length = kept.sum(1).sort(descending=True)
    for start, length in zip(range(0, len(lengths), _GROUPS), lengths[::_GROUPS].tolist(), strict=True):
        groups = by_length[start : start + _GROUPS, None]
        corners = boxes[groups // classes, groups % boxes.shape[1], order[groups[:, 0], :length]]
        corners = corners.to(torch.promote_types(boxes.dtype, torch.float32))
        limit = count if max_per_class < 0 else max_per_class
        kept[groups[:, 0], :length] = _survivors(corners, kept[groups[:, 0], :length], iou_threshold, limit, border)
    if max_per_image >= 0 and kept.numel():
        best = ranked.masked_fill(~kept, -math.inf).reshape(images, -1).argsort(descending=True, stable=True)
        kept &= torch.zeros_like(best, dtype=torch.bool).scatter(1, best[:, :max_per_image], True).view_as(kept)
    group, rank = kept.nonzero(as_tuple=True)
    return torch.stack([group // max(classes, 1), group % max(classes, 1), order[group, rank]], 1)


@nms.register_fake
def _(boxes: Tensor, *_: object) -> Tensor:
    return boxes.new_empty((torch.library.get_ctx().new_dynamic_size(), 3), dtype=torch.int64)


def _survivors(boxes: Tensor, alive: Tensor, threshold: float, limit: int, border: float | None) -> Tensor:
    length = boxes.shape[1]
    for start in range(0, length, _BOXES):
        here = slice(start, start + _BOXES)
        beats = _overlaps(boxes[:, here], boxes[:, here], threshold, border).triu(1)
        # Each round settles at least the next box, and in practice nearly all of them.
        kept, previous = alive[:, here], None
        while previous is None or not torch.equal(kept, previous):
            kept, previous = alive[:, here] & ~(beats & kept[..., None]).any(1), kept
        alive[:, here] = kept
        if start + _BOXES >= length or (alive[:, : here.stop].sum(1) >= limit).all():
            break
        for later in (slice(first, first + _BOXES) for first in range(here.stop, length, _BOXES)):
            alive[:, later] &= ~(_overlaps(boxes[:, here], boxes[:, later], threshold, border) & kept[..., None]).any(1)
    return alive & (alive.cumsum(1) <= limit)


def _overlaps(a: Tensor, b: Tensor, threshold: float, border: float | None) -> Tensor:
    def area(sides: Tensor) -> Tensor:
        return torch.where((sides >= 0).all(-1), (sides + (border or 0)).prod(-1), 0)

    a, b = a[:, :, None], b[:, None]
    sides = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    shared = area(sides)
    ratio = shared / (area(a[..., 2:] - a[..., :2]) + area(b[..., 2:] - b[..., :2]) - shared)
    return ratio > threshold if border is None else (sides >= 0).all(-1) & ~(ratio <= threshold)
