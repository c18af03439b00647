"""Element types by their names, which torch and NumPy share."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np


def _home(name: str) -> Any:
    """NumPy itself has neither BF16 nor FP8. The library that does takes up to 0.7 s to import."""
    return np if hasattr(np, name) else import_module("ml_dtypes")


@cache
def numpy_dtype(name: str) -> np.dtype:
    return np.dtype(getattr(_home(name), name, name))


def largest(name: str) -> float | None:
    """The largest finite number of a floating-point type."""
    return float(_home(name).finfo(numpy_dtype(name)).max) if "float" in name or "complex" in name else None
