"""Norms."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kilnrt.frontends.paddle.ops.activation import dropout
from kilnrt.frontends.paddle.ops.table import along, channels_first, op


@op("batch_norm", "sync_batch_norm")
def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    is_test: bool = True,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    def normalize(x: Tensor) -> Tensor:
        if use_global_stats or (is_test and not trainable_statistics):
            return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
        axes = [0, *range(2, x.ndim)]
        return F.batch_norm(x, x.mean(axes), x.var(axes, correction=0), scale, bias, eps=epsilon)

    return channels_first(normalize, x, data_format), mean, variance


@op("affine_channel")
def affine_channel(x: Tensor, scale: Tensor, bias: Tensor, data_layout: str = "NCHW") -> Tensor:
    axis = 1 if data_layout == "NCHW" else -1
    return x * along(scale, axis, x.ndim) + along(bias, axis, x.ndim)


@op("layer_norm")
def layer_norm(
    x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, epsilon: float = 1e-5, begin_norm_axis: int = 1
) -> Tensor:
    shape = x.shape[begin_norm_axis:]
    scale, bias = (None if item is None else item.reshape(shape).to(x.dtype) for item in (scale, bias))
    return F.layer_norm(x, shape, scale, bias, epsilon)


@op("rms_norm")
def rms_norm(
    x: Tensor, scale: Tensor | None = None, normalized_shape: list[int] | None = None, epsilon: float = 1e-5
) -> Tensor:
    return F.rms_norm(x, normalized_shape or x.shape[-1:], scale, epsilon)


@op("group_norm")
def group_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    groups: int = 1,
    data_format: str = "NCHW",
) -> Tensor:
    return channels_first(lambda x: torch.group_norm(x, groups, scale, bias, epsilon), x, data_format)


@op("instance_norm")
def instance_norm(x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None, epsilon: float = 1e-5) -> Tensor:
    return torch.instance_norm(x, scale, bias, None, None, True, 0.1, epsilon, False)  # F's refuses a single pixel.


@op("norm")
def l2_normalize(x: Tensor, axis: int = 1, epsilon: float = 1e-10, is_test: bool = True) -> tuple[Tensor, Tensor]:
    length = ((x * x).sum(axis, keepdim=True) + epsilon).sqrt()
    return x / length, length


@op("fused_bias_dropout_residual_layer_norm")
def fused_bias_dropout_residual_layer_norm(
    x: Tensor,
    residual: Tensor,
    bias: Tensor | None = None,
    ln_scale: Tensor | None = None,
    ln_bias: Tensor | None = None,
    dropout_rate: float = 0.5,
    is_test: bool = False,
    dropout_fix_seed: bool = True,
    dropout_seed: Any = 0,
    dropout_implementation: str = "downgrade_in_infer",
    ln_epsilon: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    total = torch.add(
        residual, dropout(x if bias is None else x + bias, None, dropout_rate, is_test, dropout_implementation)
    )
    return layer_norm(total, ln_scale, ln_bias, ln_epsilon, -1), total
