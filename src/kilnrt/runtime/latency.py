"""Times calls as a caller sees them."""

from __future__ import annotations

import time
from collections.abc import Callable

from kilnrt.runtime.arrays import Arrays
from kilnrt.runtime.libraries import wait

_WARM_UP, _FEWEST = 3, 5  # The second call at new sizes captures a CUDA graph.


def latencies_ms(call: Callable[[], object], arrays: Arrays, seconds: float) -> list[float]:
    """From each call until its results are ready."""

    def once() -> float:
        start = time.perf_counter()
        call()
        if arrays.gpu_id is not None:
            wait(arrays)
        return (time.perf_counter() - start) * 1e3

    for _ in range(_WARM_UP):
        once()
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < _FEWEST or time.perf_counter() < deadline:
        samples.append(once())
    return samples
