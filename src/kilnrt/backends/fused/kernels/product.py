"""The matrix product behind linear layers and convolutions, with its epilogue.

A convolution is the same product with another rule for where a row's elements lie.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.fused.kernels.operands import Product, uses_tf32
from kilnrt.backends.fused.kernels.tiles import Gpu, Tile, write
from kilnrt.backends.fused.source import DATA, LATE, LOOP, TYPES, Index, Kernel, Term, Writer, ceil_div, product
from kilnrt.backends.fused.tasks import Buffer, Schedule, Task
from kilnrt.backends.fused.values import Values
from kilnrt.ir.nodes import value

_LOOP = """
{early}
{wait}
{data}
{zeros}
for step in range({steps}):
    {loop}
    {dots}
"""
# The block that finishes last adds the parts, always in the same order, and resets the counter.
_REDUCTION = """
{spill}
tl.debug_barrier()
if tl.atomic_add({counter}, 1) == {last}:
    tl.store({counter}, 0)
    {gather}
    {late}
"""
# Up to this many results a thread, the epilogue's operands are read before the loop instead of after it.
_EARLY_ELEMENTS = 32


def dot_precision(node: Node) -> str:
    if value(node).dtype != torch.float32:
        return ""
    return f', input_precision="{"tf32" if uses_tf32(node) else "tf32x3"}"'


def pieces(columns: int) -> list[tuple[int, int]]:
    """Triton's tiles are powers of two, so one of 192 columns is 128 and then 64. Each is (start, width)."""
    first = 1 << (columns.bit_length() - 1)
    return [(0, first)] + [(first, columns - first)] * (columns > first)


@dataclass(frozen=True)
class Accumulator:
    """One piece of a tile. `half` is which half of a gated layer it holds."""

    half: int
    left: int
    columns: int

    def __str__(self) -> str:
        return f"sum{self.half}_{self.left}"


