"""Ops that make tensors, read their shapes, or rearrange them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnrt.frontends.imported import windows
from kilnrt.frontends.imported.graph import Node
from kilnrt.frontends.imported.table import Number, Operand, Shaped
from kilnrt.frontends.imported.values import Known, as_tensor, depends_on_data, known
from kilnrt.frontends.onnx.ops import op
from kilnrt.frontends.onnx.types import torch_type
from kilnrt.torch_private import assume, is_certain


@op("Identity")
def identity(x: Any) -> Any:
    return x


@op("Shape")
def shape_of(x: Shaped, *, start: int = 0, end: int | None = None) -> Known:
    return known(list(x.shape)[start:end], torch.int64)


@op("Size")
def size_of(x: Shaped) -> Known:
    return known(math.prod(x.shape), torch.int64)


@op("ConstantOfShape")
def filled(shape: list[int], *, value: Known | None = None) -> Tensor:
    value = value or known(0.0, torch.float32)
    return torch.full(_sizes(shape), value.items[0], dtype=value.dtype)


@op("Range")
def steps(start: Known, limit: Number, delta: Number, *, stash_type: int = 1) -> Tensor:
    first, dtype = start.items[0], start.dtype
    if is_certain((limit - first) * delta <= 0):
        return torch.zeros(0, dtype=dtype)
    if isinstance(first, int | float) and isinstance(delta, int | float) and first == 0 and delta == 1:
        count = _sizes([limit if isinstance(limit, int | torch.SymInt) else math.ceil(limit)])[0]
        return torch.arange(count, dtype=dtype)
    if not dtype.is_floating_point:
        return torch.arange(first, limit, delta, dtype=dtype)
    count = _sizes([math.ceil((limit - first) / delta)])[0]
    return (torch.arange(count, dtype=torch.promote_types(dtype, torch.float32)) * delta + first).to(dtype)


@op("EyeLike")
def eye_like(x: Shaped, *, dtype: int | None = None, k: int = 0) -> Tensor:
    on_diagonal = torch.arange(x.shape[0]).unsqueeze(1) + k == torch.arange(x.shape[1])
    return on_diagonal.to(x.dtype if dtype is None else torch_type(dtype))


@op("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    copies = [not allowzero and isinstance(size, int) and size == 0 for size in shape]
    shape = [x.shape[axis] if copies[axis] else size for axis, size in enumerate(shape)]
    opened = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size == -1]
    if opened and x.ndim and depends_on_data(shape[0]) and is_certain(shape[0] == x.shape[0]):
        # There may be no rows, and then PyTorch cannot tell what -1 stands for.
        shape[opened[0]] = math.prod(x.shape[1:]) // -math.prod(shape[1:])
    return x.reshape(shape)


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    if not axes:
        return x.squeeze()
    dropped = {axis % x.ndim for axis in axes}
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


@op("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@op("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    wanted = torch.broadcast_shapes(x.shape, _sizes(shape))
    # Two `nonzero`s are known to find equally many only if they get the very same tensor.
    return x if len(wanted) == x.ndim and all(map(is_certain, map(operator.eq, wanted, x.shape))) else x.expand(wanted)


@op("Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(_sizes(repeats))


@op("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


@op("Split")
def split_up(
    x: Tensor, split: list[int] | None = None, *, node: Node, axis: int = 0, num_outputs: int | None = None
) -> tuple[Tensor, ...]:
    if not split:
        count = len(node.outputs)
        most = (x.shape[axis] + count - 1) // count
        split = [most] * (count - 1) + [x.shape[axis] - most * (count - 1)]
    return tuple(x.split_with_sizes(split, axis))


@op("Pad")
def pad(
    x: Tensor, pads: list[int], value: Operand = 0, axes: list[int] | None = None, *, mode: str = "constant"
) -> Tensor:
    axes = list(range(x.ndim)) if axes is None else axes
    if len(pads) != 2 * len(axes):
        raise ValueError(f"{len(pads)} pads do not fit {len(axes)} axes")
    begins, ends = [0] * x.ndim, [0] * x.ndim
    for axis, begin, end in zip(axes, pads, pads[len(axes) :], strict=False):
        begins[axis], ends[axis] = begin, end
    return windows.pad(x, begins, ends, mode, 0 if isinstance(value, Tensor) and not value.numel() else value)


@op("CenterCropPad")
def center_crop_pad(x: Tensor, shape: list[int], *, axes: list[int] | None = None) -> Tensor:
    begins, ends = [0] * x.ndim, [0] * x.ndim
    for axis, size in zip(axes or range(x.ndim), shape, strict=True):
        more = size - x.shape[axis]
        begins[axis] = torch.sym_max(more, 0) // 2 - torch.sym_max(-more, 0) // 2
        ends[axis] = more - begins[axis]
    return windows.pad(x, begins, ends)


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "CRD":
        return F.pixel_shuffle(x, blocksize)
    blocks = x.unflatten(1, (blocksize, blocksize, -1)).permute(0, 3, 4, 1, 5, 2)
    return blocks.flatten(4).flatten(2, 3)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "CRD":
        return F.pixel_unshuffle(x, blocksize)
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


@op("Trilu")
def triangle(x: Tensor, k: Any = None, *, upper: int = 1) -> Tensor:
    if k is None or (isinstance(k, Known) and not k.is_symbolic):
        return (torch.triu if upper else torch.tril)(x, 0 if k is None else k.items[0])
    distance = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2]).unsqueeze(1)
    return torch.where(distance >= as_tensor(k) if upper else distance <= as_tensor(k), x, x.new_zeros(()))


def _sizes(numbers: Sequence[Any]) -> list[Any]:
    """A number that was read from data must be declared a size. The program checks that on every call."""
    for number in numbers:
        assume(number >= 0)
    return list(numbers)
