"""A large product, as one block for each multiprocessor that loops over tiles.

One warp only loads, into a ring of slots in shared memory. Teams of four warps multiply. Either they share
each tile, as bands of its rows, or they take turns, so that one's epilogue runs beside another's sum.

Tensor cores leave each thread pairs of columns, which are too short to store well. So the copy engine reads
the weights' rows in an order that makes those pairs neighbours, and the epilogue moves no data between threads.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kilnrt.backends.fused.kernels.gluon import function_of, in_gluon
from kilnrt.backends.fused.kernels.product import Accumulator, Generator
from kilnrt.backends.fused.kernels.strips import Order, strip_width
from kilnrt.backends.fused.source import LATE, TYPES, Kernel, Term, product

REGISTERS = {2: 232, 3: 160}
"""For each thread, by the number of teams."""
_LOADER_REGISTERS, _WORKING_REGISTERS = 32, 64
_EARLY_STEPS = 3  # More would hold up the first input where a block starts late.

_TEAM = """
{wait}
for count in range({first}, tl.cdiv({tiles} - tl.program_id(0), tl.num_programs(0)), {stride}):
    number = tl.program_id(0) + count * tl.num_programs(0)
    {before}
    {zeros}
    {take_turn}
    for step in range({steps}):
        place = count * {steps} + step
        mbarrier.wait(full.index(place % {slots}), place // {slots} % 2)
        left = inputs.index(place % {slots} * {bands} + {band})
        {multiply}
        {sums} = warpgroup_mma_wait({pending}, [{sums}])
        mbarrier.arrive(empty.index((place + {slots} - {pending}) % {slots}), pred=step >= {pending})
    {give_turn}
    {drain}
    {after}
"""
_LOADER_AND_KERNEL = """
@gluon.jit
def halves(x):
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))

