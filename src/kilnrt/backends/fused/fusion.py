"""Decides which values go to memory. Each of them costs one kernel, and the rest are computed where read."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.fused.elementwise import ELEMENTWISE
from kilnrt.backends.fused.packing import PACKED
from kilnrt.backends.fused.source import EIGHT_BITS, ceil_div, power_of_two, product
from kilnrt.backends.fused.support import (
    ATTENTION,
    GATHERS,
    JOINS,
    MEANS,
    NORMS,
    SOFTMAX,
    has_one_scale,
    is_product,
    is_window,
    is_zero_padding,
)
from kilnrt.backends.fused.tasks import Buffer, Schedule, Stored, Sums, Task
from kilnrt.backends.fused.views import VIEWS, follow_axis, usual_count
from kilnrt.ir.nodes import aten, is_op, is_tensor, is_weight, value
from kilnrt.ir.region import Region
from kilnrt.ir.symbolic import size_range

# Past this depth, an expression is stored: it bounds both recursion and a kernel's length.
_MAX_DEPTH = 24
# Attention computes its keys anew for each tile of queries, which pays only while there are few tiles.
_MAX_INLINE_QUERIES = 256
_MANY_ELEMENTS = 1 << 20


def schedule(region: Region) -> Schedule:
    return _Fusion(region).run()


class _Fusion:
    def __init__(self, region: Region) -> None:
        self.region, self.graph = region, region.graph
        self.result = Schedule(region.graph, Buffer(torch.int32, 0, self._counters))
        self.inside, self.outputs = set(region.nodes), set(region.outputs)
        self.tasks: dict[Node, Task] = {}
        self.claimed: set[Node] = set()
        self.kept = set(region.outputs)

    def run(self) -> Schedule:
        for node in reversed(self.region.nodes):  # Of two products that meet in a sum, the later one takes it.
            if task := self._with_epilogue(node) if is_product(node) else self._quantizing_attention(node):
                self.tasks[task.root] = task
                self.claimed.update((node, *task.accumulators, *task.chain))
        self.kept.update(self.tasks)
        self._choose_kept()
        for node in self.region.inputs:
            self._store(node, tuple(range(value(node).ndim)))
        for node in self.region.nodes:
            if is_op(node, *NORMS):
                self._provide_sums(node.args[0])
            if node in self.kept:
                self._add_task(node)
        return self.result

    def _counters(self) -> torch.Tensor:
        """As many as the smallest tile, of 16 by 16, could need."""
        most = 1
        for node in filter(is_product, self.region.nodes):
            shape = [size_range(size, self.graph.signature.dims)[2] for size in self.graph.shape(node)]
            width = shape.pop(-1 if is_op(node, aten.linear.default) else 1)
            most = max(most, ceil_div(math.prod(shape), 16) * ceil_div(width, 16))
        return torch.zeros(most)

    def _with_epilogue(self, node: Node) -> Task:
        """Follows elementwise ops from a product to the last value through which all of its uses pass."""
        axis = value(node).ndim - 1 if is_op(node, aten.linear.default) else 1
        halves = self._gate_halves(node)
        gated = self._longest_chain(node, halves, axis) if halves else None
        return gated or self._longest_chain(node, (node,), axis) or Task("product", node, node, axis, (node,))

    def _quantizing_attention(self, node: Node) -> Task | None:
        """Attention's epilogue quantises its result for the next product."""
        task = self._longest_chain(node, (node,), 3) if is_op(node, ATTENTION) else None
        return replace(task, kind="attention") if task and has_one_scale(task.root) else None

    def _gate_halves(self, node: Any) -> tuple[Node, ...]:
        """The two halves of a merged projection, as a gated layer has."""
        width, rank = value(node).shape[-1], value(node).ndim
        users: list[Any] = list(node.users)
        sliced = len(users) == 2 and all(is_op(user, aten.slice.Tensor) and user in self.inside for user in users)
        if not (is_op(node, aten.linear.default) and sliced and width % 2 == 0):
            return ()
        users.sort(key=lambda user: user.args[2] != 0)
        found = [(user.args[1] % rank, *user.args[2:]) for user in users]
        return tuple(users) if found == [(rank - 1, 0, width // 2, 1), (rank - 1, width // 2, width, 1)] else ()

    def _longest_chain(self, node: Node, accumulators: tuple[Node, ...], axis: Any) -> Task | None:
        best, shape = None, self.graph.shape(accumulators[0])
        chain: list[Node] = []
        for user, is_only in self._uses(accumulators):
            if user in self.claimed:
                break
            if is_op(user, aten.reshape.default, aten.permute.default) and is_only:
                joins_heads = is_op(node, ATTENTION) and is_op(user, aten.reshape.default) and axis == len(shape) - 1
                shape = self.graph.shape(user)
                axis = len(shape) - 1 if joins_heads else follow_axis(self.graph, user, axis)
            elif user.target not in ELEMENTWISE or self.graph.shape(user) != shape:
                break
            if axis is None:
                break
            chain.append(user)
            if is_only and (user.target in ELEMENTWISE or user in self.outputs):
                best = Task("product", node, user, axis, accumulators, tuple(chain))
            if is_only and has_one_scale(user):  # Its steps are the smallest form in which to store the value.
                break
        return best

    def _uses(self, values: tuple[Node, ...]) -> Iterator[tuple[Node, bool]]:
        """What depends on `values`, in order, each with whether all of their uses pass through it."""
        waiting = sorted({user for member in values for user in member.users})
        for _ in range(_MAX_DEPTH):
            if not waiting or (user := heapq.heappop(waiting)) not in self.inside:
                return
            yield user, not waiting
            for later in set(user.users).difference(waiting):
                heapq.heappush(waiting, later)

    def _base(self, node: Any) -> Any:
        while is_op(node, *VIEWS) and node in self.inside and node not in self.kept:
            node = node.args[0]
        return node

    def _choose_kept(self) -> None:
        for node in self.region.nodes:
            reads: Any = []
            if is_op(node, ATTENTION, SOFTMAX, aten.any.default, *MEANS) and node not in self.claimed:
                self.kept.add(node)
            if is_op(node, ATTENTION):
                long = usual_count(self.graph, self.graph.shape(node)[2:3]) > _MAX_INLINE_QUERIES
                reads = node.args[1:3] if long else []
            elif is_product(node) and node.all_input_nodes[0].meta.get(PACKED):
                self.kept.add(node.all_input_nodes[0])
            elif is_product(node) or is_window(node) or is_op(node, *NORMS, *MEANS):
                reads = node.args[:1]
            for base in map(self._base, reads):
                if is_zero_padding(base) and not is_op(node, *NORMS) and base in self.inside:
                    base = self._base(base.args[0])
                if not self._folds(node, base):
                    self.kept.add(base)
        depth: dict[Node, int] = {}
        for node in self.region.nodes:
            depth[node] = 1 + max((depth.get(source, 0) for source in node.all_input_nodes), default=0)
            reads_nothing = not any(map(is_tensor, node.all_input_nodes))
            is_free = is_op(node, *VIEWS, *NORMS) or reads_nothing or value(node).ndim == 0
            if node not in self.claimed and (depth[node] > _MAX_DEPTH or (not is_free and self._readers(node) > 1)):
                self.kept.add(node)
            if node in self.kept:
                depth[node] = 0

    def _folds(self, node: Node, base: Node) -> bool:
        """Whether a linear layer reads whole rows of a norm, which can then be finished in its epilogue."""
        return is_op(node, aten.linear.default) and is_op(base, *NORMS) and (
            self._axis_in(node.args[0], base) == value(base).ndim - 1
        )  # fmt: skip

    def _axis_in(self, view: Any, base: Node) -> int | None:
        """The axis of `base` that is the last one of a view of it."""
        axis: int | None = value(view).ndim - 1
        while view is not base and axis is not None:
            view, axis = view.args[0], follow_axis(self.graph, view, axis, backwards=True)
        return axis

    def _readers(self, node: Node, depth: int = 0) -> int:
        """How many times a value would be computed if it were not stored. Broadcasting it counts as many."""
        if len(node.users) > 1 and self._uses_meet(node):
            return 1
        count = 0
        for user in node.users:
            passes_on = is_op(user, *VIEWS) and user in self.inside and user not in self.kept and depth < _MAX_DEPTH
            count += self._readers(user, depth + 1) if passes_on else 1
            costly = is_window(node) and is_tensor(user)
            count += costly and usual_count(self.graph, self.graph.shape(user)) > usual_count(
                self.graph, self.graph.shape(node)
            )
        return count

    def _uses_meet(self, node: Node) -> bool:
        """Whether elementwise ops lead all uses of a value to one, so that a kernel computes it once for them all."""
        for user, is_only in self._uses((node,)):
            if user.target not in ELEMENTWISE or self.graph.shape(user) != self.graph.shape(node):
                return False
            if is_only or user in self.kept:
                return is_only
        return False

    def _add_task(self, node: Node) -> None:
        rank = value(node).ndim
        if node in self.tasks:
            task = self.tasks[node]
        elif is_op(node, ATTENTION):
            task = Task("attention", node, node, 3)
        elif is_op(node, aten.any.default):
            task = Task("any", node, node)
        elif is_op(node, *MEANS):
            task = Task("mean", node, node, 1)
        else:
            task = Task("pointwise", node, node, rank - 1 if node in self.outputs else self._inner_axis(node))
        order = (0, 2, 1, 3) if is_op(node, ATTENTION) else (*(a for a in range(rank) if a != task.axis), task.axis)
        self._store(node, tuple(range(rank)) if node in self.outputs or not rank else order)
        self.tasks[node] = task
        self.result.tasks.append(task)

    def _store(self, node: Node, order: tuple[int, ...]) -> None:
        is_inner = node in self.inside and node not in self.outputs
        dtype = EIGHT_BITS[str(node.args[2])] if is_inner and has_one_scale(node) else value(node).dtype
        self.result.stored[node] = Stored(Buffer(dtype, product(self.graph.shape(node))), order)

    def _inner_axis(self, node: Any) -> int:
        """The axis along which a value's inputs lie in memory, and so the one to read it along."""
        last = value(node).ndim - 1
        if node in self.result.stored:
            return self.result.stored[node].order[-1] if last >= 0 else last
        if is_window(node) or node.meta.get(PACKED):
            return 1
        operands = [source for source in node.all_input_nodes if is_tensor(source) and not is_weight(source)]
        if is_op(node, aten.reshape.default, aten.permute.default) and operands and value(operands[0]).ndim:
            moved = follow_axis(self.graph, node, self._inner_axis(operands[0]))
            return last if moved is None else moved
        alike = [source for source in operands if value(source).ndim == last + 1]
        if not alike or is_op(node, *NORMS, *GATHERS) or not is_op(node, *ELEMENTWISE, *JOINS, *VIEWS):
            return last
        return self._inner_axis(max(alike, key=lambda source: usual_count(self.graph, self.graph.shape(source))))

    def _provide_sums(self, source: Any) -> None:
        """From the kernel that writes a norm's input if its tiles lie along the rows, else from a new one."""
        if source in self.result.sums:
            return
        base = self._base(source)
        task = self.tasks.get(base)
        if task is None or task.kind not in ("product", "pointwise") or task.axis != self._axis_in(source, base):
            task = Task("pointwise", source, source, value(source).ndim - 1, stores=False)
            self.result.tasks.append(task)
        if task.sums is None:
            shape = self.graph.shape(task.root)
            width, rows = (shape[task.axis], product(size for axis, size in enumerate(shape) if axis != task.axis))
            narrowest = 64 if usual_count(self.graph, shape) >= _MANY_ELEMENTS else 32
            group = min(max(narrowest, power_of_two(ceil_div(width, 64))), 128)
            slots = ceil_div(width, group)
            # A variance from sums cancels the digits of a large mean, so the sums are twice as wide as the data.
            dtype = torch.float64 if value(task.root).dtype == torch.float32 else torch.float32
            task.sums = Sums(Buffer(dtype, product([rows, 2 * slots])), task.root, task.axis, group, slots)
        self.result.sums[source] = task.sums
