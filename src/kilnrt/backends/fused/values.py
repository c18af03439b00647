"""Generates the value of any node at any index, by following its inputs back to memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.fused import elementwise
from kilnrt.backends.fused.source import COLUMNS, DATA, TYPES, Index, Term, Writer, power_of_two
from kilnrt.backends.fused.support import FILLS, NORMS, is_depthwise, is_window, is_zero_padding
from kilnrt.backends.fused.tasks import Schedule, Sums, Task
from kilnrt.backends.fused.views import VIEWS, Indexer
from kilnrt.ir.nodes import arguments, aten, is_op, is_size, is_weight, value
from kilnrt.ir.quantization import QUANTIZE

Guards = tuple[Term, ...]
"""Conditions outside of which an index may be anything, so that nothing must be loaded there."""


def working_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


class Values(Indexer):
    def __init__(self, schedule: Schedule, task: Task, writer: Writer) -> None:
        super().__init__(schedule.graph, writer)
        self.schedule, self.task = schedule, task
        self._known: dict[Any, Term] = {}
        self.steps: dict[Term, Term] = {}
        """The 8 bits behind each result of the quantising op."""

    def at(self, node: Any, index: Sequence[Index], guards: Guards = ()) -> Term:
        """A float comes back as FP32."""
        key = node, tuple(index), guards
        if key not in self._known:
            self._known[key] = self._generate(node, index, guards)
        return self._known[key]

    def _generate(self, node: Any, index: Sequence[Index], guards: Guards) -> Term:
        if self.is_in_memory(node):
            loaded = self._load(node, index, guards)
            if self.schedule.is_quantized(node):
                return self._dequantized(loaded, self.at(node.args[1], self.broadcast(index, node.args[1])))
            return self.convert(loaded, value(node).dtype, working_type(value(node).dtype))
        if is_op(node, *VIEWS):
            return self.at(node.args[0], self.into(node, index), guards)
        if node.target in elementwise.ELEMENTWISE:
            return self.compute(node, lambda operand: self.at(operand, self.broadcast(index, operand), guards))
        if node.target in FILLS:
            return self.number(FILLS[node.target], value(node).dtype)
        rule = Values._norm if is_op(node, *NORMS) else Values._window if is_window(node) else _RULES[node.target]
        return rule(self, node, list(index), guards)

    def narrow(self, node: Node, index: Sequence[Index], guards: Guards = (), steps: bool = False) -> Term:
        """In the node's own type or as its `steps`, for `tl.dot`. A plain load stays one, so Triton pipelines it."""
        node, index = self.through_views(node, index)
        if self.is_in_memory(node) and steps == self.schedule.is_quantized(node):
            return self._load(node, index, guards)
        if is_zero_padding(node):
            inside = self._unpadded(node, index := list(index))
            return self.narrow(node.all_input_nodes[0], index, guards + inside)
        computed = self.at(node, index, guards)
        bounds = (bound for part in index if isinstance(part, Term) for bound in part.bounds)
        if mask := self.writer.mask((*bounds, *guards)):
            computed = self.writer.let("tl.where({}, {}, 0.0)", mask, computed, bounded=False)
        return self.convert(computed, torch.float32, value(node).dtype)

    def is_in_memory(self, node: Node) -> bool:
        return is_weight(node) or (node in self.schedule.stored and not (node is self.task.root and self.task.stores))

    def through_views(self, node: Any, index: Sequence[Index]) -> tuple[Any, Sequence[Index]]:
        while is_op(node, *VIEWS) and not self.is_in_memory(node):
            node, index = node.args[0], self.into(node, index)
        return node, index

    def offset(self, node: Node, index: Sequence[Index]) -> Index:
        shape = self.graph.shape(node)
        order = self.schedule.stored[node].order if node in self.schedule.stored else range(len(shape))
        return self.merge([index[axis] for axis in order], [shape[axis] for axis in order])

    def convert(self, term: Term, old: torch.dtype, new: torch.dtype) -> Term:
        if old == new:
            return term
        return self.writer.let("{} != 0" if new == torch.bool else f"{{}}.to({TYPES[new][1]})", term)

    def number(self, number: Any, dtype: torch.dtype) -> Term:
        dtype = working_type(dtype)
        if isinstance(number, Term):
            return self.convert(self.writer.let("{} + tl.zeros((1, 1), tl.int32)", number), torch.int32, dtype)
        literal = float(number) if dtype.is_floating_point else int(bool(number) if dtype == torch.bool else number)
        return self.writer.let(f"tl.full((1, 1), {{}}, {TYPES[dtype][1]})", literal)

    def compute(self, node: Any, fetch: Callable[[Node], Term]) -> Term:
        """An elementwise node. `fetch` gives each tensor operand at the same place."""
        let, op, dtype = self.writer.let, node.target, value(node).dtype

        def operand(item: Any, wanted: torch.dtype = dtype) -> Term:
            if not isinstance(item, Node) or is_size(item):
                return self.number(self.writer.size(item.args[0]) if is_size(item) else item, wanted)
            return self.convert(fetch(item), working_type(value(item).dtype), working_type(wanted))

        if op in elementwise.COMPARISONS:
            other = 0 if is_size(node.args[1]) else value(node.args[1])
            common = torch.result_type(value(node.args[0]), other)
            sides = (self.rounded(operand(item, common), common) for item in node.args)
            return let(elementwise.COMPARISONS[op], *sides)
        if op in elementwise.FUNCTIONS:
            return elementwise.FUNCTIONS[op](self.writer, operand(node.args[0]), dtype, **node.kwargs)
        if op in elementwise.SELECTIONS:
            condition, yes, no = node.args[1:] + node.args[:1] if op is aten.masked_fill.Scalar else node.args
            return let("tl.where({}, {}, {})", fetch(condition), operand(yes), operand(no))
        if op is aten.isinf.default:  # Of the stored value: FP32 holds what would overflow a narrower type.
            own = value(node.args[0]).dtype
            return let("tl.abs({}) == {}", self.rounded(operand(node.args[0], own), own), math.inf)
        result = operand(node.args[0])
        if op is QUANTIZE:
            scale = operand(node.args[1])
            steps = elementwise.quantized(self.writer, result * let("1 / {}", scale), node.args[2])
            self.steps[result := self._dequantized(steps, scale)] = steps
            return result
        if op is aten._to_copy.default:
            return self.rounded(result, dtype)
        if op is aten.pow.Tensor_Scalar:
            return let(" * ".join(["{0}"] * int(node.args[1])), result)
        if op in (aten.clamp.default, aten.clamp.Tensor):
            for bound, symbol in zip(node.args[1:], "<>", strict=True):
                result = (
                    result
                    if bound is None
                    else let(f"tl.where({{0}} {symbol} {{1}}, {{1}}, {{0}})", result, operand(bound))
                )
            return result
        return let((elementwise.ARITHMETIC | elementwise.LOGIC)[op], *map(operand, node.args))

    def along_chain(self, known: dict[Node, Term], index: Sequence[Index]) -> tuple[Term, Sequence[Index]]:
        """The task's root and its index, from what its accumulators hold at `index`."""

        def fetch(operand: Node) -> Term:
            return known.get(operand) or self.at(operand, self.broadcast(index, operand))

        for node in self.task.chain:
            if is_op(node, *VIEWS):
                known[node], index = known[node.all_input_nodes[0]], self.out_of(node, index)
            else:
                known[node] = self.compute(node, fetch)
        return known[self.task.root], index

    def rounded(self, term: Term, dtype: torch.dtype) -> Term:
        wide = working_type(dtype)
        return self.convert(self.convert(term, wide, dtype), dtype, wide)

    def row_statistics(self, norm: Any, index: Sequence[Index], guards: Guards = ()) -> tuple[Term | None, Term]:
        """The mean, which an RMS norm lacks, and the reciprocal deviation of the row that `index` lies in."""
        let, source = self.writer.let, norm.args[0]
        sums, width = self.schedule.sums[source], self.graph.shape(norm)[-1]
        while source is not sums.holder:
            source, index = source.args[0], self.into(source, index)
        start = self.sums_offset(sums, index)

        def average(offset: Index) -> Term:
            def load(slot: Index) -> Term:
                return self.writer.load(sums.buffer, sums.buffer.dtype, offset + slot, guards, DATA)

            if any(COLUMNS in term.tags for term in (offset, *guards) if isinstance(term, Term)):
                return let("{} * {}", reduce(Term.__add__, map(load, range(sums.slots))), 1 / width)
            parts = load(self.writer.columns(0, power_of_two(sums.slots), sums.slots))
            total = let("tl.sum({}, 1)[:, None] * {}", parts, 1 / width)
            return replace(total, tags=total.tags - {COLUMNS})

        epsilon, spread, mean = arguments(norm)["eps"], average(start + sums.slots), None
        if is_op(norm, aten.layer_norm.default):
            spread = let("tl.maximum({0} - {1} * {1}, 0.0)", spread, average(start))
            mean = self.convert(average(start), sums.buffer.dtype, torch.float32)
        spread = self.convert(spread, sums.buffer.dtype, torch.float32)
        return mean, let("tl.rsqrt({} + {})", spread, torch.finfo(torch.float32).eps if epsilon is None else epsilon)

    def sums_offset(self, sums: Sums, index: Sequence[Index]) -> Index:
        shape = self.graph.shape(sums.holder)
        axes = [axis for axis in range(len(shape)) if axis != sums.axis]
        return self.merge([index[axis] for axis in axes], [shape[axis] for axis in axes]) * (2 * sums.slots)

    def tap(self, node: Any, index: Sequence[Index], taps: Sequence[Index]) -> tuple[list[Index], Guards]:
        """The spatial position that one tap of a window reads, and whether that is inside the input."""
        given, shape, guards = arguments(node), self.graph.shape(node.args[0]), []
        rank = len(taps)
        settings = [given["stride"] or given["kernel_size"], given["padding"], given.get("dilation", [1])]
        strides, paddings, dilations = (list(setting) * (rank // len(setting)) for setting in settings)
        position = [index[2 + a] * strides[a] - paddings[a] + taps[a] * dilations[a] for a in range(rank)]
        for axis in range(rank):
            if paddings[axis] or given.get("ceil_mode"):
                guards.append(self._within(position[axis], 0, self.writer.size(shape[2 + axis])))
        return position, tuple(guards)

    def _dequantized(self, steps: Term, scale: Term) -> Term:
        return self.writer.let("{}.to(tl.float32) * {}", steps, scale)

    def _within(self, position: Index, low: Index, high: Index) -> Term:
        position = self.number(position, torch.int32)
        return self.writer.let("({0} >= {1}) & ({0} < {2})", position, low, high, bounded=False)

    def _load(self, node: Node, index: Sequence[Index], guards: Guards) -> Term:
        dtype, offset = value(node).dtype, self.offset(node, index)
        if is_weight(node):
            buffer = self.schedule.constant(node.target, dtype, lambda: self.schedule.weight(node))
            return self.writer.load(buffer, dtype, offset, guards)
        buffer = self.schedule.stored[node].buffer
        return self.writer.load(buffer, buffer.dtype, offset, guards, DATA)

    def _norm(self, node: Any, index: list[Index], guards: Guards) -> Term:
        given, (mean, scale) = arguments(node), self.row_statistics(node, index, guards)
        result = self.at(node.args[0], index, guards)
        result = (result - mean if mean else result) * scale
        result = result * self.at(given["weight"], index[-1:], guards) if given["weight"] else result
        return result + self.at(given["bias"], index[-1:], guards) if given.get("bias") else result

    def _window(self, node: Any, index: list[Index], guards: Guards) -> Term:
        """A pool or a depthwise convolution, unrolled."""
        given, let, dtype = arguments(node), self.writer.let, value(node).dtype
        window = value(given["weight"]).shape[2:] if is_depthwise(node) else (list(given["kernel_size"]) * 2)[:2]
        terms = []
        for number, taps in enumerate(itertools.product(*map(range, window))):
            position, inside = self.tap(node, index, taps)
            term = self.at(node.args[0], [*index[:2], *position], guards + inside)
            if is_depthwise(node):
                by_tap = self.schedule.constant(
                    (node, "taps"), dtype, lambda: self.schedule.weight(given["weight"]).flatten(1).T
                )
                weight = self.writer.load(by_tap, dtype, index[1] + number * value(node).shape[1], guards)
                term = term * self.convert(weight, dtype, torch.float32)
            elif is_op(node, aten.max_pool2d.default) and inside:
                term = let("tl.where({}, {}, {})", self.writer.mask(inside), term, -math.inf)
            terms.append(term)
        if is_op(node, aten.max_pool2d.default):
            return reduce(lambda a, b: let(elementwise.ARITHMETIC[aten.maximum.default], a, b), terms)
        total = reduce(Term.__add__, terms)
        if is_depthwise(node):
            return total + self.at(given["bias"], index[1:2], guards) if given["bias"] else total
        return let("{} * {}", total, 1 / len(terms))

    def _position(self, indices: Node, index: Sequence[Index], guards: Guards, size: Any) -> Term:
        """A position that data gives, held inside the tensor so that no input can make a kernel read outside."""
        limit, found = self.writer.size(size), self.at(indices, index, guards)
        return self.writer.let(
            "tl.minimum(tl.maximum(tl.where({0} < 0, {0} + {1}, {0}), 0), {1} - 1).to(tl.int32)", found, limit
        )

    def _embedding(self, node: Any, index: list[Index], guards: Guards) -> Term:
        table, ids = node.args[:2]
        return self.at(table, [self._position(ids, index[:-1], guards, self.graph.shape(table)[0]), index[-1]], guards)

    def _gather(self, node: Any, index: list[Index], guards: Guards) -> Term:
        source, axis, positions = node.args
        index[axis] = self._position(positions, index, guards, self.graph.shape(source)[axis])
        return self.at(source, index, guards)

    def _index(self, node: Any, index: list[Index], guards: Guards) -> Term:
        source, indices = node.args
        front = len(index) - (value(source).ndim - len(indices))
        pairs = zip(indices, self.graph.shape(source), strict=False)
        found = [self._position(item, self.broadcast(index[:front], item), guards, size) for item, size in pairs]
        return self.at(source, [*found, *index[front:]], guards)

    def _cat(self, node: Any, index: list[Index], guards: Guards) -> Term:
        parts, axis = node.args
        dtype, result = value(node).dtype, self.number(0, value(node).dtype)
        start: Index = 0
        for part in parts:
            end = start + self.writer.size(self.graph.shape(part)[axis])
            inside, moved = self._within(index[axis], start, end), list(index)
            moved[axis] = self.number(index[axis], torch.int32) - start
            term = self.convert(
                self.at(part, moved, (*guards, inside)), working_type(value(part).dtype), working_type(dtype)
            )
            result, start = self.writer.let("tl.where({}, {}, {})", inside, term, result), end
        return result

    def _unpadded(self, node: Any, index: list[Index]) -> Guards:
        """Moves `index` to the input of a padding, and gives the conditions for its lying inside that."""
        inside, shape = [], self.graph.shape(node.args[0])
        for axis, before in zip(itertools.count(-1, -1), node.args[1][::2], strict=False):
            index[axis] = index[axis] - before
            inside.append(self._within(index[axis], 0, self.writer.size(shape[axis])))
        return tuple(inside)

    def _pad(self, node: Any, index: list[Index], guards: Guards) -> Term:
        inside = self._unpadded(node, index)
        term, fill = (self.at(node.args[0], index, guards + inside), self.number(node.args[2], value(node).dtype))
        return self.writer.let("tl.where({}, {}, {})", self.writer.mask(inside), term, fill)

    def _softmax(self, node: Any, index: list[Any], guards: Guards) -> Term:
        """It is always a kernel's root, and that kernel's tile spans the row."""
        let, column = self.writer.let, index[-1]
        inside = self.writer.mask(column.bounds) or let("{} >= 0", column)
        scores = let("tl.where({}, {}, {})", inside, self.at(node.args[0], index), -math.inf)
        return let("{0} / tl.sum({0}, 1)[:, None]", let("tl.exp({0} - tl.max({0}, 1)[:, None])", scores))

    def _arange(self, node: Any, index: list[Index], guards: Guards) -> Term:
        return self.number(index[0], value(node).dtype)


_RULES: dict[Any, Callable[..., Term]] = {
    aten.embedding.default: Values._embedding,
    aten.gather.default: Values._gather,
    aten.index.Tensor: Values._index,
    aten.cat.default: Values._cat,
    aten.constant_pad_nd.default: Values._pad,
    aten.softmax.int: Values._softmax,
    aten.arange.default: Values._arange,
}
