"""The runtime's `Arrays`, on torch."""

from __future__ import annotations

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver

from kilnrt import torch_private
from kilnrt.core.cuda import checked
from kilnrt.core.spool import Distant
from kilnrt.ir.nodes import dtype_name
from kilnrt.ir.tensors import to_bytes, to_tensor
from kilnrt.runtime.arrays import ALIGNMENT, Layout
from kilnrt.runtime.host import host_view, numpy_layout

_PLAIN = (torch.Tensor, torch.nn.Parameter)

# cuBLAS keeps a workspace for every stream that it has seen, so streams are used again, not destroyed.
_idle_streams: dict[int, list[Any]] = defaultdict(list)


class TorchArrays:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.gpu_id: int | None = device.index if device.type == "cuda" else None
        self.traits: Callable[[Any], Hashable] = operator.attrgetter("shape", "dtype", "device", "requires_grad")
        self._capture_stream: Any = None
        if self.gpu_id is not None:
            self._pool = torch.cuda.graph_pool_handle()

    def twin(self) -> TorchArrays:
        return TorchArrays(self.device)

    def is_current(self) -> bool:
        return self.gpu_id is None or self.gpu_id == torch_private.current_gpu()

    def made_current(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.gpu_id is None else torch.cuda.device(self.gpu_id)

    def stream(self) -> int:
        return torch_private.current_stream(self.gpu_id)

    def as_is(self, leaf: Any) -> bool:
        return isinstance(leaf, torch.Tensor) and not leaf.requires_grad and leaf.layout == torch.strided

    def adopt(self, leaf: Any, name: str) -> torch.Tensor:
        if isinstance(leaf, np.ndarray) and leaf.dtype.type.__module__ == "ml_dtypes":  # DLPack does not take these.
            return self.from_host(np.require(leaf, requirements=["C", "W"]))
        tensor = to_tensor(leaf, name)
        return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor

    def from_host(self, values: np.ndarray) -> torch.Tensor:
        if values.dtype.type.__module__ != "ml_dtypes":
            return torch.from_numpy(values)
        return torch.from_numpy(values.view(f"i{values.itemsize}")).view(getattr(torch, values.dtype.name))

    def layout(self, value: Any) -> Layout | None:
        if not isinstance(value, torch.Tensor):
            return None
        itemsize, gpu_id = value.itemsize, value.get_device() if value.is_cuda else None
        strides = tuple([stride * itemsize for stride in value.stride()])
        return Layout(value.data_ptr(), tuple(value.shape), strides, dtype_name(value.dtype), itemsize, gpu_id)

    def addresses(self, values: list[Any]) -> list[int] | None:
        found = []
        for v in values:
            if type(v) not in _PLAIN or not (v.is_cuda and v.is_contiguous()) or v.is_conj() or v.is_neg():
                return None
            found.append(v.data_ptr())
        return found

    def moved(self, array: torch.Tensor, to_host: bool) -> torch.Tensor:
        return array.cpu() if to_host else array.to(self.device)

    def empty(self, shape: Sequence[int], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def pointer(self, array: torch.Tensor) -> int:
        return array.data_ptr()

    def to_bytes(self, array: torch.Tensor) -> Distant:
        flat = array.contiguous().reshape(-1).view(torch.uint8)
        return Distant(flat.nbytes, lambda part: to_bytes(flat[part]))

    def from_bytes(self, data: Any) -> torch.Tensor:
        layout = numpy_layout(np.frombuffer(data, np.uint8))  # torch would warn of a read-only buffer.
        return torch.from_numpy(host_view(layout, data)).to(self.device, copy=True)

    def dense(self, array: torch.Tensor) -> torch.Tensor:
        return array if array.is_contiguous() and array.data_ptr() % ALIGNMENT == 0 else self.clones([array])[0]

    def copy(self, targets: list[Any], sources: list[Any]) -> None:
        for target, source in zip(targets, sources, strict=True):
            with torch.inference_mode() if target.is_inference() else nullcontext():
                target.copy_(source)

    def clones(self, values: list[Any]) -> list[Any]:
        return [v.clone(memory_format=torch.contiguous_format) if isinstance(v, torch.Tensor) else v for v in values]

    def buffers(self, values: list[Any]) -> list[Any]:
        with torch.inference_mode(False):  # A tensor made in inference mode cannot be written outside of it.
            return self.clones(values)

    @contextmanager
    def capturing(self) -> Iterator[int]:
        assert self.gpu_id is not None
        stream, caller = self._private_stream(self.gpu_id), torch.cuda.current_stream(self.gpu_id)
        stream.wait_stream(caller)
        try:
            with torch.cuda.stream(stream), torch_private.allocating_from(self._pool, self.gpu_id):
                weakref.finalize(self, torch_private.release_pool, self._pool, self.gpu_id).atexit = False
                yield stream.cuda_stream
        finally:
            caller.wait_stream(stream)

    def _private_stream(self, gpu_id: int) -> Any:
        """torch hands out its 32 streams in turn, so one of those could be another thread's too."""
        if self._capture_stream is None:
            idle = _idle_streams[gpu_id]
            if not idle:
                handle = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
                idle.append(torch.cuda.ExternalStream(int(handle), gpu_id))
            self._capture_stream = idle.pop()
            weakref.finalize(self, idle.append, self._capture_stream)
        return self._capture_stream
