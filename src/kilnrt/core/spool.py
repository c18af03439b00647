"""Large data that is rarely read, kept in an unnamed temporary file instead of in memory."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kilnrt.core.errors import FileError

_ALIGNMENT = 256
_PIECE_BYTES = 8 << 20


class Spool:
    """Write everything, then call `mapped`. The file goes when the last view of it does."""

    def __init__(self) -> None:
        self._failure: FileError | None = None
        with self._writing():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def write(self, data: Any) -> int:
        with self._writing():
            count = self._file.write(data)
            self._file.flush()
        return count

    def append(self, data: Any) -> int:
        """Write at an aligned offset, and return it."""
        self.write(bytes(_ALIGNMENT - self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        self.write(data)
        return offset

    def mapped(self) -> mmap.mmap:
        """Raises if any write failed. TensorRT ignores that, and calls its cut-off engine a success."""
        if self._failure:
            raise self._failure
        with self._file as file:
            return mmap.mmap(file.fileno(), 0)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = FileError(
                f"Cannot write to {tempfile.tempdir or 'any folder'}: {error.strerror}. Set TMPDIR."
            )
            raise self._failure from error


def release(data: Any) -> None:
    """Give back the memory that reading a spool took. The data stays readable."""
    if isinstance(data, mmap.mmap):
        data.madvise(mmap.MADV_DONTNEED)


@dataclass(frozen=True)
class Distant:
    """Bytes that are not in host memory, such as a GPU's. `fetch` gives those of a slice as a buffer."""

    nbytes: int
    fetch: Callable[[slice], Any]


def pieces(data: Any) -> Iterator[Any]:
    """A contiguous buffer or a `Distant` in small buffers, so that writing it out takes next to no memory."""
    if not isinstance(data, Distant):
        view = memoryview(data)
        flat = view.cast("B") if view.nbytes else view
        for piece in pieces(Distant(view.nbytes, flat.__getitem__)):
            yield piece
            release(view.obj)
        return
    for start in range(0, data.nbytes, _PIECE_BYTES):
        yield data.fetch(slice(start, start + _PIECE_BYTES))
