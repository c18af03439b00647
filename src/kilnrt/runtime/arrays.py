"""What the runtime needs from an array library."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol


class Arrays(Protocol):
    """Allocates and copies on one device, in the order of the calling thread's current stream."""

    gpu_id: int | None

    def stream(self) -> int: ...

    def empty(self, shape: Sequence[int], dtype: str) -> Any: ...

    def pointer(self, array: Any) -> int: ...

    def to_bytes(self, array: Any) -> Any:
        """The contents of a contiguous array, as a buffer on the host."""

    def from_bytes(self, data: bytes) -> Any: ...

    def dense(self, array: Any) -> Any:
        """The array itself if it is contiguous and aligned, else such a copy."""

    def copy(self, targets: list[Any], sources: list[Any]) -> None: ...

    def clones(self, values: list[Any]) -> list[Any]:
        """Contiguous copies of the arrays among `values`. Numbers are passed on."""

    def buffers(self, values: list[Any]) -> list[Any]:
        """Clones that any later call may write to."""

    def capturing(self) -> AbstractContextManager[int]:
        """Makes a private stream current, with memory that stays reserved for graphs. Yields the stream."""
