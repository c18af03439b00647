"""Keeps the fastest plan that gives the source's answers."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from kilnrt.backends.base import Target
from kilnrt.core.device import Device
from kilnrt.core.errors import BuildError, VerificationError, summary
from kilnrt.core.events import Events, PlanChosen, PlanDropped, PlanRepaired
from kilnrt.core.inputs import Dim
from kilnrt.core.options import Options
from kilnrt.core.spool import release
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten
from kilnrt.ir.origins import where
from kilnrt.ir.serialize import encode_graph
from kilnrt.ir.tensors import placed
from kilnrt.planner import mixing, remedies
from kilnrt.planner.checks import Checks, Mismatch
from kilnrt.planner.measured import measure, measured_dims
from kilnrt.planner.parsed import is_opaque, parsed_plan
from kilnrt.planner.partition import Partition
from kilnrt.planner.plan import Plan, build_plan, split
from kilnrt.planner.probe import compiled_steps, verify_regions
from kilnrt.planner.repair import Failure, Repairer
from kilnrt.planner.timing import interleaved_ms
from kilnrt.reports.report import CheckReport, PlanReport, Report
from kilnrt.runtime.executor import Executor

# A later back end must win by more than the noise: the earlier ones load faster.
_NOISE = 0.01
# Inductor takes longest to compile, and gained at most 1.8 times on eager in a CUDA graph in the benchmark.
_REACH = 2
_FAR_AHEAD = f"another plan is over {_REACH} times as fast as eager; a time_budget overrides this"
# The same builder stands behind the parser and behind our converters.
_PARSER_REACH = 1.5
# Without a time_budget, a repair that only promises speed gets this long, and must promise this gain.
_REPAIR_SECONDS, _REPAIR_GAIN = 60, 0.05
_OUT_OF_TIME = "the time for it was spent; a larger time_budget allows more"


def verify_usual(executor: Executor, checks: Checks, device: Device) -> list[CheckReport]:
    """At the usual sizes, first launched directly and then as deployed, from a CUDA graph."""
    with executor.capturing("never"):
        for check in checks.usual[: bool(executor.replayers)]:
            checks.verify(check, executor.run, device.to_torch())
    with executor.capturing("always"):
        return [checks.verify(check, executor.run, device.to_torch()) for check in checks.usual]


def verify_others(executor: Executor, checks: Checks, device: Device, events: Events) -> list[CheckReport]:
    """At every other size, and then many times at the usual ones."""
    usual, reports = checks.usual, []
    others = [check for check in checks.checks if check not in usual]
    with events.stage("verify", len(others)) as advance, executor.capturing("never"):
        for check in others:
            reports.append(checks.verify(check, executor.run, device.to_torch()))
            advance(len(reports))
        checks.verify_again_and_again(executor.run, device.to_torch())
    return reports


@dataclass(frozen=True)
class Chosen:
    """A verified program, with what a file needs beside it. `memory` is the spool of the weights."""

    executor: Executor
    graph: Callable[[], dict[str, Any]]
    weights: dict[str, torch.Tensor]
    memory: Any
    checks: Checks

    @classmethod
    def of(cls, graph: Graph, checks: Checks, plan: Plan) -> Chosen:
        read_again = [r for r in plan.partition.regions if r.backend != "tensorrt" or measured_dims(r)]
        graph.weights.include(node for region in read_again for node in region.body)
        release(graph.weights.memory)
        return cls(plan.executor, partial(encode_graph, graph), graph.weights.values, graph.weights.memory, checks)


@dataclass(eq=False)
class _Candidate:
    """`reports` and `errors` are those of the usual checks. `failure` is one that a repair has yet to look at."""

    row: PlanReport
    partition: Partition | None = None
    plan: Plan | None = None
    reports: list[CheckReport] = field(default_factory=list)
    errors: list[tuple[float, ...]] = field(default_factory=list)
    failure: Failure | None = None
    repairer: Repairer | None = None

    @property
    def works(self) -> bool:
        return self.plan is not None and self.row.outcome == "slower"


class Planner:
    def __init__(
        self,
        graph: Graph,
        checks: Checks,
        device: Device,
        options: Options,
        events: Events,
        report: Report,
        onnx_file: Path | None = None,
        shared: dict[Any, Any] | None = None,
    ) -> None:
        """`onnx_file` is the source, where TensorRT's parser may be given it. `shared` is that of the `Target`."""
        self._onnx_file = onnx_file
        self._graph, self._checks, self._device = graph, checks, device
        self._options, self._events, self._report = options, events, report
        self._target = Target(device, options, events)
        self._target.shared = {} if shared is None else shared
        self._candidates: dict[str, _Candidate] = {}
        self._wrong = False
        # A count that is summed from rounded predictions is exact only if every one of them is.
        remedies.forbid_tf32(remedies.rounded_before_sizes(graph, aten.item.default))

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The ranges that plans are built for, with those of the sizes that the data decides."""
        is_eager = self._options.backends == ("eager",) or self._device.type == "cpu"
        return (self._graph if is_eager else self._measured).signature.dims

    def choose(self, started: float) -> Plan:
        """Fills in the report. `started` is when the compilation began, by `time.perf_counter`."""
        options = self._options
        if options.require_full_compilation:
            split(self._graph, "tensorrt", options).require_full()
        self._target.deadline = started + (math.inf if options.time_budget is None else options.time_budget)
        for name in self._names():
            candidate = self._candidates[name] = _Candidate(PlanReport(name))
            with self._dropping(candidate):
                if reason := self._reason_to_skip(name):
                    candidate.row.outcome, candidate.row.reason = "skipped", reason
                    continue
                with self._events.stage(f"plan {name}"):
                    self._try(candidate)
        self._report.plans = [candidate.row for candidate in self._candidates.values()]
        while True:
            for candidate in self._candidates.values():
                self._repair(candidate)
            self._time()
            if not (working := self._working()):
                raise self._failure()
            best = min(working, key=lambda c: (c.row.latency_ms or 0) * (1 + _NOISE) ** working.index(c))
            with self._dropping(best):
                return self._confirm(best)

    def _names(self) -> Iterator[str]:
        """Lazily, since a mixed plan is tried only if the fused one left work over."""
        backends = self._options.backends
        if self._device.type == "dla":
            backends = ("tensorrt",)
        elif self._device.type == "cpu" and backends != ("inductor",):
            slow = " Half precision can be very slow there." * (self._report.precision in ("fp16", "bf16"))
            self._report.notes.append(f"There is no GPU in use, so PyTorch runs the optimised graph on the CPU.{slow}")
            backends = ("eager",)
        elif self._onnx_file is None:
            backends = tuple(name for name in backends if name != "parser")
        for name in backends:
            yield name
            fused = self._candidates.get("fused")
            if fused and fused.works and fused.plan and mixing.can_help(name, fused.plan):
                yield f"fused+{name}"

    def _working(self) -> list[_Candidate]:
        return [candidate for candidate in self._candidates.values() if candidate.works]

    def _best_ms(self) -> float:
        self._time()
        return min((candidate.row.latency_ms or math.inf for candidate in self._working()), default=math.inf)

    def _is_far_ahead_of_eager(self) -> bool:
        eager = self._candidates.get("eager")
        return eager is not None and eager.works and self._best_ms() * _REACH < (eager.row.latency_ms or 0)

    def _is_far_ahead_of_tensorrt(self) -> bool:
        ours = self._candidates.get("tensorrt")
        if not (ours and ours.works and ours.partition and len(ours.partition.regions) == 1):
            return False
        return self._best_ms() * _PARSER_REACH < (ours.row.latency_ms or 0)

    def _reason_to_skip(self, name: str) -> str | None:
        if self._working() and time.perf_counter() > self._target.deadline:
            return "time_budget was spent"
        has_budget = self._options.time_budget is not None
        if name == "inductor" and not has_budget and self._is_far_ahead_of_eager():
            return _FAR_AHEAD
        if name == "parser" and not has_budget and self._is_far_ahead_of_tensorrt():
            return f"another plan is over {_PARSER_REACH} times as fast as one engine; a time_budget overrides this"
        if name in mixing.WORTHWHILE and (fused := self._candidates["fused"].plan):
            needed = _NOISE if has_budget else mixing.WORTHWHILE[name]
            ideal = self._latencies({name: mixing.without_leftovers(fused, self._target)} | self._executors())
            if ideal and ideal.pop(name) > (1 - needed) * min(ideal.values()):
                return f"what the fused plan leaves to PyTorch is too little to gain {needed:.0%}"
        return None

    @cached_property
    def _measured(self) -> Graph:
        try:
            return measure(self._graph, self._checks, Target(self._device, self._options, self._events))
        except Exception as error:  # torch cannot reason about every size that the data decides.
            self._report.notes.append(f"What follows a size that depends on data stays in PyTorch: {summary(error)}")
            return self._graph

    def _try(self, candidate: _Candidate) -> None:
        name, options = candidate.row.name, self._options
        if name == "parser" and (path := self._onnx_file):
            return self._build(candidate, None, partial(parsed_plan, path, self._graph))
        fused = self._candidates["fused"].partition if "+" in name else None
        # From the fused plan's own graph, a mixed plan gets the same fused regions, which are built already.
        parts = split(fused.graph if fused else self._graph if name == "eager" else self._measured, name, options)
        self._report.refusals += parts.refusals if name in ("tensorrt", "fused") else []
        count = sum(region.backend == name.split("+")[-1] for region in parts.regions)
        if name in mixing.WORTHWHILE and (not count or (count > mixing.MAX_REGIONS and options.time_budget is None)):
            many = f"it needs {count} more builds; a time_budget overrides this"
            candidate.row.outcome, candidate.row.reason = "skipped", many if count else "it is the fused plan again"
        elif not count and name != "eager" and len(options.backends) > 1:
            raise BuildError("it takes no part of the model")
        else:
            self._build(candidate, parts, partial(build_plan, parts))

    def _build(self, candidate: _Candidate, parts: Partition | None, build: Callable[[Target], Plan]) -> None:
        """A plan without `parts` cannot be repaired."""
        start, row = time.perf_counter(), candidate.row
        candidate.partition, candidate.plan, row.latency_ms = parts, None, None
        try:
            candidate.plan = build(self._target)
            candidate.reports = verify_usual(candidate.plan.executor, self._checks, self._device)
        finally:
            row.build_seconds = (row.build_seconds or 0) + time.perf_counter() - start
        candidate.errors = [check.errors for check in self._checks.usual]
        row.outcome, row.reason = "slower", ""
        row.error = max((report.error for report in candidate.reports), default=None)

    def _repair(self, candidate: _Candidate) -> None:
        row = candidate.row
        while failure := candidate.failure:
            if candidate.repairer is None:
                hurried = self._working() and self._options.time_budget is None
                deadline = time.perf_counter() + _REPAIR_SECONDS if hurried else self._target.deadline
                candidate.repairer = Repairer(row.name, self._checks, self._target, deadline)
            reason, candidate.failure = self._reason_not_to_repair(candidate, candidate.repairer), None
            if reason := reason or self._mend(candidate, candidate.repairer, failure):
                candidate.plan = None
                row.reason += f". Not repaired: {reason}"

    def _mend(self, candidate: _Candidate, repairer: Repairer, failure: Failure) -> str | None:
        """Builds the plan again without one fault, or says why not."""
        name = candidate.row.name
        with self._events.stage(f"repair {name}"):
            try:
                parts = repairer.mended(failure)
            except Exception as error:
                return summary(error)
            if time.perf_counter() > repairer.deadline and self._working():
                return _OUT_OF_TIME
            self._events.send(PlanRepaired(name, repairer.repairs[-1].origins[0], repairer.repairs[-1].remedy))
            with self._dropping(candidate):
                self._build(candidate, parts, partial(build_plan, parts))
        return None

    def _reason_not_to_repair(self, candidate: _Candidate, repairer: Repairer) -> str | None:
        if not self._working():
            return None
        if repairer.is_spent:
            return _OUT_OF_TIME
        best, has_budget = self._best_ms(), self._options.time_budget is not None
        if (latency := candidate.row.latency_ms) is not None:
            gain = _NOISE if has_budget else _REPAIR_GAIN
            return "it is no faster than a plan that works" if latency > (1 - gain) * best else None
        if not has_budget and "inductor" in candidate.row.name:
            return "Inductor takes too long to search; a time_budget overrides this"
        return None if has_budget or not self._is_far_ahead_of_eager() else _FAR_AHEAD

    def _executors(self) -> dict[str, Executor]:
        return {c.row.name: c.plan.executor for c in self._working() if c.plan}

    def _time(self) -> None:
        """A plan that gives wrong answers is timed too, to learn whether it is worth repairing."""
        wrong = (c for c in self._candidates.values() if c.failure and isinstance(c.failure.error, Mismatch))
        executors = self._executors() | {c.row.name: c.plan.executor for c in wrong if c.plan}
        if any(self._candidates[name].row.latency_ms is None for name in executors):
            for name, latency in self._latencies(executors).items():
                self._candidates[name].row.latency_ms = latency

    def _latencies(self, executors: Mapping[str, Executor]) -> dict[str, float]:
        if self._device.type == "cpu" or not self._checks.checks:
            return {}
        device, usual = self._device.to_torch(), self._checks.usual[-1]
        inputs = placed(usual.inputs(), self._checks.signature, device)
        calls = {name: partial(executor.run, inputs, usual.sizes) for name, executor in executors.items()}
        with self._events.stage("time plans"):
            return interleaved_ms(calls, device)

    def _confirm(self, candidate: _Candidate) -> Plan:
        """The other sizes are checked on the winner alone, since each can cost a compilation."""
        plan, checks, report, row = candidate.plan, self._checks, self._report, candidate.row
        assert plan is not None
        for check, errors in zip(checks.usual, candidate.errors, strict=True):
            check.errors = errors
        report.checks = candidate.reports + verify_others(plan.executor, checks, self._device, self._events)
        if unseen := self._unseen_results(plan):
            with self._events.stage("verify"), plan.executor.capturing("never"):
                verify_regions(plan, checks, self._target)
            report.notes.append(
                f"No check gives {', '.join(unseen)} an element, so each compiled part was compared with PyTorch "
                "instead. An example that does would check the whole model."
            )
        row.outcome = "chosen"
        report.regions = plan.partition.region_reports()
        report.refusals = [r for r in report.refusals if r.backend not in row.name.split("+")] + plan.partition.refusals
        mended = (c for c in self._candidates.values() if c is candidate or c.works)
        report.repairs = [repair for c in mended if c.repairer for repair in c.repairer.repairs]
        failures = {replayer.failure for replayer in plan.executor.replayers if replayer.failure}
        report.notes += [f"Some steps run without a CUDA graph, because capturing them failed: {f}" for f in failures]
        report.notes += _measured_notes(plan.partition)
        self._events.send(PlanChosen(row.name, row.latency_ms))
        return plan

    def _unseen_results(self, plan: Plan) -> list[str]:
        graph, checks = self._graph, self._checks
        empty = checks.always_empty if compiled_steps(plan) and not is_opaque(graph) else []
        return [checks.names[index] for index in empty if graph.depends_on_data(graph.outputs[index])]

    @contextmanager
    def _dropping(self, candidate: _Candidate) -> Iterator[None]:
        """Engines can fail to build, fail to load or be silently wrong. Each costs one plan, not the compilation."""
        try:
            yield
        except Exception as error:
            row = candidate.row
            self._wrong |= isinstance(error, VerificationError)
            row.outcome, row.reason = "dropped", summary(error)
            failure = candidate.partition and Failure(candidate.partition, candidate.plan, error)
            if self._options.repair and failure and (row.name != "eager" or failure.tf32_products(self._checks)):
                candidate.failure = failure
            else:
                candidate.plan = None
            self._events.send(PlanDropped(row.name, row.reason))

    def _failure(self) -> Exception:
        reasons = "".join(f"\n  {row.name}: {row.reason}" for row in self._report.plans)
        advice = [self._checks.advice] if self._checks.advice else []
        if any(dim.min <= 1 for dim in self._graph.signature.dims):
            advice.append(
                "If it fails only where a size is 0 or 1, the model treats that size specially (a branch on it, or "
                "squeeze() with no axis): change that code, or start the Dim at 2."
            )
        if self._wrong and self._checks.precision in ("float16", "bfloat16"):
            advice.append("If the error is from rounding, name the sensitive ops in fp32_ops, or use fp32.")
        if "eager" not in self._candidates:
            advice.append('With "eager" among the backends, PyTorch can run the model.')
        message = f"No plan gives the model's answers:{reasons}\n{' '.join(advice)}".rstrip()
        return VerificationError(message) if self._wrong else BuildError(message)


def _measured_notes(parts: Partition) -> list[str]:
    used = {node for region in parts.regions for node in measured_dims(region)}
    return [
        f"The data decides a size in {where(node)}. What follows is compiled for {dim.min} to {dim.max}, "
        "and runs in PyTorch at other sizes."
        for dim, node in zip(parts.graph.signature.dims, parts.graph.dims.values(), strict=True)
        if node in used
    ]
