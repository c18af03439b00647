"""A graph that was exported earlier, as a module that can be run and captured like any other."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn

from kilnrt import torch_private
from kilnrt.core import limits
from kilnrt.core.errors import CaptureError, InputError
from kilnrt.core.inputs import Dim, Input
from kilnrt.ir.nodes import SYMBOLIC, apply, op_name, value
from kilnrt.ir.origins import read_origins
from kilnrt.ir.serialize import to_module

_UNBOUNDED = 2**31 - 1


class ExportedModule(nn.Module):
    """`root` holds the tensors that `graph` names. `inputs` describes each argument as it was exported.

    `fixed` has the name and value of each Python argument that the graph has built in, by its place among the inputs.
    """

    def __init__(self, root: nn.Module, graph: fx.Graph, inputs: dict[str, Any], fixed: dict[int, Any]) -> None:
        super().__init__()
        self.root, self.graph, self.inputs, self.fixed = root, graph, inputs, fixed
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.takes = inspect.Signature([inspect.Parameter(name, kind) for name in inputs])

    def default_inputs(self) -> dict[str, Any]:
        for name, given in self.inputs.items():
            if isinstance(given, Input) and any(isinstance(s, Dim) and s.max == _UNBOUNDED for s in given.shape):
                raise CaptureError(
                    f"The input {name!r} was exported with no largest size. Give its range with kilnrt.Input, "
                    "or with --min-shapes, --opt-shapes and --max-shapes."
                )
        return self.inputs

    def constants_beside(self, inputs: Any) -> dict[str, Any]:
        """The Python arguments that `inputs` leaves out."""
        count = len(inputs) if isinstance(inputs, tuple | list) else int(inputs is not None)
        given = inputs if isinstance(inputs, Mapping) else list(self.inputs)[:count]
        return {name: held for name, held in self.fixed.values() if name in self.inputs and name not in given}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Interprets the graph, and labels each op with its origin for a capture that is under way."""
        operands = self.graph.process_inputs(*self.takes.bind(*args, **kwargs).args)
        for position, (name, held) in self.fixed.items():
            if isinstance(given := operands[position], torch.Tensor) or (given != held and repr(given) != repr(held)):
                raise InputError(f"The program was exported with {name}={held!r}. Export it again for another value.")
        results = dict(zip(self.graph.find_nodes(op="placeholder"), operands, strict=True))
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


def exported_dim(name: str, low: int, hint: int, high: int | None) -> Dim:
    """Export reports a lower bound of 2 where it means "any size"."""
    return Dim(name, min=1 if low <= 2 else low, opt=max(hint, 1), max=high or _UNBOUNDED)


def from_program(program: torch.export.ExportedProgram) -> ExportedModule:
    limits.NODES.require(len(program.graph.nodes), "The exported program", CaptureError)
    module = program.module(check_guards=False)

    def describe(fake: Any, example: Any) -> Any:
        if not isinstance(fake, torch.Tensor):
            return example
        shape = [size if isinstance(size, int) else dim(size) for size in fake.shape]
        return Input(shape, fake.dtype, example=example)

    def dim(size: torch.SymInt) -> Dim:
        symbol = torch_private.sympy_expr(size)
        bounds = program.range_constraints[symbol]
        high = int(bounds.upper) if bounds.upper.is_Integer else None
        return exported_dim(str(symbol), int(bounds.lower), torch_private.size_hint(size), high)

    placeholders = module.graph.find_nodes(op="placeholder")
    fakes = list(map(value, placeholders))
    varying = (torch.Tensor, *SYMBOLIC)
    fixed = {at: (n.target, value(n)) for at, n in enumerate(placeholders) if not isinstance(value(n), varying)}
    examples = torch_private.tree_leaves(program.example_inputs) if program.example_inputs else fakes
    real = [
        None if example is fake and torch.is_tensor(fake) else example
        for fake, example in zip(fakes, examples, strict=True)
    ]
    args, kwargs = program.call_spec.in_spec.unflatten(list(map(describe, fakes, real)))
    names = inspect.signature(module.forward).parameters
    return ExportedModule(module, module.graph, dict(zip(names, [*args, *kwargs.values()], strict=True)), fixed)
