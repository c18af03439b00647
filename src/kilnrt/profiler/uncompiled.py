"""Profiles a PyTorch module as it is. One call is watched closely, and the timed ones only traced."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import msgspec
from torch import nn

from kilnrt.core.device import Device
from kilnrt.frontends.exported import ExportedModule
from kilnrt.frontends.imported.module import ImportedModule
from kilnrt.frontends.source import Source
from kilnrt.ir.nodes import dtype_name
from kilnrt.profiler.assembly import assemble, medians, repeats_for, tensor_text
from kilnrt.profiler.clock import Stopwatch, limits
from kilnrt.profiler.observer import Observer, Work
from kilnrt.profiler.subject import ModulePath, Subject
from kilnrt.profiler.trace import Range, Tracer, nvtx_marker, own_times, require_gpu_work
from kilnrt.reports.profile import Profile, Span
from kilnrt.reports.profile_rows import Row
from kilnrt.reports.tree import Branch

_Key = tuple[str, str, int]
"""An op by its module, its name, and how often that module ran it before."""

_TYPES = {
    "float": "float32", "double": "float64", "c10::Half": "float16", "c10::BFloat16": "bfloat16", "bool": "bool",
    "long int": "int64", "int": "int32", "short int": "int16", "signed char": "int8", "unsigned char": "uint8",
}  # fmt: skip
_NOT_TENSORS = ("", "Scalar", "ScalarList", "GenericList")


class _Arguments(msgspec.Struct, rename={"shapes": "Input Dims", "types": "Input type"}):
    shapes: list[list[int | list[int]]] = []
    types: list[str] = []


@dataclass
class _Call:
    """`python` is each module's time on the host outside of its ops and inner modules."""

    ops: dict[_Key, Range] = field(default_factory=dict)
    modules: list[Range] = field(default_factory=list)
    python: Counter[str] = field(default_factory=Counter)
    _seen: Counter[tuple[str, str]] = field(default_factory=Counter)

    def add(self, outer: Range, path: str = "") -> _Call:
        if isinstance(outer.label, ModulePath):
            path = outer.label[:]
            self.modules.append(outer)
            self.python[path] += outer.duration - sum(child.duration for child in outer.children)  # type: ignore[assignment]
        if outer.activities:
            self._add_op(Range("(direct launch)", outer.start, outer.start, activities=outer.activities), path)
        for child in outer.children:
            if any(isinstance(part.label, ModulePath) for part in child.walk()):
                self.add(child, path)
            elif child.label is None:
                self._add_op(child, path)
        return self

    def _add_op(self, op: Range, path: str) -> None:
        self.ops[path, op.name, self._seen[path, op.name]] = op
        self._seen[path, op.name] += 1


