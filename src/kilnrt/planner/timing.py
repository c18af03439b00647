"""Times several programs fairly."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

K = TypeVar("K")

_BURST = 5


def interleaved_ms(calls: Mapping[K, Callable[[], object]], device: torch.device) -> dict[K, float]:
    """The median latency of each call."""
    return {key: statistics.median(times) for key, times in interleaved_samples(calls, device).items()}


def interleaved_samples(
    calls: Mapping[K, Callable[[], object]], device: torch.device, rounds: int = 12, seconds: float = 2.0
) -> dict[K, list[float]]:
    """Latencies in milliseconds, with a wait for the GPU after each call.

    They take turns, so that a drifting clock meets them alike. The first call of a turn refills the caches
    and does not count. Slow programs get fewer rounds.
    """
    wait = torch.cuda.current_stream(device).synchronize if device.type == "cuda" else lambda: None
    samples: dict[K, list[float]] = {key: [] for key in calls}
    deadline = time.perf_counter() + seconds
    for _ in range(rounds):
        for key, call in calls.items():
            for turn in range(_BURST + 1):
                start = time.perf_counter()
                call()
                wait()
                if turn:
                    samples[key].append((time.perf_counter() - start) * 1e3)
        if time.perf_counter() > deadline:
            break
    return samples
