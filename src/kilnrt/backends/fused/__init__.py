"""The fused back end: generated Triton kernels for products, attention and what lies between them."""

from __future__ import annotations

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.base import Backend, Saved, Target
from kilnrt.backends.fused import support
from kilnrt.backends.fused.enlarging import rewrite_enlargements
from kilnrt.backends.fused.kernels.tiles import Gpu
from kilnrt.backends.fused.lowering import Lowering
from kilnrt.backends.fused.packing import pack_narrow_convolutions
from kilnrt.backends.fused.tuning import Tuner
from kilnrt.core.errors import BuildError
from kilnrt.ir.graph import Graph
from kilnrt.ir.quantization import QUANTIZE
from kilnrt.ir.region import Region
from kilnrt.passes.constants import fold_constants
from kilnrt.runtime.kernels import KernelStep

_OLDEST_CAPABILITY = 80


class FusedBackend(Backend):
    def prepare(self, graph: Graph) -> None:
        fold_constants(graph, also=[QUANTIZE])  # A product finds a weight's format and scales in its recipe.
        rewrite_enlargements(graph)
        pack_narrow_convolutions(graph)
        fold_constants(graph)
        graph.prune()

    def refusal(self, graph: Graph, node: Node) -> str | None:
        return support.refusal(graph, node)

    def build(self, region: Region, target: Target) -> KernelStep:
        if not find_spec("triton"):
            raise BuildError("Triton is not installed. It comes with the CUDA builds of torch.")
        properties: Any = torch.cuda.get_device_properties(target.device.gpu_id)
        capability = properties.major * 10 + properties.minor
        if capability < _OLDEST_CAPABILITY:
            raise BuildError("The fused kernels need an Ampere GPU or a later one.")
        gpu = Gpu(capability, properties.multi_processor_count, properties.shared_memory_per_block_optin)
        step = Tuner(lowering := Lowering(region, gpu), target).tuned_step()
        step.layout = replace(step.layout, packing=lowering.schedule.packing.saved())
        return step

    def restore(self, saved: Saved, target: Target) -> KernelStep:
        return KernelStep.restore(saved.settings, saved.buffers, target.arrays)
