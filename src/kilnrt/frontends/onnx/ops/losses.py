"""The two losses that inference graphs use for scoring."""

from __future__ import annotations

import torch
from torch import Tensor

from kilnrt.frontends.onnx.ops import op
from kilnrt.frontends.onnx.ops.activations import log_softmax


@op("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    logs: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    counted = torch.ones_like(labels, dtype=torch.bool) if ignore_index is None else labels != ignore_index
    labels = torch.where(counted, labels, 0).long()
    shares = counted.to(logs.dtype) if weights is None else weights[labels] * counted
    losses = torch.where(counted, -logs.gather(1, labels.unsqueeze(1)).squeeze(1) * shares, 0)
    if reduction == "none":
        return losses
    wide = torch.promote_types(logs.dtype, torch.float32)
    total = losses.sum(dtype=wide)
    return (total if reduction == "sum" else total / shares.sum(dtype=wide)).to(logs.dtype)


@op("SoftmaxCrossEntropyLoss")
def cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    logs = log_softmax(scores, 1)
    return negative_log_likelihood(logs, labels, weights, ignore_index=ignore_index, reduction=reduction), logs
