"""Names and numbers as text for a terminal."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size

_PROBES = (4, 8, 16, 32)


def printable(text: Any) -> str:
    """Users' names stay text: an escape sequence or a line break in one is shown, not obeyed."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def trimmed(names: Sequence[str], widths: Sequence[int]) -> list[str]:
    """Each loses the end that more of the others have too, unless it would then look like another.

    Where both ends are alike, the middle stays, from shortly before the first difference.
    """
    distinct = set(names)
    starts = Counter(name[:length] for name in distinct for length in _PROBES if length < len(name))
    ends = Counter(name[-length:] for name in distinct for length in _PROBES if length < len(name))

    ordered = sorted(distinct)
    alike = dict.fromkeys(ordered, 0)
    for pair in itertools.pairwise(ordered):
        length = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, *pair)))
        alike |= {name: max(alike[name], length) for name in pair}

    def choices(name: str, width: int) -> list[str]:
        if cell_len(name) <= width:
            return [name]
        front, back = (set_cell_size(text, width - 1) for text in (name, name[::-1]))
        starts_dully = sum(starts[name[:n]] - ends[name[-n:]] for n in _PROBES if n < len(name)) > 0
        middle = set_cell_size(f"…{name[max(alike[name] - width // 2, 0) :]}", width - 1)
        return [*[f"{front}…", f"…{back[::-1]}"][:: -1 if starts_dully else 1], f"{middle}…"]

    options = {pair: choices(*pair) for pair in zip(names, widths, strict=True)}
    uses = Counter(text for pair in options.values() for text in set(pair))
    return [min(options[pair], key=uses.__getitem__) for pair in zip(names, widths, strict=True)]


def with_prefix(number: float, unit: str = "") -> str:
    """Three digits, as in "1.50G" or "1.50 GB"."""
    scale = next((power for power in range(5) if number < 999.5 * 1000**power), 5)
    number /= 1000**scale
    decimals = (number < 99.95) + (number < 9.995) if scale else 0
    return f"{number:.{decimals}f}{' ' * bool(unit)}{' kMGTP'[scale].strip()}{unit}"


def percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.9995 else f"{share:.0%}"
