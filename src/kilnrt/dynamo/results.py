"""Gives a graph's results the strides and the shared memory that they have in PyTorch.

A compiled model returns separate tensors, but the code after a graph break may take a `view` of a result, or write
through one. So the program returns the tensors that own the memory, and the views are made from those.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from kilnrt.core.errors import CaptureError
from kilnrt.core.sizes import Expr, evaluate
from kilnrt.ir.symbolic import from_sympy
from kilnrt.torch_private import sympy_expr, tree_leaves


def fake(node: Node) -> Any:
    return node.meta.get("example_value")


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(fake(node)) if isinstance(leaf, torch.Tensor)]


@dataclass(frozen=True)
class _View:
    shape: list[Expr]
    strides: list[Expr]
    offset: Expr


class Results:
    """`computed` are the nodes that the program must return."""

    def __init__(self, placeholders: Sequence[Node], outputs: Sequence[Node]) -> None:
        sizes = {i: fake(node) for i, node in enumerate(placeholders) if isinstance(fake(node), torch.SymInt)}
        self._positions = {str(size): position for position, size in sizes.items()}
        self._symbols = {sympy_expr(size): str(size) for size in sizes.values() if sympy_expr(size).is_Symbol}
        owners = list(map(_owner, outputs))
        self.computed = list(dict.fromkeys(node for node in owners if node.op != "placeholder"))
        self._layouts = [self._layout(fake(node)) for node in self.computed]
        known = [*placeholders, *self.computed]
        self._outputs = [
            (known.index(owner), self._view(fake(node), fake(owner)))
            for node, owner in zip(outputs, owners, strict=True)
        ]

    def build(self, args: Sequence[Any], computed: Sequence[Any]) -> tuple[Any, ...]:
        sizes = {name: args[position] for name, position in self._positions.items()}
        known = [*args, *(_laid_out(*pair, sizes) for pair in zip(computed, self._layouts, strict=True))]
        return tuple(known[at] if view is None else _viewed(known[at], view, sizes) for at, view in self._outputs)

    def _layout(self, tensor: Any) -> tuple[torch.device, list[Expr] | None] | None:
        if not isinstance(tensor, torch.Tensor):
            return None
        strides = list(map(self._expr, tensor.stride()))
        if 0 in strides:
            raise CaptureError("A result is an expanded tensor that is no view of another.")
        return tensor.device, None if None in strides else strides

    def _view(self, tensor: Any, owner: Any) -> _View | None:
        if tensor is owner:
            return None
        shape, strides = list(map(self._expr, tensor.shape)), list(map(self._expr, tensor.stride()))
        start, owners_start = self._expr(tensor.storage_offset()), self._expr(owner.storage_offset())
        retyped = tensor.dtype != owner.dtype or tensor.is_conj() != owner.is_conj()
        if retyped or None in (*shape, *strides, start, owners_start, *map(self._expr, owner.stride())):
            raise CaptureError("A result is a view with another type, or with a size that depends on data.")
        return _View(shape, strides, ("+", start, ("*", -1, owners_start)))

    def _expr(self, size: int | torch.SymInt) -> Expr | None:
        return size if isinstance(size, int) else from_sympy(sympy_expr(size), self._symbols)


def _owner(node: Node) -> Node:
    """The first tensor with this node's memory."""
    owner, memory = node, [tensor.untyped_storage() for tensor in tensors_of(node)]
    while shared := [n for n in node.all_input_nodes if any(t.untyped_storage() in memory for t in tensors_of(n))]:
        node = shared[0]
        owner = node if isinstance(fake(node), torch.Tensor) else owner
    return owner


def _laid_out(tensor: Any, layout: Any, sizes: Mapping[str, int]) -> Any:
    if layout is None:
        return tensor
    device, strides = layout
    strides = tensor.stride() if strides is None else tuple(evaluate(stride, sizes) for stride in strides)
    if (tensor.device, tensor.stride()) == (device, strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides, device=device).copy_(tensor)


def _viewed(owner: torch.Tensor, view: _View, sizes: Mapping[str, int]) -> torch.Tensor:
    shape, strides = ([evaluate(size, sizes) for size in part] for part in (view.shape, view.strides))
    return owner.as_strided(shape, strides, owner.storage_offset() + evaluate(view.offset, sizes))
