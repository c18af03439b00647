"""The graph in FP16, but for the nodes whose values do not fit it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from kilnrt.backends.base import Target
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import is_computed
from kilnrt.ir.tensors import placed
from kilnrt.passes.constants import fold_constants
from kilnrt.passes.precision import float_operands, has_bf16, set_precision, takes_lower_type
from kilnrt.passes.selection import Selector
from kilnrt.planner.checks import same_draws
from kilnrt.quant.batches import Batch
from kilnrt.quant.simulation import Run, Simulation

# Other data gives larger values than the calibration's.
_LARGEST = torch.finfo(torch.float16).max / 4


def overflowing(graph: Graph, batches: Iterable[Batch], target: Target) -> dict[str, float]:
    """The nodes that read or write a value near FP16's limit, by their names, each with its largest."""
    peaks: dict[str, Tensor] = {}

    def watch(node: fx.Node, args: Sequence[Any], compute: Callable[[Sequence[Any]], Any]) -> Any:
        result = compute(args)
        if isinstance(result, Tensor) and result.dtype in (torch.float32, torch.bfloat16) and result.numel():
            peak = result.abs().nan_to_num(0, 0).amax()
            peaks[node.name] = peak.maximum(peaks.get(node.name, peak))
        return result

    run = Simulation(graph, target).visiting(watch)
    with same_draws(True):
        for batch in batches:
            inputs = placed(batch.tensors, graph.signature, target.arrays.device)
            run(inputs, batch.sizes)
    loud = {name: size for name, peak in peaks.items() if (size := float(peak)) > _LARGEST}
    loud |= {node.name: loud[copy] for n, node in enumerate(graph.inputs) if (copy := f"input_{n}") in loud}
    nodes = filter(is_computed, graph.fx.nodes)
    found = {node.name: max(loud.get(item.name, 0) for item in (node, *float_operands(node))) for node in nodes}
    return {name: size for name, size in found.items() if size}


def wider_types(graph: Graph, names: Mapping[str, Any], target: Target) -> dict[str, torch.dtype]:
    """BF16 has the range of FP32 and the speed of FP16, but too few digits for anything but a product."""
    wide = torch.bfloat16 if has_bf16(target.device.record().compute_capability) else torch.float32
    nodes = (node for node in graph.calls() if node.name in names)
    return {node.name: wide if takes_lower_type(node) else torch.float32 for node in nodes}


def lower(graph: Graph, keep: Selector, types: Mapping[str, torch.dtype]) -> Graph:
    """Rewrites the graph itself."""
    set_precision(graph, torch.float16, keep, types)
    fold_constants(graph)
    graph.prune()
    return graph


def lowering(simulation: Simulation, name: str, dtype: torch.dtype) -> Run:
    """Runs one node alone in a lower type."""

    def visit(node: fx.Node, args: Sequence[Any], compute: Callable[[Sequence[Any]], Any]) -> Any:
        return compute(args) if node.name != name else _rounded(compute(_rounded(args, dtype)), dtype)

    return simulation.visiting(visit)


def _rounded(items: Any, dtype: torch.dtype) -> Any:
    def rounded(item: Any) -> Any:
        return item.to(dtype).to(item.dtype) if isinstance(item, Tensor) and item.is_floating_point() else item

    return fx.node.map_aggregate(items, rounded)
