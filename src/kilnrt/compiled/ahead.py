"""Gives a file engines although its model was compiled with no GPU. They are verified when the file is loaded."""

from __future__ import annotations

from dataclasses import replace

from kilnrt.backends.base import Target
from kilnrt.compiled.saving import Contents
from kilnrt.core.device import Device
from kilnrt.core.events import Events
from kilnrt.ir.serialize import decode_graph
from kilnrt.planner.accuracy import coarsest_precision
from kilnrt.planner.plan import build_plan, split
from kilnrt.reports.report import PlanReport, Report
from kilnrt.runtime.program import Program
from kilnrt.runtime.tensorrt_library import find_library

_NOTE = "The engines were built with no GPU, so they were neither timed nor repaired. Loading verifies them."


def to_save(contents: Contents, program: Program, device: Device) -> tuple[Contents, Program]:
    """Engines in place of the CPU's program, if TensorRT alone was asked for. Only TensorRT for RTX can build them."""
    options = contents.options
    if device.type != "cpu" or options.backends != ("tensorrt",) or not options.require_full_compilation:
        return contents, program
    if not (library := find_library(options.tensorrt.library)).is_rtx:
        return contents, program
    options = replace(options, tensorrt=replace(options.tensorrt, library=library.name))
    graph = decode_graph(contents.graph(), contents.signature, dict(contents.weights), device.to_torch())
    graph.weights.memory = contents.memory
    parts = split(graph, "tensorrt", options)
    parts.require_full()
    program = build_plan(parts, Target(device, options, Events())).executor.program
    old = contents.report
    report = Report("no GPU", old.precision, old.reference, parts.region_reports(), notes=[_NOTE], seconds=old.seconds)
    report.plans = [PlanReport("tensorrt", "chosen")]
    checks = replace(contents.checks, precision=coarsest_precision(graph, contents.checks.precision, on_gpu=True))
    return replace(contents, options=options, report=report, checks=checks), program
