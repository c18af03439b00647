"""What a lower precision loses against the source, on the user's data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from kilnrt.backends.base import Target
from kilnrt.core.calibration import AUTO
from kilnrt.core.errors import KilnError, VerificationError, summary
from kilnrt.frontends.source import Source
from kilnrt.ir.tensors import placed
from kilnrt.planner.accuracy import Expected
from kilnrt.planner.checks import Checks, same_draws
from kilnrt.quant.batches import Batch, Batches
from kilnrt.quant.recording import Recording
from kilnrt.quant.simulation import Run

# Without a tolerance: the relative error of the outputs in a forced format and under "auto", and a metric's drop.
_FORCED_ERROR, _AUTO_ERROR, _DEFAULT_DROP = 0.1, 0.05, 0.01
_STANDARD_ERRORS = 2
# If none of n samples changes, up to 3 in n of all others still may.
_UNSEEN_CHANGES = 3
_MOST_ANSWER_BYTES = 2 << 30


@dataclass(frozen=True)
class Measured:
    """On other data of the same kind, the loss may be up to `margin` more. `scores` are the source's and ours."""

    error: float
    loss: float
    margin: float
    scores: tuple[float, ...]


class Loss:
    """Measured on the batches that calibration did not see. Without data, a check's inputs must do."""

    def __init__(self, source: Source, checks: Checks, batches: Batches, target: Target) -> None:
        self._source, self._checks, self._batches, self._target = source, checks, batches, target
        options = target.options
        self._metric = options.metric
        default = _DEFAULT_DROP if options.metric else _AUTO_ERROR if options.precision == AUTO else _FORCED_ERROR
        self.tolerance = default if options.tolerance is None else options.tolerance
        given = [check for check in checks.checks if check.seed is None]
        self._stand_in = "the example" if given else "synthetic data"
        stand_ins = given or checks.usual[: options.precision == AUTO]
        self.examples = [Batch(None, check.inputs(), check.sizes) for check in stand_ins]
        self._weights = list(batches.measuring.values()) or [1]
        self._answers = Recording(len(self._weights))
        if not self.is_measurable and options.tolerance is not None:
            raise KilnError("tolerance= needs data= or an example to measure on.")

    @property
    def is_measurable(self) -> bool:
        return bool(self._batches.measuring or self.examples)

    def measure(self, run: Run) -> Measured:
        chosen = self._batches.measuring
        with closing(self._batches.read("measure loss", chosen, self._target.events)) as batches:
            rows = [self._compare(run, *numbered) for numbered in enumerate(batches if chosen else self.examples)]
        error, *scores = (_mean(column, self._weights) for column in zip(*rows, strict=True))
        losses = [row[1] - row[2] if scores else row[0] for row in rows]
        margin = _STANDARD_ERRORS * standard_error(losses, self._weights)
        return Measured(error, _mean(losses, self._weights), margin, tuple(scores))

    def is_within(self, found: Measured) -> bool:
        """Outputs that are not finite fail even if the metric overlooks them."""
        return found.loss <= self.tolerance and math.isfinite(found.error)

    def is_safely_within(self, found: Measured) -> bool:
        """Whether the tolerance should hold on unseen data too.

        A metric that counts may not move at all on few samples. The outputs' own error then has to vouch for it.
        """
        is_coarse = self._metric is not None and sum(self._weights) * self.tolerance < _UNSEEN_CHANGES
        holds = self.is_within(found) and found.loss + found.margin <= self.tolerance
        return holds and not (is_coarse and found.error > _AUTO_ERROR)

    def in_words(self, found: Measured, precision: str) -> str:
        chosen = self._batches.measuring
        seen = "calibration" if chosen.keys() & self._batches.calibrating else "held-out"
        data = f"{sum(self._weights)} {seen} samples" if chosen else self._stand_in
        words = f"On {data}, the outputs in {precision} are {found.error:.2%} off the source's"
        return words + ", and the metric goes from {:.4g} to {:.4g}".format(*found.scores) if found.scores else words

    def require(self, found: Measured, precision: str) -> None:
        if not self.is_within(found):
            raise VerificationError(
                f"{self.in_words(found, precision)}. That is a loss of {found.loss:.3g}, and the tolerance is "
                f"{self.tolerance:.3g}. Name the sensitive layers in fp32_ops, try another calibration=, train with "
                'kilnrt.qat, raise tolerance=, or let precision="auto" choose the layers.'
            )

    def _compare(self, run: Run, number: int, batch: Batch) -> list[float]:
        """The error of the worst result, and then the metric of the source and that of the program."""
        wanted = self._wanted(number, batch)
        with same_draws(self._checks.draws_random):
            found = run(placed(batch.tensors, self._checks.signature, self._target.arrays.device), batch.sizes)
        return [
            worst_error(wanted, found),
            *(self._score(results, batch) for results in (wanted, found) if self._metric),
        ]

    def _wanted(self, number: int, batch: Batch) -> list[Any]:
        """A search asks many times, and the source may run on the CPU."""
        if number < len(self._answers):
            return self._answers[number]
        draws = self._checks.draws_random
        with same_draws(draws):
            draws_on = self._target.arrays.device if draws else None
            wanted = self._source.run(self._checks.signature, batch.tensors, draws_on=draws_on)
        if number == len(self._answers) and self._answers.size < _MOST_ANSWER_BYTES:
            self._answers.append(wanted)
        return wanted

    def _score(self, results: list[Any], batch: Batch) -> float:
        beside_labels = (r.to(batch.tensors[0].device) if isinstance(r, torch.Tensor) else r for r in results)
        try:
            return float(self._metric(self._checks.signature.result.build(beside_labels), batch.given))
        except Exception as error:
            raise KilnError(f"metric(outputs, batch) must give one number, but failed: {summary(error)}") from error


def worst_error(wanted: Sequence[Any], found: Sequence[Any]) -> float:
    return max((Expected.of(a).error(b) for a, b in zip(wanted, found, strict=True)), default=0.0)


def standard_error(means: Sequence[float], counts: Sequence[int]) -> float:
    """Of the mean of all samples, from the means of batches. One batch shows no spread."""
    if len(means) < 2:
        return 0.0
    mean = _mean(means, counts)
    return math.sqrt(_mean([(item - mean) * (item - mean) for item in means], counts) / (len(means) - 1))


def _mean(numbers: Sequence[float], weights: Sequence[int]) -> float:
    """Plain sums, since `statistics` raises on infinities of both signs."""
    return sum(number * weight for number, weight in zip(numbers, weights, strict=True)) / sum(weights)
