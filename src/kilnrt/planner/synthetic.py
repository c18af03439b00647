"""Seeded inputs that exercise a model: valid ids, ragged masks, numbers of the usual size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from kilnrt.core.signature import Signature, Sizes
from kilnrt.core.sizes import Expr
from kilnrt.core.synthetic import Fill, draw
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, is_op, readers, value

_MOVES = (aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.expand.default, aten._to_copy.default)
_COMPARISONS = (aten.lt.Tensor, aten.le.Tensor, aten.gt.Tensor, aten.ge.Tensor)
_MAX_SETTINGS = 8


def choose_fills(graph: Graph, examples: Sequence[Any], ranges: Sequence[Any]) -> tuple[Fill, ...]:
    """An example gives away no more than its sign and its order of magnitude."""
    signature = graph.signature
    given = zip(graph.inputs, signature.inputs, examples, ranges, strict=False)
    fills = [
        Fill("uniform", *bounds) if bounds else _fill(graph, node, spec.name, example)
        for node, spec, example, bounds in given
    ]
    return (*fills, *(Fill("uniform") for _ in signature.state))


def generate(signature: Signature, fills: Sequence[Fill], sizes: Sizes, seed: int) -> list[torch.Tensor]:
    return [torch.as_tensor(data).to(getattr(torch, dtype)) for data, dtype in draw(signature, fills, sizes, seed)]


def _fill(graph: Graph, node: Node, name: str, example: torch.Tensor | None) -> Fill:
    dtype = value(node).dtype
    known = None if example is None or dtype.is_complex else example.double()
    known = None if known is None or not known.isfinite().any() else known[known.isfinite()]
    varies = known is not None and known.min() != known.max()
    only_bits = known is None or bool(((known == 0) | (known == 1)).all())
    if dtype == torch.bool or (only_bits and ("mask" in name.lower() or varies)):
        return Fill("mask")
    if not dtype.is_floating_point and (rows := _table_rows(node)):
        return Fill("uniform", 0, min(rows, torch.iinfo(dtype).max))
    if not dtype.is_floating_point and (size := _masked_size(graph, node)) is not None:
        return Fill("length", size=size)
    if known is None:
        return (
            Fill("normal")
            if dtype.is_floating_point or dtype.is_complex
            else Fill("uniform", 0, 256 if dtype == torch.uint8 else 2)
        )
    signed, largest = bool(known.min() < 0), float(known.abs().max())
    if not dtype.is_floating_point:
        bound = _power_of_two(largest + 1)
        return Fill("uniform", 1 - bound if signed else 0, bound)
    if signed or not largest:
        return Fill("normal", 0, _power_of_two(float(known.abs().median()) * 2))
    is_setting = known.numel() <= _MAX_SETTINGS and value(node).ndim <= 1  # Such as a scale, which is seldom near 0.
    return Fill("uniform", _power_of_two(largest) / 2 * is_setting, _power_of_two(largest))


def _power_of_two(number: float) -> float:
    """The largest one that is not above `number`."""
    return 2.0 ** min(math.floor(math.log2(number)), 62) if number else 1.0


def _table_rows(node: Node) -> int | None:
    """The size of the smallest embedding table that an input indexes."""
    # Imported models wrap negative indices with a `where`.
    users = readers(node, through=(*_MOVES, aten.where.self))
    rows = [value(user.args[0]).shape[0] for user in users if is_op(user, aten.embedding.default)]
    return min((count for count in rows if isinstance(count, int)), default=None)


def _masked_size(graph: Graph, node: Node) -> Expr | None:
    """The `n` of a mask `arange(n) < lengths` that an input gives the lengths for."""
    for user in readers(node, through=_MOVES):
        if is_op(user, *_COMPARISONS):
            for other in user.all_input_nodes:
                while is_op(other, *_MOVES):
                    other = other.all_input_nodes[0]
                if is_op(other, aten.arange.default):
                    return graph.shape(other)[0]
    return None
