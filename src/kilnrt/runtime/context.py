"""One member of an executor's pool: all that a call writes to. The weights are shared."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from kilnrt.core.cuda import checked
from kilnrt.core.signature import Sizes
from kilnrt.runtime.arrays import Arrays
from kilnrt.runtime.cuda_graphs import CudaGraph
from kilnrt.runtime.host import Staging, dtype_name, on_host
from kilnrt.runtime.program import Instruction, Program, Runnable
from kilnrt.runtime.replayer import Replayer

Deliver = Callable[[list[Any]], list[Any]]
"""Makes a call's results from values that it may read only until it returns."""


class Context:
    """Its calls take turns: on the host by `lock`, and on the GPU by an event.

    `busy` and `caller` guide the pool's choice, and are read without the lock. `graphs` has those that hold the whole
    program.
    """

    def __init__(self, program: Program, arrays: Arrays, graph_limit: int) -> None:
        self.program, self.arrays = program, arrays
        self.lock = threading.RLock()
        self.busy = False
        self.caller: tuple[int | None, object] = None, None
        self.replayers: list[Replayer] = []
        self.graphs: dict[Sizes, CudaGraph] = {}
        uses_graphs = graph_limit and arrays.gpu_id is not None
        self._runner = self._with_graphs(graph_limit) if uses_graphs else Replayer(program, arrays, 0)
        if arrays.gpu_id is not None:
            flags = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self._finished, self._uploaded = (checked(driver.cuEventCreate(flags)) for _ in range(2))
            self._stream = int(checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
            self._inbound, self._outbound = Staging(), Staging()
            self._uploading = False
            held = self._runner, self._inbound, self._outbound
            weakref.finalize(self, _retire, self._finished, self._uploaded, self._stream, held).atexit = False

    def is_idle(self) -> bool:
        finished = self.arrays.gpu_id is None or (not self.busy and not driver.cuEventQuery(self._finished)[0])
        return finished and not self.busy

    def wait(self) -> None:
        """Until the GPU has finished the last call."""
        if self.arrays.gpu_id is not None:
            checked(driver.cuEventSynchronize(self._finished))

    def run(self, caller: Any, inputs: list[Any], sizes: Sizes, deliver: Deliver | None) -> list[Any]:
        """`caller` is the stream, which is `None` on the CPU, and the thread."""
        stream = caller[0]
        with self.lock:
            try:
                self._enter(caller, stream)
                if graph := self.graphs.get(sizes):
                    graph.launch(inputs, stream)
                    return deliver(graph.outputs) if deliver else graph.results(stream)
                results = self._runner.run(inputs, sizes)
                return deliver(results) if deliver else results
            finally:
                self._leave(stream)

    def run_on_host(self, caller: Any, inputs: list[Any], sizes: Sizes, deliver: Deliver) -> list[Any]:
        """NumPy arrays go in and reach `deliver`. A graph runs on the context's own stream."""
        with self.lock:
            graph = self.graphs.get(sizes)
            if graph is None or graph.input_addresses is None or graph.output_layouts is None:
                caller = self.arrays.stream(), caller[1]
                return self.run(caller, self.upload(caller, inputs), sizes, lambda v: deliver(self._fetched(v)))
            stream = self._stream
            try:
                self._enter(caller, stream)
                self._stage(graph.input_addresses, inputs, stream)
                checked(driver.cuGraphLaunch(graph.executable, stream))
                results = self._outbound.download(graph.output_layouts, stream)
                checked(driver.cuStreamSynchronize(stream))
                return deliver(results)
            except BaseException:
                driver.cuStreamSynchronize(stream)
                raise
            finally:
                self.busy = False

    def upload(self, caller: Any, inputs: list[Any]) -> list[Any]:
        """NumPy arrays as arrays on the GPU. It does not wait for the copy."""
        arrays, stream = self.arrays, caller[0]
        with self.lock:
            try:
                self._enter(caller, stream)
                made = [arrays.empty(array.shape, dtype_name(array.dtype)) for array in inputs]
                self._stage(list(map(arrays.pointer, made)), inputs, stream)
                return made
            finally:
                self._uploading = True
                driver.cuEventRecord(self._uploaded, stream)
                self._leave(stream)

    def _stage(self, targets: list[int], inputs: list[Any], stream: int) -> None:
        if self._uploading:
            checked(driver.cuEventSynchronize(self._uploaded))
            self._uploading = False
        self._inbound.upload(targets, inputs, stream)

    def _fetched(self, values: list[Any]) -> list[Any]:
        arrays, stream = self.arrays, self.arrays.stream()
        layouts = list(map(arrays.layout, values))
        far = {i: arrays.dense(values[i]) for i, layout in enumerate(layouts) if layout and layout.gpu_id is not None}
        fetched = dict(zip(far, self._outbound.download(list(map(arrays.layout, far.values())), stream), strict=True))
        checked(driver.cuStreamSynchronize(stream))
        return [on_host(fetched.get(index, value), arrays) for index, value in enumerate(values)]

    def _enter(self, caller: Any, stream: int | None) -> None:
        self.busy = True
        if caller[0] or caller != self.caller:  # A new stream can get the handle of one that was destroyed.
            if stream is not None:
                checked(driver.cuStreamWaitEvent(stream, self._finished, 0))
            self.caller = caller

    def _leave(self, stream: int | None) -> None:
        if stream is not None:
            driver.cuEventRecord(self._finished, stream)
        self.busy = False

    def _with_graphs(self, limit: int) -> Runnable:
        """Each run of capturable steps becomes one graph, whatever back ends they come from."""
        program = self.program
        if all(instruction.capturable for instruction in program.instructions):
            self.replayers.append(whole := Replayer(program, self.arrays, limit))
            self.graphs = whole.graphs
            return whole
        instructions: list[Instruction] = []
        start = 0
        for capturable, run in itertools.groupby(program.instructions, lambda instruction: instruction.capturable):
            part = program.part(start, start := start + len(list(run)))
            self.replayers.append(Replayer(part, self.arrays, limit if capturable else 0))
            instructions.append(Instruction("", self.replayers[-1], part.inputs, part.outputs, capturable))
        passed_through = [slot for slot in dict.fromkeys(program.outputs) if slot in program.inputs]
        copier = Replayer(Program(passed_through, [], passed_through), self.arrays, 0)
        instructions.append(Instruction("", copier, tuple(passed_through), tuple(passed_through), False))
        return Program(program.inputs, instructions, program.outputs)


def _retire(finished: Any, uploaded: Any, stream: int, held: Any) -> None:
    """Holds the engines and buffers until the GPU has finished the last call."""
    driver.cuEventSynchronize(finished)
    driver.cuEventDestroy(finished)
    driver.cuEventDestroy(uploaded)
    driver.cuStreamDestroy(stream)
