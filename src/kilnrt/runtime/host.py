"""Arrays on the host, and their way to the GPU and back through pinned memory."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from cuda.bindings import driver

from kilnrt.core import cuda
from kilnrt.core.cuda import checked
from kilnrt.core.dtypes import numpy_dtype
from kilnrt.runtime.arrays import ALIGNMENT, Arrays, Layout

_LEAST_BYTES = 1 << 16
_MAX_REMEMBERED_SHAPES = 256


def host_view(layout: Layout, owner: Any) -> np.ndarray:
    """The memory of an array on the host, which keeps `owner` alive."""
    dtype = numpy_dtype(layout.dtype)
    if not layout.nbytes:
        return np.empty(layout.shape, dtype)
    interface = {"shape": layout.shape, "strides": layout.strides, "data": (layout.address, False), "version": 3}
    interface["typestr"] = f"|V{layout.itemsize}"
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def numpy_layout(array: np.ndarray) -> Layout:
    return Layout(array.ctypes.data, array.shape, array.strides, dtype_name(array.dtype), array.itemsize, None)


def on_host(value: Any, arrays: Arrays) -> Any:
    """An array as NumPy's, in the same memory if it is on the host. A number is passed on."""
    if isinstance(value, np.ndarray) or arrays.layout(value) is None:
        return value
    return host_view(arrays.layout(array := arrays.moved(value, to_host=True)), array)


@cache
def dtype_name(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to spell it."""
    return dtype.name


class Staging:
    """Pinned memory for one direction. It grows to the largest transfer, and one thread uses it at a time."""

    def __init__(self) -> None:
        self._memory: Any = b""
        self._transfers: dict[Any, tuple[list[np.ndarray], list[int], list[int]]] = {}

    def upload(self, targets: list[int], arrays: Sequence[np.ndarray], stream: int) -> None:
        """The arrays are free on return. This memory is in use until the stream has made the copy."""
        views, addresses, counts = self._transfer(tuple([(array.shape, array.dtype) for array in arrays]))
        for view, array in zip(views, arrays, strict=True):
            view[...] = array
        cuda.copy_bytes(targets, addresses, counts, stream)

    def download(self, layouts: Sequence[Layout], stream: int) -> list[np.ndarray]:
        """Views of this memory, which hold the contiguous arrays once the stream has made the copy."""
        views, addresses, counts = self._transfer(tuple([(item.shape, numpy_dtype(item.dtype)) for item in layouts]))
        cuda.copy_bytes(addresses, [layout.address for layout in layouts], counts, stream)
        return views

    def _transfer(self, kinds: Any) -> tuple[list[np.ndarray], list[int], list[int]]:
        if transfer := self._transfers.get(kinds):
            return transfer
        counts = [math.prod(shape) * dtype.itemsize for shape, dtype in kinds]
        *offsets, total = itertools.accumulate((count + -count % ALIGNMENT for count in counts), initial=0)
        if total >= len(self._memory):
            with cuda.setting_up:
                self._transfers, self._memory = {}, b""
                self._memory = _pinned(max(1 << total.bit_length(), _LEAST_BYTES))
        if len(self._transfers) >= _MAX_REMEMBERED_SHAPES:
            self._transfers.clear()
        views = [  # In this machine's byte order.
            np.ndarray(shape, numpy_dtype(dtype_name(dtype)), self._memory, offset)
            for (shape, dtype), offset in zip(kinds, offsets, strict=True)
        ]
        addresses = [self._memory.ctypes.data + offset for offset in offsets]
        return self._transfers.setdefault(kinds, (views, addresses, counts))


def _pinned(count: int) -> np.ndarray:
    """With unified addressing, kernels reach it at the host's own address."""
    address = int(checked(driver.cuMemAllocHost(count)))
    memory = host_view(Layout(address, (count,), (1,), "uint8", 1, None), None)
    weakref.finalize(memory.base, driver.cuMemFreeHost, address).atexit = False
    return memory
