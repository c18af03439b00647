"""Describes a model file, so that a refit can tell whether another differs from it only in its weights."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np
import torch

from kilnrt.frontends.imported.graph import Block, Model
from kilnrt.ir.catalog import Catalog, digest, entries
from kilnrt.ir.tensors import to_bytes

MAX_KNOWN_WEIGHT = 8  # Enough for the scales of a resize, which files often store as a weight.
_TENSOR_SLOTS = ("Tensor", "Operand", "Scalar")


def catalog_of(model: Model) -> Catalog:
    """The digests ignore names, which exporters number afresh. The weights are in the order of their first use."""
    structure, constants = hashlib.sha256(), hashlib.sha256()
    stored = model.constants | model.weights
    numbers: dict[str | None, int] = {None: 0}

    def numbered(names: Any) -> list[int]:
        return [numbers.setdefault(name, len(numbers)) for name in names]

    def described(item: Any) -> Any:
        if isinstance(item, Block):
            inputs = numbered(item.inputs)
            nodes = [
                (n.op, n.version, numbered(n.inputs), described(n.attributes), numbered(n.outputs))
                for n, _ in item.schedule
            ]
            return inputs, nodes, numbered(item.outputs)
        if isinstance(item, torch.Tensor | np.ndarray):
            constants.update(to_bytes(item) if isinstance(item, torch.Tensor) else repr(item.tolist()).encode())
            return item.dtype, tuple(item.shape)
        if isinstance(item, dict):
            return [(key, described(item[key])) for key in sorted(item)]
        if isinstance(item, float):
            constants.update(repr(item).encode())
            return float
        return list(map(described, item)) if isinstance(item, list | tuple) else item

    code = described(model.main)
    used = {name: stored[name] for name in numbers if name is not None and name in stored}
    forms = [(t.dtype, tuple(t.shape), "weight") if n in model.weights else described(t) for n, t in used.items()]
    structure.update(repr((code, forms, [item.dtype for item in model.inputs])).encode())
    weights = {name: tensor for name, tensor in used.items() if name in model.weights} | model.weights
    pinned = {name: digest(model.weights[name]) for name in _read_as_numbers(model)}
    return Catalog(entries(weights), pinned, structure.hexdigest(), constants.hexdigest())


def _read_as_numbers(model: Model) -> list[str]:
    """The small weights whose values the evaluator may give to an op as numbers, such as the scales of a resize."""
    sources: dict[str | None, frozenset[str]] = dict.fromkeys(model.constants, frozenset())
    inputs = zip(model.main.inputs, model.inputs, strict=True)
    sources |= {name: frozenset() for name, item in inputs if item.shape is not None and len(item.shape) <= 1}
    sources |= {name: frozenset([name]) for name, t in model.weights.items() if t.numel() <= MAX_KNOWN_WEIGHT}
    found: set[str] = set()
    for node in model.main.walk():
        if node.op not in model.ops:
            continue
        slots = [pair for pair in model.ops.ops[node.op].input_slots(node) if pair[0].kind != "Shaped"]
        reads = node.reads if node.blocks else [name for _, name in slots]
        numbers = reads if node.blocks else [name for slot, name in slots if slot.kind not in _TENSOR_SLOTS]
        found.update(*(sources.get(name, ()) for name in numbers))
        if all(name in sources for name in reads):
            sources |= dict.fromkeys(node.outputs, frozenset().union(*(sources[name] for name in reads)))
    return sorted(found)
