"""Weights, each with the recipe that derives it from the source model's tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from kilnrt.core.spool import Spool
from kilnrt.ir.catalog import Catalog, digest
from kilnrt.ir.nodes import ancestors, apply, aten, descendants, is_weight, value
from kilnrt.ir.tensors import to_bytes

# In a recipe's metadata: up to two of its sources, which tell none from one and from several without a walk.
_SOME_KEYS = "some_keys"
# Each element of a result of these comes from one element of one operand.
MOVES = (
    aten._to_copy.default, aten.cat.default, aten.clone.default, aten.constant_pad_nd.default, aten.expand.default,
    aten.flip.default, aten.permute.default, aten.reshape.default, aten.slice.Tensor, aten.zeros.default,
)  # fmt: skip


@dataclass
class Weights:
    """`recipes` is a graph whose placeholders are the source's tensors. A weight is one of its nodes.

    A placeholder's `meta["source"]` is its key in the state dict, or `None` for a constant of the model's
    code. Recipes run only when a value is asked for, so a chain of rewrites costs no memory on the way.

    With `keeps_sources`, settling keeps each source that a refit of only the others would need.
    """

    recipes: fx.Graph = field(default_factory=fx.Graph)
    nodes: dict[str, fx.Node] = field(default_factory=dict)
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    memory: Any = None
    catalog: Catalog = field(default_factory=Catalog)
    keeps_sources: bool = False
    _read: set[str] = field(default_factory=set)

    def add(self, node: fx.Node, name: str | None = None) -> str:
        """Name a node of the recipes. New names count on from the last one."""
        node.name = name or f"w{int(next(reversed(self.nodes), 'w-1')[1:]) + 1}"
        self.nodes[node.name] = node
        keys = [node.meta.get("source"), *(key for operand in node.all_input_nodes for key in operand.meta[_SOME_KEYS])]
        node.meta[_SOME_KEYS] = tuple(dict.fromkeys(filter(None, keys)))[:2]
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

    def is_trained(self, name: str) -> bool:
        """Whether it has any sources."""
        return bool(self.nodes[name].meta[_SOME_KEYS])

    def sources(self, name: str) -> list[str]:
        """The state dict keys that a weight depends on."""
        return [key for node in ancestors([self.nodes[name]]) if (key := node.meta.get("source"))]

    def steps(self, name: str) -> list[fx.Node]:
        """A weight's recipe, from the nearest values at hand on."""
        return ancestors([self.nodes[name]], stop=lambda node: node.name in self.values)

    def evaluate(self, name: str) -> torch.Tensor:
        """A pass that asks may rewrite the graph by the answer, so until `settle` this pins the weight's sources."""
        self._read.add(name)
        return self.peek(name)

    def peek(self, name: str) -> torch.Tensor:
        """As `evaluate`, for a decision that would be right for any other value too."""
        return next(self.peek_all([name]))[1]

    def peek_all(self, names: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """One at a time. A step that several recipes share runs once, and is held until its last use."""
        wanted, results = [self.nodes[name] for name in names], dict[fx.Node, Any]()
        steps = ancestors(wanted, stop=lambda node: node.name in self.values)
        uses = Counter([*wanted, *(n for step in steps if step.name not in self.values for n in step.all_input_nodes)])

        def used(node: fx.Node) -> Any:
            uses[node] -= 1
            return results[node] if uses[node] else results.pop(node)

        for root in wanted:
            with torch.no_grad():
                for node in ancestors([root], stop=lambda node: node in results or node.name in self.values):
                    if node not in results and node.name in self.values:
                        results[node] = self.values[node.name].to(value(node).device)
                    elif node not in results:
                        results[node] = apply(node, {n: used(n) for n in node.all_input_nodes}.__getitem__)
            yield root.name, used(root)

    def host(self, name: str) -> torch.Tensor:
        """A weight in host memory. It may be the stored tensor itself, so do not write to it."""
        return (self.values[name] if name in self.values else self.peek(name)).cpu()

    def settle(self, model_nodes: Iterable[fx.Node]) -> None:
        """Keep a spooled copy of each weight in use, and let go of the source's tensors and of dead weights.

        The code's own constants are kept too: no state dict could supply them to a recipe later. So are vectors that
        are folded into other weights, such as a batch norm's.
        """
        if self.memory is None:
            read = ancestors(self.nodes[name] for name in self._read)
            pinned = {key: digest(self.values[node.name]) for node in read if (key := node.meta.get("source"))}
            self.catalog = replace(self.catalog, pinned=self.catalog.pinned | pinned)
        kept = dict.fromkeys(_names(model_nodes))
        steps = ancestors(self.nodes[name] for name in kept)
        computed = descendants(steps, lambda node: node.op != "placeholder" and node.target not in MOVES)
        mixed = ancestors(node for node in computed if node.name in kept and len(node.meta[_SOME_KEYS]) > 1)
        kept |= dict.fromkeys(node.name for node in steps if node.op == "placeholder" and not node.meta["source"])
        kept |= dict.fromkeys(node.name for node in mixed if self._may_keep(node.name))
        self.memory, self.values = spooled(self.peek_all(kept))

    def _may_keep(self, name: str) -> bool:
        return name in self.values and (self.keeps_sources or self.values[name].squeeze().ndim <= 1)

    def include(self, model_nodes: Iterable[fx.Node]) -> None:
        """Also keep the weights that a plan derived from settled ones."""
        self.values |= {name: self.host(name).contiguous() for name in _names(model_nodes)}


def spooled(tensors: Iterable[tuple[str, torch.Tensor]]) -> tuple[Any, dict[str, torch.Tensor]]:
    """A spool, and copies of the tensors in it."""
    spool, places = Spool(), {}
    for name, tensor in tensors:
        data = to_bytes(tensor)
        places[name] = spool.append(data), len(data), tensor.dtype, tensor.shape
    spool.append(b"")
    whole = torch.frombuffer(memory := spool.mapped(), dtype=torch.uint8)
    return memory, {n: whole[at : at + size].view(dtype).view(shape) for n, (at, size, dtype, shape) in places.items()}


def _names(model_nodes: Iterable[fx.Node]) -> list[str]:
    return [str(node.target) for node in model_nodes if is_weight(node)]
