"""What needs no running program: the partition explained, and one plain TensorRT engine."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
from torch.fx import Node

from kilnrt.backends.base import Target
from kilnrt.backends.pytorch import TorchBackend
from kilnrt.backends.tensorrt.builder import build_plan
from kilnrt.backends.tensorrt.parser import parse_plan
from kilnrt.compiled.cache_key import key_parts
from kilnrt.compiled.caching import store_for
from kilnrt.compiled.compiling import Prepared, last_resort, reference_checks
from kilnrt.compiled.model import on_device
from kilnrt.core.device import Device
from kilnrt.core.errors import BuildError, VerificationError
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.core.store import digest
from kilnrt.frontends.attributes import attributes_kept
from kilnrt.ir.nodes import is_tensor
from kilnrt.ir.region import Region
from kilnrt.planner import remedies
from kilnrt.planner.checks import Checks
from kilnrt.planner.parsed import uses_tf32
from kilnrt.planner.plan import split
from kilnrt.reports.report import Report
from kilnrt.runtime.engine import EngineLayout, EngineStep
from kilnrt.runtime.program import Runnable
from kilnrt.runtime.tensorrt_library import find_library


def explain(prepared: Prepared, options: Options) -> Report:
    parts = split(prepared.require_graph(), "tensorrt", options)
    return replace(prepared.report, regions=parts.region_reports(), refusals=parts.refusals)


def plain_engine(prepared: Prepared, options: Options, events: Events) -> bytes:
    """On a GPU the engine itself is verified. Without one, only the graph behind it can be.

    An ONNX file that kilnrt cannot import or convert whole goes to TensorRT's own parser.
    """
    if options.precision == "auto":
        raise BuildError('precision="auto" chooses among whole programs. Use kilnrt.compile, or name a precision.')
    options = replace(options, require_full_compilation=True)
    signature = prepared.graph.signature
    if signature.writes:
        name = (signature.inputs + signature.state)[signature.writes[0]].name
        raise BuildError(f"The model writes to {name!r}, which a plain engine cannot. Use kilnrt.compile.")
    if not prepared.failure and not all(isinstance(item, Node) and is_tensor(item) for item in prepared.graph.outputs):
        raise BuildError("The model returns a number that depends on its sizes. An engine returns tensors alone.")
    with last_resort(prepared), attributes_kept(prepared.source.module.modules()):
        checks = reference_checks(prepared, options, events)
    store, key = store_for(options), ""
    if store:
        with suppress(Exception), events.stage("hash"):
            key = digest(key_parts(prepared.graph, signature.dims, prepared.device, options, prepared.parsed, True))
    if key and (stored := store.read("engines", key)):
        (layout, is_parsed), plan = stored
        with suppress(Exception):  # Then it is built again.
            region = None if is_parsed else Region.whole(split(prepared.graph, "tensorrt", options).graph, "tensorrt")
            _verify_engine(
                _Engine(plan, msgspec.convert(layout, EngineLayout), region), prepared, checks, options, events
            )
            return plan
    engine = _verified_engine(prepared, checks, options, events)
    if key:
        store.write("engines", key, [msgspec.to_builtins(engine.layout), engine.region is None], engine.plan)
        store.trim()
    return bytes(engine.plan)


class _Engine(NamedTuple):
    """One from TensorRT's parser has no `region`."""

    plan: Any
    layout: EngineLayout
    region: Region | None


def _verified_engine(prepared: Prepared, checks: Checks, options: Options, events: Events) -> _Engine:
    def attempt() -> _Engine:
        with last_resort(prepared):
            engine = _build(prepared, options, events)
        _verify_engine(engine, prepared, checks, options, events)
        return engine

    try:
        return attempt()
    except VerificationError:
        products = remedies.tf32_products(prepared.graph.calls())
        if not (options.repair and checks.precision == "tf32" and products):
            raise
    remedies.forbid_tf32(products)
    return attempt()


def _verify_engine(engine: _Engine, prepared: Prepared, checks: Checks, options: Options, events: Events) -> None:
    device, library = prepared.device, find_library(options.tensorrt.library)
    with on_device(device), events.stage("verify"):
        target = Target(device, options, events)
        if device.type != "cpu":
            _verify(EngineStep(library, engine.plan, engine.layout, target.arrays), checks, device)
        elif engine.region is not None:
            _verify(TorchBackend(compiled=False).build(engine.region, target), checks, device)


def _build(prepared: Prepared, options: Options, events: Events) -> _Engine:
    signature, path = prepared.graph.signature, prepared.onnx_file
    settings = find_library(options.tensorrt.library), options.tensorrt, prepared.device, events
    parts = split(prepared.graph, "tensorrt", options)
    if path and (prepared.failure or parts.refusals or options.backends == ("parser",)):
        try:
            return _Engine(*parse_plan(path, signature, *settings, uses_tf32(prepared.graph)), None)
        except BuildError:
            if not parts.refusals:
                raise
    parts.require_full()
    region = Region.whole(parts.graph, "tensorrt")
    names = [spec.name for spec in signature.inputs], signature.result_names
    return _Engine(*build_plan(region, *settings, names), region)


def _verify(step: Runnable, checks: Checks, device: Device) -> None:
    try:
        for check in checks.checks:
            checks.verify(check, step.run, device.to_torch())
        checks.verify_again_and_again(step.run, device.to_torch())
    except VerificationError as error:
        raise VerificationError(
            f"The engine does not give the model's answers: {error}. kilnrt.compile can work around that."
        ) from None
