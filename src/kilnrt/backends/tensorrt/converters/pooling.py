"""Pooling. Where TensorRT's layer falls short, the windows are gathered and reduced."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.axes import (
    counting,
    floor_divided,
    is_inside,
    lined_up,
    merged,
    sliding,
    take,
    unsqueezed,
)
from kilnrt.backends.tensorrt.converters.convolution import as_image, per_axis
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Size, Value
from kilnrt.ir.nodes import arguments, aten, tensors

_MAX_WINDOW = 100_000  # TensorRT's limit on the elements in one.
Windows = Iterator[tuple[int, Value, Value]]  # An axis, each window's positions on it, and which of them count.


class _Pool:
    """A node's settings, one number for each spatial axis."""

    def __init__(self, net: Network, x: Value, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any):
        self.net, self.x, self.rank = net, x, rank
        self.kernel, self.stride, self.padding, self.dilation = (
            per_axis(setting, rank) for setting in (kernel, stride or kernel, padding, dilation)
        )

    @property
    def fits_the_layer(self) -> bool:
        return set(self.dilation) == {1} and math.prod(self.kernel) < _MAX_WINDOW

    def layer(self, name: str, rounds_up: bool = False) -> Value:
        """torch drops a last window that would start in the padding, so TensorRT's rounding up is not used."""
        net, rank = self.net, self.rank
        after = [
            min(pad + step - 1, width - 1) if rounds_up else pad
            for width, step, pad in zip(self.kernel, self.stride, self.padding, strict=True)
        ]
        return as_image(net, self.x, rank, lambda image: net.apply(
            "pooling_nd",
            image,
            getattr(net.trt.PoolingType, name),
            per_axis(self.kernel, rank, 1),
            stride_nd=per_axis(self.stride, rank, 1),
            pre_padding=per_axis(self.padding, rank, 0),
            post_padding=per_axis(after, rank, 0),
            average_count_excludes_padding=True,  # TensorRT for RTX 1.6 merges layers that differ only in this.
        ))  # fmt: skip

    def maxima(self, rounds_up: bool = False) -> Value:
        """The layer drops NaN, so a second one looks for it."""
        best, flags = self.layer("MAX", rounds_up), copy(self)
        flags.x = self.x.is_nan().to(self.x.dtype)
        return self.net.where(flags.layer("MAX", rounds_up) > 0, math.nan, best)

    def windows(self) -> Windows:
        for index in range(-1, -self.rank - 1, -1):
            settings = self.kernel[index], self.stride[index], self.padding[index], self.dilation[index]
            positions = sliding(self.net, self.net.shape[index], *settings)
            yield self.x.ndim + index, positions, is_inside(positions, self.x.size(index))


def _adaptive_windows(net: Network, x: Value, rank: int) -> Windows:
    for axis in range(x.ndim - 1, x.ndim - rank - 1, -1):
        size, count = x.size(axis), net.shape[axis]
        scaled = counting(net, count, 0, 2) * size
        common = math.gcd(size, count) if isinstance(size, int) and isinstance(count, int) else 1
        widest = floor_divided(net, size + 2 * count - common - 1, count)
        positions = net.arange(widest) + floor_divided(net, scaled, count)
        yield axis, positions, positions < floor_divided(net, scaled + (size + count - 1), count)


def _gathered(net: Network, x: Value, windows: Windows) -> tuple[Value, Value, Value]:
    """The windows' elements, their places among the merged spatial axes, and which count, with one window a row.

    It is one gather: TensorRT unrolls a gather of a reduction into a kernel too large to compile.
    """

    def joined(name: str, outer: Value, inner: Value) -> Value:
        pairs = net.binary(name, unsqueezed(net, unsqueezed(net, outer, 2), 1), unsqueezed(net, inner, 1))
        return merged(net, merged(net, pairs, 2, 2), 0, 2)

    places, counted, axis = net.constant([[0]]), net.constant([[True]]), x.ndim
    step: Size = 1
    for axis, positions, counts in windows:
        first = net.reduce("MIN", net.where(counts, positions, 2**31 - 1), [1], True)
        places = joined("SUM", net.where(counts, positions, first) * step, places)
        counted, step = joined("AND", counts, counted), step * x.size(axis)
    return take(net, merged(net, x, axis, x.ndim - axis), places, axis), places, counted


def _maxima(net: Network, x: Value, windows: Windows, with_places: bool) -> Any:
    """Of equal maxima the first is taken. What does not count repeats an element that does."""
    seen, places, _ = _gathered(net, x, windows)
    best = net.extreme("MAX", seen, [-1], True)
    if not with_places:
        return net.reshape(best, net.shape)
    found = net.reduce("MIN", net.where(seen.equals(best), places, 2**31 - 1), [-1], True)
    if x.dtype.is_floating_point:  # Of several NaNs, torch takes the last.
        found = net.where(best.is_nan(), net.reduce("MAX", net.where(seen.is_nan(), places, 0), [-1], True), found)
    return net.reshape(best, net.shape), net.reshape(found, net.shape)


