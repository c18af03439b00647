"""Runs the recipes of a compiled model's weights on new source tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from kilnrt.compiled.refitting.given import listed
from kilnrt.core.errors import RefitError
from kilnrt.ir import serialize
from kilnrt.ir.catalog import Catalog
from kilnrt.ir.nodes import ancestors, apply, aten, descendants, dtype_name
from kilnrt.ir.quantization import QUANTIZE
from kilnrt.ir.weights import MOVES

# An element of a result of these is NaN if any element that it depends on is.
_SPREADING_NAN = (
    *MOVES, QUANTIZE, aten.abs.default, aten.add.Tensor, aten.amax.default, aten.clamp.default, aten.div.Tensor,
    aten.linear.default, aten.mul.Tensor, aten.neg.default, aten.rsqrt.default, aten.sub.Tensor,
)  # fmt: skip


class Values(dict[str, Tensor]):
    """A graph's weights on the device. Some are `new`, and any other is fetched from `old` when needed."""

    def __init__(self, old: Mapping[str, Tensor], device: torch.device) -> None:
        self.old, self.device = old, device
        self.new: dict[str, Tensor] = {}

    def __missing__(self, name: str) -> Tensor:
        self[name] = self.old[name].to(self.device)
        return self[name]

    def change(self, name: str, tensor: Tensor) -> None:
        self[name] = self.new[name] = tensor.contiguous()

    def differs(self, name: str) -> bool:
        return name in self.new and not torch.equal(self.new[name], self.old[name].to(self.device))


class Recipes:
    """`given` maps each source that has a new tensor to that. It may be the caller's, and is only read."""

    def __init__(
        self, data: dict[str, Any], catalog: Catalog, tensors: Mapping[str, Tensor], device: torch.device
    ) -> None:
        self._catalog, self._device = catalog, device
        self.graph = serialize.decode(data["recipes"], device)
        self.names: dict[fx.Node, str] = dict(zip(self.graph.nodes, data["recipe_names"], strict=True))
        self.nodes = {name: node for node, name in self.names.items()}
        firsts = {node: catalog.tensors[key].first for node in self.names if (key := node.meta.get("source"))}
        self.given = {node: tensors[first] for node, first in firsts.items() if first in tensors}
        self.changed = descendants(self.graph.nodes, self.given.__contains__)

    def replace_constant(self, name: str, tensor: Tensor) -> None:
        self.given[self.nodes[name]] = tensor
        self.changed = descendants(self.graph.nodes, self.given.__contains__)

    def derive(self, old: Mapping[str, Tensor], call: Callable[..., Any] = apply) -> Values:
        """`call` runs one node, as `apply` does."""
        values = Values(old, self._device)
        for node, name in self.names.items():
            if node in self.changed and name in old:
                values.change(name, self._source(node) if node in self.given else self._derived(node, values, call))
        self._require_finite(values)
        return values

    def keys(self, nodes: Iterable[fx.Node]) -> list[str]:
        return list(dict.fromkeys(key for node in ancestors(nodes) if (key := node.meta.get("source"))))

    def _source(self, node: fx.Node) -> Tensor:
        tensor, key = self.given[node].to(self._device), node.meta["source"]
        return tensor.to(getattr(torch, self._catalog.tensors[key].dtype)) if key else tensor

    def _derived(self, root: fx.Node, values: Values, call: Callable[..., Any]) -> Tensor:
        """Where a source is neither given nor kept, as in one of three merged projections, its part stays as it is.

        NaN stands in for it, which marks that part. A second run shows whether new values reach into it.
        """
        steps = [*ancestors(root.all_input_nodes, stop=lambda node: self.names[node] in values.old), root]
        stored = [node for node in steps[:-1] if self.names[node] in values.old]
        known = {node: values[self.names[node]] for node in stored}
        known |= {node: self._source(node) for node in steps if node in self.given and node not in known}
        lost = [node for node in steps if node.op == "placeholder" and node not in known]

        def run(stand_ins: Mapping[fx.Node, Tensor]) -> dict[fx.Node, Tensor]:
            results = known | dict(stand_ins)
            for node in steps:
                if node not in results:
                    results[node] = call(node, results.__getitem__)
            return results

        if not lost:
            return run({})[root]
        ones = {node: self._ones(node) for node in lost}
        marked = {node for node in steps if node in self.changed or not ones.keys().isdisjoint(ancestors([node]))}
        spreads = all(node in known or node in ones or node.target in _SPREADING_NAN for node in marked)
        if spreads and all(tensor.is_floating_point() for node, tensor in run(ones).items() if node in marked):
            partial = run({node: tensor * math.nan for node, tensor in ones.items()})[root]
            reach = run(ones | {node: tensor * math.nan for node, tensor in known.items() if node in marked})[root]
            if not (partial.isnan() & reach.isnan()).any():
                return torch.where(partial.isnan(), values[self.names[root]], partial)
        changed = [node for node in ancestors([root]) if node in self.given]
        self._require_finite_sources(changed)
        raise RefitError(
            f"The program holds {listed(self.keys(changed))} folded together with {listed(self.keys(lost))}. Give "
            "all of them, or compile with refittable=True, which keeps the others."
        )

    def _ones(self, node: fx.Node) -> Tensor:
        entry = self._catalog.tensors[node.meta["source"]]
        return torch.ones(entry.shape, dtype=getattr(torch, entry.dtype), device=self._device)

    def _require_finite(self, values: Values) -> None:
        """A mask may hold minus infinity, so a weight is refused only for what it did not hold before."""
        for name in non_finite(values.new):
            new, old = values.new[name].float(), values.old[name].float()
            if old.isfinite().all() or (new.isnan().any() and not old.isnan().any()):
                sources = [node for node in ancestors([self.nodes[name]]) if node in self.given]
                self._require_finite_sources(sources)
                raise RefitError(
                    f"The weight that the program derives from {listed(self.keys(sources))} is not finite in "
                    f"{dtype_name(values.new[name].dtype)}. If the values are right, compile the model with them."
                )

    def _require_finite_sources(self, nodes: Iterable[fx.Node]) -> None:
        if keys := non_finite({node.meta["source"]: self.given[node].to(self._device) for node in nodes}):
            raise RefitError(f"There is NaN or infinity in {listed(keys)}.")


def non_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    """Waits for the device only once."""
    floats = {name: t.float() if t.itemsize == 1 else t for name, t in tensors.items() if t.is_floating_point()}
    flags = torch.stack([tensor.isfinite().all() for tensor in floats.values()]).tolist() if floats else []
    return [name for name, is_finite in zip(floats, flags, strict=True) if not is_finite]
