"""Builds one plan: its back ends take what they can, in turn, and PyTorch runs the rest."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from kilnrt.backends.base import NO_TF32, Backend, Saved, Target
from kilnrt.backends.fused import FusedBackend
from kilnrt.backends.pytorch import TorchBackend
from kilnrt.backends.tensorrt import TensorRTBackend
from kilnrt.backends.torch_arrays import TorchArrays
from kilnrt.core.errors import BuildError, summary
from kilnrt.core.options import Options
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import tensors
from kilnrt.ir.region import Region
from kilnrt.planner.measured import measured_dims
from kilnrt.planner.partition import Partition, partition
from kilnrt.runtime.executor import Executor
from kilnrt.runtime.measured import MeasuredStep
from kilnrt.runtime.program import Instruction, Program, Step


@dataclass
class Plan:
    """The program has one instruction for each region."""

    partition: Partition
    executor: Executor


class RegionFailed(BuildError):
    """`built` keeps the steps before it alive, so that a repaired plan need not build them again."""

    def __init__(self, message: str, region: Region, built: list[Instruction]) -> None:
        super().__init__(message)
        self.region, self.built = region, built


def backend_named(name: str, options: Options) -> Backend:
    if name == "tensorrt":
        return TensorRTBackend(options.tensorrt)
    return FusedBackend() if name == "fused" else TorchBackend(compiled=name == "inductor")


def backends_in(plan: str, options: Options) -> dict[str, Backend]:
    """A plan is named after its back ends, as in "tensorrt" or "fused+tensorrt"."""
    return {name: backend_named(name, options) for name in plan.removesuffix("+eager").split("+")}


def split(graph: Graph, plan: str, options: Options) -> Partition:
    return partition(graph, backends_in(plan, options), options)


def build_plan(parts: Partition, target: Target) -> Plan:
    slots: dict[Any, int] = {}
    numbers = itertools.count()

    def assign(items: list[Any]) -> tuple[int, ...]:
        assigned = tuple(next(numbers) for _ in items)
        slots.update(zip(items, assigned, strict=True))
        return assigned

    inputs = assign(parts.graph.inputs)
    instructions: list[Instruction] = []
    for region in parts.regions:
        try:
            step = build_step(region, target)
        except Exception as error:
            raise RegionFailed(summary(error), region, instructions) from error
        read = tuple(slots[node] for node in reads(region))
        instructions.append(Instruction(region.backend, step, read, assign(region.outputs), region.capturable))
    return Plan(parts, executor_for(Program(inputs, instructions, [slots[o] for o in parts.graph.outputs]), target))


def executor_for(program: Program, target: Target) -> Executor:
    """Each has its own pool of memory for CUDA graphs, which goes when it does."""
    return Executor(program, TorchArrays(target.arrays.device), target.options.cuda_graphs)


def reads(region: Region) -> list[Node]:
    """What a region's step takes."""
    return [*region.inputs, *measured_dims(region)]


def build_step(region: Region, target: Target) -> Step:
    if region.backend == "eager":
        return TorchBackend(compiled=False).build(region, target)
    graph = region.graph
    types = [(t.dtype, *map(graph.expr, t.shape)) for node in region.inputs for t in tensors(node)]
    exact = any(NO_TF32 in node.meta for node in region.nodes)
    key = region.backend, str(region.extract()), str(types), graph.signature.dims, exact
    if (step := target.steps.get(key)) is None:
        step = backend_named(region.backend, target.options).build(region, target)
        if count := len(measured_dims(region)):
            fallback = TorchBackend(compiled=False).build(region, target)
            step = MeasuredStep(step, fallback, [(dim.min, dim.max) for dim in graph.signature.dims[-count:]])
        target.steps[key] = step
    return step


def restore_step(backend: str, saved: Saved, target: Target) -> Step:
    if "fallback" not in saved.settings:
        return backend_named(backend, target.options).restore(saved, target)
    step, fallback = (
        restore_step(name, replace(saved, settings=saved.settings[key]), target)
        for name, key in ((backend, "step"), ("eager", "fallback"))
    )
    return MeasuredStep(step, fallback, saved.settings["ranges"])
