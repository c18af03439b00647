"""Normalisation."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnrt.core.errors import CaptureError
from kilnrt.frontends.imported import windows
from kilnrt.frontends.imported.graph import Node
from kilnrt.frontends.imported.table import Unsupported
from kilnrt.frontends.onnx.ops import op
from kilnrt.frontends.onnx.types import torch_type
from kilnrt.torch_private import is_certain


@op("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    node: Node,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode or any(node.outputs[1:]):
        raise CaptureError(f"The model is in training mode: {node} updates its statistics. Export it for inference.")
    if not spatial:
        raise Unsupported("spatial=0")
    if any(item.dtype != x.dtype for item in (scale, bias, mean, variance)):
        return F.batch_norm(x.float(), mean.float(), variance.float(), scale.float(), bias.float(), eps=epsilon).to(
            x.dtype
        )
    return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@op("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, node: Node, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if node.version < 21:  # One scale for each group, not each channel.
        scale, bias = (item.repeat_interleave(x.shape[1] // item.shape[0]) for item in (scale, bias))
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@op("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    node: Node,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    shape = x.shape[axis:]
    if all(item is None or _fits(item, x, axis) for item in (scale, bias)):
        y = F.layer_norm(x, shape, scale, bias, epsilon)
    else:
        y = F.layer_norm(x, shape, eps=epsilon).to(scale.dtype) * scale
        y = y if bias is None else y + bias
    if not any(node.outputs[1:]):
        return y
    wide, axes = x.to(torch_type(stash_type)), list(range(axis % x.ndim, x.ndim))
    return y, wide.mean(axes, keepdim=True), (wide.var(axes, correction=0, keepdim=True) + epsilon).rsqrt()


@op("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    if _fits(scale, x, axis):
        return F.rms_norm(x, x.shape[axis:], scale, epsilon)
    return F.rms_norm(x, x.shape[axis:], eps=epsilon).to(scale.dtype) * scale


@op("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Any, ...]:
    total = (x if bias is None else x + bias) + skip
    return F.layer_norm(total, scale.shape, scale, shift, epsilon), None, None, total


@op("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Any, ...]:
    total = (x if bias is None else x + bias) + skip
    return F.rms_norm(total, scale.shape, scale, epsilon), None, None, total


@op("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return torch.where(norm == 0, 0, x / norm)


@op("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    wide = x if x.itemsize > 2 else x.float()
    planes = (wide * wide).reshape(x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))
    squares = windows.pad(planes, [(size - 1) // 2, 0], [size // 2, 0])
    return (wide / (F.avg_pool2d(squares, (size, 1), 1).reshape(x.shape) * alpha + bias) ** beta).to(x.dtype)


def _fits(weight: Tensor, x: Tensor, axis: int) -> bool:
    sizes = x.shape[axis:]
    return (
        weight.dtype == x.dtype
        and weight.ndim == len(sizes)
        and all(map(is_certain, map(operator.eq, weight.shape, sizes)))
    )
