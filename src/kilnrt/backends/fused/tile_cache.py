"""Remembers tuned tiles, for the other regions of a plan and, on disk, for later compilations."""

from __future__ import annotations

from importlib.metadata import version

from kilnrt.backends.base import Target
from kilnrt.backends.fused.kernels.tiles import Tile
from kilnrt.backends.fused.lowering import Family, Lowering
from kilnrt.backends.fused.views import usual_count
from kilnrt.core.store import Store, digest


class TileCache:
    """An entry can only choose among the candidates. One that is damaged or cannot be written costs just time."""

    def __init__(self, lowering: Lowering, target: Target) -> None:
        self._lowering, self._known, self._store = lowering, target.shared, Store.of(target.options.cache)
        self._platform = target.device.record().name, version("triton")

    def recall(self, family: Family) -> Tile | None:
        key = self._key(family)
        if key not in self._known and (stored := self._store.read("tiles", key)):
            return next((tile for tile in family.tiles if repr(tile) == stored[0]), None)
        return self._known.get(key)

    def remember(self, family: Family, tile: Tile) -> None:
        self._known[key := self._key(family)] = tile
        self._store.write("tiles", key, repr(tile))

    def _key(self, family: Family) -> str:
        kernel, graph = self._lowering.kernel(family, family.tiles[0]), self._lowering.region.graph
        usual = [usual_count(graph, [size]) for size in (*kernel.sizes, kernel.blocks)]
        parts = self._platform, kernel.source, kernel.signature, usual, family.tiles
        return digest(repr(parts))
