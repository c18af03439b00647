"""A step with dims that earlier steps measured, such as the length of a `nonzero`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kilnrt.core.signature import Sizes
from kilnrt.runtime.program import Step


class MeasuredStep:
    """Its last inputs are the measured sizes. `step` was built for `ranges`, and `fallback` takes any others.

    It gets no CUDA graph: such sizes seldom come twice.
    """

    def __init__(self, step: Step, fallback: Step, ranges: Sequence[Sequence[int]]) -> None:
        self.step, self.fallback, self.ranges = step, fallback, ranges

    def select(self, inputs: list[Any], sizes: Sizes) -> tuple[Step, list[Any], Sizes]:
        """The step that serves a call, with its own inputs and sizes."""
        count = len(inputs) - len(self.ranges)
        measured = inputs[count:]
        fits = all(low <= size <= high for size, (low, high) in zip(measured, self.ranges, strict=True))
        return self.step if fits else self.fallback, inputs[:count], (*sizes, *measured)

    def run(self, inputs: list[Any], sizes: Sizes) -> list[Any]:
        step, inputs, sizes = self.select(inputs, sizes)
        return step.run(inputs, sizes)

    def reserve(self, sizes: Sizes) -> None:
        pass

    def twin(self) -> MeasuredStep:
        return MeasuredStep(self.step.twin(), self.fallback.twin(), self.ranges)

    def saved(self) -> tuple[dict[str, Any], dict[str, Any]]:
        settings, buffers = self.step.saved()
        return {"ranges": self.ranges, "step": settings, "fallback": self.fallback.saved()[0]}, buffers
