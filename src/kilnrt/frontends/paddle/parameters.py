"""Reads `.pdiparams`: tensors without names, in the sorted order of the names that the program gives them."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import torch

from kilnrt.core.errors import CaptureError
from kilnrt.frontends.imported.files import open_model
from kilnrt.frontends.imported.graph import Declared
from kilnrt.frontends.paddle.schema import Malformed, dtype_of, parse

_MAX_RANK = 9


def read_parameters(path: Path, declared: Mapping[str, Declared], program: Path) -> dict[str, torch.Tensor]:
    weights = {}
    with open_model(path, "Paddle parameters").open("rb") as file:
        reader = _Reader(file)
        for position, name in enumerate(sorted(declared)):
            if not reader.left:
                raise CaptureError(
                    f"{path} ends after {position} tensors, but {program.name} has {len(declared)} parameters. "
                    "It is cut short, or belongs to another model."
                )
            try:
                dtype, shape = reader.header()
                if not _fits(dtype, shape, declared[name]):
                    raise CaptureError(
                        f"{path} does not belong to {program.name}: it holds {_text(dtype, shape)} where the "
                        f"parameter {name!r} is {_text(declared[name].dtype, declared[name].shape)}."
                    )
                weights[name] = reader.tensor(dtype, shape)
            except Malformed as error:
                raise CaptureError(f"Cannot read the parameter {name!r} from {path}: {error}.") from None
        if reader.left:
            raise CaptureError(
                f"{path} does not belong to {program.name}: {reader.left} bytes follow its {len(declared)} parameters."
            )
    return weights


class _Reader:
    """Checks every length against the file's before it allocates anything."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.left = file, os.fstat(file.fileno()).st_size

    def header(self) -> tuple[torch.dtype, tuple[int, ...]]:
        version, levels = self._unpack("<IQ")
        if version or levels > _MAX_RANK:
            raise Malformed("the file is damaged, or is no .pdiparams file")
        for _ in range(levels):
            self._file.seek(self._spend(*self._unpack("<Q")), os.SEEK_CUR)
        version, length = self._unpack("<II")
        if version or length > 1024:
            raise Malformed("the file is damaged, or is no .pdiparams file")
        described = parse("Tensor", self._file.read(self._spend(length)))
        shape = tuple(described.shape)
        if len(shape) > _MAX_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**56:
            raise Malformed(f"it has the impossible shape {list(shape)}")
        return dtype_of(described.dtype), shape

    def tensor(self, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
        data = torch.empty(self._spend(math.prod(shape) * dtype.itemsize), dtype=torch.uint8)
        self._file.readinto(data.numpy())  # type: ignore[attr-defined]
        if dtype == torch.bool:
            return (data != 0).reshape(shape)
        return data.view(dtype).reshape(shape) if data.numel() else torch.empty(shape, dtype=dtype)

    def _unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._file.read(self._spend(struct.calcsize(layout))))

    def _spend(self, count: int) -> int:
        if count > self.left:
            raise Malformed(f"the file is cut short by at least {count - self.left} bytes")
        self.left -= count
        return count


def _fits(dtype: torch.dtype, shape: tuple[int, ...], declared: Declared) -> bool:
    """Old programs declare scalars as [1], and quantised ones declare floats where they store INT8."""
    if dtype != declared.dtype and not (dtype == torch.int8 and declared.dtype.is_floating_point):
        return False
    if not declared.shape or None in declared.shape or 0 in declared.shape:
        return True
    return [size for size in shape if size != 1] == [size for size in declared.shape if size != 1]


def _text(dtype: torch.dtype, shape: tuple[object, ...] | None) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape or ())}"
