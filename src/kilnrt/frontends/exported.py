"""A graph that was exported earlier, as a module that can be run and captured like any other."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind

from kilnrt import torch_private
from kilnrt.core import limits
from kilnrt.core.errors import CaptureError
from kilnrt.core.inputs import Dim, Input
from kilnrt.frontends.assumptions import UNBOUNDED, Assumptions
from kilnrt.ir.nodes import SYMBOLIC, apply, op_name, value
from kilnrt.ir.origins import read_origins
from kilnrt.ir.serialize import to_module


class ExportedModule(nn.Module):
    """`root` holds the tensors that `graph` names. `inputs` describes each argument as it was exported."""

    def __init__(self, root: nn.Module, graph: fx.Graph, inputs: dict[str, Any], assumed: Assumptions) -> None:
        super().__init__()
        self.root, self.graph, self.inputs, self.assumed = root, graph, inputs, assumed
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.takes = inspect.Signature([inspect.Parameter(name, kind) for name in inputs])

    def default_inputs(self) -> dict[str, Any]:
        for name, given in self.inputs.items():
            if isinstance(given, Input) and any(isinstance(s, Dim) and s.max == UNBOUNDED for s in given.shape):
                raise CaptureError(
                    f"The input {name!r} was exported with no largest size. Give its range with kilnrt.Input, "
                    "or with --min-shapes, --opt-shapes and --max-shapes."
                )
        return self.inputs

    def constants_beside(self, inputs: Any) -> dict[str, Any]:
        """The Python arguments that `inputs` leaves out."""
        count = len(inputs) if isinstance(inputs, tuple | list) else int(inputs is not None)
        given = inputs if isinstance(inputs, Mapping) else list(self.inputs)[:count]
        plain = bool | int | float | str | None
        return {name: held for name, held in self.inputs.items() if isinstance(held, plain) and name not in given}

    def operands(self, *args: Any, **kwargs: Any) -> Any:
        """One for each of the graph's placeholders."""
        return self.graph.process_inputs(*self.takes.bind(*args, **kwargs).args)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Interprets the graph, and labels each op with its origin for a capture that is under way."""
        results = dict(zip(self.graph.find_nodes(op="placeholder"), self.operands(*args, **kwargs), strict=True))
        for node in self.graph.nodes:
            if node.op == "get_attr":
                body = node.meta.get("body")
                results[node] = to_module(body, {}) if body else operator.attrgetter(node.target)(self.root)
            elif node.op == "call_function":
                with torch_private.annotated(
                    origins=node.meta.get("origins") or read_origins(op_name(node), node.meta)
                ):
                    results[node] = apply(node, results.__getitem__)
        return self.graph.process_outputs(fx.map_arg(self.graph.output_node().args[0], results.__getitem__))


def from_program(program: torch.export.ExportedProgram) -> ExportedModule:
    limits.NODES.require(len(program.graph.nodes), "The exported program", CaptureError)
    module = program.module(check_guards=False)
    ranges = {
        str(symbol): (int(bounds.lower), int(bounds.upper) if bounds.upper.is_Integer else None)
        for symbol, bounds in program.range_constraints.items()
        if bounds.lower.is_Integer
    }
    fakes = [value(node) for node in module.graph.find_nodes(op="placeholder")]
    given = [spec.arg.name for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT]
    assumed = Assumptions(dict(zip(given, map(_operand, fakes), strict=True)), ranges, torch_private.guards_of(program))

    def describe(name: str, fake: Any, example: Any) -> Any:
        if not isinstance(fake, torch.Tensor):
            return example
        hints = [size if isinstance(size, int) else torch_private.size_hint(size) for size in fake.shape]
        return Input(assumed.shape(name, hints), fake.dtype, example=None if example is fake else example)

    examples = torch_private.tree_leaves(program.example_inputs) if program.example_inputs else fakes
    args, kwargs = program.call_spec.in_spec.unflatten(list(map(describe, given, fakes, examples)))
    names = inspect.signature(module.forward).parameters
    return ExportedModule(module, module.graph, dict(zip(names, [*args, *kwargs.values()], strict=True)), assumed)


def _operand(fake: Any) -> Any:
    if isinstance(fake, torch.Tensor):
        return [size if isinstance(size, int) else sympy.srepr(torch_private.sympy_expr(size)) for size in fake.shape]
    return ... if isinstance(fake, SYMBOLIC) else fake
