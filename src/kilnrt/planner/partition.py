"""Splits a graph into the fewest regions that one back end and PyTorch can share."""

from __future__ import annotations

import heapq
from collections import Counter
from dataclasses import dataclass

import torch
from torch.fx import Node

from kilnrt.backends.base import Backend
from kilnrt.core.errors import BuildError
from kilnrt.core.options import Options
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import is_computed, is_random, is_weight, op_name, producer, tensors
from kilnrt.ir.origins import where
from kilnrt.ir.region import Region
from kilnrt.passes.decompose import decompose_refused
from kilnrt.passes.selection import Selector
from kilnrt.reports.report import Refusal, RegionReport

_HOST = "host"  # PyTorch, outside of any CUDA graph.
_CONTROL_FLOW = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)


@dataclass
class Partition:
    graph: Graph
    regions: list[Region]
    refusals: list[Refusal]

    def require_full(self) -> None:
        if self.refusals:
            listed = list({(r.op, r.reason): r for r in reversed(self.refusals)}.values())[::-1]
            lines = "".join(f"\n  {r.op} in {r.origin}: {r.reason}" for r in listed)
            raise BuildError(
                f"TensorRT cannot take the whole model:{lines}\n"
                "Rewrite these ops, or let kilnrt.compile run them in PyTorch, as it does by default."
            )

    def region_reports(self) -> list[RegionReport]:
        return [
            RegionReport(r.backend, dict(Counter(map(op_name, r.nodes))), where(r.nodes[0]), where(r.nodes[-1]))
            for r in self.regions
            if r.nodes
        ]


def partition(source: Graph, name: str, backend: Backend, options: Options) -> Partition:
    """Works on a copy of the graph, in which refused ops are decomposed where that helps."""
    graph = source.copy()
    pinned = Selector(options.torch_executed_ops if name not in ("eager", "inductor") else ())

    def reason(node: Node) -> str | None:
        if pinned(node):
            return "torch_executed_ops names it"
        return _needs_host(graph, node) or backend.refusal(graph, node)

    if not pinned.names:
        backend.prepare(graph)
    decompose_refused(graph, lambda node: reason(node) is not None, pinned)
    nodes = list(filter(is_computed, graph.fx.nodes))
    reasons = {node: found for node in nodes if (found := reason(node))}
    labels = {node: name if node not in reasons else _HOST if _needs_host(graph, node) else "eager" for node in nodes}
    groups = _schedule(labels, name)
    if name in ("tensorrt", "fused") and reasons and not options.require_full_compilation:
        for group in groups:
            if labels[group[0]] == name and len(group) < options.min_block_size:
                reasons |= dict.fromkeys(group, f"its block is under min_block_size={options.min_block_size}")
                labels |= dict.fromkeys(group, "eager")
        groups = _schedule(labels, name)

    regions = []
    for group in groups:
        label, inside = labels[group[0]], set(group)
        outputs = [node for node in group if not inside.issuperset(node.users)]
        regions.append(Region(graph, "eager" if label == _HOST else label, group, outputs, label != _HOST))
    if leftovers := [item for item in graph.outputs if item not in labels and item not in graph.inputs]:
        regions.append(Region(graph, "eager", [], leftovers, not any(_is_on_host(graph, item) for item in leftovers)))
    refusals = [Refusal(name, op_name(n), where(n), reasons[n]) for n in nodes if n in reasons and producer(n) is n]
    return Partition(graph, regions, refusals)


def _needs_host(graph: Graph, node: Node) -> str | None:
    node = producer(node)
    operands = [node, *node.all_input_nodes]
    if any(map(graph.depends_on_data, operands)):
        return "a size or a number depends on the data"
    if any(_is_on_host(graph, operand) for operand in operands):
        return "the model runs it on the CPU"
    if node.target in _CONTROL_FLOW:
        return "it is control flow"
    return "it draws random numbers" if is_random(node) else None


def _is_on_host(graph: Graph, node: object) -> bool:
    """A constant scalar does not count: kernels take it by value."""
    if not isinstance(node, Node):
        return False
    return any(t.device != graph.device and (t.ndim > 0 or not is_weight(node)) for t in tensors(node))


def _schedule(labels: dict[Node, str], preferred: str) -> list[list[Node]]:
    """Takes every node of one label that is ready before it turns to the next. Either side may go first."""
    others = [label for label in ("eager", _HOST) if label != preferred]
    schedules = (_greedy(labels, order) for order in ([preferred, *others], [*others, preferred]))
    return min(schedules, key=len)


def _greedy(labels: dict[Node, str], order: list[str]) -> list[list[Node]]:
    waiting = {node: sum(source in labels for source in node.all_input_nodes) for node in labels}
    ready = {label: [node for node in labels if labels[node] == label and not waiting[node]] for label in order}
    groups = []
    while any(ready.values()):
        for queue in ready.values():
            group = []
            while queue:
                group.append(node := heapq.heappop(queue))
                for user in node.users:
                    if user in labels:
                        waiting[user] -= 1
                        if not waiting[user]:
                            heapq.heappush(ready[labels[user]], user)
            groups += [group] if group else []
    return groups
