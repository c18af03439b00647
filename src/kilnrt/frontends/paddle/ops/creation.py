"""Tensors made from sizes and numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from numpy import float32
from torch import Tensor

from kilnrt.core import limits
from kilnrt.core.errors import CaptureError
from kilnrt.frontends.imported import values
from kilnrt.frontends.imported.table import Number, Scalar, Shaped
from kilnrt.frontends.paddle.ops.elementwise import as_type
from kilnrt.frontends.paddle.ops.table import op
from kilnrt.torch_private import is_certain


@op("shape")
def shape(x: Shaped) -> Any:
    return values.known(list(x.shape), torch.int32)


@op("shape64")
def shape64(x: Shaped) -> Any:
    return values.known(list(x.shape), torch.int64)


@op("numel")
def numel(x: Shaped) -> Any:
    return values.known(math.prod(x.shape), torch.int64)


@op("full")
def full(shape: list[int], value: Scalar = 0.0, dtype: torch.dtype = torch.float32) -> Tensor:
    longest = max((size for size in shape if isinstance(size, int)), default=0)
    limits.SIZE.require(longest, "A tensor that the model fills", CaptureError)
    value = as_type(value, dtype)
    if isinstance(value, Tensor):
        return value.expand(shape)
    if isinstance(value, float) and dtype.is_floating_point and abs(value) > torch.finfo(dtype).max:
        value = torch.tensor(value, dtype=torch.float64).to(dtype)  # It rounds to the largest number or to infinity.
        return value.expand(shape)
    return torch.full(shape, value, dtype=dtype)


@op("full_with_tensor")
def full_with_tensor(value: Scalar, shape: list[int], dtype: torch.dtype = torch.float32) -> Tensor:
    return full(shape, value, dtype)


@op("full_like")
def full_like(x: Shaped, value: Scalar = 0.0, dtype: torch.dtype | None = None) -> Tensor:
    return full(list(x.shape), value, dtype or x.dtype)


@op("full_batch_size_like")
def full_batch_size_like(
    x: Shaped, shape: list[int], dtype: torch.dtype, value: Number, input_dim_idx: int = 0, output_dim_idx: int = 0
) -> Tensor:
    return full([*shape[:output_dim_idx], x.shape[input_dim_idx], *shape[output_dim_idx + 1 :]], value, dtype)


@op("empty")
def empty(shape: list[int], dtype: torch.dtype = torch.float32) -> Tensor:
    return full(shape, 0, dtype)


@op("empty_like")
def empty_like(x: Shaped, dtype: torch.dtype | None = None) -> Tensor:
    return full_like(x, 0, dtype)


@op("full_int_array")
def full_int_array(value: list[int], dtype: torch.dtype = torch.int64) -> Any:
    return values.known(value, dtype)


@op("assign_value")
def assign_value(
    target: Shaped | None = None, shape: Sequence[int] = (), dtype: torch.dtype = torch.float32, values: Any = ()
) -> Tensor:
    return filled_from(values, shape, dtype)


def filled_from(numbers: Any, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return values.constant([as_type(number, dtype) for number in numbers], dtype).reshape(shape)


@op("arange")
def arange(start: Number, end: Number, step: Number, dtype: torch.dtype | None = None) -> Tensor:
    if dtype == torch.float32 and all(isinstance(number, int | float) for number in (start, end, step)):
        # Paddle counts the steps in 32 bits, in which there are three from 1 to 1.3 by 0.1.
        end = start + (math.ceil((float32(end) - float32(start)) / float32(step)) - 0.5) * step
    return torch.arange(start, start if is_certain((end - start) * step < 0) else end, step, dtype=dtype)


@op("linspace")
def linspace(start: Number, stop: Number, number: int, dtype: torch.dtype = torch.float32) -> Tensor:
    step = (stop - start) / torch.sym_max(number - 1, 1)
    wide = torch.float32 if dtype.is_floating_point and dtype != torch.float64 else torch.float64
    index = torch.arange(number, dtype=wide)
    # The second half counts from the end, so that rounding cannot leave the last number short of it.
    return torch.where(
        index < torch.sym_max(number // 2, 1), index * step + start, (index - (number - 1)) * step + stop
    ).to(dtype)


@op("eye")
def eye(num_rows: int, num_columns: int = -1, dtype: torch.dtype = torch.float32) -> Tensor:
    columns = num_rows if isinstance(num_columns, int) and num_columns < 0 else num_columns
    return (torch.arange(num_rows)[:, None] == torch.arange(columns)).to(dtype)


@op("one_hot")
def one_hot(x: Tensor, num_classes: int) -> Tensor:
    return (x[..., None] == torch.arange(num_classes, dtype=x.dtype)).float()


@op("sequence_mask")
def sequence_mask(x: Tensor, max_len: int = -1, out_dtype: torch.dtype = torch.int64) -> Tensor:
    length: Any = x.max().long().item() if isinstance(max_len, int) and max_len < 0 else max_len
    return (torch.arange(length, dtype=x.dtype) < x[..., None]).to(out_dtype)


@op("meshgrid")
def meshgrid(inputs: list[Tensor]) -> list[Tensor]:
    sizes = [x.numel() for x in inputs]
    return [x.reshape([-1] + [1] * (len(sizes) - 1 - axis)).expand(sizes) for axis, x in enumerate(inputs)]
