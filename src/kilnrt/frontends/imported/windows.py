"""Padding, convolution and pooling, with the uneven padding that files allow and PyTorch does not."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnrt.frontends.imported.table import Unsupported
from kilnrt.torch_private import is_certain

Ints = Sequence[Any]


def same_padding(
    sizes: Ints, kernel: Ints, strides: Ints, dilations: Ints, lower: bool = False
) -> tuple[list[Any], list[Any]]:
    """The padding that makes each size `ceil(size / stride)`. The odd one goes at the end, unless `lower`."""
    totals = [
        torch.sym_max((k - 1) * d - (size - 1) % s, 0) if s > 1 else (k - 1) * d
        for size, k, s, d in zip(sizes, kernel, strides, dilations, strict=True)
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (more, less) if lower else (less, more)


def pad(x: Tensor, begins: Ints, ends: Ints, mode: str = "constant", value: Any = 0) -> Tensor:
    """Pads the last `len(begins)` axes. A negative amount crops."""
    pairs = list(zip(begins, ends, strict=True))
    while pairs and all(is_certain(amount == 0) for amount in pairs[0]):
        pairs.pop(0)
    if not pairs:
        return x
    amounts = [amount for pair in reversed(pairs) for amount in pair]
    if mode == "constant" and isinstance(value, Tensor):
        inside = pad(torch.ones_like(x, dtype=torch.bool), begins, ends)
        return torch.where(inside, pad(x, begins, ends), value.reshape(()))
    sizes = x.shape[x.ndim - len(pairs) :]
    if mode == "constant" and any(
        is_certain(-torch.sym_min(*pair) > size) for pair, size in zip(pairs, sizes, strict=True)
    ):
        return pad(pad(x, *_only(torch.sym_max, begins, ends), value=value), *_only(torch.sym_min, begins, ends))
    if mode == "constant":
        return F.pad(x, amounts, value=value) if x.is_floating_point() else torch.constant_pad_nd(x, amounts, value)
    if mode not in ("reflect", "edge", "wrap"):
        raise Unsupported(f"the mode {mode!r}")
    if any(is_certain(amount < 0) for amount in amounts):  # What is cropped away is not copied either.
        return pad(pad(x, *_only(torch.sym_min, begins, ends)), *_only(torch.sym_max, begins, ends), mode)
    fits = mode == "edge" or all(
        is_certain(torch.sym_max(*pair) < size) for pair, size in zip(pairs, sizes, strict=True)
    )
    if mode != "wrap" and fits and x.is_floating_point() and 3 <= x.ndim <= 5 and len(pairs) <= x.ndim - 2:
        amounts += [0] * (2 * (x.ndim - 2) - len(amounts))
        return F.pad(x, amounts, mode="reflect" if mode == "reflect" else "replicate")
    for axis, (begin, end) in enumerate(pairs, x.ndim - len(pairs)):
        size = x.shape[axis]
        places = torch.arange(-begin, size + end)
        if mode == "reflect":
            places = size - 1 - (places % torch.sym_max(2 * size - 2, 1) - (size - 1)).abs()
        else:
            places = places.clamp(0, size - 1) if mode == "edge" else places % size
        x = x if is_certain(begin == 0) and is_certain(end == 0) else x.index_select(axis, places)
    return x


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Ints,
    begins: Ints,
    ends: Ints,
    dilations: Ints,
    groups: int,
) -> Tensor:
    if not _is_even(begins, ends):
        x, begins = pad(x, begins, ends), [0] * len(begins)
    return _ranked("conv{}d", x)(x, weight, bias, list(strides), list(begins), list(dilations), groups)


def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Ints,
    begins: Ints,
    ends: Ints,
    dilations: Ints,
    groups: int,
    output_padding: Ints,
) -> Tensor:
    op = _ranked("conv_transpose{}d", x)
    extra = [begin - end + more for begin, end, more in zip(begins, ends, output_padding, strict=True)]
    if all(isinstance(e, int) and b >= 0 and 0 <= e < s for b, e, s in zip(begins, extra, strides, strict=True)):
        return op(x, weight, bias, list(strides), list(begins), extra, groups, list(dilations))
    whole = op(x, weight, None, list(strides), 0, 0, groups, list(dilations))
    y = pad(whole, [-begin for begin in begins], [more - end for more, end in zip(output_padding, ends, strict=True)])
    return y if bias is None else y + bias.reshape(-1, *[1] * len(strides))


def max_pool(
    x: Tensor,
    kernel: Ints,
    strides: Ints,
    begins: Ints,
    ends: Ints,
    dilations: Ints | None = None,
    ceil_mode: bool = False,
    indices: bool = False,
) -> Any:
    """With `indices`, also each maximum's flat position within its own plane of `x`."""
    dilations = list(dilations or [1] * len(kernel))
    if not x.is_floating_point():
        pooled = max_pool(x.float(), kernel, strides, begins, ends, dilations, ceil_mode, indices)
        return (pooled[0].to(x.dtype), pooled[1]) if indices else pooled.to(x.dtype)
    op = _ranked("max_pool{}d", x)
    if _is_even(begins, ends, kernel):
        return op(x, list(kernel), list(strides), list(begins), dilations, ceil_mode, indices)
    ends = covering(x, kernel, strides, begins, ends, dilations) if ceil_mode else ends
    padded = pad(x, begins, ends, value=-math.inf)
    pooled = op(padded, list(kernel), list(strides), 0, dilations, False, indices)
    if not indices:
        return pooled
    places = pad(torch.arange(math.prod(x.shape[2:])).reshape(x.shape[2:]), begins, ends)
    return pooled[0], places.reshape(-1)[pooled[1]]


