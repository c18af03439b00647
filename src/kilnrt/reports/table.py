"""The table printer. Rows are dataclasses, whose fields are the columns."""

from __future__ import annotations

import dataclasses
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rich.cells import cell_len

from kilnrt.core.errors import KilnError
from kilnrt.reports import tree
from kilnrt.reports.text import printable, trimmed

_GAP = "  "
_ROOMY = 100


@dataclass(frozen=True)
class Column:
    """How a field is shown. Text that is too long is kept, trimmed to `limit` and then as needed, or wrapped.

    Rather than make it narrower than `least`, a table gives up columns. Those with the highest `spare` go first,
    and those with 0 stay. A spare column in which every row has the default is never shown.
    """

    title: str | None = None
    show: Callable[[Any], str] | None = None
    fit: Literal["keep", "trim", "wrap"] = "keep"
    limit: int = 60
    least: int = 28
    spare: int = 0
    hidden: bool = False


def column(title: str | None = None, default: Any = dataclasses.MISSING, **style: Any) -> Any:
    """A dataclass field, with the settings of a `Column`."""
    return dataclasses.field(default=default, metadata={Column: Column(title, **style)})


def tabulate(
    rows: Iterable[Any],
    *,
    columns: Sequence[str] | None = None,
    sort: str | None = None,
    match: str | None = None,
    depth: int | None = None,
    top: int | None = None,
    widths: Mapping[str, int] | None = None,
    width: int | None = None,
) -> str:
    """Rows that have a `depth` are a tree, which `sort` and `top` take one set of siblings at a time.

    `sort` puts large numbers first and text in order. `match` keeps the rows that hold that text in any field.
    `width` is the terminal's by default, and a pipe has no limit.
    """
    if not (rows := list(rows)):
        return ""
    fields = {field.name: field for field in dataclasses.fields(rows[0])}
    styles = {name: field.metadata.get(Column, Column()) for name, field in fields.items()}
    widths = widths or {}
    for name in (*(columns or ()), *widths, *[sort] * bool(sort)):
        if name not in styles:
            raise KilnError(f"There is no column {name!r}. The columns are {', '.join(styles)}.")
    for name, number in {"depth": depth, "top": top, "width": width, **widths}.items():
        if number is not None and (not isinstance(number, int) or number < (name != "depth")):
            raise KilnError(f"{name} must be a whole number from {int(name != 'depth')} up, not {number!r}.")
    rows = _selected(rows, list(styles), sort, match, depth, top)
    width = width or shutil.get_terminal_size((sys.maxsize, 0)).columns

    def is_idle(name: str) -> bool:
        return bool(styles[name].spare) and all(getattr(row, name) == fields[name].default for row in rows)

    names = columns or [name for name in fields if not (styles[name].hidden or name == "depth" or is_idle(name))]
    shown = [_Cells(name, styles[name], rows, widths.get(name)) for name in names]
    shown[0].indent([tree.depth_of(row) * (1 + (width >= _ROOMY)) for row in rows])
    _fit(shown, width, may_drop=not columns)
    lines = []
    for cells in zip(*(cells.fitted() for cells in shown), strict=True):
        for number in range(max(map(len, cells))):
            parts = (
                cell[number] if number < len(cell) else " " * c.width for cell, c in zip(cells, shown, strict=True)
            )
            lines.append(_GAP.join(["", *parts]).rstrip())
    return "\n".join(lines)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], width: int | None = None) -> str:
    """For rows that have no dataclass of their own. The last column wraps, so it is the place for long text."""
    fits = ["trim"] * (len(header) - 1) + ["wrap"]
    fields = [(f"_{n}", Any, column(header[n], fit=fit, limit=sys.maxsize)) for n, fit in enumerate(fits)]
    row_type = dataclasses.make_dataclass("Row", fields)
    return tabulate((row_type(*row) for row in rows), width=width)


