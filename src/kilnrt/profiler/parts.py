"""The parts of a compiled program that can be timed, and what each computes."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kilnrt.core import sizes
from kilnrt.core.device import Device
from kilnrt.core.dtypes import numpy_dtype
from kilnrt.profiler.assembly import assemble, precision_of, tensor_text
from kilnrt.reports.profile import Limits, Profile, Span
from kilnrt.reports.profile_rows import ROOT, Row
from kilnrt.reports.tree import Branch, common_path
from kilnrt.runtime.outline import Op, Result

_CAST = "aten._to_copy.default"
_PRODUCT = re.compile("conv|linear|mm|matmul|attention", re.IGNORECASE)


class Outline:
    """A step's ops with the dims at known sizes."""

    def __init__(self, backend: str, ops: Sequence[Op], dims: Mapping[str, int]) -> None:
        self.backend, self._dims = backend, dims
        self.ops = {op.name: op for op in ops}
        self._positions = {name: position for position, name in enumerate(self.ops)}
        self.users: dict[str, list[str]] = {name: [] for name in self.ops}
        for op in ops:
            for name in op.reads:
                self.users.setdefault(name, []).append(op.name)

    def part(self, names: Iterable[str], layer: str = "", multiplies: bool = True) -> Part:
        known = {name for name in names if name in self.ops and self.ops[name].kind != "data"}
        return Part(
            self, [self.ops[name] for name in sorted(known, key=self._positions.__getitem__)], layer, multiplies
        )

    def operands(self, op: Op) -> list[Op]:
        return [self.ops[name] for name in op.reads if name in self.ops]

    def flops(self, op: Op) -> int:
        return sizes.evaluate(op.flops, self._dims)

    def shape(self, result: Result) -> list[int | None]:
        return [sizes.evaluate(size, self._dims) for size in result.shape]

    def size(self, op: Op) -> int:
        """The bytes of its results. One whose size depends on the data does not count."""
        return sum(math.prod(s or 0 for s in self.shape(r)) * numpy_dtype(r.dtype).itemsize for r in op.results)

    def traffic(self, ops: Sequence[Op], repeated: Container[int] = ()) -> int:
        """The fewest bytes that `ops` must read and write together. `repeated` has the ids of ops computed anew
        by each part that needs them."""
        inside, read = {op.name for op in ops}, dict[str, int]()
        for op in ops:
            for source in (source for source in self.operands(op) if source.name not in inside):
                whole = self._stored_size(source)
                wanted = whole if op.kind == "compute" else self.size(op)
                read[source.name] = min(read.get(source.name, 0) + wanted, whole)

        def is_written(op: Op) -> bool:
            users = self.users[op.name]
            return inside.isdisjoint(users) if id(op) in repeated else not inside.issuperset(users)

        return sum(read.values()) + sum(map(self.size, filter(is_written, ops)))

    def _stored_size(self, op: Op) -> int:
        """An expanded view is larger than what it shows."""
        size = self.size(op)
        while op.kind == "view" and (operands := self.operands(op)):
            size = min(size, self.size(op := operands[0]))
        return size


@dataclass(eq=False)
class Part:
    """A fused kernel, a TensorRT layer or a PyTorch op. `multiplies` is false if it is known to hold no product.

    One that `only_helps` computes none of its ops, but moves data for them.
    """

    outline: Outline
    ops: list[Op]
    layer: str = ""
    multiplies: bool = True
    only_helps: bool = False
    kernels: list[Row] = field(default_factory=list)
    time_us: float = 0.0

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(place.module or ROOT for op in _telling(self.ops) for place in op.places))

    @property
    def name(self) -> str:
        return _name(self.ops) or self.layer or self.outline.backend

    def __str__(self) -> str:
        return f"{self.name} {', '.join(self.origins)}".strip()


@dataclass
class Measured:
    """`timeline` has each span's part in place of its module."""

    parts: list[Part]
    overheads: list[Branch]
    timeline: list[tuple[str, Part | None, str, float, float]]

    def profile(
        self, plan: str | None, device: Device, limits: Callable[[set[str]], Limits], latency: float
    ) -> Profile:
        rows = dict(zip(self.parts, rows_of(self.parts), strict=True))
        ops: list[Branch] = []
        untraced: list[Branch] = []
        for part, row in rows.items():
            for kernel in part.kernels:
                kernel.module = row.module
            (ops if row.origins else untraced).append(Branch(row, list(map(Branch, part.kernels))))
        places = (place for part in rows for op in part.ops for place in op.places)
        modules = {place.module: Row("", "module", type=place.module_type) for place in places}
        timeline = [
            Span(track, str(part or name), start, duration, rows[part].module if part in rows else "")
            for track, part, name, start, duration in self.timeline
        ]
        subject = f"compiled, plan {plan}"
        return assemble(subject, device, limits, latency, modules, ops, untraced, self.overheads, timeline)


def rows_of(parts: Sequence[Part]) -> list[Row]:
    """An op can take several parts, as a product and then its bias. Its FLOPs go to the likeliest one alone."""
    working = sorted((part for part in parts if not part.only_helps), key=lambda part: (part.multiplies, part.time_us))
    owners = {id(op): part for part in working for op in part.ops if op.flops}
    repeated = {key for key, count in Counter(id(op) for part in working for op in part.ops).items() if count > 1}

    def own(part: Part) -> list[Op]:
        """Without the products of other parts, and what is fused with them there."""
        others = {owners.get(id(op), part) for op in part.ops} - {part}
        theirs = {id(op) for other in others for op in other.ops if owners.get(id(op)) is not part}
        return [] if part.only_helps else [op for op in part.ops if id(op) not in theirs]

    return [_row(part, own(part), repeated) for part in parts]


def _row(part: Part, own: list[Op], repeated: set[int]) -> Row:
    outline = part.outline
    row = Row(part.name, "op", time_us=part.time_us, backend=outline.backend, layer=part.layer)
    if not part.ops:
        return row

    def weight(op: Op) -> tuple[int, int]:
        return outline.flops(op), outline.traffic([op])

    telling = _telling(part.ops)
    leading = [op for op in _telling(own) if op in telling]
    main = max(leading or telling, key=weight)
    tensors = [result for operand in outline.operands(main) for result in operand.results]
    # A convolution with a norm folded into it counts for the convolution's module.
    places = [place for place in main.places if _PRODUCT.search(place.op)] or main.places
    row.name = (_name(leading) if leading else f"(for {_name([main])})") or row.name
    row.module, row.origins = common_path(place.module for place in places), part.origins
    row.stack = tuple(dict.fromkeys(place.line for op in telling for place in op.places if place.line))
    row.shapes = ", ".join(tensor_text(result.dtype, outline.shape(result)) for result in tensors)
    row.precision = precision_of([result.dtype for result in (*tensors, *main.results)])
    row.flops = sum(map(outline.flops, own))
    if part.kernels or main.kind != "view":
        row.bytes = outline.traffic(own, repeated)
    return row


def _telling(ops: list[Op]) -> list[Op]:
    """Without the views and casts, if there are others."""
    return [op for op in ops if op.kind != "view" and op.op != _CAST] or ops


def _name(ops: list[Op]) -> str:
    names = (op.op.removeprefix("aten.").rsplit(".", 1)[0].replace("_to_copy", "to") for op in _telling(ops))
    return "+".join(dict.fromkeys(name.replace("scaled_dot_product_", "") for name in names))
