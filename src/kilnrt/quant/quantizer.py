"""The steps that quantisation and "auto" add to a compilation. Without them, they do nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from kilnrt.backends.base import Target
from kilnrt.core.calibration import AUTO, CALIBRATED, FORMATS, Calibration
from kilnrt.core.errors import KilnError
from kilnrt.core.files import require_writable
from kilnrt.core.options import Options
from kilnrt.core.spellings import user_path
from kilnrt.core.store import digest_file
from kilnrt.frontends.batches import is_batches
from kilnrt.frontends.source import Source
from kilnrt.ir.graph import Graph
from kilnrt.ir.quantization import QUANTIZE
from kilnrt.passes.selection import Selector
from kilnrt.planner.checks import Checks
from kilnrt.planner.plan import Plan
from kilnrt.quant import fitting, floats, rewrite
from kilnrt.quant.batches import Batches
from kilnrt.quant.loss import Loss
from kilnrt.quant.model import Model
from kilnrt.quant.raising import raise_quantization
from kilnrt.quant.recording import Recording
from kilnrt.quant.scales import Ranges
from kilnrt.quant.search import Search
from kilnrt.quant.simulation import whole
from kilnrt.quant.trials import Trial, Trials, name_of
from kilnrt.reports.report import Report
from kilnrt.runtime.executor import Executor

_FP8_SINCE = (8, 9)


class Quantizer:
    """Its methods are called in the order in which they stand here."""

    _model: Model
    _loss: Loss

    def __init__(self, options: Options, inputs: Any, kwargs: Mapping[str, Any] | None) -> None:
        self._options, self._inputs, self._kwargs = options, inputs, kwargs
        self._precision = options.precision if options.precision in CALIBRATED else ""
        given = [name for name in ("calibration", "metric", "tolerance") if getattr(options, name) is not None]
        if given and not self._precision:
            raise KilnError(f'{given[0]}= is for precision="int8", "fp8" or "auto".')
        if not (options.metric is None or callable(options.metric)):
            raise KilnError(f"metric= takes a function of the outputs and the batch, not {options.metric!r}.")
        self._settings = Calibration.parse(options.calibration, self._precision)
        if self._settings.save:
            require_writable(self._settings.save)
        self._recording: Recording | None = None
        self._keep = Selector()

    @property
    def is_active(self) -> bool:
        return bool(self._precision)

    def recorded(self, data: Any) -> Iterable[Any]:
        if not self._precision or not is_batches(data):
            return data
        self._recording = Recording(self._settings.batches)
        return self._recording.passing(data)

    def before_passes(self, graph: Graph, source: Source) -> None:
        for format in FORMATS if source.imported else ():
            if self._precision in (format, AUTO):
                raise_quantization(graph, format)

    def after_passes(self, graph: Graph, keep: Selector, report: Report) -> None:
        self._keep, precision = keep, self._precision
        if brought := sorted({str(node.args[2]) for node in graph.calls(QUANTIZE)}):
            if precision in FORMATS and brought != [precision]:
                raise KilnError(f"The model is quantised for {' and '.join(brought)}, not for {precision}.")
            if self._options.calibration is not None:
                raise KilnError("The model brings its own scales, so it takes no calibration=.")
            rewrite.drop_layouts(graph)
            report.precision = AUTO if precision == AUTO else " and ".join(brought)
        elif precision and self._recording is None and not self._settings.load:
            raise KilnError(
                f"{precision} needs data= (--data) to calibrate on: some batches of real inputs. Only saved "
                "scales, or a model that brings symmetric ones of its own, can do without."
            )
        elif precision in FORMATS and not rewrite.layers_of(graph, keep):
            raise KilnError(f"The model has no linear layer or convolution that could run in {precision}.")
        if self._options.metric and self._recording is None:
            raise KilnError("metric= needs data= to measure on.")

    def apply(self, graph: Graph, source: Source, checks: Checks, target: Target, report: Report) -> None:
        """Puts a forced format into the graph, and makes the checks fit it. Until now, they are the source's."""
        brings_scales, searches = bool(graph.calls(QUANTIZE)), self._precision == AUTO
        if not self._precision:
            if brings_scales:
                vars(checks).update(vars(fitting.with_losses_of(graph, checks, target)))
            return
        calibrates = not brings_scales and not self._settings.load
        batches = Batches(self._recording, self._inputs, self._kwargs, source, graph.signature, calibrates, searches)
        if searches and batches.measuring.keys() & batches.calibrating:
            raise KilnError('"auto" needs at least two batches of data=: to calibrate on, and to measure the loss on.')
        report.notes += batches.notes
        self._loss = Loss(source, checks, batches, target)
        self._model = Model(graph.copy(), source.dtype, replace(checks), batches, self._keep, target)
        if not brings_scales:
            fitting.verify_graph(graph, checks, target)
        if not searches:
            self._force(graph, report)
            vars(checks).update(vars(self._model.checks_for(graph)))

    def choose(self, graph: Graph, checks: Checks, report: Report, started: float) -> tuple[Graph, Checks, Plan]:
        """Plans the graph, or for "auto" several that are made from it."""
        model = self._model
        target = Target(model.target.device, self._options, model.target.events)
        trials = Trials(model.checks, self._loss, target, report, started)
        if self._precision == AUTO:
            search = Search(model, self._loss, trials)
            best = search.best(self._ranges)
            trials.keep(best, search.reasons, search.errors)
            report.precision = f"{AUTO} ({best.row.name})"
        else:
            best = trials.build(graph, checks)
            if best.loss:
                self._loss.require(best.loss, self._precision)
            trials.notes.append(self._compared(best, trials))
            forced = dict.fromkeys((node.name for node in graph.calls()), "precision= asks for it")
            trials.keep(best, forced | (model.reasons if self._lowers else model.unquantizable), {})
        return best.graph, best.checks, best.plan

    def grounds(self) -> Iterator[Any]:
        """What `choose` goes by besides the graph, for the cache's key."""
        settings, batches, loss = self._settings, self._model.batches, self._loss
        yield self._options.metric, loss.tolerance, self._options.calibration is None
        yield replace(settings, save=None, load=None), settings.load and digest_file(user_path(settings.load))
        yield from (batch.tensors for batch in loss.examples if not (batches.calibrating or batches.measuring))
        yield from map(self._recording.__getitem__, range(len(self._recording))) if self._recording else ()

    def recalled(self, graph: Callable[[], Graph], checks: Checks, executor: Executor) -> Checks:
        """In place of `choose`, for a program that it chose before. Raises if that loses too much now."""
        if self._loss.is_measurable:
            with executor.capturing("never"):
                self._loss.require(self._loss.measure(executor.run), self._precision)
        if self._precision == AUTO and self._settings.save:
            self._ranges()
        return self._model.checks_for(graph()) if self._precision == AUTO else checks

    @property
    def _lowers(self) -> bool:
        """Whether what stays in floating point goes to FP16. A CPU would gain nothing by it."""
        return self._model.target.device.type != "cpu" and not self._model.is_half

    def _force(self, graph: Graph, report: Report) -> None:
        model, format = self._model, self._precision
        ranges = {} if model.brings_scales else self._ranges()[format]
        if self._lowers:
            floats.lower(graph, self._keep, model.wider_types)
        if ranges:
            rewrite.quantize_layers(graph, {name: (format, found) for name, found in ranges.items()})
            smoothed = sum(found.smoothing is not None for found in ranges.values())
            calibrated = f"calibrated by {self._settings.method} on {sum(model.batches.calibrating.values())} samples"
            scales = "saved scales" if self._settings.load else f"scales {calibrated}"
            report.notes.insert(
                0, f"{len(ranges)} layers are quantised to {format}, {smoothed} of them smoothed, with {scales}."
            )
        if self._loss.is_measurable:  # Before minutes are spent on building.
            self._loss.require(self._loss.measure(whole(graph, model.target).run), format)

    def _ranges(self) -> Ranges:
        if self._precision != AUTO:
            return self._model.ranges({self._precision: self._settings})
        settings = {format: self._settings.for_format(format) for format in FORMATS}
        if self._options.calibration is None:
            settings["int8"] = Calibration("mse")
        if (self._model.target.device.record().compute_capability or _FP8_SINCE) < _FP8_SINCE:
            del settings["fp8"]
        return self._model.ranges(settings)

    def _compared(self, forced: Trial, trials: Trials) -> str:
        """A forced format against the same graph without it, in words."""
        model, format = self._model, self._precision
        graph = rewrite.without_quantization(model.graph) if model.brings_scales else model.graph
        graph = model.lowered(graph=graph) if self._lowers else graph
        if trials.is_out_of_time:
            return f"time_budget left no time to compare {format} with floating point."
        if not (plain := trials.attempt(graph, model.checks_for(graph))):
            return f"{format} was not compared with floating point, in which no plan works."
        speedup, times = (
            trials.speedup(forced, plain),
            f"{forced.row.latency_ms:.3g} ms against {plain.row.latency_ms:.3g}",
        )
        if speedup >= 1:
            return f"{format} is {speedup:.2f} times as fast as floating point ({name_of(graph)}): {times}."
        plain.row.outcome = "faster"
        return (
            f"{format} is slower than floating point ({name_of(graph)}), and takes {1 / speedup:.2f} times as long: "
            f'{times}. precision="auto" keeps it only where it gains.'
        )
