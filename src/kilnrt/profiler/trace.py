"""Records with `torch.profiler`, and reads its trace as nested ranges with the GPU work that each launched."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.profiler import ProfilerActivity

from kilnrt import torch_private
from kilnrt.core.errors import KilnError
from kilnrt.reports.text import printable

# Labels go into the trace as numbers, because its writer does not escape names.
_LABEL = "kilnrt#"
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")


@dataclass(eq=False, slots=True)
class Activity:
    """A kernel, copy or fill on the GPU. Times are in microseconds."""

    name: str
    start: float
    end: float
    is_copy: bool


@dataclass(eq=False, slots=True)
class Range:
    """An op on the host, or a stretch that has a `label`. `arguments` is the trace's own JSON."""

    name: str
    start: float
    end: float
    label: Any = None
    arguments: Any = None
    children: list[Range] = field(default_factory=list)
    activities: list[Activity] = field(default_factory=list)

    @property
    def duration(self) -> float:
        return self.end - self.start

    def walk(self) -> Iterator[Range]:
        yield self
        for child in self.children:
            yield from child.walk()

    def launched(self) -> list[Activity]:
        return sorted((a for part in self.walk() for a in part.activities), key=lambda activity: activity.start)


class Marker:
    """Opens and closes labelled ranges on the calling thread. These ones are NVTX's, for Nsight."""

    def push(self, label: Any) -> None:
        torch.cuda.nvtx.range_push(printable(label))

    def pop(self) -> None:
        torch.cuda.nvtx.range_pop()

    @contextmanager
    def range(self, label: Any) -> Iterator[None]:
        self.push(label)
        try:
            yield
        finally:
            self.pop()


class Tracer(Marker):
    """After `recording`, `ranges` holds the outermost labelled ranges."""

    def __init__(self) -> None:
        self.ranges: list[Range] = []
        self._labels: list[Any] = []
        self._open: list[Any] = []

    def push(self, label: Any) -> None:
        self._open.append(torch_private.profiler_range(f"{_LABEL}{len(self._labels)}"))
        self._labels.append(label)
        self._open[-1].__enter__()

    def pop(self) -> None:
        self._open.pop().__exit__(None, None, None)

    @contextmanager
    def recording(self, on_gpu: bool, shapes: bool = False) -> Iterator[None]:
        if torch_private.is_profiling():
            raise KilnError("torch.profiler is running already. Profile with one tool at a time.")
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or torch logs each start and stop to stderr.
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
        with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
            warnings.filterwarnings("ignore", module="torch.profiler")
            with torch.profiler.profile(activities=activities, record_shapes=shapes) as profiler:
                yield
            profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
            self.ranges = read(path.read_bytes(), self._labels)


class _Event(msgspec.Struct, gc=False):
    cat: str = ""
    name: str = ""
    tid: int | str = 0
    ts: float = 0
    dur: float = 0
    args: msgspec.Raw = msgspec.Raw(b"{}")


class _Trace(msgspec.Struct, rename="camel"):
    trace_events: list[_Event]


class _Link(msgspec.Struct, rename={"op": "External id"}):
    """`op` is the innermost op that was open at a launch, and `correlation` counts the calls to CUDA."""

    op: int = -1
    correlation: int = -1


def read(trace: bytes, labels: list[Any]) -> list[Range]:
    """Other threads' work is left out, since no label encloses it.

    The trace lists no call for a graph that the driver launched, so kernels are found by their op.
    """
    events = msgspec.json.decode(trace, type=_Trace).trace_events
    link = msgspec.json.Decoder(_Link)
    launched: dict[int, list[Activity]] = {}
    on_gpu = [(link.decode(event.args), event) for event in events if event.cat in _ON_GPU]
    for source, event in sorted(on_gpu, key=lambda pair: (pair[0].correlation, pair[1].ts)):
        launched.setdefault(source.op, []).append(
            Activity(event.name, event.ts, event.ts + event.dur, event.cat != "kernel")
        )

    ops = [event for event in events if event.cat == "cpu_op"]
    thread = next(event.tid for event in ops if event.name.startswith(_LABEL))
    roots: list[Range] = []
    path: list[Range] = []
    for event in sorted((event for event in ops if event.tid == thread), key=lambda event: (event.ts, -event.dur)):
        while path and path[-1].end <= event.ts:
            path.pop()
        label = labels[int(event.name.removeprefix(_LABEL))] if event.name.startswith(_LABEL) else None
        if path or label is not None:
            found = Range(event.name, event.ts, event.ts + event.dur, label, event.args)
            found.activities = launched.pop(link.decode(event.args).op, []) if on_gpu else []
            (path[-1].children if path else roots).append(found)
            path.append(found)
    return roots


def own_times(activities: Iterable[Activity]) -> dict[Activity, float]:
    """Where kernels overlap, the time goes to the one that started first: the other is mostly waiting for it."""
    times, covered = {}, -float("inf")
    for activity in sorted(activities, key=lambda activity: activity.start):
        times[activity] = max(activity.end - max(activity.start, covered), 0.0)
        covered = max(covered, activity.end)
    return times


def nvtx_marker(device: torch.device) -> Marker:
    if device.type != "cuda":
        raise KilnError("NVTX ranges are for a model that runs on a GPU. On the CPU, use kilnrt.profile.")
    return Marker()


def require_gpu_work(activities: list[Activity]) -> None:
    if not activities:
        raise KilnError(
            "The trace holds no GPU work. Either the model launches none, or CUPTI cannot trace here, "
            "as when Nsight is attached. Under Nsight, use kilnrt.run_with_nvtx."
        )
