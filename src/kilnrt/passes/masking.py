"""Turns `y[mask] = f(x[mask])` into `where(mask, f(x), y)`, where `f` is cheap and treats each row by itself.

How many rows a mask selects depends on the data, so the host would have to wait for the GPU to learn it.
"""

from __future__ import annotations

import heapq
import math
import operator
from typing import Any

import torch
from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import SYMBOLIC, arguments, aten, is_aten, is_multiple, is_op, is_random, is_tensor, tensors, value
from kilnrt.passes.canonical import canonicalize
from kilnrt.passes.selection import Selector

# With the rows still first and as many, these have moved nothing from one row to another.
_SHAPING = (
    aten.reshape.default, aten.unsqueeze.default, aten.squeeze.dim, aten.expand.default, aten.full.default,
    aten._to_copy.default, aten.where.ScalarSelf, aten.where.ScalarOther, operator.getitem,
)  # fmt: skip
_ALONG_AXES = (
    aten.softmax.int, aten.cumsum.default, aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default,
    aten.cat.default, aten.select.int, aten.slice_scatter.default, aten.gather.default, aten.flip.default,
    aten.split_with_sizes.default, aten.unbind.int,
)  # fmt: skip
_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)


def unmask(graph: Graph, keep: Selector) -> None:
    for node in graph.calls(aten.nonzero.default):
        selection = _Selection(graph, node)
        if not keep(node) and selection.follow() and not keep(*selection.nodes):
            selection.rewrite()


class _Selection:
    """`nodes` lie between a `nonzero` and the writes that put its rows back."""

    def __init__(self, graph: Graph, nonzero: Node) -> None:
        self._graph, self._nonzero = graph, nonzero
        self._mask: Any = nonzero.args[0]
        self._count = value(nonzero).shape[0]
        self._columns: dict[Node, int] = {}
        self.nodes: list[Node] = []

    def follow(self) -> bool:
        """Whether nothing else depends on which rows were selected."""
        graph, mask = self._graph, self._mask
        if value(mask).dtype != torch.bool or not value(mask).ndim or graph.depends_on_data(mask):
            return False
        if not isinstance(self._count, torch.SymInt):
            return False
        reached, waiting = {self._nonzero}, sorted(self._nonzero.users)
        while waiting:
            node: Any = heapq.heappop(waiting)
            if self.nodes[-1:] == [node]:
                continue
            sources = reached.intersection(node.all_input_nodes)
            if is_op(node, operator.getitem) and self._is_unbound(node.args[0]):
                self._columns[node] = node.args[1]
            elif not self._accepts(node, sources):
                return False
            self.nodes.append(node)
            if not self._is_write(node):
                reached.add(node)
                for user in node.users:
                    heapq.heappush(waiting, user)
        return True

    def rewrite(self) -> None:
        graph, mask = self._graph, self._mask
        grid, changed = list(value(mask).shape), []
        rows = math.prod(grid)
        assertions = [node for node in self.nodes if is_op(node, aten._assert_scalar.default)]
        roles = {node: self._role(node) for node in self.nodes if node not in assertions}
        for node in assertions:
            graph.fx.erase_node(node)
        for node, role in roles.items():
            args: Any = node.args
            with graph.before(node):
                if role == "count":
                    graph.replace(node, graph.size(rows))
                elif role == "read":
                    graph.replace(node, graph.reshape(args[0], [rows, *value(args[0]).shape[len(grid) :]]))
                elif role == "write":
                    chosen = graph.reshape(mask, grid + [1] * (value(node).ndim - len(grid)))
                    new = graph.reshape(args[2], value(node).shape)
                    graph.replace(node, graph.call(aten.where.self, chosen, new, args[0]))
                elif role == "rows":
                    if is_op(node, aten.gather.default):  # A row that the mask leaves out may hold any index.
                        last = graph.size(value(args[0]).shape[args[1]] - 1)
                        node.update_arg(2, graph.call(aten.clamp.default, args[2], 0, last))
                    graph.infer(node)
                    changed.append(node)
        canonicalize(graph, changed)

    def _role(self, node: Node) -> str:
        if is_op(node, aten.sym_size.int):
            return "count"
        if node in self._columns or self._is_unbound(node) or isinstance(value(node), (*SYMBOLIC, bool)):
            return "dead"
        return "read" if is_op(node, aten.index.Tensor) else "write" if self._is_write(node) else "rows"

    def _accepts(self, node: Node, sources: set[Node]) -> bool:
        args: Any = node.args
        if is_op(node, aten.sym_size.int):
            return is_multiple(value(node), self._count)
        if is_op(node, aten._assert_scalar.default) or self._is_unbound(node):
            return True
        if isinstance(value(node), torch.SymBool | bool):  # The bounds that export states for every such count.
            is_bound = is_op(node, operator.ge, operator.le) and isinstance(args[1], int)
            return is_bound and all(is_op(user, aten._assert_scalar.default) for user in node.users)
        if is_op(node, aten.index.Tensor, aten.index_put.default):
            if args[0] in sources or not self._selects(args[0], args[1]):
                return False
            return len(args) == 2 or (not args[3] and args[2] in sources and self._fits(args[2], args[0]))
        if any(source is self._nonzero or source in self._columns or self._is_unbound(source) for source in sources):
            return False
        operands = [tensor for item in (node, *sources) for tensor in tensors(item)]
        others = [source for source in node.all_input_nodes if source not in sources]
        if not any(True for _ in tensors(node)) or any(map(self._graph.depends_on_data, others)):
            return False
        return all(map(self._has_rows, operands)) and _treats_rows_apart(node)

    def _is_unbound(self, node: Any) -> bool:
        return is_op(node, aten.unbind.int) and node.args[0] is self._nonzero and node.args[1] in (1, -1)

    def _is_write(self, node: Node) -> bool:
        return is_op(node, aten.index_put.default)

    def _selects(self, x: Node, indices: list[Node]) -> bool:
        grid = value(self._mask).shape
        in_order = [self._columns.get(index) for index in indices] == list(range(len(grid)))
        return in_order and not self._graph.depends_on_data(x) and all(map(is_multiple, value(x).shape, grid))

    def _fits(self, rows: Node, target: Node) -> bool:
        rest = value(target).shape[value(self._mask).ndim :]
        return value(rows).ndim == len(rest) + 1 and all(map(is_multiple, value(rows).shape, (self._count, *rest)))

    def _has_rows(self, tensor: torch.Tensor) -> bool:
        rest_is_known = all(self._graph.expr(size) is not None for size in tensor.shape[1:])
        return tensor.ndim > 0 and is_multiple(tensor.shape[0], self._count) and rest_is_known


def _treats_rows_apart(node: Node) -> bool:
    given = arguments(node)
    if is_op(node, *_SHAPING):
        return True
    if is_op(node, aten.slice.Tensor):
        return given["step"] == 1 or given["dim"] % value(node).ndim > 0
    if is_op(node, aten.constant_pad_nd.default):
        return len(given["pad"]) < 2 * value(node).ndim
    if is_op(node, *_ALONG_AXES):
        axes, first = given.get("dim", given.get("dims")), node.all_input_nodes[0]
        axes = axes if isinstance(axes, list | tuple) else [axes]
        return bool(axes) and all(axis is not None and axis % value(first).ndim for axis in axes)
    if not is_aten(node) or not is_tensor(node) or is_random(node) or torch.Tag.pointwise not in node.target.tags:  # type: ignore[union-attr]
        return False
    return value(node).is_floating_point() or node.target.overloadpacket not in _DIVISIONS  # type: ignore[union-attr]
