"""One model at the source's precision, with what it takes to make its graph at any other."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

import torch
from torch import fx

from kilnrt.backends.base import Target
from kilnrt.core.calibration import Calibration
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import value
from kilnrt.ir.quantization import QUANTIZE, RANGES
from kilnrt.ir.tensors import placed
from kilnrt.passes.selection import Selector
from kilnrt.planner.checks import Checks, same_draws
from kilnrt.quant import fitting, floats, rewrite
from kilnrt.quant.batches import Batch, Batches
from kilnrt.quant.ranges import Observe, Range, find_ranges
from kilnrt.quant.scales import Ranges, load_ranges, save_ranges
from kilnrt.quant.simulation import Simulation
from kilnrt.quant.trials import precision_of, products

_PROBE_SAMPLES, _PROBE_BATCHES = 32, 4


class Model:
    """`graph` never changes. `layers` are those that can be quantised, by the names of their nodes.

    A node has the same name in every graph that is made from this one.
    """

    def __init__(
        self, graph: Graph, dtype: torch.dtype, checks: Checks, batches: Batches, keep: Selector, target: Target
    ) -> None:
        self.graph, self.checks, self.batches, self.target = graph, checks, batches, target
        self.is_half, self.brings_scales, self._keep = dtype == torch.float16, bool(graph.calls(QUANTIZE)), keep
        self._keyed = {} if self.brings_scales else rewrite.layers_of(graph, keep)
        self.layers = {node.name: node for node in self._keyed.values()}

    @cached_property
    def overflowing(self) -> dict[str, float]:
        """On all batches and on the checks. A model in FP16 has none that the source lacks."""
        if self.is_half:
            return {}
        chosen = self.batches.calibrating | self.batches.measuring
        with closing(self.batches.read("find overflow", chosen, self.target.events)) as read:
            return floats.overflowing(self.graph, itertools.chain(read, self._checked(self.checks.usual)), self.target)

    @cached_property
    def wider_types(self) -> dict[str, torch.dtype]:
        return floats.wider_types(self.graph, self.overflowing, self.target)

    @cached_property
    def probes(self) -> list[Batch]:
        """A few batches, to try each layer on."""
        counts = dict(itertools.islice(self.batches.calibrating.items(), _PROBE_BATCHES))
        before = itertools.accumulate(counts.values(), initial=0)
        chosen = {number: counts[number] for number, seen in zip(counts, before, strict=False) if seen < _PROBE_SAMPLES}
        return list(self.batches.read("read batches", chosen, self.target.events)) or self._checked(
            self.checks.usual[-1:]
        )

    @property
    def unquantizable(self) -> dict[str, str]:
        """Why some products have no 8-bit form."""
        if not self.brings_scales:
            return rewrite.reasons_to_keep(self.graph, self._keep)
        bare = (node for node in products(self.graph) if precision_of(node) not in RANGES)
        return {node.name: "the model brings no scales for it" for node in bare}

    @cached_property
    def reasons(self) -> dict[str, str]:
        """Why some products have to keep a higher precision."""
        loud = {name: f"it meets {size:.1e}, and FP16 ends at 6.6e+04" for name, size in self.overflowing.items()}
        named = {node.name for node in self.graph.calls() if self._keep(node)}
        return self.unquantizable | {n: why for n, why in loud.items() if n not in named}

    def lowered(self, fp32: Collection[str] = (), graph: Graph | None = None) -> Graph:
        """In FP16, but for what overflows and the nodes of these names."""
        copy = (graph or self.graph).copy()
        types = self.wider_types | dict.fromkeys(fp32, torch.float32)
        return copy if self.is_half else floats.lower(copy, self._keep, types)

    def checks_for(self, graph: Graph) -> Checks:
        """The source stays the reference, unless the graph is quantised otherwise than it."""
        checks, is_quantized = self.checks, bool(graph.calls(QUANTIZE))
        if not is_quantized and not self.brings_scales and (self.is_half or graph is self.graph):
            return checks
        if is_quantized != self.brings_scales:
            reference = graph if is_quantized else rewrite.without_quantization(self.graph)
            checks = fitting.answered_by(reference, checks, self.target)
        return fitting.with_losses_of(graph, checks, self.target)

    def ranges(self, settings: Mapping[str, Calibration]) -> Ranges:
        """In each format that has settings, by the names of the nodes. A file has them by those of the weights."""
        shared = next(iter(settings.values()))
        if shared.load:
            widths = {key: value(node.args[1]).shape[1] for key, node in self._keyed.items()}
            found = load_ranges(shared.load, widths, list(settings))
        else:
            simulation = Simulation(self.graph, self.target)
            found = {format: self._calibrate(simulation, format, own) for format, own in settings.items()}
        if shared.save:
            save_ranges(shared.save, found)
        return {format: {self._keyed[key].name: r for key, r in own.items()} for format, own in found.items()}

    def _calibrate(self, simulation: Simulation, format: str, settings: Calibration) -> dict[str, Range]:
        keys = {node.name: key for key, node in self._keyed.items()}

        def sweep(title: str, observe: Observe) -> None:
            def show(node: fx.Node, args: Sequence[Any], compute: Callable[[Sequence[Any]], Any]) -> Any:
                if node.name in keys:
                    observe(keys[node.name], args[0])
                return compute(args)

            run, device = simulation.visiting(show), self.target.arrays.device
            with closing(self.batches.read(title, self.batches.calibrating, self.target.events)) as batches:
                for batch in batches:
                    run(placed(batch.tensors, self.graph.signature, device), batch.sizes)

        with same_draws(True):
            return find_ranges(
                sweep, rewrite.column_peaks(self.graph, self._keyed), settings, format, RANGES[format][1]
            )

    def _checked(self, checks: Sequence[Any]) -> list[Batch]:
        return [Batch(None, check.inputs(), check.sizes) for check in checks]
