"""Cutting a tensor into overlapping patches, and adding them up again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kilnrt.backends.tensorrt.axes import counting, floor_divided, is_inside, lined_up, merged, moved, sliding, take
from kilnrt.backends.tensorrt.converters.convolution import per_axis
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Size, Value
from kilnrt.ir.nodes import aten


@converter(aten.unfold.default, aten.unfold_copy.default)
def unfold(net: Network, x: Value, axis: int, width: Size, step: Size) -> Value:
    if x.ndim == 0:
        return net.reshape(x, net.shape)
    axis %= x.ndim
    return moved(net, take(net, x, sliding(net, net.shape[axis], width, step), axis), axis + 1, -1)


def _grid(net: Network, sizes: Sequence[Size], *settings: Sequence[int]) -> list[tuple[Any, ...]]:
    """For each of the two axes: the number of patches, and their width, stride, padding and dilation."""
    return [
        (floor_divided(net, size + 2 * pad - gap * (width - 1) - 1, step) + 1, width, step, pad, gap)
        for size, width, gap, pad, step in zip(sizes, *(per_axis(setting, 2) for setting in settings), strict=True)
    ]


@converter(aten.im2col.default)
def image_to_columns(net: Network, x: Value, *settings: Sequence[int]) -> Value:
    x = net.with_rank(x, 4)
    for axis, patches in zip((3, 2), reversed(_grid(net, x.shape[2:], *settings)), strict=True):
        positions = sliding(net, *patches)
        inside = is_inside(positions, x.size(axis))
        x = take(net, x, net.where(inside, positions, 0), axis)
        x = net.where(lined_up(net, inside, axis, x.ndim), x, 0) if patches[3] else x
    return net.reshape(net.permute(x, [0, 1, 3, 5, 2, 4]), net.shape)


@converter(aten.col2im.default)
def columns_to_image(net: Network, x: Value, sizes: Sequence[Size], *settings: Sequence[int]) -> Value:
    """Each element of the image gathers from the patches that cover it, so nothing is scattered."""
    x = net.with_rank(x.to(torch.float32), 3)
    rows, columns = grid = _grid(net, sizes, *settings)
    x = net.reshape(x, [x.size(0), net.shape[-3], rows[1], columns[1], rows[0], columns[0]])
    x = net.permute(x, [0, 1, 4, 2, 5, 3])
    for axis, size, (count, width, step, pad, gap) in zip((2, 3), sizes, grid, strict=True):
        starts = counting(net, size, 0, 2) + pad - net.arange(width) * gap
        patch = net.binary("FLOOR_DIV", starts, step)
        covers = is_inside(patch, count) & starts.equals(patch * step)
        seen = take(net, merged(net, x, axis, 2), net.where(covers, patch * width + net.arange(width), 0), axis)
        x = net.reduce("SUM", net.where(lined_up(net, covers, axis, seen.ndim), seen, 0), [axis + 1], False)
    return net.reshape(x, net.shape)
