"""What a compilation did, and why."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import msgspec

from kilnrt.reports.table import table
from kilnrt.reports.text import printable


@dataclass(frozen=True)
class RegionReport:
    """A part of the model that one back end runs. `ops` counts its nodes by op."""

    backend: str
    ops: dict[str, int]
    first: str
    last: str


@dataclass(frozen=True)
class Refusal:
    backend: str
    op: str
    origin: str
    reason: str


@dataclass(frozen=True)
class Repair:
    """A fault of a back end in one plan, narrowed to `nodes` nodes. `origins` says where in the model they are."""

    plan: str
    ops: tuple[str, ...]
    origins: tuple[str, ...]
    nodes: int
    fault: str
    remedy: str


@dataclass
class PlanReport:
    """`outcome` is "chosen", "slower", "dropped" or "skipped". The last two have a `reason`."""

    name: str
    outcome: str = "slower"
    build_seconds: float | None = None
    latency_ms: float | None = None
    error: float | None = None
    reason: str = ""


@dataclass(frozen=True)
class CheckReport:
    """One comparison with the reference. The figures are those of the output nearest its tolerance."""

    inputs: str
    error: float
    tolerance: float


@dataclass(frozen=True)
class LayerReport:
    """A product's precision, and why. `error` is the outputs' when it alone is lowered, where that was measured."""

    layer: str
    precision: str
    reason: str
    error: float | None = None


@dataclass
class CandidateReport:
    """One assignment of precisions that was built. `outcome` is "chosen", "slower", "too lossy" or "dropped".

    Beside a forced format, it can be "faster".
    """

    name: str
    outcome: str = "slower"
    plan: str | None = None
    latency_ms: float | None = None
    loss: float | None = None
    reason: str = ""


@dataclass(repr=False)
class Report:
    device: str
    precision: str
    reference: str = ""
    regions: list[RegionReport] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)
    plans: list[PlanReport] = field(default_factory=list)
    checks: list[CheckReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    cache: str = "off"
    cache_key: dict[str, str] = field(default_factory=dict)
    layers: list[LayerReport] = field(default_factory=list)
    candidates: list[CandidateReport] = field(default_factory=list)

    @property
    def plan(self) -> str | None:
        """The name of the chosen plan."""
        return next((plan.name for plan in self.plans if plan.outcome == "chosen"), None)

    def to_dict(self) -> dict[str, Any]:
        return msgspec.to_builtins(self) | {"plan": self.plan}

    def __repr__(self) -> str:
        heading = f"Device: {self.device}", f"Precision: {self.precision}", f"Cache: {self.cache}"
        sections = {
            "\n".join(map(printable, heading)): None,
            "Precisions": self._candidates(),
            "Layers": self._layers(),
            "Plans": self._plans(),
            "Repairs": self._repairs(),
            "Regions": self._regions(),
            "Refused": self._refusals(),
            f"Checked against {printable(self.reference)}": self._checks(),
            "Notes": "\n".join(f"  {printable(note)}" for note in self.notes),
            "Time": printable("  " * bool(self.seconds) + self._seconds()),
        }
        return "\n\n".join(f"{title}\n{body}" if body else title for title, body in sections.items() if body != "")

    def _candidates(self) -> str:
        rows = [
            (c.name, c.plan, _shown(c.latency_ms, ".3f"), _shown(c.loss, ".2g"),
             f"{c.outcome}: {c.reason}" if c.reason else c.outcome)
            for c in self.candidates
        ]  # fmt: skip
        return table(("layers", "plan", "ms", "loss", "outcome"), rows) if rows else ""

    def _layers(self) -> str:
        rows = [(row.layer, row.precision, _shown(row.error, ".1e"), row.reason) for row in self.layers]
        return table(("layer", "precision", "error alone", "why"), rows) if rows else ""

    def _plans(self) -> str:
        rows = [
            (p.name, _shown(p.latency_ms, ".3f"), _shown(p.error, ".1e"), _shown(p.build_seconds, ".1f"),
             f"{p.outcome}: {p.reason}" if p.reason else p.outcome)
            for p in self.plans
        ]  # fmt: skip
        return table(("plan", "ms", "error", "build s", "outcome"), rows) if rows else ""

    def _repairs(self) -> str:
        """Not a table, which would cut the names short on a narrow terminal."""
        lines = []
        for r in self.repairs:
            lines += [f"  {r.plan}: {_some(r.ops)} in {_some(r.origins)}: {r.remedy}", f"    fault: {r.fault}"]
        return "\n".join(map(printable, lines))

    def _regions(self) -> str:
        rows = [
            (r.backend, sum(r.ops.values()), r.first if r.first == r.last else f"{r.first} ... {r.last}")
            for r in self.regions
        ]
        return table(("back end", "nodes", "from ... to"), rows) if rows else ""

    def _refusals(self) -> str:
        counts = Counter((r.backend, r.op, r.reason) for r in self.refusals)
        first = {(r.backend, r.op, r.reason): r.origin for r in reversed(self.refusals)}
        rows = [(key[0], key[1], count, f"{key[2]}; first at {first[key]}") for key, count in counts.items()]
        return table(("by", "op", "nodes", "reason"), rows) if rows else ""

    def _checks(self) -> str:
        rows = [(f"{c.error:.1e}", f"{c.tolerance:.1e}", c.inputs) for c in self.checks]
        return table(("error", "tolerance", "inputs"), rows) if rows else ""

    def _seconds(self) -> str:
        return ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in self.seconds.items())


def _some(names: tuple[str, ...], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _shown(number: float | None, form: str) -> str | None:
    return None if number is None else format(number, form)
