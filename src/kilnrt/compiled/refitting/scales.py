"""Finds the quantisation scales that new weights leave stale, and calibrates them again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from kilnrt.backends.base import Target
from kilnrt.compiled.refitting.answers import Interpreter, Lookup
from kilnrt.compiled.refitting.deriving import Recipes, Values
from kilnrt.compiled.refitting.given import listed
from kilnrt.compiled.saving import Contents
from kilnrt.core.calibration import Calibration
from kilnrt.core.errors import InputError, RefitError
from kilnrt.core.signature import Signature
from kilnrt.frontends.batches import is_batches
from kilnrt.ir.nodes import apply, descendants, is_weight
from kilnrt.ir.quantization import QUANTIZE, RANGES
from kilnrt.ir.tensors import placed
from kilnrt.quant.batches import Batches
from kilnrt.quant.loss import Loss
from kilnrt.quant.ranges import Observe, find_ranges
from kilnrt.quant.recording import Recording
from kilnrt.quant.rewrite import step_of


@dataclass
class _Unquantized:
    """Stands for the source: the graph without its rounding."""

    graph: Interpreter
    weights: Values
    state: dict[str, torch.Tensor]

    def run(self, signature: Signature, tensors: list[torch.Tensor], **_: Any) -> list[Any]:
        sizes = signature.resolve(
            ((t.shape, s.dtype) for t, s in zip(tensors, signature.inputs + signature.state, strict=True)), tensors
        )
        return self.graph.run(self.weights, placed(tensors, signature, self.graph.device), sizes, _unrounded)


def stale_scales(graph: Interpreter, recipes: Recipes, values: Values) -> list[Any]:
    """The quantising ops whose operand changes while their calibrated scale does not.

    A scale that the model brings cannot be calibrated here, so it must be among the new tensors.
    """
    ops: list[Any] = graph.calls(QUANTIZE)
    folded: list[Any] = list(recipes.graph.find_nodes(op="call_function", target=QUANTIZE))
    if not ops and not folded:
        return []
    differing = set(filter(values.differs, values.new))
    moved = descendants(graph.graph.nodes, lambda node: is_weight(node) and node.target in differing)
    stale = [op for op in ops if op.args[0] in moved and is_weight(op.args[1]) and op.args[1].target not in values.new]
    brought = [scale for op in stale if (scale := recipes.nodes[op.args[1].target]).meta.get("source", True)]
    for op in folded:
        results = {recipes.names[node] for node in descendants(recipes.graph.nodes, {op}.__contains__)}
        if op.args[0] in recipes.changed and op.args[1] not in recipes.changed and results & differing:
            brought.append(op.args[1])
    if brought:
        names = listed(recipes.keys(brought))
        raise RefitError(
            "The model brings its own quantisation scales, which the new weights leave stale. "
            + (f"Give {names} too." if names else "Compile it with the new weights.")
        )
    return stale


def recalibrate(
    stale: list[Any],
    graph: Interpreter,
    recipes: Recipes,
    values: Values,
    contents: Contents,
    data: Any,
    target: Target,
) -> tuple[Values, str]:
    """The weights with new scales, and in words what those lose. Raises if that is over the tolerance."""
    if data is None:
        raise RefitError(
            f"The new weights leave {len(stale)} quantisation scales stale. Give data= (--data) to calibrate them on."
        )
    options, signature = target.options, contents.signature
    settings = Calibration.parse(options.calibration, options.precision or "")
    source: Any = _Unquantized(graph, recipes.derive(values.old, _unrounded), contents.state)
    batches = _batches(data, settings, signature, source)

    def sweep(watched: Mapping[fx.Node, str], name: str, observe: Observe) -> None:
        def watching(node: Any, lookup: Lookup) -> Any:
            if node in watched:
                observe(watched[node], lookup(node.args[0]))
            return _unrounded(node, lookup)

        for batch in batches.read(name, batches.calibrating, target.events):
            graph.run(source.weights, placed(batch.tensors, signature, graph.device), batch.sizes, watching)

    for format in dict.fromkeys(op.args[2] for op in stale):
        watched = {op: op.args[1].target for op in stale if op.args[2] == format}
        ranges = find_ranges(partial(sweep, watched), {}, settings.for_format(format), format, RANGES[format][1])
        for name, found in ranges.items():
            recipes.replace_constant(name, step_of(found.limit, format).to(values[name]).expand_as(values[name]))
    values = recipes.derive(values.old)
    loss, precision = Loss(source, contents.checks, batches, target), contents.report.precision
    measured = loss.measure(partial(graph.run, values))
    loss.require(measured, precision)
    return values, f"{loss.in_words(measured, precision)}."


def _batches(data: Any, settings: Calibration, signature: Signature, source: Any) -> Batches:
    if not is_batches(data):
        raise InputError(f"data= takes batches, such as a DataLoader or a list, not a {type(data).__name__}.")
    recording = Recording(settings.batches)
    for _ in recording.passing(data):
        if recording.is_partial:
            break
    if not recording:
        raise InputError("data= yields no batches. An iterator that has been read once is empty.")
    is_named = isinstance(recording[0], Mapping) and not signature.arguments.keys().isdisjoint(recording[0])
    form = dict.fromkeys(signature.arguments) if is_named else (None,) * len(signature.arguments)
    return Batches(recording, form, None, source, signature, True)


def _unrounded(node: Any, lookup: Lookup) -> Any:
    return lookup(node.args[0]) if node.target is QUANTIZE else apply(node, lookup)
