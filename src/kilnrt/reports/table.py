"""Text for a terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len, set_cell_size


def printable(text: Any) -> str:
    """Users' names stay text: an escape sequence or a line break in one is shown, not obeyed."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Aligned columns. The last is left to wrap, so it is the place for long text."""
    cells = [[printable("-" if cell is None else cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join([*map(set_cell_size, row[:-1], widths), row[-1]]) for row in cells)
    return "\n".join(f"  {line}".rstrip() for line in lines)
