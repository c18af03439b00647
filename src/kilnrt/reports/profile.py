"""Where a model's time goes."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from kilnrt.core.errors import KilnError
from kilnrt.core.files import atomic_write
from kilnrt.reports import exports, profile_rows
from kilnrt.reports.comparison import Comparison, changes
from kilnrt.reports.profile_rows import Row
from kilnrt.reports.table import listing, tabulate
from kilnrt.reports.text import percent, printable, with_prefix

VIEWS: dict[str, Callable[[list[Row]], list[Row]]] = {
    "tree": list,
    "summary": profile_rows.summary,
    "layers": profile_rows.layers,
    "ops": profile_rows.ops,
}
_SLOWEST, _SIBLINGS, _AGREEMENT = 10, 20, 0.1


@dataclass(frozen=True)
class Limits:
    """What the device reached on a large product in each precision, and on a large copy."""

    flops_per_second: dict[str, float]
    bytes_per_second: float


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of one traced call, on the "host" or the "GPU"."""

    track: str
    name: str
    start_us: float
    duration_us: float
    module: str = ""


@dataclass(repr=False)
class Profile:
    """`latency_us` is that of a whole call with no tracer, and `traced` the share of op time that has origins."""

    subject: str
    device: str
    latency_us: float
    traced: float
    limits: Limits
    rows: list[Row]
    timeline: list[Span] = field(default_factory=list)

    @property
    def total_us(self) -> float:
        """What the rows add up to."""
        return sum(row.time_us for row in self.rows if not row.depth)

    def view(self, name: str) -> list[Row]:
        """The rows as a "tree", a "summary" with repeats merged, or the slowest "layers" or "ops" first."""
        if name not in VIEWS:
            raise KilnError(f"There is no view {name!r}. The views are {', '.join(VIEWS)}.")
        return VIEWS[name](self.rows)

    def table(self, view: str = "summary", **options: Any) -> str:
        """The options are `columns`, `sort`, `match`, `depth`, `top`, `widths` and `width`."""
        rows = self.view(view)
        return tabulate(rows if options.get("columns") else map(profile_rows.with_short_origins, rows), **options)

    def compare(self, after: Profile) -> Comparison:
        """This profile of a model beside that of the compiled model, by module."""
        if not isinstance(after, Profile):
            raise KilnError(f"compare takes another profile, such as fast.profile(), not {after!r:.80}.")
        subjects = (f"{printable(side.subject)}, on {side.device}" for side in (self, after))
        return Comparison(changes(self.rows, after.rows, (self.latency_us, after.latency_us)), *subjects)

    def to_dict(self) -> dict[str, Any]:
        named = replace(self, subject=printable(self.subject))  # A file's name need not be UTF-8.
        return msgspec.json.decode(msgspec.json.encode(named)) | {"total_us": self.total_us}

    def save(self, path: str | os.PathLike[str], before: Profile | None = None) -> None:
        """Write .html, .csv, .json, or .trace.json for Perfetto. A page shows the comparison with `before` too."""
        write = exports.writer_for(path)
        data = (
            self.to_dict()
            | {"facts": self.facts()}
            | ({"comparison": before.compare(self).to_dict()} if before else {})
        )
        if write is exports.page:
            data["summary"] = msgspec.to_builtins(self.view("summary"))
        with atomic_write(path) as file:
            file.write(write(data).encode())

    def facts(self) -> dict[str, str]:
        """What a heading says."""
        rates = [f"{with_prefix(rate, 'FLOP/s')} in {name}" for name, rate in self.limits.flops_per_second.items()]
        total = f"{self.total_us:.1f} µs, with {percent(self.traced)} of the ops' time traced to source layers"
        if abs(self.total_us - self.latency_us) > _AGREEMENT * self.latency_us:
            total += ". That is over 10% off: tracing slows short ops, and other work disturbs timing"
        return {
            "model": printable(self.subject),
            "device": self.device,
            "limits": ", ".join([*rates, with_prefix(self.limits.bytes_per_second, "B/s")]),
            "latency": f"{self.latency_us:.1f} µs",
            "rows": total,
        }

    def heading(self, width: int | None = None) -> str:
        return listing(self.facts(), width)

    def overview(self, width: int | None = None) -> str:
        """The heading, the slowest layers, and the modules with repeats merged."""
        modules = [row for row in self.view("summary") if row.kind != "op"]
        return (
            f"{self.heading(width)}\n\nSlowest layers\n{self.table('layers', top=_SLOWEST, width=width)}\n\n"
            f"By module, with repeats merged and the {_SIBLINGS} slowest at each level\n"
            + tabulate(modules, sort="time_us", top=_SIBLINGS, width=width)
        )

    def __repr__(self) -> str:
        return self.overview()
