"""Chooses each family's tile by the time of the whole region, since neighbouring kernels overlap."""

from __future__ import annotations

import logging
import random
import time
from dataclasses import replace

import torch
from cuda.bindings import driver

from kilnrt.backends.base import Target
from kilnrt.backends.fused.compiler import compile_all
from kilnrt.backends.fused.kernels.tiles import Tile
from kilnrt.backends.fused.lowering import Family, Lowering
from kilnrt.backends.fused.tile_cache import TileCache
from kilnrt.backends.fused.views import usual_count
from kilnrt.backends.torch_arrays import TorchArrays
from kilnrt.core.cuda import checked
from kilnrt.core.errors import BuildError
from kilnrt.ir.nodes import value
from kilnrt.ir.origins import where
from kilnrt.runtime.cuda_graphs import CudaGraph
from kilnrt.runtime.kernels import Binary, KernelStep

log = logging.getLogger("kilnrt.fused")

_REPLAYS, _ATTEMPTS, _AGREEMENT = 5, 4, 1.02


class Tuner:
    def __init__(self, lowering: Lowering, target: Target) -> None:
        self._lowering, self._target = lowering, target
        self._binaries: dict[tuple[Family, Tile], Binary] = {}
        self._cache = TileCache(lowering, target)
        self._constants = lowering.pack_constants(target.arrays.device)

    def tuned_step(self) -> KernelStep:
        families, events = self._lowering.families, self._target.events
        known = {family: self._cache.recall(family) for family in families}
        hurried = time.perf_counter() > self._target.deadline
        options = self._compile(
            {f: [tile] if (tile := known[f]) else f.tiles[: 2 if hurried else None] for f in families}
        )
        choice = {family: tiles[0] for family, tiles in options.items()}
        open_families = [family for family in families if len(options[family]) > 1]
        inputs, arrays = self._inputs(), TorchArrays(self._target.arrays.device)
        with events.stage("tune kernels", len(open_families)) as advance:
            for done, family in enumerate(sorted(open_families, key=lambda family: -len(family.tasks))):
                if time.perf_counter() > self._target.deadline:
                    break
                times = self._time([self._step(choice | {family: tile}) for tile in options[family]], inputs, arrays)
                choice[family] = options[family][times.index(min(times))]
                log.debug(
                    "%s x%d: %s",
                    where(family.tasks[0].node),
                    len(family.tasks),
                    list(zip(options[family], times, strict=True)),
                )
                self._cache.remember(family, choice[family])
                advance(done + 1)
        return self._step(choice)

    def _compile(self, wanted: dict[Family, list[Tile]]) -> dict[Family, list[Tile]]:
        """The tiles that compile and fit the GPU."""
        lowering, gpu = self._lowering, self._lowering.gpu
        pairs = [(family, tile) for family, tiles in wanted.items() for tile in tiles]
        known = self._target.shared
        keys = {(family, tile): lowering.kernel(family, replace(tile, alone=False)).identity for family, tile in pairs}
        new = [kernel for kernel in dict.fromkeys(keys.values()) if kernel not in known]
        with self._target.events.stage("compile kernels", len(new)) as advance:
            known.update(zip(new, compile_all(new, gpu.capability or 0, advance), strict=True))
        results = {}
        for (family, tile), key in keys.items():
            binary = known[key]
            if tile.alone and isinstance(binary, Binary):
                binary = replace(binary, shared_bytes=max(binary.shared_bytes, gpu.shared_bytes // 2 + 1024))
            results[family, tile] = binary
        self._binaries = {
            pair: b for pair, b in results.items() if isinstance(b, Binary) and b.shared_bytes <= gpu.shared_bytes
        }
        usable = {
            family: [tile for tile in tiles if (family, tile) in self._binaries] for family, tiles in wanted.items()
        }
        for family, tiles in usable.items():
            if not tiles:
                failure = results[family, wanted[family][0]]
                reason = failure if isinstance(failure, str) else "it needs more shared memory than the GPU has"
                raise BuildError(f"The kernel for {where(family.tasks[0].node)} does not compile: {reason}")
        return usable

    def _step(self, choice: dict[Family, Tile]) -> KernelStep:
        binaries = [self._binaries[family, choice[family]] for family in self._lowering.families]
        return KernelStep(self._lowering.assemble(choice), binaries, self._constants, self._target.arrays)

    def _inputs(self) -> list[torch.Tensor]:
        """Not zeros, on which a GPU draws less power and runs faster than it will on real data."""
        graph, device = self._lowering.region.graph, self._target.arrays.device
        generator = torch.Generator(device).manual_seed(0)
        made = []
        for node in self._lowering.region.inputs:
            shape = [usual_count(graph, [size]) for size in graph.shape(node)]
            drawn = torch.randn(shape, device=device, generator=generator)
            made.append((drawn if value(node).is_floating_point() else drawn.abs() * 100).to(value(node).dtype))
        return made

    def _time(self, steps: list[KernelStep], inputs: list[torch.Tensor], arrays: TorchArrays) -> list[float]:
        """The best of several replays each, since other work on the GPU only ever adds time.

        They take turns in changing order, until each one's two best replays agree.
        """
        usual = self._lowering.region.graph.signature.corner("opt")
        graphs = [CudaGraph(step, arrays, inputs, usual) for step in steps]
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
