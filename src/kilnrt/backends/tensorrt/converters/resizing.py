"""Resizing. TensorRT's layer samples by the ratio of the sizes; torch's other ways are gathered axis by axis."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.axes import clamped, counting, lined_up, moved, take
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Operand, Size, Value
from kilnrt.ir.nodes import arguments, aten, is_multiple, value
from kilnrt.torch_private import is_certain

_FRACTION_BITS = 36  # Enough to magnify 4096 times, and int64 still holds a length of 2**26.
Filter = Callable[[Network, Value], Value]


@dataclass
class _Axis:
    index: int
    size: Size
    count: Size
    factor: float | None  # The user's, if torch samples by it and it may differ from the ratio of the sizes.

    def step(self, net: Network, aligns_corners: bool = False) -> Operand:
        """How far apart the samples are."""
        if self.factor and not aligns_corners:
            return 1 / self.factor
        span, gaps = self.size - aligns_corners, self.count - aligns_corners
        if isinstance(span, int) and isinstance(gaps, int):
            return span / gaps if gaps else 0.0
        return _quotient(net, net.cast(span, torch.int64), net.binary("MAX", net.cast(gaps, torch.int64), 1))


def _quotient(net: Network, a: Value, b: Value) -> Value:
    """Rounded as IEEE division rounds, which a kernel's need not be. Its last bit decides which pixel is nearest."""
    scaled = a * 2**_FRACTION_BITS
    below_and_above = net.binary("FLOOR_DIV", scaled, b) + net.binary("FLOOR_DIV", scaled + (b - 1), b)
    return below_and_above.to(torch.float32) * 0.5 ** (_FRACTION_BITS + 1)


def _axes(net: Network, x: Value) -> Iterator[_Axis]:
    """Those that change."""
    given, before, after = arguments(net.node), value(net.node.args[0]).shape, value(net.node).shape
    factors = given.get("scale_factors") or [given[name] for name in given if name.startswith("scales")]
    if all(map(partial(is_multiple, factor=1), after, before)):
        return
    for index, factor in enumerate(factors or [None] * (x.ndim - 2), 2):
        factor = None if not factor or is_multiple(after[index], before[index], factor) else factor
        if factor or not is_multiple(after[index], before[index], 1):
            yield _Axis(index, x.size(index), net.shape[index], factor)


def _layer(net: Network, x: Value, mode: str, coordinates: str) -> Value:
    x = x.to(torch.float32) if x.dtype == torch.bfloat16 else x
    layer = net.layer(
        "resize",
        x,
        resize_mode=getattr(net.trt.InterpolationMode, mode),
        coordinate_transformation=getattr(net.trt.ResizeCoordinateTransformation, coordinates),
        nearest_rounding=net.trt.ResizeRoundMode.FLOOR,
    )
    if coordinates == "ALIGN_CORNERS":
        layer.selector_for_single_pixel = net.trt.ResizeSelector.UPPER
    return net.output(net.sized(layer, shape=(1, net.shape)), x.dtype)


def nearest(offset: float, net: Network, x: Value, *_: Any) -> Value:
    """Only at a power of two do TensorRT and torch round the step alike, and so pick the same elements."""
    axes, before, after = list(_axes(net, x)), value(net.node.args[0]).shape, value(net.node).shape
    doubles = (any(is_multiple(after[a.index], before[a.index], 2**n) for n in range(8)) and not a.factor for a in axes)
    if axes and all(doubles):
        return _layer(net, x, "NEAREST", "ASYMMETRIC")
    for axis in axes:
        places = (net.arange(axis.count).to(torch.float32) + offset) * axis.step(net)
        x = take(net, x, net.binary("MIN", places.to(torch.int64), axis.size - 1), axis.index)
    return x


def _triangle(net: Network, distance: Value) -> Value:
    return net.binary("MAX", 1 - distance, 0)


def _cubic(a: float, net: Network, distance: Value) -> Value:
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return net.where(distance < 1, near, net.where(distance < 2, far, 0))


def interpolate(mode: str, net: Network, x: Value, _: Any, aligns_corners: bool, *__: Any) -> Value:
    """TensorRT for RTX 1.6 spoils a shared input if its layer skips elements, so the layer only enlarges."""
    axes, before, after = list(_axes(net, x)), value(net.node.args[0]).shape, value(net.node).shape
    if axes and all(is_certain(after[a.index] >= before[a.index]) and (aligns_corners or not a.factor) for a in axes):
        return _layer(net, x, mode, "ALIGN_CORNERS" if aligns_corners else "HALF_PIXEL")
    taps, weigh = ([0, 1], _triangle) if mode == "LINEAR" else ([-1, 0, 1, 2], partial(_cubic, -0.75))
    half = 0.0 if aligns_corners else 0.5
    for axis in axes:
        places = (counting(net, axis.count, 0, 2).to(torch.float32) + half) * axis.step(net, aligns_corners) - half
        neighbours = net.unary("FLOOR", places) + net.constant(taps, torch.float32)
        seen = take(net, x, clamped(net, neighbours.to(torch.int64), 0, axis.size - 1), axis.index)
        shares = lined_up(net, weigh(net, net.unary("ABS", neighbours - places)), axis.index, seen.ndim)
        x = net.reduce("SUM", seen * shares, [axis.index + 1], False)
    return x


def antialiased(weigh: Filter, net: Network, x: Value, _: Any, aligns_corners: bool, *__: Any) -> Value:
    """The filter widens with the step, so each axis is one product with a matrix of shares."""
    for axis in _axes(net, x):
        step = net.cast(axis.step(net, aligns_corners), torch.float32)
        centres = (net.arange(axis.count).to(torch.float32) + 0.5) * step
        distance = net.unary("ABS", counting(net, axis.size, 0, 2).to(torch.float32) + 0.5 - centres)
        shares = weigh(net, distance / net.binary("MAX", step, 1))
        shares = shares / net.reduce("SUM", shares, [0], True)
        x = moved(net, net.matmul(moved(net, x.to(torch.float32), axis.index, -1), shares, exact=True), -1, axis.index)
    return x


def _fixed_factors(node: Node) -> str | None:
    if not value(node).is_floating_point():
        return "TensorRT does not resize integers"
    factors = arguments(node).get("scale_factors") or ()
    return "its scale factor varies with the input" if any(isinstance(f, Node) for f in factors) else None


_FORMS = {
    **{f"upsample_nearest{rank}d": partial(nearest, 0.0) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(nearest, 0.5) for rank in (1, 2, 3)},
    **{f"upsample_{name}": partial(interpolate, "LINEAR") for name in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": partial(interpolate, "CUBIC"),
    "_upsample_bilinear2d_aa": partial(antialiased, _triangle),
    "_upsample_bicubic2d_aa": partial(antialiased, partial(_cubic, -0.5)),
}
for _name, _function in _FORMS.items():
    converter(getattr(aten, _name).vec, getattr(aten, _name).default, check=_fixed_factors)(_function)
