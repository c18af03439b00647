"""What `kilnrt.compare` found."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from kilnrt.reports.table import table
from kilnrt.reports.text import printable

_CONTEXT = 8


@dataclass(frozen=True)
class Difference:
    """A result or a layer. `error` is relative, and infinite for another shape or for NaN."""

    name: str
    op: str
    error: float
    tolerance: float

    @property
    def parts(self) -> bool:
        return self.error > self.tolerance


@dataclass(repr=False)
class Divergence:
    """`first` is the place in `layers` of the first one whose difference reaches a result."""

    reference: str
    results: list[Difference]
    layers_from: str
    layers: list[Difference]
    first: int | None
    notes: list[str] = field(default_factory=list)

    @property
    def matches(self) -> bool:
        return not any(result.parts for result in self.results)

    def to_dict(self) -> dict[str, Any]:
        def plain(row: Difference) -> dict[str, Any]:
            return vars(row) | {"error": row.error if math.isfinite(row.error) else None, "parts": row.parts}

        rows = {"results": list(map(plain, self.results)), "layers": list(map(plain, self.layers))}
        return vars(self) | rows | {"matches": self.matches}

    def text(self, every_layer: bool = False) -> str:
        """Shows the layers around the first that parts, or else the worst ones."""
        numbers = range(len(self.layers))
        if every_layer:
            shown = list(numbers)
        elif self.first is None:
            shown = sorted(sorted(numbers, key=lambda number: -self.layers[number].error)[:_CONTEXT])
        else:
            shown = list(numbers[max(self.first - _CONTEXT, 0) : self.first + _CONTEXT])
        results = [(f"{row.error:.1e}", f"{row.tolerance:.1e}", row.name) for row in self.results]
        layers = [
            (">" if number == self.first else "", number, f"{row.error:.1e}", row.op, row.name)
            for number, row in ((number, self.layers[number]) for number in shown)
        ]
        verdict = "The results match." if self.matches else "The results differ."
        if self.first is not None:
            verdict += f" They first part at {self.layers[self.first].op} in {self.layers[self.first].name}."
        sections = [
            f"Results, against {printable(self.reference)}\n{table(('error', 'tolerance', 'name'), results)}",
            f"{len(shown)} of {len(numbers)} layers, from {printable(self.layers_from)}\n"
            + table(("", "#", "error", "op", "in"), layers),
            "\n".join(map(printable, [verdict, *self.notes])),
        ]
        return "\n\n".join(sections)

    def __repr__(self) -> str:
        return self.text()
