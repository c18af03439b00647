"""The cache's folder: a file for each entry, named by a digest of all that it depends on.

An entry appears whole, by a rename, and is never changed, so processes share the folder without a lock. Its time of
modification is that of its last use.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from kilnrt.core.errors import FileError
from kilnrt.core.files import PARTIAL_NAME, atomic_write, is_abandoned
from kilnrt.core.spellings import byte_count, user_path
from kilnrt.core.spool import pieces

KINDS = ("programs", "engines", "kernels", "tiles")
PARTIAL = "partial"
_KEY = re.compile(r"[0-9a-f]{64}")
_DEFAULT_LIMIT = "10G"


def digest(data: Any) -> str:
    """The SHA-256 of plain JSON data."""
    return _sha256([json.dumps(data).encode()])


def digest_bytes(buffer: Any) -> str:
    return _sha256(pieces(buffer))


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sha256(buffers: Iterable[Any]) -> str:
    state = hashlib.sha256()
    for buffer in buffers:
        state.update(buffer)
    return state.hexdigest()


@dataclass(frozen=True)
class Entry:
    """`kind` is one of `KINDS`, or `PARTIAL` for what a writer has not finished."""

    kind: str
    path: Path
    bytes: int
    last_used: float


@dataclass(frozen=True)
class Store:
    """Without a folder it holds nothing. It never touches a file whose name it could not have chosen."""

    folder: Path | None = None
    limit: int = 0

    @classmethod
    def of(cls, cache: bool | str | os.PathLike[str]) -> Store:
        """`cache` is as the option of that name."""
        if not (folder := _default_folder() if cache is True else cache):
            return cls()
        limit = byte_count(os.environ.get("KILNRT_CACHE_SIZE") or _DEFAULT_LIMIT, "KILNRT_CACHE_SIZE")
        return cls(user_path(folder).absolute(), limit)

    def __bool__(self) -> bool:
        return self.folder is not None and self.limit > 0

    def find(self, kind: str, key: str) -> Path | None:
        """Counts as a use."""
        if not (self and _is_own(self._folder(kind)) and _is_own(path := self._folder(kind) / key)):
            return None
        with suppress(OSError):  # A read-only cache still serves.
            os.utime(path, ns=(time.time_ns(),) * 2)
        return path

    @contextmanager
    def writing(self, kind: str, key: str, expected_bytes: int = 0) -> Iterator[BinaryIO]:
        """Raises `FileError` if the entry cannot be kept."""
        folder = self._folder(kind)
        self._require_within_limit(expected_bytes)
        try:
            for level in (folder.parent, folder):
                level.mkdir(0o700, parents=True, exist_ok=True)
            if shutil.disk_usage(folder).free < 2 * expected_bytes:
                raise FileError(f"The disk of {self.folder} is nearly full.")
        except OSError as error:
            raise FileError(f"Cannot write to {self.folder}: {error.strerror}.") from error
        if not _is_own(folder):
            raise FileError(f"{folder} is another user's, or anyone can write to it.")
        with atomic_write(folder / key, expendable=True) as file:
            yield file
            self._require_within_limit(file.tell())

    def read(self, kind: str, key: str) -> tuple[Any, bytes] | None:
        """What `write` was given, unless the entry is absent or damaged."""
        with suppress(OSError):
            if path := self.find(kind, key):
                with path.open("rb") as file:
                    checksum, header, data = file.readline(), file.readline(), file.read()
                if checksum == _checksum(key, header, data):
                    return json.loads(header), data
        return None

    def write(self, kind: str, key: str, settings: Any, data: Any = b"") -> None:
        """Plain JSON data and a buffer. An entry that cannot be written costs only time, so that is no error."""
        if self:
            header = json.dumps(settings).encode() + b"\n"
            with suppress(FileError), self.writing(kind, key, memoryview(data).nbytes) as file:
                file.writelines([_checksum(key, header, data), header])
                file.writelines(pieces(data))

    def entries(self) -> list[Entry]:
        """The one used last comes first."""
        found = []
        for kind in KINDS if self.folder else ():
            with suppress(OSError):
                for path in self._folder(kind).iterdir():
                    if (is_whole := _KEY.fullmatch(path.name)) or PARTIAL_NAME.fullmatch(path.name):
                        with suppress(OSError):  # Another process may have removed it.
                            status = path.lstat()
                            found.append(Entry(kind if is_whole else PARTIAL, path, status.st_size, status.st_mtime))
        return sorted(found, key=lambda entry: -entry.last_used)

    def trim(self) -> None:
        """Removes what killed writers left, and the entries used longest ago until the rest fits the limit."""
        room = self.limit
        for entry in self.entries() if self else ():
            is_litter = entry.kind == PARTIAL and is_abandoned(entry.last_used)
            room -= 0 if is_litter else entry.bytes
            if is_litter or room < 0:
                with suppress(OSError):
                    entry.path.unlink()

    def clear(self) -> list[Entry]:
        """Returns what it removed."""
        for entry in (entries := self.entries()):
            try:
                entry.path.unlink(missing_ok=True)
            except OSError as error:
                raise FileError(f"Cannot remove {entry.path}: {error.strerror}.") from error
        return entries

    def _folder(self, kind: str) -> Path:
        assert self.folder is not None
        return self.folder / f"kilnrt-{kind}"

    def _require_within_limit(self, size: int) -> None:
        if size > self.limit:
            raise FileError(f"It takes {size / 2**20:.1f} MiB, which is more than KILNRT_CACHE_SIZE allows.")


def _default_folder() -> str | None:
    try:
        return os.environ.get("KILNRT_CACHE_DIR") or platformdirs.user_cache_dir("kilnrt")
    except RuntimeError:  # A container's user may have no home.
        return None


def _is_own(path: Path) -> bool:
    """An entry holds code for the GPU, so one that a stranger could have written is not used."""
    try:
        status = path.stat()
    except OSError:
        return False
    return status.st_uid == os.geteuid() and not status.st_mode & stat.S_IWOTH


def _checksum(key: str, header: bytes, data: Any) -> bytes:
    return f"{digest([key, digest_bytes(header), digest_bytes(data)])}\n".encode()
