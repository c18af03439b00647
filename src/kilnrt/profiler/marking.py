"""Runs a program's steps directly, with a labelled range around each part that can be told apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx

from kilnrt.backends.pytorch import TorchStep
from kilnrt.core.signature import Sizes
from kilnrt.profiler.parts import Outline, Part
from kilnrt.profiler.trace import Marker
from kilnrt.runtime.kernels import KernelStep
from kilnrt.runtime.measured import MeasuredStep
from kilnrt.runtime.program import Program


@dataclass(eq=False)
class MarkedStep:
    """It is its own range's label. TensorRT and Inductor have no ranges inside that."""

    step: Any
    outline: Outline
    marker: Marker

    def __post_init__(self) -> None:
        self._parts: dict[Any, Part] = {}
        if isinstance(self.step, KernelStep):
            self._parts = dict(enumerate(self.outline.part(launch.ops) for launch in self.step.layout.launches))
        elif isinstance(self.step, TorchStep) and not self.step.compiled:
            # Both end with the region's body and then its output.
            pairs = zip(reversed(self.step.module.graph.nodes), reversed(self.step.outline), strict=False)
            self._parts = {node: self.outline.part([op.name]) for node, op in pairs if op.kind != "data"}

    @cached_property
    def whole(self) -> Part:
        """For a step that cannot be looked into. With several products in it, no one module answers for its time."""
        ops = self.outline.ops
        return self.outline.part(ops if sum(bool(op.flops) for op in ops.values()) <= 1 else ())

    def __str__(self) -> str:
        return self.outline.backend

    def run(self, inputs: list[Any], sizes: Sizes) -> list[Any]:
        with self.marker.range(self):
            if not self._parts:
                return self.step.run(inputs, sizes)
            return (self._launch if isinstance(self.step, KernelStep) else self._interpret)(inputs, sizes)

    def _launch(self, inputs: list[Any], sizes: Sizes) -> list[Any]:
        with ExitStack() as current:

            def announce(number: int) -> None:
                current.close()
                current.enter_context(self.marker.range(self._parts[number]))

            return self.step.run(inputs, sizes, announce)

    def _interpret(self, inputs: list[Any], sizes: Sizes) -> list[Any]:
        parts, marker = self._parts, self.marker

        class Marking(fx.Interpreter):
            def run_node(self, n: fx.Node) -> Any:
                if n not in parts:
                    return super().run_node(n)
                with marker.range(parts[n]):
                    return super().run_node(n)

        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return list(Marking(self.step.module).run(*inputs, *sizes))


@dataclass
class _MarkedChoice:
    """Which step serves a call, and at what sizes, is known only once the earlier steps have run."""

    choice: MeasuredStep
    mark: Callable[[Any, Mapping[str, int]], MarkedStep]
    _marked: dict[Any, MarkedStep] = field(default_factory=dict)

    def run(self, inputs: list[Any], sizes: Sizes) -> list[Any]:
        step, inputs, sizes = self.choice.select(inputs, sizes)
        if step not in self._marked:
            names = getattr(getattr(self.choice.step, "layout", None), "dims", ())
            self._marked[step] = self.mark(step, dict(zip(names, sizes, strict=False)))
        return self._marked[step].run(inputs, sizes)


def marked(program: Program, dims: Mapping[str, int], marker: Marker) -> Program:
    def mark(backend: str, step: Any, measured: Mapping[str, int]) -> Any:
        if isinstance(step, MeasuredStep):
            return _MarkedChoice(step, partial(mark, backend))
        ops = getattr(getattr(step, "layout", step), "outline", ())
        backend = "eager" if isinstance(step, TorchStep) and not step.compiled else backend
        return MarkedStep(step, Outline(backend, ops, defaultdict(int, {**dims, **measured})), marker)

    instructions = [replace(i, step=mark(i.backend, i.step, {})) for i in program.instructions]
    return Program(program.inputs, instructions, program.outputs)
