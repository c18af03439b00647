"""The mean over an image's positions, as in global pooling and squeeze-and-excite."""

from __future__ import annotations

from typing import Any

from kilnrt.backends.fused.kernels.tiles import Gpu, Tile, write
from kilnrt.backends.fused.source import LATE, LOOP, Kernel, Writer, ceil_div, power_of_two, product
from kilnrt.backends.fused.tasks import Schedule, Task
from kilnrt.backends.fused.values import Values
from kilnrt.backends.fused.views import usual_count

_TEMPLATE = """
{early}
{wait}
{data}
total = tl.zeros(({rows}, {columns}), tl.float32)
for start in range(0, {positions}, {rows}):
    {loop}
    total += {term}
mean = tl.sum(total, 0)[None, :] / {positions}
{late}
"""


def candidates(schedule: Schedule, task: Task, gpu: Gpu) -> list[Tile]:
    positions = usual_count(schedule.graph, schedule.graph.shape(task.node.all_input_nodes[0])[2:])
    tiles = (Tile(min(power_of_two(positions), 8192 // columns), columns, warps=8) for columns in (32, 8, 128))
    return list(dict.fromkeys(tiles))


def generate(schedule: Schedule, task: Task, tile: Tile, gpu: Gpu) -> Kernel:
    writer = Writer(gpu.capability)
    source: Any = task.node.args[0]
    values, (batch, channels, *image) = Values(schedule, task, writer), schedule.graph.shape(source)
    across, block, positions = (
        ceil_div(channels, tile.columns),
        writer.given("tl.program_id(0)"),
        writer.size(product(image)),
    )
    column = writer.columns(block % across * tile.columns, tile.columns, channels)
    row = writer.rows(writer.given("start", LOOP), tile.rows, positions)
    term = values.at(source, [block // across, column, *values.split(row, image)], row.bounds)
    index = [block // across, column, 0, 0][: len(schedule.graph.shape(task.root))]
    write(values, writer.given("mean", LATE), index, block, column, 0, tile.columns)
    fields = {"rows": tile.rows, "columns": tile.columns, "positions": positions, "term": term}
    return writer.finish(_TEMPLATE, product([batch, across]), tile.warps, 1, **fields)
