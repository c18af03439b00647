"""Splits a graph into the fewest regions that some back ends and PyTorch can share."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from torch.fx import Node

from kilnrt.backends.base import Backend
from kilnrt.backends.fused.support import LIBRARY_WINS
from kilnrt.core.errors import BuildError
from kilnrt.core.options import Options
from kilnrt.ir.bodies import CONTROL_FLOW
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, is_computed, is_random, is_size, is_weight, op_name, producer, tensors
from kilnrt.ir.origins import where
from kilnrt.ir.region import Region
from kilnrt.passes.decompose import decompose_refused
from kilnrt.passes.selection import Selector
from kilnrt.planner.measured import DECIDES_SIZE, RECURRENT, carve, measurements
from kilnrt.reports.report import Refusal, RegionReport

# Keys in a node's metadata, set by a repair: why each back end may not have it, and that its value must be stored.
BARRED, EXPOSED = "barred", "exposed"

_HOST = "host"  # PyTorch, outside of any CUDA graph.
_BRANCHES = "it is control flow"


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


def partition(source: Graph, backends: Mapping[str, Backend], options: Options) -> Partition:
    """Works on a copy of the graph, in which refused ops are decomposed where that helps."""
    graph, offers = source.copy(), _Offers(backends, options)
    for count, (name, backend) in enumerate(backends.items(), 1):
        pinned, so_far = offers.pinned[name], list(backends)[:count]
        if not pinned.names:
            backend.prepare(graph)
        decompose_refused(graph, partial(offers.all_refuse, so_far, graph), partial(_stays_whole, pinned))
    return arrange(graph, backends, options)


def arrange(graph: Graph, backends: Mapping[str, Backend], options: Options) -> Partition:
    """Each back end gets what those before it left, and PyTorch gets the rest."""
    offers, nodes = _Offers(backends, options), list(filter(is_computed, graph.fx.nodes))
    needs = {node: _needs(graph, node) for node in nodes}
    for earlier, later in itertools.pairwise(filter(is_random, nodes)):  # They share one generator.
        needs[later].add(earlier)
    labels = {node: _HOST if _needs_host(graph, node) or measurements(graph, [node]) else "eager" for node in nodes}
    refusals, left = [], nodes
    for name in backends:
        reasons = {node: found for node in left if (found := offers.refusal(name, graph, node))}
        taken = labels | {node: name for node in left if node not in reasons}
        is_shared = bool(reasons) or len(left) < len(nodes)
        if is_shared and (name in ("tensorrt", "fused") or len(backends) > 1) and not options.require_full_compilation:
            for group in _schedule(taken, needs, list(backends)):
                repeats = any(node.target in (*CONTROL_FLOW, *RECURRENT) for node in group)
                if taken[group[0]] == name and len(group) < options.min_block_size and not repeats:
                    reasons |= dict.fromkeys(group, f"its block is under min_block_size={options.min_block_size}")
        labels |= {node: name for node in left if node not in reasons}
        left = [node for node in left if node in reasons]
        refusals += [Refusal(name, op_name(n), where(n), reasons[n]) for n in left if producer(n) is n]

    regions = []
    for group in _schedule(labels, needs, list(backends)):
        label = labels[group[0]]
        regions.append(carve(graph, "eager" if label == _HOST else label, group, results_of(group), label != _HOST))
    given = {*labels, *graph.inputs}
    if leftovers := [item for item in graph.outputs if item not in given]:
        regions.append(carve(graph, "eager", [], leftovers, not any(_is_on_host(graph, item) for item in leftovers)))
    return Partition(graph, regions, refusals)


def results_of(group: list[Node]) -> list[Node]:
    """The values that leave a group of nodes."""
    inside = set(group)
    return [
        node
        for node in group
        if not inside.issuperset(node.users) or EXPOSED in node.meta or (DECIDES_SIZE in node.meta and not node.users)
    ]


class _Offers:
    def __init__(self, backends: Mapping[str, Backend], options: Options) -> None:
        self.backends = backends
        self.pinned = {
            name: Selector(options.torch_executed_ops if name not in ("eager", "inductor") else ()) for name in backends
        }

    def refusal(self, name: str, graph: Graph, node: Node) -> str | None:
        if self.pinned[name](node):
            return "torch_executed_ops names it"
        barred = producer(node).meta.get(BARRED, {}).get(name)
        host = _needs_host(graph, node)
        is_engines_own = host is _BRANCHES and name == "tensorrt"
        return barred or (None if is_engines_own else host) or self.backends[name].refusal(graph, node)

    def all_refuse(self, names: list[str], graph: Graph, node: Node) -> bool:
        return all(self.refusal(name, graph, node) for name in names)


def _stays_whole(pinned: Selector, node: Node) -> bool:
    """The pieces of a product that is left to a library would be that product again."""
    return pinned(node) or bool(node.meta.get(LIBRARY_WINS))


def _needs(graph: Graph, node: Node) -> set[Node]:
    """The computed nodes that must run before this one."""
    sources = {*node.all_input_nodes, *(() if DECIDES_SIZE in producer(node).meta else measurements(graph, [node]))}
    sources |= {dim for source in sources if is_size(source) for dim in source.all_input_nodes}
    return set(filter(is_computed, sources))


def _needs_host(graph: Graph, node: Node) -> str | None:
    node = producer(node)
    operands = [node, *node.all_input_nodes]
    if getattr(node.target, "namespace", "") == "kilnrt":
        return f"it runs on the host, as {op_name(node).removesuffix('.default')}"
    if DECIDES_SIZE in node.meta or node.target is aten._assert_scalar.default:
        return "it decides or checks a size that depends on the data"
    if any(map(graph.depends_on_data, operands)):
        return "a size or a number depends on the data"
    if any(_is_on_host(graph, operand) for operand in operands):
        return "the model runs it on the CPU"
    if node.target in CONTROL_FLOW:
        return _BRANCHES
    return "it draws random numbers" if is_random(node) else None


def _is_on_host(graph: Graph, node: object) -> bool:
    """A constant scalar does not count: kernels take it by value."""
    if not isinstance(node, Node):
        return False
    return any(t.device != graph.device and (t.ndim > 0 or not is_weight(node)) for t in tensors(node))


def _schedule(labels: dict[Node, str], needs: dict[Node, set[Node]], preferred: list[str]) -> list[list[Node]]:
    """Takes every node of one label that is ready before it turns to the next. Either side may go first."""
    others = [label for label in ("eager", _HOST) if label not in preferred]
    schedules = (_greedy(labels, needs, order) for order in ([*preferred, *others], [*others, *preferred]))
    return min(schedules, key=len)


def _greedy(labels: dict[Node, str], needs: dict[Node, set[Node]], order: list[str]) -> list[list[Node]]:
    waiting, users = {node: len(needs[node]) for node in labels}, defaultdict(list)
    for node in labels:
        for source in needs[node]:
            users[source].append(node)
    ready = {label: [node for node in labels if labels[node] == label and not waiting[node]] for label in order}
    groups = []
    while any(ready.values()):
        for queue in ready.values():
            group = []
            while queue:
                group.append(node := heapq.heappop(queue))
                for user in users[node]:
                    waiting[user] -= 1
                    if not waiting[user]:
                        heapq.heappush(ready[labels[user]], user)
            groups += [group] if group else []
    return groups
