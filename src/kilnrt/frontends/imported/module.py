"""An imported model, as a module that can be run and captured like any other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from kilnrt import torch_private
from kilnrt.core import sizes
from kilnrt.core.errors import summary
from kilnrt.frontends.arguments import Arguments
from kilnrt.frontends.imported.evaluator import Evaluator
from kilnrt.frontends.imported.graph import Model, Node
from kilnrt.frontends.imported.steps import Observed, Steps, lacking_error, without_data
from kilnrt.frontends.imported.values import MAX_KNOWN, Known, as_tensors, known_from

_MAX_KNOWN_WEIGHT = 8  # Enough for the scales of a resize, which files often store as a weight.


class ImportedModule(nn.Module):
    """Torch allows no dot in a tensor's name, so `keys` maps the name of each weight here to that in the file."""

    def __init__(self, model: Model, arguments: Arguments) -> None:
        super().__init__()
        # Export copies and restores a module's attributes, which it cannot do to a closure.
        parts = _Parts(model, arguments)
        self._parts = lambda: parts
        self.keys: dict[str, str] = {}
        for name, (value, tensor) in self._parts().held.items():
            if value in model.weights:
                self.keys[name] = value
            if value in model.weights and tensor.is_floating_point() and tensor.itemsize > 1:
                self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
            else:
                self.register_buffer(name, tensor, persistent=value in model.weights)

    @property
    def model(self) -> Model:
        return self._parts().model

    @property
    def reference_name(self) -> str:
        return self._parts().reference[0]

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """What the format's own runtime answers, or where that cannot run the model, what this module does."""
        parts = self._parts()
        if (run := parts.reference[1]) is None:
            return self(*args, **kwargs)
        return parts.nested(run([tensor.cpu() for tensor in parts.ordered(args, kwargs)]))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        parts = self._parts()
        model, inputs = parts.model, parts.ordered(args, kwargs)
        held = {name: getattr(self, name) for name in parts.held}
        if torch.compiler.is_exporting():
            if model.runtime is None and (lacks := parts.lacks()):
                raise lacking_error(model, lacks)
            evaluator = Evaluator(model.ops, Steps(model, parts.observed, parts.lacks()), tracing=True)
            return parts.nested(as_tensors(parts.run(evaluator, inputs, held, parts.arguments.traced_dims)))
        # The planner runs the model in other types and places, by changing its weights and inputs.
        pairs = [(held[name], tensor) for name, (_, tensor) in parts.held.items()]
        pairs += zip(inputs, model.inputs, strict=True)  # type: ignore[arg-type]
        retype = {own.dtype: given.dtype for given, own in pairs if given.dtype != own.dtype}
        with torch.device(pairs[0][0].device if pairs else "cpu"):
            return parts.nested(as_tensors(parts.run(Evaluator(model.ops, Steps(model), retype=retype), inputs, held)))


