"""The runtime's `Arrays`, on the CUDA driver alone.

A call on CuPy's arrays runs on CuPy's current stream and allocates from its pool, as one of CuPy's own functions does.
Any other runs on the default stream.
"""

from __future__ import annotations

import math
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
from cuda.bindings import driver

from kilnrt.core.cuda import checked, ensure_context
from kilnrt.core.dtypes import numpy_dtype
from kilnrt.core.errors import InputError
from kilnrt.runtime import device_array, device_memory
from kilnrt.runtime.arrays import ALIGNMENT, Layout
from kilnrt.runtime.device_array import DeviceArray, dense_layout, fetched, is_dense
from kilnrt.runtime.device_memory import DEFAULT_STREAM, Block, GraphMemory
from kilnrt.runtime.host import dtype_name, host_view
from kilnrt.runtime.libraries import wait


class _Thread(threading.local):
    """`cupy` is that module during a call on its arrays, and `take` allocates during a capture."""

    stream = DEFAULT_STREAM
    cupy: Any = None
    take: Callable[[int], Block] | None = None


_thread = _Thread()


def _traits(leaf: Any) -> Hashable:
    if _thread.cupy and type(leaf) is _thread.cupy.ndarray:
        return leaf.data.device_id, leaf.shape, leaf.dtype
    return leaf.layout.shape, leaf.layout.dtype, leaf.layout.gpu_id, _thread.cupy


