"""Lets benchmarks that run side by side take turns at timing."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

LOCK = Path(tempfile.gettempdir()) / f"kilnrt-benchmarks-{os.getuid()}.lock"


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Holds the lock, which names this process so that whoever started the others can pause them."""
    with LOCK.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        LOCK.write_text(str(os.getpid()))
        time.sleep(0.2)  # For the work that others have queued on the GPU.
        try:
            yield
        finally:
            LOCK.write_text("")
