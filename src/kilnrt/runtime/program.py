"""A program: steps that read and write numbered slots."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from kilnrt.core.signature import Sizes


class Runnable(Protocol):
    def run(self, inputs: list[Any], sizes: Sizes) -> list[Any]:
        """Never writes to its inputs. A result may be a view of an input or of a weight."""


class Step(Runnable, Protocol):
    def reserve(self, sizes: Sizes) -> None:
        """A CUDA graph is about to capture these sizes: from now on, other sizes must not disturb them."""

    def twin(self) -> Step:
        """A step that shares this one's weights and can run at the same time."""

    def saved(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Plain settings, and buffers by name, from which its back end restores the step."""


@dataclass(frozen=True)
class Instruction:
    backend: str
    step: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    capturable: bool


class Program:
    def __init__(self, inputs: Sequence[int], instructions: Sequence[Instruction], outputs: Sequence[int]) -> None:
        self.inputs, self.instructions, self.outputs = tuple(inputs), tuple(instructions), tuple(outputs)
        last_use = {slot: index for index, i in enumerate(instructions) for slot in (*i.outputs, *i.inputs)}
        self._dead_after: list[list[int]] = [[] for _ in instructions]
        for slot in last_use.keys() - set(outputs):
            self._dead_after[last_use[slot]].append(slot)

    def run(self, inputs: list[Any], sizes: Sizes) -> list[Any]:
        slots = dict(zip(self.inputs, inputs, strict=True))
        for instruction, dead in zip(self.instructions, self._dead_after, strict=True):
            results = instruction.step.run([slots[slot] for slot in instruction.inputs], sizes)
            slots.update(zip(instruction.outputs, results, strict=True))
            for slot in dead:
                del slots[slot]
        return [slots[slot] for slot in self.outputs]

    def twin(self) -> Program:
        twins = {id(instruction.step): instruction.step.twin() for instruction in self.instructions}
        return Program(self.inputs, [replace(i, step=twins[id(i.step)]) for i in self.instructions], self.outputs)

    def part(self, start: int, stop: int) -> Program:
        """The instructions from `start` to `stop`, as a program of their own."""
        inside, after = self.instructions[start:stop], self.instructions[stop:]
        made = {slot for instruction in inside for slot in instruction.outputs}
        read = {slot for instruction in inside for slot in instruction.inputs}
        needed = {slot for instruction in after for slot in instruction.inputs}.union(self.outputs)
        return Program(sorted(read - made), inside, sorted(made & needed))
