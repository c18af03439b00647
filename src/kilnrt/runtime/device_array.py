"""The runtime's own array, for a process that has no torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from kilnrt.core.cuda import checked
from kilnrt.core.dtypes import numpy_dtype
from kilnrt.core.errors import InputError
from kilnrt.runtime import dlpack
from kilnrt.runtime.arrays import Layout
from kilnrt.runtime.device_memory import DEFAULT_STREAM, made_current, order
from kilnrt.runtime.host import host_view, numpy_layout

# DLPack's numbers for the default stream, and for asking that no order be made.
_DLPACK_DEFAULT, _DLPACK_UNORDERED = 1, -1


class DeviceArray:
    """An array on a GPU or on the host, whose memory `owner` keeps alive. It is in the order of the default stream.

    Any library takes it through DLPack with no copy, and `numpy.asarray` copies it to the host.
    """

    __slots__ = ("layout", "owner")

    def __init__(self, layout: Layout, owner: Any) -> None:
        self.layout, self.owner = layout, owner

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.layout.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self.layout.gpu_id is None:
            return np.array(host_view(self.layout, self), dtype, copy=copy)
        if copy is False:
            raise ValueError("An array on a GPU cannot become NumPy's without a copy.")
        with made_current(self.layout.gpu_id):
            return np.asarray(fetched(self.layout, DEFAULT_STREAM)[0], dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.CPU, 0) if self.layout.gpu_id is None else (dlpack.CUDA, self.layout.gpu_id)

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        device, gpu_id = self.__dlpack_device__(), self.layout.gpu_id
        if copy or dl_device not in (None, device):
            raise BufferError("A kilnrt array is only shared in place. numpy.asarray copies it to the host.")
        if gpu_id is not None and stream not in (None, DEFAULT_STREAM, _DLPACK_DEFAULT, _DLPACK_UNORDERED):
            with made_current(gpu_id):
                order(DEFAULT_STREAM, stream)
        return dlpack.make(host_view(self.layout, self), device)

    def __repr__(self) -> str:
        place = "the host" if self.layout.gpu_id is None else f"gpu:{self.layout.gpu_id}"
        return f"<DeviceArray {self.layout.dtype}{list(self.shape)} on {place}>"


def from_numpy(values: np.ndarray) -> DeviceArray:
    return DeviceArray(numpy_layout(values), values)


def from_dlpack(array: Any, name: str, stream: int) -> DeviceArray:
    """What the array's library has queued comes before anything that is put on `stream` from now on."""
    if not hasattr(array, "__dlpack__"):
        raise InputError(f"The input {name!r} must be a tensor or an array, not {type(array).__name__}.")
    try:
        array = array.detach() if hasattr(array, "detach") else array
        kind, number = array.__dlpack_device__()
        if kind not in (dlpack.CPU, dlpack.PINNED, dlpack.CUDA, dlpack.MANAGED):
            raise BufferError("it is neither on the host nor on an NVIDIA GPU")
        on_gpu = kind in (dlpack.CUDA, dlpack.MANAGED)
        capsule = array.__dlpack__(stream=stream or _DLPACK_DEFAULT) if on_gpu else array.__dlpack__()
        address, shape, dtype, strides = dlpack.read(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"The input {name!r} cannot be read as an array: {error}") from error
    layout = dense_layout(address, shape, dtype, number if on_gpu else None)
    return DeviceArray(layout if strides is None else layout._replace(strides=strides), capsule)


def dense_layout(address: int, shape: Sequence[int], dtype: str, gpu_id: int | None) -> Layout:
    itemsize = numpy_dtype(dtype).itemsize
    strides = tuple([itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return Layout(address, tuple(shape), strides, dtype, itemsize, gpu_id)


def is_dense(layout: Layout) -> bool:
    """The stride of an axis of one element says nothing."""
    span = layout.itemsize
    for size, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        if size != 1 and stride != span:
            return 0 in layout.shape
        span *= size
    return True


def fetched(layout: Layout, stream: int) -> tuple[np.ndarray, np.ndarray, int]:
    """A copy on the host with the same strides; all the bytes that it spans; and the address that they came from."""
    reach = [stride * (size - 1) for size, stride in zip(layout.shape, layout.strides, strict=True)]
    before = -sum(min(step, 0) for step in reach)
    span = np.empty(sum(map(abs, reach)) + layout.itemsize if layout.nbytes else 0, np.uint8)
    if span.size:
        checked(driver.cuMemcpyAsync(span.ctypes.data, layout.address - before, span.size, stream))
        checked(driver.cuStreamSynchronize(stream))
    return host_view(layout._replace(address=span.ctypes.data + before), span), span, layout.address - before
