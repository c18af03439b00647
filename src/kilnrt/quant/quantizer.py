"""The steps that quantisation adds to a compilation. Without it, they do nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from kilnrt.backends.base import Target
from kilnrt.backends.pytorch import TorchBackend, TorchStep
from kilnrt.core.calibration import FORMATS, Calibration
from kilnrt.core.errors import KilnError, VerificationError
from kilnrt.core.files import require_writable
from kilnrt.core.options import Options
from kilnrt.frontends.batches import is_batches
from kilnrt.frontends.source import Source
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import is_computed, value
from kilnrt.ir.quantization import QUANTIZE, RANGES
from kilnrt.ir.region import Region
from kilnrt.ir.tensors import placed
from kilnrt.passes.selection import Selector
from kilnrt.planner.accuracy import QUANTIZED, Expected
from kilnrt.planner.checks import Check, Checks, same_draws
from kilnrt.planner.choose import Planner
from kilnrt.planner.plan import Plan
from kilnrt.quant import rewrite
from kilnrt.quant.batches import Batches
from kilnrt.quant.loss import Loss, Run
from kilnrt.quant.raising import raise_quantization
from kilnrt.quant.ranges import Observe, Range, find_ranges
from kilnrt.quant.recording import Recording
from kilnrt.quant.scales import load_ranges, save_ranges
from kilnrt.reports.report import Report


class Quantizer:
    """Its methods are called in the order in which they stand here."""

    def __init__(self, options: Options, inputs: Any, kwargs: Mapping[str, Any] | None) -> None:
        self._options, self._inputs, self._kwargs = options, inputs, kwargs
        self._format = options.precision if options.precision in FORMATS else ""
        given = [name for name in ("calibration", "metric", "tolerance") if getattr(options, name) is not None]
        if given and not self._format:
            raise KilnError(f'{given[0]}= is for precision="int8" or "fp8".')
        if not (options.metric is None or callable(options.metric)):
            raise KilnError(f"metric= takes a function of the outputs and the batch, not {options.metric!r}.")
        self._settings = Calibration.parse(options.calibration, self._format)
        if self._settings.save:
            require_writable(self._settings.save)
        self._recording: Recording | None = None
        self._layers: dict[str, Any] = {}
        self._loss: Loss | None = None

    def recorded(self, data: Any) -> Iterable[Any]:
        if not self._format or not is_batches(data):
            return data
        self._recording = Recording(self._settings.batches)
        return self._recording.passing(data)

    def before_passes(self, graph: Graph, source: Source) -> None:
        if self._format and source.imported:
            raise_quantization(graph, self._format)

    def after_passes(self, graph: Graph, keep: Selector, report: Report) -> None:
        """Chooses the layers, unless the model brings its scales."""
        if brought := sorted({str(node.args[2]) for node in graph.calls(QUANTIZE)}):
            if self._format and brought != [self._format]:
                raise KilnError(f"The model is quantised for {' and '.join(brought)}, not for {self._format}.")
            if self._options.calibration is not None:
                raise KilnError("The model brings its own scales, so it takes no calibration=.")
            rewrite.drop_layouts(graph)
            report.precision = " and ".join(brought)
        elif self._format:
            if self._recording is None and not self._settings.load:
                raise KilnError(
                    f"{self._format} needs data= (--data) to calibrate on: some batches of real inputs. Only saved "
                    "scales, or a model that brings symmetric ones of its own, can do without."
                )
            self._layers = rewrite.layers_of(graph, keep)
            if not self._layers:
                raise KilnError(f"The model has no linear layer or convolution that could run in {self._format}.")
        if self._options.metric and self._recording is None:
            raise KilnError("metric= needs data= to measure on.")

    def apply(self, graph: Graph, source: Source, checks: Checks, target: Target, report: Report) -> None:
        """Quantises the graph, and makes the checks fit it. Until now, the checks hold the source's answers."""
        if not self._layers and not graph.calls(QUANTIZE):
            return
        self._target = target
        calibrates = bool(self._layers) and not self._settings.load
        batches = Batches(self._recording, self._inputs, self._kwargs, source, graph.signature, calibrates)
        if self._format:
            self._loss = Loss(source, checks, batches, self._options, target)
        if self._layers:
            _verify_unquantized(graph, checks, target)
            ranges = self._ranges(graph, batches, target)
            rewrite.quantize_layers(graph, self._layers, ranges, self._format)
            graph.weights.settle(graph.fx.nodes)
            report.notes += [self._summary(ranges, batches), *batches.notes]
        run = _whole(graph, target).run
        if self._loss:
            self._loss.hold(run)  # Before minutes are spent on building.
        answers = partial(_answers, checks, target)
        if self._layers:
            checks.reference = f"the quantised graph of {checks.reference}"
            checks.checks = [replace(c, expected=list(map(Expected.of, answers(run, c)))) for c in checks.checks]
        nudged = _whole(rewrite.nudged(graph), target).run

        def flips(check: Check) -> list[float]:
            """A value near the middle of two steps falls either way, and the layers after it spread that."""
            return [e.error(result) for e, result in zip(check.expected, answers(nudged, check), strict=True)]

        checks.precision = QUANTIZED
        for check in checks.checks:
            check.losses = partial(tuple, flips(check))

    @property
    def is_active(self) -> bool:
        return self._loss is not None

    def choose(self, graph: Graph, checks: Checks, report: Report, started: float) -> tuple[Graph, Checks, Plan]:
        device, events = self._target.device, self._target.events
        plan = Planner(graph, checks, device, self._options, events, report).choose(started)
        with plan.executor.capturing("never"):
            self.confirm(plan.executor.run, report)
        return graph, checks, plan

    def confirm(self, run: Run, report: Report) -> None:
        """Holds the program itself to the tolerance."""
        if self._loss:
            self._loss.report(run, report)

    def _ranges(self, graph: Graph, batches: Batches, target: Target) -> dict[str, Range]:
        settings, layers = self._settings, self._layers
        if settings.load:
            widths = {name: value(node.args[1]).shape[1] for name, node in layers.items()}
            ranges = load_ranges(settings.load, widths, self._format)
        else:
            watcher = _Watcher(graph, layers, target)

            def sweep(name: str, observe: Observe) -> None:
                watcher.observe = observe
                for batch in batches.read(name, batches.calibrating, target.events):
                    with torch.no_grad(), torch.autocast(target.arrays.device.type, enabled=False):
                        watcher.run(*placed(batch.tensors, graph.signature, target.arrays.device), *batch.sizes)

            # FP8's steps grow with the value, so an outlier costs the other channels nothing.
            columns = rewrite.column_peaks(graph, layers) if self._format == "int8" else {}
            with same_draws(True):
                ranges = find_ranges(sweep, columns, settings, self._format, RANGES[self._format][1])
        if settings.save:
            save_ranges(settings.save, ranges, self._format)
        return ranges

    def _summary(self, ranges: Mapping[str, Range], batches: Batches) -> str:
        smoothed = sum(found.smoothing is not None for found in ranges.values())
        calibrated = f"calibrated by {self._settings.method} on {sum(batches.calibrating.values())} samples"
        return (
            f"{len(ranges)} layers are quantised to {self._format}, {smoothed} of them smoothed, with "
            f"{'saved scales' if self._settings.load else f'scales {calibrated}'}. This was not timed against FP16."
        )


