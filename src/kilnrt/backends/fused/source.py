"""Writes the source of one Triton kernel.

Every statement carries the tags of what it depends on, and the tags decide where a template puts it: before
the wait for the previous kernel, after it, inside the loop, or in the epilogue.
"""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from kilnrt.core.sizes import Expr
from kilnrt.runtime.kernels import Matrix

# The tags that place a statement. The first one that it has decides.
LATE, LOOP, DATA = "late", "loop", "data"
WEIGHT = "weight"  # The value was loaded, but not from anything that a kernel writes.
COLUMNS = "columns"  # The value varies along a tile's second axis.

_VARIABLE = re.compile(r"\bv\d+\b")

TYPES = {
    torch.float16: ("fp16", "tl.float16"),
    torch.bfloat16: ("bf16", "tl.bfloat16"),
    torch.float32: ("fp32", "tl.float32"),
    torch.float64: ("fp64", "tl.float64"),
    torch.int32: ("i32", "tl.int32"),
    torch.int64: ("i64", "tl.int64"),
    torch.bool: ("i1", "tl.int1"),
    torch.int8: ("i8", "tl.int8"),
    torch.float8_e4m3fn: ("fp8e4nv", "tl.float8e4nv"),
}
EIGHT_BITS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
"""How each quantised format is stored. No node has these types."""


@dataclass(frozen=True)
class Kernel:
    """It takes a pointer for each of `buffers`, memory to prefetch, an integer for each of `sizes`, and `matrices`."""

    source: str
    signature: tuple[str, ...]
    buffers: tuple[Any, ...]
    sizes: tuple[Expr, ...]
    matrices: tuple[Matrix, ...]
    blocks: Expr
    warps: int
    stages: int
    registers: int | None = None

    @property
    def identity(self) -> Kernel:
        """Equal for kernels that differ only in the memory they work on."""
        return replace(self, buffers=())


@dataclass(frozen=True)
class Term:
    """A variable of the kernel. `bounds` are the conditions under which it is a valid index."""

    writer: Writer
    name: str
    tags: frozenset[str] = frozenset()
    bounds: tuple[Term, ...] = ()

    def __add__(self, other: Index) -> Term:
        return self if other == 0 else self.writer.let("{} + {}", self, other)

    def __sub__(self, other: Index) -> Term:
        return self if other == 0 else self.writer.let("{} - {}", self, other)

    def __mul__(self, other: Index) -> Any:
        return 0 if other == 0 else self if other == 1 else self.writer.let("{} * {}", self, other)

    def __floordiv__(self, other: Index) -> Term:
        return self if other == 1 else self.writer.let("{} // {}", self, other)

    def __mod__(self, other: Index) -> Any:
        return 0 if other == 1 else self.writer.let("{} % {}", self, other)

    def __rfloordiv__(self, other: int) -> Any:
        return other and self.writer.let("{} // {}", other, self)

    def __rmod__(self, other: int) -> Any:
        return other and self.writer.let("{} % {}", other, self)

    def __str__(self) -> str:
        return self.name

    __radd__ = __add__
    __rmul__ = __mul__


Index = Term | int


