"""A CUDA graph of kilnrt's own kernels, which read the caller's inputs and write the caller's results in place.

Giving a kernel node another pointer costs less than a copy, and leaves launches that are under way as they were.
"""

from __future__ import annotations

import ctypes
from typing import Any

from cuda.bindings import driver

from kilnrt.core.cuda import CudaError, checked
from kilnrt.core.signature import Sizes
from kilnrt.runtime.arrays import Arrays
from kilnrt.runtime.cuda_graphs import CudaGraph
from kilnrt.runtime.kernels import KernelStep, Launch
from kilnrt.runtime.program import Program

# A tensor that more kernels touch is quicker to copy.
_MAX_NODES = 2


def is_all_kernels(program: Program) -> bool:
    if len(program.instructions) != 1:
        return False
    (only,) = program.instructions
    results_once = sorted(only.outputs) == sorted(program.outputs)
    return isinstance(only.step, KernelStep) and results_once


class KernelGraph(CudaGraph):
    def __init__(self, program: Program, arrays: Arrays, inputs: list[Any], sizes: Sizes) -> None:
        super().__init__(program, arrays, inputs, sizes)
        (only,) = program.instructions
        launches, slots = only.step.layout.launches, (*only.inputs, *only.outputs)
        self._pointers = (ctypes.c_uint64 * len(slots))()
        users = {slot: _users(launches, buffer) for buffer, slot in enumerate(slots)}
        direct = {buffer for buffer, slot in enumerate(slots) if users[slot] is not None}
        handles = checked(driver.cuGraphGetNodes(self.graph, len(launches))[:2])
        self._nodes = {
            number: self._redirected(handles[number], only.step, launches[number], direct)
            for number in {number for numbers in users.values() for number in numbers or ()}
        }

        def routes(own: tuple[int, ...]) -> list[tuple[int, int, list[int]]]:
            return [(at, slots.index(s), nodes) for at, s in enumerate(own) if (nodes := users.get(s)) is not None]

        self._direct_inputs, self._direct_outputs = routes(program.inputs), routes(program.outputs)
        self._copied_inputs, self._copied_outputs = (
            [at for at, slot in enumerate(own) if users.get(slot, []) is None]
            for own in (program.inputs, program.outputs)
        )

    def replay(self, inputs: list[Any]) -> list[Any]:
        arrays, pointers, stale, results = self.arrays, self._pointers, set(), list(self.outputs)
        if copied := self._copied_inputs:
            arrays.copy([self.inputs[at] for at in copied], [inputs[at] for at in copied])
        inputs = list(inputs)
        for held, routes, make in (
            (inputs, self._direct_inputs, arrays.dense),
            (results, self._direct_outputs, arrays.empty_like),
        ):
            for at, buffer, nodes in routes:
                held[at] = make(held[at])
                if pointers[buffer] != (pointer := arrays.pointer(held[at])):
                    pointers[buffer] = pointer
                    stale.update(nodes)
        try:
            for number in stale:
                checked(driver.cuGraphExecKernelNodeSetParams(self.executable, *self._nodes[number][:2]))
        except BaseException:  # The nodes may now lag behind the pointers.
            ctypes.memset(pointers, 0, ctypes.sizeof(pointers))
            raise
        checked(driver.cuGraphLaunch(self.executable, arrays.stream()))
        for at in self._copied_outputs:
            (results[at],) = arrays.clones([results[at]])
        return results

    def _redirected(self, node: Any, step: KernelStep, launch: Launch, direct: set[int]) -> tuple[Any, Any, Any]:
        """A node, its parameters with the direct buffers read from `_pointers`, and the list that they point to."""
        parameters = checked(driver.cuGraphKernelNodeGetParams(node))
        if int(parameters.func) != int(step.binaries[launch.binary].function):
            raise CudaError("The driver lists a graph's kernels in another order than they were launched in.")
        listing = ctypes.c_uint64 * launch.argument_count
        addresses = listing.from_buffer_copy(listing.from_address(int(parameters.kernelParams)))
        for position, buffer in enumerate(launch.buffers):
            if buffer in direct:
                addresses[position] = ctypes.addressof(self._pointers) + 8 * buffer
        parameters.kernelParams = ctypes.addressof(addresses)
        return node, parameters, addresses


def _users(launches: tuple[Launch, ...], buffer: int) -> list[int] | None:
    """The launches that take a buffer, or `None` if it must stay where it is, as the copy engine's matrices do."""
    numbers = [number for number, launch in enumerate(launches) if buffer in launch.buffers]
    matrices = [launches[n].buffers[matrix.buffer] for n in numbers for matrix in launches[n].matrices]
    return None if len(numbers) > _MAX_NODES or buffer in matrices else numbers
