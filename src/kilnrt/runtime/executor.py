"""Runs a program for callers on any thread and stream."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from kilnrt.core.cuda import checked, ensure_context
from kilnrt.core.signature import Sizes
from kilnrt.runtime.arrays import Arrays
from kilnrt.runtime.program import Instruction, Program, Runnable
from kilnrt.runtime.replayer import Replayer


class Executor:
    """Calls share buffers, so they take turns: on the host by a lock, and on the GPU by an event."""

    def __init__(self, program: Program, arrays: Arrays, graph_limit: int) -> None:
        self.program, self.arrays = program, arrays
        self.replayers: list[Replayer] = []
        self._lock = threading.RLock()
        self._last_caller: tuple[int, int] | None = None
        self._finished: Any = None
        self._runner = self._with_graphs(graph_limit) if arrays.gpu_id is not None and graph_limit else None

    def run(self, inputs: list[Any], sizes: Sizes) -> list[Any]:
        """The results belong to the caller. The program's device must be the current one."""
        with self._lock:
            if self.arrays.gpu_id is None:
                return self.arrays.clones(self.program.run(inputs, sizes))
            stream = self.arrays.stream()
            if (caller := (stream, threading.get_ident())) != self._last_caller:
                ensure_context(self.arrays.gpu_id)
                self._follow_last_call(stream)
                self._last_caller = caller
            if self._runner is None:
                results = self.arrays.clones(self.program.run(inputs, sizes))
            else:
                results = self._runner.run(inputs, sizes)
            driver.cuEventRecord(self._finished, stream)
            return results

    def run_in_callers_capture(self, inputs: list[Any], sizes: Sizes) -> list[Any]:
        """A graph cannot be launched while the caller captures one, so the steps go into theirs."""
        with self._lock:
            return self.arrays.clones(self.program.run(inputs, sizes))

    @contextmanager
    def capturing(self, policy: str, afterwards: str | None = None) -> Iterator[None]:
        """Change which sizes get a CUDA graph, for the length of the block."""
        with self._lock:
            before = [replayer.policy for replayer in self.replayers]
            for replayer in self.replayers:
                replayer.policy = policy
            try:
                yield
            finally:
                for replayer, earlier in zip(self.replayers, before, strict=True):
                    replayer.policy = afterwards or earlier

    def _follow_last_call(self, stream: int) -> None:
        if self._finished is None:
            self._finished = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            weakref.finalize(self, _retire, self._finished, self._runner, self.program).atexit = False
        else:
            checked(driver.cuStreamWaitEvent(stream, self._finished, 0))

    def _with_graphs(self, limit: int) -> Runnable:
        """Each run of capturable steps becomes one graph, whatever back ends they come from."""
        program = self.program
        if all(instruction.capturable for instruction in program.instructions):
            self.replayers.append(Replayer(program, self.arrays, limit))
            return self.replayers[0]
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


def _retire(finished: Any, *resources: Any) -> None:
    """Holds the engines and buffers until the GPU has finished the last call."""
    driver.cuEventSynchronize(finished)
    driver.cuEventDestroy(finished)
