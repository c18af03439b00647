"""A sequence of kilnrt's own kernels as a step, launched through the CUDA driver."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from cuda.bindings import driver

from kilnrt.core import cuda
from kilnrt.core import sizes as size_math
from kilnrt.core.cuda import checked
from kilnrt.core.signature import Sizes
from kilnrt.runtime.arrays import ALIGNMENT, Arrays
from kilnrt.runtime.engine import Binding
from kilnrt.runtime.outline import Op

_MAX_REMEMBERED_SIZES = 256
_TRITON_EXTRA_ARGUMENTS = 2  # Two scratch pointers, which these kernels do not use.


@dataclass(eq=False)
class Binary:
    """`boxes` gives, for each matrix, the tile that one copy moves: its sizes, then element bytes and swizzle."""

    cubin: bytes
    shared_bytes: int
    threads: int
    boxes: list[list[int]]

    @cached_property
    def function(self) -> Any:
        with cuda.setting_up:
            module = checked(driver.cuModuleLoadData(self.cubin))
        weakref.finalize(self, driver.cuModuleUnload, module).atexit = False
        function = checked(driver.cuModuleGetFunction(module, b"kernel"))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, limit, self.shared_bytes))
        return function


@dataclass(frozen=True)
class Matrix:
    """One of a kernel's buffers, by position, as Hopper's copy engine reads it."""

    buffer: int
    shape: tuple[size_math.Expr, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Launch:
    """`ahead` is the offset and the length of the constants that it fetches into L2 for a later kernel.

    `ops` names those of the layout's outline that it computes.
    """

    binary: int
    buffers: tuple[int, ...]
    ahead: tuple[int, int]
    sizes: tuple[size_math.Expr, ...]
    matrices: tuple[Matrix, ...]
    blocks: size_math.Expr
    ops: tuple[str, ...] = ()


@dataclass(frozen=True)
class KernelLayout:
    """Buffers are numbered through the inputs, the outputs, the constants and then the temporaries.

    `constants` gives each one's offset in one array, and `temporaries` each one's bytes. The first constant
    holds the counters of split products, which are zero between kernels. `packing` is for refitting.
    With `overlap`, a kernel may start before the one before it ends.
    """

    dims: tuple[str, ...]
    outputs: tuple[Binding, ...]
    constants: tuple[int, ...]
    temporaries: tuple[size_math.Expr, ...]
    launches: tuple[Launch, ...]
    overlap: bool
    outline: tuple[Op, ...] = ()
    packing: dict[str, Any] | None = None


class KernelStep:
    def __init__(self, layout: KernelLayout, binaries: list[Binary], constants: Any, arrays: Arrays) -> None:
        self.layout, self.binaries, self.constants, self.arrays = layout, binaries, constants, arrays
        self.counters = constants
        self._plans: dict[Sizes, _Plan] = {}

    def run(self, inputs: list[Any], sizes: Sizes, announce: Callable[[int], None] | None = None) -> list[Any]:
        """`announce` is told the number of each launch just before it."""
        arrays = self.arrays
        if sizes not in self._plans:
            if len(self._plans) >= _MAX_REMEMBERED_SIZES:
                self._plans.clear()
            self._plans[sizes] = _Plan(self, sizes, len(inputs) + len(self.layout.outputs) + len(self.layout.constants))
        plan = self._plans[sizes]
        inputs = [arrays.dense(array) for array in inputs]
        outputs = [arrays.empty(shape, dtype) for shape, dtype in plan.outputs]
        arena = arrays.empty([plan.arena_bytes], "uint8")
        borders = [arrays.pointer(array) for array in (*inputs, *outputs)]
        pointers = np.concatenate([borders, plan.constants, plan.offsets + arrays.pointer(arena)])
        plan.launch(pointers, arrays.stream(), announce)
        return outputs

    def reserve(self, sizes: Sizes) -> None:
        pass

    def twin(self) -> KernelStep:
        twin = KernelStep(self.layout, self.binaries, self.constants, self.arrays)
        ends = (*self.layout.constants[1:], self.arrays.layout(self.constants).nbytes)
        twin.counters = self.arrays.from_bytes(bytearray(ends[0]))
        return twin

    def saved(self) -> tuple[dict[str, Any], dict[str, Any]]:
        settings = {
            "layout": msgspec.to_builtins(self.layout),
            "binaries": [(b.shared_bytes, b.threads, b.boxes) for b in self.binaries],
        }
        buffers = {f"cubin{number}": binary.cubin for number, binary in enumerate(self.binaries)}
        return settings, buffers | {"constants": self.arrays.to_bytes(self.constants)}

    @classmethod
    def restore(cls, settings: dict[str, Any], buffers: dict[str, Any], arrays: Arrays) -> KernelStep:
        binaries = [Binary(bytes(buffers[f"cubin{n}"]), *rest) for n, rest in enumerate(settings["binaries"])]
        constants = arrays.from_bytes(buffers["constants"])
        return cls(msgspec.convert(settings["layout"], KernelLayout), binaries, constants, arrays)


class _Plan:
    """Everything about a run that the sizes decide: where temporaries lie, and each launch's arguments."""

    def __init__(self, step: KernelStep, sizes: Sizes, first_temporary: int) -> None:
        layout = step.layout
        named = dict(zip(layout.dims, sizes, strict=True))

        def evaluated(exprs: Any) -> list[int]:
            return [size_math.evaluate(expr, named) for expr in exprs]

        self.outputs = [(evaluated(output.shape), output.dtype) for output in layout.outputs]
        uses = [
            [buffer - first_temporary for buffer in launch.buffers if buffer >= first_temporary]
            for launch in layout.launches
        ]
        offsets, self.arena_bytes = place(evaluated(layout.temporaries), uses)
        first_constant = step.arrays.pointer(step.constants)
        self.offsets, self.constants = (np.array(offsets, np.int64), np.array(layout.constants) + first_constant)
        self.constants[0] = step.arrays.pointer(step.counters)

        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        arguments: list[int] = []
        pointer_slots: list[int] = []
        self._launches = []
        self._matrices: dict[int, tuple[int, list[int], tuple[int, ...], list[int]]] = {}
        self._maps: dict[int, tuple[int, Any]] = {}
        for launch in layout.launches:
            binary, config = step.binaries[launch.binary], driver.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = size_math.evaluate(launch.blocks, named), 1, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = binary.threads, 1, 1
            config.sharedMemBytes = binary.shared_bytes
            if layout.overlap:
                config.attrs, config.numAttrs = [attribute], 1
            self._launches.append((config, binary.function, len(arguments)))
            pointer_slots += range(len(arguments), len(arguments) + len(launch.buffers))
            arguments += [*launch.buffers, first_constant + launch.ahead[0], launch.ahead[1], *evaluated(launch.sizes)]
            for matrix, box in zip(launch.matrices, binary.boxes, strict=True):
                shape = evaluated(matrix.shape)
                self._matrices[len(arguments)] = launch.buffers[matrix.buffer], shape, matrix.strides, box
                arguments += [0, *shape, *matrix.strides]  # Triton takes the tensor map, the shape and the strides.
            arguments += [0] * _TRITON_EXTRA_ARGUMENTS
        # Every argument takes eight bytes. A 32-bit one reads the low half of its slot.
        self._arguments = np.array(arguments, np.int64)
        self._addresses = self._arguments.ctypes.data + 8 * np.arange(len(arguments), dtype=np.int64)
        self._pointer_slots = np.array(pointer_slots, np.int64)
        self._buffers = self._arguments[self._pointer_slots]

    def launch(self, pointers: np.ndarray, stream: int, announce: Callable[[int], None] | None) -> None:
        self._arguments[self._pointer_slots] = pointers[self._buffers]
        for slot, (buffer, *geometry) in self._matrices.items():
            if self._maps.get(slot, (None,))[0] != (pointer := int(pointers[buffer])):
                self._maps[slot] = pointer, _tensor_map(pointer, *geometry)
                self._addresses[slot] = self._maps[slot][1].getPtr()
        base, handle = self._addresses.ctypes.data, driver.CUstream(stream)
        for number, (config, function, first) in enumerate(self._launches):
            if announce:
                announce(number)
            config.hStream = handle
            checked(driver.cuLaunchKernelEx(config, function, base + 8 * first, 0))


