"""Names and numbers as text for a terminal."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size


def printable(text: Any) -> str:
    """Users' names stay text: an escape sequence or a line break in one is shown, not obeyed."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shared_length(*sequences: Sequence[Any]) -> int:
    """How far they agree from the start."""
    differing = (index for index, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
    return next(differing, min(map(len, sequences)))


def with_dull_starts(names: Iterable[str]) -> set[str]:
    """The names whose start says less than their end, because more of it is also another name's."""

    def shared(texts: list[str]) -> dict[str, int]:
        lengths = dict.fromkeys(texts, 0)
        for pair in itertools.pairwise(sorted(texts)):
            length = shared_length(*pair)
            lengths.update({text: max(lengths[text], length) for text in pair})
        return lengths

    distinct = list(set(names))
    starts, ends = shared(distinct), shared([name[::-1] for name in distinct])
    return {name for name in distinct if starts[name] > ends[name[::-1]]}


def trimmed(text: str, width: int, at_start: bool = False) -> str:
    if cell_len(text) <= width:
        return text
    kept = set_cell_size(text[::-1] if at_start else text, max(width - 1, 0))
    return f"…{kept[::-1]}" if at_start else f"{kept}…"


def with_prefix(number: float) -> str:
    """Three digits, as in 1.50G."""
    scale = next((power for power in range(5) if number < 999.5 * 1000**power), 5)
    number /= 1000**scale
    return f"{number:.{(number < 99.95) + (number < 9.995) if scale else 0}f}{' kMGTP'[scale]}".strip()


def percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.9995 else f"{share:.0%}"