def profile_source(source: Source, device: Device) -> Profile:
    subject, on_gpu = Subject(source, device.to_torch()), device.type != "cpu"
    watch = Stopwatch(subject, subject.device, subject.reset)
    with subject.ready():
        latency = watch.latency()
        tracer = Tracer()
        with tracer.recording(on_gpu=False, shapes=True), subject.marked(tracer) as run, Observer(tracer):
            run()
        watched = _Call().add(tracer.ranges[0])
        tracer = Tracer()
        with tracer.recording(on_gpu), subject.marked(tracer) as run:
            for _ in range(repeats_for(len(watched.ops), latency)):
                subject.reset()
                watch.wait()
                run()
        calls = [_Call().add(outer) for outer in tracer.ranges]
        typical = sorted(calls, key=lambda call: call.modules[0].duration)[len(calls) // 2]
        if on_gpu:
            require_gpu_work(typical.modules[0].launched())
        modules = _modules(subject.module, calls, typical, on_gpu)
        ops = _ops(calls, watched, modules, on_gpu)
        idle = max(latency - sum(op.row.time_us for op in ops), 0)
        # Tracing slows the Python between ops, so that gets no more than an untraced call leaves for it.
        if (python := sum(row.time_us for row in modules.values())) > idle:
            for row in modules.values():
                row.time_us *= idle / python
        overheads = [Branch(Row("(waiting for the host)", "overhead", time_us=idle))] * on_gpu
        if isinstance(subject.module, ExportedModule | ImportedModule):  # Its Python is kilnrt's own.
            modules[""], python = Row("", "module"), modules[""].time_us
            overheads += [Branch(Row("(interpreting the graph)", "overhead", time_us=python))] * (not on_gpu)
        name = f"{source.imported.name if source.imported else type(subject.module).__name__}, not compiled"
        measure = partial(limits, device.to_torch())
        return assemble(name, device, measure, latency, modules, ops, [], overheads, _timeline(typical, watched))


def mark_source(source: Source, device: Device, calls: int) -> None:
    subject = Subject(source, device.to_torch())
    with subject.ready(), subject.marked(nvtx_marker(subject.device)) as run:
        for _ in range(calls):
            subject.reset()
            run()
            Stopwatch(subject, subject.device).wait()


def _modules(model: nn.Module, calls: list[_Call], typical: _Call, on_gpu: bool) -> dict[str, Row]:
    counts, python = Counter(outer.label for outer in typical.modules), medians([call.python for call in calls])
    rows = {}
    for path, module in model.named_modules():
        own = module.named_parameters(recurse=False)
        shapes = ", ".join(f"{name} {tensor_text(dtype_name(p.dtype), p.shape)}" for name, p in own)
        rows[path] = row = Row("", "module", type=type(module).__name__, calls=counts[path] or 1, shapes=shapes)
        row.time_us, row.cpu_us = (0.0, python.get(path)) if on_gpu else (python.get(path, 0.0), None)
    return rows


def _ops(calls: list[_Call], watched: _Call, modules: dict[str, Row], on_gpu: bool) -> list[Branch]:
    kernels: dict[_Key, list[Row]] = {}
    for (key, _, name), time in medians([_kernel_times(call) for call in calls] if on_gpu else []).items():
        kernels.setdefault(key, []).append(Row(name, "kernel", time_us=time))
    branches = []
    for key, time in medians([{key: op.duration for key, op in call.ops.items()} for call in calls]).items():
        row, own = _described(key, watched, modules), kernels.get(key, [])
        row.time_us, row.cpu_us = (sum(kernel.time_us for kernel in own), time) if on_gpu else (time, None)
        for kernel in own:
            kernel.module = row.module
        branches.append(Branch(row, list(map(Branch, own))))
    return branches


def _kernel_times(call: _Call) -> dict[tuple[_Key, int, str], float]:
    times = own_times(call.modules[0].launched())
    return {(key, n, a.name): times[a] for key, op in call.ops.items() for n, a in enumerate(op.launched())}


def _described(key: _Key, watched: _Call, modules: dict[str, Row]) -> Row:
    row = Row(key[1].removeprefix("aten::"), "op", module=key[0])
    if (op := watched.ops.get(key)) is None or op.arguments is None:
        return row
    given = msgspec.json.decode(op.arguments, type=_Arguments)
    works, texts = _works(op), []
    precision = works[0].precision if works else ""  # The trace gives no type for a list of tensors.
    for dtype, shape in zip(given.types, given.shapes, strict=False):
        if dtype == "TensorList":
            texts += [tensor_text(precision, item) for item in shape if isinstance(item, list)]
        elif dtype not in _NOT_TENSORS:
            texts.append(tensor_text(_TYPES.get(dtype, dtype), shape))
    row.shapes = ", ".join(texts)
    if works:
        main = max(works, key=lambda work: (work.flops, work.bytes))
        row.flops, row.bytes = sum(work.flops for work in works), sum(work.bytes for work in works)
        row.stack, row.precision = main.stack, main.precision
        if main.origin:
            row.module = main.origin.module
            modules.setdefault(row.module, Row("", "module", type=main.origin.module_type))
    return row


def _works(op: Range) -> list[Work]:
    return [part.label for part in op.walk() if isinstance(part.label, Work)]


def _timeline(call: _Call, watched: _Call) -> list[Span]:
    spans = [Span("host", str(outer.label), outer.start, outer.duration, outer.label[:]) for outer in call.modules]
    times = own_times(call.modules[0].launched())
    for key, op in call.ops.items():
        origins = (work.origin.module for work in _works(watched.ops.get(key, op)) if work.origin)
        module = next(origins, key[0])
        spans.append(Span("host", op.name, op.start, op.duration, module))
        spans += [Span("GPU", a.name, a.end - times[a], times[a], module) for a in op.launched()]
    return spans
