"""The runtime's `Arrays`, on torch."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver

from kilnrt import torch_private
from kilnrt.core.cuda import checked
from kilnrt.ir.tensors import to_bytes

_ALIGNMENT = 256

# cuBLAS keeps a workspace for every stream that it has seen, so streams are used again, not destroyed.
_idle_streams: dict[int, list[Any]] = defaultdict(list)


class TorchArrays:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.gpu_id: int | None = device.index if device.type == "cuda" else None
        self._capture_stream: Any = None
        if self.gpu_id is not None:
            self._pool = torch.cuda.graph_pool_handle()

    def stream(self) -> int:
        return torch_private.current_stream(self.gpu_id)

    def empty(self, shape: Sequence[int], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def pointer(self, array: torch.Tensor) -> int:
        return array.data_ptr()

    def to_bytes(self, array: torch.Tensor) -> memoryview:
        return to_bytes(array)

    def from_bytes(self, data: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self.device)

    def dense(self, array: torch.Tensor) -> torch.Tensor:
        return array if array.is_contiguous() and array.data_ptr() % _ALIGNMENT == 0 else self.clones([array])[0]

    def copy(self, targets: list[Any], sources: list[Any]) -> None:
        if len(targets) == 1:
            targets[0].copy_(sources[0])
        elif targets:
            torch_private.copy_all(targets, sources)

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
