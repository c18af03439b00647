"""Writes new weights over a program's own. They keep their addresses, so captured graphs see them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kilnrt.backends.pytorch import TorchStep
from kilnrt.compiled.refitting.deriving import Values
from kilnrt.ir import serialize
from kilnrt.ir.nodes import ancestors, apply, descendants, is_weight
from kilnrt.runtime.engine import EngineStep
from kilnrt.runtime.measured import MeasuredStep
from kilnrt.runtime.program import Program

PARSED = "TensorRT's own parser built its engine"


@dataclass(frozen=True)
class Write:
    apply: Callable[[], Any]
    undo: Callable[[], Any]


def obstacle(program: Program, values: Values, refittable: bool) -> str | None:
    """Why the program must be built again, if it must."""
    for step in _steps(program):
        if isinstance(step, TorchStep):
            continue
        packing = step.layout.packing
        if packing is None:
            return PARSED
        read = {record["weight"] for record in packing["nodes"] if "weight" in record}.union(packing["fixed"])
        # Only of kept weights is it known whether they change.
        if read <= values.old.keys() and not any(map(values.differs, packing["fixed"])):
            continue
        if "refusal" in packing:
            return f"its engine could not be made refittable ({packing['refusal']})"
        if isinstance(step, EngineStep) and not refittable:
            return "its engine was built without refittable=True"
        return f"{'an engine' if isinstance(step, EngineStep) else 'a kernel'} was built around a weight's old value"
    return None


def writes(program: Program, values: Values, on_host: Mapping[str, Tensor]) -> list[Write]:
    """Computes all that is to be written, and changes nothing yet. `on_host` has copies of the new weights."""
    found: list[Write] = []
    shared: dict[int, Write] = {}
    for step in _steps(program):
        if not isinstance(step, TorchStep):
            found += _packed_writes(step, values)
            continue
        for name, weight in step.module.named_parameters(recurse=False):
            if name in values.new and weight.is_cpu:  # It is the stored weight itself, which others may share.
                bind = partial(setattr, step.module, name)
                found.append(Write(partial(bind, nn.Parameter(on_host[name], False)), partial(bind, weight)))
            elif name in values.new and id(weight) not in shared:
                shared[id(weight)] = _copying(weight, values[name])
    return [*found, *shared.values()]


def _packed_writes(step: Any, values: Values) -> Iterator[Write]:
    slots = Slots(step.layout.packing, values.device)
    for name in slots.reading(values.new):
        data = _bytes(slots.compute(name, values))
        memory = _bytes(step.weights[name]) if isinstance(step, EngineStep) else step.constants[int(name) :]
        yield _copying(memory[: len(data)], data)


class Slots:
    """What `Packing.saved` gave."""

    def __init__(self, packing: Mapping[str, Any], device: torch.device) -> None:
        self._graph = serialize.decode(packing["nodes"], device)
        nodes = list(self._graph.nodes)
        self.nodes = {name: nodes[number] for name, number in packing["slots"].items()}

    def reading(self, weights: Collection[str]) -> list[str]:
        reached = descendants(self._graph.nodes, lambda node: is_weight(node) and node.target in weights)
        return [name for name, node in self.nodes.items() if node in reached]

    def compute(self, name: str, weights: Values) -> Tensor:
        results: dict[Any, Tensor] = {}
        for node in ancestors([self.nodes[name]]):
            results[node] = weights[str(node.target)] if is_weight(node) else apply(node, results.__getitem__)
        return results[self.nodes[name]]


def _steps(program: Program) -> list[Any]:
    """Equal regions may share a step."""
    outer = (instruction.step for instruction in program.instructions)
    inner = (s for step in outer for s in ((step.step, step.fallback) if isinstance(step, MeasuredStep) else [step]))
    return list({id(step): step for step in inner}.values())


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).contiguous().view(torch.uint8)


def _copying(memory: Tensor, new: Tensor) -> Write:
    @torch.inference_mode()  # The memory may have been allocated in that mode, and then is writable only there.
    def write(tensor: Tensor) -> None:
        memory.copy_(tensor)

    return Write(partial(write, new), partial(write, memory.clone()))
