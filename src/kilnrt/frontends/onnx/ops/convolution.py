"""Convolution and pooling."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnrt.frontends.imported import detection, windows
from kilnrt.frontends.imported.graph import Node
from kilnrt.frontends.imported.table import Unsupported
from kilnrt.frontends.onnx.ops import op
from kilnrt.torch_private import is_certain

Ints = list[int] | None


def _window(
    x: Tensor, kernel: Sequence[int], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> tuple[list[int], list[Any], list[Any], list[int]]:
    """The strides, the padding at each end, and the dilations."""
    rank = len(kernel)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    if auto_pad.startswith("SAME"):
        lower = auto_pad == "SAME_LOWER"
        return strides, *windows.same_padding(x.shape[2:], kernel, strides, dilations, lower), dilations
    pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
    return strides, pads[:rank], pads[rank:], dilations


@op("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    return windows.convolve(x, weight, bias, *_window(x, weight.shape[2:], auto_pad, pads, strides, dilations), group)


@op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    kernel = weight.shape[2:]
    strides, begins, ends, dilations = _window(x, kernel, "NOTSET", pads, strides, dilations)
    extra = output_padding or [0] * len(kernel)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(kernel) :] if output_shape else map(operator.mul, x.shape[2:], strides)
        settings = zip(x.shape[2:], wanted, kernel, strides, dilations, extra, strict=True)
        totals = [s * (size - 1) + more + (k - 1) * d + 1 - out for size, out, k, s, d, more in settings]
        totals = [int(total) if not output_shape else total for total in totals]
        begins = [
            torch.sym_max(t, 0) // 2 if auto_pad == "SAME_UPPER" else (torch.sym_max(t, 0) + 1) // 2 for t in totals
        ]
        ends = list(map(operator.sub, totals, begins))
    return windows.convolve_transposed(x, weight, bias, strides, begins, ends, dilations, group, extra)


@op("DeformConv")
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    if x.ndim != 4:
        raise Unsupported(f"{x.ndim - 2} spatial axes")
    window = _window(x, weight.shape[2:], "NOTSET", pads, strides, dilations)
    return detection.deform_conv(x, weight, offset, bias, mask, *window, group, offset_group)


@op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    node: Node,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Any:
    window, wants_places = _window(x, kernel_shape, auto_pad, pads, strides, dilations), any(node.outputs[1:])
    pooled = windows.max_pool(x, kernel_shape, *window, ceil_mode and not auto_pad.startswith("SAME"), wants_places)
    if not wants_places:
        return pooled
    values, places = pooled
    if storage_order:  # The first spatial axis counts fastest.
        rest, places = places, torch.zeros_like(places)
        for size in reversed(x.shape[2:]):
            rest, places = rest // size, places * size + rest % size
    planes = torch.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(kernel_shape))
    return values, places + planes * math.prod(x.shape[2:])


@op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = _window(x, kernel_shape, auto_pad, pads, strides, dilations)
    ceil_mode = ceil_mode and not auto_pad.startswith("SAME")
    if ceil_mode and count_include_pad and set(window[3]) != {1}:
        # ONNX's own case counts the overhang of the last window here, and ONNX Runtime does not.
        reach = windows.covering(x, kernel_shape, *window)
        if not all(map(is_certain, map(operator.le, reach, window[2]))):
            raise Unsupported("dilations, ceil_mode and count_include_pad together")
    return windows.average_pool(x, kernel_shape, *window, ceil_mode, count_include_pad)


@op("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    strides, begins, ends, dilations = _window(x, kernel_shape, auto_pad, pads, strides, dilations)
    ends = windows.covering(x, kernel_shape, strides, begins, ends, dilations) if ceil_mode else ends
    return windows.window_sums(windows.pad(x.abs() ** p, begins, ends), kernel_shape, strides, dilations) ** (1 / p)


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(x, 1) if x.ndim == 4 else x.mean(list(range(2, x.ndim)), keepdim=True)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)


@op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), keepdim=True)


@op("MaxUnpool")
def max_unpool(
    x: Tensor,
    places: Tensor,
    output_shape: list[int] | None = None,
    *,
    kernel_shape: list[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    strides, begins, ends, _ = _window(x, kernel_shape, "NOTSET", pads, strides, None)
    settings = zip(x.shape[2:], kernel_shape, strides, begins, ends, strict=True)
    shape = output_shape or [*x.shape[:2], *((size - 1) * s + k - begin - end for size, k, s, begin, end in settings)]
    return x.new_zeros(math.prod(shape)).scatter(0, places.reshape(-1), x.reshape(-1)).reshape(shape)


@op("Col2Im")
def columns_to_image(
    x: Tensor, image: list[int], block: list[int], *, dilations: Ints = None, pads: Ints = None, strides: Ints = None
) -> Tensor:
    """Each place in a block becomes a channel, which a transposed convolution with one tap puts in its place."""
    strides, begins, ends, dilations = _window(x, block, "NOTSET", pads, strides, dilations)
    settings = zip(image, block, strides, begins, ends, dilations, strict=True)
    spans = [(size + begin + end - (k - 1) * d - 1, s) for size, k, s, begin, end, d in settings]
    taps = math.prod(block)
    columns = x.reshape(-1, taps, *(span // s + 1 for span, s in spans))
    weight, extra = torch.eye(taps, dtype=x.dtype).reshape(taps, 1, *block), [span % s for span, s in spans]
    y = windows.convolve_transposed(columns, weight, None, strides, begins, ends, dilations, 1, extra)
    return y.reshape(x.shape[0], -1, *image)
