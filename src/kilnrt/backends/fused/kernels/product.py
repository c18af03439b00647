"""The matrix product behind linear layers and convolutions, with its epilogue.

A convolution is the same product with another rule for where a row's elements lie. A norm in front of a
linear layer costs no pass of its own: its gain is folded into the weights, and the epilogue finishes it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from kilnrt.backends.fused.kernels.tiles import Gpu, Tile, write
from kilnrt.backends.fused.source import DATA, LATE, LOOP, Index, Kernel, Term, Writer, ceil_div, product
from kilnrt.backends.fused.support import NORMS
from kilnrt.backends.fused.tasks import Buffer, Schedule, Task
from kilnrt.backends.fused.values import Values
from kilnrt.backends.fused.views import VIEWS
from kilnrt.ir.nodes import allows_tf32, arguments, aten, is_op, value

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
_WEIGHT_ALIGNMENT = 16


def dot_precision(node: Node) -> str:
    if value(node).dtype != torch.float32:
        return ""
    return f', input_precision="{"tf32" if allows_tf32([node]) else "tf32x3"}"'


class Product:
    """The sizes of a task's product, and its weights as the kernel wants them."""

    def __init__(self, schedule: Schedule, task: Task) -> None:
        self.schedule, self.graph = schedule, schedule.graph
        self.node: Any = task.node
        given = arguments(task.node)
        self.source, self.weight, self.bias = given["input"], given["weight"], given["bias"]
        self.dtype, self.is_linear = value(self.weight).dtype, is_op(self.node, aten.linear.default)
        self.row_shape = list(self.graph.shape(self.node))
        self.width = self.row_shape.pop(-1 if self.is_linear else 1) // len(task.accumulators)
        self.channels, *self.window = value(self.weight).shape[1:]
        self.depth = self.channels * math.prod(self.window)
        self.padded_depth = ceil_div(self.depth, _WEIGHT_ALIGNMENT) * _WEIGHT_ALIGNMENT
        base = self.source
        while is_op(base, *VIEWS) and base not in schedule.stored:
            base = base.args[0]
        self.norm = base if is_op(base, *NORMS) and base not in schedule.stored else None
        # The sum runs along the input's memory: channels first, or for a plain NCHW image the window's rows.
        stored = schedule.stored.get(self.source)
        self.channels_inner = stored is None or stored.order[-1] == 1 or math.prod(self.window) == 1

    def plain_input(self) -> Buffer | None:
        """The buffer that the input is, if it lies in memory as one matrix of aligned rows."""
        settings = self.node.args[3:5]
        pointwise = self.is_linear or (math.prod((*self.window, *settings[0])) == 1 and not any(settings[1]))
        if not pointwise or self.depth * self.dtype.itemsize % 16:
            return None
        node, rank = self.source, value(self.source).ndim
        order = list(range(rank)) if self.is_linear else [0, *range(2, rank), 1]

        def matches(other: Iterable[int]) -> bool:
            shape = self.graph.shape(node)
            return [axis for axis in order if shape[axis] != 1] == [axis for axis in other if shape[axis] != 1]

        while node not in self.schedule.stored:
            if is_op(node, aten.permute.default):
                order = [node.args[1][axis] for axis in order]
            elif is_op(node, aten.reshape.default) and matches(range(len(order))):
                order = list(range(value(node.args[0]).ndim))
            elif node is not self.norm:
                return None
            node = node.args[0]
        return self.schedule.stored[node].buffer if matches(self.schedule.stored[node].order) else None

    def weights(self) -> Buffer:
        def make() -> torch.Tensor:
            return F.pad(self._folded_weights(), (0, self.padded_depth - self.depth))

        return self.schedule.constant((self.weight.target, self.norm, self.channels_inner), self.dtype, make)

    def weight_sums(self) -> Buffer:
        """What the product gives for a row of ones, and so what a row's mean adds to it."""
        return self.schedule.constant((self.node, "sums"), torch.float32, lambda: self._folded_weights().float().sum(1))

    def shifts(self) -> Buffer | None:
        norm_bias = self.norm and arguments(self.norm).get("bias")

        def make() -> torch.Tensor:
            weight = self.schedule.weight
            shift = weight(self.bias).float().expand(len(value(self.weight))) if self.bias else 0
            return shift + (weight(self.weight).float() * weight(norm_bias)).sum(1) if norm_bias else shift  # type: ignore[return-value]

        return self.schedule.constant((self.node, "shifts"), torch.float32, make) if self.bias or norm_bias else None

    def _folded_weights(self) -> torch.Tensor:
        weight = self.schedule.weight(self.weight)
        if gain := self.norm and arguments(self.norm)["weight"]:
            weight = (weight.float() * self.schedule.weight(gain)).to(self.dtype)
        if self.dtype == torch.float32 and allows_tf32([self.node]):
            weight = _for_tf32(weight)
        return (weight.movedim(1, -1) if self.channels_inner else weight).flatten(1)


