"""The file that keeps a calibration's result: safetensors, with a limit and perhaps a smoothing for each layer."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch

from kilnrt.core.errors import FileError, summary
from kilnrt.core.files import atomic_write
from kilnrt.quant.ranges import Range


def save_ranges(path: str | os.PathLike[str], ranges: Mapping[str, Range], format: str) -> None:
    tensors = {
        f"{format}/{name}/{part}": tensor.to("cpu", copy=True)
        for name, found in ranges.items()
        for part, tensor in vars(found).items()
        if tensor is not None
    }
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors))


def load_ranges(path: str | os.PathLike[str], widths: Mapping[str, int], format: str) -> dict[str, Range]:
    """`widths` has the input channels of each layer that needs a range."""
    try:
        tensors = safetensors.torch.load_file(Path(path).expanduser())
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"Cannot read the scales in {path}: {summary(error)}") from error
    ranges = {}
    for name, width in widths.items():
        limit, smoothing = (tensors.get(f"{format}/{name}/{part}") for part in ("limit", "smoothing"))
        if limit is None or limit.ndim or (smoothing is not None and smoothing.shape != (width,)):
            raise FileError(f"{path} has no {format} scale that fits the layer {name}. Calibrate this model again.")
        ranges[name] = found = Range(limit.float(), None if smoothing is None else smoothing.float())
        factors = found.limit.new_ones(1) if found.smoothing is None else found.smoothing
        if not (found.limit >= 0 and factors.min() > 0 and (found.limit + factors).isfinite().all()):
            raise FileError(f"{path} is damaged: the scale of the layer {name} is negative or not finite.")
    return ranges
