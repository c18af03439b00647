"""Captures a program into a CUDA graph.

The driver is used directly. `torch.cuda.graph` synchronises the device and marks the shared random
generator as capturing, and both break other threads' work.
"""

from __future__ import annotations

import weakref
from typing import Any

from cuda.bindings import driver

from kilnrt.core.cuda import checked
from kilnrt.core.signature import Sizes
from kilnrt.runtime.arrays import Arrays
from kilnrt.runtime.program import Runnable


class CudaGraph:
    """One capture, with the buffers that it reads and writes."""

    def __init__(self, program: Runnable, arrays: Arrays, inputs: list[Any], sizes: Sizes) -> None:
        self.arrays, self.inputs = arrays, arrays.buffers(inputs)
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

    def replay(self, inputs: list[Any]) -> list[Any]:
        """The results belong to the caller."""
        self.arrays.copy(self.inputs, inputs)
        checked(driver.cuGraphLaunch(self.executable, self.arrays.stream()))
        return self.arrays.clones(self.outputs)
