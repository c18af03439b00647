"""Convolution, pooling and resampling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kilnrt.frontends.imported import windows
from kilnrt.frontends.imported.resize import resize
from kilnrt.frontends.imported.table import Unsupported
from kilnrt.frontends.paddle.ops.table import channels_first, has_channels_last, is_exactly, op
from kilnrt.torch_private import is_certain

_FUSED_ACTIVATIONS = {
    "identity": lambda x: x, "relu": F.relu, "relu6": F.relu6, "sigmoid": torch.sigmoid, "tanh": torch.tanh,
    "swish": F.silu,
}  # fmt: skip
_RESIZES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}


def _padding(
    x: Tensor, kernel: Sequence[int], strides: list[int], paddings: list[int], algorithm: str
) -> tuple[list[int], list[int]]:
    rank = len(kernel)
    if algorithm == "SAME":
        return windows.same_padding(x.shape[2:], kernel, strides, [1] * rank)
    if algorithm == "VALID":
        return [0] * rank, [0] * rank
    return (paddings, paddings) if len(paddings) == rank else (paddings[::2], paddings[1::2])


@op("conv2d", "conv3d", "depthwise_conv2d")
def convolution(
    x: Tensor,
    weight: Tensor,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Tensor:
    def convolve(x: Tensor) -> Tensor:
        begins, ends = _padding(x, weight.shape[2:], strides, paddings, padding_algorithm)
        spread = [1] * len(dilations) if padding_algorithm == "SAME" else dilations
        return windows.convolve(x, weight, None, strides, begins, ends, spread, max(groups, 1))

    return channels_first(convolve, x, data_format)


@op("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose")
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    output_size: list[int] | None,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    output_padding: list[int] | None = None,
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Tensor:
    def convolve(x: Tensor) -> Tensor:
        kernel = weight.shape[2:]
        begins, ends = _padding(x, kernel, strides, paddings, padding_algorithm)
        spread = [1] * len(dilations) if padding_algorithm == "SAME" else dilations
        extra = output_padding or [0] * len(kernel)
        if output_size:
            extra = [
                size - ((x.shape[2 + i] - 1) * strides[i] + spread[i] * (kernel[i] - 1) + 1 - begins[i] - ends[i])
                for i, size in enumerate(output_size)
            ]
        return windows.convolve_transposed(x, weight, None, strides, begins, ends, spread, max(groups, 1), extra)

    return channels_first(convolve, x, data_format)


@op("fused_conv2d_add_act")
def fused_conv2d_add_act(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual_data: Tensor | None,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
    activation: str = "relu",
    split_channels: list[int] | None = None,
    fuse_alpha: float = 0.0,
    exhaustive_search: bool = False,
    workspace_size_MB: int = 0,
) -> tuple[Tensor, list[Tensor]]:
    if activation not in (*_FUSED_ACTIVATIONS, "leaky_relu"):
        raise Unsupported(f"activation={activation}")
    last = has_channels_last(data_format)
    weight = weight.permute(0, 3, 1, 2) if last else weight  # Unlike conv2d's, its filter has the data's layout.
    y = convolution(x, weight, strides, paddings, dilations, groups, padding_algorithm, data_format)
    y = y + bias.reshape([-1] if last else [-1, 1, 1])
    y = y if residual_data is None else y + residual_data
    y = F.leaky_relu(y, fuse_alpha) if activation == "leaky_relu" else _FUSED_ACTIVATIONS[activation](y)
    return y, list(y.split(split_channels, -1 if last else 1)) if split_channels else []


@op("pool2d", "pool3d")
def pool(
    x: Tensor,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[int],
    pooling_type: str,
    ceil_mode: bool = False,
    exclusive: bool = True,
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Tensor:
    def reduce(x: Tensor) -> Tensor:
        if global_pooling or adaptive:
            return _adaptive_pool(x, [1] * (x.ndim - 2) if global_pooling else kernel_size, pooling_type)
        begins, ends = _padding(x, kernel_size, strides, paddings, padding_algorithm)
        ends = _pool_ends(x, kernel_size, strides, begins, ends, ceil_mode)
        if pooling_type == "max":
            return windows.max_pool(x, kernel_size, strides, begins, ends, ceil_mode=ceil_mode)
        if not exclusive and begins != ends:
            return _average_with_uneven_padding(x, kernel_size, strides, begins, ends, ceil_mode)
        return windows.average_pool(x, kernel_size, strides, begins, ends, None, ceil_mode, not exclusive)

    if pooling_type not in ("max", "avg"):
        raise Unsupported(f"pooling_type={pooling_type}")
    return channels_first(reduce, x, data_format)


def _pool_ends(
    x: Tensor, kernel: list[int], strides: list[int], begins: list[int], ends: list[int], ceil_mode: bool
) -> list[int]:
    """Paddle rounds the number of windows towards zero, so an input a little smaller than the window gets one."""
    found = []
    for size, span, stride, begin, end in zip(x.shape[2:], kernel, strides, begins, ends, strict=True):
        is_wide = is_certain(begin >= span) or is_certain(end >= span)
        if is_wide or (ceil_mode and _ends_in_padding(size, span, stride, begin, end)):
            raise Unsupported("a window that holds only padding")
        is_short = isinstance(size, int) and 0 < span - size - begin - end - (stride - 1) * ceil_mode < stride
        found.append(span - size - begin if is_short else end)
    return found


def _ends_in_padding(size: int, kernel: int, stride: int, begin: int, end: int) -> bool:
    """PyTorch drops such a window, and Paddle keeps it."""
    return stride + end > kernel and (size + begin + end - kernel + stride - 1) // stride * stride >= size + begin


def _average_with_uneven_padding(
    x: Tensor, kernel: list[int], strides: list[int], begins: list[int], ends: list[int], ceil_mode: bool
) -> Tensor:
    """Paddle counts as much padding at the end as there is at the beginning, however much is there."""
    y = windows.average_pool(x, kernel, strides, begins, ends, None, ceil_mode, False)
    for axis, (size, count) in enumerate(zip(x.shape[2:], y.shape[2:], strict=True)):
        starts = torch.arange(count) * strides[axis] - begins[axis]
        inside = (starts + kernel[axis]).clamp(max=size) - starts.clamp(min=0)
        counted = (starts + kernel[axis]).clamp(max=size + begins[axis]) - starts
        y = y * (inside / counted).to(x.dtype).reshape([-1] + [1] * (len(kernel) - 1 - axis))
    return y


def _adaptive_pool(x: Tensor, size: list[int], kind: str) -> Tensor:
    if kind == "avg":
        return getattr(F, f"adaptive_avg_pool{len(size)}d")(x, size)
    if set(size) == {1}:
        return x.amax(list(range(2, x.ndim)), keepdim=True)
    return getattr(F, f"adaptive_max_pool{len(size)}d")(x, size)


@op("max_pool2d_with_index", "max_pool3d_with_index")
def max_pool_with_index(
    x: Tensor,
    kernel_size: list[int],
    strides: list[int],
    paddings: list[int],
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
    dilations: list[int] | None = None,
) -> tuple[Tensor, Tensor]:
    rank = x.ndim - 2
    if global_pooling or adaptive:
        y, index = getattr(F, f"adaptive_max_pool{rank}d")(x, [1] * rank if global_pooling else kernel_size, True)
    else:
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel_size, dilations or [1] * rank, strict=True)]
        ends = _pool_ends(x, spans, strides, paddings, paddings, ceil_mode)
        y, index = windows.max_pool(x, kernel_size, strides, paddings, ends, dilations, ceil_mode, indices=True)
    return y, index.int()


@op(*(f"{kind}_interp" for kind in _RESIZES))
def interpolate(
    x: Tensor,
    out_size: list[int] | None = None,
    size_tensor: list[int] | None = None,
    scale_tensor: list[float] | None = None,
    data_format: str = "NCHW",
    out_d: int = 0,
    out_h: int = 0,
    out_w: int = 0,
    scale: list[float] | None = None,
    interp_method: str = "bilinear",
    align_corners: bool = True,
    align_mode: int = 1,
) -> Tensor:
    rank, mode = x.ndim - 2, _RESIZES[interp_method]
    scales = None if size_tensor else scale_tensor or scale or None
    scales = scales * rank if scales and len(scales) == 1 else scales
    scales = scales[:rank] if scales and min(scales) > 0 else None
    halves = mode == "cubic" or (mode == "linear" and align_mode == 0)
    centred = "pytorch_half_pixel" if interp_method == "bilinear" else "half_pixel"  # They differ at a size of 1.
    coordinates = "align_corners" if align_corners else centred if halves else "asymmetric"

    def resample(x: Tensor) -> Tensor:
        scaled = scales and [_scaled(size, factor) for size, factor in zip(x.shape[2:], scales, strict=True)]
        sizes = size_tensor or out_size or scaled or [out_d, out_h, out_w][-rank:]
        if all(is_certain(new == old) for new, old in zip(sizes, x.shape[2:], strict=True)):
            return x  # Whatever the scale.
        if mode != "nearest" and not x.is_floating_point():
            raise Unsupported("integers, which Paddle rounds down")
        if mode == "cubic" and not align_corners and any(is_exactly(size, 1) for size in sizes):
            raise Unsupported("a size of 1, for which Paddle samples outside the image")
        factors = [1.0, 1.0, *scales] if scales and not align_corners else None
        if mode == "nearest" and factors and any(isinstance(factor, float) and factor % 0.25 for factor in factors):
            return _nearest_by_reciprocal(x, sizes, factors[2:])
        rounding = "round_prefer_ceil" if align_corners else "floor"
        return resize(x, [*x.shape[:2], *sizes], factors, mode, coordinates, rounding)

    return channels_first(resample, x, data_format)


def _nearest_by_reciprocal(x: Tensor, sizes: Sequence[Any], scales: list[float]) -> Tensor:
    """Paddle multiplies by the reciprocal in 32 bits. At a scale such as 1.2, dividing finds other pixels."""
    for axis, (size, scale) in enumerate(zip(sizes, scales, strict=True), 2):
        places = torch.arange(size, dtype=torch.float32) * (1 / scale)
        x = x.index_select(axis, places.long().clamp(max=x.shape[axis] - 1))
    return x


def _scaled(size: int, factor: float) -> Any:
    return size * int(factor) if float(factor).is_integer() else torch.sym_int(size * factor)


@op("grid_sample")
def grid_sample(
    x: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = True
) -> Tensor:
    return F.grid_sample(x, grid, mode, padding_mode, align_corners)


@op("affine_grid")
def affine_grid(theta: Tensor, output_shape: list[int], align_corners: bool = True) -> Tensor:
    return F.affine_grid(theta, [theta.shape[0], *output_shape[1:]], align_corners)
