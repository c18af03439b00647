"""When to offer another back end what the fused one leaves to PyTorch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from kilnrt.backends.base import Target
from kilnrt.backends.fused.libraries import has_library_ops
from kilnrt.core.signature import Sizes
from kilnrt.planner.plan import Plan, executor_for
from kilnrt.runtime.executor import Executor
from kilnrt.runtime.program import Program, Runnable

# The share of the best time that a mixed plan must be able to save, for its build to be worth the wait.
WORTHWHILE = {"fused+tensorrt": 0.05, "fused+inductor": 0.25}
# With more regions than this, the builds add up, and so do the borders.
MAX_REGIONS = 32


def can_help(backend: str, fused: Plan) -> bool:
    """A compiler can take what eager PyTorch runs, and PyTorch the ops in which tuning found its libraries faster."""
    parts = fused.partition
    if backend == "eager":
        return has_library_ops(parts.graph)
    leftovers = (region for region in parts.regions if region.backend == "eager" and region.capturable)
    return f"fused+{backend}" in WORTHWHILE and any(region.nodes for region in leftovers)


def without_leftovers(plan: Plan, target: Target) -> Executor:
    """The plan as if its eager parts were free, which no mixed plan can beat. It serves one input, for timing."""
    program = plan.executor.program
    instructions = [
        replace(i, step=_Remembered(i.step)) if i.backend == "eager" and i.capturable else i
        for i in program.instructions
    ]
    return executor_for(Program(program.inputs, instructions, program.outputs), target)


@dataclass
class _Remembered:
    step: Runnable
    results: list[Any] | None = None

    def run(self, inputs: list[Any], sizes: Sizes) -> list[Any]:
        if self.results is None:
            self.results = self.step.run(inputs, sizes)
        return self.results

    def reserve(self, sizes: Sizes) -> None:
        pass
