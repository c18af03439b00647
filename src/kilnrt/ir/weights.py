"""Weights, each with the recipe that derives it from the source model's tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from kilnrt.core.spool import Spool
from kilnrt.ir.nodes import ancestors, apply, is_weight, value
from kilnrt.ir.tensors import to_bytes


@dataclass
class Weights:
    """`recipes` is a graph whose placeholders are the source's tensors. A weight is one of its nodes.

    A placeholder's `meta["source"]` is its key in the state dict, or `None` for a constant of the model's
    code. Recipes run only when a value is asked for, so a chain of rewrites costs no memory on the way.
    """

    recipes: fx.Graph = field(default_factory=fx.Graph)
    nodes: dict[str, fx.Node] = field(default_factory=dict)
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    memory: Any = None

    def add(self, node: fx.Node, name: str | None = None) -> str:
        """Name a node of the recipes. New names count on from the last one."""
        node.name = name or f"w{int(next(reversed(self.nodes), 'w-1')[1:]) + 1}"
        self.nodes[node.name] = node
        return node.name

    def add_source(self, key: str | None, tensor: torch.Tensor, fake: torch.Tensor) -> str:
        node = self.recipes.placeholder("source")
        node.meta.update(source=key, val=fake)
        name = self.add(node)
        self.values[name] = tensor.detach()
        return name

    def derive(self, node: fx.Node, inputs: Mapping[fx.Node, str]) -> str:
        """Copy a node of the model into the recipes. `inputs` names the weight behind each of its inputs."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: self.nodes[inputs[source]])
        recipe = self.recipes.create_node("call_function", node.target, args, kwargs)
        recipe.meta["val"] = value(node)
        return self.add(recipe)

    def sources(self, name: str) -> list[str]:
        """The state dict keys that a weight depends on."""
        return [key for node in ancestors([self.nodes[name]]) if (key := node.meta.get("source"))]

    def evaluate(self, name: str) -> torch.Tensor:
        results: dict[fx.Node, Any] = {}
        steps = ancestors([self.nodes[name]], stop=lambda node: node.name in self.values)
        with torch.no_grad():
            for node in steps:
                if node.name in self.values:
                    results[node] = self.values[node.name].to(value(node).device)
                else:
                    results[node] = apply(node, results.__getitem__)
        return results[self.nodes[name]]

    def host(self, name: str) -> torch.Tensor:
        """A weight in host memory. It may be the stored tensor itself, so do not write to it."""
        return (self.values[name] if name in self.values else self.evaluate(name)).cpu()

    def settle(self, model_nodes: Iterable[fx.Node]) -> None:
        """Keep a spooled copy of each weight in use, and let go of the source's tensors and of dead weights.

        The code's own constants are kept too: no state dict could supply them to a recipe later.
        """
        live = dict.fromkeys(_names(model_nodes))
        needed = ancestors(self.nodes[name] for name in live)
        live |= {node.name: None for node in needed if node.op == "placeholder" and not node.meta["source"]}
        spool, places = Spool(), {}
        for name in live:
            tensor = self.evaluate(name)
            data = to_bytes(tensor)
            places[name] = spool.append(data), len(data), tensor.dtype, tensor.shape
        spool.append(b"")
        self.memory = spool.mapped()
        whole = torch.frombuffer(self.memory, dtype=torch.uint8)
        self.values = {
            n: whole[at : at + size].view(dtype).view(shape) for n, (at, size, dtype, shape) in places.items()
        }

    def include(self, model_nodes: Iterable[fx.Node]) -> None:
        """Also keep the weights that a plan derived from settled ones."""
        self.values |= {name: self.host(name).contiguous() for name in _names(model_nodes)}


def _names(model_nodes: Iterable[fx.Node]) -> list[str]:
    return [str(node.target) for node in model_nodes if is_weight(node)]
