"""From a source model to a compiled one."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kilnrt.backends.base import Target
from kilnrt.backends.tensorrt.builder import require_dla_core
from kilnrt.compiled.caching import Planning, store_for
from kilnrt.compiled.model import CompiledModel, on_device
from kilnrt.compiled.saving import Contents
from kilnrt.core.calibration import CALIBRATED
from kilnrt.core.device import Device
from kilnrt.core.errors import CaptureError, KilnError
from kilnrt.core.events import Events
from kilnrt.core.options import PRECISIONS, Options
from kilnrt.core.store import Store
from kilnrt.frontends import source as sources
from kilnrt.frontends.attributes import attributes_kept
from kilnrt.frontends.batches import inputs_from
from kilnrt.frontends.capture import capture
from kilnrt.frontends.imported.catalog import catalog_of
from kilnrt.frontends.imported.graph import Model
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import dtype_name
from kilnrt.ir.rows import pools_rows
from kilnrt.passes import optimize
from kilnrt.passes.precision import has_bf16
from kilnrt.passes.selection import Selector
from kilnrt.planner.checks import Checks
from kilnrt.planner.parsed import opaque_graph
from kilnrt.planner.plan import build_plan, split
from kilnrt.planner.reference import Reference
from kilnrt.quant.quantizer import Quantizer
from kilnrt.reports.report import Report
from kilnrt.runtime.tensorrt_library import find_library


@dataclass
class Prepared:
    """A captured and optimised model, before any back end has seen it.

    `onnx_file` is set if TensorRT's parser may be given the source. Then the capture may have failed.
    """

    source: sources.Source
    graph: Graph
    device: Device
    report: Report
    onnx_file: Path | None = None
    failure: CaptureError | None = None
    quantizer: Quantizer | None = None

    @property
    def parsed(self) -> Model | None:
        return self.source.imported if self.onnx_file else None

    def require_graph(self) -> Graph:
        if self.failure:
            raise self.failure
        return self.graph


def usable_device(given: Any, options: Options) -> Device:
    """Raises unless the hardware is there and torch can reach it."""
    device = Device(given)
    if device.type == "dla":
        require_dla_core(find_library(options.tensorrt.library), device)
    device.record()
    if device.type != "cpu" and not torch.cuda.is_available():
        raise KilnError(f"torch {torch.__version__} cannot use {device}. Run `kilnrt doctor` to see why.")
    return device


def resolve_precision(asked: str | None, capability: tuple[int, int] | None) -> tuple[str | None, list[str]]:
    """The precision to use on a GPU, and a note if it is not the one that was asked for."""
    if asked == "bf16" and not has_bf16(capability):
        return "fp32", ["This GPU has no BF16, so the model runs in FP32, which has the same range."]
    return asked, []


def prepare(
    model: Any, inputs: Any, kwargs: Any, device: Any, options: Options, events: Events, data: Any = None
) -> Prepared:
    chosen = None if device is None else usable_device(device, options)
    quantizer = Quantizer(options, inputs, kwargs)
    if data is not None:
        with events.stage("read data"):
            inputs = inputs_from(quantizer.recorded(data), inputs, model, kwargs)
    with events.stage("capture"):
        source = sources.read(model, inputs, kwargs)
        onnx_file = source.path if source.format == "onnx" and "parser" in options.backends else None
        try:
            graph, failure = capture(source), None
        except CaptureError as error:
            if onnx_file is None or options.precision in CALIBRATED:
                raise
            graph, failure = opaque_graph(source.declared_signature()), error
    if failure and source.imported:
        graph.weights.catalog = catalog_of(source.imported)
    graph.weights.keeps_sources = options.refittable
    chosen = chosen or (Device.current() if source.device.type == "cpu" else Device(source.device))
    record = chosen.record()
    precision, notes = resolve_precision(options.precision, record.compute_capability)
    own = {name: short for short, name in PRECISIONS.items()}.get(dtype_name(source.dtype), dtype_name(source.dtype))
    if failure:
        notes.append(
            f"TensorRT's parser has the model, in its own precision, because kilnrt cannot import it: {failure}"
        )
        return Prepared(source, graph, chosen, Report(str(record), own, notes=notes), onnx_file, failure)
    fp32_ops, pinned = Selector(options.fp32_ops), Selector(options.torch_executed_ops)
    fp32_ops.require_matches(graph, "fp32_ops")
    pinned.require_matches(graph, "torch_executed_ops")
    with events.stage("optimise"):
        dtype = getattr(torch, PRECISIONS[precision]) if precision in PRECISIONS else None
        quantizer.before_passes(graph, source)
        optimize(graph, None if dtype == source.dtype else dtype, fp32_ops, pinned, options.disabled_passes)
        graph.signature = replace(graph.signature, pools_rows=pools_rows(graph))
    if fp32_ops.names or pinned.names or precision not in (None, own):
        onnx_file = None  # The parser takes the file as it is.
    if options.backends == ("parser",) and onnx_file is None:
        raise KilnError('"parser" takes an .onnx file as it is: without precision, fp32_ops or torch_executed_ops.')
    report = Report(str(record), precision or own, notes=notes)
    quantizer.after_passes(graph, fp32_ops, report)
    return Prepared(source, graph, chosen, report, onnx_file, quantizer=quantizer)


def reference_checks(prepared: Prepared, options: Options, events: Events) -> Checks:
    """Takes the weights and the answers from the source, which is not needed afterwards."""
    graph, device = prepared.graph, prepared.device
    with events.stage("copy weights"):
        graph.weights.settle(graph.fx.nodes)
    with events.stage("run source"), on_device(device):
        reference = Reference(prepared.source, graph, device.to_torch())
        direct = Target(device, replace(options, cuda_graphs=0), events)
        checks = reference.collect(lambda: build_plan(split(graph, "eager", options), direct).executor)
    if prepared.quantizer:
        with on_device(device):
            prepared.quantizer.apply(graph, prepared.source, checks, direct, prepared.report)
    if prepared.failure:  # Nothing says which results are exact, or which ops would use TF32.
        checks.exact = [False] * len(checks.exact)
        checks.precision = checks.precision.replace("float32", "tf32")
    prepared.report.notes += reference.notes
    return checks


def compile_prepared(prepared: Prepared, options: Options, events: Events, started: float) -> CompiledModel:
    device = prepared.device
    if prepared.failure:
        options = replace(options, backends=("parser",), require_full_compilation=False)
    if device.type != "gpu":
        prepared.require_graph()
    with last_resort(prepared), attributes_kept(prepared.source.module.modules()):
        checks = reference_checks(prepared, options, events)
        state = dict(zip((spec.name for spec in checks.signature.state), prepared.source.state.values(), strict=True))
        with on_device(device):
            settings = device, options, events, prepared.report, started
            return plan_model(
                prepared.graph, checks, state, *settings, prepared.parsed, prepared.quantizer, cached=True
            )


@contextmanager
def last_resort(prepared: Prepared) -> Iterator[None]:
    """If the parser fails where the import did, the import's error is the one to act on."""
    try:
        yield
    except KilnError as error:
        if prepared.failure is None:
            raise
        raise CaptureError(f"{prepared.failure}\nTensorRT's own parser cannot serve either. {error}") from error


def plan_model(
    graph: Graph,
    checks: Checks,
    state: dict[str, torch.Tensor],
    device: Device,
    options: Options,
    events: Events,
    report: Report,
    started: float,
    parsed: Model | None = None,
    quantizer: Quantizer | None = None,
    cached: bool = False,
) -> CompiledModel:
    report.reference = checks.reference
    store = store_for(options) if cached else Store()
    quantizer = quantizer if quantizer and quantizer.is_active else None
    chosen = Planning(graph, checks, device, options, events, started, store, parsed, quantizer).choose(report)
    report.seconds = events.stage_seconds | {"total": time.perf_counter() - started}
    contents = Contents(
        graph.signature, options, report, chosen.graph, chosen.weights, state, chosen.checks.storable(), chosen.memory
    )
    return CompiledModel(contents, chosen.executor, device)
