"""An uncompressed zip that holds a JSON manifest and the members it names.

The zip format gives each member a CRC-32, which `zipfile` checks as a member is read to its end.
"""

from __future__ import annotations

import io
import json
import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, BinaryIO

import msgspec
import numpy as np

from kilnrt.artifact.manifest import FORMAT_VERSION, MANIFEST, Manifest
from kilnrt.core import limits
from kilnrt.core.errors import FileError
from kilnrt.core.files import atomic_write
from kilnrt.core.spellings import user_path
from kilnrt.core.spool import Spool, pieces

Destination = str | os.PathLike[str] | BinaryIO

_PIECE_BYTES = 1 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


class Writer:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def json(self, name: str, data: Any) -> None:
        text = json.dumps(data, separators=(",", ":")).encode()
        limits.FILE_JSON.require(len(text), name, FileError)
        limits.FILE_JSON_DEPTH.require(_depth(text), name, FileError)
        self.buffers(name, [text])

    def buffers(self, name: str, parts: Iterable[Any]) -> None:
        """One member from whatever `pieces` takes."""
        with self._archive.open(name, "w", force_zip64=True) as member:
            for part in parts:
                for piece in pieces(part):
                    member.write(piece)


@contextmanager
def created(destination: Destination) -> Iterator[Writer]:
    """A file at a path is replaced only once the new one is whole."""
    is_path = isinstance(destination, str | os.PathLike)
    with atomic_write(destination) if is_path else nullcontext(destination) as file:  # type: ignore[arg-type]  # noqa: SIM117
        with zipfile.ZipFile(file, "w") as archive:
            yield Writer(archive)


class Reader:
    """`sizes` gives each member's bytes."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.sizes = {member.filename: member.file_size for member in archive.infolist()}

    def read(self, name: str) -> memoryview:
        whole, end = np.empty(self.sizes[name], np.uint8).data, 0
        for piece in self._pieces(name):
            whole[end : (end := end + len(piece))] = piece
        return whole[:end]

    def json(self, name: str) -> Any:
        return parse(self.read(name), f"{name} in {self._archive.filename}")

    def spooled(self, names: Iterable[str]) -> tuple[Any, dict[str, memoryview]]:
        """A spool, and each member's place in it. Mapping the file itself would let a later write to it show."""
        spool, places = Spool(), {}
        for name in dict.fromkeys(names):
            start = spool.append(b"")
            places[name] = slice(start, start + sum(map(spool.write, self._pieces(name))))
        spool.append(b"")
        memory = spool.mapped()
        return memory, {name: memoryview(memory)[place] for name, place in places.items()}

    def _pieces(self, name: str) -> Iterator[bytes]:
        with self._archive.open(name) as member:
            while piece := member.read(_PIECE_BYTES):
                yield piece


def parse(data: Any, subject: str) -> Any:
    limits.FILE_JSON_DEPTH.require(_depth(text := bytes(data)), subject, FileError)
    with damage_named(subject):
        return json.loads(text)


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[tuple[Manifest, Reader]]:
    """Damage found anywhere inside the block is reported as a `FileError`."""
    with damage_named(path), _Bounded(io.FileIO(str(user_path(path)))) as file, zipfile.ZipFile(file) as zipped:
        reader = Reader(zipped)
        if MANIFEST not in reader.sizes:
            raise FileError(f"{path} is not a .kiln file: it has no manifest. Make one with `kilnrt build`.")
        if any(member.compress_type != zipfile.ZIP_STORED for member in zipped.infolist()):
            raise ValueError("a member is compressed")  # It could expand without limit.
        for name, size in reader.sizes.items():
            limits.FILE_JSON.require(size * name.endswith(".json"), f"{name} in {path}", FileError)
        if sum(reader.sizes.values()) > os.fstat(file.fileno()).st_size:
            raise ValueError("its members are larger than it is")
        data = reader.json(MANIFEST)
        if data["format"] != FORMAT_VERSION:
            raise FileError(
                f"{path} has format {data['format']!r:.20}, and this kilnrt reads format {FORMAT_VERSION}. "
                "Upgrade kilnrt."
            )
        manifest = msgspec.convert(data, Manifest)
        manifest.require_limits(path)
        yield manifest, reader


@contextmanager
def damage_named(subject: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"Cannot read {subject}: {error.strerror}.") from error
    except (zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise FileError(f"{subject} is damaged, cut short or not a .kiln file: {error}") from error


class _Bounded(io.BufferedReader):
    """`zipfile` takes the list of members in one read, and parses all of it before it returns."""

    def read(self, size: int | None = -1) -> bytes:
        limits.FILE_DIRECTORY.require(size or 0, self.name, FileError)
        return super().read(size)


def _depth(text: bytes) -> int:
    """How deeply JSON nests, found without recursion."""
    marks = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(opens.view(np.int8) * 2 - 1, dtype=np.int32).max(initial=0))
