"""Which tiles are worth timing for the template whose blocks stay resident."""

from __future__ import annotations

from dataclasses import replace

from kilnrt.backends.fused.kernels.operands import Product
from kilnrt.backends.fused.kernels.persistent import strip_width
from kilnrt.backends.fused.kernels.product import pieces
from kilnrt.backends.fused.kernels.tiles import Gpu, Tile
from kilnrt.backends.fused.source import ceil_div
from kilnrt.backends.fused.tasks import Task

TILES_TO_TIME = 40
FEWEST_RESULTS = 64 * 128
"""For each multiprocessor. A smaller product is bound by latency, which the other templates hide better."""
# Each is a team's rows and columns, and the number of teams. Its sums must leave registers for the epilogue.
_TEAMS = [(128, 128, 2), (64, 256, 2), (64, 128, 3), (64, 192, 2), (64, 192, 3), (128, 64, 3)]
_STEP_BYTES, _RESERVED_BYTES, _FEWEST_SLOTS, _MOST_SLOTS = 128, 2048, 3, 12


def candidates(product: Product, task: Task, height: int, gpu: Gpu) -> list[Tile]:
    halves, depth = len(task.accumulators), _STEP_BYTES // product.dtype.itemsize
    steps, tiles = ceil_div(product.depth, depth), []
    if product.width % 64 or height * product.width * halves < FEWEST_RESULTS * gpu.processors:
        return []
    for rows, wide, teams in _TEAMS:
        columns = wide // halves
        if columns > product.width or pieces(columns)[-1][1] % strip_width(task):
            continue
        for turns, keeps in ((True, True), (True, False), (False, False)):
            total = rows if turns else rows * teams
            room = gpu.shared_bytes - _RESERVED_BYTES - keeps * wide * steps * _STEP_BYTES
            slots = min(room // ((total + wide * (not keeps)) * _STEP_BYTES), _MOST_SLOTS)
            if slots >= _FEWEST_SLOTS and not (keeps and ceil_div(product.width, columns) > gpu.processors):
                tiles.append(Tile(total, columns, depth, 4, slots, teams=teams, turns=turns, keeps=keeps))
    tiles += [replace(tile, registers=1) for tile in tiles if tile.columns == 192 and not tile.turns]
    return tiles[:TILES_TO_TIME]