class Writer:
    """`capability` is `None` for Triton's interpreter, which runs no inline assembly."""

    def __init__(self, capability: int | None) -> None:
        self.capability = capability
        self._statements: dict[tuple[str, frozenset[str]], Term] = {}
        self._pointers: dict[Any, tuple[str, torch.dtype]] = {}
        self._sizes: dict[Expr, Term] = {}
        self._matrices: dict[tuple[Matrix, str], str] = {}
        self.loaded: dict[str, torch.dtype] = {}

    @property
    def statements(self) -> list[tuple[str, Term]]:
        return [(text, term) for (text, _), term in self._statements.items()]

    def let(self, template: str, *operands: Any, tags: Iterable[str] = (), bounded: bool = True) -> Term:
        """Name an expression, once. Unless `bounded` is false, it is valid only where its operands are."""
        terms = [operand for operand in operands if isinstance(operand, Term)]
        key = template.format(*map(_literal, operands)), frozenset(tags).union(*(term.tags for term in terms))
        if key not in self._statements:
            bounds = tuple(dict.fromkeys(bound for term in terms for bound in term.bounds)) if bounded else ()
            self._statements[key] = Term(self, f"v{len(self._statements)}", key[1], bounds)
        return self._statements[key]

    def given(self, name: str, *tags: str) -> Term:
        """A variable that the template itself defines."""
        return Term(self, name, frozenset(tags))

    def rows(self, start: Index, count: int, limit: Index, *tags: str, tile: int | None = None) -> Term:
        """Positions down a tile, bounded by `limit` unless whole tiles of `tile` positions reach it exactly.

        They are masked and not clamped: many reads of the last row would queue at one slice of the L2 cache.
        """
        return self.bounded(self.let(f"{{}} + tl.arange(0, {count})[:, None]", start, tags=tags), tile or count, limit)

    def columns(self, start: Index, count: int, limit: Index, *tags: str, tile: int | None = None) -> Term:
        """Positions across a tile."""
        positions = self.let(f"{{}} + tl.arange(0, {count})[None, :]", start, tags=(COLUMNS, *tags))
        return self.bounded(positions, tile or count, limit)

    def bounded(self, positions: Term, count: int, limit: Index) -> Term:
        if isinstance(limit, int) and limit % count == 0:
            return positions
        return Term(self, positions.name, positions.tags, (self.let("{} < {}", positions, limit),))

    def size(self, expr: Expr) -> Index:
        return expr if isinstance(expr, int) else self._sizes.setdefault(expr, self.given(f"size{len(self._sizes)}"))

    def pointer(self, buffer: Any, dtype: torch.dtype) -> str:
        return self._pointers.setdefault(buffer, (f"buffer{len(self._pointers)}", dtype))[0]

    def mask(self, conditions: Iterable[Term]) -> Term | None:
        combined = None
        for condition in dict.fromkeys(conditions):
            combined = self.let("{} & {}", combined, condition, bounded=False) if combined else condition
        return combined

    def address(self, buffer: Any, dtype: torch.dtype, offset: Index) -> Term:
        return self.let(f"{self.pointer(buffer, dtype)} + {{}} + tl.zeros((1, 1), tl.int32)", offset)

    def load(self, buffer: Any, dtype: torch.dtype, offset: Index, guards: Iterable[Term], *tags: str) -> Term:
        """Zero outside of the bounds and guards."""
        address = self.address(buffer, dtype, offset)
        mask, zero = self.mask((*address.bounds, *guards)), 0.0 if dtype.is_floating_point else 0
        template = "tl.load({}, {}, {})" if mask else "tl.load({})"
        term = self.let(template, address, mask, zero, tags=tags or [WEIGHT], bounded=False)
        self.loaded[term.name] = dtype
        return term

    def matrix(self, buffer: Any, dtype: torch.dtype, shape: Any, strides: tuple[int, ...], box: list[int]) -> str:
        """Memory of which the copy engine reads tiles of the size `box`. It gives zeros outside."""
        self.pointer(buffer, dtype)
        matrix = Matrix(list(self._pointers).index(buffer), shape, strides)
        key = matrix, f"tensordesc<{TYPES[dtype][0]}[{','.join(map(str, box))}]>"
        return self._matrices.setdefault(key, f"matrix{len(self._matrices)}")

    def store(self, buffer: Any, dtype: torch.dtype, offset: Index, content: Term, guards: Iterable[Term]) -> None:
        address = self.address(buffer, dtype, offset)
        mask = self.mask((*address.bounds, *guards))
        if mask:  # An axis of size 1 leaves the address or the content narrower than the tile.
            content = self.let("tl.where({0}, {1}, {1})", mask, content)
        address = self.let("{} + tl.zeros({}.shape, tl.int32)", address, content)
        self.let("tl.store({}, {}, {})", address, content, mask, tags=[LATE])

    def finish(self, template: str, blocks: Expr, warps: int, stages: int, **fields: Any) -> Kernel:
        """Fill the template's `{early}`, `{wait}`, `{data}`, `{loop}` and `{late}` lines, and its other fields."""
        sections = self._sections(" ".join(map(str, fields.values())))
        # The next kernel may start once this one has its inputs, and prepares while this one works.
        wait = [_PREFETCH, "gdc_wait()", "gdc_launch_dependents()"]
        sections["wait"] = wait if is_hopper_or_later(self.capability) else []
        filled = {name: "\n".join(lines) for name, lines in sections.items()} | {
            k: _literal(v) for k, v in fields.items()
        }

        def indented(line: re.Match[str]) -> str:
            return textwrap.indent(filled[line[2]], line[1])

        body = re.sub(r"^( *)\{(\w+)\}$", indented, template.strip("\n"), flags=re.MULTILINE).format(**filled)
        names = [name for name, _ in self._pointers.values()] + ["ahead", "ahead_bytes"]
        names += [term.name for term in self._sizes.values()]
        names += self._matrices.values()
        source = f"{_IMPORTS}\n\n@triton.jit\ndef kernel({', '.join(names)}):\n{textwrap.indent(body, '    ')}\n"
        signature = (
            [f"*{TYPES[dtype][0]}" for _, dtype in self._pointers.values()] + ["*u8"] + ["i32"] * (1 + len(self._sizes))
        )
        signature += [kind for _, kind in self._matrices]
        matrices = tuple(matrix for matrix, _ in self._matrices)
        return Kernel(
            source, tuple(signature), tuple(self._pointers), tuple(self._sizes), matrices, blocks, warps, stages
        )

    def _sections(self, template_text: str) -> dict[str, list[str]]:
        """Arithmetic that only the epilogue needs sinks into it, so that the loop does not wait for its loads."""
        sections: dict[str, list[str]] = {"early": [], DATA: [], LOOP: [], LATE: []}
        needed_sooner = set(_VARIABLE.findall(template_text))
        for (text, tags), term in reversed(self._statements.items()):
            place = next((tag for tag in (LATE, LOOP, DATA) if tag in tags), "early")
            if (
                place != LOOP
                and term.tags & {DATA, WEIGHT}
                and term.name not in needed_sooner
                and "tl.load" not in text
            ):
                place = LATE
            if place != LATE:
                needed_sooner.update(_VARIABLE.findall(text))
            sections[place].insert(0, text if text.startswith("tl.store") else f"{term} = {text}")
        return sections


