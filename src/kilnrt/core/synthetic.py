"""Seeded inputs from a recipe.

A file stores the recipe and not the data, so `draw` must give the same values in every release.
NumPy's `RandomState` promises that.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from kilnrt.core.signature import Signature, Sizes
from kilnrt.core.sizes import evaluate


@dataclass(frozen=True)
class Fill:
    """`normal` has the mean `low` and the deviation `high`. `uniform` excludes `high`.

    `length` says how much of an axis of this `size` is in use.
    """

    kind: Literal["normal", "uniform", "mask", "length"]
    low: float = 0
    high: float = 1
    size: Any = None


def draw(signature: Signature, fills: Sequence[Fill], sizes: Sizes, seed: int) -> Iterator[tuple[np.ndarray, str]]:
    """For each input and each state: its values in 64 bits, and the type that they must be cast to."""
    random = np.random.RandomState(seed)
    data: Any
    for spec, fill in zip(signature.inputs + signature.state, fills, strict=True):
        shape = signature.shape_at(spec, sizes)
        if spec.holds is not None:
            data = np.reshape(signature.held_at(spec, sizes), shape)
        elif fill.kind == "mask" and shape:
            lengths = random.randint((shape[-1] + 1) // 2, shape[-1] + 1, (*shape[:-1], 1))
            data = np.arange(shape[-1]) < lengths
        elif fill.kind == "length":
            whole = evaluate(fill.size, signature.named(sizes))
            data = np.asarray(random.randint((whole + 1) // 2, whole + 1, shape))
            data.flat[:1] = whole
        elif fill.kind == "normal":
            data = random.normal(fill.low, fill.high, shape)
        elif "float" in spec.dtype or "complex" in spec.dtype:
            data = random.uniform(fill.low, fill.high, shape)
        else:
            data = random.randint(math.ceil(fill.low), math.ceil(fill.high), shape, np.int64)
        yield np.asarray(data), spec.dtype
