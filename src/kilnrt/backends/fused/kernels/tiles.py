"""What the templates share: tile settings, the GPU's limits, and writing a finished tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kilnrt.backends.fused.source import LATE, Index, Term
from kilnrt.backends.fused.values import Values, working_type
from kilnrt.ir.nodes import value


@dataclass(frozen=True)
class Gpu:
    """`capability` is 90 for compute capability 9.0, and `None` for Triton's interpreter."""

    capability: int | None
    processors: int
    shared_bytes: int


@dataclass(frozen=True)
class Tile:
    """`depth` is the step along a product's sum, and `splits` shares that sum among blocks.

    For attention, `depth` is the width of the step that takes the keys past the last whole tile.

    `registers` caps those of a thread, so that more blocks fit a multiprocessor.
    `bulk` reads through Hopper's copy engine. `alone` asks for over half of the shared memory: blocks that
    start early would otherwise crowd onto the multiprocessors that the previous kernel left idle.
    `preloads` brings all of a block's weights on chip before the previous kernel ends, and leaves `stages` to
    the input.

    With `teams`, a block stays resident and loops over tiles. Its teams of warps share each tile, or take `turns`.
    It `keeps` its weights on chip if it stays in one column of tiles. An epilogue that `rolls` is a loop.
    """

    rows: int
    columns: int
    depth: int = 0
    warps: int = 4
    stages: int = 1
    splits: int = 1
    registers: int | None = None
    bulk: bool = False
    alone: bool = False
    preloads: bool = False
    teams: int = 0
    turns: bool = False
    keeps: bool = False
    rolls: bool = False


def write(
    values: Values, result: Term, index: Sequence[Index], rows: Term, columns: Term, start: Index, width: int
) -> None:
    """Store a tile of the task's root, and its row sums if a norm needs them.

    `rows` and `columns` bound the tile, whose columns are the `width` from `start` on.
    """
    task, writer, dtype = values.task, values.writer, value(values.task.root).dtype
    narrow = values.convert(result, working_type(dtype), dtype)
    if task.stores:
        buffer = values.schedule.stored[task.root].buffer
        content = values.steps[result] if values.schedule.is_quantized(task.root) else narrow
        writer.store(buffer, buffer.dtype, values.offset(task.root, index), content, rows.bounds + columns.bounds)
    if (sums := task.sums) is None:
        return
    # The sums are of the rounded values, since those are what the norm will read.
    kept = values.convert(narrow, dtype, sums.buffer.dtype)
    kept = writer.let(f"{{}} + tl.zeros((1, {width}), tl.float32)", kept)
    if mask := writer.mask(columns.bounds):
        kept = writer.let("tl.where({}, {}, 0.0)", mask, kept)
    # A tile wider than a group puts its sum in its first slot, and zeros in the others.
    count = width // sums.group
    slot = writer.columns(start // sums.group, count, sums.slots, LATE, tile=sums.slots + 1)
    offset = values.sums_offset(sums, index) + slot
    for position, template in enumerate(("{0}", "{0} * {0}")):
        total = writer.let(f"tl.where(tl.arange(0, {count})[None, :] == 0, tl.sum({template}, 1)[:, None], 0.0)", kept)
        writer.store(sums.buffer, sums.buffer.dtype, offset + position * sums.slots, total, rows.bounds)
