"""The public functions. They only wire the layers together."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from typing import Any

from kilnrt.compiled import comparing, compiling, loading, standalone
from kilnrt.compiled.model import CompiledModel
from kilnrt.compiled.opening import load as load
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.reports.divergence import Divergence
from kilnrt.reports.listeners import Listeners as Listeners
from kilnrt.reports.listeners import events_for as _events
from kilnrt.reports.report import Report


def compile(
    model: Any,
    inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    data: Iterable[Any] | None = None,
    device: Any = None,
    on_event: Listeners = None,
    progress: bool | None = None,
    **options: Any,
) -> CompiledModel:
    """Compile a model into the fastest program that gives its answers.

    `model` is an `nn.Module`, an `ExportedProgram`, a Paddle layer, an `onnx.ModelProto`, the path of an ONNX,
    Paddle or `.pt2` model, "package.module:factory" or "hf:NAME". `inputs` is a tuple of positional arguments
    or a dict of named ones, holding tensors, arrays, `kilnrt.Input`s and plain values. `data` yields batches of
    that form, from which the ranges of shapes and values are collected. docs/reference.md describes the options.
    """
    started, settings, events = time.perf_counter(), Options.parse(**options), _events(on_event, progress)
    prepared = compiling.prepare(model, inputs, kwargs, device, settings, events, data)
    return compiling.compile_prepared(prepared, settings, events, started)


def explain(
    model: Any,
    inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    data: Iterable[Any] | None = None,
    device: Any = None,
    **options: Any,
) -> Report:
    """Which parts TensorRT would take, and why it refuses the others. Nothing is built or run."""
    settings = Options.parse(**options)
    return standalone.explain(compiling.prepare(model, inputs, kwargs, device, settings, Events(), data), settings)


def build_engine(
    model: Any,
    inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    data: Iterable[Any] | None = None,
    device: Any = None,
    on_event: Listeners = None,
    progress: bool | None = None,
    **options: Any,
) -> bytes:
    """One plain TensorRT engine for the whole model, or an error that names the ops in the way."""
    settings, events = Options.parse(**options), _events(on_event, progress)
    prepared = compiling.prepare(model, inputs, kwargs, device, settings, events, data)
    return standalone.plain_engine(prepared, settings, events)


def compare(
    model: Any,
    compiled: CompiledModel | str | os.PathLike[str],
    inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    minimal: str | os.PathLike[str] | None = None,
    on_event: Listeners = None,
    progress: bool | None = None,
) -> Divergence:
    """Where a compiled model or a `.kiln` file first parts from its source, on your inputs or on synthetic ones.

    If they differ, the `.pt2` file `minimal` gets the fewest layers that still fail, for a bug report.
    """
    events = _events(on_event, progress)
    fast = compiled if isinstance(compiled, CompiledModel) else loading.load(compiled, None, events)
    return comparing.compare(model, fast, inputs, kwargs, minimal, events)
