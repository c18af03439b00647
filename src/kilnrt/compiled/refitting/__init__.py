"""Gives a compiled model new weights. Either all of them take effect, verified, or none does."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from kilnrt.backends.base import Target
from kilnrt.compiled.model import CompiledModel
from kilnrt.compiled.refitting import given, in_place, rebuilding, scales
from kilnrt.compiled.refitting.answers import Interpreter, answered
from kilnrt.compiled.refitting.deriving import Recipes
from kilnrt.compiled.saving import Contents
from kilnrt.core.errors import KilnError, RefitError, VerificationError, summary
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.core.spool import release
from kilnrt.ir.serialize import decode_catalog
from kilnrt.ir.weights import spooled
from kilnrt.reports.listeners import Listeners, events_for
from kilnrt.reports.refit import RefitReport

_SETTINGS = ("calibration", "metric", "tolerance")
_SPOOLED_BYTES = 16 << 20  # Less stays in memory, since each spool keeps a file open.


def refit(
    model: CompiledModel,
    weights: Any,
    *,
    data: Iterable[Any] | None = None,
    on_event: Listeners = None,
    progress: bool | None = None,
    **settings: Any,
) -> RefitReport:
    started, events = time.perf_counter(), events_for(on_event, progress)
    if unknown := [name for name in settings if name not in _SETTINGS]:
        raise KilnError(f"refit has no option {unknown[0]!r}. It takes data, {', '.join(_SETTINGS)} and on_event.")
    parsed = Options.parse(**settings)
    changes = {name: value for name in settings if (value := getattr(parsed, name)) is not None}
    target = Target(model.device, replace(model.contents.options, **changes), events)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(target.arrays.device.type, enabled=False):
        report = _refit(model, weights, data, target)
    report.checks, report.seconds = model.report.checks, events.stage_seconds | {"total": time.perf_counter() - started}
    return report


def _refit(model: CompiledModel, weights: Any, data: Any, target: Target) -> RefitReport:
    contents, events, device = model.contents, target.events, target.arrays.device
    with events.stage("read weights"):
        stored = contents.graph()
        catalog = decode_catalog(stored)
        new = given.read(weights, catalog)
        graph, recipes = Interpreter(stored, device), Recipes(stored, catalog, new.tensors, device)
    report = RefitReport(len(new.tensors))
    is_parsed = graph.is_opaque or (new.model is not None and contents.report.plan == "parser")
    if reason := new.outdated or (in_place.PARSED if is_parsed else None):
        if new.model is None:
            raise RefitError(f"The model must be compiled again, because {reason}. Give refit the whole model file.")
        _require_replaceable(model, reason)
        rebuilding.from_source(model, new.model, data, target)
        return replace(report, rebuilt=reason)
    if written := [spec.name for spec in contents.signature.state if spec.name in new.tensors]:
        report.notes.append(f"The model writes to {given.listed(written)}, so refit left that alone: see `state`.")
    if not contents.checks.checks:
        raise RefitError(
            "The model holds no checks to verify a refit with, since it runs on no synthetic data. Give its inputs "
            "valid values=(low, high) when you compile it."
        )
    with events.stage("derive weights"):
        values = recipes.derive(contents.weights)
    if stale := scales.stale_scales(graph, recipes, values):
        with events.stage("calibrate"):
            values, loss = scales.recalibrate(stale, graph, recipes, values, contents, data, target)
        report.recalibrated = len(stale)
        report.notes.append(loss)
    with events.stage("run graph"):
        checks = answered(contents.checks, graph, values, catalog)
    with events.stage("copy weights"):
        memory, on_host = _on_host(values.new)
    old_memory = contents.memory
    contents = replace(
        contents,
        graph=lambda: stored,
        weights=contents.weights | on_host,
        checks=checks,
        memory=memory or old_memory,
    )
    with events.stage("pack weights"):
        reason = in_place.obstacle(model.executor.program, values, target.options.refittable)
        writes = [] if reason else in_place.writes(model.executor.program, values, on_host)
    if reason := reason or _write(model, writes, contents, events):
        del writes
        _require_replaceable(model, reason)
        rebuilding.from_graph(model, contents, reason, target)
    release(memory)
    release(old_memory)
    return replace(report, rebuilt=reason)


def _write(model: CompiledModel, writes: list[in_place.Write], contents: Contents, events: Events) -> str | None:
    """Other threads' calls wait, so that none sees weights that are half written or not verified. Says what failed."""
    executor, checks, begun = model.executor, contents.checks, []
    with events.stage("write and verify"), model.paused(), executor.capturing("never"):
        try:
            for write in writes:
                begun.append(write)
                write.apply()
            verified = [checks.verify(check, executor.run, model.device.to_torch()) for check in checks.checks]
            report = replace(contents.report, reference=checks.reference, checks=verified)
            model.replace(replace(contents, report=report, checks=checks.storable()), executor)
            begun = []
        except VerificationError as error:
            return f"writing over its weights failed ({summary(error)})"
        finally:
            for write in reversed(begun):
                write.undo()
    return None


def _require_replaceable(model: CompiledModel, reason: str) -> None:
    if model.executor.captured_by_caller:
        raise RefitError(
            f"The program must be rebuilt, because {reason}, but a CUDA graph of yours holds it and would keep the "
            "old weights. Save and load the model, refit that one, and capture it."
        )


def _on_host(tensors: Mapping[str, torch.Tensor]) -> tuple[Any, dict[str, torch.Tensor]]:
    """Copies, since some may be the caller's own tensors, and their spool if they have one."""
    if sum(tensor.nbytes for tensor in tensors.values()) > _SPOOLED_BYTES:
        return spooled(tensors.items())
    return None, {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
