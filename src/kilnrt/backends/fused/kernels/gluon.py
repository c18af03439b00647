"""What the templates in Gluon, Triton's lower-level language, share. They are for Hopper alone.

Their epilogue is the usual one, with a layout written into each tensor that it creates.
"""

from __future__ import annotations

import re
from dataclasses import replace

from kilnrt.backends.fused.source import Kernel

_PRELUDE = """import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as tl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.language import PropagateNan
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

copy_tile = tma.async_load if hasattr(tma, "async_load") else tma.async_copy_global_to_shared
LAYOUT = tl.constexpr(tl.BlockedLayout([1, {run}], [32 // {across}, {across}], [{warps}, 1], [1, 0]))
NARROW = tl.constexpr(tl.BlockedLayout([1, 1], [32 // {across}, {across}], [{warps}, 1], [1, 0]))

@gluon.jit
def store(address, content, mask):
    if address.shape[1] < {run}:  # Each register that repeats an element would store it again.
        address, content = tl.convert_layout(address, NARROW), tl.convert_layout(content, NARROW)
        if mask is not None:
            mask = tl.convert_layout(mask, NARROW)
    tl.store(address, content, mask)

@gluon.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))

@gluon.jit
def barrier():
    tl.inline_asm_elementwise("bar.sync 0; mov.u32 $0, 0;", "=r,~{{memory}}", [], tl.int32, False, 1)

"""
OWN_CODE = "# The kernel's own code.\n"
_SPELLINGS = {
    r"(tl\.arange\(0, \d+)\)(?=\[:, None)": r"\1, tl.SliceLayout(1, LAYOUT))",
    r"(tl\.arange\(0, \d+)\)(?=\[None, :)": r"\1, tl.SliceLayout(0, LAYOUT))",
    r"(tl\.(?:zeros|full)\([^\n]*?, tl\.\w+)\)": r"\1, LAYOUT)",
    r"tl\.(store\(v\d+, v)": r"\1",
    r"tl\.(?:debug_)?(sigmoid|barrier|PropagateNan)": r"\1",
}


def in_gluon(kernel: Kernel, functions: str, run: int, across: int, bits: int) -> Kernel:
    """`functions` replace the source. In the epilogue, `across` threads share a row, with `run` columns each."""
    for pattern, spelling in _SPELLINGS.items():
        functions = re.sub(pattern, spelling, functions)

    def with_layout(kind: str) -> str:
        layout = f"NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth={bits}, rank={kind.count(',') + 1})"
        return kind.replace("]>", f"],{layout}>")

    prelude = _PRELUDE.format(run=run, across=across, warps=kernel.warps)
    return replace(kernel, source=prelude + OWN_CODE + functions, signature=tuple(map(with_layout, kernel.signature)))


def function_of(kernel: Kernel) -> str:
    return "@gluon.jit\n" + kernel.source.partition("@triton.jit\n")[2]