def _for_tf32(weight: torch.Tensor) -> torch.Tensor:
    """Tensor cores cut FP32 down to TF32 without rounding, which would shrink every layer's result a little.

    So the weights are rounded here, after gaining what the cut takes from the input on average.
    """
    bits = (weight * (1 + 2**-11 / (2 * math.log(2)))).contiguous().view(torch.int32)
    return ((bits + 0x1000) & -0x2000).view(torch.float32)


def pieces(columns: int) -> list[tuple[int, int]]:
    """Triton's tiles are powers of two, so one of 192 columns is 128 and then 64. Each is (start, width)."""
    first = 1 << (columns.bit_length() - 1)
    return [(0, first)] + [(first, columns - first)] * (columns > first)


def generate(schedule: Schedule, task: Task, tile: Tile, gpu: Gpu) -> Kernel:
    return _Generator(schedule, task, tile, gpu).kernel()


class _Generator:
    def __init__(self, schedule: Schedule, task: Task, tile: Tile, gpu: Gpu) -> None:
        self.task, self.tile, self.product = task, tile, Product(schedule, task)
        self.writer = writer = Writer(gpu.capability)
        self.values = Values(schedule, task, writer)
        self.row_count = product(self.product.row_shape)
        self.across, self.down = (ceil_div(self.product.width, tile.columns), ceil_div(self.row_count, tile.rows))
        block = writer.given("tl.program_id(0)")
        self.number, self.split = block // tile.splits, block % tile.splits
        self.first_row, self.first_column = (
            self.number // self.across * tile.rows,
            self.number % self.across * tile.columns,
        )
        self.steps = ceil_div(self.product.depth, tile.depth * tile.splits)
        # Each accumulator is (name, which half of a gated layer, first column, width).
        self.accumulators = [
            (f"sum{half}_{start}", half, start, width)
            for start, width in pieces(tile.columns)
            for half in range(len(task.accumulators))
        ]

    def kernel(self) -> Kernel:
        tile, writer = self.tile, self.writer
        fields = {
            "zeros": "\n".join(
                f"{name} = tl.zeros(({tile.rows}, {w}), tl.float32)" for name, _, _, w in self.accumulators
            ),
            "steps": self.steps,
            "dots": "\n".join(self._dots()),
        }
        for start, width in pieces(tile.columns):
            self._epilogue(start, width)
        template = _LOOP + ("{late}" if tile.splits == 1 else _REDUCTION)
        fields |= {} if tile.splits == 1 else self._reduction()
        blocks = product([self.down, self.across, tile.splits])
        return replace(writer.finish(template, blocks, tile.warps, tile.stages, **fields), registers=tile.registers)

    def _dots(self) -> list[str]:
        tile, shape, writer = self.tile, self.product, self.writer
        step, reach = (self.split * self.steps + writer.given("step", LOOP), tile.depth * tile.splits * self.steps)
        start, dtype, weights = step * tile.depth, shape.dtype, shape.weights()
        if tile.bulk and (matrix := shape.plain_input()):
            left = writer.load_tile(
                matrix, dtype, (self.row_count, shape.depth), (self.first_row, start), (tile.rows, tile.depth)
            )
        else:
            left = writer.let(f"tl.broadcast_to({{}}, ({tile.rows}, {tile.depth}))", self._left(step, reach))
        lines = []
        for name, half, first, width in self.accumulators:
            top = self.first_column + first
            if tile.bulk:
                size = len(value(shape.weight)), shape.padded_depth
                right = writer.load_tile(weights, dtype, size, (top + half * shape.width, start), (width, tile.depth))
            else:
                row = writer.rows(top, width, shape.width, tile=tile.columns) + half * shape.width
                along = writer.columns(start, tile.depth, shape.padded_depth, tile=reach)
                right = writer.load(weights, dtype, row * shape.padded_depth + along, ())
            lines.append(f"{name} = tl.dot({left}, tl.trans({right}), {name}{dot_precision(shape.node)})")
        return lines

    def _left(self, step: Index, reach: int) -> Term:
        """The tile of the input for one step of the sum."""
        shape, values, writer, depth = self.product, self.values, self.writer, self.tile.depth
        index = values.split(self._rows(), shape.row_shape)
        along = writer.columns(step * depth, depth, shape.depth, tile=reach)
        if shape.is_linear:
            node, index = values.through_views(shape.source, [*index, along])  # type: ignore[assignment]
            return values.narrow(node.args[0] if shape.norm else node, index, along.bounds)
        if not shape.channels_inner:
            channel, *taps = values.split(along, [shape.channels, *shape.window])
        elif shape.channels % depth == 0:  # A step stays within one tap, which saves a division for each element.
            *taps, part = values.split(step, [*shape.window, shape.channels // depth])
            channel = writer.columns(part * depth, depth, depth)  # As a multiple, which lets Triton load vectors.
        else:
            *taps, channel = values.split(along, [*shape.window, shape.channels])
        position, inside = values.tap(shape.node, [index[0], 0, *index[1:]], taps)
        return values.narrow(shape.source, [index[0], channel, *position], inside + along.bounds)

    def _rows(self, *tags: str) -> Term:
        return self.writer.rows(self.first_row, self.tile.rows, self.writer.size(self.row_count), *tags)

    def _epilogue(self, first: int, width: int) -> None:
        task, tile, shape, values, writer = self.task, self.tile, self.product, self.values, self.writer
        results = tile.rows * tile.columns * len(task.accumulators) // (32 * tile.warps)
        tags = () if results <= _EARLY_ELEMENTS else (LATE,)
        row = self._rows(*tags)
        column = writer.columns(self.first_column + first, width, shape.width, *tags, tile=tile.columns)
        index = values.split(row, shape.row_shape)
        index.insert(len(index) if shape.is_linear else 1, column)
        known: dict[Node, Term] = {}
        for half, node in enumerate(task.accumulators):
            result, place = writer.given(f"sum{half}_{first}", LATE, DATA), column + half * shape.width
            if shape.norm:
                mean, scale = values.row_statistics(shape.norm, values.through_views(shape.source, [*index[:-1], 0])[1])
                result = result - mean * writer.load(shape.weight_sums(), torch.float32, place, ()) if mean else result
                result = result * scale
            shifts = shape.shifts()
            known[node] = result + writer.load(shifts, torch.float32, place, ()) if shifts else result

        def fetch(operand: Node) -> Term:
            return known.get(operand) or values.at(operand, values.broadcast(index, operand))

        for node in task.chain:
            if is_op(node, *VIEWS):
                known[node], index = known[node.all_input_nodes[0]], values.out_of(node, index)
            else:
                known[node] = values.compute(node, fetch)
        write(values, known[task.root], index, row, column, self.first_column + first, width)

    def _reduction(self) -> dict[str, Any]:
        tile, writer = self.tile, self.writer
        tiles, size = (product([self.down, self.across]), tile.rows * tile.columns * len(self.task.accumulators))
        parts = writer.pointer(Buffer(torch.float32, product([tiles, tile.splits, size])), torch.float32)
        counters = writer.pointer(self.product.schedule.counters, torch.int32)
        spill, gather, offset = [], [], 0
        for name, _, _, width in self.accumulators:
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
