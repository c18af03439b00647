"""What a refit must know of the source's tensors, once those are gone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from kilnrt.core.store import digest_bytes
from kilnrt.ir.nodes import dtype_name
from kilnrt.ir.tensors import to_bytes


@dataclass(frozen=True)
class Entry:
    """`first` is the first name of this tensor. Tied weights have several."""

    shape: tuple[int, ...]
    dtype: str
    first: str


@dataclass(frozen=True)
class Catalog:
    """`pinned` has the digest of each tensor whose value shaped the graph, which therefore holds for no others.

    A model file also has two digests: of its `structure`, and of the `constants` that are part of its code.
    """

    tensors: dict[str, Entry] = field(default_factory=dict)
    pinned: dict[str, str] = field(default_factory=dict)
    structure: str | None = None
    constants: str | None = None


def entries(tensors: Mapping[str, torch.Tensor]) -> dict[str, Entry]:
    firsts: dict[Any, str] = {}
    return {
        key: Entry(tuple(tensor.shape), dtype_name(tensor.dtype), firsts.setdefault(identity(tensor), key))
        for key, tensor in tensors.items()
    }


def digest(tensor: torch.Tensor) -> str:
    return digest_bytes(to_bytes(tensor.detach()))


def identity(tensor: torch.Tensor) -> Any:
    """Equal for tensors that are the same elements of the same memory."""
    if tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()
