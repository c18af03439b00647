"""Runs a part of a graph in a back end and in eager PyTorch, on the same inputs, to see where they differ."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.fx import Node

from kilnrt.backends.base import Target
from kilnrt.backends.pytorch import evaluate
from kilnrt.core.signature import Sizes
from kilnrt.core.tolerances import LIMITS
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import is_op, is_tensor, producer, tensors
from kilnrt.ir.origins import where
from kilnrt.ir.region import Region
from kilnrt.ir.tensors import placed
from kilnrt.planner.accuracy import Expected
from kilnrt.planner.checks import Checks, Mismatch, same_draws
from kilnrt.planner.measured import carve, leading_to
from kilnrt.planner.partition import results_of
from kilnrt.planner.plan import Plan, build_step, executor_for, reads
from kilnrt.runtime.program import Instruction, Program, Step

Values = dict[Node, Any]

_RUNS = 8  # A race shows on some runs only.


def operations(nodes: Iterable[Node]) -> list[Node]:
    """The nodes that do work. One that picks a result of another always goes with it."""
    return [node for node in nodes if producer(node) is node]


def with_results(nodes: Iterable[Node]) -> list[Node]:
    found = list(nodes)
    for node in found:
        found += [user for user in node.users if is_op(user, operator.getitem)]
    return sorted(set(found))


def part(graph: Graph, backend: str, nodes: Iterable[Node], exposed: bool = False) -> Region:
    """A region of some operations. If `exposed`, every value is a result, so the back end can fuse little."""
    group = with_results(nodes)
    return carve(graph, backend, group, list(filter(is_tensor, group)) if exposed else results_of(group))


class Probe:
    """Compares at one set of the model's inputs. `eager` is a target of its own, for the weights that PyTorch needs."""

    def __init__(self, inputs: list[Any], sizes: Sizes, target: Target, eager: Target) -> None:
        self._inputs, self._sizes, self._target, self._eager = inputs, sizes, target, eager

    def values(self, graph: Graph, results: list[Any]) -> list[Any]:
        """What eager PyTorch computes for these nodes."""
        given = dict(zip(graph.inputs, self._inputs, strict=True))
        return evaluate(leading_to(graph, results), given, self._sizes, self._eager)

    def error(self, graph: Graph, region: Region, step: Step | None = None) -> float:
        return max(self.errors(graph, region, step))

    def errors(self, graph: Graph, region: Region, step: Step | None = None) -> list[float]:
        """For each of several runs, the worst error among a region's results, given the right inputs."""
        given = self._given(graph, region)
        wanted = self._expected(graph, region.nodes, region.outputs, given)
        runs = self._runs(region, step or build_step(region, self._target), given)
        return [_distance(region.nodes, wanted, results) for results in runs]

    def own_errors(self, graph: Graph, backend: str, nodes: Sequence[Node]) -> dict[Node, float]:
        """What each operation adds by itself: PyTorch repeats it on the values that the back end gave it."""
        region = part(graph, backend, nodes, exposed=True)
        given = self._given(graph, region)
        values = given | dict(
            zip(region.outputs, next(self._runs(region, build_step(region, self._target), given)), strict=True)
        )
        errors = {}
        for node in nodes:
            group = with_results([node])
            results = list(filter(is_tensor, group))
            try:
                wanted = self._expected(graph, group, results, values)
            except (IndexError, RuntimeError):  # An earlier fault made its indices invalid.
                continue
            errors[node] = _distance(group, wanted, [values[result] for result in results])
        return errors

    def _given(self, graph: Graph, region: Region) -> Values:
        return dict(zip(reads(region), self.values(graph, reads(region)), strict=True))

    def _expected(self, graph: Graph, nodes: list[Node], results: list[Node], given: Values) -> list[Expected]:
        return list(map(Expected.of, evaluate(carve(graph, "eager", nodes, results), given, self._sizes, self._eager)))

    def _runs(self, region: Region, step: Step, given: Values) -> Iterator[list[Any]]:
        """Launched directly, and from a CUDA graph, for which TensorRT can choose other kernels."""
        taken = tuple(range(len(given)))
        made = tuple(range(len(given), len(given) + len(region.outputs)))
        program = Program(taken, [Instruction(region.backend, step, taken, made, region.capturable)], made)
        executor = executor_for(program, self._target)
        for policy in ("never", "always"):
            for _ in range(_RUNS):
                with executor.capturing(policy):
                    results = executor.run(list(given.values()), self._sizes)
                yield results


def compiled_steps(plan: Plan) -> list[tuple[Region, Step]]:
    pairs = zip(plan.partition.regions, plan.executor.program.instructions, strict=True)
    return [(region, instruction.step) for region, instruction in pairs if region.backend != "eager"]


def verify_regions(plan: Plan, checks: Checks, target: Target) -> None:
    """For a model whose results say nothing, as a detector's do where it finds no object in the checks' noise."""
    check, cap = checks.checks[0], LIMITS[checks.precision][1]
    inputs = placed(check.inputs(), checks.signature, target.arrays.device)
    probe = Probe(inputs, check.sizes, target, Target(target.device, target.options, target.events))
    for region, step in compiled_steps(plan):
        with same_draws(checks.draws_random):
            error = probe.error(plan.partition.graph, region, step)
        if error > cap:
            place = f"on {checks.label(check)}, the part up to {where(region.nodes[-1])}"
            raise Mismatch(f"{place} is off by {error:.1e}, where {cap:.1e} is allowed", check)


def _distance(nodes: Sequence[Node], wanted: list[Expected], results: list[Any]) -> float:
    """Work on integers alone must be exact."""
    pairs = zip(wanted, results, strict=True)
    error = max((math.inf if e.mismatch(result) else e.error(result) for e, result in pairs), default=0.0)
    operands = (tensor for node in nodes for item in (node, *node.all_input_nodes) for tensor in tensors(item))
    return math.inf if error and not any(tensor.is_floating_point() for tensor in operands) else error
