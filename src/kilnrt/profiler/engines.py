"""Profiles a program of TensorRT engines with TensorRT's own profiler, which needs no torch.

It records an event after each layer, so short layers look longer than they are in a CUDA graph.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from functools import partial
from typing import Any

from kilnrt.core.signature import Sizes
from kilnrt.profiler.assembly import medians, repeats_for
from kilnrt.profiler.engine_layers import layer_parts
from kilnrt.profiler.parts import Measured, Outline, Part
from kilnrt.reports.profile import Limits, Profile
from kilnrt.reports.profile_rows import Row
from kilnrt.reports.tree import Branch
from kilnrt.runtime.arrays import Arrays
from kilnrt.runtime.engine import EngineStep
from kilnrt.runtime.latency import latencies_ms
from kilnrt.runtime.model import Model
from kilnrt.runtime.outline import Op, Place

_SECONDS = 0.25
_COPIED_BYTES = 256 << 20


def profile_engines(model: Model, inputs: list[Any], sizes: Sizes) -> Profile:
    """`inputs` are the program's own, on the GPU. What the model would write is left unwritten."""
    executor, arrays = model.executor, model.executor.arrays
    latency = statistics.median(latencies_ms(partial(executor.run, inputs, sizes), arrays, _SECONDS)) * 1e3
    times: dict[Part, float] = {}
    slots = dict(zip(executor.program.inputs, inputs, strict=True))
    with model.paused(), arrays.made_current():
        for instruction in executor.program.instructions:
            step, given = instruction.step, [slots[slot] for slot in instruction.inputs]
            if isinstance(step, EngineStep):
                outline = Outline("tensorrt", step.layout.outline, model.signature.named(sizes))
                times |= timed_parts(step.layers(), _layer_times(step, given, sizes, latency), outline)
            slots.update(zip(instruction.outputs, step.run(given, sizes), strict=True))
        limits = Limits({}, _bandwidth(arrays))
    timeline, elapsed = [], 0.0
    for part, time in times.items():
        timeline.append(("GPU", part, "", elapsed, time))
        part.time_us, elapsed = time, elapsed + time
    rest = Row("(host and copies)", "overhead", time_us=max(latency - elapsed, 0))
    measured = Measured(list(times), [Branch(rest)], timeline)  # type: ignore[arg-type]
    return measured.profile(model.report.plan, model.device, lambda _: limits, latency)


def timed_parts(layers: list[dict[str, Any]], times: dict[str, float], outline: Outline) -> dict[Part, float]:
    """In an engine that says nothing of its source, each layer stands for itself."""
    parts = dict(zip((layer["Name"] for layer in layers), layer_parts(layers, outline), strict=True))
    if not any(part.ops for part in parts.values()):
        outline = Outline(outline.backend, [Op(name, "", "compute", (), (), (Place(name),)) for name in times], {})
        parts = {}
    return {parts.get(name) or outline.part([name], name): time for name, time in times.items()}


def _layer_times(step: EngineStep, inputs: list[Any], sizes: Sizes, latency: float) -> dict[str, float]:
    """Microseconds by layer, from a context of its own."""
    runs: list[dict[str, float]] = []

    class Listener(step.library.trt.IProfiler):  # type: ignore[name-defined,misc]
        def report_layer_time(self, name: str, milliseconds: float) -> None:
            runs[-1][name] += milliseconds * 1e3

    twin = step.twin()
    twin.reserve(sizes)
    twin.run(inputs, sizes)
    twin.context_for(sizes).handle.profiler = listener = Listener()
    for _ in range(repeats_for(step.engine.num_layers, latency)):
        runs.append(defaultdict(float))
        twin.run(inputs, sizes)  # With a profiler, this waits for the GPU.
    del twin, listener
    return medians(runs)


def _bandwidth(arrays: Arrays) -> float:
    """Bytes read and written, in a copy too large for the caches."""
    source, target = (arrays.empty([_COPIED_BYTES], "uint8") for _ in range(2))
    return 2 * _COPIED_BYTES / min(latencies_ms(partial(arrays.copy, [target], [source]), arrays, 0)) * 1e3
