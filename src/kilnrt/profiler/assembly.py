"""From timed ops to a profile's tree of modules."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from kilnrt.core.device import Device
from kilnrt.reports import tree
from kilnrt.reports.profile import Limits, Profile, Span
from kilnrt.reports.profile_rows import ROOT, Row, added
from kilnrt.reports.tree import Branch

K = TypeVar("K", bound=Hashable)

# Calls are traced until about this many ops have been seen.
_TRACED_OPS = 20_000


def repeats_for(ops: int, latency_us: float) -> int:
    return max(3, min(15, _TRACED_OPS // max(ops, 1), int(1e6 / latency_us)))


def medians(samples: Sequence[Mapping[K, float]]) -> dict[K, float]:
    """What a call did not run took no time in it."""
    keys = dict.fromkeys(key for sample in samples for key in sample)
    return {key: statistics.median([sample.get(key, 0.0) for sample in samples]) for key in keys}


def tensor_text(dtype: str, shape: Iterable[Any]) -> str:
    short = dtype.replace("bfloat", "bf").replace("float", "f").replace("uint", "u").replace("int", "i")
    return f"{short}[{','.join('?' if size is None else str(size) for size in shape)}]"


def precision_of(dtypes: list[str]) -> str:
    """Among the types of an op's operands and then its results."""
    return next((dtype for dtype in dtypes if "float" in dtype), dtypes[0] if dtypes else "")


def assemble(
    subject: str,
    device: Device,
    measure_limits: Callable[[set[str]], Limits],
    latency_us: float,
    modules: Mapping[str, Row],
    ops: list[Branch],
    untraced: list[Branch],
    overheads: list[Branch],
    timeline: list[Span],
) -> Profile:
    """`modules` gives what is known of each, with the time that it spent outside of ops and inner modules."""
    limits = measure_limits({op.row.precision for op in ops if op.row.flops})
    for op in ops:
        _rate(op.row, limits)
    roots = [_by_module(modules, ops), *overheads]
    if untraced:
        roots.append(Branch(added(Row("(untraced)", "overhead"), [branch.row for branch in untraced]), untraced))
    _finish(roots, 0, sum(root.row.time_us for root in roots) or 1.0)
    known, unknown = (sum(branch.row.time_us for branch in side) for side in (ops, untraced))
    start = min((span.start_us for span in timeline), default=0.0)
    timeline = [
        Span(s.track, s.name, round(s.start_us - start, 3), round(s.duration_us, 3), s.module) for s in timeline
    ]
    traced = known / (known + unknown) if unknown else 1.0
    return Profile(subject, str(device.record()), latency_us, traced, limits, list(tree.flattened(roots)), timeline)


def _rate(row: Row, limits: Limits) -> None:
    computing = row.flops / limits.flops_per_second.get(row.precision, float("inf"))
    moving = row.bytes / limits.bytes_per_second
    row.least_us = max(computing, moving) * 1e6
    if row.least_us and row.time_us:
        row.of_limit, row.bound = row.least_us / row.time_us, "compute" if computing > moving else "memory"


def _by_module(modules: Mapping[str, Row], ops: list[Branch]) -> Branch:
    """Children are in the order in which they first ran."""
    branches = {"": Branch(Row(ROOT, "module"))}

    def branch_of(path: str) -> Branch:
        if path not in branches:
            parent = tree.parent_path(path)
            branches[path] = Branch(Row(path[len(parent) :].lstrip("./") or path, "module", module=path))
            branch_of(parent).children.append(branches[path])
        return branches[path]

    for op in ops:
        branch_of(op.row.module).children.append(op)
    for path, row in modules.items():
        if row.time_us or row.cpu_us:
            branch_of(path)

    def total(branch: Branch) -> Row:
        if branch.row.kind == "module":
            own = modules.get(branch.row.module, branch.row)
            rows = [own, *map(total, branch.children)]
            branch.row = added(branch.row, rows, type=own.type, shapes=own.shapes, calls=own.calls)
        return branch.row

    total(branches[""])
    return branches[""]


def _finish(branches: list[Branch], depth: int, total_us: float) -> None:
    for branch in branches:
        branch.row.depth, branch.row.share = depth, branch.row.time_us / total_us
        _finish(branch.children, depth + 1, total_us)
