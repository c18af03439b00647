"""Fourier transforms and their helpers. A last axis of two holds the real and the imaginary part."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kilnrt.frontends.imported.graph import Node
from kilnrt.frontends.onnx.ops import op
from kilnrt.frontends.onnx.types import torch_type


@op("DFT")
def dft(
    x: Tensor, length: int | None = None, axis: int | None = None, *, node: Node, inverse: int = 0, onesided: int = 0
) -> Tensor:
    axis = ((-2 if node.version >= 20 else 1) if axis is None else axis) % x.ndim
    if inverse and onesided:
        return torch.fft.irfft(_complex(x), length, axis).unsqueeze(-1).to(x.dtype)
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(_complex(x), length, axis).resolve_conj()).to(x.dtype)


@op("STFT")
def stft(x: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: int = 1) -> Tensor:
    x = x if x.ndim == 3 else x.unsqueeze(-1)
    frames = _complex(x).unfold(1, window.shape[0] if window is not None else length or x.shape[1], step)
    transform = torch.fft.rfft if onesided and not frames.is_complex() else torch.fft.fft
    return torch.view_as_real(transform(frames if window is None else frames * window).resolve_conj()).to(x.dtype)


def _complex(x: Tensor) -> Tensor:
    x = x if x.itemsize > 2 else x.float()
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


@op("MelWeightMatrix")
def mel_weights(bins: int, length: int, rate: int, low: float, high: float, *, output_datatype: int = 1) -> Tensor:
    low, high = (2595 * math.log10(1 + hertz / 700) for hertz in (low, high))
    mels = low + torch.arange(bins + 2, dtype=torch.float64) * ((high - low) / (bins + 2))
    edges = ((length + 1) * 700 * (10 ** (mels / 2595) - 1) / rate).floor()
    left, centre, right, places = edges[:-2], edges[1:-1], edges[2:], torch.arange(length // 2 + 1).unsqueeze(1)
    rising, falling = (places - left) / (centre - left), (right - places) / (right - centre)
    weights = torch.where(places == centre, 1, torch.where(places < centre, rising, falling).clamp(min=0))
    return weights.to(torch_type(output_datatype))
