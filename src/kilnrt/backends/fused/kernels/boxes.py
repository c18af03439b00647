"""A convolution whose tile is a box of pixels, so that the copy engine reads each tap and supplies the padding."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import cached_property
from typing import Any

from kilnrt.backends.fused.kernels.operands import Product
from kilnrt.backends.fused.kernels.product import Accumulator, Generator
from kilnrt.backends.fused.source import Index, Term, ceil_div, product
from kilnrt.backends.fused.views import usual_count
from kilnrt.core.sizes import Expr


def has_boxes(shape: Product) -> bool:
    stored = shape.schedule.stored.get(shape.source)
    slides = len(shape.window) == 2 and math.prod(shape.window) > 1 and max(shape.node.args[3]) == 1
    return slides and stored is not None and stored.order == (0, 2, 3, 1) and shape.channels % 32 == 0


class Boxed(Generator):
    @cached_property
    def box(self) -> tuple[int, ...]:
        """Images, rows and columns: the sizes that waste least at the edges, and of those the widest."""
        usual = [usual_count(self.product.graph, [size]) for size in self.product.row_shape]
        sides = [1 << bits for bits in range(self.tile.rows.bit_length())]
        boxes = (box for box in itertools.product(sides, repeat=3) if math.prod(box) == self.tile.rows)
        return min(boxes, key=lambda box: math.prod(map(ceil_div, usual, box)))

    def tiles_down(self) -> Expr:
        return product(self._counts())

    def rows(self, piece: Accumulator, *tags: str) -> tuple[Term, list[Index]]:
        row = self.writer.rows(0, piece.rows, piece.rows, *tags)
        index: list[Any] = []
        for axis, (start, size) in enumerate(zip(self._corner(), self.product.row_shape, strict=True)):
            within = row // math.prod(self.box[axis + 1 :]) % self.box[axis]
            position = self.writer.let("{} + {} + 0 * {}", start, within, row)
            index.append(self.writer.bounded(position, self.box[axis], self.writer.size(size)))
        return replace(row, bounds=tuple(bound for part in index for bound in part.bounds)), index

    def input_tile(self, piece: Accumulator, step: Index, reach: int) -> Term:
        shape, depth = self.product, self.tile.depth
        batch, channels, *image = shape.graph.shape(shape.source)
        buffer = shape.schedule.stored[shape.source].buffer
        matrix = self.writer.matrix(buffer, shape.dtype, (batch, *image, channels), (*self.box, depth))
        *taps, part = self.values.split(step, [*shape.window, channels // depth])
        sample, *corner = self._corner()
        position, _ = self.values.tap(shape.node, [sample, 0, *corner], taps)
        load = f"{matrix}.load([{{}}, {{}}, {{}}, {{}}]).reshape({piece.rows}, {depth})"
        return self.writer.let(load, sample, *position, part * depth)

    def _counts(self) -> list[Expr]:
        return list(map(ceil_div, self.product.row_shape, self.box))

    def _corner(self) -> list[Index]:
        parts = self.values.split(self.number // self.across, self._counts())
        return [part * side for part, side in zip(parts, self.box, strict=True)]
