"""The plan in which TensorRT reads an ONNX file by itself."""

from __future__ import annotations

from pathlib import Path

import torch

from kilnrt.backends.base import Target
from kilnrt.backends.tensorrt import TensorRTBackend
from kilnrt.core.signature import Signature
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import is_computed
from kilnrt.ir.region import Region
from kilnrt.ir.serialize import decode_graph
from kilnrt.planner.partition import Partition
from kilnrt.planner.plan import Plan, executor_for
from kilnrt.runtime.program import Instruction, Program


def parsed_plan(path: Path, graph: Graph, target: Target) -> Plan:
    step = TensorRTBackend(target.options.tensorrt).parse(path, graph.signature, target, uses_tf32(graph))
    inputs = tuple(range(len(graph.inputs)))
    outputs = tuple(range(len(inputs), len(inputs) + len(graph.outputs)))
    program = Program(inputs, [Instruction("tensorrt", step, inputs, outputs, True)], outputs)
    whole = Region(graph, "tensorrt", list(filter(is_computed, graph.fx.nodes)), graph.outputs)
    return Plan(Partition(graph, [whole], []), executor_for(program, target))


def uses_tf32(graph: Graph) -> bool:
    """Without a graph to go by, TensorRT's own default holds."""
    return is_opaque(graph) or graph.allows_tf32()


def opaque_graph(signature: Signature) -> Graph:
    """Stands for a model that could not be imported: it has the inputs, and no way to any result."""
    nodes = [{"input": None}] * (len(signature.inputs) + len(signature.dims))
    output = {"output": {"tuple": [None] * len(signature.result_names)}}
    data = {"nodes": [*nodes, output], "recipes": [], "recipe_names": [], "host_weights": []}
    return decode_graph(data, signature, {}, torch.device("cpu"))


def is_opaque(graph: Graph) -> bool:
    return bool(graph.outputs) and all(item is None for item in graph.outputs)
