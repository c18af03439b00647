"""The bodies that the standard gives for its composite ops, which serve for those that the table lacks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto

from kilnrt.core import limits
from kilnrt.core.errors import CaptureError

_LARGEST_SHAPE = 64


def require_limits(model: ModelProto, name: str) -> None:
    """Counts the nodes and stored tensors that the model has with its own functions spelled out."""
    limits.NODES.require(len(model.functions), name, CaptureError)
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    calls: dict[tuple[str, str, str], tuple[int, int] | None] = {}
    total = 0

    def count(more: int) -> None:
        nonlocal total
        total += more
        limits.NODES.require(total, name, CaptureError)

    def of_graph(graph: GraphProto, depth: int) -> int:
        count(len(graph.initializer) + len(graph.sparse_initializer) + len(graph.input))
        return of_nodes(graph.node, depth)

    def of_call(key: tuple[str, str, str], depth: int) -> int:
        if key not in calls:
            calls[key], before = None, total
            levels = of_nodes(bodies[key], depth) - depth
            calls[key] = total - before, levels
            return depth + levels
        if (known := calls[key]) is None:
            raise CaptureError(f"{name} is damaged: its function {key[1]!r:.120} is calling itself.")
        count(known[0])
        return depth + known[1]

    def of_nodes(nodes: Sequence[NodeProto], depth: int) -> int:
        """Like the two above, it returns the greatest depth that it reaches."""
        count(len(nodes))
        limits.BODY_DEPTH.require(depth, name, CaptureError)
        reached = [depth]
        for node in nodes:
            if node.attribute:
                reached += [of_graph(a.g, depth + 1) for a in node.attribute if a.HasField("g")]
            if bodies and (key := (node.domain, node.op_type, node.overload)) in bodies:
                reached.append(of_call(key, depth + 1))
        return max(reached)

    limits.BODY_DEPTH.require(of_graph(model.graph, 0), name, CaptureError)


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
