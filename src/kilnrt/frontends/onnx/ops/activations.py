"""Activations, softmax and dropout."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnrt.core.errors import CaptureError
from kilnrt.frontends.imported.graph import Node
from kilnrt.frontends.imported.values import as_numbers
from kilnrt.frontends.onnx.ops import op
from kilnrt.torch_private import is_certain


def _plain(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


op("Relu")(_plain(torch.relu))
op("Sigmoid")(_plain(torch.sigmoid))
op("Tanh")(_plain(torch.tanh))
op("Softplus")(_plain(F.softplus))
op("Softsign")(_plain(F.softsign))
op("Mish")(_plain(F.mish))
op("HardSwish")(_plain(F.hardswish))


@op("Gelu", "com.microsoft.Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@op("com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


@op("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(x if bias is None else x + bias, approximate="tanh")


@op("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


@op("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@op("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    channels = slope.shape[1 - x.ndim] if 0 < x.ndim - 1 <= slope.ndim else 1
    if x.is_floating_point() and is_certain(slope.numel() == channels):
        return F.prelu(x, slope.reshape(-1))
    return torch.where(x < 0, x * slope, x)


@op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@op("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@op("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return F.elu(x, alpha) * gamma


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    is_torchs = math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5
    return F.hardsigmoid(x) if is_torchs else (x * alpha + beta).clamp(0, 1)


@op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)


@op("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)).to(x.dtype)


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, node: Node, axis: int | None = None) -> Tensor:
        """Before opset 13, the axis takes all later ones with it."""
        axis = (-1 if node.version >= 13 else 1) if axis is None else axis
        if axis % x.ndim == x.ndim - 1:
            return function(x, -1)
        return function(x, axis) if node.version >= 13 else function(x.flatten(axis), -1).reshape(x.shape)

    return apply


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = torch.arange(x.shape[axis]).reshape([-1] + [1] * (x.ndim - 1 - axis % x.ndim))
    return (places == x.argmax(axis, keepdim=True)).to(x.dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """PyTorch rounds the logarithm of a probability near 1 to 0. ONNX asks for its digits, which the others give."""
    logs = (x if x.itemsize > 2 else x.float()).log_softmax(axis)
    dominates = logs > -0.5
    others = torch.where(dominates, 0, logs.exp()).sum(axis, keepdim=True)
    return torch.where(dominates, (-others).log1p(), logs).to(x.dtype)


op("Softmax")(_along_axis(torch.softmax))
op("LogSoftmax")(_along_axis(log_softmax))
op("Hardmax")(_along_axis(_hardmax))


@op("Dropout")
def dropout(x: Tensor, ratio: Any = None, training_mode: bool = False, *, node: Node, seed: int = 0) -> Any:
    if training_mode and (ratio is None or as_numbers(ratio)[0] != 0):
        raise CaptureError(f"The model is in training mode: {node} drops values at random. Export it for inference.")
    return (x, torch.ones_like(x, dtype=torch.bool)) if any(node.outputs[1:]) else x
