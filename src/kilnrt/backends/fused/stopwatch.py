"""Times versions of one region on the GPU alone, without the host's share of a call."""

from __future__ import annotations

import random
from collections.abc import Sequence

import torch
from cuda.bindings import driver
from torch.fx import Node

from kilnrt.backends.fused.views import usual_count
from kilnrt.backends.torch_arrays import TorchArrays
from kilnrt.core.cuda import checked
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import value
from kilnrt.ir.region import Region
from kilnrt.runtime.cuda_graphs import CudaGraph
from kilnrt.runtime.program import Runnable

_REPLAYS, _ATTEMPTS, _AGREEMENT = 5, 4, 1.02


def drawn(graph: Graph, nodes: Sequence[Node], device: torch.device) -> list[torch.Tensor]:
    """Values at the usual sizes. Not zeros, on which a GPU draws less power and runs faster than on real data."""
    generator, made = torch.Generator(device).manual_seed(0), []
    for node in nodes:
        shape = [usual_count(graph, [size]) for size in graph.shape(node)]
        noise = torch.randn(shape, device=device, generator=generator)
        made.append((noise if value(node).is_floating_point() else noise.abs() * 100).to(value(node).dtype))
    return made


class Stopwatch:
    def __init__(self, region: Region, device: torch.device) -> None:
        self.device, self._arrays = device, TorchArrays(device)
        self._inputs, self._usual = drawn(region.graph, region.inputs, device), region.graph.signature.corner("opt")

    def times(self, steps: Sequence[Runnable]) -> list[float]:
        """The best of several replays each, since other work on the GPU only ever adds time.

        They take turns in changing order, until each one's two best replays agree.
        """
        arrays = self._arrays
        graphs = [CudaGraph(step, arrays, self._inputs, self._usual) for step in steps]
        times: list[list[float]] = [[] for _ in graphs]
        indices, shuffler = list(range(len(graphs))), random.Random(0)
        for _ in range(_ATTEMPTS):
            # A graph's first launch uploads it. These launches also keep the GPU ahead of the host.
            order = indices + [index for _ in range(_REPLAYS) for index in shuffler.sample(indices, len(indices))]
            marks = [torch.cuda.Event(enable_timing=True) for _ in order]
            for index, mark in zip(order, marks, strict=True):
                checked(driver.cuGraphLaunch(graphs[index].executable, arrays.stream()))
                mark.record()
            marks[-1].synchronize()
            for turn in range(len(indices), len(order)):
                times[order[turn]].append(marks[turn - 1].elapsed_time(marks[turn]))
            if all(second <= best * _AGREEMENT for best, second, *_ in map(sorted, times)):
                break
        return list(map(min, times))
