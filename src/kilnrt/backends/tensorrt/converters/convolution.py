"""Convolutions, plain and transposed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.axes import corner, lined_up, take
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Value
from kilnrt.ir.nodes import aten, value


def as_image(net: Network, x: Value, rank: int, layer: Callable[[Value], Value]) -> Value:
    """TensorRT's windows need a batch and two or three spatial axes, so others get them for the time."""
    if rank > 1 and x.ndim == rank + 2:
        return layer(x)
    added = rank + 2 - x.ndim
    image = layer(net.reshape(x, [1] * added + x.shape + [1] * (rank == 1)))
    return net.reshape(image, image.shape[added : rank + 2])


def per_axis(setting: Sequence[int], rank: int, added: int | None = None) -> list[int]:
    """`added` is the setting for the axis that `as_image` gives a one-dimensional window."""
    return list(setting) * (rank // len(setting)) + ([added] if rank == 1 and added is not None else [])


def _fixed_filter(node: Node) -> str | None:
    if not value(node).is_floating_point():
        return "TensorRT has no convolution of integers"
    settings: Any = node.args[3:6]
    numbers = (*value(node.args[1]).shape, *(number for setting in settings for number in setting), node.args[8])
    return None if all(isinstance(number, int) for number in numbers) else "its filter or padding varies in size"


def _with_gaps(net: Network, weight: Value, dilation: list[int]) -> Value:
    """The filter with its dilation spelled out as zeros."""
    for axis, gap in enumerate(dilation, 2):
        places = torch.arange((weight.static_shape[axis] - 1) * gap + 1)
        kept = (places % gap == 0).reshape([-1] + [1] * (weight.ndim - axis - 1))
        if weight.constant is None:
            weight = net.where(net.constant(kept), take(net, weight, net.constant(places // gap), axis), 0)
        else:
            weight = net.constant(weight.constant.index_select(axis, places // gap).where(kept, 0))
    return weight


def _side_by_side(net: Network, image: Value, weight: Value) -> tuple[Value, Value]:
    """The three products of `Network.in_parts` as the channels of one layer, which builds sooner."""
    (x_high, x_low), (high, low) = (net.split(item, False) for item in (image, weight))
    filters = torch.cat([low.constant, high.constant, high.constant], 1)
    return net.concatenate([x_high, x_low, x_high], 1), net.constant(filters)


@converter(aten.convolution.default, check=_fixed_filter)
def convolution(
    net: Network, x: Value, weight: Value, bias: Value | None, stride: list[int], padding: list[int],
    dilation: list[int], transposed: bool, extra: list[int], groups: int,
) -> Value:  # fmt: skip
    rank = weight.ndim - 2
    x = x.to(torch.float32) if transposed and x.dtype == torch.bfloat16 else x  # TensorRT has no such layer.
    if transposed and max(stride) > 1 and max(dilation) > 1:  # Nor one that is both strided and dilated.
        weight, dilation = _with_gaps(net, weight, per_axis(dilation, rank)), [1]
    before = per_axis(padding, rank, 0)
    after = [pad - more * transposed for pad, more in zip(before, per_axis(extra, rank, 0), strict=True)]
    if x.zero_padding_of and not transposed and len(x.zero_padding_of[1]) <= 2 * rank:
        x, amounts = x.zero_padding_of
        for axis, left, right in zip(reversed(range(rank)), amounts[::2], amounts[1::2], strict=False):
            before[axis], after[axis] = before[axis] + left, after[axis] + right
    overhangs = min(after) < 0  # Output padding beyond the filter's reach, where only the bias arrives.
    splits = net.loses_bits(x.dtype)
    own_bias = None if bias is None or overhangs or splits else bias.constant
    kernel = per_axis(weight.static_shape[2:], rank, 1)

    def filtered(image: Value, filters: Value) -> Value:
        layer = net.layer(
            "deconvolution_nd" if transposed else "convolution_nd",
            image,
            weight.static_shape[1] * groups if transposed else weight.static_shape[0],
            kernel,
            net.weights(filters.constant, x.dtype),
            net.weights(own_bias, x.dtype),
            stride_nd=per_axis(stride, rank, 1),
            pre_padding=before,
            post_padding=[max(amount, 0) for amount in after],
            dilation_nd=per_axis(dilation, rank, 1),
            num_groups=groups,
        )
        if filters.constant is None:
            layer.set_input(1, net.reshape(filters.to(x.dtype), [*weight.static_shape[:2], *kernel]).tensor)
        return net.output(layer, x.dtype)

    def whole(image: Value) -> Value:
        if not splits:
            return filtered(image, weight)
        if groups > 1 or transposed or weight.constant is None:
            return net.in_parts(filtered, image, weight, False)
        return filtered(*_side_by_side(net, image, weight))

    result = as_image(net, x, rank, whole)
    result = corner(net, result, net.shape, 0) if overhangs else result
    return result if bias is None or own_bias is not None else result + lined_up(net, bias, 1, result.ndim)
