"""Convolution, pooling and resizing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Value
from kilnrt.ir.nodes import arguments, aten, is_weight, value


def _as_image(net: Network, x: Value, rank: int, layer: Callable[[Value], Value]) -> Value:
    """TensorRT's windows need a batch and two or three spatial axes, so others get them for the time."""
    if rank > 1 and x.ndim == rank + 2:
        return layer(x)
    shape = [1] * (rank + 2 - x.ndim) + x.shape + [1] * (rank == 1)
    return net.reshape(layer(net.reshape(x, shape)), net.shape)


def _per_axis(setting: Sequence[int], rank: int, added: int) -> list[int]:
    """`added` is the setting for the axis that `_as_image` gives a one-dimensional window."""
    return list(setting) * (rank // len(setting)) + [added] * (rank == 1)


def _stored_filter(node: Node) -> str | None:
    if not value(node).is_floating_point():
        return "TensorRT has no convolution of integers"
    if not all(is_weight(w) for w in node.args[1:3] if w is not None):
        return "its filter is computed at run time"
    given = arguments(node)
    extra = _per_axis(given["output_padding"], value(node).ndim - 2, 0)
    padding = _per_axis(given["padding"], value(node).ndim - 2, 0)
    return "its output padding exceeds its padding" if any(map(int.__gt__, extra, padding)) else None


@converter(aten.convolution.default, check=_stored_filter)
def convolution(
    net: Network, x: Value, weight: Value, bias: Value | None, stride: list[int], padding: list[int],
    dilation: list[int], transposed: bool, extra: list[int], groups: int,
) -> Value:  # fmt: skip
    rank = weight.ndim - 2
    x = x.to(torch.float32) if transposed and x.dtype == torch.bfloat16 else x  # TensorRT has no such layer.
    before = _per_axis(padding, rank, 0)
    after = [pad - more for pad, more in zip(before, _per_axis(extra, rank, 0), strict=True)]
    if x.zero_padding_of and not transposed and len(x.zero_padding_of[1]) <= 2 * rank:
        x, amounts = x.zero_padding_of
        for axis, left, right in zip(reversed(range(rank)), amounts[::2], amounts[1::2], strict=False):
            before[axis], after[axis] = before[axis] + left, after[axis] + right
    return _as_image(net, x, rank, lambda image: net.apply(
        "deconvolution_nd" if transposed else "convolution_nd",
        image,
        weight.static_shape[1] * groups if transposed else weight.static_shape[0],
        _per_axis(weight.static_shape[2:], rank, 1),
        net.weights(weight.constant, x.dtype),
        net.weights(None if bias is None else bias.constant, x.dtype),
        stride_nd=_per_axis(stride, rank, 1),
        pre_padding=before,
        post_padding=after,
        dilation_nd=_per_axis(dilation, rank, 1),
        num_groups=groups,
    ))  # fmt: skip


def _plain_window(node: Node) -> str | None:
    given = arguments(node)
    if not value(node).is_floating_point():
        return "TensorRT does not pool integers"
    if any(step != 1 for step in given.get("dilation", ())) or given.get("divisor_override"):
        return "TensorRT has no pooling with dilation or a divisor"
    if not all(isinstance(size, int) for size in (*given["kernel_size"], *given["stride"])):
        return "its window varies with the input"
    if given["ceil_mode"]:
        kernel, stride = given["kernel_size"], given["stride"] or given["kernel_size"]
        if "count_include_pad" in given or any(given["padding"]) or min(kernel) < max(stride):
            return "TensorRT treats its last, partial window differently"
    return None


def _pool(
    name: str, rank: int, net: Network, x: Value, kernel: list[int], stride: list[int], padding: list[int], *_: Any
) -> Value:
    given = arguments(net.node)
    modes = net.trt.PaddingMode
    return _as_image(net, x, rank, lambda image: net.apply(
        "pooling_nd",
        image,
        getattr(net.trt.PoolingType, name),
        _per_axis(kernel, rank, 1),
        stride_nd=_per_axis(stride or kernel, rank, 1),
        padding_nd=_per_axis(padding, rank, 0),
        padding_mode=modes.EXPLICIT_ROUND_UP if given["ceil_mode"] else modes.EXPLICIT_ROUND_DOWN,
        average_count_excludes_padding=not given.get("count_include_pad", False),
    ))  # fmt: skip


def _even_windows(node: Node) -> str | None:
    wanted: Any = node.args[1]
    pairs = zip(value(node.args[0]).shape[-len(wanted) :], wanted, strict=True)
    even = all(size == 1 for size in wanted) or all(type(a) is type(b) is int and a % b == 0 for a, b in pairs)
    return None if even else "its windows differ in size"


def _adaptive_average(net: Network, x: Value, wanted: list[int]) -> Value:
    rank = len(wanted)
    if all(size == 1 for size in wanted):
        return net.reduce("AVG", x.to(torch.float32), range(-rank, 0), True)
    kernel = [size // count for size, count in zip(x.static_shape[-rank:], wanted, strict=True)]
    window = _per_axis(kernel, rank, 1)
    return _as_image(
        net,
        x,
        rank,
        lambda image: net.apply("pooling_nd", image, net.trt.PoolingType.AVERAGE, window, stride_nd=window),
    )


for _rank in (1, 2, 3):
    converter(getattr(aten, f"max_pool{_rank}d").default, check=_plain_window)(partial(_pool, "MAX", _rank))
    converter(getattr(aten, f"avg_pool{_rank}d").default, check=_plain_window)(partial(_pool, "AVERAGE", _rank))
    converter(getattr(aten, f"adaptive_avg_pool{_rank}d").default, check=_even_windows)(_adaptive_average)


def _scale_is_the_ratio(node: Node) -> str | None:
    """torch samples by the given factor, and TensorRT by the ratio of the sizes."""
    if not value(node).is_floating_point():
        return "TensorRT does not resize integers"
    whole = all(float(factor).is_integer() for factor in arguments(node)["scale_factors"] or ())
    return None if whole else "its scale factor is not whole"


def _resize(net: Network, x: Value, mode: str, coordinates: str) -> Value:
    x = x.to(torch.float32) if x.dtype == torch.bfloat16 else x
    layer = net.layer(
        "resize",
        x,
        resize_mode=getattr(net.trt.InterpolationMode, mode),
        coordinate_transformation=getattr(net.trt.ResizeCoordinateTransformation, coordinates),
        nearest_rounding=net.trt.ResizeRoundMode.FLOOR,
    )
    return net.output(net.sized(layer, shape=(1, net.shape)), x.dtype)


@converter(aten.upsample_nearest2d.vec, check=_scale_is_the_ratio)
def nearest(net: Network, x: Value, *_: Any) -> Value:
    return _resize(net, x, "NEAREST", "ASYMMETRIC")


@converter(aten.upsample_bilinear2d.vec, check=_scale_is_the_ratio)
def bilinear(net: Network, x: Value, size: Any, align_corners: bool, _: Any) -> Value:
    return _resize(net, x, "LINEAR", "ALIGN_CORNERS" if align_corners else "HALF_PIXEL")
