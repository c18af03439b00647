"""`cond` and `while_loop`. `tensorrt.bodies` has prepared their bodies, and said whether TensorRT takes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.translate import translate_body
from kilnrt.backends.tensorrt.value import Operand, Value
from kilnrt.ir.bodies import COND, WHILE_LOOP
from kilnrt.ir.nodes import is_tensor


def _truth(net: Network, predicate: Operand) -> Value:
    return net.reshape(net.cast(predicate, torch.bool), [])


@converter(COND)
def cond(net: Network, predicate: Operand, _: None, __: None, operands: Sequence[Any]) -> list[Value]:
    bodies = net.node.meta["bodies"]
    if net.graph.dims:  # In a branch, TensorRT for RTX 1.6 reads arbitrary numbers for the sizes that vary.
        branches = [translate_body(net, body, operands) for body in bodies]
        return [net.where(_truth(net, predicate), a, b) for a, b in zip(*branches, strict=True)]
    conditional = net.raw.add_if_conditional()
    conditional.set_condition(_truth(net, predicate).tensor)
    inner = [  # A branch is whatever reads these inputs, and only it is skipped.
        net.output(conditional.add_input(x.tensor), x.dtype) if is_tensor(node) and x.constant is None else x
        for node, x in zip(bodies[0].inputs, operands, strict=True)
    ]
    branches = [translate_body(net, body, inner) for body in bodies]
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
