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
# Below this mean probability, a detector has found nothing.
_NOTHING_FOUND = 1e-4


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


def logit_distance(library: Any, found: Any, wanted: Any) -> float:
    """The distance before an FP32 sigmoid that finds nothing, and infinite for one that finds something.

    In its tail a sigmoid is an exponential. So `distance` sees the few largest elements alone, and takes the
    absolute error of their logits for a relative one.
    """
    if wanted.dtype != library.float32 or not len(wanted) or not wanted.mean() < _NOTHING_FOUND:
        return math.inf
    outlier, limits = float(abs(found - wanted).max()) / _OUTLIER_FACTOR, library.finfo(library.float32)
    found, wanted = (library.clip(x, limits.tiny, 1 - limits.eps) for x in (found, wanted))
    found, wanted = (library.log(x / (1 - x)) for x in (found, wanted))
    return math.inf if math.isnan(outlier) else max(distance(library, found, wanted, float(limits.max)), outlier)


def sigmoid_error(precision: str, error: float, in_logits: Callable[[], float]) -> float:
    """A sigmoid that finds nothing is right if its logits are, within the strictest tolerance."""
    floor = LIMITS[precision][0]
    return found if error > floor and (found := in_logits()) <= floor else error
