"""The safetensors format, written in pieces and read in place. Its own library copies a whole file either way."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from kilnrt.artifact.container import parse
from kilnrt.core import limits
from kilnrt.core.dtypes import numpy_dtype
from kilnrt.core.errors import FileError

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "complex128": "C128",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: name for name, code in _CODES.items()}
_LENGTH_BYTES = 8
_ALIGNMENT = 256


@dataclass(frozen=True)
class Pending:
    """A tensor whose bytes are fetched only when its turn comes."""

    dtype: str
    shape: tuple[int, ...]
    fetch: Callable[[], Any]


@dataclass(frozen=True)
class _Entry:
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def encoded(tensors: Mapping[str, Pending]) -> Iterator[Any]:
    """The buffers of a file. The format allows no gaps, so wider types go first, and each is then aligned."""
    if unknown := {tensor.dtype for tensor in tensors.values()} - _CODES.keys():
        raise FileError(f"A .kiln file cannot hold a tensor of type {min(unknown)}.")
    ordered = sorted(tensors.items(), key=lambda item: -numpy_dtype(item[1].dtype).itemsize)
    entries, end = {}, 0
    for name, tensor in ordered:
        start, end = end, end + math.prod(tensor.shape) * numpy_dtype(tensor.dtype).itemsize
        entries[name] = vars(_Entry(_CODES[tensor.dtype], tensor.shape, (start, end)))
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(_LENGTH_BYTES + len(header)) % _ALIGNMENT)
    yield len(header).to_bytes(_LENGTH_BYTES, "little") + header
    yield from (tensor.fetch() for _, tensor in ordered)


def decoded(data: memoryview, subject: str) -> dict[str, np.ndarray]:
    """Views of `data`. It raises `ValueError` or `LookupError` where that is malformed."""
    length = int.from_bytes(data[:_LENGTH_BYTES], "little")
    limits.FILE_JSON.require(length, subject, FileError)
    header = msgspec.convert(parse(data[_LENGTH_BYTES:][:length], subject), dict[str, _Entry])
    body = np.frombuffer(data, np.uint8)[_LENGTH_BYTES + length :]
    return {
        name: body[slice(*entry.data_offsets)].view(numpy_dtype(_DTYPES[entry.dtype])).reshape(entry.shape)
        for name, entry in header.items()
    }
