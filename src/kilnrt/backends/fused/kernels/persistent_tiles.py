"""Which tiles are worth timing for the template whose blocks stay resident."""

from __future__ import annotations

from dataclasses import replace

import torch

from kilnrt.backends.fused.kernels.operands import Product
from kilnrt.backends.fused.kernels.product import pieces
from kilnrt.backends.fused.kernels.strips import strip_width
from kilnrt.backends.fused.kernels.tiles import Gpu, Tile
from kilnrt.backends.fused.source import ceil_div
from kilnrt.backends.fused.tasks import Task

FEWEST_RESULTS = 64 * 128
"""For each multiprocessor. A smaller product is bound by latency, which the other templates hide better."""

# Rows, columns, teams, and whether they take turns. Other shapes were slower on every product tried.
_SHAPES = [
    (128, 128, 2, True), (64, 256, 2, True), (64, 192, 2, True), (64, 128, 3, True),
    (128, 192, 2, False), (192, 192, 3, False),
]  # fmt: skip
_STEP_BYTES, _RESERVED_BYTES, _FEWEST_SLOTS, _MOST_SLOTS = 128, 2048, 4, 12
_WIDEST_INT8 = 192  # Triton has no instruction for 256 columns of integers.


def candidates(product: Product, task: Task, height: int, gpu: Gpu) -> list[Tile]:
    halves, depth = len(task.accumulators), _STEP_BYTES // product.dtype.itemsize
    if product.width % 64 or height * product.width * halves < FEWEST_RESULTS * gpu.processors:
        return []
    tiles = []
    for rows, wide, teams, turns in _SHAPES:
        columns, room = wide // halves, (gpu.shared_bytes - _RESERVED_BYTES) // _STEP_BYTES
        widest = min(product.width, _WIDEST_INT8 if product.dtype == torch.int8 else columns)
        if columns > widest or pieces(columns)[-1][1] % strip_width(task):
            continue
        beside_weights = (room - wide * ceil_div(product.depth, depth)) // rows
        keeps = turns and beside_weights >= _FEWEST_SLOTS and ceil_div(product.width, columns) <= gpu.processors
        slots = min(beside_weights if keeps else room // (rows + wide), _MOST_SLOTS)
        if keeps or rows + wide > 192:  # A small tile that reads both sides anew waits for L2.
            tiles.append(Tile(rows, columns, depth, 4, slots, teams=teams, turns=turns, keeps=keeps))
    return tiles + [replace(tile, rolls=True) for tile in tiles if task.chain and tile.columns > strip_width(task)]
