"""The values that flow through an imported graph: tensors, lists, and small arrays that the host knows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kilnrt import torch_private
from kilnrt.ir.nodes import SYMBOLIC

MAX_KNOWN = 256
"""The most elements that the host keeps track of in one value."""

in_traced_body: ContextVar[bool] = ContextVar("in_traced_body", default=False)
"""A traced branch or loop body cannot hold constant tensors, so it must compute them."""


class NeedsHost(Exception):
    """A node cannot be traced, so it must be interpreted on every call."""


@dataclass(frozen=True, eq=False)
class Known:
    """`items` are the elements in order: numbers, or symbolic ones that follow from the dims.

    A value that comes from a weight also has `traced`, the tensor that keeps the tie to that weight.
    """

    items: Sequence[Any]
    shape: tuple[int, ...]
    dtype: torch.dtype
    traced: torch.Tensor | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_symbolic(self) -> bool:
        return any(isinstance(item, SYMBOLIC) for item in self.items)


def known(numbers: Any, dtype: torch.dtype) -> Known:
    """A number or a flat sequence of them, as a value that stays on the host."""
    if isinstance(numbers, Sequence):
        return Known(list(numbers), (len(numbers),), dtype)
    return Known([numbers], (), dtype)


def known_from(tensor: torch.Tensor) -> Known:
    with torch_private.untraced():
        return Known(tensor.reshape(-1).tolist(), tuple(tensor.shape), tensor.dtype)


def constant(data: Any, dtype: torch.dtype) -> torch.Tensor:
    """Nested lists or an array as a tensor. Unlike `torch.tensor`, this leaves no copy or write in a trace."""
    device = torch.get_default_device()
    with torch_private.untraced():
        tensor = torch.tensor(data.tolist() if isinstance(data, np.ndarray) else data, dtype=dtype, device=device)
    if not in_traced_body.get():
        return tensor
    if tensor.numel() > MAX_KNOWN:
        raise NeedsHost
    return _computed(known_from(tensor))


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if not isinstance(value, Known):
        raise TypeError(f"a tensor is needed, not {type(value).__name__}")
    if value.traced is not None:
        return value.traced
    if value.is_symbolic or not value.items:
        return _computed(value)
    return constant(np.array(value.items, dtype=object).reshape(value.shape), value.dtype)


def as_tensors(value: Any) -> Any:
    """Like `as_tensor`, for a value that may also be absent or a list."""
    if isinstance(value, list | tuple):
        return [as_tensors(item) for item in value]
    return None if value is None else as_tensor(value)


def as_numbers(value: Any) -> list[Any]:
    """The elements of a value. Reading a traced tensor gives symbols that depend on the data."""
    if isinstance(value, Known):
        return list(value.items)
    if isinstance(value, torch.Tensor):
        return [value.item()] if math.prod(value.shape) == 1 else value.reshape(-1).tolist()
    if isinstance(value, list | tuple):
        return [number for item in value for number in as_numbers(item)]
    return [value]


def depends_on_data(number: Any) -> bool:
    return isinstance(number, SYMBOLIC) and torch_private.size_hint(number) is None


def leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [] if value is None else [value]


def _computed(value: Known) -> torch.Tensor:
    def filled(shape: Sequence[int], item: Any) -> torch.Tensor:
        return torch.full(shape, item, dtype=value.dtype)

    if len(value.items) <= 1:
        return filled(value.shape, value.items[0] if value.items else 0)
    return torch.cat([filled([1], item) for item in value.items]).reshape(value.shape)
