"""Random numbers. They come from PyTorch's generator, so a node's own seed has no effect."""

from __future__ import annotations

import torch
from torch import Tensor

from kilnrt.frontends.imported.table import Shaped
from kilnrt.frontends.onnx.ops import op
from kilnrt.frontends.onnx.types import torch_type


@op("RandomNormal")
def normal(*, shape: list[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float = 0) -> Tensor:
    return _spread(torch.randn(shape, dtype=torch_type(dtype)), mean, scale)


@op("RandomUniform")
def uniform(*, shape: list[int], dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float = 0) -> Tensor:
    return _spread(torch.rand(shape, dtype=torch_type(dtype)), low, high - low)


@op("RandomNormalLike")
def normal_like(x: Shaped, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0) -> Tensor:
    return _spread(torch.randn(x.shape, dtype=torch_type(dtype) if dtype else x.dtype), mean, scale)


@op("RandomUniformLike")
def uniform_like(x: Shaped, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float = 0) -> Tensor:
    return _spread(torch.rand(x.shape, dtype=torch_type(dtype) if dtype else x.dtype), low, high - low)


@op("Bernoulli")
def bernoulli(x: Tensor, *, dtype: int = 0, seed: float = 0) -> Tensor:
    return (torch.rand(x.shape) < x).to(torch_type(dtype) if dtype else x.dtype)


@op("Multinomial")
def multinomial(x: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float = 0) -> Tensor:
    return torch.multinomial(x.softmax(-1), sample_size, replacement=True).to(torch_type(dtype))


def _spread(draws: Tensor, offset: float, scale: float) -> Tensor:
    return draws if (offset, scale) == (0, 1) else draws * scale + offset
