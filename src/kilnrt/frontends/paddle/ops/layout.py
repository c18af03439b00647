"""Ops that move elements without changing them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from numpy import float32
from torch import Tensor
from torch.nn import functional as F

from kilnrt.frontends.imported import windows
from kilnrt.frontends.imported.table import Number, Shaped
from kilnrt.frontends.paddle.ops.elementwise import as_type_of
from kilnrt.frontends.paddle.ops.table import channels_first, has_channels_last, is_exactly, op

_PADDINGS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "edge": "edge", "circular": "wrap"}


@op("assign", "share_data", "shadow_feed", "memcpy", "memcpy_d2h", "memcpy_h2d")
def assign(x: Any, dst_place_type: int = 0) -> Any:
    return x


@op("assign_out")
def assign_out(x: Any, target: Any) -> Any:
    return x


@op("reshape")
def reshape(x: Tensor, shape: list[int]) -> Tensor:
    copies = not any(is_exactly(size, 0) for size in x.shape)
    return x.reshape([x.shape[axis] if copies and is_exactly(size, 0) else size for axis, size in enumerate(shape)])


@op("at_least_1d")
def at_least_1d(x: Tensor) -> Tensor:
    return x if x.ndim else x.reshape(1)


@op("flatten")
def flatten(x: Tensor, start_axis: int = 1, stop_axis: int = 1) -> Tensor:
    return x.flatten(start_axis, stop_axis)


@op("flatten2")
def flatten_to_matrix(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("squeeze")
def squeeze(x: Tensor, axis: list[int] | None = None) -> Tensor:
    return x.squeeze(sorted({item % max(x.ndim, 1) for item in axis})) if axis else x.squeeze()


@op("unsqueeze")
def unsqueeze(x: Tensor, axis: list[int]) -> Tensor:
    for item in axis:
        x = x.unsqueeze(item)
    return x


@op("transpose")
def transpose(x: Tensor, perm: list[int]) -> Tensor:
    return x.permute(perm)


@op("expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    return x.expand(shape)


@op("expand_as")
def expand_as(x: Tensor, y: Shaped | None = None, target_shape: list[int] | None = None) -> Tensor:
    return x.expand(target_shape or [] if y is None else list(y.shape))


@op("broadcast_tensors")
def broadcast_tensors(inputs: list[Tensor]) -> list[Tensor]:
    shape = torch.broadcast_shapes(*(x.shape for x in inputs))
    return [x.expand(shape) for x in inputs]


@op("tile")
def tile(x: Tensor, repeat_times: list[int]) -> Tensor:
    return x.repeat([1] * (x.ndim - len(repeat_times)) + repeat_times)


@op("repeat_interleave")
def repeat_interleave(x: Tensor, repeats: int, axis: int = 0, output_size: int = -1) -> Tensor:
    axis %= x.ndim
    return x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :]).flatten(axis, axis + 1)


@op("concat")
def concat(inputs: list[Tensor], axis: int = 0) -> Tensor:
    return torch.cat(inputs, axis)


@op("stack")
def stack(inputs: list[Tensor], axis: int = 0) -> Tensor:
    return torch.cat([x.unsqueeze(axis) for x in inputs], axis)


@op("split")
def split(x: Tensor, sections: list[int] | None = None, axis: int = 0, num: int = 0) -> list[Tensor]:
    if not sections:
        return split_with_num(x, axis, num)
    rest = x.shape[axis] - sum(sections) - 1
    return list(x.split([rest if is_exactly(size, -1) else size for size in sections], axis))


@op("split_with_num")
def split_with_num(x: Tensor, axis: int, num: int) -> list[Tensor]:
    return list(x.split([x.shape[axis] // num] * num, axis))


@op("unbind", "unstack")
def unbind(x: Tensor, axis: int = 0, num: int = 0) -> list[Tensor]:
    return list(x.unbind(axis))


@op("flip")
def flip(x: Tensor, axis: list[int]) -> Tensor:
    return x.flip(axis)


@op("roll")
def roll(x: Tensor, shifts: list[int], axis: list[int] | None = None) -> Tensor:
    return x.roll(shifts, axis) if axis else x.reshape(-1).roll(shifts, 0).reshape(x.shape)


@op("tril")
def tril(x: Tensor, diagonal: int = 0, lower: bool = True) -> Tensor:
    return x.tril(diagonal) if lower else x.triu(diagonal)


@op("triu")
def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    return x.triu(diagonal)


@op("pad")
def pad(x: Tensor, pad_value: Number = 0.0, paddings: Sequence[int] = ()) -> Tensor:
    return windows.pad(x, paddings[::2], paddings[1::2], "constant", as_type_of(x, pad_value))


@op("pad3d")
def pad3d(
    x: Tensor, paddings: list[int], mode: str = "constant", pad_value: Number = 0.0, data_format: str = "NCDHW"
) -> Tensor:
    """The last axis's amounts come first."""
    return _pad_space(x, paddings[-2::-2], paddings[::-2], mode, pad_value, data_format)


@op("pad2d")
def pad2d(
    x: Tensor, paddings: list[int], mode: str = "constant", pad_value: Number = 0.0, data_format: str = "NCHW"
) -> Tensor:
    return _pad_space(x, paddings[::2], paddings[1::2], mode, pad_value, data_format)


def _pad_space(x: Tensor, begins: list[int], ends: list[int], mode: str, value: Number, data_format: str) -> Tensor:
    before, after = ([0], [0]) if has_channels_last(data_format) else ([0, 0], [])
    return windows.pad(x, before + begins + after, before + ends + after, _PADDINGS[mode], as_type_of(x, value))


@op("shuffle_channel")
def shuffle_channel(x: Tensor, group: int = 1) -> Tensor:
    return x.unflatten(1, (group, -1)).transpose(1, 2).flatten(1, 2)


@op("channel_shuffle")
def channel_shuffle(x: Tensor, groups: int, data_format: str = "NCHW") -> Tensor:
    return channels_first(lambda x: shuffle_channel(x, groups), x, data_format)


@op("pixel_shuffle")
def pixel_shuffle(x: Tensor, upscale_factor: int = 1, data_format: str = "NCHW") -> Tensor:
    return channels_first(lambda x: F.pixel_shuffle(x, upscale_factor), x, data_format)


@op("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, downscale_factor: int = 1, data_format: str = "NCHW") -> Tensor:
    return channels_first(lambda x: F.pixel_unshuffle(x, downscale_factor), x, data_format)


@op("temporal_shift")
def temporal_shift(x: Tensor, seg_num: int, shift_ratio: float = 0.25, data_format: str = "NCHW") -> Tensor:
    def shift(x: Tensor) -> Tensor:
        # Paddle multiplies in 32 bits, in which 10 * 0.1 is 1.
        first, second = (int(float32(x.shape[1] * part) * float32(shift_ratio)) for part in (1, 2))
        frames = F.pad(x.unflatten(0, (-1, seg_num)), [0, 0] * 3 + [1, 1])
        parts = frames[:, :-2, :first], frames[:, 2:, first:second], frames[:, 1:-1, second:]
        return torch.cat(parts, 2).flatten(0, 1)

    return channels_first(shift, x, data_format)


@op("unfold")
def unfold(x: Tensor, kernel_sizes: list[int], strides: list[int], paddings: list[int], dilations: list[int]) -> Tensor:
    padded = windows.pad(x, [0, 0, *paddings[:2]], [0, 0, *paddings[2:]])
    return F.unfold(padded, kernel_sizes, dilations, 0, strides)  # type: ignore[arg-type]
