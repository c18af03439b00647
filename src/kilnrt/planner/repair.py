"""Narrows a back end's failure to the fewest nodes, and changes the plan there. It knows no back end by name."""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch.fx import Node

from kilnrt.backends.base import Target
from kilnrt.core.errors import BuildError, summary
from kilnrt.core.tolerances import LIMITS
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import is_weight, op_name, producer, tensors
from kilnrt.ir.origins import where
from kilnrt.ir.region import Region
from kilnrt.ir.tensors import placed
from kilnrt.planner import remedies
from kilnrt.planner.checks import Checks, Mismatch, same_draws
from kilnrt.planner.narrow import fewest
from kilnrt.planner.partition import Partition, arrange
from kilnrt.planner.plan import Plan, RegionFailed, backends_in, build_step
from kilnrt.planner.probe import Probe, compiled_steps, operations, part
from kilnrt.reports.report import Repair

log = logging.getLogger("kilnrt.repair")

_MAX_ROUNDS, _MAX_PROBES = 12, 120
# After this many faults of one op, its other nodes are not tried one by one.
_REPEATED = 3
_MAX_PATTERN = 32
# A part is at fault if it shows this share of its region's error.
_SHARE = 1 / 8
# Rounding that adds up stays within this many times the cap of the tolerance.
_ROUNDING = 3


@dataclass
class Failure:
    """`plan` is there if it was built, and failed when it ran."""

    partition: Partition
    plan: Plan | None
    error: Exception

    def tf32_products(self, checks: Checks) -> list[Node]:
        """Those that a wrong answer could be owed to. They are all that can be repaired in an eager plan."""
        is_possible = isinstance(self.error, Mismatch) and checks.precision == "tf32"
        return remedies.tf32_products(self.partition.graph.calls()) if is_possible else []


class _NoFault(BuildError):
    """Every compiled part agrees with PyTorch, or PyTorch is wrong too."""


@dataclass
class _Fault:
    """Without a `probe`, the region fails to build or to load. With one, its error is over `limit`.

    An error `may_be_rounding` if it is small, and the same on every run.
    """

    region: Region
    description: str
    probe: Probe | None = None
    limit: float = 0.0
    may_be_rounding: bool = False


