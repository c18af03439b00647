"""What needs no running program: the partition explained, and one plain TensorRT engine."""

from __future__ import annotations

from dataclasses import replace

from torch.fx import Node

from kilnrt.backends.base import Target
from kilnrt.backends.pytorch import TorchBackend
from kilnrt.backends.tensorrt.builder import build_plan
from kilnrt.compiled.compiling import Prepared, reference_checks
from kilnrt.compiled.model import on_device
from kilnrt.core.errors import BuildError, VerificationError
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.ir.nodes import is_computed, is_tensor
from kilnrt.ir.region import Region
from kilnrt.planner.plan import split
from kilnrt.reports.report import Report
from kilnrt.runtime.engine import EngineStep
from kilnrt.runtime.tensorrt_library import find_library


def explain(prepared: Prepared, options: Options) -> Report:
    parts = split(prepared.graph, "tensorrt", options)
    return replace(prepared.report, regions=parts.region_reports(), refusals=parts.refusals)


def plain_engine(prepared: Prepared, options: Options, events: Events) -> bytes:
    """On a GPU the engine itself is verified. Without one, only the graph behind it can be."""
    options = replace(options, require_full_compilation=True)
    signature = prepared.graph.signature
    if signature.writes:
        name = (signature.inputs + signature.state)[signature.writes[0]].name
        raise BuildError(f"The model writes to {name!r}, which a plain engine cannot. Use kilnrt.compile.")
    if not all(isinstance(item, Node) and is_tensor(item) for item in prepared.graph.outputs):
        raise BuildError("The model returns a number that depends on its sizes. An engine returns tensors alone.")
    checks, device = reference_checks(prepared, options, events), prepared.device
    parts = split(prepared.graph, "tensorrt", options)
    parts.require_full()
    graph = parts.graph
    region = Region(graph, "tensorrt", list(filter(is_computed, graph.fx.nodes)), graph.outputs)
    region.inputs = graph.inputs
    names = [spec.name for spec in signature.inputs], signature.result_names
    library = find_library(options.tensorrt.library)
    plan, layout = build_plan(region, library, options.tensorrt, device, events, names)
    with on_device(device), events.stage("verify"):
        target = Target(device, options, events)
        on_cpu = device.type == "cpu"
        step = (
            TorchBackend(compiled=False).build(region, target)
            if on_cpu
            else EngineStep(library, plan, layout, target.arrays)
        )
        try:
            for check in checks.checks:
                checks.verify(check, step.run, device.to_torch())
            checks.verify_again_and_again(step.run, device.to_torch())
        except VerificationError as error:
            raise VerificationError(
                f"The engine does not give the model's answers: {error}. kilnrt.compile can use other back ends."
            ) from None
    return bytes(plan)
