"""The branches and loop bodies of a graph, made ready for TensorRT."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch.fx import Node

from kilnrt.backends.tensorrt.network import DTYPES
from kilnrt.core.errors import summary
from kilnrt.ir.bodies import COND, WHILE_LOOP, typed_bodies
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import dtype_name, is_computed, is_size, is_tensor, op_name, tensors
from kilnrt.passes import optimize
from kilnrt.passes.decompose import decompose_refused
from kilnrt.passes.selection import Selector

Refuse = Callable[[Graph, Node], str | None]


def refusal(graph: Graph, node: Node, refuse: Refuse) -> str | None:
    """Why TensorRT cannot take a `cond` or a `while_loop`. Leaves the bodies that it can take in `meta["bodies"]`."""
    if "bodies" not in node.meta:
        try:
            bodies = typed_bodies(graph, node)
        except Exception as error:  # Such as a body that reads a tensor's value to choose a size.
            return f"its body cannot be traced on its own ({summary(error)})"
        for body in bodies:
            optimize(body, None, Selector(), Selector())
            decompose_refused(body, partial(_is_refused, body, refuse), Selector())
        node.meta["bodies"] = bodies
    if node.target is COND and graph.dims and _loops(node):
        return "both branches would run where sizes vary, and one has a loop that might then not end"
    for body in node.meta["bodies"]:
        if not all(is_tensor(result) or is_size(result) for result in body.outputs):
            return "it carries a Python number"
        for inner in body.fx.nodes:
            if reason := _reason(body, refuse, inner):
                return f"its body holds {op_name(inner)}, and {reason}"
    return None


def _loops(node: Node) -> bool:
    bodies = node.meta.get("bodies", ())
    return any(body.calls(WHILE_LOOP) or any(map(_loops, body.calls(COND))) for body in bodies)


def _is_refused(body: Graph, refuse: Refuse, node: Node) -> bool:
    return _reason(body, refuse, node) is not None


def _reason(body: Graph, refuse: Refuse, node: Node) -> str | None:
    if body.depends_on_data(node):
        return "a size or a number depends on the data"
    for tensor in tensors(node):
        if tensor.dtype not in DTYPES:
            return f"TensorRT does not compute in {dtype_name(tensor.dtype)}"
        if tensor.device != body.device and node.op != "get_attr":
            return "the model runs it on the CPU"
    return refuse(body, node) if is_computed(node) else None
