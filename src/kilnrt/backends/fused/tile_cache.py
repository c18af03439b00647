"""Remembers tuned tiles, for the other regions of a plan and, on disk, for later compilations."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from importlib.metadata import version

from kilnrt.backends.base import Target
from kilnrt.backends.fused.kernels.tiles import Tile
from kilnrt.backends.fused.lowering import Family, Lowering
from kilnrt.backends.fused.views import usual_count
from kilnrt.core.errors import FileError
from kilnrt.core.files import atomic_write


class TileCache:
    """An entry can only choose among the candidates. One that is damaged or cannot be written costs just time."""

    def __init__(self, lowering: Lowering, target: Target) -> None:
        self._lowering, self._known, self._folder = lowering, target.shared, target.options.cache_folder
        self._platform = target.device.record().name, version("triton")

    def recall(self, family: Family) -> Tile | None:
        key = self._key(family)
        if key not in self._known and self._folder:
            with suppress(OSError, ValueError):
                stored = (self._folder / "tiles" / key).read_text()
                return next((tile for tile in family.tiles if repr(tile) == stored), None)
        return self._known.get(key)

    def remember(self, family: Family, tile: Tile) -> None:
        self._known[key := self._key(family)] = tile
        if self._folder:
            with suppress(FileError), atomic_write(self._folder / "tiles" / key) as file:
                file.write(repr(tile).encode())

    def _key(self, family: Family) -> str:
        kernel, graph = self._lowering.kernel(family, family.tiles[0]), self._lowering.region.graph
        usual = [usual_count(graph, [size]) for size in (*kernel.sizes, kernel.blocks)]
        parts = self._platform, kernel.source, kernel.signature, usual, family.tiles
        return hashlib.sha256(repr(parts).encode()).hexdigest()
