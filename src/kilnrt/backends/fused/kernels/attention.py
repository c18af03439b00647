"""Attention with a running softmax. Masks, grouped heads and rotary embeddings come from `values`."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from kilnrt.backends.fused.kernels.product import dot_precision
from kilnrt.backends.fused.kernels.tiles import Gpu, Tile, write
from kilnrt.backends.fused.source import LATE, LOOP, Index, Kernel, Writer, ceil_div, power_of_two, product
from kilnrt.backends.fused.tasks import Schedule, Task
from kilnrt.backends.fused.values import Values
from kilnrt.backends.fused.views import usual_count
from kilnrt.ir.nodes import arguments, value

# A query that sees no key gets zeros, as in torch.
_TEMPLATE = """
{early}
{wait}
{data}
top = tl.full(({rows}, 1), float("-inf"), tl.float32)
total = tl.zeros(({rows}, 1), tl.float32)
mixed = tl.zeros(({rows}, {width}), tl.float32)
{last_keys}
for start in range(0, {end}, {columns}):
    {loop}
    {step}
attended = mixed * (1 / tl.where(total == 0, 1.0, total))
{late}
"""
_STEP = """higher = tl.maximum(top, tl.max({scores}, 1)[:, None])
shift = tl.where(higher == float("-inf"), 0.0, higher)
{weights} = tl.exp2(({scores} - shift) * {factor})
decay = tl.exp2((top - shift) * {factor})
total = total * decay + tl.sum({weights}, 1)[:, None]
mixed = tl.dot({weights}.to({values}.dtype), {values}, mixed * decay{precision})
top = higher"""


def candidates(schedule: Schedule, task: Task, gpu: Gpu) -> list[Tile]:
    graph, key = schedule.graph, arguments(task.node)["key"]
    shape = graph.shape(task.node)
    keys = power_of_two(max(usual_count(graph, graph.shape(key)[2:3]), 16))
    most = 32768 // (power_of_two(shape[3]) * value(task.node).element_size())
    if usual_count(graph, shape[:3]) <= 64 * gpu.processors:
        settings = [(64, 256, 4, 2), (32, 256, 4, 2), (16, 256, 4, 2), (64, 64, 4, 4)]
    else:
        settings = [(128, 32, 4, 3), (64, 32, 4, 3), (128, 64, 8, 3), (128, 128, 8, 2), (64, 128, 4, 2), (64, 64, 4, 2)]
    tiles = [Tile(rows, min(columns, keys, most), 0, warps, stages) for rows, columns, warps, stages in settings]
    if isinstance(count := graph.shape(key)[2], int) and not arguments(task.node)["is_causal"]:
        # A few keys past the last whole tile get a narrow step of their own, and the loop then needs no mask.
        for number, tile in enumerate(tiles):
            if count > tile.columns and 0 < count % tile.columns <= tile.columns // 2:
                tiles[number] = replace(tile, depth=power_of_two(max(count % tile.columns, 16)))
    return list(dict.fromkeys(tiles))


def generate(schedule: Schedule, task: Task, tile: Tile, gpu: Gpu) -> Kernel:
    writer, graph = Writer(gpu.capability), schedule.graph
    values, given, let = Values(schedule, task, writer), arguments(task.node), writer.let
    query, key, mask = given["query"], given["key"], given["attn_mask"]
    batch, heads, queries, width = graph.shape(query)
    keys, value_width = writer.size(graph.shape(key)[2]), graph.shape(task.node)[3]
    down = ceil_div(queries, tile.rows)
    sample, head, part = values.split(writer.given("tl.program_id(0)"), [batch, heads, down])
    row = writer.rows(part * tile.rows, tile.rows, writer.size(queries))

    def operand(node: Any, position: Any, count: int) -> Any:
        size = graph.shape(node)[3]
        padded = max(power_of_two(size), 16)
        shared_head = head // (heads // graph.shape(node)[1])
        term = values.narrow(node, [sample, shared_head, position, writer.columns(0, padded, size)])
        return let(f"tl.broadcast_to({{}}, ({count}, {padded}))", term)

    def step(start: Index, count: int, limit: Index) -> str:
        """Takes in the `count` keys from `start` on."""
        key_row, key_column = writer.rows(start, count, limit), writer.columns(start, count, limit)
        precision, scale = dot_precision(task.node), width**-0.5 if given["scale"] is None else given["scale"]
        sides = operand(query, row, tile.rows), operand(key, key_row, count)
        scores = let(f"tl.dot({{}}, tl.trans({{}}){precision})", *sides)
        visible = list(key_column.bounds) + [let("{} >= {}", row, key_column)] * given["is_causal"]
        seen = mask and values.at(mask, values.broadcast([sample, head, row, key_column], mask))
        if mask and value(mask).dtype == torch.bool:
            visible.append(seen)
            seen = None
        if seen or scale <= 0:  # Otherwise the scale joins the exponent's factor, and costs nothing.
            scores, scale = let("{} * {} + {}", scores, scale, seen or 0.0), 1
        if visible:
            scores = let("tl.where({}, {}, {})", writer.mask(visible), scores, -math.inf)
        return _STEP.format(
            scores=scores, weights=f"weights{count}", factor=scale * math.log2(math.e), precision=precision,
            values=operand(given["value"], key_row, count),
        )  # fmt: skip

    looped = keys - keys % tile.columns if tile.depth else keys
    steps = {"last_keys": step(looped, tile.depth, keys) if tile.depth else ""}
    steps["step"] = step(writer.given("start", LOOP), tile.columns, looped)
    padded = max(power_of_two(value_width), 16)
    column = writer.columns(0, padded, value_width)
    result, index = values.along_chain({task.node: writer.given("attended", LATE)}, [sample, head, row, column])
    write(values, result, index, row, column, 0, padded)
    one_step = isinstance(keys, int) and keys <= tile.columns
    stops_early = given["is_causal"] and not one_step and part
    end = let("tl.minimum({}, {})", keys, (part + 1) * tile.rows) if stops_early else looped
    return writer.finish(
        _TEMPLATE, product([batch, heads, down]), tile.warps, tile.stages, rows=tile.rows, columns=tile.columns,
        width=padded, end=end, **steps,
    )  # fmt: skip
