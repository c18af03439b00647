"""A compiled model against its source, result by result and layer by layer."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.base import Target
from kilnrt.compiled.model import CompiledModel, on_device
from kilnrt.compiled.reducing import write_minimal
from kilnrt.compiled.saving import Contents
from kilnrt.core.errors import InputError, KilnError, blaming_inputs, summary
from kilnrt.core.events import Events
from kilnrt.core.files import require_writable
from kilnrt.core.signature import Sizes
from kilnrt.core.spellings import user_path
from kilnrt.core.tolerances import allowed_error
from kilnrt.frontends import source as sources
from kilnrt.frontends.capture import capture
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import ancestors, aten, dtype_name, is_computed, is_op, is_tensor, op_name, producer
from kilnrt.ir.origins import origins, where
from kilnrt.ir.serialize import decode_graph
from kilnrt.ir.tensors import placed
from kilnrt.passes.canonical import canonicalize
from kilnrt.planner.accuracy import Expected
from kilnrt.planner.checks import Checks, same_draws
from kilnrt.planner.parsed import is_opaque
from kilnrt.planner.plan import build_plan, split
from kilnrt.reports.divergence import Difference, Divergence

Values = dict[Node, torch.Tensor]

_VIEWS = (aten.reshape.default, aten.permute.default, aten.slice.Tensor, aten.expand.default)


def compare(
    model: Any,
    fast: CompiledModel,
    inputs: Any,
    kwargs: Mapping[str, Any] | None,
    minimal: str | os.PathLike[str] | None,
    events: Events,
) -> Divergence:
    """An engine shows no value from inside it, so the layers come from the program's graph, run in PyTorch.

    If the graph is right where the program is not, they come from a new build that stores every value.
    """
    contents, signature, device = fast.contents, fast.signature, fast.device.to_torch()
    if minimal is not None:
        _require_new(user_path(minimal))
    if inputs is None and not kwargs:
        inputs, kwargs = as_arguments(fast, fast.synthetic_inputs(signature.corner("opt")))
    source = sources.read(model, inputs, kwargs)
    examples = source.arguments.examples
    if any(example is None for example in examples) or len(examples) != len(signature.inputs):
        raise InputError(f"compare needs a tensor for each of: {', '.join(spec.name for spec in signature.inputs)}.")
    own_inputs = source.arguments.call(lambda *given, **named: signature.bind(given, named), examples)  # type: ignore[arg-type]
    tensors = [*own_inputs, *fast.state.values()]
    sizes = signature.resolve(((tensor.shape, dtype_name(tensor.dtype)) for tensor in tensors), tensors)
    target = Target(fast.device, replace(contents.options, cuda_graphs=0), events, deadline=0)
    data, checks = placed(tensors, signature, device), contents.checks
    graph = decode_graph(contents.graph(), signature, dict(contents.weights), device)
    with on_device(fast.device), events.stage("compare"):
        original = None if is_opaque(graph) else _captured(source)
        given: list[Any] = [*examples, *fast.state.values()]
        if original and (len(original.outputs), len(original.inputs)) != (len(graph.outputs), len(graph.inputs)):
            raise KilnError("The model has other results or buffers than the one that was compiled.")
        declared = original.signature if original else source.declared_signature()
        with blaming_inputs(), same_draws(checks.draws_random):
            wanted = source.run(declared, given, draws_on=device if checks.draws_random else None)
        with blaming_inputs("The compiled model"), same_draws(checks.draws_random):
            got = fast.executor.run(data, sizes)
        misshapen = [
            f"The compiled model's {name} {mismatch}."
            for name, right, result in zip(checks.names, wanted, got, strict=True)
            if (mismatch := Expected.of(right).mismatch(result))
        ]
        results = _differences(contents, wanted, got)
        found = Divergence(source.name, results, "the compiled graph, run in PyTorch", [], None)
        found.notes += misshapen + [note for note in fast.report.notes if note.startswith("Rebuilt")]
        if original is None:
            found.notes.append("TensorRT's parser read this model, so no layer can be matched.")
            return found
        _, truth = _trace(original, "eager", placed(given, original.signature, device), (), target, checks)
        answers, values = _trace(graph, "eager", data, sizes, target, checks)
        plan = fast.report.plan or "eager"
        if not found.matches and plan != "parser" and not any(d.parts for d in _differences(contents, wanted, answers)):
            found.layers_from = f"the plan {plan}, built again with every value stored"
            _, values = _trace(graph, plan, data, sizes, target, checks)
        culprit = _match_layers(found, values, truth)
    if not found.matches and culprit is None and not misshapen:
        found.notes.append("No layer differs by itself: the fault is in a fusion, or rounding has added up.")
    if minimal is not None and not found.matches:
        known = dict(zip(original.inputs, given, strict=True)) | truth
        options = replace(contents.options, backends=tuple(plan.replace("parser", "tensorrt").split("+")))
        found.notes.append(write_minimal(user_path(minimal), original, culprit, known, fast.device, options, events))
    return found


def as_arguments(fast: CompiledModel, tensors: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The positional and keyword arguments that hold one tensor for each of the signature's inputs."""
    signature, leaves = fast.signature, iter(tensors)
    try:
        named = {name: structure.build(leaves) for name, structure in signature.arguments.items()}
    except KeyError as error:
        raise InputError(f"The model takes {error}, which a file cannot hold. Pass inputs to kilnrt.compare.") from None
    positional = []
    for name in signature.parameters:
        if name not in named:
            break
        positional.append(named.pop(name))
    return positional, named