def _means(net: Network, x: Value, windows: Windows) -> Value:
    seen, _, counts = _gathered(net, x.to(torch.float32), windows)
    return net.reshape(net.reduce("SUM", net.where(counts, seen, 0), [-1], False) / _count(net, counts), net.shape)


def _count(net: Network, counts: Value) -> Value:
    return net.reduce("SUM", counts.to(torch.float32), [1], False)


def max_pool(rank: int, with_places: bool, net: Network, x: Value, *settings: Any) -> Any:
    pool = _Pool(net, x, rank, *settings[:4])
    if pool.fits_the_layer and x.dtype.is_floating_point and not with_places:
        return pool.maxima(settings[4])
    return _maxima(net, x, pool.windows(), with_places)


def average_pool(
    rank: int, net: Network, x: Value, kernel: Any, stride: Any, padding: Any, rounds_up: bool, counts_padding: bool,
    divisor: int | None = None,
) -> Value:  # fmt: skip
    pool = _Pool(net, x, rank, kernel, stride, padding, [1])
    counts_padding = counts_padding and any(padding)
    means = pool.layer("AVERAGE", rounds_up) if pool.fits_the_layer else _means(net, x, pool.windows())
    if not divisor and not counts_padding:
        return means
    for axis, positions, counts in pool.windows():  # From a mean of the real elements to torch's divisor.
        padded = _count(net, positions < x.size(axis) + pool.padding[axis - x.ndim])
        means = means * lined_up(net, _count(net, counts) / (1 if divisor else padded), axis, x.ndim)
    return means / divisor if divisor else means


def _even_pool(net: Network, x: Value, wanted: Sequence[Size]) -> _Pool | None:
    pairs = list(zip(x.shape[-len(wanted) :], wanted, strict=True))
    if not all(isinstance(size, int) and isinstance(count, int) and size % count == 0 for size, count in pairs):
        return None
    pool = _Pool(net, x, len(wanted), [floor_divided(net, *pair) for pair in pairs], None, [0], [1])
    return pool if pool.fits_the_layer else None


def adaptive_average(rank: int, net: Network, x: Value, _: Any) -> Value:
    if net.shape[-rank:] == [1] * rank:
        return net.reduce("AVG", x.to(torch.float32), range(-rank, 0), True)
    pool = _even_pool(net, x, net.shape[-rank:])
    return pool.layer("AVERAGE") if pool else _means(net, x, _adaptive_windows(net, x, rank))


def adaptive_maximum(rank: int, net: Network, x: Value, _: Any) -> Any:
    if any(user.args[1] for user in net.node.users):
        return _maxima(net, x, _adaptive_windows(net, x, rank), True)
    if net.shape[-rank:] == [1] * rank:
        return net.extreme("MAX", x, range(-rank, 0), True), None
    pool = _even_pool(net, x, net.shape[-rank:])
    return pool.maxima() if pool else _maxima(net, x, _adaptive_windows(net, x, rank), False), None


def _floats_only(node: Node) -> str | None:
    return _steady_count(node) if next(tensors(node)).is_floating_point() else "TensorRT does not average integers"


def _steady_count(node: Node) -> str | None:
    """torch's formula for the size holds only for inputs like the traced one, if some lose their last window."""
    given, x = arguments(node), next(tensors(node.all_input_nodes[0]))
    rank = int(str(node.target).split("pool")[1][0])
    settings = given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"]
    for size, width, step, pad in zip(x.shape[-rank:], *(per_axis(s, rank) for s in settings), strict=True):
        if given["ceil_mode"] and pad + step > width and not isinstance(size, int):
            return "whether it has a last, partial window varies with the input"
    return None


def _reaches_the_input(node: Node) -> str | None:
    """torch reports an arbitrary place for a window that holds padding alone."""
    given, x = arguments(node), next(tensors(node.all_input_nodes[0]))
    sizes = [size for size in x.shape[-len(given["dilation"]) :] if isinstance(size, int)]
    skips = any(given["padding"]) and max(given["dilation"]) > min(sizes, default=math.inf)
    return "its dilation can step over the whole input" if skips else _steady_count(node)


for _rank in (1, 2, 3):
    _max, _average = getattr(aten, f"max_pool{_rank}d"), getattr(aten, f"avg_pool{_rank}d")
    _with_places = getattr(aten, f"max_pool{_rank}d_with_indices")
    converter(_max.default, check=_reaches_the_input)(partial(max_pool, _rank, False))
    converter(_with_places.default, check=_reaches_the_input)(partial(max_pool, _rank, True))
    converter(_average.default, check=_floats_only)(partial(average_pool, _rank))
    converter(getattr(aten, f"adaptive_avg_pool{_rank}d").default)(partial(adaptive_average, _rank))
    converter(getattr(aten, f"adaptive_max_pool{_rank}d").default)(partial(adaptive_maximum, _rank))
converter(aten._adaptive_avg_pool2d.default)(partial(adaptive_average, 2))
converter(aten._adaptive_avg_pool3d.default)(partial(adaptive_average, 3))
