"""An uncompressed zip that holds a JSON manifest and the binary members it names.

The zip format gives each member a CRC-32, which `zipfile` checks on every read.
"""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from kilnrt.artifact.manifest import FORMAT_VERSION, Manifest
from kilnrt.core.errors import FileError
from kilnrt.core.files import atomic_write

MANIFEST = "manifest.json"


def write(path: str | os.PathLike[str], manifest: Manifest, members: Iterable[tuple[str, Any]]) -> None:
    """A member is a buffer, or plain data if its name ends in `.json`."""
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(MANIFEST, json.dumps(msgspec.to_builtins(manifest), indent=1))
        for name, content in members:
            archive.writestr(name, json.dumps(content) if name.endswith(".json") else content)


class Reader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def read(self, name: str) -> bytes:
        if self._archive.getinfo(name).compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed")  # It could expand without limit.
        return self._archive.read(name)

    def json(self, name: str) -> Any:
        return json.loads(self.read(name))

    def sizes(self) -> dict[str, int]:
        return {member.filename: member.file_size for member in self._archive.infolist()}


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[tuple[Manifest, Reader]]:
    """Damage found anywhere inside the block is reported as a `FileError`."""
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as archive:
            reader = Reader(archive)
            if MANIFEST not in reader.sizes():
                raise FileError(f"{path} is not a .kiln file: it has no manifest. Make one with `kilnrt build`.")
            manifest = reader.json(MANIFEST)
            if manifest["format"] != FORMAT_VERSION:
                raise FileError(
                    f"{path} has format {manifest['format']!r}, and this kilnrt reads format {FORMAT_VERSION}. "
                    "Upgrade kilnrt."
                )
            yield msgspec.convert(manifest, Manifest), reader
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}.") from error
    except (zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise FileError(f"{path} is damaged, cut short or not a .kiln file: {error}") from error
