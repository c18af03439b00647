"""Finds where each layer's input should saturate, in memory that does not grow with the data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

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
# Fewer rows say too little of a channel's mean.
_ROWS_TO_CENTRE = 32
# A mean with less of a channel's energy may come from a few outliers, and would spoil its many zeros.
_LEAST_ENERGY = 0.2
# A channel that hardly moved in the calibration may move later, so it keeps this share of its range.
_LEAST_RANGE = 1 / 4
# FP8 spans five decades, so room for larger values costs nothing.
_FP8_HEADROOM = 2

Observe = Callable[[str, Tensor], None]


@dataclass(frozen=True)
class Range:
    """`(input - centre) / smoothing` saturates at `limit`. The layer's bias and weights make up for the two."""

    limit: Tensor
    smoothing: Tensor | None = None
    centre: Tensor | None = None

    def magnitudes(self, x: Tensor) -> Tensor:
        sizes = (x.float() if self.centre is None else x.float() - self.centre).abs()
        return sizes if self.smoothing is None else sizes / self.smoothing


@dataclass(frozen=True)
class _Channels:
    """What each column of some rows holds."""

    low: Tensor
    high: Tensor
    sums: Tensor
    squares: Tensor
    rows: int

    @classmethod
    def of(cls, x: Tensor) -> _Channels:
        x = x.float()
        return cls(x.amin(0), x.amax(0), x.sum(0), x.square().sum(0), len(x))

    def __add__(self, more: _Channels) -> _Channels:
        low, high = self.low.minimum(more.low), self.high.maximum(more.high)
        return _Channels(low, high, self.sums + more.sums, self.squares + more.squares, self.rows + more.rows)

    def centre(self) -> Tensor | None:
        mean = self.sums / self.rows
        return mean.where(mean * self.sums > self.squares * _LEAST_ENERGY, 0) if self.rows >= _ROWS_TO_CENTRE else None

    def peaks(self, centre: Tensor | None) -> Tensor:
        plain = self.high.maximum(-self.low)
        return (
            plain if centre is None else (self.high - centre).maximum(centre - self.low).maximum(plain * _LEAST_RANGE)
        )


def find_ranges(
    sweep: Callable[[str, Observe], None],
    columns: Mapping[str, Tensor],
    settings: Calibration,
    format: str,
    largest: int,
) -> dict[str, Range]:
    """`sweep` runs the model over the data and shows it each layer's input. `largest` is the highest step.

    `columns` has the largest weight that meets each input channel, for the layers that may be centred and smoothed.
    """
    seen: dict[str, _Channels] = {}
    counts: dict[str, Tensor] = {}

    def find_peak(name: str, x: Tensor) -> None:
        if x.numel():
            more = _Channels.of(x.reshape(-1, x.shape[-1] if name in columns else 1))
            seen[name] = seen[name] + more if name in seen else more

    sweep("find ranges", find_peak)
    ranges = {}
    for name, channels in seen.items():
        centre = channels.centre() if settings.centring and name in columns else None
        if not (peak := channels.peaks(centre)).isfinite().all():
            raise InputError(f"The input of the layer {name} is infinite or NaN on the calibration data.")
        # FP8's steps grow with the value, so an outlier costs the other channels nothing.
        factors = _smoothing(peak, columns[name], settings.smoothing) if name in columns and format == "int8" else None
        room = _FP8_HEADROOM if (format, settings.method) == ("fp8", "max") else 1
        ranges[name] = Range((peak if factors is None else peak / factors).amax() * room, factors, centre)
    if settings.method == "max":
        return ranges

    def count(name: str, x: Tensor) -> None:
        if (found := ranges.get(name)) and found.limit > 0:
            sizes = found.magnitudes(x)
            # Zeros are exact at any scale, and after a ReLU they would outweigh the rest.
            bins = (sizes[sizes > 0] / found.limit * _BINS).long().clamp(max=_BINS - 1)
            counts[name] = counts.get(name, 0) + bins.bincount(minlength=_BINS)

    sweep("count values", count)
    for name, histogram in counts.items():
        kept = _bins_to_keep(histogram.cpu().double(), settings, format, largest)
        ranges[name] = replace(ranges[name], limit=ranges[name].limit * kept / _BINS)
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
