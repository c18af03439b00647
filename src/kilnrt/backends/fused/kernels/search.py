"""Whether any element of a small tensor is true, as in a model's own check for overflow."""

from __future__ import annotations

from kilnrt.backends.fused.kernels.tiles import Gpu, Tile, write
from kilnrt.backends.fused.source import LATE, LOOP, Kernel, Writer, product
from kilnrt.backends.fused.tasks import Schedule, Task
from kilnrt.backends.fused.values import Values

_TEMPLATE = """
{early}
{wait}
{data}
seen = tl.zeros((1, {columns}), tl.int32)
for start in range(0, {count}, {columns}):
    {loop}
    seen |= {term}
found = tl.max(seen, 1)[:, None] != 0
{late}
"""


def candidates(schedule: Schedule, task: Task, gpu: Gpu) -> list[Tile]:
    return [Tile(1, 32768, warps=32), Tile(1, 4096, warps=8)]


def generate(schedule: Schedule, task: Task, tile: Tile, gpu: Gpu) -> Kernel:
    writer, source = Writer(gpu.capability), task.node.all_input_nodes[0]
    values, shape, block = (
        Values(schedule, task, writer),
        schedule.graph.shape(source),
        writer.given("tl.program_id(0)"),
    )
    count = writer.size(product(shape))
    position = writer.columns(writer.given("start", LOOP), tile.columns, count)
    term = writer.mask([values.at(source, values.split(position, shape)), *position.bounds])
    write(values, writer.given("found", LATE), [], block, block, 0, 1)
    return writer.finish(_TEMPLATE, 1, tile.warps, 1, columns=tile.columns, count=count, term=term)
