"""Captures a program into a CUDA graph.

The driver is used directly. `torch.cuda.graph` synchronises the device and marks the shared random
generator as capturing, and both break other threads' work.
"""

from __future__ import annotations

import weakref
from typing import Any

from cuda.bindings import driver

from kilnrt.core import cuda
from kilnrt.core.cuda import checked, copy_bytes
from kilnrt.core.signature import Sizes
from kilnrt.runtime.arrays import Arrays
from kilnrt.runtime.program import Runnable


class CudaGraph:
    """One capture, with the buffers that it reads and writes.

    `input_addresses` and `output_layouts` are `None` unless those are all contiguous arrays on the GPU.
    """

    def __init__(self, program: Runnable, arrays: Arrays, inputs: list[Any], sizes: Sizes) -> None:
        assert arrays.gpu_id is not None
        self.arrays, self.inputs = arrays, arrays.buffers(inputs)
        with cuda.setting_up, arrays.capturing() as stream:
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
        self.input_addresses, self._output_addresses = arrays.addresses(self.inputs), arrays.addresses(self.outputs)
        self.output_layouts = None if self._output_addresses is None else list(map(arrays.layout, self.outputs))
        self._input_bytes = [] if self.input_addresses is None else [arrays.layout(x).nbytes for x in self.inputs]
        self._output_bytes = [layout.nbytes for layout in self.output_layouts or ()]

    def launch(self, inputs: list[Any], stream: int) -> None:
        sources = self.arrays.addresses(inputs)
        if sources is None or self.input_addresses is None:
            self.arrays.copy(self.inputs, inputs)
        else:
            copy_bytes(self.input_addresses, sources, self._input_bytes, stream)
        checked(driver.cuGraphLaunch(self.executable, stream))

    def results(self, stream: int) -> list[Any]:
        """Those of the last launch, which belong to the caller."""
        arrays = self.arrays
        if self._output_addresses is None or self.output_layouts is None:
            return arrays.clones(self.outputs)
        results = [arrays.empty(layout.shape, layout.dtype) for layout in self.output_layouts]
        copy_bytes(list(map(arrays.pointer, results)), self._output_addresses, self._output_bytes, stream)
        return results
