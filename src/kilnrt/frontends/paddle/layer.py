"""A live `paddle.nn.Layer`: Paddle turns it into a program, and the layer itself gives the reference answers."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kilnrt.core.errors import CaptureError, KilnError
from kilnrt.core.structure import Structure, describe
from kilnrt.frontends.arguments import Arguments
from kilnrt.frontends.imported.graph import Model, Node, Runtime
from kilnrt.frontends.paddle.files import read
from kilnrt.frontends.paddle.runtime import Run, import_paddle


def read_layer(layer: Any, arguments: Arguments) -> Model:
    paddle, signature = import_paddle(), arguments.signature
    _refuse_training(layer)
    specs = [
        paddle.static.InputSpec([None if isinstance(s, str) else s for s in spec.shape], spec.dtype, f"input_{index}")
        for index, spec in enumerate(signature.inputs)
    ]
    structures: list[Structure] = []
    with tempfile.TemporaryDirectory() as folder, _restored(layer), warnings.catch_warnings(action="ignore"):
        try:
            paddle.jit.save(_flat(layer, arguments, structures), f"{folder}/layer", [specs])
        except KilnError:
            raise
        except Exception as error:
            raise CaptureError(
                f"Paddle cannot turn {type(layer).__name__} into a program:\n{str(error).strip()[-2000:]}\n"
                "The layer must work with paddle.jit.to_static(full_graph=True) on these inputs."
            ) from error
        model = read(Path(folder, "layer"))
    for node in model.main.walk():
        node.module = node.module.partition(".")[2]
    positions = [int(declared.name.removeprefix("input_")) for declared in model.inputs]
    assert model.runtime is not None
    return replace(
        model,
        inputs=[replace(d, name=signature.inputs[i].name) for d, i in zip(model.inputs, positions, strict=True)],
        name=type(layer).__name__,
        path=None,
        runtime=_Live(model.runtime.name, model.runtime, layer, arguments, positions),
        nest=lambda results: structures[-1].build(iter(results)),
    )


@dataclass
class _Live:
    name: str
    program: Runtime
    layer: Any
    arguments: Arguments
    positions: list[int]

    def load(self) -> Run:
        return self._run

    def describe(self, node: Node, inputs: list[Any]) -> str:
        return self.program.describe(node, inputs)

    def _run(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        paddle, specs = import_paddle(), self.arguments.signature.inputs
        given = dict(zip(self.positions, inputs, strict=True))
        place = next((parameter.place for parameter in self.layer.parameters()), paddle.get_device())
        tensors = [paddle.from_dlpack(given[index].clone()).to(place) for index in range(len(specs))]
        with paddle.no_grad(), _restored(self.layer):
            _, results = _taken_apart(self.arguments.call(self.layer, tensors))
        for index, tensor in enumerate(tensors):
            if not torch.allclose(torch.from_dlpack(tensor.cpu()), given[index], 0, 0, equal_nan=True):
                raise CaptureError(f"The layer writes to its input {specs[index].name!r}. Have it write to a clone.")
        return [torch.from_dlpack(result.detach().cpu()).clone() for result in results]


def _flat(layer: Any, arguments: Arguments, structures: list[Structure]) -> Any:
    """A layer of flat tensors around `layer`. Paddle rewrites the code that it traces, so ours is kept from it."""
    paddle = import_paddle()

    @paddle.jit.not_to_static
    def nested(tensors: Sequence[Any]) -> Any:
        return arguments.call(lambda *args, **kwargs: (args, kwargs), tensors)

    @paddle.jit.not_to_static
    def flat(result: Any) -> list[Any]:
        structure, tensors = _taken_apart(result)
        structures.append(structure)
        return list(map(paddle.assign, tensors))  # Saving drops a last `x + 1`, which it takes for a copy.

    class Flat(paddle.nn.Layer):  # type: ignore[misc,name-defined]
        def forward(self, tensors: list[Any]) -> list[Any]:
            args, kwargs = nested(tensors)
            return flat(self.layer(*args, **kwargs))

    wrapper = Flat()
    wrapper.eval()
    wrapper.layer = layer
    return wrapper


def _taken_apart(result: Any) -> tuple[Structure, list[Any]]:
    paddle = import_paddle()
    named: list[tuple[str, Any]] = []
    structure = describe(result, "result", lambda item: isinstance(item, paddle.Tensor | paddle.pir.Value), named)
    return structure, [tensor for _, tensor in named]


@contextmanager
def _restored(layer: Any) -> Iterator[None]:
    """Tracing replaces the `forward` of every sublayer, and leaves whatever those assigned."""
    saved = [(vars(part), dict(vars(part)), dict(part._buffers)) for part in layer.sublayers(include_self=True)]
    try:
        yield
    finally:
        for attributes, before, buffers in saved:
            attributes.clear()
            attributes.update(before)
            attributes["_buffers"].clear()
            attributes["_buffers"].update(buffers)


def _refuse_training(layer: Any) -> None:
    for name, part in layer.named_sublayers(include_self=True):
        kind, rate = type(part).__name__, getattr(part, "dropout", 0)
        if part.training and ("Dropout" in kind or "BatchNorm" in kind or (isinstance(rate, float) and rate > 0)):
            raise CaptureError(
                f"{name or 'The model'} ({kind}) is in training mode, so its results depend on chance or on the "
                "batch. Call model.eval() before compiling."
            )
