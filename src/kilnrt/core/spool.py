"""Large data that is rarely read, kept in an unnamed temporary file instead of in memory."""

from __future__ import annotations

import mmap
import tempfile
from typing import Any

from kilnrt.core.errors import FileError

_ALIGNMENT = 256


class Spool:
    """Write everything, then call `mapped`. The file goes when the last view of it does."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def write(self, data: Any) -> int:
        try:
            count = self._file.write(data)
            self._file.flush()
            return count
        except OSError as error:
            raise FileError(f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR.") from error

    def append(self, data: Any) -> int:
        """Write at an aligned offset, and return it."""
        self.write(bytes(_ALIGNMENT - self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        self.write(data)
        return offset

    def mapped(self) -> mmap.mmap:
        with self._file as file:
            return mmap.mmap(file.fileno(), 0)


def release(data: Any) -> None:
    """Give back the memory that reading a spool took. The data stays readable."""
    if isinstance(data, mmap.mmap):
        data.madvise(mmap.MADV_DONTNEED)
