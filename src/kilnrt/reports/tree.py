"""Trees as lists of dataclass rows, in which each row's children follow it with a greater `depth`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_DEEPEST = 64


@dataclass(slots=True)
class Branch:
    row: Any
    children: list[Branch] = field(default_factory=list)


def depth_of(row: Any) -> int:
    return getattr(row, "depth", 0)


def nested(rows: Iterable[Any]) -> list[Branch]:
    roots: list[Branch] = []
    path: list[Branch] = []
    for row in rows:
        while path and depth_of(path[-1].row) >= depth_of(row):
            path.pop()
        (path[-1].children if path else roots).append(branch := Branch(row))
        path.append(branch)
    return roots


def flattened(branches: Iterable[Branch]) -> Iterator[Any]:
    for branch in branches:
        yield branch.row
        yield from flattened(branch.children)


def filtered(branches: list[Branch], wanted: Callable[[Any], bool]) -> list[Branch]:
    """A wanted row keeps what is above it and what is below it."""
    kept = []
    for branch in branches:
        if wanted(branch.row):
            kept.append(branch)
        elif children := filtered(branch.children, wanted):
            kept.append(Branch(branch.row, children))
    return kept


def arranged(branches: list[Branch], choose: Callable[[list[Branch]], list[Branch]]) -> list[Branch]:
    """`choose` picks and orders each set of siblings."""
    return [Branch(branch.row, arranged(branch.children, choose)) for branch in choose(branches)]


def merged(branches: list[Branch], key: Callable[[Any], Hashable], combine: Callable[[list[Any]], Any]) -> list[Branch]:
    """Siblings with one key become one row, and their children become siblings."""
    groups: dict[Hashable, list[Branch]] = {}
    for branch in branches:
        groups.setdefault(key(branch.row), []).append(branch)
    return [
        Branch(combine([b.row for b in group]), merged([child for b in group for child in b.children], key, combine))
        for group in groups.values()
    ]


def parent_path(path: str) -> str:
    """Modules nest at dots. The nodes of a model file nest at slashes, if their names have any."""
    if path.count("/") + path.count(".") > _DEEPEST:
        return ""
    return path.rpartition("/" if "/" in path else ".")[0]


def common_path(paths: Iterable[str]) -> str:
    """The innermost module that holds them all."""
    return next(
        (level[0] for level in reversed(list(zip(*map(lineage, paths), strict=False))) if len(set(level)) == 1), ""
    )


def lineage(path: str) -> list[str]:
    """From the model itself, whose path is empty, down to `path`."""
    return [*lineage(parent_path(path)), path] if path else [""]
