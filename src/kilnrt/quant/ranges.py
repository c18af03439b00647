"""Finds where each layer's input should saturate, in memory that does not grow with the data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kilnrt.core.calibration import Calibration
from kilnrt.core.errors import InputError
from kilnrt.ir.quantization import QUANTIZE

_BINS, _LEVELS = 2048, 128
# A layer is smoothed if one channel of its input reaches this many times as far as the median one.
_OUTLIER = 4
# Weights whose own channels differ by more have no room for it: in trained encoders, smoothing those adds error.
_WEIGHT_OUTLIER = 8

Observe = Callable[[str, Tensor], None]


@dataclass(frozen=True)
class Range:
    """A layer's input is divided by `smoothing`, which its weights make up for, and then saturates at `limit`."""

    limit: Tensor
    smoothing: Tensor | None = None


def find_ranges(
    sweep: Callable[[str, Observe], None],
    columns: Mapping[str, Tensor],
    settings: Calibration,
    format: str,
    largest: int,
) -> dict[str, Range]:
    """`sweep` runs the model over the data and shows it each layer's input. `largest` is the highest step.

    `columns` has the largest weight that meets each input channel, for the layers that may be smoothed.
    """
    peaks: dict[str, Tensor] = {}
    counts: dict[str, Tensor] = {}

    def find_peak(name: str, x: Tensor) -> None:
        if x.numel():
            peak = (x.abs().reshape(-1, x.shape[-1]).amax(0) if name in columns else x.abs().amax()).float()
            peaks[name] = torch.maximum(peak, peaks.get(name, peak))

    sweep("find ranges", find_peak)
    ranges = {}
    for name, peak in peaks.items():
        if not peak.isfinite().all():
            raise InputError(f"The input of the layer {name} is infinite or NaN on the calibration data.")
        factors = _smoothing(peak, columns[name], settings.smoothing) if name in columns else None
        ranges[name] = Range((peak if factors is None else peak / factors).amax(), factors)
    if settings.method == "max":
        return ranges

    def count(name: str, x: Tensor) -> None:
        if (found := ranges.get(name)) and found.limit > 0:
            sizes = x.float().abs() if found.smoothing is None else x.float().abs() / found.smoothing
            # Zeros are exact at any scale, and after a ReLU they would outweigh the rest.
            bins = (sizes[sizes > 0] / found.limit * _BINS).long().clamp(max=_BINS - 1)
            counts[name] = counts.get(name, 0) + bins.bincount(minlength=_BINS)

    sweep("count values", count)
    for name, histogram in counts.items():
        kept = _bins_to_keep(histogram.cpu().double(), settings, format, largest)
        ranges[name] = Range(ranges[name].limit * kept / _BINS, ranges[name].smoothing)
    return ranges


def _smoothing(peaks: Tensor, columns: Tensor, strength: float) -> Tensor | None:
    """Quiet channels count as the median one: scaled up, they would saturate on the first data that wakes them."""
    usual, columns = peaks.median(), columns.to(peaks)
    if not strength or not 0 < usual * _OUTLIER < peaks.max() or columns.max() >= columns.median() * _WEIGHT_OUTLIER:
        return None
    return (peaks / usual).clamp(min=1) ** strength / (columns / columns.median()).clamp(min=1) ** (1 - strength)


def _bins_to_keep(counts: Tensor, settings: Calibration, format: str, largest: int) -> int:
    if settings.method == "percentile":
        return min(int((counts.cumsum(0) < counts.sum() * settings.percentile / 100).sum()) + 1, _BINS)
    if settings.method == "mse":
        candidates, centres = torch.arange(_BINS, 0, -8)[:, None], torch.arange(_BINS) + 0.5
        rounded = QUANTIZE(centres.minimum(candidates), candidates / largest, format)
        return int(candidates[((rounded - centres) ** 2 * counts).sum(1).argmin()])
    levels = min(largest + 1, _LEVELS)
    return min(range(_BINS, _LEVELS - 1, -16), key=lambda kept: _divergence(counts, kept, levels))


def _divergence(counts: Tensor, kept: int, levels: int) -> float:
    """Kullback-Leibler, from the saturated histogram to what `levels` steps can tell of the values in range."""
    inside, level = counts[:kept], torch.arange(kept) * levels // kept
    saturated = torch.cat([inside[:-1], counts[kept - 1 :].sum(0, keepdim=True)])
    used = saturated > 0
    coarse = (level.bincount(inside) / level.bincount(used.double()))[level][used]
    # Both are shares of all values. Were the second scaled up to 1, saturating nearly everything would look free.
    return float((saturated[used] * (saturated[used] / coarse.clamp(min=1e-3)).log()).sum())
