"""Finds the large ops that cuBLAS or cuDNN runs faster than a template, so that another plan can leave them out."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.fused.lowering import Lowering
from kilnrt.backends.fused.stopwatch import Stopwatch, drawn
from kilnrt.backends.fused.support import LIBRARY_WINS
from kilnrt.core.signature import Sizes
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import apply, aten, is_op
from kilnrt.ir.origins import where
from kilnrt.runtime.kernels import KernelStep

log = logging.getLogger("kilnrt.fused")

# A library leaves the epilogue to another kernel, and its launches do not overlap. So it must win clearly.
_MARGIN, _LOST_MS = 1.05, 0.005
_SHORTEST_REGION_MS = 0.1


def has_library_ops(graph: Graph) -> bool:
    return any(node.meta.get(LIBRARY_WINS) for node in graph.fx.nodes)


def compare_with_libraries(lowering: Lowering, step: KernelStep, stopwatch: Stopwatch) -> None:
    """Marks the nodes. A kernel's time is what launching it twice adds to the region."""
    graph = lowering.region.graph
    for number, family in enumerate(lowering.families):
        node, launches = family.tasks[0].node, step.layout.launches[lowering.surroundings(family)]
        if family.tasks[0].kind not in ("product", "attention") or LIBRARY_WINS in node.meta:
            continue
        doubled = tuple(launch for launch in launches for _ in range(1 + (launch.binary == number)))
        layouts = [replace(step.layout, launches=chosen) for chosen in (launches, doubled)]
        plain_ms, twice_ms = stopwatch.times(
            [KernelStep(it, step.binaries, step.constants, step.arrays) for it in layouts]
        )
        if plain_ms < _SHORTEST_REGION_MS:
            return
        ours, wins = (twice_ms - plain_ms) / (len(doubled) - len(launches)), False
        if ours > 4 * _LOST_MS:
            theirs = stopwatch.times([_Repeated(graph, node, stopwatch.device)])[0] / _Repeated.TIMES
            log.debug("%s: %.4f ms, and %.4f ms in PyTorch", where(node), ours, theirs)
            wins = theirs * _MARGIN + _LOST_MS < ours
        for task in family.tasks:
            task.node.meta[LIBRARY_WINS] = wins


class _Repeated:
    """One op in PyTorch, on operands of its own."""

    TIMES = 4

    def __init__(self, graph: Graph, node: Node, device: torch.device) -> None:
        self._node = node
        self._operands = dict(zip(node.all_input_nodes, drawn(graph, node.all_input_nodes, device), strict=True))
        for source, tensor in self._operands.items():
            if is_op(node, aten.convolution.default) and tensor.ndim == 4:
                self._operands[source] = tensor.to(memory_format=torch.channels_last)

    def run(self, inputs: list[Any], sizes: Sizes) -> list[Any]:
        with torch.no_grad():
            for _ in range(self.TIMES):
                apply(self._node, self._operands.__getitem__)
        return []