class Repairer:
    """Mends one plan, a fault at a time. Past `deadline` it builds nothing, and moves all that is still suspect."""

    def __init__(self, plan: str, checks: Checks, target: Target, deadline: float) -> None:
        self.repairs: list[Repair] = []
        self.deadline = deadline
        self._plan, self._checks, self._target = plan, checks, target
        self._eager = Target(target.device, target.options, target.events)
        self._rounds = self._probes = self._passed = 0
        self._patterns: set[Any] = set()

    @property
    def is_spent(self) -> bool:
        return self._probes >= _MAX_PROBES or time.perf_counter() > self.deadline

    def mended(self, failure: Failure) -> Partition:
        """The plan without one fault. Raises `BuildError` if there is no cure."""
        self._rounds += 1
        if self._rounds > _MAX_ROUNDS:
            raise BuildError(f"it still fails after {_MAX_ROUNDS} repairs")
        graph, options = failure.partition.graph, self._target.options
        products = failure.tf32_products(self._checks)
        if products and (before_sizes := remedies.rounded_before_sizes(graph)):
            return self._without_tf32(failure, before_sizes)
        try:
            fault = self._locate(failure)
        except _NoFault:
            if not products:
                raise
            return self._without_tf32(failure, products)
        nodes = operations(fault.region.nodes)
        guilty, suspects = (
            (self._wrong_alone(graph, fault, nodes), []) if fault.probe else self._unbuildable(graph, fault, nodes)
        )
        if guilty:
            self._cure(graph, fault, guilty, alone=True)
        elif products and fault.may_be_rounding and (own := remedies.tf32_products(nodes)):
            return self._without_tf32(failure, own)
        else:
            suspects = suspects or self._fewest(graph, fault, nodes)
            self._cure(graph, fault, suspects, alone=len(suspects) == 1)
        parts = arrange(graph, backends_in(self._plan, options), options)
        if all(region.backend == "eager" for region in parts.regions):
            raise BuildError("the time to narrow it ran out" if self.is_spent else "no part of the model would be left")
        return parts

    def _without_tf32(self, failure: Failure, products: list[Node]) -> Partition:
        remedies.forbid_tf32(products)
        self._record(products, summary(failure.error), "kept out of TF32")
        return failure.partition

    def _locate(self, failure: Failure) -> _Fault:
        error, plan, checks = failure.error, failure.plan, self._checks
        if isinstance(error, RegionFailed) and error.region.backend != "eager":
            return _Fault(error.region, str(error))
        if plan is None:
            raise BuildError("no compiled part is at fault")
        graph, device = plan.partition.graph, self._target.arrays.device
        floor, cap = LIMITS[checks.precision]
        for check in [error.check] if isinstance(error, Mismatch) else checks.checks:
            probe = Probe(placed(check.inputs(), checks.signature, device), check.sizes, self._target, self._eager)
            try:
                checks.verify(check, lambda *_, probe=probe: probe.values(graph, graph.outputs), device)
            except Exception:
                raise _NoFault("PyTorch fails on the same graph too") from None
            steps = dict(compiled_steps(plan))
            errors = {region: self._error(probe.error, graph, region, step) for region, step in steps.items()}
            if errors and (worst := max(errors.values())) > floor:
                region = max(errors, key=errors.__getitem__)
                is_steady = worst <= _ROUNDING * cap and min(probe.errors(graph, region, steps[region])) > worst * 0.8
                return _Fault(region, summary(error), probe, min(max(worst * _SHARE, floor), cap), is_steady)
        raise _NoFault("no part of it is wrong by itself")

    def _wrong_alone(self, graph: Graph, fault: _Fault, nodes: list[Node]) -> list[Node]:
        """One build with every value exposed finds each wrong op. It hides a wrong fusion."""
        if self.is_spent or fault.probe is None:
            return []
        self._probes += 1
        try:
            with same_draws(self._checks.draws_random):
                errors = fault.probe.own_errors(graph, fault.region.backend, nodes)
        except Exception:  # So many results need not build, or fit.
            return []
        return [node for node, error in errors.items() if error > fault.limit]

    def _unbuildable(self, graph: Graph, fault: _Fault, nodes: list[Node]) -> tuple[list[Node], list[Node]]:
        """The nodes that fail alone, or else some that fail together.

        A model repeats few kinds of node, so one of each is tried, and the builds are small.
        """
        samples = sorted({_kind(graph, node): node for node in reversed(nodes)}.values())
        counts: Counter[Any] = Counter()
        kinds, together = set(), []
        while samples and not self.is_spent and self._fails(graph, fault, samples):
            if len(found := self._fewest(graph, fault, samples)) > 1:
                together = found
                break
            kinds.add(_kind(graph, found[0]))
            counts[_family(found[0])] += 1
            if len(counts) >= _REPEATED and not self._passed:
                raise BuildError("the back end fails on every op")
            samples = [node for node in samples if node is not found[0] and counts[_family(node)] < _REPEATED]
        alike = operations(graph.calls(*(family[0] for family in counts))) if counts else []
        return [node for node in alike if _kind(graph, node) in kinds or counts[_family(node)] >= _REPEATED], together

    def _fewest(self, graph: Graph, fault: _Fault, nodes: list[Node]) -> list[Node]:
        return fewest(nodes, lambda some: not self.is_spent and self._fails(graph, fault, some))

    def _cure(self, graph: Graph, fault: _Fault, nodes: list[Node], alone: bool) -> None:
        """A model repeats its blocks, and a race may not have shown in each yet.

        So a remedy goes to all nodes that are wired like these. But those are moved only once a second has failed.
        """
        pattern = None if alone or len(nodes) > _MAX_PATTERN else _pattern(nodes[-1], set(nodes))
        twins = [twin for end in graph.calls(nodes[-1].target) if pattern for twin in _matched(end, pattern) or ()]
        backend, everywhere = fault.region.backend, sorted({*nodes, *twins})
        options = {
            "broke the fusion": None if alone else remedies.break_fusion,
            "raised to FP32": remedies.raise_precision if remedies.can_raise_precision(everywhere) else None,
        }
        is_repeated = pattern is not None and pattern in self._patterns
        self._patterns.add(pattern)
        for remedy, change in options.items():
            if change and not self.is_spent and self._helps(graph, fault, nodes, change):
                self._record(everywhere, fault.description, remedy)
                change(graph, everywhere)
                return
        if self._target.options.require_full_compilation:
            culprit = f"{op_name(nodes[0])} in {where(nodes[0])}"
            raise BuildError(f"{culprit} is at fault, and require_full_compilation keeps it there")
        moved = everywhere if is_repeated else nodes
        remedies.bar(moved, backend, "it was moved to repair the plan")
        self._record(moved, fault.description, f"moved out of {backend}")

    def _record(self, nodes: Sequence[Node], fault: str, remedy: str) -> None:
        ops, origins = (tuple(dict.fromkeys(map(name, nodes))) for name in (op_name, where))
        self.repairs.append(Repair(self._plan, ops, origins, len(nodes), fault, remedy))

    def _helps(self, graph: Graph, fault: _Fault, nodes: Sequence[Node], change: Callable[..., list[Node]]) -> bool:
        trial = graph.copy()
        copies = dict(zip(graph.fx.nodes, trial.fx.nodes, strict=True))
        return not self._fails(trial, fault, change(trial, [copies[node] for node in nodes]))

    def _fails(self, graph: Graph, fault: _Fault, nodes: Sequence[Node]) -> bool:
        self._probes += 1
        region = part(graph, fault.region.backend, nodes)
        if fault.probe:
            failed = self._error(fault.probe.error, graph, region) > fault.limit
        else:
            failed = bool(self._error(lambda: not build_step(region, self._target)))
        self._passed += not failed
        log.debug("%d nodes, %s to %s: %s", len(nodes), where(nodes[0]), where(nodes[-1]), "bad" if failed else "good")
        return failed

    def _error(self, measure: Callable[..., float], *arguments: Any) -> float:
        try:
            with same_draws(self._checks.draws_random):
                return measure(*arguments)
        except Exception as error:
            log.debug("A probe failed: %s", summary(error))
            return math.inf


def _family(node: Node) -> tuple[Any, ...]:
    return (node.target, *(t.dtype for item in (node, *node.all_input_nodes) for t in tensors(item)))


def _pattern(node: Node, among: set[Node]) -> tuple[Any, ...]:
    """A node's family, and the patterns of those of its inputs that are `among` the suspects. Each counts once."""
    among.discard(node)
    inputs = map(producer, node.all_input_nodes)
    return _family(node), tuple(_pattern(source, among) if source in among else None for source in inputs)


def _matched(node: Node, pattern: tuple[Any, ...]) -> list[Node] | None:
    family, inputs = pattern
    if _family(node) != family or len(inputs) != len(node.all_input_nodes):
        return None
    found = [node]
    for source, inner in zip(node.all_input_nodes, inputs, strict=True):
        if inner is not None:
            if (more := _matched(producer(source), inner)) is None:
                return None
            found += more
    return found


def _kind(graph: Graph, node: Node) -> str:
    """Nodes of one kind differ only in their weights' values and in their neighbours."""

    def described(item: Node) -> Any:
        return is_weight(item), [(t.dtype, *map(graph.expr, t.shape)) for t in tensors(item)] or graph.expr(item)

    return str((node.target, fx.map_arg((node.args, node.kwargs), described)))
