"""The part of "auto" that moves layers from FP16 to INT8 or FP8."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from kilnrt.core.options import Options
from kilnrt.ir.graph import Graph
from kilnrt.quant import ranking, rewrite
from kilnrt.quant.loss import Loss
from kilnrt.quant.model import Model
from kilnrt.quant.scales import Ranges
from kilnrt.quant.simulation import Simulation
from kilnrt.quant.trials import Trial, Trials, precision_of, products

Formats = dict[str, str]
"""The formats of some layers, by the names of their nodes."""

TOO_LOSSY = "lowering it could take the loss over the tolerance"
# Layers with less of the model's work cannot gain more than the noise.
_LEAST_SHARE = 0.01
# The other format is built too if it can take this much of the work that the first choice took.
_RIVAL_SHARE = 0.9
# Alone in an engine, a layer pays for a quantising that the layer before it would take on.
_ALONE = 1.3


class EightBits:
    """Groups of alike layers join the fastest program so far, one at a time, and stay if they make it faster."""

    def __init__(self, model: Model, loss: Loss, trials: Trials, base: Trial, ranges: Ranges) -> None:
        self._model, self._loss, self._trials, self._base, self._ranges = model, loss, trials, base, ranges
        nodes = products(base.graph)
        self._work = {node.name: ranking.work_of(node) for node in nodes}
        reached = next(iter(ranges.values()))
        halves = [node for node in nodes if node.name in reached and precision_of(node) == "fp16"]
        least = _LEAST_SHARE * sum(self._work.values())
        self._groups = [group for group in ranking.alike(halves, self._work) if self._total(group) > least]
        self._names = [name for group in self._groups for name in group]
        self._best, self._kept = base, Formats()
        self.reasons = {node.name: "it has too little of the work to gain from 8 bits" for node in halves}
        self.errors: dict[str, float] = {}
        self._ratios: dict[tuple[str, int], float] = {}

    def best(self) -> Trial:
        self.reasons |= dict.fromkeys(self._names, "time_budget was spent")
        if not self._names or self._trials.is_out_of_time:
            return self._base
        errors = {format: self._errors_alone(format) for format in self._ranges}
        closest = {name: min(errors, key=lambda format: errors[format][name]) for name in self._names}
        self.errors = {name: errors[format][name] for name, format in closest.items()}
        simulation, waiting, first = Simulation(self._graph(closest), self._model.target), self._names, None
        for group in self._groups:
            if self._trials.is_out_of_time:
                return self._best
            # What an earlier group leaves of the tolerance goes to those after it.
            fitting = self._fitting(simulation, self._kept, {name: self.errors[name] for name in waiting})
            wanted = {name: closest[name] for name in fitting if name in group}
            self.reasons |= dict.fromkeys(group, TOO_LOSSY)
            self._try(self._kept, wanted)
            waiting, first = [name for name in waiting if name not in group], first or wanted
        # A format that rounds more finely may have the slower kernels.
        taken = self._kept or first or {}
        rival = min(errors, key=lambda format: self._total([name for name in taken if taken[name] == format]))
        if len(errors) > 1 and taken and not self._trials.is_out_of_time:
            self._try_rival(rival, {name: errors[rival][name] for name in taken})
        return self._best

    def _try_rival(self, format: str, errors: dict[str, float]) -> None:
        simulation = Simulation(self._graph(dict.fromkeys(errors, format)), self._model.target)
        ranked = ranking.by_gain(self._work, errors)
        enough = next(
            n for n in range(len(ranked) + 1) if self._total(ranked[:n]) >= _RIVAL_SHARE * self._total(ranked)
        )
        fitting = self._fitting(simulation, (), errors) if self._fits(simulation, ranked[:enough]) else []
        reasons = dict(self.reasons)
        self.reasons |= dict.fromkeys(errors, TOO_LOSSY)
        if self._try({}, dict.fromkeys(fitting, format)):
            self.errors |= errors
        else:
            self.reasons = reasons

    def _try(self, kept: Formats, wanted: Formats) -> bool:
        """Whether a program with some of the `wanted` layers, the first ones first, became the best."""
        for count in ranking.retreating(len(wanted)):
            added = dict(list(wanted.items())[:count])
            graph = self._graph(kept | added)
            trial = self._trials.attempt(graph, self._model.checks_for(graph), self._options(graph, added))
            if trial is None or not self._trials.is_faster(trial, self._best):
                self.reasons |= dict.fromkeys(
                    added, "it is no faster in 8 bits" if trial else "no plan works in 8 bits"
                )
                return False
            if self._trials.holds(trial, safely=True):
                self._best, self._kept = trial, kept | added
                self.reasons |= dict.fromkeys(added, "it is faster, and within the tolerance")
                return True
            if self._trials.is_out_of_time:
                break
        return False

    def _fitting(self, simulation: Simulation, kept: Collection[str], errors: dict[str, float]) -> list[str]:
        """The most layers that can join the kept ones."""
        ranked = ranking.by_gain(self._work, errors)
        return ranked[: ranking.most_that_fit(len(ranked), lambda n: self._fits(simulation, [*kept, *ranked[:n]]))]

    def _fits(self, simulation: Simulation, names: Sequence[str]) -> bool:
        return self._loss.is_safely_within(self._loss.measure(simulation.quantizing(set(names))))

    def _errors_alone(self, format: str) -> dict[str, float]:
        model = self._model
        simulation = Simulation(self._graph(dict.fromkeys(self._names, format)), model.target)
        runs = {name: simulation.quantizing({name}) for name in self._names}
        return ranking.errors_alone(simulation.quantizing(()), runs, model.probes, model.graph.signature, model.target)

    def _graph(self, formats: Formats) -> Graph:
        chosen = {name: (format, self._ranges[format][name]) for name, format in formats.items()}
        return rewrite.quantize_layers(self._base.graph.copy(), chosen)

    def _options(self, graph: Graph, added: Formats) -> Options:
        """Without the back ends that are slow to build and cannot win. Inductor only simulates 8 bits."""
        options, helpers = self._trials.options, (self._base.report.plan or "").split("+")[1:]
        useless, is_gpu = {"inductor"}, self._model.target.device.type == "gpu"
        if is_gpu and "tensorrt" in set(options.backends) - set(helpers) and not self._engine_could_win(graph, added):
            useless.add("tensorrt")
        backends = tuple(name for name in options.backends if name not in useless or name in helpers)
        return replace(options, backends=backends if set(backends) - {"parser"} else options.backends)

    def _engine_could_win(self, graph: Graph, added: Formats) -> bool:
        """If all of it gained as much as its largest layer does."""
        largest, base = max(added, key=self._work.__getitem__), self._base.report
        key = added[largest], self._work[largest]
        if key not in self._ratios:
            self._ratios[key] = self._trials.tensorrt_ratio(largest, self._base.graph, graph)
        times = {plan.name: plan.latency_ms for plan in base.plans if plan.latency_ms}
        behind = times["tensorrt"] / min(times.values()) if "tensorrt" in times else 1
        if not (could := behind * self._ratios[key] < _ALONE):
            ratio = self._ratios[key]
            alone = "fails" if ratio == math.inf else f"takes {ratio:.2g} times as long as in FP16"
            self._trials.notes.append(
                f"TensorRT cannot win with {len(added)} layers in 8 bits: the largest, in {added[largest]}, {alone}."
            )
        return could

    def _total(self, names: Collection[str]) -> int:
        return sum(self._work[name] for name in names)
