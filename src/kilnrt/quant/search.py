"""`precision="auto"`: the fastest program whose loss stays within the tolerance.

Builds are slow, so what to build is settled on the graph in PyTorch. Only real programs are timed, and trusted.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch

from kilnrt.core.errors import VerificationError
from kilnrt.ir.graph import Graph
from kilnrt.quant import floats, ranking, rewrite
from kilnrt.quant.eight_bits import TOO_LOSSY, EightBits
from kilnrt.quant.loss import Loss
from kilnrt.quant.model import Model
from kilnrt.quant.scales import Ranges
from kilnrt.quant.simulation import Simulation, whole
from kilnrt.quant.trials import Trial, Trials, precision_of, products


class Search:
    """`reasons` and `errors` are for the report, by the names of the products."""

    def __init__(self, model: Model, loss: Loss, trials: Trials) -> None:
        self._model, self._loss, self._trials = model, loss, trials
        self._work = {node.name: ranking.work_of(node) for node in products(model.graph)}
        self.reasons: dict[str, str] = {}
        self.errors: dict[str, float] = {}

    def best(self, calibrate: Callable[[], Ranges]) -> Trial:
        model, trials = self._model, self._trials
        self.reasons |= model.reasons
        best = base = self._in_floats()
        if model.brings_scales:
            graph = model.lowered(graph=rewrite.without_quantization(model.graph))
            plain = trials.attempt(graph, model.checks_for(graph))
            if plain and trials.holds(plain) and not trials.is_faster(best, plain):
                best = plain
            why = "it is no faster in 8 bits" if best is plain else "the model brings its scales"
            self.reasons = dict.fromkeys(self._work, why) | self.reasons
        elif model.layers:
            narrow = EightBits(model, self._loss, trials, base, calibrate())
            best = narrow.best()
            self.reasons, self.errors = narrow.reasons | self.reasons, self.errors | narrow.errors
        if base.graph is not model.graph and not model.is_half and trials.is_matched_in_pytorch(best, model.graph):
            own = trials.attempt(model.graph, model.checks_for(model.graph))
            if own and trials.holds(own) and not trials.is_faster(best, own):
                best, self.reasons = own, dict.fromkeys(self._work, "no lower precision measured faster")
        return best

    def _in_floats(self) -> Trial:
        """As many layers in 16 bits as the tolerance allows, which is usually all of them."""
        model, trials = self._model, self._trials
        everything = model.lowered()
        names = [node.name for node in products(everything) if precision_of(node) in ("fp16", "bf16")]
        ranked = cache(partial(self._ranked_for_16_bits, names))

        @cache
        def lowered(count: int) -> Graph:
            return everything if count == len(names) else model.lowered(ranked()[count:])

        def fits(count: int) -> bool:
            return self._loss.is_within(self._loss.measure(whole(lowered(count), model.target).run))

        for count in () if model.is_half else ranking.retreating(ranking.most_that_fit(len(names), fits)):
            if not (trial := trials.attempt(lowered(count), model.checks_for(lowered(count)))):
                break
            if trials.holds(trial):
                self.reasons |= dict.fromkeys(() if count == len(names) else ranked()[count:], TOO_LOSSY)
                return trial
        if not model.is_half:
            self.reasons |= dict.fromkeys(names, "no program with it in 16 bits works within the tolerance")
        trial = trials.build(model.graph, model.checks_for(model.graph))
        if not trials.holds(trial) and trial.report.plan != "eager" and "eager" in trials.options.backends:
            # PyTorch's own kernels round most like the source.
            trial = trials.build(model.graph, trial.checks, replace(trials.options, backends=("eager",)))
        if trial.loss and not trials.holds(trial):
            words = self._loss.in_words(trial.loss, "the model's own precision")
            raise VerificationError(f"{words}. That is over the tolerance of {self._loss.tolerance:.3g}: raise it.")
        return trial

    def _ranked_for_16_bits(self, names: list[str]) -> list[str]:
        model = self._model
        simulation, types = Simulation(model.graph, model.target), model.wider_types
        runs = {name: floats.lowering(simulation, name, types.get(name, torch.float16)) for name in names}
        plain = floats.lowering(simulation, "", torch.float16)
        self.errors |= ranking.errors_alone(plain, runs, model.probes, model.graph.signature, model.target)
        return ranking.by_gain(self._work, self.errors)
