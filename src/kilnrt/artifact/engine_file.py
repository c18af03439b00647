"""A plain TensorRT engine in a file."""

from __future__ import annotations

import mmap
import os
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from kilnrt.core.errors import FileError
from kilnrt.core.spellings import user_path

_SUFFIXES = (".engine", ".plan", ".trt")
_MAGICS = (b"ftrt", b"vtrt")
_WORD, _VERSION = 4, slice(24, 28)
_FIRST_CLASSIC = 8  # TensorRT for RTX counts its releases from 1.


@dataclass(frozen=True)
class EngineFile:
    """`plan` maps the file, so none of it has been read yet."""

    path: str
    plan: memoryview

    @property
    def flavour(self) -> str:
        return "tensorrt" if self.plan[_VERSION][0] >= _FIRST_CLASSIC else "tensorrt_rtx"

    @property
    def built_with(self) -> str:
        return f"{self.flavour} {'.'.join(map(str, self.plan[_VERSION]))}"


def opened(path: str | os.PathLike[str]) -> EngineFile:
    """Ultralytics puts a length and that many bytes of JSON before its engines."""
    data: Any = b""
    try:
        if (file := user_path(path)).stat().st_size:
            with file.open("rb") as stream:
                data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from error
    for start in (0, _WORD + int.from_bytes(data[:_WORD], "little")):
        if data[start : start + _WORD] in _MAGICS and len(data) >= start + _VERSION.stop:
            return EngineFile(str(path), memoryview(data)[start:])
    raise FileError(f"{path} is not an engine of TensorRT 10 or later, or its beginning is damaged.")


def is_engine(path: str | os.PathLike[str]) -> bool:
    """By its contents, and otherwise by its name, so that a missing or damaged one is reported as an engine."""
    with suppress(FileError):
        return bool(opened(path))
    return user_path(path).suffix.lower() in _SUFFIXES and not zipfile.is_zipfile(user_path(path))