@gluon.jit
def arranged(x):
    x = tl.reshape(x, ({rows} // 64, 4, 2, 8, {strip} // {run} // 4, {run} // 2, 4, 2))
    return tl.convert_layout(tl.reshape(tl.permute(x, (0, 2, 1, 3, 4, 6, 5, 7)), ({rows}, {strip})), LAYOUT, True)

@gluon.jit
def load_weights({arguments}, slot, step, column):
    mbarrier.expect(full.index(slot), {input_bytes} + {weight_bytes})
    {copy_weights}

@gluon.jit
def load({arguments}):
    for first in tl.static_range({early}):  # Weights need not wait for the previous kernel.
        load_weights({arguments}, first, first, tl.program_id(0) % {across} * {columns})
    {wait}
    for count in range(tl.cdiv({tiles} - tl.program_id(0), tl.num_programs(0))):
        number = tl.program_id(0) + count * tl.num_programs(0)
        top, column = number // {across} * {height}, number % {across} * {columns}
        for step in range({steps}):
            place = count * {steps} + step
            slot, start = place % {slots}, step * {depth}
            mbarrier.wait(empty.index(slot), (place // {slots} + 1) % 2)
            if place >= {early}:
                if {needs_weights}:
                    load_weights({arguments}, slot, step, column)
                else:
                    mbarrier.expect(full.index(slot), {input_bytes})
            for band in tl.static_range({bands}):
                copy_tile({matrix}, [top + band * {rows}, start], full.index(slot), inputs.index(slot * {bands} + band))

@gluon.jit
def kernel({parameters}):
    full = tl.allocate_shared_memory(tl.int64, [{slots}, 1], mbarrier.MBarrierLayout())
    empty = tl.allocate_shared_memory(tl.int64, [{slots}, 1], mbarrier.MBarrierLayout())
    turn = tl.allocate_shared_memory(tl.int64, [{teams}, 1], mbarrier.MBarrierLayout())
    inputs = tl.allocate_shared_memory({dtype}, [{slots} * {bands}, {rows}, {depth}], {matrix}.layout)
    {allocate}
    for slot in tl.static_range({slots}):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count={bands})
    for team in tl.static_range({teams}):
        mbarrier.init(turn.index(team), count=1)
    tl.warp_specialize([{parts}, (load, ({arguments}))], {warps}, {registers})
"""


class Persistent(Generator):
    def kernel(self) -> Kernel:
        tile, shape, teams = self.tile, self.product, range(self.tile.teams)
        tiles = product([self.down, self.across])
        matrices = {piece: self._weight_matrix(piece.columns) for piece in self.accumulators}
        fields: dict[str, Any] = {
            "tiles": self.writer.size(tiles), "steps": self.steps, "slots": tile.stages, "bands": self._bands,
            "matrix": self.input_matrix(self._band_rows),
        }  # fmt: skip
        # With a whole number of blocks for each column of tiles, a block stays in its column.
        most = self.gpu.processors // self.across * self.across if tile.keeps else self.gpu.processors
        blocks = min(tiles, most) if isinstance(tiles, int) else ("min", tiles, most)
        team = self.writer.finish(_TEAM, blocks, tile.warps, 1, **fields, **self._summation(), **self._epilogues())

        parameters = function_of(team).partition("(")[2].partition(")")[0]
        arguments = ", ".join(["full, empty, turn, inputs", *(f"weights_{piece}" for piece in matrices), parameters])
        dtype, step_bytes = TYPES[shape.dtype][1], tile.depth * shape.dtype.itemsize
        allocate, copy = [], []
        for piece, matrix in matrices.items():
            box = [self.steps if tile.keeps else tile.stages, *self._weight_box(piece.columns)]
            first = f"(column + {piece.left + piece.half * shape.width}) // {4 * self._run}"
            slot = f"weights_{piece}.index({'step' if tile.keeps else 'slot'})"
            allocate.append(f"weights_{piece} = tl.allocate_shared_memory({dtype}, {box}, {matrix}.layout)")
            copy.append(f"copy_tile({matrix}, [{first}, 0, 0, 0, step * {tile.depth}], full.index(slot), {slot})")
        rest = _LOADER_AND_KERNEL.format(
            **fields, parameters=parameters, arguments=arguments, dtype=dtype, teams=tile.teams, run=self._run,
            rows=self._band_rows, height=tile.rows, columns=tile.columns, depth=tile.depth, across=self.across,
            strip=strip_width(self.task), wait="gdc_wait()" if self.gpu.capability else "",
            needs_weights="count == 0" if tile.keeps else True, input_bytes=tile.rows * step_bytes,
            weight_bytes=sum(piece.columns for piece in matrices) * step_bytes,
            allocate="\n    ".join(allocate), copy_weights="\n    ".join(copy),
            early=min(self.steps, tile.stages, _EARLY_STEPS),
            parts=", ".join(f"(work, ({number}, {arguments}))" for number in teams),
            warps=[tile.warps] * (tile.teams - 1) + [1],
            registers=[REGISTERS[tile.teams]] * (tile.teams - 1) + [_LOADER_REGISTERS],
        )  # fmt: skip
        work = function_of(team).replace(f"kernel({parameters})", f"work(team: tl.constexpr, {arguments})")
        return in_gluon(team, work + rest, self._run, 4, 8 * shape.dtype.itemsize)

    @property
    def _bands(self) -> int:
        return 1 if self.tile.turns else self.tile.teams

    @property
    def _band_rows(self) -> int:
        return self.tile.rows // self._bands

    @property
    def _run(self) -> int:
        """The neighbouring columns of one thread, which make a store of 16 bytes."""
        return 16 if self.product.schedule.stored[self.task.root].buffer.dtype.itemsize == 1 else 8

    def _weight_box(self, columns: int) -> list[int]:
        """The axes are runs of four threads, a thread's pairs, the threads, a pair, and the sum."""
        return [columns // (4 * self._run), self._run // 2, 4, 2, self.tile.depth]

    def _weight_matrix(self, columns: int) -> str:
        shape, run = self.product, self._run
        sizes = *self._weight_box(shape.width * len(self.task.accumulators))[:-1], shape.padded_depth
        strides = *(rows * shape.padded_depth for rows in (4 * run, 2, run, 1)), 1
        return self.writer.matrix(shape.weights(), shape.dtype, sizes, strides, self._weight_box(columns))

    def _rows(self, *tags: str) -> Term:
        """In the order in which tensor cores give them to the threads."""
        writer, band = self.writer, 0 if self.tile.turns else self.writer.given("team")
        place = writer.let(f"tl.arange(0, {self._band_rows})[:, None]")
        row = writer.let("{0} // 64 * 64 + {0} // 8 % 4 * 16 + {0} // 32 % 2 * 8 + {0} % 8", place)
        return writer.bounded(
            row + (self.first_row + band * self._band_rows), self.tile.rows, writer.size(self.row_count)
        )

    def _summation(self) -> dict[str, Any]:
        tile, shape, rows = self.tile, self.product, self._band_rows
        sums = ", ".join(f"all_{piece}" for piece in self.accumulators)
        # Several instructions share one read of the input if it is in registers. Those must then wait for
        # each step to end, which costs nothing while other teams multiply.
        pending = 1 if tile.turns or len(self.accumulators) == 1 else 0
        zeros, multiply = [], []
        for piece in self.accumulators:
            layout = f"tl.NVMMADistributedLayout([3, 0], [4, 1], [16, {piece.columns}, {32 // shape.dtype.itemsize}])"
            zeros.append(f"all_{piece} = tl.zeros(({rows}, {piece.columns}), {self.sum_type}, {layout})")
            slot = "step" if tile.keeps else f"place % {tile.stages}"
            right = f"weights_{piece}.index({slot}).reshape(({piece.columns}, {tile.depth})).permute((1, 0))"
            if not pending:
                operand = f"tl.DotOperandLayout(0, {layout}, {4 // shape.dtype.itemsize})"
                first = piece is self.accumulators[0]
                multiply.append(
                    f"left = left.load({operand})" if first else f"left = tl.convert_layout(left, {operand})"
                )
            multiply.append(f"all_{piece} = warpgroup_mma(left, {right}, all_{piece}, is_async=True)")
        last = f"empty.index((count * {self.steps} + {self.steps - 1}) % {tile.stages})"
        turns = {
            "first": "team", "stride": tile.teams, "band": 0,
            "take_turn": f"mbarrier.wait(turn.index(team), (count // {tile.teams} + (team == 0)) % 2)",
            "give_turn": f"mbarrier.arrive(turn.index((team + 1) % {tile.teams}))",
        }  # fmt: skip
        together = {"first": 0, "stride": 1, "band": "team", "take_turn": "", "give_turn": ""}
        return (turns if tile.turns else together) | {
            "zeros": "\n".join(zeros), "multiply": "\n".join(multiply), "sums": sums, "pending": pending,
            "drain": f"{sums} = warpgroup_mma_wait(0, [{sums}])\nmbarrier.arrive({last})" * pending,
        }  # fmt: skip

    def _epilogues(self) -> dict[str, str]:
        width, writer, rows = strip_width(self.task), self.writer, self._band_rows // 32
        lefts, halves = range(0, self.tile.columns, width), range(len(self.task.accumulators))
        after = [line for piece in self.accumulators for line in _split(f"all_{piece}", piece, width)]
        if self.tile.rolls:
            self._epilogue(Accumulator(0, 0, width), writer.given("strip", LATE) * width)
            before = (order := Order(writer)).of_rows()
            moves = [f"sum{half}_{left - width} = sum{half}_{left}" for left in lefts[1:] for half in halves]
            after.append(f"for strip in range({len(lefts)}):")
            after += [f"    {line}" for line in order.of_strip(writer.statements) + moves]
        else:
            strips = []
            for left in lefts:
                known = len(writer.statements)
                self._epilogue(Accumulator(0, left, width))
                strips.append(writer.statements[known:])
            before, sums = (order := Order(writer)).of_rows(), rows * width // 4 * len(halves)
            free = REGISTERS[self.tile.teams] - _WORKING_REGISTERS - sums * len(strips)
            early, *rest = order.ahead(strips, rows, width // 4, free, sums)
            before, after = before + early, after + [line for part in rest for line in part]
        return {"before": "\n".join(before), "after": "\n".join(after)}


def _split(name: str, piece: Accumulator, width: int) -> list[str]:
    if piece.columns == width:
        return [f"{piece} = arranged({name})"]
    half = piece.columns // 2
    parts = {f"{name}{side}": replace(piece, left=piece.left + side * half, columns=half) for side in (0, 1)}
    return [f"{', '.join(parts)} = halves({name})", *(line for part in parts.items() for line in _split(*part, width))]
