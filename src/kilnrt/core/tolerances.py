"""How far a result is from the reference, and how far it may be. It serves torch's tensors and NumPy's arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

QUANTIZED = "quantized"
# For each precision: the floor and the cap of the tolerance, as relative errors.
LIMITS = {
    "float64": (1e-9, 1e-6),
    "float32": (1e-4, 1e-2),
    "tf32": (3e-3, 3e-2),
    "float16": (5e-3, 5e-2),
    "bfloat16": (3e-2, 2e-1),
    QUANTIZED: (5e-3, 2e-1),
}
# Between them, a program may lose this many times what the source loses at that precision.
LOSS_FACTOR = 4
# One element may be off by this many tolerances, relative to the largest.
_OUTLIER_FACTOR = 20


def allowed_error(precision: str, exact: bool, error: float, loss: Callable[[], float]) -> float:
    """`loss` is costly, and asked only where `error` is above the floor."""
    floor, cap = LIMITS[precision]
    if exact:
        return 0.0
    return min(max(LOSS_FACTOR * loss(), floor), cap) if error > floor else floor


def distance(library: Any, found: Any, wanted: Any, largest: float | None) -> float:
    """The relative L2 distance of two vectors of `library`. The reference's NaNs are left out.

    `largest` is the largest number of their original type. Integers have none, and get the share that differ.
    """
    if largest is None:
        return int((found != wanted).sum()) / max(len(wanted), 1)
    # A mask's "minus infinity" is often the type's lowest number, which would swamp every other element.
    ordinary = abs(wanted) < largest / 2
    if not ((found == wanted) | (abs(found - wanted) < largest / 16) | ordinary | library.isnan(wanted)).all():
        return math.inf
    difference, wanted = (abs(library.where(ordinary, x, 0)) for x in (found - wanted, wanted))
    if not difference.any():
        return 0.0
    peak, norm = wanted.max() if wanted.any() else 1.0, library.linalg.norm
    spread = float(norm(difference / peak)) / max(float(norm(wanted / peak)), 1)
    return math.inf if math.isnan(spread) else max(spread, float(difference.max() / peak) / _OUTLIER_FACTOR)
