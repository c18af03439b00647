"""What a step computes, as plain data. It is saved with the step, so a loaded program can be profiled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from kilnrt.core.sizes import Expr

Kind = Literal["data", "view", "gather", "compute"]
"""Inputs, weights and the outputs are data. A view or a gather reads no more than it gives."""


@dataclass(frozen=True)
class Place:
    """A source module, or a node of a model file. `line` is written "model.py:12", and `op` is the source's name."""

    module: str = ""
    module_type: str = ""
    line: str = ""
    op: str = ""


@dataclass(frozen=True)
class Result:
    """A size is `None` where it depends on the data."""

    dtype: str
    shape: tuple[Expr, ...]


@dataclass(frozen=True)
class Op:
    """One node of the step's region. `reads` names the others that it takes."""

    name: str
    op: str
    kind: Kind
    reads: tuple[str, ...]
    results: tuple[Result, ...]
    places: tuple[Place, ...] = ()
    flops: Expr = 0
