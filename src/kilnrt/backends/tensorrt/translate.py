"""From a region to a TensorRT network."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt import registry
from kilnrt.backends.tensorrt.network import Network, has_branches
from kilnrt.backends.tensorrt.value import Value
from kilnrt.core.errors import BuildError, summary
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import dtype_name, is_size, is_tensor, is_weight, op_name, substituted, value
from kilnrt.ir.origins import where
from kilnrt.ir.region import Region
from kilnrt.runtime.engine import Binding, EngineLayout


class _Dims(dict[str, Value]):
    """Reads a dim from an input's shape when it is first needed, or else adds a carrier input for it."""

    def __init__(self, net: Network, inputs: Sequence[tuple[Binding, Value]]) -> None:
        self._net, self._inputs = net, inputs
        self.carriers: list[Binding] = []

    def __missing__(self, name: str) -> Value:
        binding, holder = next((pair for pair in self._inputs if name in pair[0].shape), (None, None))
        if binding is None or holder is None:
            self.carriers.append(binding := Binding(f"size of {name}", "bool", (name,)))
            holder = _add_input(self._net, binding)
        self[name] = self._net.dynamic_size(holder, binding.shape.index(name))
        return self[name]


def translate(net: Network, region: Region, names: tuple[Sequence[str], Sequence[str]] | None) -> EngineLayout:
    """`names` are those of the inputs and of the outputs, for an engine that other tools will run."""
    graph = region.graph
    input_names = names[0] if names else [f"input_{index}" for index in range(len(region.inputs))]
    output_names = names[1] if names else [f"output_{index}" for index in range(len(region.outputs))]

    def bindings(nodes: list[Node], labels: Sequence[str]) -> tuple[Binding, ...]:
        return tuple(
            Binding(label, dtype_name(value(n).dtype), graph.shape(n)) for n, label in zip(nodes, labels, strict=True)
        )

    inputs, outputs = bindings(region.inputs, input_names), bindings(region.outputs, output_names)
    values: dict[Node, Any] = {node: _add_input(net, b) for node, b in zip(region.inputs, inputs, strict=True)}
    net.dims = _Dims(net, list(zip(inputs, values.values(), strict=True)))
    _convert_all(net, region.body, values)
    for node, binding in zip(region.outputs, outputs, strict=True):
        net.node, result = node, values[node]
        if result.constant is not None or result.tensor.is_network_input or result.tensor.is_network_output:
            result = net.apply("identity", result)
        result.tensor.name = binding.name
        net.raw.mark_output(result.tensor)
    branches = has_branches(net.library, net.raw)
    return EngineLayout(tuple(graph.dims), inputs, tuple(net.dims.carriers), outputs, branches=branches)


def translate_body(net: Network, body: Graph, operands: Sequence[Any]) -> list[Value]:
    """The results of a branch or of one turn of a loop."""
    values = dict(zip(body.inputs, operands, strict=True))
    outer = net.graph, net.node
    net.graph = body
    _convert_all(net, [node for node in body.fx.nodes if node.op in ("get_attr", "call_function")], values)
    net.graph, net.node = outer
    return [values[node] for node in body.outputs]


def _convert_all(net: Network, nodes: Sequence[Node], values: dict[Node, Any]) -> None:
    for node in nodes:
        net.node = node
        try:
            values[node] = _convert(net, node, values)
        except Exception as error:
            raise BuildError(f"{op_name(node)} in {where(node)} could not be converted: {summary(error)}") from error


def _add_input(net: Network, binding: Binding) -> Value:
    dtype = getattr(torch, binding.dtype)
    shape = [size if isinstance(size, int) else -1 for size in binding.shape]
    tensor = net.raw.add_input(binding.name, net.trt_dtype(dtype), shape)
    for axis, size in enumerate(binding.shape):
        if isinstance(size, str):  # Sizes of one name are equal, which lets TensorRT drop broadcasts.
            tensor.set_dimension_name(axis, size)
    return Value(net, dtype, tensor)


def _convert(net: Network, node: Node, values: dict[Node, Any]) -> Any:
    if is_weight(node):
        return net.weight(node)
    if node.op == "get_attr":
        return None  # A body, which its converter finds in the node.
    if is_size(node):
        return net.evaluate(node.args[0])
    args, kwargs = substituted(node, values.__getitem__)
    found: Any = registry.find(node, net.library)
    result = args[0][args[1]] if node.target is operator.getitem else found.convert(net, *args, **kwargs)
    if not is_tensor(node):
        return result
    result, expected = net.cast(result, value(node).dtype), net.graph.shape(node)
    try:
        shape = result.static_shape
    except (RuntimeError, ValueError):  # TensorRT checks a layer when its shape is first asked for.
        raise net.library.failure("rejected a layer") from None
    sizes_agree = all(f in (-1, e) or not isinstance(e, int) for f, e in zip(shape, expected, strict=False))
    if result.ndim != len(expected) or not sizes_agree:
        raise BuildError(f"the result has the shape {shape}, not {expected}")
    return result
