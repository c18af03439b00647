"""What TensorRT cannot take, whatever the op."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt import bodies, registry
from kilnrt.backends.tensorrt.network import DTYPES
from kilnrt.backends.tensorrt.sizes import computable
from kilnrt.core import sizes
from kilnrt.ir.bodies import CONTROL_FLOW
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, dtype_name, is_size, is_tensor, op_name, producer, tensors
from kilnrt.runtime.tensorrt_library import Library

_MAX_RANK = 8
_SAFE_WHEN_EMPTY = (aten.cat.default, aten.new_zeros.default, aten.new_ones.default, aten.new_full.default)


def refusal(graph: Graph, node: Node, library: Library) -> str | None:
    node = producer(node)
    if node.target in CONTROL_FLOW:
        return bodies.refusal(graph, node, partial(refusal, library=library))
    if reason := _operand_refusal(graph, node) or _emptiness_refusal(graph, node):
        return reason
    if not isinstance(found := registry.find(node, library), str):
        return None
    return f"{found}, and {node.meta['undecomposed']}" if "undecomposed" in node.meta else found


def _emptiness_refusal(graph: Graph, node: Node) -> str | None:
    """An engine that sums or scans over an axis of size 0 fails, or reads outside of its memory."""
    if node.target in _SAFE_WHEN_EMPTY:
        return None
    taken = {size for source in node.all_input_nodes if is_tensor(source) for size in graph.shape(source)}
    given = {graph.expr(size) for tensor in tensors(node) for size in tensor.shape}
    given = set() if node.target is aten.cumsum.default else given
    for dim in graph.signature.dims_in(*taken - given):
        lowest = {other.name: other.opt for other in graph.signature.dims_in(*taken, *given)} | {dim.name: dim.min}
        if any(sizes.evaluate(s, lowest) == 0 for s in taken) and all(sizes.evaluate(s, lowest) for s in given):
            return f"it works along an axis that is empty at {dim.name}={dim.min}"
    return None


def _operand_refusal(graph: Graph, node: Node) -> str | None:
    exprs: list[Any] = []
    for item in (node, *node.all_input_nodes):
        if is_size(item):
            exprs.append(item.args[0])
        elif item is not node and not is_tensor(item):
            return f"it takes a value from {op_name(item)} that is no tensor"
        for tensor in tensors(item):
            shape = [graph.expr(size) for size in tensor.shape]
            exprs += shape
            if tensor.dtype not in DTYPES or (tensor.dtype == torch.uint8 and not _bytes_at_the_border(node, item)):
                return f"TensorRT does not compute in {dtype_name(tensor.dtype)}"
            if len(shape) > _MAX_RANK:
                return f"a tensor has more than {_MAX_RANK} dimensions"
            if 0 in shape:
                return "a tensor is empty"
    for expr in exprs:
        if expr is None:
            return "a size depends on the data"
        if isinstance(expr, tuple) and computable(expr, graph.signature.dims_in(expr)) is None:
            return f"TensorRT cannot compute the size {sizes.text(expr)} exactly"
    return None


def _bytes_at_the_border(node: Node, holder: Node) -> bool:
    """uint8 may only enter an engine through a cast, or leave it through one."""
    stays_inside = holder is node and any(user.target is aten._to_copy.default for user in node.users)
    return node.target is aten._to_copy.default and not stays_inside
