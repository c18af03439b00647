"""The answers that a refitted program must give. The source may be gone, so they come from the graph in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from kilnrt.core.errors import RefitError, summary
from kilnrt.core.signature import Sizes
from kilnrt.core.tolerances import QUANTIZED
from kilnrt.ir import serialize
from kilnrt.ir.catalog import Catalog
from kilnrt.ir.nodes import apply, aten, is_weight
from kilnrt.ir.quantization import QUANTIZE
from kilnrt.ir.tensors import placed
from kilnrt.planner.accuracy import Expected
from kilnrt.planner.checks import Check, Checks, same_draws
from kilnrt.quant.rewrite import nudge

Lookup = Callable[[fx.Node], Any]
Call = Callable[[fx.Node, Lookup], Any]

_HALVES = dict.fromkeys((torch.float16, torch.bfloat16), torch.float32)


class Interpreter:
    """Runs a stored graph node by node, and lets go of each value after its last use."""

    def __init__(self, data: dict[str, Any], device: torch.device) -> None:
        self.graph, self.device = serialize.decode(data["nodes"], device), device
        self._on_host = set(data["host_weights"])
        self._last_use = {source: node for node in self.graph.nodes for source in node.all_input_nodes}

    def run(
        self,
        weights: Mapping[str, Tensor],
        inputs: list[Any],
        sizes: Sizes,
        call: Call = apply,
        types: Mapping[torch.dtype, torch.dtype] = {},
    ) -> list[Any]:
        """`call` runs one node. `types` names those to compute in instead of the graph's own."""

        def retyped(item: Any) -> Any:
            if isinstance(item, Tensor):
                return item.to(types.get(item.dtype, item.dtype))
            return types.get(item, item) if isinstance(item, torch.dtype) else item

        known = dict(zip(self.graph.find_nodes(op="placeholder"), map(retyped, [*inputs, *sizes]), strict=True))
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            for node in self.graph.nodes:
                if is_weight(node):
                    weight = retyped(weights[str(node.target)])
                    known[node] = weight.cpu() if node.target in self._on_host else weight
                elif node.op == "get_attr":
                    known[node] = serialize.to_module(node.meta["body"], {})
                elif node.op == "call_function":
                    if types:
                        args, kwargs = fx.node.map_aggregate(fx.map_arg((node.args, node.kwargs), known.get), retyped)
                        known[node] = node.target(*args, **kwargs)
                    else:
                        known[node] = call(node, known.__getitem__)
                    for source in node.all_input_nodes:
                        if self._last_use[source] is node:
                            del known[source]
        return list(fx.map_arg(self.graph.output_node().args[0], known.__getitem__))  # type: ignore[arg-type]

    @property
    def is_opaque(self) -> bool:
        """Whether it only stands for a model that could not be imported."""
        results: Any = self.graph.output_node().args[0]
        return bool(results) and all(item is None for item in results)

    def calls(self, op: Any) -> list[fx.Node]:
        return list(self.graph.find_nodes(op="call_function", target=op))


def answered(checks: Checks, graph: Interpreter, weights: Mapping[str, Tensor], catalog: Catalog) -> Checks:
    """As in a compilation, a lowered precision is held to the answers in the source's own."""
    signature = checks.signature
    is_quantized = checks.precision == QUANTIZED
    # The types of a branch's body, and bits that are read as another type, cannot be widened.
    can_widen = not graph.calls(aten.view.dtype) and all(map(is_weight, graph.graph.find_nodes(op="get_attr")))
    is_half = checks.precision in ("float16", "bfloat16")
    wider = _HALVES if is_half else {torch.float32: torch.float64}
    is_lowered = is_half and can_widen and _main_type(catalog) in ("float32", "float64")

    def results(check: Check, **settings: Any) -> list[Tensor]:
        with same_draws(checks.draws_random):
            found = graph.run(weights, placed(check.inputs(), signature, graph.device), check.sizes, **settings)
        return [torch.as_tensor(item).to(old.values.dtype) for item, old in zip(found, check.expected, strict=True)]

    def losses(check: Check, expected: list[Expected]) -> list[float]:
        if not (can_widen or is_quantized):
            return list(check.losses())
        settings = {"call": _nudged} if is_quantized else {} if is_lowered else {"types": wider}
        lost = (item.error(result) for item, result in zip(expected, results(check, **settings), strict=True))
        return list(map(max, lost, check.losses()))

    def renewed(check: Check) -> Check:
        try:
            expected = list(map(Expected.of, results(check, types=wider if is_lowered else {})))
        except (RuntimeError, IndexError) as error:
            raise RefitError(
                f"With the new weights, the model fails on {checks.label(check)}: {summary(error)}"
            ) from error
        for name, new, old in zip(checks.names, expected, check.expected, strict=True):
            if not _is_finite(new) and _is_finite(old):
                raise RefitError(f"With the new weights, {name} is not finite on {checks.label(check)}.")
        lost = cache(partial(losses, check, expected))
        return replace(check, expected=expected, losses=partial(tuple, lost()) if is_quantized else lost)

    reference = "the model's graph in PyTorch, with the weights of a refit"
    return replace(checks, reference=reference, checks=list(map(renewed, checks.checks)))


def _nudged(node: fx.Node, lookup: Lookup) -> Any:
    """Each quantised activation is off by one rounding, so that values near the middle of two steps flip."""
    if node.target is not QUANTIZE:
        return apply(node, lookup)
    x, scale = map(lookup, node.args[:2])  # type: ignore[arg-type]
    return QUANTIZE(x * nudge(x.dtype), scale, node.args[2])


def _is_finite(expected: Expected) -> bool:
    values = expected.values
    return bool((values.float() if values.itemsize == 1 else values).isfinite().all())


def _main_type(catalog: Catalog) -> str | None:
    floats = [entry for entry in catalog.tensors.values() if "float" in entry.dtype]
    return max(floats, key=lambda entry: math.prod(entry.shape)).dtype if floats else None