class Generator:
    def __init__(self, schedule: Schedule, task: Task, tile: Tile, gpu: Gpu) -> None:
        self.task, self.tile, self.gpu, self.product = task, tile, gpu, Product(schedule, task)
        self.sum_type = TYPES[self.product.sum_dtype][1]
        self.writer = writer = Writer(gpu.capability)
        self.values = Values(schedule, task, writer)
        self.row_count = product(self.product.row_shape)
        self.across, self.down = (ceil_div(self.product.width, tile.columns), ceil_div(self.row_count, tile.rows))
        block = writer.given("number" if tile.teams else "tl.program_id(0)")
        self.number, self.split = block // tile.splits, block % tile.splits
        self.first_row, self.first_column = (
            self.number // self.across * tile.rows,
            self.number % self.across * tile.columns,
        )
        self.steps = ceil_div(self.product.depth, tile.depth * tile.splits)
        self.accumulators = [
            Accumulator(half, *columns) for columns in pieces(tile.columns) for half in range(len(task.accumulators))
        ]

    def kernel(self) -> Kernel:
        tile, writer = self.tile, self.writer
        template, fields = self.summation()
        for piece in self.accumulators[:: len(self.task.accumulators)]:
            self._epilogue(piece)
        template += "{late}" if tile.splits == 1 else _REDUCTION
        fields |= {} if tile.splits == 1 else self._reduction()
        blocks = product([self.down, self.across, tile.splits])
        return replace(writer.finish(template, blocks, tile.warps, tile.stages, **fields), registers=tile.registers)

    def summation(self) -> tuple[str, dict[str, Any]]:
        """The template that fills the accumulators, and its fields."""
        zeros = (f"{s} = tl.zeros(({self.tile.rows}, {s.columns}), {self.sum_type})" for s in self.accumulators)
        return _LOOP, {"zeros": "\n".join(zeros), "steps": self.steps, "dots": "\n".join(self._dots())}

    def input_matrix(self, rows: int) -> str:
        shape, size = self.product, (self.row_count, self.product.depth)
        assert shape.plain
        return self.writer.matrix(shape.plain.buffer, shape.dtype, size, (shape.depth, 1), [rows, self.tile.depth])

    def weight_matrix(self, columns: int) -> str:
        shape = self.product
        size = len(value(shape.weight)), shape.padded_depth
        return self.writer.matrix(shape.weights(), shape.dtype, size, (size[1], 1), [columns, self.tile.depth])

    def first_weight(self, piece: Accumulator) -> Index:
        return self.first_column + piece.left + piece.half * self.product.width

    def _dots(self) -> list[str]:
        tile, shape, writer = self.tile, self.product, self.writer
        step, reach = (self.split * self.steps + writer.given("step", LOOP), tile.depth * tile.splits * self.steps)
        start, lines = step * tile.depth, []

        def copied(matrix: str, top: Index) -> Term:
            return writer.let(f"{matrix}.load([{{}}, {{}}])", top, start)

        if tile.bulk and shape.plain:
            left = copied(self.input_matrix(tile.rows), self.first_row)
        else:
            left = writer.let(f"tl.broadcast_to({{}}, ({tile.rows}, {tile.depth}))", self._left(step, reach))
        for piece in self.accumulators:
            if tile.bulk:
                right = copied(self.weight_matrix(piece.columns), self.first_weight(piece))
            else:
                row = writer.rows(self.first_column + piece.left, piece.columns, shape.width, tile=tile.columns)
                along = writer.columns(start, tile.depth, shape.padded_depth, tile=reach)
                offset = (row + piece.half * shape.width) * shape.padded_depth + along
                right = writer.load(shape.weights(), shape.dtype, offset, ())
            setting = f", out_dtype={self.sum_type}" if shape.is_quantized else dot_precision(shape.node)
            lines.append(f"{piece} = tl.dot({left}, tl.trans({right}), {piece}{setting})")
        return lines

    def _left(self, step: Index, reach: int) -> Term:
        """The tile of the input for one step of the sum."""
        shape, values, writer, depth = self.product, self.values, self.writer, self.tile.depth
        index = shape.row_index(values, self._rows())
        along = writer.columns(step * depth, depth, shape.depth, tile=reach)
        if shape.is_linear:
            node, index = values.through_views(shape.source, [*index, along])  # type: ignore[assignment]
            return values.narrow(node.args[0] if shape.norm else node, index, along.bounds, shape.is_quantized)
        if not shape.channels_inner:
            channel, *taps = values.split(along, [shape.channels, *shape.window])
        elif shape.channels % depth == 0:  # A step stays within one tap, which saves a division for each element.
            *taps, part = values.split(step, [*shape.window, shape.channels // depth])
            channel = writer.columns(part * depth, depth, depth)  # As a multiple, which lets Triton load vectors.
        else:
            *taps, channel = values.split(along, [*shape.window, shape.channels])
        position, inside = values.tap(shape.node, [index[0], 0, *index[1:]], taps)
        return values.narrow(shape.source, [index[0], channel, *position], inside + along.bounds, shape.is_quantized)

    def _rows(self, *tags: str) -> Term:
        return self.writer.rows(self.first_row, self.tile.rows, self.writer.size(self.row_count), *tags)

    def _epilogue(self, piece: Accumulator, shift: Index = 0) -> None:
        first, width = piece.left + shift, piece.columns
        task, tile, shape, values, writer = self.task, self.tile, self.product, self.values, self.writer
        results = tile.rows * tile.columns * len(task.accumulators) // (32 * tile.warps)
        tags = () if results <= _EARLY_ELEMENTS or tile.teams else (LATE,)
        row = self._rows(*tags)
        column = writer.columns(self.first_column + first, width, shape.width, *tags, tile=tile.columns)
        index = shape.row_index(values, row)
        index.insert(len(index) if shape.is_linear else 1, column)
        known: dict[Node, Term] = {}
        for half, node in enumerate(task.accumulators):
            result, place = writer.given(str(replace(piece, half=half)), LATE, DATA), column + half * shape.width
            if shape.is_quantized:
                result = writer.let(
                    "{}.to(tl.float32) * {}", result, writer.load(shape.scales(), torch.float32, place, ())
                )
            if shape.norm:
                mean, scale = values.row_statistics(shape.norm, values.through_views(shape.source, [*index[:-1], 0])[1])
                result = result - mean * writer.load(shape.weight_sums(), torch.float32, place, ()) if mean else result
                result = result * scale
            shifts = shape.shifts()
            known[node] = result + writer.load(shifts, torch.float32, place, ()) if shifts else result
        write(values, *values.along_chain(known, index), row, column, self.first_column + first, width)

    def _reduction(self) -> dict[str, Any]:
        tile, writer = self.tile, self.writer
        tiles, size = (product([self.down, self.across]), tile.rows * tile.columns * len(self.task.accumulators))
        dtype = self.product.sum_dtype
        parts = writer.pointer(Buffer(dtype, product([tiles, tile.splits, size])), dtype)
        counters = writer.pointer(self.product.schedule.counters, torch.int32)
        spill, gather, offset = [], [], 0
        for piece in self.accumulators:
            name, width = str(piece), piece.columns
            within = f"{offset} + tl.arange(0, {tile.rows})[:, None] * {width} + tl.arange(0, {width})[None, :]"
            spill.append(f"tl.store({parts} + tl.program_id(0) * {size} + {within}, {name})")
            places = (
                f"{parts} + ({self.number} * {tile.splits} + {split}) * {size} + {within}"
                for split in range(tile.splits)
            )
            gather.append(f"{name} = " + " + ".join(f'tl.load({place}, cache_modifier=".cg")' for place in places))
            offset += tile.rows * width
        return {
            "spill": "\n".join(spill),
            "gather": "\n".join(gather),
            "counter": f"{counters} + {self.number}",
            "last": tile.splits - 1,
        }
