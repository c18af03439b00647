"""Checks a program against the answers of the source."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from kilnrt.core.errors import VerificationError
from kilnrt.core.signature import Signature, Sizes
from kilnrt.core.synthetic import Fill
from kilnrt.core.tolerances import LIMITS, QUANTIZED, allowed_error
from kilnrt.ir.tensors import placed
from kilnrt.planner.accuracy import Expected
from kilnrt.reports.report import CheckReport

_REPEATS, _REPEAT_SECONDS = 32, 0.5


@dataclass(eq=False)
class Check:
    """`seed` is `None` for the user's own example. `losses` is costly, and asked only above the floor."""

    sizes: Sizes
    seed: int | None
    inputs: Callable[[], list[torch.Tensor]]
    expected: list[Expected]
    losses: Callable[[], Sequence[float]]
    errors: tuple[float, ...] = ()


class Mismatch(VerificationError):
    def __init__(self, message: str, check: Check) -> None:
        super().__init__(message)
        self.check = check


@dataclass
class Checks:
    """The first of `checks` is at the usual sizes. `exact` says which results must match to the bit."""

    signature: Signature
    reference: str
    precision: str
    fills: tuple[Fill, ...]
    exact: Sequence[bool]
    checks: list[Check]
    draws_random: bool = False
    advice: str = ""

    @property
    def usual(self) -> list[Check]:
        return [check for check in self.checks if check.sizes == self.checks[0].sizes]

    @property
    def names(self) -> list[str]:
        """Of all that a program returns."""
        specs = self.signature.inputs + self.signature.state
        return [*self.signature.result_names, *(f"the write to {specs[i].name}" for i in self.signature.writes)]

    @property
    def always_empty(self) -> list[int]:
        """The results that no check gives an element."""
        results = enumerate(zip(*(check.expected for check in self.checks), strict=True))
        return [index for index, answers in results if all(0 in answer.shape for answer in answers)]

    def label(self, check: Check) -> str:
        kind = "the example" if check.seed is None else f"synthetic data (seed {check.seed})"
        return f"{kind} at {self.signature.sizes_text(check.sizes)}" if check.sizes else kind

    def verify(self, check: Check, run: Callable[[list[Any], Sizes], list[Any]], device: torch.device) -> CheckReport:
        with same_draws(self.draws_random):
            results = run(placed(check.inputs(), self.signature, device), check.sizes)
        reports = []
        for index, name in enumerate(self.names):
            if mismatch := check.expected[index].mismatch(results[index]):
                raise Mismatch(f"on {self.label(check)}, {name} {mismatch}", check)
            error = check.expected[index].error(results[index])
            tolerance = allowed_error(self.precision, self.exact[index], error, lambda: check.losses()[index])  # noqa: B023
            if error > tolerance:
                raise Mismatch(
                    f"on {self.label(check)}, {name} is off by {error:.1e}, where {tolerance:.1e} is allowed", check
                )
            reports.append(CheckReport(self.label(check), error, tolerance))
        check.errors = tuple(report.error for report in reports)
        nothing_returned = CheckReport(self.label(check), 0.0, LIMITS[self.precision][0])
        return max(reports, key=lambda report: report.error / (report.tolerance or 1), default=nothing_returned)

    def verify_again_and_again(self, run: Callable[[list[Any], Sizes], list[Any]], device: torch.device) -> None:
        """An engine with a race, or one that reads stale memory, is right on some runs and wrong on others."""
        deadline = time.perf_counter() + _REPEAT_SECONDS
        check = replace(self.checks[0], inputs=cache(self.checks[0].inputs))
        for _ in range(_REPEATS):
            self.verify(check, run, device)
            if time.perf_counter() > deadline:
                break

    def storable(self) -> Checks:
        """Without the user's data or the source. What the verified program lost stands in for the source's loss."""
        kept = [
            replace(
                check,
                expected=[e.thinned() for e in check.expected],
                losses=check.losses if self.precision == QUANTIZED else partial(tuple, check.errors),
            )
            for check in self.checks
            if check.seed is not None
        ]
        return replace(self, checks=kept)


@contextmanager
def same_draws(enabled: bool) -> Iterator[None]:
    """Lets a program and the source draw the same random numbers, and leaves the user's generators alone."""
    with torch.random.fork_rng(enabled=enabled):
        if enabled:
            torch.manual_seed(0)
        yield
