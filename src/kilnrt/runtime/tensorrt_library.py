"""Finds the installed TensorRT, in either flavour."""

from __future__ import annotations

import logging
from collections import deque
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from kilnrt.core.errors import BuildError, summary
from kilnrt.core.extras import install_command

log = logging.getLogger("kilnrt.tensorrt")

FLAVOURS = ("tensorrt", "tensorrt_rtx")
INSTALL_HINT = f"Run `{install_command('rtx')}`, or `{install_command('tensorrt')}` for classic TensorRT."
_OLDEST = {"tensorrt": (10, 8), "tensorrt_rtx": (1, 4)}


@dataclass(frozen=True, eq=False)
class Library:
    name: str
    trt: Any
    logger: Any
    errors: deque[str]

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.trt.__version__.split(".")[:2])

    @property
    def is_rtx(self) -> bool:
        return self.name == "tensorrt_rtx"

    def failure(self, what: str) -> BuildError:
        """TensorRT signals failure with `None` or `False`, and gives the cause only to its logger."""
        causes = list(dict.fromkeys(self.errors))
        self.errors.clear()
        return BuildError(f"{self} {what}: {' '.join(causes[:2])[:600] or 'it gave no reason'}")

    def __str__(self) -> str:
        return f"{self.name} {self.trt.__version__}"


def find_library(name: str | None = None) -> Library:
    """Classic TensorRT is preferred where both are installed."""
    for flavour in [name] if name else FLAVOURS:
        if find_spec(flavour):
            return _load(flavour)
    raise BuildError(f"{name or 'TensorRT'} is not installed. {INSTALL_HINT}")


@cache
def _load(name: str) -> Library:
    try:
        trt: Any = import_module(name)
    except (ImportError, OSError) as error:
        raise BuildError(f"{name} is installed but does not load ({summary(error)}). {INSTALL_HINT}") from error
    errors: deque[str] = deque(maxlen=16)

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message)
            log.debug("%s", message)

    library = Library(name, trt, Logger(), errors)
    if library.version < _OLDEST[name]:
        raise BuildError(f"{library} is too old: kilnrt needs {'.'.join(map(str, _OLDEST[name]))}. {INSTALL_HINT}")
    return library
