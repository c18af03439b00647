"""Builds one model at several precisions, and compares the real programs."""

from __future__ import annotations

import copy
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.base import Target
from kilnrt.core import sizes
from kilnrt.core.errors import KilnError, summary
from kilnrt.core.options import PRECISIONS, Options
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import dtype_name, is_op, tensors, value
from kilnrt.ir.origins import origins
from kilnrt.ir.quantization import QUANTIZE
from kilnrt.ir.region import Region
from kilnrt.ir.tensors import placed
from kilnrt.passes.precision import takes_lower_type
from kilnrt.planner.checks import Checks
from kilnrt.planner.choose import Planner
from kilnrt.planner.plan import Plan, build_plan, build_step, split
from kilnrt.planner.timing import interleaved_ms
from kilnrt.quant.loss import Loss, Measured
from kilnrt.reports.report import CandidateReport, CheckReport, LayerReport, Report

# A lower precision must win by more than the noise.
_GAIN = 1.02
_SHORT_NAMES = {name: short for short, name in PRECISIONS.items()}


@dataclass(eq=False)
class Trial:
    """`loss` is `None` if there was nothing to measure it on."""

    graph: Graph
    checks: Checks
    report: Report
    row: CandidateReport
    plan: Plan
    loss: Measured | None


class Trials:
    def __init__(self, checks: Checks, loss: Loss, target: Target, report: Report, started: float) -> None:
        self._checks, self._loss, self._target, self._report, self._started = checks, loss, target, report, started
        self.options = target.options
        self._rows: list[CandidateReport] = []
        self.notes: list[str] = []

    @property
    def is_out_of_time(self) -> bool:
        budget = self._target.options.time_budget
        return budget is not None and time.perf_counter() > self._started + budget

    def build(self, graph: Graph, checks: Checks, options: Options | None = None) -> Trial:
        """The fastest plan for a graph, and what it loses. Raises if no plan works."""
        target, report = self._target, copy.deepcopy(self._report)
        report.reference = checks.reference
        self._rows.append(row := CandidateReport(name_of(graph)))
        planner = Planner(
            graph, checks, target.device, options or target.options, target.events, report, None, target.shared
        )
        try:
            with target.events.stage(f"build {row.name}"):
                plan = planner.choose(self._started)
        except KilnError as error:
            row.outcome, row.reason = "dropped", summary(error)
            raise
        with plan.executor.capturing("never"):
            found = self._loss.measure(plan.executor.run) if self._loss.is_measurable else None
        row.plan, row.loss = report.plan, found.loss if found else None
        row.latency_ms = next(item.latency_ms for item in report.plans if item.name == report.plan)
        return Trial(graph, checks, report, row, plan, found)

    def attempt(self, graph: Graph, checks: Checks, options: Options | None = None) -> Trial | None:
        """As `build`, but a failure only shows in the report."""
        try:
            return self.build(graph, checks, options)
        except KilnError:
            if self._rows[-1].outcome != "dropped":
                raise
            return None

    def holds(self, trial: Trial, safely: bool = False) -> bool:
        """Whether its loss is within the tolerance. `safely` asks for room for other data too."""
        if trial.loss is None or (self._loss.is_safely_within if safely else self._loss.is_within)(trial.loss):
            return True
        trial.row.outcome = "too lossy"
        trial.row.reason = "the data is too little to be sure" if self._loss.is_within(trial.loss) else ""
        return False

    def speedup(self, new: Trial, old: Trial) -> float:
        new.row.latency_ms, old.row.latency_ms = first, second = self._latencies(new.plan, old.plan)
        return second / first

    def is_faster(self, new: Trial, old: Trial) -> bool:
        return self.speedup(new, old) > _GAIN

    def is_matched_in_pytorch(self, trial: Trial, graph: Graph) -> bool:
        """Whether another graph is as fast without being compiled at all."""
        target = Target(self._target.device, self._target.options, self._target.events)
        ours, plain = self._latencies(trial.plan, build_plan(split(graph, "eager", target.options), target))
        return plain < ours * _GAIN

    def tensorrt_ratio(self, name: str, plain: Graph, quantized: Graph) -> float:
        """The time of an engine of one layer in 8 bits, over that of one in floating point. Infinite if they fail."""
        usual, device = self._checks.usual[-1].sizes, self._target.arrays.device

        def engine(graph: Graph) -> Callable[[], Any]:
            layer = next(node for node in graph.calls() if node.name == name)
            nodes = [*(node for node in layer.all_input_nodes if is_op(node, QUANTIZE)), layer]
            (x,) = (region := Region(graph, "tensorrt", nodes, [layer])).inputs
            shape = [sizes.evaluate(size, graph.signature.named(usual)) for size in graph.shape(x)]
            inputs = [torch.ones(shape, dtype=value(x).dtype, device=device)]
            return partial(build_step(region, self._target).run, inputs, usual)

        try:
            before, after = interleaved_ms({graph: engine(graph) for graph in (plain, quantized)}, device).values()
        except Exception:  # Engines can fail to build, to load and to run.
            return math.inf
        return after / before

    def keep(self, trial: Trial, reasons: Mapping[str, str], errors: Mapping[str, float]) -> None:
        """Fills in the report, and lets go of the other trials' weights. The mappings are by the products' names."""
        report, graph, loss = self._report, trial.graph, self._loss
        vars(report).update(vars(trial.report))
        trial.row.outcome, report.candidates = "chosen", self._rows
        report.notes += self.notes
        report.layers = [
            LayerReport(_label(node), precision_of(node), reasons.get(node.name, ""), errors.get(node.name))
            for node in products(graph)
        ]
        if trial.loss:
            report.checks.append(
                CheckReport("the loss against the source: see the notes", trial.loss.loss, loss.tolerance)
            )
            report.notes.append(f"{loss.in_words(trial.loss, report.precision)}.")
        else:
            report.notes.append("Without data or an example, the loss was not measured.")
        graph.weights.settle([*graph.fx.nodes, *trial.plan.partition.graph.fx.nodes])

    def _latencies(self, *plans: Plan) -> list[float]:
        device, usual = self._target.arrays.device, self._checks.usual[-1]
        inputs = placed(usual.inputs(), self._checks.signature, device)
        calls = {index: partial(plan.executor.run, inputs, usual.sizes) for index, plan in enumerate(plans)}
        with self._target.events.stage("time precisions"):
            return list(interleaved_ms(calls, device).values())


def products(graph: Graph) -> list[Node]:
    return [node for node in graph.calls() if takes_lower_type(node) and next(tensors(node)).is_floating_point()]


def precision_of(product: Any) -> str:
    if is_op(product.args[0], QUANTIZE):
        return product.args[0].args[2]
    own = dtype_name(next(tensors(product)).dtype)
    return _SHORT_NAMES.get(own, own)


def name_of(graph: Graph) -> str:
    """Such as "48 fp8, 14 fp16"."""
    counts = Counter(map(precision_of, products(graph)))
    return ", ".join(f"{count} {precision}" for precision, count in counts.most_common()) or "no products"


def _label(product: Node) -> str:
    modules = list(dict.fromkeys(origin.module for origin in origins(product) if origin.module)) or [product.name]
    return modules[0] + (f" and {len(modules) - 1} more" if len(modules) > 1 else "")
