"""An imported model, as a module that can be run and captured like any other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from kilnrt import torch_private
from kilnrt.core import sizes
from kilnrt.core.errors import summary
from kilnrt.frontends.arguments import Arguments
from kilnrt.frontends.imported.catalog import MAX_KNOWN_WEIGHT
from kilnrt.frontends.imported.evaluator import Evaluator
from kilnrt.frontends.imported.graph import Model, Node
from kilnrt.frontends.imported.inputs import trial_inputs
from kilnrt.frontends.imported.steps import Observed, Steps, lacking_error, without_data
from kilnrt.frontends.imported.values import MAX_KNOWN, Known, as_tensors, known_from

_MAX_OBSERVATIONS = 256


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
        if parts.arguments.traced_dims is not None:
            if model.runtime is None and (lacks := parts.lacks()):
                raise lacking_error(model, lacks)
            small = [parts.arguments.traced_dims[dim.name] for dim in parts.arguments.signature.dims if dim.min <= 1]
            evaluator = Evaluator(
                model.ops, Steps(model, parts.observed, parts.lacks()), tracing=True, may_be_one=small
            )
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
        limits = {name: MAX_KNOWN_WEIGHT if name in model.weights else MAX_KNOWN for name in used}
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
            run = model.runtime.load()
            self._try(run)
        except Exception as error:
            reason = str(error) if isinstance(error, NotImplementedError) else summary(error)
            return f"{model.name} in {own}, since {model.runtime.name} cannot serve: {reason:.300}", None
        return f"{model.name} in {model.runtime.name}", run

    def _try(self, run: Callable[..., Any]) -> None:
        """A runtime may load a model that it cannot run. Where the evaluator fails too, the inputs are at fault."""
        inputs = next(trial_inputs(self.model, self.arguments))
        try:
            run(inputs)
        except Exception:
            if self._failure(Evaluator(self.model.ops, Steps(self.model), labelled=False), inputs) is None:
                raise

    def _failure(self, evaluator: Evaluator, inputs: list[torch.Tensor]) -> Exception | None:
        try:
            with torch_private.untraced(), torch.random.fork_rng(devices=[]):
                self.run(evaluator, inputs, {name: tensor for name, (_, tensor) in self.held.items()})
        except Exception as error:
            return error
        return None

    def observed(self, node: Node) -> Observed:
        """How a node behaved on trial inputs: nothing else tells the types and ranks of an opaque op's results."""
        return self._observations[node]

    @cached_property
    def _observations(self) -> dict[Node, Observed]:
        seen: dict[Node, Observed] = defaultdict(list)

        def observe(node: Node, inputs: list[Any], results: tuple[Any, ...]) -> None:
            if len(seen[node]) < _MAX_OBSERVATIONS:
                seen[node].append((without_data(inputs), without_data(results)))

        evaluator = Evaluator(self.model.ops, Steps(self.model, lacks=self.lacks()), labelled=False, observe=observe)
        with torch_private.untraced():
            failures = [self._failure(evaluator, inputs) for inputs in trial_inputs(self.model, self.arguments)]
        if failures[0] and all(failures):
            raise failures[0]
        return seen
