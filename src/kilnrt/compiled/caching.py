"""Takes a program from the cache, or plans it and leaves it there.

An entry is a `.kiln` file that lacks what the compilation which finds it has at hand: the weights, the state and the
checks. So it holds nothing of the user's data, and is always verified against the source that is being compiled.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kilnrt.backends.base import Target
from kilnrt.compiled import saving
from kilnrt.compiled.cache_key import key_parts
from kilnrt.compiled.describing import described
from kilnrt.core.device import Device
from kilnrt.core.errors import FileError, KilnError, summary
from kilnrt.core.events import Events, PlanChosen
from kilnrt.core.options import Options
from kilnrt.core.store import Store, digest
from kilnrt.frontends.imported.graph import Model
from kilnrt.ir.graph import Graph
from kilnrt.ir.serialize import decode_graph
from kilnrt.planner.checks import Checks
from kilnrt.planner.choose import Chosen, Planner, verify_others, verify_usual
from kilnrt.quant.quantizer import Quantizer
from kilnrt.reports.report import Report

_NOT_CACHED = "The program is not cached."
# A plan that was lost to one of these may win another time. Only the message crosses TensorRT and Triton's workers.
_PASSING_TROUBLE = re.compile(r"out.?of.?memory|MemoryError|ALLOC_FAILED|No space left|Set TMPDIR|crashed", re.I)


def store_for(options: Options) -> Store:
    """Only a build writes TensorRT's dumps, so asking for them turns the cache of programs and engines off."""
    return Store.of(options.tensorrt.dump_dir is None and options.cache)


@dataclass(frozen=True)
class Planning:
    """`parsed` is the ONNX model, if TensorRT's parser may have its file. A `quantizer` plans for itself."""

    graph: Graph
    checks: Checks
    device: Device
    options: Options
    events: Events
    started: float
    store: Store
    parsed: Model | None
    quantizer: Quantizer | None

    def choose(self, report: Report) -> Chosen:
        """Fills in the report. Of its notes, an entry keeps only those that planning adds."""
        before, after = report.notes, list[str]()
        report.notes = []
        try:
            return self._choose(report, after)
        finally:
            Store.of(self.options.cache).trim()  # Tuning writes to it even where programs are not kept.
            report.notes = before + report.notes + after

    def _choose(self, report: Report, notes: list[str]) -> Chosen:
        graph, path = self.graph, self.parsed.path if self.parsed else None
        planner = Planner(graph, self.checks, self.device, self.options, self.events, report, path)
        # A quantizer derives other weights under names that depend on its trials, so its entry holds them all.
        at_hand = {} if self.quantizer else dict(graph.weights.values)
        with _noting(notes, _NOT_CACHED):
            if self.store:
                report.cache_key, report.cache = self._key_parts(planner), "miss"
        key = digest(report.cache_key)
        with _noting(notes, "The cache's entry was of no use, so the program was built again."):
            if report.cache_key and (entry := self.store.find("programs", key)):
                return self._recall(entry, at_hand, report)
        if self.quantizer:
            chosen = Chosen.of(*self.quantizer.choose(graph, self.checks, report, self.started))
        else:
            chosen = Chosen.of(graph, self.checks, planner.choose(self.started))
        with _noting(notes, _NOT_CACHED):
            if report.cache_key:
                self._remember(key, chosen, at_hand, report)
        return chosen

    def _key_parts(self, planner: Planner) -> dict[str, str]:
        with self.events.stage("hash"):
            dims, on_gpu = () if self.quantizer else planner.dims, self.device.type != "cpu"
            parts = key_parts(self.graph, dims, self.device, self.options, self.parsed, on_gpu)
            if self.quantizer:
                parts["calibration"] = digest([digest(described(item)) for item in self.quantizer.grounds()])
        return parts

    def _recall(self, entry: Path, at_hand: dict[str, torch.Tensor], report: Report) -> Chosen:
        device, events, checks = self.device, self.events, self.checks
        with events.stage("read cache"):
            manifest, contents, members = saving.read(entry, device.to_torch())
        if (stored := contents.report).cache_key != report.cache_key:
            raise FileError("It is another program's.")
        with events.stage("restore"):
            weights = at_hand | contents.weights
            executor = saving.restore_executor(manifest, members, weights, Target(device, self.options, events))
            if self.quantizer:
                graph = partial(decode_graph, contents.graph(), checks.signature, dict(weights), device.to_torch())
                checks = self.quantizer.recalled(graph, checks, executor)
            verified = verify_usual(executor, checks, device)
        verified += verify_others(executor, checks, device, events)
        verified += stored.checks
        own = replace(stored, device=report.device, reference=checks.reference, checks=verified, cache="hit")
        vars(report).update(vars(own))
        winner = next(plan for plan in report.plans if plan.name == report.plan)
        events.send(PlanChosen(winner.name, winner.latency_ms))
        memory = self.graph.weights.memory if at_hand else contents.memory
        return Chosen(executor, contents.graph, weights, memory, checks)

    def _remember(self, key: str, chosen: Chosen, at_hand: dict[str, torch.Tensor], report: Report) -> None:
        rows: list[Any] = [*report.plans, *report.candidates]
        reasons = [*(row.reason for row in rows), *(repair.fault for repair in report.repairs), *report.notes]
        if any(map(_PASSING_TROUBLE.search, reasons)):
            raise KilnError("A plan failed for a cause that may pass, such as a lack of memory.")
        signature, own = self.checks.signature, {n: t for n, t in chosen.weights.items() if n not in at_hand}
        contents = saving.Contents(
            signature,
            self.options,
            replace(report, checks=report.checks[len(chosen.checks.checks) :]),  # What is left is a quantizer's loss.
            chosen.graph,
            own,
            {spec.name: torch.empty(0) for spec in signature.state},
            replace(chosen.checks, fills=(), checks=[]),
            chosen.memory,
        )
        packed = chosen.weights if any(region.backend in ("fused", "tensorrt") for region in report.regions) else {}
        size = sum(tensor.nbytes for tensor in (*own.values(), *packed.values()))
        with self.events.stage("write cache"), self.store.writing("programs", key, size) as file:
            saving.save(file, contents, chosen.executor.program, self.device)


@contextmanager
def _noting(notes: list[str], text: str) -> Iterator[None]:
    """Trouble with the cache costs time, but never the compilation."""
    try:
        yield
    except Exception as error:
        notes.append(f"{text} {summary(error)}")
