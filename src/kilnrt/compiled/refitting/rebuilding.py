"""Builds a program anew where it cannot take new weights. The old one answers calls until the new one is verified."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from kilnrt.backends.base import Target
from kilnrt.compiled import compiling
from kilnrt.compiled.model import CompiledModel
from kilnrt.compiled.saving import Contents
from kilnrt.core.calibration import Calibration
from kilnrt.core.errors import BuildError, CaptureError, RefitError, VerificationError
from kilnrt.core.inputs import Input
from kilnrt.core.options import BACKENDS
from kilnrt.frontends.batches import is_batches
from kilnrt.frontends.imported.graph import Model
from kilnrt.ir.serialize import decode_graph
from kilnrt.reports.report import Report


def from_graph(model: CompiledModel, contents: Contents, reason: str, target: Target) -> None:
    """New weights do not change which back ends are fastest, so only those in use are tried, beside PyTorch."""
    started, options = time.perf_counter(), contents.options
    used = {instruction.backend for instruction in model.executor.program.instructions}
    tried = used - {"eager"} | ({"eager"} & set(options.backends)) or used
    backends = tuple(name for name in BACKENDS if name in tried) or options.backends
    report = Report(contents.report.device, contents.report.precision, notes=[f"Rebuilt in a refit, because {reason}."])
    graph = decode_graph(contents.graph(), contents.signature, contents.weights, target.arrays.device)
    graph.weights.memory = contents.memory
    settings = model.device, replace(options, backends=backends), target.events, report, started
    with _refusing():
        built = compiling.plan_model(graph, contents.checks, contents.state, *settings)
    model.replace(replace(built.contents, options=options), built.executor)


def from_source(model: CompiledModel, source: Model, data: Any, target: Target) -> None:
    """For a model file whose code differs in a number. It is compiled for the same inputs, with the same options."""
    started, own, options = time.perf_counter(), model.signature, target.options
    if isinstance(options.calibration, Calibration):  # Saved scales are those of the old weights.
        options = replace(options, calibration=replace(options.calibration, load=None, save=None))
    dims: dict[Any, Any] = {dim.name: dim for dim in own.dims}
    inputs: Any = {}
    for spec, fill in zip(own.inputs, model.contents.checks.fills, strict=True):
        shape, holds = ([dims.get(item, item) for item in items or ()] for items in (spec.shape, spec.holds))
        if spec.holds is not None:
            inputs[spec.name] = Input(holds=holds if spec.shape else holds[0], dtype=spec.dtype)
        else:
            inputs[spec.name] = Input(
                shape, spec.dtype, values=(fill.low, fill.high) if fill.kind == "uniform" else None
            )
    if is_batches(data) and (first := next(rest := iter(data), None)) is not None:
        data = itertools.chain([first], rest)
        inputs = inputs if isinstance(first, Mapping) else list(inputs.values())  # They must have one form.
    with _refusing():
        prepared = compiling.prepare(source, inputs, None, model.device, options, target.events, data)
        built = compiling.compile_prepared(prepared, options, target.events, started)
    if replace(built.signature, conditions=(), result_names=()) != replace(
        own, conditions=(), result_names=()
    ) or not set(built.signature.conditions) <= set(own.conditions):
        raise RefitError(f"{source.name} is not called as the compiled model is. Compile it instead.")
    model.replace(built.contents, built.executor)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (BuildError, CaptureError, VerificationError) as error:
        raise RefitError(f"The model keeps its old weights. {error}") from error
