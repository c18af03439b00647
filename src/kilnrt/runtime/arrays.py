"""What the runtime needs from an array library."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

ALIGNMENT = 256
"""Of every buffer that a step is given. TensorRT requires it."""


class Layout(NamedTuple):
    """Where an array's elements lie. `strides` are in bytes, and `gpu_id` is `None` on the host."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    itemsize: int
    gpu_id: int | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


class Arrays(Protocol):
    """Allocates and copies on one device, in the order of the calling thread's current stream."""

    gpu_id: int | None
    traits: Callable[[Any], Hashable]
    """All that checking an array depends on. It raises `AttributeError` for another library's."""

    def twin(self) -> Arrays:
        """Another for the same device, with its own stream and memory for capturing."""

    def is_current(self) -> bool:
        """Whether the device is the calling thread's current one."""

    def made_current(self) -> AbstractContextManager[Any]: ...

    def stream(self) -> int: ...

    def as_is(self, leaf: Any) -> bool:
        """Whether a caller's array can be used without `adopt`."""

    def adopt(self, leaf: Any, name: str) -> Any:
        """Any library's array as one of these, in the same memory wherever that is possible."""

    def from_host(self, values: Any) -> Any:
        """Shares the memory of a NumPy array."""

    def layout(self, value: Any) -> Any:
        """An array's `Layout`, or `None` for a number."""

    def addresses(self, values: list[Any]) -> list[int] | None:
        """`None` unless all are contiguous arrays on a GPU."""

    def moved(self, array: Any, to_host: bool) -> Any:
        """The array itself if it is on the host, or else on the device, as asked. Otherwise a copy there."""

    def empty(self, shape: Sequence[int], dtype: str) -> Any: ...

    def pointer(self, array: Any) -> int: ...

    def to_bytes(self, array: Any) -> Any:
        """The contents of a contiguous array, as `core.spool.pieces` takes them."""

    def from_bytes(self, data: Any) -> Any:
        """A copy of any buffer, on the device."""

    def dense(self, array: Any) -> Any:
        """The array itself if it is contiguous and aligned, else such a copy."""

    def copy(self, targets: list[Any], sources: list[Any]) -> None:
        """Either side may have any strides, and may be on the host."""

    def clones(self, values: list[Any]) -> list[Any]:
        """Contiguous copies of the arrays among `values`. Numbers are passed on."""

    def buffers(self, values: list[Any]) -> list[Any]:
        """Clones that any later call may write to."""

    def capturing(self) -> AbstractContextManager[int]:
        """Makes a private stream current, with memory that stays reserved for graphs. Yields the stream."""
