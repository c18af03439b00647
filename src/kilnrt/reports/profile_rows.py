"""The rows of a profile, and the views that are made from them."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from kilnrt.reports import tree
from kilnrt.reports.table import column
from kilnrt.reports.text import percent, with_prefix

ROOT = "(model)"
_SEPARATOR = re.compile(r"(?<!\.)[./](?!\.)")
_NUMBER = re.compile(r"[0-9]{1,18}")
microseconds = "{:.1f}".format


def _amount(number: float) -> str:
    return with_prefix(number) if number else ""


@dataclass(slots=True)
class Row:
    """A module, an op, one of an op's kernels, or time that belongs to no layer.

    `time_us` is on the GPU, or on the CPU if the model runs there, and includes the rows below. In a compiled
    model an op is all that one kernel or TensorRT layer computes, and `origins` lists every module in it.
    `least_us` is the time that the row would take at the device's measured limits.
    """

    name: str = column(fit="trim", limit=80)
    kind: Literal["module", "op", "kernel", "overhead"] = column(hidden=True)
    depth: int = 0
    module: str = column(default="", fit="trim", hidden=True)
    type: str = column(default="", fit="trim", limit=24, spare=7)
    calls: int = column(default=1, spare=4)
    time_us: float = column("µs", 0.0, show=microseconds)
    share: float = column(default=0.0, show=percent)
    cpu_us: float | None = column("CPU µs", None, show=microseconds, spare=2)
    flops: int = column("FLOPs", 0, show=_amount, spare=3)
    bytes: int = column(default=0, show=_amount, spare=4)
    least_us: float = column("least µs", 0.0, show=microseconds, hidden=True)
    of_limit: float | None = column(default=None, show=percent, spare=1)
    bound: str = column(default="", spare=9)
    backend: str = column("back end", "", spare=6)
    precision: str = column(default="", spare=5)
    origins: tuple[str, ...] = column(default=(), fit="wrap", least=20, spare=2)
    shapes: str = column(default="", fit="trim", limit=80, spare=10)
    stack: tuple[str, ...] = column(default=(), fit="wrap", hidden=True)
    layer: str = column(default="", fit="trim", hidden=True)


def added(first: Row, rows: Sequence[Row], **changes: Any) -> Row:
    """`first` with the figures of `rows` together."""
    time, least = sum(row.time_us for row in rows), sum(row.least_us for row in rows)
    on_cpu = [row.cpu_us for row in rows if row.cpu_us is not None]
    limited = {row.bound for row in rows if row.bound}
    return replace(
        first,
        time_us=time,
        share=sum(row.share for row in rows),
        cpu_us=sum(on_cpu) if on_cpu else None,
        flops=sum(row.flops for row in rows),
        bytes=sum(row.bytes for row in rows),
        least_us=least,
        of_limit=least / time if least and time else None,
        bound="both" if len(limited) > 1 else "".join(limited),
        backend=_joined(row.backend for row in rows),
        precision=_joined(row.precision for row in rows if "float" in row.precision),
        **changes,
    )


def _joined(labels: Iterable[str]) -> str:
    return "+".join(sorted({part for label in set(labels) for part in label.split("+") if part}))


def masked(name: str) -> str:
    return _NUMBER.sub("*", name)


def common_name(names: Iterable[str]) -> str:
    """Of names that differ only in their numbers, such as layer.{0..11} or conv{1,3}."""
    first, *others = dict.fromkeys(names)
    places = zip(*map(_NUMBER.findall, (first, *others)), strict=False)

    def spread(found: re.Match[str]) -> str:
        numbers = sorted(set(next(places, [found[0]])), key=lambda digits: (len(digits), digits))
        if len(numbers) == 1:
            return found[0]
        if len(numbers) > 2 and int(numbers[-1]) - int(numbers[0]) == len(numbers) - 1:
            return f"{{{numbers[0]}..{numbers[-1]}}}"
        return f"{{{','.join(numbers[:3])}{',…' * (len(numbers) > 3)}}}"

    return _NUMBER.sub(spread, first) if others else first


def with_short_origins(row: Row) -> Row:
    """An origin beside or inside the row's module needs one name, and any other two. A number is no name."""
    home = _SEPARATOR.split(row.module)

    def short(origin: str) -> str:
        parts = _SEPARATOR.split(origin)
        wanted = 1 if parts[:-1] == home[: len(parts) - 1] else 2
        names = [number for number, part in enumerate(parts) if any(map(str.isalpha, part))]
        first = names[-wanted] if len(names) >= wanted else 0
        return origin[sum(len(part) + 1 for part in parts[:first]) :]

    return replace(row, origins=() if row.origins == (row.module or ROOT,) else tuple(map(short, row.origins)))


def likeness(row: Any) -> Hashable:
    """Modules are repeats of each other if only a number in their names tells them apart."""
    if row.kind == "module":
        return masked(row.name), row.type, row.shapes, row.flops
    return row.kind, row.name, row.shapes


def summary(rows: list[Row]) -> list[Row]:
    """The tree without kernels, and with repeated layers merged."""

    def combine(group: list[Row]) -> Row:
        if len(group) == 1:
            return group[0]
        alike: dict[str, list[str]] = {}
        for origin in (origin for row in group for origin in row.origins):
            alike.setdefault(masked(origin), []).append(origin)
        return added(
            group[0],
            group,
            name=common_name(row.name for row in group),
            module=common_name(row.module for row in group),
            calls=sum(row.calls for row in group),
            origins=tuple(map(common_name, alike.values())),
        )

    return list(tree.flattened(tree.merged(tree.nested(r for r in rows if r.kind != "kernel"), likeness, combine)))


def layers(rows: list[Row]) -> list[Row]:
    """Each module by its own time, without that of the modules inside it. The slowest is first."""
    found = []

    def visit(branch: tree.Branch) -> None:
        row, inner = branch.row, [child for child in branch.children if child.row.kind == "module"]
        ops = [child.row for child in branch.children if child.row.kind == "op"]
        origins = tuple(dict.fromkeys(origin for op in ops for origin in op.origins if origin != (row.module or ROOT)))
        own = added(row, ops, name=row.module or row.name, depth=0, origins=origins)
        # On the CPU, a module's Python code takes time too.
        own.time_us = row.time_us - sum(child.row.time_us for child in inner)
        own.share = row.share - sum(child.row.share for child in inner)
        own.cpu_us = row.cpu_us and row.cpu_us - sum(child.row.cpu_us or 0 for child in inner)
        own.of_limit = own.least_us / own.time_us if own.least_us and own.time_us > 0 else None
        if own.time_us > 1e-3:
            found.append(own)
        for child in inner:
            visit(child)

    for root in tree.nested(rows):
        if root.row.kind == "module":
            visit(root)
    return sorted(found, key=lambda row: -row.time_us)


def ops(rows: list[Row]) -> list[Row]:
    """Each op under its module's full path. The slowest is first."""
    found = [replace(row, name=f"{row.module} {row.name}".strip(), depth=0) for row in rows if row.kind == "op"]
    return sorted(found, key=lambda row: -row.time_us)