def is_hopper_or_later(capability: int | None) -> bool:
    """Whether a GPU has the copy engine and programmatic dependent launch."""
    return (capability or 0) >= 90


def ceil_div(count: Expr, divisor: int) -> Expr:
    return -(-count // divisor) if isinstance(count, int) else ("//", ("+", count, divisor - 1), divisor)


def product(factors: Iterable[Expr]) -> Expr:
    factors = list(factors)
    result: Expr = math.prod(factor for factor in factors if isinstance(factor, int))
    for factor in factors:
        if not isinstance(factor, int):
            result = factor if result == 1 else ("*", result, factor)
    return result


def power_of_two(count: int) -> int:
    """The smallest one that is not below `count`."""
    return 1 << max(count - 1, 0).bit_length()


def _literal(item: Any) -> str:
    return f'float("{item}")' if isinstance(item, float) and not math.isfinite(item) else str(item)


# One thread of each of the first blocks asks L2 for its share of a later kernel's weights.
_PREFETCH = """share = tl.cdiv(ahead_bytes, tl.minimum(tl.num_programs(0), 128) * 128) * 128
count = tl.minimum(share, ahead_bytes - tl.minimum(tl.program_id(0), 128) * share)
tl.inline_asm_elementwise(
    "{{ .reg .pred p; .reg .u32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; setp.gt.and.s32 p, $2, 0, p; "
    "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }}",
    "=r,l,r", [ahead + tl.program_id(0) * share, count], tl.int32, False, 1,
)"""
_IMPORTS = """import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
"""
