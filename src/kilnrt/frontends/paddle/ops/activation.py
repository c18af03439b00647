"""Activations."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from kilnrt.core.errors import CaptureError
from kilnrt.frontends.imported.table import Shaped
from kilnrt.frontends.paddle.ops.elementwise import unary
from kilnrt.frontends.paddle.ops.table import along, has_channels_last, op

unary("relu", F.relu)
unary("sigmoid", torch.sigmoid)
unary("tanh", torch.tanh)
unary("silu", F.silu)
unary("logsigmoid", F.logsigmoid)
unary("softsign", F.softsign)
unary("tanh_shrink", F.tanhshrink)
# Legacy programs give these three settings, but Paddle itself no longer reads them.
unary("relu6", F.relu6)
unary("hardswish", F.hardswish)
unary("swish", F.silu)


@op("hardsigmoid")
def hardsigmoid(x: Tensor, slope: float = 0.2, offset: float = 0.5) -> Tensor:
    if math.isclose(slope, 1 / 6, rel_tol=1e-6) and offset == 0.5:
        return F.hardsigmoid(x)
    return (x * slope + offset).clamp(0, 1)


@op("hardtanh")
def hardtanh(x: Tensor, t_min: float = 0, t_max: float = 24) -> Tensor:
    return F.hardtanh(x, t_min, t_max)


@op("hardshrink")
def hardshrink(x: Tensor, threshold: float = 0.5) -> Tensor:
    """Unlike PyTorch's, it keeps the threshold itself."""
    return x.masked_fill(x.abs() < threshold, 0)


@op("softshrink")
def softshrink(x: Tensor, threshold: float = 0.5) -> Tensor:
    return F.softshrink(x, threshold)


@op("thresholded_relu")
def thresholded_relu(x: Tensor, threshold: float = 1.0, value: float = 0.0) -> Tensor:
    return torch.where(x > threshold, x, value)


@op("leaky_relu")
def leaky_relu(x: Tensor, negative_slope: float = 0.02) -> Tensor:
    return F.leaky_relu(x, negative_slope)


@op("prelu")
def prelu(x: Tensor, alpha: Tensor, data_format: str = "NCHW", mode: str = "all") -> Tensor:
    if mode == "element":
        alpha = alpha.reshape(x.shape[1:])
    else:
        alpha = along(alpha, -1 if has_channels_last(data_format) else 1, x.ndim) if x.ndim else alpha.reshape(())
    return torch.where(x > 0, x, x * alpha)


@op("elu")
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@op("celu")
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@op("selu")
def selu(x: Tensor, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772) -> Tensor:
    return F.elu(x, alpha) * scale


@op("gelu")
def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    return F.gelu(x, approximate="tanh") if approximate else F.gelu(x)


@op("softplus")
def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return F.softplus(x, beta, threshold)


@op("mish")
def mish(x: Tensor, threshold: float = 20.0, **named: float) -> Tensor:
    """PIR calls the threshold `lambda`."""
    threshold = named.get("lambda", threshold)
    return F.mish(x) if threshold >= 20 or threshold <= 0 else x * F.softplus(x, 1, threshold).tanh()


@op("stanh")
def stanh(x: Tensor, scale_a: float = 0.67, scale_b: float = 1.7159) -> Tensor:
    return (x * scale_a).tanh() * scale_b


@op("swiglu")
def swiglu(x: Tensor, y: Tensor | None = None) -> Tensor:
    gate, linear = x.chunk(2, -1) if y is None else (x, y)
    return F.silu(gate) * linear


@op("maxout")
def maxout(x: Tensor, groups: int, axis: int = 1) -> Tensor:
    return x.unflatten(axis, (-1, groups)).amax(axis % x.ndim + 1)


@op("softmax")
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return x.softmax(axis)


@op("log_softmax")
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    return x.log_softmax(axis)


@op("dropout")
def dropout(
    x: Tensor,
    seed_tensor: Shaped | None = None,
    p: float = 0.5,
    is_test: bool = False,
    mode: str = "downgrade_in_infer",
    seed: int = 0,
    fix_seed: bool = False,
) -> Tensor:
    if p and not is_test:
        raise CaptureError("The model was saved while it drops values at random. Call eval() before saving it.")
    return x if mode == "upscale_in_train" or not p else x * (1 - p)
