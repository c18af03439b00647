"""A product that brings its weights on chip while the kernel before it still runs. It is for Hopper alone.

Triton's own pipeline loads both sides together, so this one is in Gluon, Triton's lower-level language. The
epilogue is the usual one, with a layout written into each tensor that it creates.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from kilnrt.backends.fused.kernels.product import Accumulator, Generator
from kilnrt.backends.fused.kernels.tiles import Gpu, Tile
from kilnrt.backends.fused.source import TYPES, Kernel
from kilnrt.backends.fused.tasks import Schedule, Task

# Each step has a barrier, which opens when its weights and its input have both arrived.
_TEMPLATE = """
{early}
ready = tl.allocate_shared_memory(tl.int64, [{steps}, 1], mbarrier.MBarrierLayout())
inputs = tl.allocate_shared_memory({dtype}, [{slots}, {rows}, {depth}], {matrix}.layout)
{allocate}
for step in tl.static_range({steps}):
    mbarrier.init(ready.index(step), count=2)
for step in tl.static_range({steps}):
    mbarrier.expect(ready.index(step), {weight_bytes})
    {preload}
{wait}
{data}
for step in tl.static_range({slots}):
    fetch({matrix}, {top}, {start} + step * {depth}, ready.index(step), inputs.index(step))
for step in tl.static_range({steps}):
    mbarrier.wait(ready.index(step), 0)
    {multiply}
    if step + {slots} < {steps}:
        {settle}
        barrier()
        fetch({matrix}, {top}, {start} + (step + {slots}) * {depth}, ready.index(step + {slots}), inputs.index(step % {slots}))
{settle}
{spread}
"""  # noqa: E501
_ENDING = """    for step in tl.static_range({steps}):
        mbarrier.invalidate(ready.index(step))
"""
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

@gluon.jit
def fetch(matrix, top, start, ready, slot):
    mbarrier.expect(ready, slot.numel * 2)
    copy_tile(matrix, [top, start], ready, slot)

@gluon.jit
"""
_SPELLINGS = {
    r"(tl\.arange\(0, \d+)\)(?=\[:, None)": r"\1, tl.SliceLayout(1, LAYOUT))",
    r"(tl\.arange\(0, \d+)\)(?=\[None, :)": r"\1, tl.SliceLayout(0, LAYOUT))",
    r"(tl\.(?:zeros|full)\([^\n]*?, tl\.\w+)\)": r"\1, LAYOUT)",
    r"tl\.(store\(v\d+, v)": r"\1",
    r"tl\.(?:debug_)?(sigmoid|barrier|PropagateNan)": r"\1",
}
_SHARED_LAYOUT = "NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)"


def generate(schedule: Schedule, task: Task, tile: Tile, gpu: Gpu) -> Kernel:
    return (_Preloading if tile.preloads else Generator)(schedule, task, tile, gpu).kernel()


class _Preloading(Generator):
    """Tensor cores take 64 rows at a time, so a tile with fewer is computed transposed."""

    def kernel(self) -> Kernel:
        kernel, tile = super().kernel(), self.tile
        body = kernel.source.partition("@triton.jit\n")[2]
        for pattern, spelling in _SPELLINGS.items():
            body = re.sub(pattern, spelling, body)
        narrowest = self.accumulators[-1].columns
        run = min(tile.rows * narrowest // (32 * tile.warps), 8)
        prelude = _PRELUDE.format(run=run, across=narrowest // run, warps=tile.warps)
        signature = tuple(kind.replace("]>", f"],{_SHARED_LAYOUT}>") for kind in kernel.signature)
        return replace(kernel, source=prelude + body + _ENDING.format(steps=self.steps), signature=signature)

    def summation(self) -> tuple[str, dict[str, Any]]:
        tile, dtype, sums = self.tile, TYPES[self.product.dtype][1], ", ".join(map(str, self.accumulators))
        start, slots = self.split * (self.steps * tile.depth), min(tile.stages, self.steps)
        lines: dict[str, list[str]] = {"allocate": [], "preload": [], "multiply": [], "spread": []}
        for piece in self.accumulators:
            matrix, weights = self.weight_matrix(piece.columns), f"weights_{piece}"
            shape, corner = [self.steps, piece.columns, tile.depth], f"{self.first_weight(piece)}, {start}"
            sides = [f"inputs.index(step % {slots})", f"{weights}.index(step)"][:: 1 if tile.rows >= 64 else -1]
            lines["allocate"] += [
                f"{weights} = tl.allocate_shared_memory({dtype}, {shape}, {matrix}.layout)",
                f"{piece} = {self._zeros(piece)}",
            ]
            lines["preload"].append(
                f"copy_tile({matrix}, [{corner} + step * {tile.depth}], ready.index(step), {weights}.index(step))"
            )
            lines["multiply"].append(
                f"{piece} = warpgroup_mma({sides[0]}, {sides[1]}.permute((1, 0)), {piece}, is_async=True)"
            )
            upright = piece if tile.rows >= 64 else f"tl.permute({piece}, (1, 0))"
            lines["spread"].append(f"{piece} = tl.convert_layout({upright}, LAYOUT)")
        return _TEMPLATE, {name: "\n".join(text) for name, text in lines.items()} | {
            "steps": self.steps, "slots": slots, "rows": tile.rows, "depth": tile.depth, "dtype": dtype,
            "matrix": self.input_matrix(), "top": self.first_row, "start": start,
            "weight_bytes": 2 * tile.depth * sum(piece.columns for piece in self.accumulators),
            "settle": f"{sums} = warpgroup_mma_wait(0, [{sums}])",
        }  # fmt: skip

    def _zeros(self, piece: Accumulator) -> str:
        rows, columns = (self.tile.rows, piece.columns)[:: 1 if self.tile.rows >= 64 else -1]
        down = min(self.tile.warps, rows // 16)
        across = self.tile.warps // down
        layout = f"tl.NVMMADistributedLayout([3, 0], [{down}, {across}], [16, {columns // across}, 16])"
        return f"tl.zeros(({rows}, {columns}), tl.float32, {layout})"
