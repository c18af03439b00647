"""The TensorRT back end: one strongly typed path for `tensorrt` 10 and 11 and for `tensorrt_rtx`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from torch.fx import Node

from kilnrt.backends.base import Backend, Saved, Target
from kilnrt.backends.tensorrt import converters as converters
from kilnrt.backends.tensorrt.builder import build_plan
from kilnrt.backends.tensorrt.parser import parse_plan
from kilnrt.backends.tensorrt.progress import interruptible
from kilnrt.backends.tensorrt.support import refusal
from kilnrt.core.errors import BuildError
from kilnrt.core.options import TensorRTOptions
from kilnrt.core.signature import Signature
from kilnrt.ir.graph import Graph
from kilnrt.ir.region import Region
from kilnrt.ir.tensors import to_bytes
from kilnrt.runtime.engine import EngineLayout, EngineStep
from kilnrt.runtime.tensorrt_library import find_library


@dataclass
class UnloadedEngine:
    """Built without a GPU, so it can only be saved."""

    plan: Any
    layout: EngineLayout
    weights: dict[str, Any]

    def saved(self) -> tuple[dict[str, Any], dict[str, Any]]:
        weights = {name: to_bytes(tensor) for name, tensor in self.weights.items()}
        return msgspec.to_builtins(self.layout), {"engine": memoryview(self.plan), **weights}


class TensorRTBackend(Backend):
    def __init__(self, options: TensorRTOptions) -> None:
        self.options, self.library = options, find_library(options.library)

    def refusal(self, graph: Graph, node: Node) -> str | None:
        return refusal(graph, node, self.library)

    def build(self, region: Region, target: Target) -> Any:
        if not target.options.refittable:
            return self._build(region, target, refittable=False)
        try:
            return self._build(region, target, refittable=True)
        except BuildError as error:  # Some layers take only constants, as quantisation does for its scales.
            reason = str(error)
        step = self._build(region, target, refittable=False)
        step.layout = replace(step.layout, packing={**(step.layout.packing or {}), "refusal": reason})
        return step

    def parse(self, path: Path, signature: Signature, target: Target, tf32: bool) -> EngineStep:
        """A whole ONNX file, through TensorRT's own parser."""
        plan, layout = parse_plan(path, signature, self.library, self.options, target.device, target.events, tf32)
        return self._load(partial(EngineStep, self.library, plan, layout), plan, target)

    def restore(self, saved: Saved, target: Target) -> EngineStep:
        load = partial(EngineStep.restored, self.library, saved.settings, saved.buffers)
        return self._load(load, saved.buffers["engine"], target)

    def _build(self, region: Region, target: Target, refittable: bool) -> EngineStep | UnloadedEngine:
        weights: dict[str, Any] = {}
        settings = self.library, self.options, target.device, target.events
        plan, layout = build_plan(region, *settings, outside=weights, refittable=refittable)
        if target.device.type == "cpu":
            return UnloadedEngine(plan, layout, weights)
        return self._load(partial(EngineStep, self.library, plan, layout, weights=weights), plan, target)

    def _load(self, load: Callable[..., EngineStep], plan: Any, target: Target) -> EngineStep:
        with target.events.stage("load engine"):
            return interruptible(partial(load, target.arrays, self.options.timing_cache), target.device, plan)
