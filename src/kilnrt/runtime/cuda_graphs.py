"""Replays a program from CUDA graphs, one for each set of sizes.

The driver is used directly. `torch.cuda.graph` synchronises the device and marks the shared random
generator as capturing, and both break other threads' work.
"""

from __future__ import annotations

import logging
import weakref
from typing import Any

from cuda.bindings import driver

from kilnrt.core.cuda import checked
from kilnrt.core.errors import summary
from kilnrt.core.signature import Sizes
from kilnrt.runtime.arrays import Arrays
from kilnrt.runtime.program import Program, Runnable

log = logging.getLogger("kilnrt")

_MAX_REMEMBERED_SIZES = 4096


class CudaGraph:
    """One capture, with the buffers that it reads and writes."""

    def __init__(self, program: Runnable, arrays: Arrays, inputs: list[Any], sizes: Sizes) -> None:
        self.inputs = arrays.buffers(inputs)
        with arrays.capturing() as stream:
            program.run(self.inputs, sizes)  # Libraries compile and allocate on their first run.
            checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                self.outputs = program.run(self.inputs, sizes)
            finally:
                status, graph = driver.cuStreamEndCapture(stream)
        try:
            self.executable = checked(driver.cuGraphInstantiate(checked((status, graph)), 0))
        finally:
            driver.cuGraphDestroy(graph)
        weakref.finalize(self, driver.cuGraphExecDestroy, self.executable).atexit = False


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
        arrays = self.arrays
        graph = self.graphs.get(sizes) or self._capture(inputs, sizes)
        if graph is None:
            return arrays.clones(self.program.run(inputs, sizes))
        arrays.copy(graph.inputs, inputs)
        checked(driver.cuGraphLaunch(graph.executable, arrays.stream()))
        return arrays.clones(graph.outputs)

    def _capture(self, inputs: list[Any], sizes: Sizes) -> CudaGraph | None:
        if self.policy == "never" or len(self.graphs) >= self.limit:
            return None
        if self.policy == "repeated" and (self.failure or sizes not in self._seen):
            if len(self._seen) < _MAX_REMEMBERED_SIZES:
                self._seen.add(sizes)
            return None
        try:
            for instruction in self.program.instructions:
                instruction.step.reserve(sizes)
            self.graphs[sizes] = CudaGraph(self.program, self.arrays, inputs, sizes)
        except Exception as error:  # A fault in the program itself shows again in the direct launch.
            self.failure = summary(error)
            log.info("CUDA graph capture failed, so the steps are launched directly: %s", self.failure)
        return self.graphs.get(sizes)