def _require_new(path: Path) -> None:
    """The second file's name is ours, so it must not land on one of the user's."""
    if path.suffix.lower() != ".pt2":
        raise KilnError(f"The minimal model is a .pt2 file, which {path} is not.")
    for file in (path, path.with_suffix(".npz")):
        if file.exists():
            raise KilnError(f"{file} exists. Give the minimal model a new name.")
        require_writable(file)


def _captured(source: sources.Source) -> Graph:
    """With no pass but the one that only respells."""
    graph = capture(source)
    canonicalize(graph)
    graph.prune()
    return graph


def _trace(
    graph: Graph, plan: str, inputs: list[Any], sizes: Sizes, target: Target, checks: Checks
) -> tuple[Any, Values]:
    """The results, and the value of every layer."""
    outputs = graph.outputs
    count = len(outputs)
    layers = [node for node in graph.calls() if is_computed(node) and is_tensor(node)]
    graph.fx.output_node().args = ((*outputs, *layers),)
    own = Target(target.device, target.options, target.events, target.deadline)  # Two graphs name their weights alike.
    try:
        with same_draws(checks.draws_random):
            results = build_plan(split(graph, plan, target.options), own).executor.run(inputs, sizes)
    except Exception as error:
        raise KilnError(f"The layers cannot be run one by one: {summary(error)}") from error
    graph.fx.output_node().args = (tuple(outputs),)
    return results[:count], dict(zip(layers, results[count:], strict=True))


def _differences(contents: Contents, wanted: list[Any], results: list[Any]) -> list[Difference]:
    """A result may lose a few times what it lost when the program was verified."""
    checks = contents.checks
    rows = []
    for index, (name, right, result) in enumerate(zip(checks.names, wanted, results, strict=True)):
        loss = max((check.losses()[index] for check in checks.checks), default=0.0)
        tolerance = allowed_error(checks.precision, checks.exact[index], math.inf, partial(float, loss))
        expected = Expected.of(right)
        error = math.inf if expected.mismatch(result) else expected.error(result)
        rows.append(Difference(name, "", error, tolerance))
    return rows


def _match_layers(found: Divergence, values: Values, truth: Values) -> Node | None:
    """Fills in the layers, and returns the source's node at which they first part.

    A line of the model can run many times, and a node can stand for several of the source's. So each is compared
    with all those of its origins and shape, and the nearest counts.
    """
    by_origin = defaultdict(list)
    for node, tensor in truth.items():
        for origin in origins(node):
            by_origin[origin, tensor.shape].append(node)
    tolerance = max((result.tolerance for result in found.results), default=0.0)
    rows: dict[Node, tuple[Difference, Node]] = {}
    for node, tensor in values.items():
        twins = {twin for origin in origins(node) for twin in by_origin[origin, tensor.shape]}
        if is_op(node, *_VIEWS):  # Rewrites add views, whose values the source never has.
            twins = {twin for twin in twins if twin.target is node.target}
        errors = {twin: Expected.of(truth[twin]).error(tensor.to(truth[twin].dtype)) for twin in sorted(twins)}
        if errors:
            nearest = min(errors, key=errors.__getitem__)
            rows[node] = Difference(where(node), op_name(producer(node)), errors[nearest], tolerance), nearest
    # A rewritten node can differ from its namesake without harm. The nodes after it then agree again.
    results = [] if found.matches or not rows else next(iter(rows)).graph.output_node().all_input_nodes
    reaching = set(ancestors(results, stop=lambda node: node in rows and not rows[node][0].parts))
    kept = [pair for node, pair in rows.items() if node in reaching or not pair[0].parts]
    found.layers = [row for row, _ in kept]
    found.first = next((number for number, row in enumerate(found.layers) if row.parts), None)
    return None if found.first is None else kept[found.first][1]