class DriverArrays:
    def __init__(self, gpu_id: int) -> None:
        self.gpu_id: Any = gpu_id
        self.traits: Callable[[Any], Hashable] = _traits
        self._graph_memory = GraphMemory(gpu_id)
        self._capture_stream: int | None = None

    def twin(self) -> DriverArrays:
        return DriverArrays(self.gpu_id)

    def serve(self, call: Callable[..., list[Any]], leaves: list[Any], out: Sequence[Any] | None) -> list[Any]:
        """Make a call on the stream and with the memory of its arrays' library."""
        cupy, targets = sys.modules.get("cupy"), out if isinstance(out, list | tuple) else ()
        if cupy and cupy.ndarray in map(type, (*leaves, *targets)):
            _thread.cupy, _thread.stream = cupy, cupy.cuda.get_current_stream(self.gpu_id).ptr
        try:
            results = call(leaves, out)
            if not all(self.as_is(target) for target in targets if hasattr(target, "__dlpack__")):
                wait(self)
            return results
        finally:
            _thread.cupy, _thread.stream = None, DEFAULT_STREAM

    def is_current(self) -> bool:
        if not (current := int(driver.cuCtxGetCurrent()[1])):
            ensure_context(self.gpu_id)
        return current in (0, device_memory.primary_context(self.gpu_id))

    def made_current(self) -> AbstractContextManager[Any]:
        return device_memory.made_current(self.gpu_id)

    def stream(self) -> int:
        return _thread.stream

    def as_is(self, leaf: Any) -> bool:
        return type(leaf) is (_thread.cupy.ndarray if _thread.cupy else DeviceArray)

    def adopt(self, leaf: Any, name: str) -> Any:
        if isinstance(leaf, np.ndarray):
            shareable = leaf.flags.writeable and leaf.dtype.isnative
            return device_array.from_numpy(leaf if shareable else leaf.astype(leaf.dtype.newbyteorder("=")))
        array = leaf if self.as_is(leaf) else device_array.from_dlpack(leaf, name, _thread.stream)
        if (gpu_id := self.layout(array).gpu_id) not in (None, self.gpu_id):
            raise InputError(f"The input {name!r} is on gpu:{gpu_id}, and the model is on gpu:{self.gpu_id}.")
        return array

    def from_host(self, values: Any) -> DeviceArray:
        return device_array.from_numpy(values)

    def layout(self, value: Any) -> Any:
        if isinstance(value, DeviceArray):
            return value.layout
        if not self.as_is(value):
            return None
        memory, dtype = value.data, value.dtype
        return Layout(memory.ptr, value.shape, value.strides, dtype_name(dtype), dtype.itemsize, memory.device_id)

    def addresses(self, values: list[Any]) -> list[int] | None:
        found = []
        for value in values:
            if isinstance(value, DeviceArray):
                if value.layout.gpu_id is None or not is_dense(value.layout):
                    return None
            elif not (self.as_is(value) and value.flags.c_contiguous):
                return None
            found.append(self.pointer(value))
        return found

    def moved(self, array: Any, to_host: bool) -> Any:
        layout = self.layout(array)
        if (layout.gpu_id is None) == to_host:
            return array
        with self.made_current():
            if to_host:
                return device_array.from_numpy(fetched(layout, _thread.stream)[0])
            return self.buffers([array])[0]

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        if _thread.take or not _thread.cupy:
            return self._new(shape, dtype, _thread.take or partial(device_memory.passing, gpu_id=self.gpu_id))
        try:
            return _thread.cupy.ndarray(shape, numpy_dtype(dtype))
        except ValueError as error:
            raise InputError(f"A result is {dtype}, which this CuPy cannot hold: {error}") from error

    def pointer(self, array: Any) -> int:
        return array.layout.address if isinstance(array, DeviceArray) else array.data.ptr

    def to_bytes(self, array: Any) -> Any:
        with self.made_current():
            return fetched(self.layout(array), _thread.stream)[1].data

    def from_bytes(self, data: Any) -> Any:
        return self.moved(device_array.from_numpy(np.frombuffer(data, np.uint8)), to_host=False)

    def dense(self, array: Any) -> Any:
        layout = self.layout(array)
        return array if is_dense(layout) and layout.address % ALIGNMENT == 0 else self.clones([array])[0]

    def copy(self, targets: list[Any], sources: list[Any]) -> None:
        for target, source in zip(targets, sources, strict=True):
            self._copy(target, source)

    def clones(self, values: list[Any]) -> list[Any]:
        return [self._clone(value, self.empty) for value in values]

    def buffers(self, values: list[Any]) -> list[Any]:
        new = partial(self._new, take=partial(device_memory.lasting, gpu_id=self.gpu_id))
        return [self._clone(value, new) for value in values]

    @contextmanager
    def capturing(self) -> Iterator[int]:
        if self._capture_stream is None:
            self._capture_stream = int(checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
            weakref.finalize(self, driver.cuStreamDestroy, self._capture_stream).atexit = False
        caller, stream = _thread.stream, self._capture_stream
        device_memory.order(caller, stream)
        _thread.stream, _thread.take = stream, self._graph_memory.take
        try:
            yield stream
        finally:
            _thread.stream, _thread.take = caller, None
            device_memory.order(stream, caller)

    def _new(self, shape: Sequence[int], dtype: str, take: Callable[[int], Block]) -> DeviceArray:
        block = take(math.prod(shape) * numpy_dtype(dtype).itemsize)
        return DeviceArray(dense_layout(block.address, shape, dtype, self.gpu_id), block)

    def _clone(self, value: Any, new: Callable[[Sequence[int], str], Any]) -> Any:
        if (layout := self.layout(value)) is None:
            return value
        self._copy(clone := new(layout.shape, layout.dtype), value)
        return clone

    def _copy(self, target: Any, source: Any) -> None:
        to, origin, stream, cupy = self.layout(target), self.layout(source), _thread.stream, _thread.cupy
        on_gpu = None not in (to.gpu_id, origin.gpu_id)
        if not to.nbytes:
            return
        if is_dense(to) and is_dense(origin):
            checked(driver.cuMemcpyAsync(to.address, origin.address, to.nbytes, stream))
        elif on_gpu and cupy:
            cupy.copyto(*(a if self.as_is(a) else cupy.from_dlpack(a) for a in (target, source)))
        else:
            _copy_on_host(to, origin, stream)
        if not on_gpu:
            checked(driver.cuStreamSynchronize(stream))


def _copy_on_host(to: Layout, origin: Layout, stream: int) -> None:
    """The driver cannot follow arbitrary strides, so NumPy does."""
    values = host_view(origin, None) if origin.gpu_id is None else fetched(origin, stream)[0]
    if to.gpu_id is None:
        host_view(to, None)[...] = values
        return
    view, span, address = fetched(to, stream)
    view[...] = values
    checked(driver.cuMemcpyAsync(address, span.ctypes.data, span.size, stream))
    checked(driver.cuStreamSynchronize(stream))
