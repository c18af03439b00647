"""Orders the epilogue of a resident block, which takes its sums a strip of columns at a time.

A team has no other warps to hide its waits, so the order of its statements decides its speed.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from kilnrt.backends.fused.source import COLUMNS, DATA, LATE, Term, Writer
from kilnrt.backends.fused.tasks import Task

Statements = list[tuple[str, Term]]


def strip_width(task: Task) -> int:
    return max(64, task.sums.group if task.sums else 0)


class Order:
    """Gives out each statement once, after those that it needs."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._left = writer, {term.name: text for text, term in writer.statements}

    def of_rows(self) -> list[str]:
        """What a whole row shares, such as a norm's statistics, takes few registers once it is known."""
        terms = [term for _, term in self._writer.statements]
        return self._up_to(term for term in terms if DATA in term.tags and not term.tags & {COLUMNS, LATE})

    def of_strip(self, strip: Statements) -> list[str]:
        return self._up_to([*self._loads(strip), *(term for text, term in strip if text.startswith("tl.store"))])

    def ahead(self, strips: list[Statements], rows: int, width: int, free: int, sums: int) -> list[list[str]]:
        """What precedes the sum, and then each strip. Loads go as early as `free` registers allow.

        A thread has `rows` by `width` elements of a strip, and its `sums` registers are free afterwards.
        """

        def cost(load: Term) -> int:
            count = (rows if DATA in load.tags else 1) * (width if COLUMNS in load.tags else 1)
            return count * self._writer.loaded[load.name].itemsize // 4

        # Constants are near in the cache, so they yield to the next strip's data.
        loads = list(map(self._loads, strips))
        places = {load: number + (DATA not in load.tags) for number, own in enumerate(loads) for load in own}
        parts: list[list[str]] = [[]]
        for strip, own in zip(strips, loads, strict=True):
            for load in sorted(places, key=places.__getitem__):
                if load.name in self._left and cost(load) <= free:
                    parts[-1] += self._up_to([load])
                    free -= cost(load)
            free += sums + sum(cost(load) for load in own if load.name not in self._left)
            parts.append(self.of_strip(strip))
        return parts

    def _loads(self, strip: Statements) -> list[Term]:
        return [term for _, term in strip if term.name in self._writer.loaded and term.name in self._left]

    def _up_to(self, terms: Iterable[Term]) -> list[str]:
        return [line for term in terms for line in self._lines(term.name)]

    def _lines(self, name: str) -> list[str]:
        if (text := self._left.pop(name, None)) is None:
            return []
        needed = [line for other in re.findall(r"\bv\d+\b", text) for line in self._lines(other)]
        return [*needed, text if text.startswith("tl.store") else f"{name} = {text}"]
