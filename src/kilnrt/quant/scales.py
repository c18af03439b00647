"""The file that keeps a calibration's result: safetensors, with the parts of each layer's range in each format."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import safetensors.torch
from torch import Tensor

from kilnrt.core.errors import FileError, summary
from kilnrt.core.files import atomic_write
from kilnrt.core.spellings import user_path
from kilnrt.quant.ranges import Range

Ranges = dict[str, dict[str, Range]]
"""By format, and then by layer."""


def save_ranges(path: str | os.PathLike[str], ranges: Ranges) -> None:
    tensors = {
        f"{format}/{name}/{part}": tensor.to("cpu", copy=True)
        for format, layers in ranges.items()
        for name, found in layers.items()
        for part, tensor in vars(found).items()
        if tensor is not None
    }
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors))


def load_ranges(path: str | os.PathLike[str], widths: Mapping[str, int], formats: Sequence[str]) -> Ranges:
    """In those of `formats` that the file has. `widths` has the input channels of each layer that needs a range."""
    try:
        tensors = safetensors.torch.load_file(user_path(path))
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"Cannot read the scales in {path}: {summary(error)}") from error

    def read(format: str, name: str) -> Range:
        limit, *rows = (tensors.get(f"{format}/{name}/{part}") for part in ("limit", "smoothing", "centre"))
        if limit is None or limit.ndim or any(row is not None and row.shape != (widths[name],) for row in rows):
            raise FileError(f"{path} has no {format} scale that fits the layer {name}. Calibrate this model again.")
        found = Range(limit.float(), *(None if row is None else row.float() for row in rows))
        parts: list[Tensor] = [part for part in vars(found).values() if part is not None]
        is_positive = found.limit >= 0 and (found.smoothing is None or found.smoothing.min() > 0)
        if not (is_positive and all(part.isfinite().all() for part in parts)):
            raise FileError(f"{path} is damaged: the scale of the layer {name} is negative or not finite.")
        return found

    held = [format for format in formats if any(key.startswith(f"{format}/") for key in tensors)]
    return {format: {name: read(format, name) for name in widths} for format in held or formats}
