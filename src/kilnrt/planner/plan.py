"""Builds one plan: a back end takes what it can, and PyTorch runs the rest."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from kilnrt.backends.base import Backend, Target
from kilnrt.backends.fused import FusedBackend
from kilnrt.backends.pytorch import TorchBackend
from kilnrt.backends.tensorrt import TensorRTBackend
from kilnrt.core.errors import BuildError
from kilnrt.core.options import Options
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import op_name
from kilnrt.ir.origins import where
from kilnrt.ir.region import Region
from kilnrt.planner.partition import Partition, partition
from kilnrt.reports.report import Refusal
from kilnrt.runtime.executor import Executor
from kilnrt.runtime.program import Instruction, Program, Step


@dataclass
class Plan:
    partition: Partition
    executor: Executor


def backend_named(name: str, options: Options) -> Backend:
    if name == "tensorrt":
        return TensorRTBackend(options.tensorrt)
    return FusedBackend() if name == "fused" else TorchBackend(compiled=name == "inductor")


def split(graph: Graph, name: str, options: Options) -> Partition:
    return partition(graph, name, backend_named(name, options), options)


def build_plan(parts: Partition, target: Target) -> Plan:
    slots: dict[Any, int] = {}
    numbers = itertools.count()

    def assign(items: list[Any]) -> tuple[int, ...]:
        assigned = tuple(next(numbers) for _ in items)
        slots.update(zip(items, assigned, strict=True))
        return assigned

    inputs, instructions = assign(parts.graph.inputs), []
    for region in parts.regions:
        step = _build_step(region, parts, target)
        reads = tuple(slots[node] for node in region.inputs)
        instructions.append(Instruction(region.backend, step, reads, assign(region.outputs), region.capturable))
    program = Program(inputs, instructions, [slots[item] for item in parts.graph.outputs])
    return Plan(parts, Executor(program, target.arrays, target.options.cuda_graphs))


def _build_step(region: Region, parts: Partition, target: Target) -> Step:
    """A region that TensorRT fails on goes to PyTorch, unless it is the whole model."""
    try:
        return backend_named(region.backend, target.options).build(region, target)
    except BuildError as error:
        if region.backend != "tensorrt" or not parts.refusals:
            raise
        first = region.nodes[0]
        reason = f"its block of {len(region.nodes)} nodes failed: {error}"
        parts.refusals.append(Refusal(region.backend, op_name(first), where(first), reason))
        region.backend = "eager"
        return _build_step(region, parts, target)
