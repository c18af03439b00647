"""Chooses each family's tile by the time of the whole region, since neighbouring kernels overlap."""

from __future__ import annotations

import logging
import time
from dataclasses import replace

from kilnrt.backends.base import Target
from kilnrt.backends.fused.compiler import compile_all
from kilnrt.backends.fused.kernels.tiles import Tile
from kilnrt.backends.fused.libraries import compare_with_libraries
from kilnrt.backends.fused.lowering import Family, Lowering
from kilnrt.backends.fused.stopwatch import Stopwatch
from kilnrt.backends.fused.tile_cache import TileCache
from kilnrt.core.errors import BuildError
from kilnrt.core.store import Store
from kilnrt.ir.origins import where
from kilnrt.runtime.kernels import Binary, KernelStep

log = logging.getLogger("kilnrt.fused")

# A block that fits beside its neighbours starts sooner, so one family's best tile depends on the others'.
_RUNNERS_UP = 4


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
        open_families = sorted((f for f in families if len(options[f]) > 1), key=lambda family: -len(family.tasks))
        stopwatch = Stopwatch(self._lowering.region, self._target.arrays.device)
        with events.stage("tune kernels", 2 * len(open_families)) as advance:
            for done, family in enumerate(open_families * 2, 1):
                if time.perf_counter() > self._target.deadline:
                    break
                part = self._lowering.surroundings(family)
                times = stopwatch.times([self._step(choice | {family: tile}, part) for tile in options[family]])
                ranked = sorted(zip(times, options[family], strict=True), key=lambda pair: pair[0])
                log.debug("%s x%d: %s", where(family.tasks[0].node), len(family.tasks), ranked)
                choice[family], options[family] = ranked[0][1], [tile for _, tile in ranked[:_RUNNERS_UP]]
                self._cache.remember(family, choice[family])
                advance(done)
            step = self._step(choice)
            if "eager" in self._target.options.backends and time.perf_counter() < self._target.deadline:
                compare_with_libraries(self._lowering, step, stopwatch)
        return step

    def _compile(self, wanted: dict[Family, list[Tile]]) -> dict[Family, list[Tile]]:
        """The tiles that compile and fit the GPU."""
        lowering, gpu = self._lowering, self._lowering.gpu
        pairs = [(family, tile) for family, tiles in wanted.items() for tile in tiles]
        known = self._target.shared
        keys = {(family, tile): lowering.kernel(family, replace(tile, alone=False)).identity for family, tile in pairs}
        new = [kernel for kernel in dict.fromkeys(keys.values()) if kernel not in known]
        with self._target.events.stage("compile kernels", len(new)) as advance:
            binaries = compile_all(new, gpu.capability or 0, advance, Store.of(self._target.options.cache))
            known.update(zip(new, binaries, strict=True))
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

    def _step(self, choice: dict[Family, Tile], part: slice = slice(None)) -> KernelStep:
        binaries = [self._binaries[family, choice[family]] for family in self._lowering.families]
        return KernelStep(self._lowering.assemble(choice, part), binaries, self._constants, self._target.arrays)
