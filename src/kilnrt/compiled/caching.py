"""Takes a program from the cache, or plans it and leaves it there.

An entry is a `.kiln` file that lacks what the compilation which finds it has at hand: the weights, the state and the
checks. So it holds nothing of the user's data, and is always verified against the source that is being compiled.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kilnrt.backends.base import Target
from kilnrt.compiled import saving
from kilnrt.compiled.cache_key import key_parts
from kilnrt.core.device import Device
from kilnrt.core.errors import FileError, KilnError, summary
from kilnrt.core.events import Events, PlanChosen
from kilnrt.core.options import Options
from kilnrt.core.store import Store, digest
from kilnrt.frontends.imported.graph import Model
from kilnrt.ir.graph import Graph
from kilnrt.planner.checks import Checks
from kilnrt.planner.choose import Chosen, Planner, verify_others, verify_usual
from kilnrt.reports.report import Report

# A plan that was lost to one of these may win another time. Only the message crosses TensorRT and Triton's workers.
_PASSING_TROUBLE = re.compile(r"out.?of.?memory|MemoryError|ALLOC_FAILED|No space left|Set TMPDIR|crashed", re.I)


def store_for(options: Options) -> Store:
    """Only a build writes TensorRT's dumps, so asking for them turns the cache of programs and engines off."""
    return Store.of(options.tensorrt.dump_dir is None and options.cache)


@dataclass(frozen=True)
class Planning:
    """What the plans of one compilation share. `parsed` is the ONNX model, if TensorRT's parser may have its file."""

    device: Device
    options: Options
    events: Events
    started: float
    store: Store
    parsed: Model | None = None

    def choose(self, graph: Graph, checks: Checks, report: Report, shared: dict[Any, Any] | None = None) -> Chosen:
        """Fills in the report, as the planner does."""
        path, own = self.parsed and self.parsed.path, Report(report.device, report.precision, checks.reference)
        planner = Planner(graph, checks, self.device, self.options, self.events, own, path, shared)
        notes: list[str] = []
        try:
            return self._choose(planner, graph, checks, own, notes)
        finally:
            self.store.trim()
            report.notes += own.notes + notes
            for name in ("regions", "refusals", "repairs", "plans", "checks", "cache", "cache_key"):
                setattr(report, name, getattr(own, name))

    def _choose(self, planner: Planner, graph: Graph, checks: Checks, report: Report, notes: list[str]) -> Chosen:
        """`report` is what an entry keeps, and `notes` are for this compilation alone."""
        at_hand = dict(graph.weights.values)
        if self.store:
            try:
                with self.events.stage("hash"):
                    on_gpu = self.device.type != "cpu"
                    report.cache_key = key_parts(graph, planner.dims, self.device, self.options, self.parsed, on_gpu)
                report.cache = "miss"
            except KilnError as error:
                notes.append(f"The program is not cached. {error}")
        key = digest(report.cache_key)
        if report.cache_key and (path := self.store.find("programs", key)):
            try:
                return self._recall(path, at_hand, checks, report)
            except Exception as error:
                notes.append(f"The cache's entry was of no use, so the program was built again: {summary(error)}")
        chosen = Chosen.of(graph, planner.choose(self.started))
        if report.cache_key:
            try:
                with self.events.stage("write cache"):
                    self._remember(key, chosen, at_hand, checks, report)
            except KilnError as error:
                notes.append(f"The program is not cached. {error}")
        return chosen

    def _recall(self, path: Path, at_hand: dict[str, torch.Tensor], checks: Checks, report: Report) -> Chosen:
        device, events = self.device, self.events
        with events.stage("read cache"):
            manifest, contents, members = saving.read(path, device.to_torch())
        if (stored := contents.report).cache_key != report.cache_key:
            raise FileError("It is another program's.")
        with events.stage("restore"):
            weights = at_hand | contents.weights
            executor = saving.restore_executor(manifest, members, weights, Target(device, self.options, events))
            usual = verify_usual(executor, checks, device)
        verified = usual + verify_others(executor, checks, device, events)
        vars(report).update(vars(replace(stored, checks=verified, cache="hit")))
        winner = next(plan for plan in report.plans if plan.name == report.plan)
        events.send(PlanChosen(winner.name, winner.latency_ms))
        return Chosen(executor, contents.graph, weights)

    def _remember(
        self, key: str, chosen: Chosen, at_hand: dict[str, torch.Tensor], checks: Checks, report: Report
    ) -> None:
        reasons = [*(plan.reason for plan in report.plans), *(repair.fault for repair in report.repairs), *report.notes]
        if any(map(_PASSING_TROUBLE.search, reasons)):
            raise KilnError("A plan failed for a cause that may pass, such as a lack of memory.")
        contents = saving.Contents(
            checks.signature,
            self.options,
            replace(report, checks=[]),
            chosen.graph,
            {name: tensor for name, tensor in chosen.weights.items() if name not in at_hand},
            {spec.name: torch.empty(0) for spec in checks.signature.state},
            replace(checks, fills=(), checks=[]),
        )
        packs_weights = any(region.backend in ("fused", "tensorrt") for region in report.regions)
        size = sum(tensor.nbytes for tensor in at_hand.values()) if packs_weights else 0
        with self.store.writing("programs", key, size) as file:
            saving.save(file, contents, chosen.executor.program, self.device)
