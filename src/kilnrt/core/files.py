"""Writing a file so that it is either whole or absent."""

import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kilnrt.core.errors import FileError
from kilnrt.core.spellings import user_path

PARTIAL_NAME = re.compile(r"\.kilnrt-[0-9a-f]{12}\.part")
_ABANDONED_SECONDS = 3600


def is_abandoned(modified: float) -> bool:
    """Whether a partial file that was last written at that time is a killed writer's."""
    return time.time() - modified > _ABANDONED_SECONDS


@contextmanager
def atomic_write(path: str | os.PathLike[str], expendable: bool = False) -> Iterator[BinaryIO]:
    """Whatever stops the write, Ctrl-C included, an earlier file at `path` stays as it was.

    An `expendable` file is the cache's: only its owner may read it, and the write does not wait for the disk.
    """
    target = Path(path) if expendable else Path(os.path.realpath(user_path(path)))
    partial = target.parent / f".kilnrt-{secrets.token_hex(6)}.part"
    try:
        if target.exists() and not target.is_file():
            raise FileError(f"Cannot write {path}: it is not a regular file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        if not expendable:
            _remove_abandoned(target.parent)
        with open(partial, "xb", opener=lambda name, how: os.open(name, how, 0o600 if expendable else 0o666)) as file:
            if target.exists() and not expendable:
                partial.chmod(target.stat().st_mode)
            yield file
            file.flush()
            if not expendable:
                os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob(".kilnrt-*.part"):
        with suppress(OSError):  # It may be another user's, or gone already.
            if PARTIAL_NAME.fullmatch(path.name) and is_abandoned(path.lstat().st_mtime):
                path.unlink()


def require_writable(path: str | os.PathLike[str]) -> None:
    """Lets a command fail before minutes of work instead of after them."""
    target = Path(os.path.realpath(user_path(path)))
    folder = next((parent for parent in target.parents if os.path.exists(parent)), target)
    if os.path.isdir(target) or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise FileError(f"Cannot write {path}: give a file name in a folder that you can write to.")
