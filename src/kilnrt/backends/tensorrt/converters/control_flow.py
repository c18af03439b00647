"""`cond` and `while_loop`. `tensorrt.bodies` has prepared their bodies, and said whether TensorRT takes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.translate import translate_body
from kilnrt.backends.tensorrt.value import Operand, Value
from kilnrt.ir.bodies import COND, CONTROL_FLOW, WHILE_LOOP
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, is_tensor

_COSTLY = (
    aten.convolution.default, aten.linear.default, aten.matmul.default, aten.bmm.default, aten.lstm.input,
    aten.gru.input, aten.scaled_dot_product_attention.default,
)  # fmt: skip


def _truth(net: Network, predicate: Operand) -> Value:
    return net.reshape(net.cast(predicate, torch.bool), [])


def _holds(bodies: Sequence[Graph], *ops: Any) -> bool:
    inner = [graph for body in bodies for node in body.calls(*CONTROL_FLOW) for graph in node.meta["bodies"]]
    return any(body.calls(*ops) for body in bodies) or (bool(inner) and _holds(inner, *ops))


@converter(COND)
def cond(net: Network, predicate: Operand, _: None, __: None, operands: Sequence[Any]) -> list[Value]:
    """Light branches may both run. One with a loop never does, as it might not end on the other's data."""
    bodies, enclosing = net.node.meta["bodies"], net.shared("open conditionals", list)
    # Where sizes vary, TensorRT for RTX 1.6 cannot nest conditionals, or say how much memory one needs.
    if net.graph.dims and not _holds(bodies, WHILE_LOOP) and (enclosing or not _holds(bodies, *_COSTLY)):
        branches = [translate_body(net, body, operands) for body in bodies]
        return [net.where(_truth(net, predicate), a, b) for a, b in zip(*branches, strict=True)]
    enclosing.append(conditional := net.raw.add_if_conditional())
    conditional.set_condition(_truth(net, predicate).tensor)
    inner = [  # A branch is whatever reads these inputs, and only it is skipped.
        net.output(conditional.add_input(x.tensor), x.dtype) if is_tensor(node) and x.constant is None else x
        for node, x in zip(bodies[0].inputs, operands, strict=True)
    ]
    branches = [translate_body(net, body, inner) for body in bodies]
    enclosing.pop()
    return [net.output(conditional.add_output(a.tensor, b.tensor), a.dtype) for a, b in zip(*branches, strict=True)]


@converter(WHILE_LOOP)
def while_loop(net: Network, _: None, __: None, carried: Sequence[Value], fixed: Sequence[Any]) -> list[Value]:
    loop, (condition, body) = net.raw.add_loop(), net.node.meta["bodies"]
    carriers = [loop.add_recurrence(x.tensor) for x in carried]
    states = [net.output(carrier, x.dtype) for carrier, x in zip(carriers, carried, strict=True)]
    goes_on = _truth(net, *translate_body(net, condition, [*states, *fixed]))
    loop.add_trip_limit(goes_on.tensor, net.trt.TripLimit.WHILE)
    for carrier, following in zip(carriers, translate_body(net, body, [*states, *fixed]), strict=True):
        carrier.set_input(1, following.tensor)
    return [net.output(loop.add_loop_output(x.tensor, net.trt.LoopOutput.LAST_VALUE), x.dtype) for x in states]