def average_pool(
    x: Tensor,
    kernel: Ints,
    strides: Ints,
    begins: Ints,
    ends: Ints,
    dilations: Ints | None = None,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Tensor:
    dilations = list(dilations or [1] * len(kernel))
    fits = x.ndim < 5 or all(is_certain(size >= k) for size, k in zip(x.shape[2:], kernel, strict=True))
    if _is_even(begins, ends, kernel) and set(dilations) == {1} and fits:
        return _ranked("avg_pool{}d", x)(x, list(kernel), list(strides), list(begins), ceil_mode, count_padding)
    reach = covering(x, kernel, strides, begins, ends, dilations) if ceil_mode else ends
    counted = pad(x.new_ones(1, 1, *x.shape[2:]), begins, ends, value=int(count_padding))
    counted = pad(counted, [0] * len(ends), [more - end for more, end in zip(reach, ends, strict=True)])
    sums = window_sums(pad(x, begins, reach), kernel, strides, dilations)
    return sums / window_sums(counted, kernel, strides, dilations)


def window_sums(x: Tensor, kernel: Ints, strides: Ints, dilations: Ints) -> Tensor:
    if set(dilations) == {1}:
        return _ranked("avg_pool{}d", x)(x, list(kernel), list(strides)) * math.prod(kernel)
    for axis, (k, s, d) in enumerate(zip(kernel, strides, dilations, strict=True), 2):  # A convolution might use TF32.
        starts = x.shape[axis] - (k - 1) * d
        taps = [torch.ops.aten.slice.Tensor(x, axis, tap * d, tap * d + starts, s) for tap in range(k)]
        x = sum(taps[1:], taps[0])
    return x


def covering(x: Tensor, kernel: Ints, strides: Ints, begins: Ints, ends: Ints, dilations: Ints) -> list[Any]:
    """The end padding that lets a last, partial window in. None may start beyond the input."""
    found = []
    for size, k, s, begin, end, d in zip(x.shape[2:], kernel, strides, begins, ends, dilations, strict=True):
        span = (k - 1) * d + 1
        steps = torch.sym_min((size + begin + end - span + s - 1) // s, (size + begin - 1) // s)
        found.append(steps * s + span - size - begin)
    return found


def _only(limit: Any, begins: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """The amounts that add, or those that crop."""
    return [limit(amount, 0) for amount in begins], [limit(amount, 0) for amount in ends]


def _is_even(begins: Ints, ends: Ints, kernel: Ints | None = None) -> bool:
    if not all(isinstance(amount, int) and amount >= 0 for amount in (*begins, *ends)) or list(begins) != list(ends):
        return False
    return kernel is None or all(begin <= k // 2 for begin, k in zip(begins, kernel, strict=True))


def _ranked(name: str, x: Tensor) -> Any:
    if not 3 <= x.ndim <= 5:
        raise Unsupported(f"{x.ndim - 2} spatial axes")
    return getattr(F, name.format(x.ndim - 2))
