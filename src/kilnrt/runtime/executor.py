"""Runs a program for callers on any thread and stream, through a bounded pool of contexts."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from cuda.bindings import driver

from kilnrt.core.cuda import checked, ensure_context, is_capturing, relaxed_capture
from kilnrt.core.errors import InputError
from kilnrt.core.signature import Sizes
from kilnrt.runtime.arrays import Arrays
from kilnrt.runtime.context import Context, Deliver
from kilnrt.runtime.program import Program
from kilnrt.runtime.replayer import Replayer


class _Thread(threading.local):
    """`get_ident` can give a new thread the number of one that has ended."""

    def __init__(self) -> None:
        self.identity = object()


_thread = _Thread()


class Executor:
    """The pool grows, up to `max_contexts`, when a call would otherwise wait for one on another stream."""

    def __init__(self, program: Program, arrays: Arrays, graph_limit: int) -> None:
        self.program, self.arrays, self.graph_limit = program, arrays, graph_limit
        self.max_contexts = 1
        self.policy = "repeated"
        self.captured_by_caller = False
        self.contexts: list[Context] = []
        self._lock = threading.RLock()
        self._pause: ExitStack | None = None
        self._turns = itertools.count()
        self._grow()

    @property
    def replayers(self) -> list[Replayer]:
        return [replayer for context in self.contexts for replayer in context.replayers]

    def run(self, inputs: list[Any], sizes: Sizes, deliver: Deliver | None = None) -> list[Any]:
        """The results belong to the caller. Calls that share a context do not overlap, `deliver` included."""
        arrays = self.arrays
        if not arrays.is_current():
            with arrays.made_current():
                return self.run(inputs, sizes, deliver)
        stream = None if arrays.gpu_id is None else arrays.stream()
        if is_capturing(stream):
            return self._run_in_callers_capture(inputs, sizes, deliver)
        caller = stream, _thread.identity
        return self._context_for(caller).run(caller, inputs, sizes, deliver)

    def run_on_host(self, inputs: list[Any], sizes: Sizes, deliver: Deliver) -> list[Any]:
        """NumPy arrays go in and reach `deliver`. Such calls overlap whatever their threads' streams are."""
        if not self.arrays.is_current():
            with self.arrays.made_current():
                return self.run_on_host(inputs, sizes, deliver)
        caller = None, _thread.identity
        return self._context_for(caller).run_on_host(caller, inputs, sizes, deliver)

    def upload(self, inputs: list[Any]) -> list[Any]:
        """NumPy arrays as arrays on the GPU, in the order of the current stream."""
        if not self.arrays.is_current():
            with self.arrays.made_current():
                return self.upload(inputs)
        stream = self.arrays.stream()
        if is_capturing(stream):
            raise InputError("A CUDA graph that is being captured cannot read inputs on the host. Move them first.")
        caller = stream, _thread.identity
        return self._context_for(caller).upload(caller, inputs)

    def warm_up(self, inputs: list[Any], sizes: Sizes, afterwards: str = "never") -> None:
        """Capture these sizes. If no call may capture afterwards, the pool first grows to its limit."""
        if self.arrays.gpu_id is None:
            self.run(inputs, sizes)
            return
        with self._lock, self._on_device():
            while afterwards == "never" and len(self.contexts) < self.max_contexts:
                self._grow()
            caller = self.arrays.stream(), _thread.identity
            for policy in ("never", "always"):
                with self.capturing(policy, afterwards):
                    for context in self.contexts:
                        context.run(caller, inputs, sizes, None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No other thread's call runs during the block, on the host or on the GPU. This thread's may.

        At its end, it waits for what the block put on the current stream.
        """
        with self._lock, ExitStack() as locks:
            for context in self.contexts:
                locks.enter_context(context.lock)
            with self._on_device():
                for context in self.contexts:
                    context.wait()
            outer, self._pause = self._pause, self._pause or locks
            try:
                yield
            finally:
                self._pause = outer
            if self.arrays.gpu_id is not None:
                with self._on_device():
                    checked(driver.cuStreamSynchronize(self.arrays.stream()))

    @contextmanager
    def capturing(self, policy: str, afterwards: str | None = None) -> Iterator[None]:
        """Change which sizes get a CUDA graph, for the length of the block. Other threads' calls wait."""
        with self.paused():
            before = self.policy
            self._set_policy(policy)
            try:
                yield
            finally:
                self._set_policy(afterwards or before)

    def _context_for(self, caller: tuple[int | None, object]) -> Context:
        for context in self.contexts:
            if context.caller == caller:
                return context
        if self.arrays.gpu_id is not None:
            ensure_context(self.arrays.gpu_id)
        for context in self.contexts:
            if caller[0] is not None and context.caller[0] == caller[0]:  # The stream orders them anyway.
                return context
        if self.max_contexts == 1:
            return self.contexts[0]
        for context in self.contexts:
            if context.is_idle():
                context.busy = True
                return context
        with self._lock:
            if len(self.contexts) < self.max_contexts and self.policy != "never":
                return self._grow(busy=True)
        return self.contexts[next(self._turns) % len(self.contexts)]

    def _grow(self, busy: bool = False) -> Context:
        with self._on_device():
            program, arrays = (
                (self.program.twin(), self.arrays.twin()) if self.contexts else (self.program, self.arrays)
            )
            context = Context(program, arrays, self.graph_limit)
        context.busy = busy
        if self._pause is not None:
            self._pause.enter_context(context.lock)
        for replayer in context.replayers:
            replayer.policy = self.policy
        self.contexts.append(context)
        return context

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with self.arrays.made_current():
            if self.arrays.gpu_id is not None:
                ensure_context(self.arrays.gpu_id)
            yield

    def _set_policy(self, policy: str) -> None:
        self.policy = policy
        for replayer in self.replayers:
            replayer.policy = policy

    def _run_in_callers_capture(self, inputs: list[Any], sizes: Sizes, deliver: Deliver | None) -> list[Any]:
        """A graph cannot be launched while the caller captures one, so the steps go into theirs."""
        context = next((context for context in self.contexts if sizes in context.graphs), self.contexts[0])
        with context.lock, relaxed_capture():
            self.captured_by_caller = True
            results = self.arrays.clones(context.program.run(inputs, sizes))
            return deliver(results) if deliver else results
