"""The TensorRT back end: one strongly typed path for `tensorrt` 10 and 11 and for `tensorrt_rtx`."""

from __future__ import annotations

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
from kilnrt.core.options import TensorRTOptions
from kilnrt.core.signature import Signature
from kilnrt.ir.graph import Graph
from kilnrt.ir.region import Region
from kilnrt.runtime.engine import EngineLayout, EngineStep
from kilnrt.runtime.tensorrt_library import find_library


class TensorRTBackend(Backend):
    def __init__(self, options: TensorRTOptions) -> None:
        self.options, self.library = options, find_library(options.library)

    def refusal(self, graph: Graph, node: Node) -> str | None:
        return refusal(graph, node, self.library)

    def build(self, region: Region, target: Target) -> EngineStep:
        weights: dict[str, Any] = {}
        plan, layout = build_plan(region, self.library, self.options, target.device, target.events, outside=weights)
        return self._load(plan, layout, target, b"", weights)

    def parse(self, path: Path, signature: Signature, target: Target, tf32: bool) -> EngineStep:
        """A whole ONNX file, through TensorRT's own parser."""
        plan, layout = parse_plan(path, signature, self.library, self.options, target.device, target.events, tf32)
        return self._load(plan, layout, target, b"", {})

    def restore(self, saved: Saved, target: Target) -> EngineStep:
        layout = msgspec.convert(saved.settings, EngineLayout)
        buffers = dict(saved.buffers)
        plan, kernels = buffers.pop("engine"), buffers.pop("kernels", b"")
        weights = {name: target.arrays.from_bytes(data) for name, data in buffers.items()}
        return self._load(plan, layout, target, kernels, weights)

    def _load(self, plan: Any, layout: EngineLayout, target: Target, kernels: bytes, weights: Any) -> EngineStep:
        def load() -> EngineStep:
            return EngineStep(self.library, plan, layout, target.arrays, self.options.timing_cache, kernels, weights)

        with target.events.stage("load engine"):
            return interruptible(load, target.device, plan)
