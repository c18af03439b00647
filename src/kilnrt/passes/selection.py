"""Nodes that a user names in `torch_executed_ops` or `fp32_ops`."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch.fx import Node

from kilnrt.core.errors import KilnError
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import is_computed, op_name, producer
from kilnrt.ir.origins import origins


@dataclass(frozen=True)
class Selector:
    """A name is an op ("relu", "aten.relu", "aten::relu", with or without overload) or a module's path.

    An op is known by its name in the source too, so "conv2d" still works once it is a `convolution`.
    """

    names: tuple[str, ...] = ()

    def __call__(self, *nodes: Node) -> bool:
        return any(_matches(name, producer(node)) for name in self.names for node in nodes)

    def __or__(self, other: Selector) -> Selector:
        return Selector(self.names + other.names)

    def require_matches(self, graph: Graph, option: str) -> None:
        nodes = list(filter(is_computed, graph.fx.nodes))
        for name in self.names:
            if not any(_matches(name, node) for node in nodes):
                ops = ", ".join(sorted({op_name(node).removesuffix(".default") for node in nodes}))
                raise KilnError(f"{option} names {name!r}, which is no op or module of the model. Its ops: {ops}.")


def _matches(name: str, node: Node) -> bool:
    op = name.removeprefix("torch.ops.").removeprefix("pd_op.").replace("::", ".")
    for origin in origins(node):
        if fnmatchcase(origin.module, name) or origin.module.startswith(f"{name}."):
            return True
    for known in (op_name(node), *(origin.op for origin in origins(node))):
        parts = known.split(".")
        if op in (known, ".".join(parts[:2]), *parts[1:2]):
            return True
    return False
