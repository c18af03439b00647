"""The types of nodes. torch takes about a millisecond for each, so calls that look alike share the work."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from kilnrt import torch_private
from kilnrt.ir.nodes import SYMBOLIC, apply, is_tensor, value


def call_type(node: Node) -> Any:
    """Equal for calls that differ only in their data. `None` if torch knows more of an operand than its type."""
    operands: dict[Any, Any] = {
        source: (index, _type(value(source))) for index, source in enumerate(node.all_input_nodes)
    }
    is_torchs = getattr(node.target, "namespace", "") in ("aten", "prims")
    if not is_torchs or any(found is None for _, found in operands.values()):
        return None
    # By repr, which tells 1 from 1.0 and 0.0 from -0.0.
    return node.target, fx.node.map_aggregate((node.args, node.kwargs), lambda item: operands.get(item) or repr(item))


def _type(item: Any) -> Any:
    if isinstance(item, SYMBOLIC):
        return type(item), torch_private.sympy_expr(item)
    if not isinstance(item, torch.Tensor) or not torch_private.is_only_a_type(item):
        return None
    numbers = (*item.shape, *item.stride())
    return item.dtype, item.device, *(n if isinstance(n, int) else torch_private.sympy_expr(n) for n in numbers)


def unshared(result: Any) -> Any:
    """torch notes on a fake tensor how many of its elements are nonzero, so different data needs another one."""
    if isinstance(result, tuple | list):
        return list(map(unshared, result))
    return torch_private.fake_like(result) if torch_private.is_fake(result) else result


def infer(node: Node, mode: torch_private.FakeTensorMode, known: dict[Hashable, torch.Tensor]) -> None:
    key = call_type(node)
    if key in known:
        node.meta["val"] = unshared(known[key])
        return
    with torch_private.faking(mode), torch_private.whole_rnns():
        node.meta["val"] = apply(node, value)
    if key is not None and is_tensor(node) and torch_private.is_only_a_type(value(node)):
        known[key] = value(node)
