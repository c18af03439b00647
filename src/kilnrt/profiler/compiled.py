"""Profiles a compiled program.

On a GPU, the calls that are timed run as deployed, from CUDA graphs, where nothing labels a kernel. So the steps are
first launched directly, with labels, and a timed kernel takes the label of the same launch of the same name.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from kilnrt.profiler.assembly import medians, repeats_for
from kilnrt.profiler.clock import hold, limits
from kilnrt.profiler.deployed import Deployed
from kilnrt.profiler.engine_layers import engine_parts
from kilnrt.profiler.marking import MarkedStep
from kilnrt.profiler.parts import Measured, Outline, Part
from kilnrt.profiler.subject import undisturbed
from kilnrt.profiler.trace import Activity, Range, Tracer, nvtx_marker, own_times, require_gpu_work
from kilnrt.reports.profile import Profile
from kilnrt.reports.profile_rows import Row, added
from kilnrt.reports.tree import Branch
from kilnrt.runtime.engine import EngineStep

_COPIES = ("aten::copy_", "aten::_foreach_copy_", "aten::clone", "aten::to")
# A traced call takes the host about this long, and this much more for each kernel.
_HOLD_US, _HOLD_US_PER_KERNEL = 3000, 30

_Key = tuple[Part | str, str, int]
"""A kernel by its part, or by "copy" or "unknown"; its name; and how often that name came before."""


def profile_program(deployed: Deployed) -> Profile:
    with undisturbed(deployed.watch.device):
        for _ in range(3):  # The second call at new sizes captures a CUDA graph.
            deployed.call()
        latency = deployed.watch.latency()
        measured = (_on_cpu if deployed.device.type == "cpu" else _on_gpu)(deployed, latency)
        return measured.profile(deployed.plan, deployed.device, partial(limits, deployed.watch.device), latency)


def mark_program(deployed: Deployed, calls: int) -> None:
    run = deployed.direct(nvtx_marker(deployed.watch.device))
    with undisturbed(deployed.watch.device):
        for _ in range(calls):
            run()


def _on_cpu(deployed: Deployed, latency: float) -> Measured:
    tracer = Tracer()
    run = deployed.direct(tracer)
    count = sum(len(getattr(i.step, "outline", ())) for i in deployed.executor.program.instructions)
    with tracer.recording(on_gpu=False):
        for _ in range(repeats_for(count, latency)):
            run()

    def timed(call: Range) -> Iterator[tuple[Part, float, float]]:
        for step in (step for step in call.children if step.label):
            inner = [part for part in step.children if part.label]
            for part in (part for part in inner if part.children):
                yield part.label, part.children[0].start, part.children[-1].end - part.children[0].start
            if not inner:
                yield step.label.whole, step.start, step.duration

    calls = sorted(tracer.ranges, key=lambda call: call.duration)
    times = medians([{part: duration for part, _, duration in timed(call)} for call in calls])
    for part, time in times.items():
        part.time_us = time
    rest = Row("(host and copies)", "overhead", time_us=max(latency - sum(times.values()), 0))
    timeline = [("host", part, "", start, duration) for part, start, duration in timed(calls[len(calls) // 2])]
    return Measured(list(times), [Branch(rest)], timeline)  # type: ignore[arg-type]


def _on_gpu(deployed: Deployed, latency: float) -> Measured:
    on_gpu = min(deployed.watch.on_gpu(latency), latency)
    tracer = Tracer()
    run = deployed.direct(tracer)
    with tracer.recording(on_gpu=True):
        run()
    labelled = list(labelled_kernels(tracer.ranges[0]))
    tracer = Tracer()
    with tracer.recording(on_gpu=True):
        for _ in range(repeats_for(len(labelled), latency)):
            deployed.watch.wait()
            hold(_HOLD_US + _HOLD_US_PER_KERNEL * len(labelled))
            with tracer.range("call"):
                deployed.call()
    return measured_calls(tracer.ranges, labelled, latency, on_gpu)


def labelled_kernels(direct: Range) -> Iterator[tuple[Part, Activity]]:
    """Every kernel of a direct run, with its part."""
    for outer in direct.children:
        if not isinstance(step := outer.label, MarkedStep):
            continue
        if isinstance(step.step, EngineStep):
            parts = engine_parts(step.step.layers(), outer.activities, step.outline)
            yield from zip(parts, outer.activities, strict=True)
        elif not any(inner.label for inner in outer.children):
            yield from ((step.whole, activity) for activity in outer.launched())
        for inner in outer.children:
            yield from ((inner.label, activity) for activity in (inner.launched() if inner.label else ()))


def measured_calls(
    calls: Sequence[Range], labelled: Sequence[tuple[Part, Activity]], latency: float, on_gpu: float
) -> Measured:
    """`latency` and `on_gpu` are those of calls that were not traced."""
    known: dict[str, list[Part]] = defaultdict(list)
    for part, activity in labelled:
        known[activity.name].append(part)
    keyed = [_keyed(call, known) for call in calls]
    for activities in keyed:
        require_gpu_work(list(activities))
    owned = list(map(own_times, keyed))
    times = medians([{key: own[a] for a, key in keys.items()} for keys, own in zip(keyed, owned, strict=True)])

    parts: dict[Part, None] = {}
    copies = []
    for (owner, name, _), time in times.items():
        kernel = Row(name, "kernel", time_us=time)
        if owner == "copy":
            copies.append(kernel)
            continue
        part = owner if isinstance(owner, Part) else Outline("", (), {}).part([], name)
        parts[part] = None
        part.kernels.append(kernel)
        part.time_us += time

    spans = [max(a.end for a in own) - min(a.start for a in own) for own in owned]
    typical = sorted(range(len(calls)), key=spans.__getitem__)[len(calls) // 2]
    busy = sum(times.values())
    # Tracing stretches the gaps, so they get no more than an untraced call leaves for them.
    gaps = max(min(spans[typical], on_gpu) - busy, 0)
    overheads = [
        Branch(added(Row("(copies)", "overhead", calls=len(copies)), copies), list(map(Branch, copies))),
        Branch(Row("(gaps between kernels)", "overhead", time_us=gaps)),
        Branch(Row("(host: launch and wait)", "overhead", time_us=latency - on_gpu)),
    ]
    timeline = [
        ("GPU", part if isinstance(part, Part) else None, name, a.end - owned[typical][a], owned[typical][a])
        for a, (part, name, _) in keyed[typical].items()
    ]
    return Measured(list(parts), overheads, timeline)


def _keyed(call: Range, known: dict[str, list[Part]]) -> dict[Activity, _Key]:
    copied = {a for op in call.children if op.name in _COPIES for a in op.launched()}
    seen: Counter[tuple[str, bool]] = Counter()
    keys: dict[Activity, _Key] = {}
    for activity in call.launched():
        name, is_border = activity.name, activity in copied
        number, parts = seen[name, is_border], known.get(name, [])
        seen[name, is_border] += 1
        if is_border:
            keys[activity] = "copy", name, -1 - number
        else:
            keys[activity] = (
                parts[number] if number < len(parts) else "copy" if activity.is_copy else "unknown",
                name,
                number,
            )
    return keys
