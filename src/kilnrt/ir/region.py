"""A part of a graph that one back end turns into one step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import fx
from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import ancestors, is_computed


@dataclass(eq=False)
class Region:
    """`nodes` are the computed ones. Weights and sizes belong to every region that reads them.

    A region is `capturable` if a CUDA graph can hold it: it never waits for the GPU or works on the host.
    """

    graph: Graph
    backend: str
    nodes: list[Node]
    outputs: list[Any]
    capturable: bool = True
    inputs: list[Node] = field(init=False)
    body: list[Node] = field(init=False)

    def __post_init__(self) -> None:
        own = set(self.nodes)
        arguments = set(self.graph.inputs)

        def comes_from_outside(node: Node) -> bool:
            return node in arguments or (is_computed(node) and node not in own)

        roots = [*self.nodes, *(output for output in self.outputs if isinstance(output, Node))]
        reached = ancestors(roots, stop=comes_from_outside)
        self.inputs = [node for node in reached if comes_from_outside(node)]
        self.body = [node for node in reached if node.op != "placeholder" and not comes_from_outside(node)]

    @classmethod
    def whole(cls, graph: Graph, backend: str) -> Region:
        """It takes every input, read or not."""
        region = cls(graph, backend, list(filter(is_computed, graph.fx.nodes)), graph.outputs)
        region.inputs = graph.inputs
        return region

    def extract(self) -> fx.Graph:
        """A graph of its own, which takes the region's inputs and then every dim."""
        result = fx.Graph()
        copies = {}
        for index, node in enumerate([*self.inputs, *self.graph.dims.values()]):
            copies[node] = result.placeholder(f"input_{index}")
            copies[node].meta.update(node.meta)
        for node in self.body:
            copies[node] = result.node_copy(node, copies.__getitem__)
        result.output(fx.map_arg(tuple(self.outputs), copies.__getitem__))
        return result
