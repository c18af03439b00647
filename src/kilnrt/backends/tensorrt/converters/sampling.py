"""Reading images between their pixels. Coordinates stay in FP32 whatever the image's type."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.axes import clamped, counting, is_inside, lined_up, merged, sliding, take
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Size, Value
from kilnrt.ir.nodes import aten


@converter(aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(net: Network, x: Value, grid: Value, mode: int, padding: int, aligns_corners: bool) -> Value:
    return net.apply(
        "grid_sample",
        *net.aligned(x, grid, dtype=torch.float32),
        interpolation_mode=getattr(net.trt.InterpolationMode, ("LINEAR", "NEAREST", "CUBIC")[mode]),
        sample_mode=getattr(net.trt.SampleMode, ("FILL", "CLAMP", "REFLECT")[padding]),
        align_corners=aligns_corners,
    )


def _neighbours(net: Network, places: Value, size: Size) -> list[tuple[Value, Value]]:
    """The pixels on either side of each place, with their shares. A pixel outside has none."""
    below = net.unary("FLOOR", places)
    pairs = [(below.to(torch.int64), 1 - (places - below)), (below.to(torch.int64) + 1, places - below)]
    return [(clamped(net, at, 0, size - 1), net.where(is_inside(at, size), share, 0)) for at, share in pairs]


def _bilinear(net: Network, images: Value, which: Value, rows: Value, columns: Value) -> Value:
    """`images` has its channels last, as the result does. The three coordinates broadcast."""
    _, height, width, _ = images.shape
    pixels, total = merged(net, images, 0, 3), net.constant(0.0, torch.float32)
    corners = itertools.product(_neighbours(net, rows, height), _neighbours(net, columns, width))
    for (row, upright), (column, sideways) in corners:
        seen = take(net, pixels, (which * height + row) * width + column, 0)
        total = total + seen * lined_up(net, net.with_rank(upright * sideways, seen.ndim - 1), 0, seen.ndim)
    return total


def _fixed_sampling(node: Node) -> str | None:
    samples: Any = node.args[5]
    return None if samples > 0 else "its number of samples depends on each box. Give a sampling_ratio"


@converter("torchvision.roi_align.default", check=_fixed_sampling)
def roi_align(
    net: Network, x: Value, boxes: Value, scale: float, height: Size, width: Size, samples: int, aligned: bool
) -> Value:
    def column(index: int) -> Value:
        return lined_up(net, take(net, boxes.to(torch.float32), net.constant(index), 1), 0, 3)

    def places(first: int, bins: Size, axis: int) -> Value:
        start, size = column(first) * scale - 0.5 * aligned, x.size(axis + 1)
        extent = (column(first + 2) - column(first)) * scale
        extent = extent if aligned else net.binary("MAX", extent, 1)
        at = start + (counting(net, bins * samples, axis, 3).to(torch.float32) + 0.5) * (extent / (bins * samples))
        return net.where((at < -1) | (at > size), -2, clamped(net, at, 0, size - 1))

    images, which = net.permute(x, [0, 2, 3, 1]), column(0).to(torch.int64)
    seen = _bilinear(net, images, which, places(2, height, 1), places(1, width, 2))
    seen = net.reshape(seen, [boxes.size(0), height, samples, width, samples, x.size(1)])
    return net.permute(net.reduce("AVG", seen, [2, 4], False), [0, 3, 1, 2])


@converter("torchvision.deform_conv2d.default")
def deformable_convolution(
    net: Network, x: Value, weight: Value, offsets: Value, mask: Value, bias: Value, *settings: Any
) -> Value:
    """Samples each patch where its offsets point, and multiplies the patches by the filters."""
    groups, offset_groups, uses_mask = settings[6:]
    (batch, _, *image), out, kernel = x.shape, net.shape[2:], weight.shape[2:]
    per_tap = [batch * offset_groups, *kernel]
    offsets = net.reshape(offsets.to(torch.float32), [*per_tap, 2, *out])

    def places(axis: int) -> Value:
        regular = net.permute(sliding(net, out[axis], kernel[axis], *settings[axis:6:2]), [1, 0])
        shape = [1, kernel[1], 1, out[1]] if axis else [kernel[0], 1, out[0], 1]
        return take(net, offsets, net.constant(axis), 3) + net.reshape(regular, shape)

    images = net.permute(net.reshape(x, [per_tap[0], -1, *image]), [0, 2, 3, 1])
    seen = _bilinear(net, images, counting(net, per_tap[0], 0, 5), places(0), places(1))
    seen = seen * net.reshape(mask, [*per_tap, *out, 1]) if uses_mask else seen
    patches = net.reshape(net.permute(seen.to(x.dtype), [0, 5, 1, 2, 3, 4]), [batch, groups, -1, out[0] * out[1]])
    product = net.matmul(net.reshape(weight, [groups, -1, patches.size(2)]), patches)
    return net.reshape(product, net.shape) + lined_up(net, bias, 1, 4)
