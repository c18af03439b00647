"""Replays a program from CUDA graphs, one for each set of sizes."""

from __future__ import annotations

import logging
from typing import Any

from kilnrt.core.errors import summary
from kilnrt.core.signature import Sizes
from kilnrt.runtime.arrays import Arrays
from kilnrt.runtime.cuda_graphs import CudaGraph
from kilnrt.runtime.program import Program

log = logging.getLogger("kilnrt")

_MAX_REMEMBERED_SIZES = 4096


class Replayer:
    """Sizes get a graph when they come a second time, until there are `limit`. Others are launched directly.

    No graph is ever evicted: traffic with many sizes would spend its time capturing.
    """

    def __init__(self, program: Program, arrays: Arrays, limit: int) -> None:
        self.program, self.arrays, self.limit = program, arrays, limit
        self.graphs: dict[Sizes, CudaGraph] = {}
        self.failure: str | None = None
        self.policy = "repeated"  # Or "always", or "never".
        self._seen: set[Sizes] = set()

    def run(self, inputs: list[Any], sizes: Sizes) -> list[Any]:
        """The results belong to the caller."""
        graph = self.graphs.get(sizes) or self._capture(inputs, sizes)
        if graph is None:
            results = self.arrays.clones(self.program.run(inputs, sizes))
            if self.policy == "repeated" and len(self._seen) < _MAX_REMEMBERED_SIZES:
                self._seen.add(sizes)  # Only now: sizes that a step refuses would end all capturing.
            return results
        graph.launch(inputs, stream := self.arrays.stream())
        return graph.results(stream)

    def _capture(self, inputs: list[Any], sizes: Sizes) -> CudaGraph | None:
        if self.policy == "never" or len(self.graphs) >= self.limit:
            return None
        if self.policy == "repeated" and (self.failure or sizes not in self._seen):
            return None
        try:
            for instruction in self.program.instructions:
                instruction.step.reserve(sizes)
            self.graphs[sizes] = CudaGraph(self.program, self.arrays, inputs, sizes)
        except Exception as error:  # A fault in the program itself shows again in the direct launch.
            self.failure = summary(error)
            log.info("CUDA graph capture failed, so the steps are launched directly: %s", self.failure)
        return self.graphs.get(sizes)
