"""A product that brings its weights on chip while the kernel before it still runs.

Triton's own pipeline loads both sides together, so this one is in Gluon.
"""

from __future__ import annotations

from typing import Any

from kilnrt.backends.fused.kernels.gluon import function_of, in_gluon
from kilnrt.backends.fused.kernels.product import Accumulator, Generator
from kilnrt.backends.fused.source import TYPES, Kernel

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
_FETCH = """@gluon.jit
def fetch(matrix, top, start, ready, slot):
    mbarrier.expect(ready, slot.numel * 2)
    copy_tile(matrix, [top, start], ready, slot)

"""


class Preloading(Generator):
    """Tensor cores take 64 rows at a time, so a tile with fewer is computed transposed."""

    def kernel(self) -> Kernel:
        kernel, tile = super().kernel(), self.tile
        narrowest = self.accumulators[-1].columns
        run = min(tile.rows * narrowest // (32 * tile.warps), 8)
        functions = _FETCH + function_of(kernel) + _ENDING.format(steps=self.steps)
        return in_gluon(kernel, functions, run, narrowest // run, 16)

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
            "matrix": self.input_matrix(tile.rows), "top": self.first_row, "start": start,
            "weight_bytes": 2 * tile.depth * sum(piece.columns for piece in self.accumulators),
            "settle": f"{sums} = warpgroup_mma_wait(0, [{sums}])",
        }  # fmt: skip

    def _zeros(self, piece: Accumulator) -> str:
        rows, columns = (self.tile.rows, piece.columns)[:: 1 if self.tile.rows >= 64 else -1]
        down = min(self.tile.warps, rows // 16)
        across = self.tile.warps // down
        layout = f"tl.NVMMADistributedLayout([3, 0], [{down}, {across}], [16, {columns // across}, 16])"
        return f"tl.zeros(({rows}, {columns}), tl.float32, {layout})"
