"""Keeps the fastest plan that gives the source's answers."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from kilnrt.backends.base import Target
from kilnrt.core.device import Device
from kilnrt.core.errors import BuildError, VerificationError, summary
from kilnrt.core.events import Events, PlanChosen, PlanDropped
from kilnrt.core.options import Options
from kilnrt.ir.graph import Graph
from kilnrt.ir.tensors import placed
from kilnrt.planner.checks import Checks
from kilnrt.planner.plan import Plan, build_plan, split
from kilnrt.planner.timing import interleaved_ms
from kilnrt.reports.report import CheckReport, PlanReport, Report
from kilnrt.runtime.executor import Executor

# A later back end must win by more than the noise: the earlier ones load faster.
_NOISE = 0.01
# Inductor takes longest to compile, and gained at most 1.8 times on eager in a CUDA graph in the benchmark.
_INDUCTOR_REACH = 2


def verify_usual(executor: Executor, checks: Checks, device: Device) -> list[CheckReport]:
    """At the usual sizes, first launched directly and then as deployed, from a CUDA graph."""
    with executor.capturing("never"):
        for check in checks.usual[: bool(executor.replayers)]:
            checks.verify(check, executor.run, device.to_torch())
    with executor.capturing("always"):
        return [checks.verify(check, executor.run, device.to_torch()) for check in checks.usual]


class Planner:
    def __init__(
        self, graph: Graph, checks: Checks, device: Device, options: Options, events: Events, report: Report
    ) -> None:
        self._graph, self._checks, self._device = graph, checks, device
        self._options, self._events, self._report = options, events, report
        self._plans: dict[str, Plan] = {}
        self._rows: dict[str, PlanReport] = {}
        self._wrong = False

    def choose(self, started: float) -> Plan:
        """Fills in the report. `started` is when the compilation began, by `time.perf_counter`."""
        options = self._options
        if options.require_full_compilation:
            split(self._graph, "tensorrt", options).require_full()
        deadline = started + (math.inf if options.time_budget is None else options.time_budget)
        for name in self._candidates():
            self._rows[name] = PlanReport(name)
            if reason := self._reason_to_skip(name, deadline):
                self._rows[name].outcome, self._rows[name].reason = "skipped", reason
                continue
            with self._events.stage(f"plan {name}"), self._dropping(name):
                self._build(name, deadline)
        self._time()
        self._report.plans = list(self._rows.values())
        order = list(self._plans)
        for name in sorted(order, key=lambda n: (self._rows[n].latency_ms or 0) * (1 + _NOISE) ** order.index(n)):
            with self._dropping(name):
                return self._confirm(name)
        raise self._failure()

    def _candidates(self) -> tuple[str, ...]:
        backends = self._options.backends
        if self._device.type == "dla":
            return ("tensorrt",)
        if self._device.type == "cpu" and backends != ("inductor",):
            self._report.notes.append("There is no GPU in use, so PyTorch runs the optimised graph on the CPU.")
            return ("eager",)
        return backends

    def _reason_to_skip(self, name: str, deadline: float) -> str | None:
        if self._plans and time.perf_counter() > deadline:
            return "time_budget was spent"
        if name == "inductor" and "eager" in self._plans and self._options.time_budget is None:
            self._time()
            latencies = {other: self._rows[other].latency_ms or math.inf for other in self._plans}
            if min(latencies.values()) * _INDUCTOR_REACH < latencies["eager"]:
                return f"another plan is over {_INDUCTOR_REACH} times as fast as eager; a time_budget overrides this"
        return None

    def _build(self, name: str, deadline: float) -> None:
        start = time.perf_counter()
        parts = split(self._graph, name, self._options)
        self._report.refusals += parts.refusals if name in ("tensorrt", "fused") else []
        is_idle = name != "eager" and all(region.backend != name for region in parts.regions)
        if is_idle and len(self._options.backends) > 1:
            raise BuildError("it takes no part of the model")
        plan = build_plan(parts, Target(self._device, self._options, self._events, deadline))
        reports = verify_usual(plan.executor, self._checks, self._device)
        self._plans[name] = plan
        self._rows[name].build_seconds = time.perf_counter() - start
        self._rows[name].error = max((report.error for report in reports), default=None)

    def _time(self) -> None:
        if self._device.type != "cpu" and self._plans and self._checks.checks:
            device, usual = self._device.to_torch(), self._checks.usual[-1]
            inputs = placed(usual.inputs(), self._checks.signature, device)
            calls = {name: partial(plan.executor.run, inputs, usual.sizes) for name, plan in self._plans.items()}
            with self._events.stage("time plans"):
                for name, latency in interleaved_ms(calls, device).items():
                    self._rows[name].latency_ms = latency

    def _confirm(self, name: str) -> Plan:
        """The other sizes are checked on the winner alone, since each can cost a compilation."""
        plan, checks, report = self._plans[name], self._checks, self._report
        others = [check for check in checks.checks if check not in checks.usual]
        with self._events.stage("verify", len(checks.checks)) as advance, plan.executor.capturing("never"):
            report.checks = []
            for check in checks.usual + others:
                report.checks.append(checks.verify(check, plan.executor.run, self._device.to_torch()))
                advance(len(report.checks))
            checks.verify_again_and_again(plan.executor.run, self._device.to_torch())
        self._rows[name].outcome = "chosen"
        report.regions = plan.partition.region_reports()
        report.refusals = [r for r in report.refusals if r.backend != name] + plan.partition.refusals
        failures = {replayer.failure for replayer in plan.executor.replayers if replayer.failure}
        report.notes += [f"Some steps run without a CUDA graph, because capturing them failed: {f}" for f in failures]
        self._events.send(PlanChosen(name, self._rows[name].latency_ms))
        return plan

    @contextmanager
    def _dropping(self, name: str) -> Iterator[None]:
        """Engines can fail to build, fail to load or be silently wrong. Each costs one plan, not the compilation."""
        try:
            yield
        except Exception as error:
            self._wrong |= isinstance(error, VerificationError)
            self._plans.pop(name, None)
            self._rows[name].outcome, self._rows[name].reason = "dropped", summary(error)
            self._events.send(PlanDropped(name, summary(error)))

    def _failure(self) -> Exception:
        reasons = "".join(f"\n  {row.name}: {row.reason}" for row in self._rows.values())
        advice = [self._checks.advice] if self._checks.advice else []
        if any(dim.min <= 1 for dim in self._graph.signature.dims):
            advice.append(
                "If it fails only where a size is 0 or 1, the model treats that size specially (a branch on it, or "
                "squeeze() with no axis): change that code, or start the Dim at 2."
            )
        if self._wrong and self._checks.precision in ("float16", "bfloat16"):
            advice.append("If the error is from rounding, name the sensitive ops in fp32_ops, or use fp32.")
        if "eager" not in self._rows:
            advice.append('With "eager" among the backends, PyTorch can run the model.')
        message = f"No plan gives the model's answers:{reasons}\n{' '.join(advice)}".rstrip()
        return VerificationError(message) if self._wrong else BuildError(message)
