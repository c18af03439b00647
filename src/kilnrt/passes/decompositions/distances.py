"""Distances between rows, from their differences: the form with a matrix product cancels badly."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kilnrt.ir.nodes import aten
from kilnrt.passes.decompositions import decomposition, require

_MAX_TERMS = 1 << 28


@decomposition(aten.cdist.default, aten._cdist_forward.default)
def cdist(a: Tensor, b: Tensor, order: float = 2, *_: Any) -> Tensor:
    differences = a[..., None, :] - b[..., None, :, :]
    require(differences.numel() <= _MAX_TERMS, f"it has over {_MAX_TERMS} terms")
    return torch.linalg.vector_norm(differences, order, -1)


@decomposition(aten.pdist.default, aten._pdist_forward.default)
def pdist(x: Tensor, order: float = 2) -> Tensor:
    require(isinstance(x.shape[0], int), "its number of rows varies")
    pairs = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return torch.linalg.vector_norm(x.index_select(0, pairs[0]) - x.index_select(0, pairs[1]), order, -1)
