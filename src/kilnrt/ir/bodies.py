"""A branch or a loop body as a graph of its own, which passes and back ends can read like any other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import is_tensor, is_weight, substituted, value
from kilnrt.ir.origins import origins
from kilnrt.ir.serialize import to_module

COND, WHILE_LOOP = CONTROL_FLOW = torch.ops.higher_order.cond, torch.ops.higher_order.while_loop


def typed_bodies(graph: Graph, node: Node) -> list[Graph]:
    """The two branches of a `cond`, or the condition and the body of a `while_loop`, with an input for each operand.

    An operand that is a weight or a size is also one inside, and its input goes unread.
    """
    args: Any = node.args
    holders, carried, fixed = (args[1:3], (), args[3]) if node.target is COND else (args[:2], args[2], args[3])
    return [_typed(graph, holder, carried, fixed) for holder in holders]


def _typed(outer: Graph, holder: Node, carried: Sequence[Any], fixed: Sequence[Any]) -> Graph:
    body, inner = holder.meta["body"], fx.Graph()
    for index, operand in enumerate((*carried, *fixed, *outer.dims.values())):
        inner.placeholder(f"input_{index}").meta["val"] = value(operand)
    end = inner.output(())
    graph = Graph(inner, outer.signature, outer.weights, outer.device, outer.mode, outer.symbols)

    def attribute(source: Node, **meta: Any) -> Node:
        (copy := inner.get_attr(str(source.target))).meta.update(source.meta, **meta)
        return copy

    taken = list(body.find_nodes(op="placeholder"))
    copies: dict[Node, Any] = dict(zip(taken, graph.inputs, strict=True))
    with inner.inserting_before(end):
        for placeholder, operand in zip(taken[len(carried) :], fixed, strict=True):
            if is_weight(operand):
                copies[placeholder] = attribute(operand)
            elif not is_tensor(operand):
                copies[placeholder] = graph.size(operand)
        for node in body.nodes:
            if node.op == "get_attr":
                copies[node] = attribute(node, val=to_module(node.meta["body"], {}))
            elif node.op == "call_function":
                args, kwargs = substituted(node, copies.__getitem__)
                copies[node] = graph.call(node.target, *args, **kwargs)
                copies[node].meta["origins"] = origins(node) or origins(holder)
    results = fx.map_arg(body.output_node().args[0], copies.__getitem__)
    end.args = (tuple(results) if isinstance(results, tuple | list) else (results,),)
    return graph
