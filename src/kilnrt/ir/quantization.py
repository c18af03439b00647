"""The one form of quantisation: an op that quantises a tensor and dequantises it again.

Its operand and result are floats, so no 8-bit tensor ever crosses a border between regions. A back end that finds
the op on both operands of a product may compute that product in 8 bits.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

# The lowest and the highest number of steps. FP8 is E4M3.
RANGES = {"int8": (-128, 127), "fp8": (-448, 448)}
_SMALLEST_SCALE = 1e-12


def nearest(steps: Tensor, format: str) -> Tensor:
    steps = steps.clamp(*RANGES[format])
    return steps.round_() if format == "int8" else steps.to(torch.float8_e4m3fn).float()


@torch.library.custom_op("kilnrt_quant::quantize_dequantize", mutates_args=())
def quantize_dequantize(x: Tensor, scale: Tensor, format: str) -> Tensor:
    """Rounds halves to even and saturates. `scale` is a scalar, or has the rank of `x` and varies along one axis."""
    return nearest(x.float() / scale.float(), format).mul_(scale.float()).to(x.dtype).contiguous()


@quantize_dequantize.register_fake
def _(x: Tensor, scale: Tensor, format: str) -> Tensor:
    return x.new_empty(x.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.format = inputs[2]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    """Rounding counts as the identity, and saturation as itself."""
    x, scale = ctx.saved_tensors
    steps = x.float() / scale.float()
    inside = steps == steps.clamp(*RANGES[ctx.format])
    by_scale = gradient * (nearest(steps, ctx.format) - steps.where(inside, 0))
    return gradient * inside, by_scale.sum_to_size(scale.shape).to(scale.dtype), None


quantize_dequantize.register_autograd(_gradients, setup_context=_remember)
QUANTIZE = torch.ops.kilnrt_quant.quantize_dequantize.default


def smallest_scale(dtype: torch.dtype) -> float:
    """A channel of zeros needs a scale too, and a GPU may flush a subnormal one."""
    return max(torch.finfo(dtype).smallest_normal, _SMALLEST_SCALE)
