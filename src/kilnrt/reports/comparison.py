"""A model before and after compiling, side by side."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from kilnrt.reports import tree
from kilnrt.reports.profile_rows import ROOT, Row, common_name, likeness, masked, microseconds
from kilnrt.reports.table import column, listing, tabulate


@dataclass(slots=True)
class Change:
    """A kernel counts wholly for the module of its main op. The other modules in it are `fused_into` that one."""

    name: str = column(fit="trim", limit=48)
    kind: str = column(hidden=True)
    depth: int = 0
    module: str = column(default="", fit="trim", hidden=True)
    type: str = column(default="", fit="trim", limit=24, spare=3)
    calls: int = column(default=1, spare=2)
    before_us: float = column("before µs", 0.0, show=microseconds)
    after_us: float | None = column("after µs", None, show=microseconds)
    speedup: float | None = column(default=None, show="{:.2f}x".format)
    fused_into: str = column(default="", fit="trim", limit=80, least=14, spare=1)
    flops: int = column(default=0, hidden=True)
    shapes: str = column(default="", fit="trim", hidden=True)

    def __post_init__(self) -> None:
        self.speedup = (
            self.before_us / self.after_us if self.before_us and self.after_us and not self.fused_into else None
        )


@dataclass(repr=False)
class Comparison:
    rows: list[Change]
    before: str
    after: str

    def table(self, summary: bool = True, **options: Any) -> str:
        """`summary` merges repeated layers. The options are those of `Profile.table`."""
        rows = tree.flattened(tree.merged(tree.nested(self.rows), likeness, _combined)) if summary else self.rows
        return tabulate(rows, **options)

    def to_dict(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    def heading(self, width: int | None = None) -> str:
        return listing({"before": self.before, "after": self.after}, width)

    def __repr__(self) -> str:
        return f"{self.heading()}\n\n{self.table()}"


def changes(before: list[Row], after: list[Row], latencies: tuple[float, float]) -> list[Change]:
    """The modules are those of `before`."""
    times: Counter[str] = Counter()
    homes: dict[str, str] = {}
    for row in after:
        if row.kind == "op":
            times.update(dict.fromkeys(tree.lineage(row.module), row.time_us))
            for origin in set(row.origins).difference([ROOT, *tree.lineage(row.module)]):
                homes.setdefault(origin, row.module or ROOT)
    rows = [
        Change(
            *(row.name, row.kind, row.depth, row.module, row.type, row.calls, row.time_us, times.get(row.module)),
            fused_into=homes.get(row.module, ""),
            flops=row.flops,
            shapes=row.shapes,
        )
        for row in before
        if row.kind == "module"
    ]
    first, second = (sum(r.time_us for r in side if r.kind == "overhead" and not r.depth) for side in (before, after))
    rest = Change("(outside of layers)", "overhead", before_us=first, after_us=second)
    return [*rows, rest, Change("(a whole call)", "overhead", before_us=latencies[0], after_us=latencies[1])]


def _combined(group: list[Change]) -> Change:
    after = [row.after_us for row in group if row.after_us is not None]
    homes = [row.fused_into for row in group if row.fused_into] or [""]
    return replace(
        group[0],
        name=common_name(row.name for row in group),
        module=common_name(row.module for row in group),
        calls=sum(row.calls for row in group),
        before_us=sum(row.before_us for row in group),
        after_us=sum(after) if after else None,
        fused_into=common_name(home for home in homes if masked(home) == masked(homes[0])),
        flops=sum(row.flops for row in group),
    )
