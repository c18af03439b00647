"""Element types by their names, which torch and NumPy share."""

from functools import cache

import ml_dtypes
import numpy as np


@cache
def numpy_dtype(name: str) -> np.dtype:
    """NumPy itself has neither BF16 nor FP8."""
    return np.dtype(getattr(ml_dtypes, name, name))


def largest(name: str) -> float | None:
    """The largest finite number of a floating-point type."""
    return float(ml_dtypes.finfo(numpy_dtype(name)).max) if "float" in name or "complex" in name else None
