"""Copies several runs of bytes with one launch.

A small copy's cost is its launch, on the host and on the GPU. The kernel is PTX, which the driver compiles for any GPU,
because a program that is wholly TensorRT runs without Triton.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

from cuda.bindings import driver

from kilnrt.core import cuda
from kilnrt.core.cuda import checked

_ROWS, _THREADS, _PIECE_BYTES = 32, 256, 16
_LARGE_BYTES = 1 << 20  # From here on the driver's own copy is used, which leaves the multiprocessors free.

# The table holds the targets, the sources and the lengths. A block's y is its row, and a thread copies one piece.
_PTX = f"""
.version 6.0
.target sm_60
.address_size 64
.visible .entry kilnrt_copy(.param .align 8 .b8 table[{24 * _ROWS}]) {{
    .reg .pred %stop, %by_bytes;
    .reg .b32 %number, %block, %thread, %word<4>;
    .reg .b64 %row, %target, %source, %left, %offset, %bits;
    mov.u32 %number, %ctaid.y;
    mov.u32 %block, %ctaid.x;
    mov.u32 %thread, %tid.x;
    mov.u64 %row, table;
    mad.wide.u32 %row, %number, 8, %row;
    ld.param.u64 %target, [%row];
    ld.param.u64 %source, [%row + {8 * _ROWS}];
    ld.param.u64 %left, [%row + {16 * _ROWS}];
    mad.lo.u32 %thread, %block, {_THREADS}, %thread;
    mul.wide.u32 %offset, %thread, {_PIECE_BYTES};
    sub.s64 %left, %left, %offset;
    setp.le.s64 %stop, %left, 0;
    @%stop ret;
    add.u64 %target, %target, %offset;
    add.u64 %source, %source, %offset;
    min.s64 %left, %left, {_PIECE_BYTES};
    or.b64 %bits, %target, %source;
    or.b64 %bits, %bits, %left;
    and.b64 %bits, %bits, {_PIECE_BYTES - 1};
    setp.ne.u64 %by_bytes, %bits, 0;
    @%by_bytes bra next_byte;
    ld.global.v4.u32 {{%word0, %word1, %word2, %word3}}, [%source];
    st.global.v4.u32 [%target], {{%word0, %word1, %word2, %word3}};
    ret;
next_byte:
    ld.global.u8 %word0, [%source];
    st.global.u8 [%target], %word0;
    add.u64 %target, %target, 1;
    add.u64 %source, %source, 1;
    sub.s64 %left, %left, 1;
    setp.gt.s64 %by_bytes, %left, 0;
    @%by_bytes bra next_byte;
    ret;
}}
"""


class Copier:
    """For runs of fixed lengths, on the GPU or in pinned memory. One thread uses it at a time."""

    def __init__(self, byte_counts: Sequence[int], gpu_id: int) -> None:
        self._kernel = _kernel(gpu_id)
        self._large = [(index, count) for index, count in enumerate(byte_counts) if count >= _LARGE_BYTES]
        small = [count if count < _LARGE_BYTES else 0 for count in byte_counts]
        self._launches = [
            _Launch(first, counts) for first in range(0, len(small), _ROWS) if any(counts := small[first:][:_ROWS])
        ]

    def copy(self, targets: Sequence[int], sources: Sequence[int], stream: int) -> None:
        for index, count in self._large:
            checked(driver.cuMemcpyAsync(targets[index], sources[index], count, stream))
        for launch in self._launches:
            launch.table[launch.targets], launch.table[launch.sources] = targets[launch.rows], sources[launch.rows]
            if launch.stream != stream:
                launch.config.hStream, launch.stream = driver.CUstream(stream), stream
            checked(driver.cuLaunchKernelEx(launch.config, self._kernel, launch.arguments, 0))


class _Launch:
    def __init__(self, first: int, counts: list[int]) -> None:
        rows = len(counts)
        self.rows, self.targets, self.sources = slice(first, first + rows), slice(rows), slice(_ROWS, _ROWS + rows)
        self.table: Any = (ctypes.c_uint64 * (3 * _ROWS))(*[0] * (2 * _ROWS), *counts)
        self._table_address = ctypes.c_void_p(ctypes.addressof(self.table))
        self.arguments = ctypes.addressof(self._table_address)
        self.stream: int | None = None
        self.config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = -(-max(counts) // (_THREADS * _PIECE_BYTES)), rows, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = _THREADS, 1, 1


@cache
def _kernel(gpu_id: int) -> Any:
    """That GPU must be the current one."""
    with cuda.setting_up:
        module = checked(driver.cuModuleLoadData(_PTX.encode() + b"\0"))
        return checked(driver.cuModuleGetFunction(module, b"kilnrt_copy"))
