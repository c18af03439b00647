"""Records how a back end derives its own constants from the graph's weights, so that a refit can do so again.

Back ends pack weights with plain PyTorch code. Its ops are noted as they run, so no packing is written twice.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch.utils.weak import WeakIdKeyDictionary

from kilnrt import torch_private
from kilnrt.ir import serialize
from kilnrt.ir.nodes import ancestors, aten, is_weight
from kilnrt.ir.weights import Weights

_CPU = torch.device("cpu")


class Packing(torch_private.TorchDispatchMode):
    """Records inside a `with` block. A weight is fixed if anything but a slot came of its value."""

    supports_higher_order_operators = True

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self._weights, self._graph = weights, fx.Graph()
        self._nodes: Any = WeakIdKeyDictionary()
        self._slots: dict[str, fx.Node] = {}
        self._fixed: set[str] = set()
        self._depth = 0

    def __enter__(self) -> Any:
        self._depth += 1
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._depth -= 1
        super().__exit__(*error)

    def weight(self, name: str) -> torch.Tensor:
        """One that the compiled model keeps under this name, as it does those of a fused region."""
        tensor = self._weights.peek(name)
        if self._depth:
            self._nodes[tensor] = self._graph.get_attr(name)
        else:
            self._fixed.add(name)
        return tensor

    def derived_weight(self, name: str) -> torch.Tensor:
        """On the host. If a plan derived it, it may not be kept, so its recipe is recorded too."""
        weights = self._weights
        for stored in (node.name for node in weights.steps(name) if node.name in weights.values):
            self._nodes[weights.values[stored]] = self._graph.get_attr(stored)
        return weights.host(name)

    def is_trained(self, tensor: torch.Tensor) -> bool:
        """Whether it follows from any tensor of the source's state dict."""
        return any(map(self._weights.is_trained, self._read_by([tensor])))

    def add_slot(self, name: str, tensor: torch.Tensor) -> None:
        """The step holds this tensor under this name, and can take another in its place."""
        if self._read_by([tensor]):
            self._slots[name] = self._nodes[tensor]

    def fix(self, *tensors: torch.Tensor) -> None:
        """The step holds for no other values of these."""
        self._fixed.update(self._read_by(tensors))

    def saved(self) -> dict[str, Any]:
        nodes = ancestors(self._slots.values())
        numbers = {node: number for number, node in enumerate(nodes)}
        slots = {name: numbers[node] for name, node in self._slots.items()}
        return {"nodes": serialize.encode(nodes, _CPU), "slots": slots, "fixed": sorted(self._fixed)}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        operands: list[torch.Tensor] = []

        def recorded(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                operands.append(item)
                return self._nodes.get(item)
            return _CPU if isinstance(item, torch.device) else item  # A refit does all of it on its own device.

        given: Any = fx.node.map_aggregate((args, kwargs or {}), recorded)
        is_pure = isinstance(op, torch_private.OpOverload) and not torch_private.schema(op).is_mutable
        is_known = isinstance(result, torch.Tensor) and all(item in self._nodes for item in operands)
        if is_pure and is_known:
            self._nodes[result] = self._graph.call_function(op, *given)
            return result
        views = self._views_of(operands[0]) if not is_pure and operands and operands[0] in self._nodes else []
        if is_known and len(views) == 1 and result is views[0] and (pure := _out_of_place(op)):
            computed = self._graph.call_function(pure, *given)
            self._nodes[result] = self._graph.call_function(aten._to_copy.default, (computed,), {"dtype": result.dtype})
            return result
        self.fix(*operands, *views)
        for view in views:
            del self._nodes[view]
        return result

    def _views_of(self, written: torch.Tensor) -> list[torch.Tensor]:
        return [tensor for tensor in self._nodes if tensor.untyped_storage() is written.untyped_storage()]

    def _read_by(self, tensors: Iterable[torch.Tensor]) -> list[str]:
        nodes = ancestors(self._nodes[tensor] for tensor in tensors if tensor in self._nodes)
        return [str(node.target) for node in nodes if is_weight(node)]


def _out_of_place(op: Any) -> Any:
    """Of an elementwise op such as `round_`."""
    if torch.Tag.pointwise not in op.tags:
        return None
    name, _, overload = op.__name__.partition(".")
    return getattr(getattr(aten, name[:-1], None), overload, None) if name.endswith("_") else None
