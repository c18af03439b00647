"""The two sides of a product: where its input lies, and its weights as a kernel wants them.

A norm in front of a linear layer costs no pass of its own: its gain is folded into the weights, and the
epilogue finishes it. Where both sides are quantised alike, the product is in 8 bits and the epilogue scales it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from kilnrt.backends.base import NO_TF32
from kilnrt.backends.fused.source import Index, ceil_div
from kilnrt.backends.fused.support import NORMS
from kilnrt.backends.fused.tasks import Buffer, Schedule, Task
from kilnrt.backends.fused.views import VIEWS, Indexer, groups
from kilnrt.ir.nodes import arguments, aten, is_op, tf32_is_on, value
from kilnrt.ir.quantization import QUANTIZE, nearest

_WEIGHT_ALIGNMENT = 16


def uses_tf32(node: Node) -> bool:
    return tf32_is_on(is_op(node, aten.convolution.default)) and NO_TF32 not in node.meta


@dataclass(frozen=True)
class PlainInput:
    """An input that lies in memory as one matrix. Its rows run over `row_axes` of `holder`, and `views` lead on."""

    holder: Node
    buffer: Buffer
    row_axes: list[int]
    views: list[Node]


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
        self._base = base
        self._recipe: Any = self.graph.weights.nodes[self.weight.target]
        self.is_quantized = schedule.is_quantized(base) and _has_row_scales(self._recipe, base.args[2])
        if self.is_quantized:
            self.dtype = schedule.stored[base].buffer.dtype
        self.sum_dtype = torch.int32 if self.dtype == torch.int8 else torch.float32
        # The sum runs along the input's memory: channels first, or for a plain NCHW image the window's rows.
        stored = schedule.stored.get(self.source)
        self.channels_inner = stored is None or stored.order[-1] == 1 or math.prod(self.window) == 1
        self.plain = self._plain_input()

    def row_index(self, indexer: Indexer, row: Index) -> list[Index]:
        """The position of a row in the result. Rows are counted as they lie in the input, whatever its views."""
        if self.plain is None:
            return indexer.split(row, self.row_shape)
        shape, axes = self.graph.shape(self.plain.holder), self.plain.row_axes
        parts = dict(zip(axes, indexer.split(row, [shape[axis] for axis in axes]), strict=True))
        index = [parts.get(axis, 0) for axis in range(len(shape))]
        for view in self.plain.views:
            index = indexer.out_of(view, index)
        del index[-1 if self.is_linear else 1]
        return index

    def _plain_input(self) -> PlainInput | None:
        settings = self.node.args[3:5]
        pointwise = self.is_linear or (math.prod((*self.window, *settings[0])) == 1 and not any(settings[1]))
        if not pointwise or self.depth * self.dtype.itemsize % 16:
            return None
        node, views = self.source, list[Node]()
        summed = [value(node).ndim - 1 if self.is_linear else 1]
        while node not in self.schedule.stored:
            if is_op(node, aten.permute.default):
                summed = [node.args[1][axis] for axis in summed]
            elif is_op(node, aten.reshape.default):
                runs = groups(self.graph.shape(node), self.graph.shape(node.args[0]))
                runs = [run for run in runs if set(run[0]) & set(summed)]
                if [axis for here, _ in runs for axis in here] != summed:
                    return None
                summed = [axis for _, there in runs for axis in there]
            elif node is not self.norm:
                return None
            views, node = [node] * (node is not self.norm) + views, node.args[0]
        stored = self.schedule.stored[node]
        order = [axis for axis in stored.order if self.graph.shape(node)[axis] != 1]
        rows, inner = order[: -len(summed)], order[-len(summed) :]
        fits = inner == summed and stored.buffer.dtype == self.dtype
        return PlainInput(node, stored.buffer, rows, views) if fits else None

    def weights(self) -> Buffer:
        def make() -> torch.Tensor:
            return F.pad(self._folded_weights(), (0, self.padded_depth - self.depth))

        key = self.weight.target, self.norm, self.channels_inner, self.dtype
        return self.schedule.constant(key, self.dtype, make)

    def scales(self) -> Buffer:
        """What one step of the input times one step of the weights is worth, in each column."""

        def make() -> torch.Tensor:
            of_weights = self.schedule.packing.weight(self._recipe.args[1].name).float().flatten()
            return (self.schedule.weight(self._base.args[1]).float().flatten() * of_weights).expand(
                len(value(self.weight))
            )

        return self.schedule.constant((self.node, "scales"), torch.float32, make)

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
        if self.is_quantized:
            plain, scale = (self.schedule.packing.weight(recipe.name).float() for recipe in self._recipe.args[:2])
            weight = nearest(plain / scale, self._recipe.args[2])
        else:
            weight = self.schedule.weight(self.weight)
        if gain := self.norm and arguments(self.norm)["weight"]:
            weight = (weight.float() * self.schedule.weight(gain)).to(self.dtype)
        if self.dtype == torch.float32 and uses_tf32(self.node):
            weight = _for_tf32(weight)
        return (weight.movedim(1, -1) if self.channels_inner else weight).flatten(1)


def _has_row_scales(recipe: Any, format: str) -> bool:
    """Whether a weight is quantised in `format`, with scales that stay the same along the sum."""
    return is_op(recipe, QUANTIZE) and recipe.args[2] == format and math.prod(value(recipe.args[1]).shape[1:]) == 1


def _for_tf32(weight: torch.Tensor) -> torch.Tensor:
    """Tensor cores cut FP32 down to TF32 without rounding, which would shrink every layer's result a little.

    So the weights are rounded here, after gaining what the cut takes from the input on average.
    """
    bits = (weight * (1 + 2**-11 / (2 * math.log(2)))).contiguous().view(torch.int32)
    return ((bits + 0x1000) & -0x2000).view(torch.float32)
