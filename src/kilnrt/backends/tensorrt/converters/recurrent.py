"""LSTMs, GRUs and plain RNNs. A layer is one loop, which steps through both directions at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kilnrt.backends.tensorrt.axes import flipped, narrowed
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Value
from kilnrt.ir.nodes import aten

# From the input's share of the gates, the state's share and the states, to the next states. All are in FP32.
Cell = Callable[[Network, Value, Value, list[Value]], list[Value]]


@dataclass
class _Layer:
    """Each tensor has the directions as its first axis."""

    from_input: Value
    from_state: Value
    input_bias: Value | None
    state_bias: Value | None
    projection: Value | None = None

    @classmethod
    def of(cls, net: Network, directions: Sequence[Sequence[Value]], has_biases: bool) -> _Layer:
        stacked: list[Any] = [
            net.concatenate([net.with_rank(weight, 3) for weight in same], 0) for same in zip(*directions, strict=True)
        ]
        stacked[2:2] = [] if has_biases else [None, None]
        return cls(*stacked)


def _gates(net: Network, x: Value, count: int) -> list[Value]:
    width = x.static_shape[-1] // count
    return [narrowed(net, x, -1, index * width, width) for index in range(count)]


def _lstm(net: Network, given: Value, kept: Value, states: list[Value]) -> list[Value]:
    enter, forget, new, leave = _gates(net, given + kept, 4)
    enter, forget, leave = (net.activation(gate, "SIGMOID") for gate in (enter, forget, leave))
    memory = forget * states[1] + enter * net.activation(new, "TANH")
    return [leave * net.activation(memory, "TANH"), memory]


def _gru(net: Network, given: Value, kept: Value, states: list[Value]) -> list[Value]:
    ours, theirs = _gates(net, given, 3), _gates(net, kept, 3)
    reset, update = (net.activation(ours[index] + theirs[index], "SIGMOID") for index in (0, 1))
    new = net.activation(ours[2] + reset * theirs[2], "TANH")
    return [new + update * (states[0] - new)]


def _plain(name: str, net: Network, given: Value, kept: Value, _: list[Value]) -> list[Value]:
    return [net.activation(given + kept, name)]


def _linear(net: Network, x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = net.matmul(x.to(weight.dtype), weight, transpose_b=True).to(torch.float32)
    return product if bias is None else product + bias


def _in_time(net: Network, x: Value, directions: int) -> list[Value]:
    """Each direction's part of `x`, whose first axis is time, with the second one's reversed."""
    parts = [narrowed(net, x, 1, index, 1) for index in range(directions)]
    return [parts[0], *(flipped(net, part, [0]) for part in parts[1:])]


def _run(net: Network, cell: Cell, layer: _Layer, x: Value, first: list[Value]) -> tuple[Value, list[Value]]:
    (length, batch, _), directions = x.shape, layer.from_input.static_shape[0]
    given = _linear(net, net.reshape(x, [1, length * batch, x.size(2)]), layer.from_input, layer.input_bias)
    given = net.permute(net.reshape(given, [directions, length, batch, given.size(2)]), [1, 0, 2, 3])
    given = net.concatenate(_in_time(net, given, directions), 1)

    loop, count = net.raw.add_loop(), net.cast(length, torch.int32).tensor
    loop.add_trip_limit(count, net.trt.TripLimit.COUNT)
    carriers = [loop.add_recurrence(state.to(torch.float32).tensor) for state in first]
    states = [net.output(carrier, torch.float32) for carrier in carriers]
    step = net.output(loop.add_iterator(given.tensor), torch.float32)
    states = cell(net, step, _linear(net, states[0], layer.from_state, layer.state_bias), states)
    states[0] = states[0] if layer.projection is None else _linear(net, states[0], layer.projection)
    for carrier, state in zip(carriers, states, strict=True):
        carrier.set_input(1, state.tensor)
    history = loop.add_loop_output(states[0].tensor, net.trt.LoopOutput.CONCATENATE)
    history.set_input(1, count)
    last = [loop.add_loop_output(carrier.get_output(0), net.trt.LoopOutput.LAST_VALUE) for carrier in carriers]

    outputs = net.concatenate(_in_time(net, net.output(history, torch.float32), directions), 3)
    return net.reshape(outputs, [length, batch, outputs.size(3)]), [net.output(end, torch.float32) for end in last]


def recurrent(
    cell: Cell, net: Network, x: Value, first: Any, weights: Sequence[Value], has_biases: bool, depth: int, _: float,
    __: bool, both_ways: bool, batch_first: bool,
) -> list[Value]:  # fmt: skip
    first, directions = [first] if isinstance(first, Value) else first, 1 + both_ways
    each = len(weights) // (depth * directions)
    groups = [weights[start : start + each] for start in range(0, len(weights), each)]
    x, ends = net.permute(x, [1, 0, 2]) if batch_first else x, []
    for start in range(0, depth * directions, directions):
        layer = _Layer.of(net, groups[start : start + directions], has_biases)
        x, last = _run(net, cell, layer, x, [narrowed(net, state, 0, start, directions) for state in first])
        ends.append(last)
    return [net.permute(x, [1, 0, 2]) if batch_first else x, *(net.concatenate(s, 0) for s in zip(*ends, strict=True))]


converter(aten.lstm.input)(partial(recurrent, _lstm))
converter(aten.gru.input)(partial(recurrent, _gru))
converter(aten.rnn_tanh.input)(partial(recurrent, partial(_plain, "TANH")))
converter(aten.rnn_relu.input)(partial(recurrent, partial(_plain, "RELU")))