def listing(facts: Mapping[str, str], width: int | None = None) -> str:
    """A table of names and values, with no header."""
    return table(("", ""), facts.items(), width).partition("\n")[2]


def _selected(
    rows: list[Any], names: list[str], sort: str | None, match: str | None, depth: int | None, top: int | None
) -> list[Any]:
    def rank(branch: tree.Branch) -> tuple[bool, Any]:
        value = getattr(branch.row, sort or "")
        return value is None, -value if _is_number(value) else value

    def matches(row: Any) -> bool:
        values = (getattr(row, name) for name in names)
        return any(str(match).casefold() in _text(value).casefold() for value in values if not _is_number(value))

    branches = tree.filtered(tree.nested(rows), matches) if match else tree.nested(rows)
    branches = tree.arranged(branches, lambda siblings: (sorted(siblings, key=rank) if sort else siblings)[:top])
    return [row for row in tree.flattened(branches) if depth is None or tree.depth_of(row) <= depth]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _text(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, tuple) else "-" if value is None else str(value)


class _Cells:
    """One column's title and texts, and the width that it has been given so far."""

    def __init__(self, name: str, style: Column, rows: list[Any], fixed: int | None) -> None:
        values = [getattr(row, name) for row in rows]
        show = style.show or _text
        self.style, self.fixed = style, fixed
        self.is_numeric = any(map(_is_number, values))
        title = name.replace("_", " ") if style.title is None else style.title
        self.texts = [title, *(printable("-" if value is None else show(value)) for value in values)]
        self.indent([0] * len(rows))

    def indent(self, indents: list[int]) -> None:
        self.indents = [0, *indents]
        natural = max(indent + cell_len(text) for indent, text in zip(self.indents, self.texts, strict=True))
        trims = self.style.fit == "trim"
        self.width = self.fixed or (min(natural, self.style.limit + max(self.indents)) if trims else natural)
        self.yields = not (self.fixed or self.is_numeric or self.style.fit == "keep")
        self.least = min(self.width, self.style.least + max(self.indents) // 2) if self.yields else self.width

    def fitted(self) -> list[list[str]]:
        """The lines of each cell."""
        pairs = zip(self.indents, self.texts, strict=True)
        indents = [min(indent, max(self.width - cell_len(text), self.width // 2)) for indent, text in pairs]
        rooms = [self.width - indent for indent in indents]
        cells = map(_wrapped, self.texts, rooms) if self.style.fit == "wrap" else zip(trimmed(self.texts, rooms))
        return [[self._padded(" " * n + line) for line in lines] for n, lines in zip(indents, cells, strict=True)]

    def _padded(self, text: str) -> str:
        padding = " " * (self.width - cell_len(text))
        return padding + text if self.is_numeric else text + padding


def _wrapped(text: str, width: int) -> list[str]:
    if cell_len(text) <= width:
        return [text]
    from rich.console import Console  # Too slow to import for `kilnrt --help`.
    from rich.text import Text

    return [line.plain.rstrip() for line in Text(text).wrap(Console(), width)]


def _fit(shown: list[_Cells], width: int, may_drop: bool) -> None:
    """Keeps the spare columns that there is room for, and then narrows the widest."""
    kept = [cells for cells in shown if cells is shown[0] or not (may_drop and cells.style.spare)]
    for cells in sorted((cells for cells in shown if cells not in kept), key=lambda cells: cells.style.spare):
        if sum(c.least + len(_GAP) for c in (*kept, cells)) <= width:
            kept.append(cells)
    shown[:] = [cells for cells in shown if cells in kept]
    room = width - len(_GAP) * len(shown)
    for cells in shown:
        cells.width = min(cells.width, width) if cells.yields else cells.width
    while sum(c.width for c in shown) > room and (yielding := [c for c in shown if c.yields and c.width > 4]):
        max(yielding, key=lambda cells: (cells.width > cells.least, cells.width - max(cells.indents))).width -= 1
