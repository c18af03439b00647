"""What a refit did."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from kilnrt.reports.report import CheckReport
from kilnrt.reports.text import printable


@dataclass
class RefitReport:
    """`tensors` counts those given, and tied ones once. `rebuilt` is why it was built again, if it was."""

    tensors: int
    rebuilt: str | None = None
    recalibrated: int = 0
    checks: list[CheckReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        how = f"The program was rebuilt, because {self.rebuilt}." if self.rebuilt else "Nothing was rebuilt."
        lines = [f"Took {self.tensors} tensor{'s' * (self.tensors != 1)} in {self.seconds['total']:.2f} s. {how}"]
        if self.recalibrated:
            lines.append(f"{self.recalibrated} quantisation scales were recalibrated.")
        lines += [
            f"Error {check.error:.1e} of {check.tolerance:.1e} allowed, on {check.inputs}." for check in self.checks
        ]
        return "\n".join(map(printable, [*lines, *self.notes]))
