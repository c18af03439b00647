"""Which tiles are worth timing for a product. A rough model of the GPU ranks them, and timing decides."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from kilnrt.backends.fused.kernels import persistent_tiles
from kilnrt.backends.fused.kernels.operands import Product
from kilnrt.backends.fused.kernels.product import pieces
from kilnrt.backends.fused.kernels.tiles import Gpu, Tile
from kilnrt.backends.fused.source import ceil_div, is_hopper_or_later, power_of_two
from kilnrt.backends.fused.tasks import Schedule, Task
from kilnrt.backends.fused.views import usual_count

SHAPES_TO_TIME, PRELOADING_SHAPES_TO_TIME = 5, 5
# What one multiprocessor does in a microsecond, and the fixed costs, as measured on Hopper.
_BYTES, _SHARED_BYTES, _OPERATIONS, _RESULTS = 75e3, 220e3, 5.5e6, 12e3
_STEP_US, _SPLIT_US, _BLOCK_US = 0.03, 1.3, 1.5
_SLOWNESS = {1: 0.5, 2: 1, 4: 4}  # Of the tensor cores, by the bytes of an operand.
_RESIDENT_RESULTS = 2 * 128 * 128
_RESERVED_BYTES = 2048
_BYTES_IN_FLIGHT, _MAX_UNROLLED = 32768, 16
_LATE_SHARE = 0.3  # Of preloaded weights, which the kernel still has to wait for.


def candidates(schedule: Schedule, task: Task, gpu: Gpu) -> list[Tile]:
    product, halves = Product(schedule, task), len(task.accumulators)
    height, item = usual_count(schedule.graph, product.row_shape), product.dtype.itemsize
    narrowest = task.sums.group if task.sums else 16

    def blocks(rows: int, columns: int, splits: int) -> int:
        return ceil_div(height, rows) * ceil_div(product.width, columns) * splits

    def cost(shape: tuple[int, int, int]) -> float:
        rows, columns, splits = shape
        depth, results = product.depth / splits, rows * columns * halves
        loading = (rows + columns * halves) * depth * item / _BYTES
        multiplying = (
            2
            * results
            * depth
            / _OPERATIONS
            * (1 if rows >= 64 else 4)
            * (1.3 if results > 128 * 128 else 1)
            * _SLOWNESS[item]
        )
        reducing = _reducing(splits, results)
        waves = ceil_div(blocks(*shape), gpu.processors)
        # Blocks that share a multiprocessor hide each other's start and epilogue.
        together = min(waves, max(_RESIDENT_RESULTS // results, 1), 4)
        fixed = results / _RESULTS + depth / 128 * _STEP_US + _BLOCK_US + reducing
        return waves * (max(loading, multiplying) + fixed / together)

    shapes = [
        (rows, columns, splits)
        for rows, columns, splits in itertools.product(
            (16, 32, 64, 128, 256), (16, 32, 48, 64, 96, 128, 192, 256), (1, 2, 3, 4, 6, 8)
        )
        if rows <= max(power_of_two(height), 16)
        and (rows <= 128 or product.is_linear or product.channels % 8 == 0)
        and (columns % 3 or (product.width % columns == 0 and 64 <= rows <= 128))
        and (columns < 256 or rows == 128)
        and narrowest <= pieces(columns)[-1][1]
        and columns <= max(power_of_two(product.width), narrowest)
        and rows * columns * halves * max(item, 2) <= 128 * 256 * 2
        and (splits == 1 or (product.depth >= 128 * splits and blocks(rows, columns, splits) <= 2 * gpu.processors))
    ]
    ranked = sorted(shapes, key=cost)
    # The model knows least about splitting, so both kinds are always timed.
    whole = [shape for shape in ranked if shape[2] == 1][: SHAPES_TO_TIME // 2]
    chosen = sorted(list(dict.fromkeys(whole + ranked))[:SHAPES_TO_TIME], key=cost)
    tiles = [tile for shape in chosen for tile in _pipelines(product, halves, *shape, blocks(*shape), gpu)]
    if gpu.capability in (90, None) and product.plain and item == 2:
        few = [shape for shape in shapes if blocks(*shape) <= gpu.processors]
        tiles += _preloading(product, halves, few, gpu)
    if gpu.capability in (90, None) and product.plain and item <= 2:
        tiles += persistent_tiles.candidates(product, task, height, gpu)
    return list(dict.fromkeys(tiles))


def _preloading(product: Product, halves: int, shapes: list[tuple[int, int, int]], gpu: Gpu) -> Iterator[Tile]:
    """The weights are on chip in time, so what counts is the input, and reading both for the tensor cores."""

    def tile(shape: tuple[int, int, int], deepest: int) -> Tile | None:
        rows, columns, splits = shape
        part, room = ceil_div(product.depth, splits), gpu.shared_bytes - _RESERVED_BYTES
        depth = next((step for step in (256, 128) if step <= deepest and part % step == 0), 64)
        steps = ceil_div(part, depth)
        slots = min((room - 2 * steps * depth * columns * halves) // (2 * rows * depth), steps)
        enough = slots == steps or 2 * slots * rows * depth >= _BYTES_IN_FLIGHT
        fits_cores = rows in (64, 128) or (rows < 64 and columns in (64, 128))
        if not (enough and fits_cores and steps <= _MAX_UNROLLED):
            return None
        return Tile(rows, columns, depth, 4 if rows * columns * halves < 64 * 64 else 8, slots, splits, preloads=True)

    def cost(shape: tuple[int, int, int]) -> float:
        rows, columns, splits = shape
        depth, results = product.depth / splits, rows * columns * halves
        reading = sum(max(rows + width, rows * width / 32) for _, width in pieces(columns)) * halves / _SHARED_BYTES
        moving = 2 * depth * (max(rows / _BYTES, reading) + _LATE_SHARE * columns * halves / _BYTES)
        return moving + results / _RESULTS + _reducing(splits, results)

    tiles = (tile(shape, 256) or tile(shape, 128) for shape in sorted(shapes, key=cost))
    return itertools.islice(filter(None, tiles), PRELOADING_SHAPES_TO_TIME)


def _reducing(splits: int, results: int) -> float:
    return _SPLIT_US + (splits + 1) * results * 4 / _BYTES if splits > 1 else 0


def _pipelines(
    product: Product, halves: int, rows: int, columns: int, splits: int, blocks: int, gpu: Gpu
) -> Iterator[Tile]:
    """Ways to run one shape of tile."""
    part, results = ceil_div(product.depth, splits), rows * columns * halves
    step_bytes = (rows + columns * halves) * product.dtype.itemsize
    least = 32 if product.is_quantized else 16  # The depth of one instruction.
    has_engine = gpu.capability is None or is_hopper_or_later(gpu.capability)

    def pipelined(deepest: int, together: int, warps: int, bulk: bool, registers: int | None = None) -> Tile:
        """As many stages as let `together` blocks share a multiprocessor."""
        room = gpu.shared_bytes // together - _RESERVED_BYTES
        steps = [
            step
            for step in (256, 128, 64, 32, 16)
            if least <= step <= max(min(deepest, room // 3 // step_bytes), least)
        ]
        even = (step for step in steps if part % step == 0 and step >= min(steps[0], 32 if part < 128 else 64))
        depth = next(even, min(steps[0], power_of_two(max(part, least)), 64))
        stages = min(room // (step_bytes * depth), ceil_div(part, depth) + 1, 8 if blocks <= gpu.processors else 4)
        return Tile(rows, columns, depth, warps, max(stages, 2), splits, registers, bulk and has_engine)

    plain = product.plain is not None
    if blocks <= gpu.processors and results <= 64 * 128:
        # Latency rules here, so as much of the sum as fits is in flight at once.
        tile = pipelined(256, 1, 4, plain and rows >= 64)
        yield tile
        if has_engine and (tile.stages - 1) * tile.depth * step_bytes < gpu.shared_bytes / 2:
            yield replace(tile, alone=True)
        yield pipelined(256, 2, 4, tile.bulk) if results < 64 * 64 else replace(tile, warps=8)
    else:
        # A block alone leaves the tensor cores idle at each barrier, so two or three share them.
        deepest = 128 // product.dtype.itemsize
        if results > 128 * 128:
            yield pipelined(deepest, 1, 8, True)
        elif rows >= 128:
            yield pipelined(deepest, 2, 8, plain, 128)
            yield pipelined(deepest, 2, 4, True)
        else:
            yield pipelined(deepest, 2, 4, True)
            if results <= 64 * 128:
                yield pipelined(deepest, 3, 4, plain, 168)
