"""The bodies that the standard gives for its composite ops, which serve for those that the table lacks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, TypeProto

_LARGEST_SHAPE = 64


def expanded_size(model: ModelProto, max_depth: int) -> float:
    """How many nodes the model has with its own functions spelled out. Too deep a nesting counts as infinite."""
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}

    @cache
    def of_call(key: tuple[str, str, str], depth: int) -> float:
        return of_nodes(bodies[key], depth + 1) if key in bodies else 0

    def of_nodes(nodes: Sequence[NodeProto], depth: int) -> float:
        if depth > max_depth:
            return math.inf
        inner = sum(of_nodes(a.g.node, depth + 1) for node in nodes for a in node.attribute if a.HasField("g"))
        return len(nodes) + inner + sum(of_call((n.domain, n.op_type, n.overload), depth) for n in nodes)

    return of_nodes(model.graph.node, 0)


def with_attributes(node: NodeProto, attributes: Mapping[str, AttributeProto]) -> NodeProto:
    """The node with values in place of its references to a function's attributes."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    resolved = NodeProto(op_type=node.op_type, domain=node.domain, input=node.input, output=node.output)
    resolved.overload = node.overload
    for name, attribute in attributes.items():
        resolved.attribute.append(attribute)
        resolved.attribute[-1].name = name
    return resolved


def standard_function(
    node: NodeProto, version: int, type_of: Callable[[str], TypeProto | None]
) -> FunctionProto | None:
    domain = node.domain.removesuffix("ai.onnx")
    if not 0 < version < 2**31 or not onnx.defs.has(node.op_type, version, domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, version, domain)
    if schema.has_function:
        data = schema.get_function_with_opset_version(_closest(schema.function_opset_versions, version))
    elif schema.has_context_dependent_function:
        types = [(name and type_of(name)) or TypeProto() for name in node.input]
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                _closest(schema.context_dependent_function_opset_versions, version),
                node.SerializeToString(),
                [item.SerializeToString() for item in types],
            )
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError):
            return None
    else:
        return None
    function = FunctionProto.FromString(data)
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return function if function.node else None


def inferred_types(model: ModelProto) -> dict[str, TypeProto]:
    """The type of each value of the main graph, as far as ONNX can tell without the weights."""
    graph = model.graph
    light = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    light.graph.node.extend(graph.node)
    light.graph.input.extend(graph.input)
    light.graph.output.extend(graph.output)
    light.graph.value_info.extend(graph.value_info)
    listed = {info.name for info in graph.input}
    for tensor in graph.initializer:
        if len(tensor.dims) <= 1 and sum(tensor.dims) <= _LARGEST_SHAPE and not tensor.external_data:
            light.graph.initializer.append(tensor)
        if tensor.name not in listed:
            light.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    try:
        light = onnx.shape_inference.infer_shapes(light)
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    return {info.name: info.type for info in (*light.graph.input, *light.graph.value_info, *light.graph.output)}


def _closest(available: list[int], version: int) -> int:
    return max((item for item in available if item <= version), default=min(available))
