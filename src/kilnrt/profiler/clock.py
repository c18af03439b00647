"""Times whole calls, and the device's limits, with no tracer attached."""

from __future__ import annotations

import itertools
import statistics
import time
import timeit
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F

from kilnrt import torch_private
from kilnrt.reports.profile import Limits

_CYCLES_PER_US = 2000
_LONGEST_HOLD_US = 100_000
_MEASURED = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class Stopwatch:
    """Gives medians in microseconds. `reset` undoes what a call wrote, and is not timed."""

    call: Callable[[], object]
    device: torch.device
    reset: Callable[[], None] = lambda: None

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def latency(self, seconds: float = 0.25) -> float:
        """As a caller sees it: from the call until its results are ready."""

        def once() -> float:
            start = time.perf_counter()
            self.call()
            self.wait()
            return (time.perf_counter() - start) * 1e6

        return self._median(once, seconds)

    def on_gpu(self, latency: float) -> float:
        """From a call's first kernel to its last, when the GPU need not wait for the host."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def once() -> float:
            hold(2 * latency)
            start.record()
            self.call()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) * 1e3

        return self._median(once, 0.1)

    def _median(self, once: Callable[[], float], seconds: float) -> float:
        samples: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(samples) < 3 or time.perf_counter() < deadline:
            self.reset()
            self.wait()
            samples.append(once())
        return statistics.median(samples)


def hold(microseconds: float) -> None:
    """Keep the GPU busy while the host queues a call behind this."""
    torch_private.spin(int(min(microseconds, _LONGEST_HOLD_US) * _CYCLES_PER_US))


def limits(device: torch.device, precisions: Iterable[str]) -> Limits:
    return Limits({name: _flops(device, name) for name in _MEASURED if name in precisions}, _bandwidth(device))


@cache
def _flops(device: torch.device, precision: str) -> float:
    """The best of ever larger products. FP32 tries a convolution too, for which torch allows TF32 by default."""
    best, generator = 0.0, torch.Generator(device).manual_seed(0)
    for size in (256, 512, 1024, 2048, 4096, 8192):
        # Not zeros, on which a GPU draws less power and runs faster than it will on real data.
        matrix = torch.randn(size, size, dtype=getattr(torch, precision), device=device, generator=generator)
        calls = [partial(F.linear, matrix, matrix)]
        if precision == "float32" and device.type == "cuda":
            image = matrix.view(1, size // 64, 64, size).permute(0, 3, 1, 2)
            calls.append(partial(F.conv2d, image, matrix.view(size, size, 1, 1)))
        seconds = min(_shortest(call, device) for call in calls)
        best = max(best, 2 * size**3 / seconds)
        if seconds > 0.004:
            break
    return best


@cache
def _bandwidth(device: torch.device) -> float:
    """Bytes read and written, in a copy too large for the caches."""
    source, target = torch.ones(2, (256 if device.type == "cuda" else 64) << 18, device=device)
    return 2 * source.nbytes / _shortest(partial(target.copy_, source), device)


def _shortest(call: Callable[[], object], device: torch.device) -> float:
    """Seconds. Other work only ever adds time."""
    with torch.autocast(device.type, enabled=False):
        if device.type != "cuda":
            return min(timeit.repeat(call, repeat=4, number=1))
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(9)]
        for mark in marks:
            call()
            mark.record()
    marks[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in itertools.pairwise(marks)) / 1e3
