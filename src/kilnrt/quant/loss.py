"""What quantising loses against the source, on the user's data."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from statistics import fmean
from typing import Any

import torch

from kilnrt.backends.base import Target
from kilnrt.core.errors import KilnError, VerificationError, summary
from kilnrt.core.options import Options
from kilnrt.core.signature import Sizes
from kilnrt.frontends.source import Source
from kilnrt.ir.tensors import placed
from kilnrt.planner.accuracy import Expected
from kilnrt.planner.checks import Checks, same_draws
from kilnrt.quant.batches import Batch, Batches
from kilnrt.reports.report import CheckReport, Report

Run = Callable[[list[Any], Sizes], list[Any]]
# Without a tolerance: the relative error of the outputs, and the drop of a metric.
_DEFAULT_ERROR, _DEFAULT_DROP = 0.1, 0.01


class Loss:
    """Measured on the batches that calibration did not see. Without data, the example must do."""

    def __init__(self, source: Source, checks: Checks, batches: Batches, options: Options, target: Target) -> None:
        self._source, self._checks, self._batches, self._target = source, checks, batches, target
        self._metric, self._format = options.metric, options.precision
        default = _DEFAULT_DROP if options.metric else _DEFAULT_ERROR
        self._tolerance = default if options.tolerance is None else options.tolerance
        self._examples = [Batch(None, check.inputs(), check.sizes) for check in checks.checks if check.seed is None]
        if options.tolerance is not None and not (batches.measuring or self._examples):
            raise KilnError("tolerance= needs data= or an example to measure on.")

    def hold(self, run: Run) -> tuple[float, str] | None:
        """The loss, and the same in words. Raises if it is over the tolerance."""
        chosen, events = self._batches.measuring, self._target.events
        if not chosen and not self._examples:
            return None
        with closing(self._batches.read("measure loss", chosen, events)) as batches:
            rows = [self._compare(run, batch) for batch in (batches if chosen else self._examples)]
        weights = list(chosen.values()) or [1]
        error, *scores = (fmean(column, weights) for column in zip(*rows, strict=True))
        seen = "calibration" if chosen.keys() & self._batches.calibrating else "held-out"
        data = f"{sum(weights)} {seen} samples" if chosen else "the example"
        loss, words = error, f"On {data}, the outputs in {self._format} are {error:.2%} off the source's"
        if scores:
            loss, words = scores[0] - scores[1], f"{words}, and the metric goes from {scores[0]:.4g} to {scores[1]:.4g}"
        if not loss <= self._tolerance:
            raise VerificationError(
                f"{words}. That is a loss of {loss:.3g}, and the tolerance is {self._tolerance:.3g}. Name the "
                "sensitive layers in fp32_ops, try another calibration=, train with kilnrt.qat, or raise tolerance=."
            )
        return loss, words

    def report(self, run: Run, report: Report) -> None:
        if found := self.hold(run):
            report.checks.append(CheckReport("the loss against the source: see the notes", found[0], self._tolerance))
        report.notes.append(f"{found[1]}." if found else "Without data or an example, the loss was not measured.")

    def _compare(self, run: Run, batch: Batch) -> list[float]:
        """The error of the worst result, and then the metric of the source and that of the program."""
        signature, device, draws = self._checks.signature, self._target.arrays.device, self._checks.draws_random
        with same_draws(draws):
            wanted = self._source.run(signature, batch.tensors, draws_on=device if draws else None)
        with same_draws(draws):
            found = run(placed(batch.tensors, signature, device), batch.sizes)
        error = max((Expected.of(a).error(b) for a, b in zip(wanted, found, strict=True)), default=0.0)
        return [error, *(self._score(results, batch) for results in (wanted, found) if self._metric)]

    def _score(self, results: list[Any], batch: Batch) -> float:
        beside_labels = (r.to(batch.tensors[0].device) if isinstance(r, torch.Tensor) else r for r in results)
        try:
            return float(self._metric(self._checks.signature.result.build(beside_labels), batch.given))
        except Exception as error:
            raise KilnError(f"metric(outputs, batch) must give one number, but failed: {summary(error)}") from error