class _Watcher(fx.Interpreter):
    """Runs a graph and shows each layer's input to `observe`, without keeping any."""

    observe: Observe

    def __init__(self, graph: Graph, layers: Mapping[str, fx.Node], target: Target) -> None:
        super().__init__(module := _whole(graph, target).module)
        self.extra_traceback = False
        products = (node for node in module.graph.nodes if node.target in rewrite.PRODUCTS)
        copies = dict(zip(graph.calls(*rewrite.PRODUCTS), products, strict=True))
        self._names = {copies[node]: name for name, node in layers.items()}

    def run_node(self, n: Any) -> Any:
        if n in self._names:
            self.observe(self._names[n], self.env[n.args[0]])
        return super().run_node(n)


def _whole(graph: Graph, target: Target) -> TorchStep:
    region = Region(graph, "eager", list(filter(is_computed, graph.fx.nodes)), graph.outputs)
    region.inputs = graph.inputs
    return TorchBackend(compiled=False).build(region, target)


def _answers(checks: Checks, target: Target, run: Run, check: Check) -> list[Any]:
    with same_draws(checks.draws_random):
        return run(placed(check.inputs(), checks.signature, target.arrays.device), check.sizes)


def _verify_unquantized(graph: Graph, checks: Checks, target: Target) -> None:
    """The quantised graph becomes the reference, so a fault of the capture must show now."""
    run = _whole(graph, target).run
    try:
        for check in checks.checks:
            checks.verify(check, run, target.arrays.device)
    except VerificationError as error:
        raise VerificationError(f"Even before quantising, the graph differs from the model: {error}.") from None
