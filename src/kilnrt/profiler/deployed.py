"""A compiled model with its inputs, as a call that can be repeated and that leaves no trace."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from kilnrt.ir.nodes import dtype_name
from kilnrt.ir.tensors import placed, to_tensor
from kilnrt.profiler.clock import Stopwatch
from kilnrt.profiler.marking import marked
from kilnrt.profiler.trace import Marker
from kilnrt.runtime.executor import Executor


class Deployed:
    """`model` is a `CompiledModel`. Without `leaves`, it gets synthetic inputs of the usual sizes."""

    def __init__(self, model: Any, executor: Executor, leaves: list[Any] | None) -> None:
        self.executor, self.device, self.plan = executor, model.device, model.report.plan
        signature, device = model.signature, model.device.to_torch()
        leaves = model.synthetic_inputs(signature.corner("opt")) if leaves is None else leaves
        given = [to_tensor(leaf, spec.name) for leaf, spec in zip(leaves, signature.inputs, strict=True)]
        given += model.state.values()
        self._sizes = signature.resolve(((tensor.shape, dtype_name(tensor.dtype)) for tensor in given), given)
        self._inputs, self._dims = placed(given, signature, device), signature.named(self._sizes)
        # The executor returns what the model would write, and leaves the writing to its caller.
        self.call = (
            partial(executor.run, self._inputs, self._sizes) if signature.writes else partial(model.call_flat, leaves)
        )
        self.watch = Stopwatch(self.call, device)

    def direct(self, marker: Marker) -> Callable[[], None]:
        """A call that launches the steps one by one, with labels, while other threads' calls wait."""
        program = marked(self.executor.program, self._dims, marker)

        def run() -> None:
            with self.executor.capturing("never"):
                if self.watch.device.type == "cuda":
                    self.call()  # This puts the stream behind other threads' calls, which use the same contexts.
                with marker.range("call"):
                    program.run(self._inputs, self._sizes)
                self.watch.wait()

        return run
