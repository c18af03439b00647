"""Control flow, and the sequences and optionals that come with it. A sequence is a list."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kilnrt.frontends.imported import control, recurrent
from kilnrt.frontends.imported.evaluator import Body
from kilnrt.frontends.imported.graph import Node
from kilnrt.frontends.imported.table import Unsupported
from kilnrt.frontends.imported.values import Known, NeedsHost, as_tensor, known
from kilnrt.frontends.onnx.ops import op


@op("If")
def branch(condition: Any, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return control.branch(condition, then_branch, else_branch)


@op("Loop")
def loop(trips: Any, condition: Any, *carried: Any, body: Body) -> tuple[Any, ...]:
    if trips is None and condition is None:
        raise ValueError("with neither a count nor a condition, it never ends")
    return control.repeat(body, condition, carried, trips, counted=True)


@op("Scan")
def scan(
    *inputs: Tensor,
    node: Node,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> tuple[Any, ...]:
    if node.version < 9:
        raise Unsupported("the batch axis of opset 8")
    count = len(inputs) - num_scan_inputs
    state, scanned = list(inputs[:count]), []
    for x, axis, backwards in zip(inputs[count:], _each(scan_input_axes), _each(scan_input_directions), strict=False):
        scanned.append((x.flip(axis) if backwards else x).movedim(axis, 0))
    steps, rows = recurrent.steps_of(scanned[0]), []
    if not control.fits_unrolled(body, steps):
        raise NeedsHost
    for step in range(steps):
        results = body(*state, *(x[step] for x in scanned))
        state = results[:count]
        rows.append(list(map(as_tensor, results[count:])))
    if not steps:  # One trial step shows the shapes of the empty results.
        rows.append(list(map(as_tensor, body(*state, *(x.new_zeros(x.shape[1:]) for x in scanned))[count:])))
    columns = zip(zip(*rows, strict=True), _each(scan_output_axes), _each(scan_output_directions), strict=False)
    stacked = (torch.stack(c[::-1] if back else c, axis).narrow(axis, 0, steps) for c, axis, back in columns)
    return (*state, *stacked)


def _each(given: list[int] | None) -> Iterable[int]:
    return given or itertools.repeat(0)


@op("SequenceEmpty")
def empty_sequence(*, dtype: int = 1) -> list[Any]:
    return []


@op("SequenceConstruct")
def sequence(*items: Any) -> list[Any]:
    return list(items)


@op("SequenceLength")
def sequence_length(items: Any) -> Known:
    return known(len(items), torch.int64)


@op("SequenceAt")
def sequence_at(items: Any, position: int) -> Any:
    return items[position]


@op("SequenceInsert")
def sequence_insert(items: Any, item: Any, position: int | None = None) -> list[Any]:
    return [*items, item] if position is None else [*items[:position], item, *items[position:]]


@op("SequenceErase")
def sequence_erase(items: Any, position: int = -1) -> list[Any]:
    return [*items[:position], *items[position:][1:]]


@op("SplitToSequence")
def split_to_sequence(x: Tensor, split: Known | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is not None and split.ndim:
        return list(x.split_with_sizes(split.items, axis))
    if not isinstance(x.shape[axis], int):
        raise Unsupported("a number of parts that varies")
    return list(x.unbind(axis) if split is None and not keepdims else x.split(split.items[0] if split else 1, axis))


@op("ConcatFromSequence")
def concat_from_sequence(items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return (torch.stack if new_axis else torch.cat)(items, axis)


@op("SequenceMap")
def sequence_map(items: Any, *others: Any, body: Body) -> tuple[list[Any], ...]:
    rows = [body(item, *(o[index] if isinstance(o, list) else o for o in others)) for index, item in enumerate(items)]
    return tuple([row[column] for row in rows] for column in range(len(body.block.outputs)))


@op("Optional", "OptionalGetElement")
def optional(item: Any = None, **_: Any) -> Any:
    return item


@op("OptionalHasElement")
def has_element(item: Any = None) -> Known:
    return known(item is not None, torch.bool)