class _Parts:
    def __init__(self, model: Model, arguments: Arguments) -> None:
        self.model, self.arguments = model, arguments
        stored = model.constants | model.weights
        used = {name: stored[name] for name in model.main.free if name in stored}
        limits = {name: _MAX_KNOWN_WEIGHT if name in model.weights else MAX_KNOWN for name in used}
        self._known = {name: known_from(tensor) for name, tensor in used.items() if tensor.numel() <= limits[name]}
        held = [pair for pair in used.items() if pair[0] in model.weights or pair[0] not in self._known]
        self.held = {f"w{index}": pair for index, pair in enumerate(held)}

    def ordered(self, args: Any, kwargs: Any) -> list[torch.Tensor]:
        """A call's tensors, in the order of the model's inputs."""
        signature = self.arguments.signature
        given = dict(zip((spec.name for spec in signature.inputs), signature.bind(args, kwargs), strict=True))
        return [given[declared.name] for declared in self.model.inputs]

    def nested(self, results: list[Any]) -> Any:
        return self.model.nest(results) if self.model.nest else results[0] if len(results) == 1 else tuple(results)

    def run(self, evaluator: Evaluator, inputs: list[Any], held: dict[str, Any], dims: Any = None) -> list[Any]:
        scope: dict[str, Any] = dict(self._known)
        for name, (value, _) in self.held.items():
            scope[value] = replace(scope[value], traced=held[name]) if value in scope else held[name]
        if dims is not None:
            specs = {spec.name: spec for spec in self.arguments.signature.inputs}
            for index, declared in enumerate(self.model.inputs):
                if (holds := specs[declared.name].holds) is not None:
                    items = [sizes.evaluate(item, dims) for item in holds]
                    inputs[index] = Known(items, tuple(inputs[index].shape), declared.dtype)
        return evaluator.run(self.model.main, inputs, scope)

    def lacks(self) -> dict[str, list[Node]]:
        found = defaultdict(list)
        for node in self.model.main.walk():
            if lack := self.model.ops.lack(node):
                found[lack].append(node)
        return found

    @cached_property
    def reference(self) -> tuple[str, Callable[..., list[torch.Tensor]] | None]:
        model, own = self.model, "kilnrt's evaluator in PyTorch on cpu"
        if model.runtime is None:
            return f"{model.name} in {own}", None
        try:
            return f"{model.name} in {model.runtime.name}", model.runtime.load()
        except Exception as error:
            return f"{model.name} in {own}, since {model.runtime.name} cannot serve: {summary(error):.300}", None

    def observed(self, node: Node) -> Observed:
        """How a node behaved on trial inputs: nothing else tells the types and ranks of an opaque op's results."""
        return self._observations[node]

    @cached_property
    def _observations(self) -> dict[Node, Observed]:
        seen: dict[Node, Observed] = defaultdict(list)

        def observe(node: Node, inputs: list[Any], results: tuple[Any, ...]) -> None:
            if len(seen[node]) < 16:
                seen[node].append((without_data(inputs), without_data(results)))

        failures, steps = [], Steps(self.model, lacks=self.lacks())
        with torch_private.untraced(), torch.random.fork_rng(devices=[]):
            for inputs in self._trial_inputs():
                try:
                    held = {name: tensor for name, (_, tensor) in self.held.items()}
                    self.run(Evaluator(self.model.ops, steps, labelled=False, observe=observe), inputs, held)
                except Exception as error:
                    failures.append(error)
                else:
                    failures.append(None)  # type: ignore[arg-type]
        if all(failures):
            raise failures[0]
        return seen

    def _trial_inputs(self) -> Iterator[list[torch.Tensor]]:
        """The examples, and data at sizes that tell the dims apart."""
        given, generator = self.arguments, torch.Generator().manual_seed(0)
        signature = given.signature
        apart = tuple(min(dim.min + 2 + index, dim.max) for index, dim in enumerate(signature.dims))
        for trial, point in enumerate([signature.corner("opt"), *[apart] * 3]):
            made = {}
            for spec, example, bounds in zip(signature.inputs, given.examples, given.values, strict=True):
                dtype, shape = getattr(torch, spec.dtype), signature.shape_at(spec, point)
                low, high = bounds or ((-1, 1) if dtype.is_floating_point else (0, 2))
                tensor = torch.rand(shape, generator=generator) * (high - low) + low
                tensor = tensor if dtype.is_floating_point else tensor.floor()
                if spec.holds is not None:
                    tensor = torch.tensor(signature.held_at(spec, point), dtype=dtype).reshape(shape)
                elif example is not None and example.shape == shape and trial < (1 if dtype.is_floating_point else 3):
                    tensor = example
                made[spec.name] = tensor.to("cpu", dtype)
            yield [made[declared.name] for declared in self.model.inputs]
        if given.examples and all(example is not None for example in given.examples):
            made = {spec.name: e.cpu() for spec, e in zip(signature.inputs, given.examples, strict=True)}  # type: ignore[union-attr]
            yield [made[declared.name] for declared in self.model.inputs]
