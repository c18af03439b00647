"""From a `.kiln` file to a compiled model: restored as it was built, or rebuilt from its graph."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Any

from kilnrt.artifact import container
from kilnrt.artifact.manifest import Manifest
from kilnrt.backends.base import Target
from kilnrt.compiled import saving
from kilnrt.compiled.compiling import plan_model, usable_device
from kilnrt.compiled.model import CompiledModel, on_device
from kilnrt.core.device import Device, DeviceRecord
from kilnrt.core.errors import BuildError, FileError, KilnError, VerificationError, summary
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.ir.graph import Graph
from kilnrt.ir.serialize import decode_graph
from kilnrt.ir.tensors import placed
from kilnrt.planner.accuracy import Expected, coarsest_precision
from kilnrt.planner.checks import Check, Checks, same_draws
from kilnrt.planner.choose import verify_others, verify_usual
from kilnrt.planner.parsed import is_opaque
from kilnrt.planner.plan import build_plan, split
from kilnrt.reports.report import Report


def load(path: str | os.PathLike[str], device: Any, events: Events) -> CompiledModel:
    started = time.perf_counter()
    with container.opened(path) as (manifest, _):
        chosen = _default_device(manifest.device) if device is None else usable_device(device, Options())
    with events.stage("read"):
        manifest, contents, members = saving.read(path, chosen.to_torch())
    with on_device(chosen):
        reason = manifest.mismatch(chosen.record())
        if reason is None:
            try:
                with events.stage("restore"):
                    return _restore(manifest, contents, members, chosen, events)
            except FileError:
                raise
            except Exception as error:
                reason = f"its program failed here ({summary(error)})"
        del members
        return _rebuild(path, contents, reason, chosen, events, started)


def _default_device(saved: DeviceRecord) -> Device:
    """A program built for a DLA core returns to it. GPU ids differ between machines, so they do not bind."""
    if saved.type == "dla":
        return usable_device(Device(dla_core=saved.id or 0, allow_gpu_fallback=True), Options())
    return Device.current()


def _restore(
    manifest: Manifest, contents: saving.Contents, members: dict[str, Any], device: Device, events: Events
) -> CompiledModel:
    executor = saving.restore_executor(manifest, members, contents.weights, Target(device, contents.options, events))
    reports = verify_usual(executor, contents.checks, device)
    if manifest.is_unverified:
        if not reports:
            raise VerificationError("its engines have never run")
        contents.report.checks = reports + verify_others(executor, contents.checks, device, events)
        contents.report.device = str(device.record())
    return CompiledModel(contents, executor, device)


def _rebuild(
    path: Any, contents: saving.Contents, reason: str, device: Device, events: Events, started: float
) -> CompiledModel:
    checks = contents.checks
    if not checks.checks:
        raise VerificationError(
            f"{path} must be rebuilt, because {reason}, but it holds no checks to verify that with. "
            "Compile the model here, or give its inputs valid values=(low, high) when you compile it."
        )
    try:
        graph = decode_graph(contents.graph(), contents.signature, contents.weights, device.to_torch())
    except KilnError:
        raise
    except Exception as error:
        raise FileError(f"The graph in {path} cannot be read by this torch: {summary(error)}") from error
    graph.weights.memory = contents.memory
    if is_opaque(graph):
        raise BuildError(f"{path} must be rebuilt, because {reason}, but it holds an engine alone. Compile it again.")
    checks.precision = coarsest_precision(graph, checks.precision, device.type != "cpu")
    options = replace(contents.options, tensorrt=replace(contents.options.tensorrt, library=None))
    if options.backends == ("parser",):
        options = replace(options, backends=("tensorrt", "eager"))
    report = Report(str(device.record()), contents.report.precision, notes=[f"Rebuilt on loading, because {reason}."])
    if checks.draws_random:
        checks = _answered_by(graph, checks, Target(device, replace(options, cuda_graphs=0), events))
    return plan_model(graph, checks, contents.state, device, options, events, report, started, cached=True)


def _answered_by(graph: Graph, checks: Checks, target: Target) -> Checks:
    """Another device draws other numbers from the same seed, so the stored answers do not hold there."""
    eager = build_plan(split(graph, "eager", target.options), target).executor

    def answered(check: Check) -> Check:
        with same_draws(True):
            results = eager.run(placed(check.inputs(), checks.signature, target.arrays.device), check.sizes)
        return replace(check, expected=list(map(Expected.of, results)))

    reference = "the file's graph in PyTorch, since the model draws random numbers"
    return replace(checks, reference=reference, checks=list(map(answered, checks.checks)))
