"""Any expression that needs no loop: arithmetic, gathers, pools, depthwise convolutions, norms, softmax."""

from __future__ import annotations

from kilnrt.backends.fused.kernels.tiles import Gpu, Tile, write
from kilnrt.backends.fused.source import Kernel, Writer, ceil_div, power_of_two, product
from kilnrt.backends.fused.support import SOFTMAX
from kilnrt.backends.fused.tasks import Schedule, Task
from kilnrt.backends.fused.values import Values
from kilnrt.backends.fused.views import usual_count

_TEMPLATE = """
{early}
{wait}
{data}
{late}
"""


def candidates(schedule: Schedule, task: Task, gpu: Gpu) -> list[Tile]:
    shape = schedule.graph.shape(task.root) or (1,)
    width, count = usual_count(schedule.graph, [shape[task.axis]]), usual_count(schedule.graph, shape)
    narrowest = task.sums.group if task.sums else min(power_of_two(width), 16)
    if task.root.target is SOFTMAX:
        columns = max(power_of_two(width), narrowest)
        return [Tile(max(512 // columns, 1), columns, warps=min(max(columns // size, 2), 32)) for size in (512, 1024)]
    widths = [columns for columns in (256, 128, 64, 32, 16, 8, 4, 2, 1) if columns >= narrowest]
    columns = min(widths, key=lambda columns: ceil_div(width, columns) * columns)
    elements = (512, 256) if count < 4096 * gpu.processors else (4096, 2048, 1024)
    return [Tile(size // columns, columns, warps=min(size // 256, 4)) for size in elements]


def generate(schedule: Schedule, task: Task, tile: Tile, gpu: Gpu) -> Kernel:
    writer = Writer(gpu.capability)
    values, shape = Values(schedule, task, writer), list(schedule.graph.shape(task.root))
    width = shape.pop(task.axis) if shape else 1
    across, block = ceil_div(width, tile.columns), writer.given("tl.program_id(0)")
    start = block % writer.size(across) * tile.columns
    row = writer.rows(block // writer.size(across) * tile.rows, tile.rows, writer.size(product(shape)))
    column = writer.columns(start, tile.columns, writer.size(width))
    index = values.split(row, shape)
    if task.axis >= 0:
        index.insert(task.axis, column)
    write(values, values.at(task.root, index), index, row, column, start, tile.columns)
    return writer.finish(_TEMPLATE, product([ceil_div(product(shape), tile.rows), across]), tile.warps, 1)