def _tensor_map(pointer: int, shape: Any, strides: Any, box: Any) -> Any:
    """The driver lists sizes from the innermost axis on."""
    *tile, element_bytes, swizzle = box
    types, wide, narrow = driver.CUtensorMapDataType, driver.cuuint64_t, driver.cuuint32_t
    return checked(
        driver.cuTensorMapEncodeTiled(
            getattr(types, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}"),
            narrow(len(shape)),
            pointer,
            [wide(size) for size in shape[::-1]],
            [wide(stride * element_bytes) for stride in strides[-2::-1]],
            [narrow(size) for size in tile[::-1]],
            [narrow(1)] * len(shape),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle(swizzle),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def place(byte_counts: list[int], uses: list[list[int]]) -> tuple[list[int], int]:
    """Offsets in one arena, and its size. A buffer takes the first gap, and gives it up after its last use."""
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    offsets, total = [0] * len(byte_counts), 0
    live: dict[int, tuple[int, int]] = {}
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer not in live:
                size, start = -(-byte_counts[buffer] // ALIGNMENT) * ALIGNMENT, 0
                for begin, end in sorted(live.values()):
                    if start + size <= begin:
                        break
                    start = end
                offsets[buffer], live[buffer], total = start, (start, start + size), max(total, start + size)
        live = {buffer: span for buffer, span in live.items() if last_use[buffer] > index}
    return offsets, total
