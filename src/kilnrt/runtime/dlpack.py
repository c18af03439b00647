"""DLPack capsules, read and made with no array library but NumPy.

No deleter is written in Python. A capsule that is read stays unconsumed, so its own destructor frees the memory,
and one that is made is NumPy's, with the device and the type put right.
"""

from __future__ import annotations

import ctypes
import re
from typing import Any

import numpy as np

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13

_CODES = {
    **{f"{kind}{bits}": code for code, kind in enumerate(("int", "uint")) for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("float16", "float32", "float64"), 2),
    "bfloat16": 4,
    **dict.fromkeys(("complex64", "complex128"), 5),
    "bool": 6,
    "float8_e4m3fn": 10,
    "float8_e5m2": 12,
}
_DTYPES = {(code, next(map(int, re.findall(r"\d+", name)), 8), 1): name for name, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    """`DLTensor` in dlpack.h, with which a `DLManagedTensor` begins."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read(capsule: Any) -> tuple[int, tuple[int, ...], str, tuple[int, ...] | None]:
    """The address, the shape, the type, and the strides in bytes if it has any. They hold while the capsule lives."""
    tensor = _Tensor.from_address(_contents(capsule, b"dltensor"))
    if (dtype := _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise BufferError(f"its type has the DLPack code {tensor.code} and {tensor.bits} bits")
    rank, itemsize = tensor.ndim, tensor.bits // 8
    strides = tuple(stride * itemsize for stride in tensor.strides[:rank]) if tensor.strides else None
    return tensor.data + tensor.byte_offset, tuple(tensor.shape[:rank]) if rank else (), dtype, strides


def make(carrier: np.ndarray, device: tuple[int, int]) -> Any:
    """`carrier` describes the array and keeps the memory alive. It is never read."""
    capsule = carrier.view(np.complex128 if carrier.itemsize == 16 else f"u{carrier.itemsize}").__dlpack__()
    tensor = _Tensor.from_address(_contents(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = device
    tensor.code = _CODES[carrier.dtype.name]
    return capsule
