"""A graph in PyTorch, where quantising is rounding and every node can be watched or changed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from kilnrt.backends.base import Target
from kilnrt.backends.pytorch import TorchBackend, TorchStep
from kilnrt.core.signature import Sizes
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import substituted
from kilnrt.ir.quantization import QUANTIZE
from kilnrt.ir.region import Region

Run = Callable[[list[Any], Sizes], list[Any]]
Visit = Callable[[fx.Node, Sequence[Any], Callable[[Sequence[Any]], Any]], Any]
"""Gives a node's value, from its positional arguments and a function that computes it from such."""


def whole(graph: Graph, target: Target) -> TorchStep:
    """It has weights of its own on the device, which go when it does."""
    region = Region.whole(graph, "eager")
    return TorchBackend(compiled=False).build(region, Target(target.device, target.options, target.events))


class Simulation:
    """Its nodes are copies, with the same names as the graph's."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._module, self._device = whole(graph, target).module, target.arrays.device

    def visiting(self, visit: Visit) -> Run:
        def run(inputs: list[Any], sizes: Sizes) -> list[Any]:
            with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                return list(_Visitor(self._module, visit).run(*inputs, *sizes))

        return run

    def quantizing(self, products: Collection[str]) -> Run:
        """Only the operands of these nodes are rounded."""

        def visit(node: fx.Node, args: Sequence[Any], compute: Callable[[Sequence[Any]], Any]) -> Any:
            is_off = node.target is QUANTIZE and not any(user.name in products for user in node.users)
            return args[0] if is_off else compute(args)

        return self.visiting(visit)


class _Visitor(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, visit: Visit) -> None:
        super().__init__(module)
        self.extra_traceback, self._visit = False, visit

    def run_node(self, n: Any) -> Any:
        args, kwargs = substituted(n, self.env.__getitem__)
        return self._visit(n, args, partial(getattr(self, n.op), n.target, kwargs=kwargs))
