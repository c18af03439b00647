"""A live `paddle.nn.Layer`: Paddle turns it into a program, and the layer itself gives the reference answers."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kilnrt.core.errors import CaptureError, KilnError
from kilnrt.core.structure import Structure, describe
from kilnrt.frontends.arguments import Arguments
from kilnrt.frontends.attributes import attributes_kept
from kilnrt.frontends.imported.graph import Block, Model, Node, Runtime
from kilnrt.frontends.paddle.executor import import_paddle
from kilnrt.frontends.paddle.files import read
from kilnrt.frontends.paddle.runtime import Run
from kilnrt.runtime.libraries import paddle_copy


def read_layer(layer: Any, arguments: Arguments) -> Model:
    paddle, signature = import_paddle(), arguments.signature
    _refuse_training(layer)
    _refuse_writes(layer, arguments)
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
    structure, main = structures[-1], model.main
    for node in model.main.walk():
        node.module = node.module.partition(".")[2]
    positions = [int(declared.name.removeprefix("input_")) for declared in model.inputs]
    assert model.runtime is not None
    return replace(
        model,
        main=Block(main.inputs, main.nodes, main.outputs[: len(main.outputs) - len(specs)]),
        result_names=None,
        inputs=[replace(d, name=signature.inputs[i].name) for d, i in zip(model.inputs, positions, strict=True)],
        name=type(layer).__name__,
        path=None,
        runtime=_Live(model.runtime.name, model.runtime, layer, arguments, positions, structure),
        nest=lambda results: structure.build(iter(results)),
    )


@dataclass
class _Live:
    name: str
    program: Runtime
    layer: Any
    arguments: Arguments
    positions: list[int]
    structure: Structure

    def load(self) -> Run:
        return self._run

    def describe(self, node: Node, inputs: list[Any]) -> str:
        return self.program.describe(node, inputs)

    def _run(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        given = dict(zip(self.positions, inputs, strict=True))
        tensors = _copies_for(self.layer, [given[index] for index in range(len(given))])
        results: list[Any] = []
        self.structure.collect(_call(self.layer, self.arguments, tensors), "result", results)
        # A size that varies is a number here, but a tensor in the program.
        return [torch.tensor(x) if isinstance(x, int) else torch.from_dlpack(x.detach().cpu()).clone() for x in results]


def _copies_for(layer: Any, tensors: list[torch.Tensor]) -> list[Any]:
    paddle = import_paddle()
    place = next((parameter.place for parameter in layer.parameters()), paddle.get_device())
    return [paddle_copy(tensor.cpu()).to(place) for tensor in tensors]


def _call(layer: Any, arguments: Arguments, tensors: list[Any]) -> Any:
    with import_paddle().no_grad(), _restored(layer):
        return arguments.call(layer, tensors)


def _refuse_writes(layer: Any, arguments: Arguments) -> None:
    """A saved program keeps no write to an input or a buffer, so the caller would silently miss it."""
    signature = arguments.signature
    shapes = [signature.shape_at(spec, signature.corner("opt")) for spec in signature.inputs]
    zeros = [
        torch.zeros(shape, dtype=getattr(torch, s.dtype)) for s, shape in zip(signature.inputs, shapes, strict=True)
    ]
    has_examples = all(example is not None for example in arguments.examples)
    tensors = _copies_for(layer, arguments.examples if has_examples else zeros)  # type: ignore[arg-type]
    watched = {f"input {spec.name!r}": tensor for spec, tensor in zip(signature.inputs, tensors, strict=True)}
    buffers = {f"buffer {name!r}": tensor for name, tensor in layer.named_buffers() if _holds_state(name, tensor)}
    before = {name: (tensor.inplace_version, tensor.clone()) for name, tensor in (watched | buffers).items()}
    with suppress(Exception):  # Zeros may not be valid inputs.
        _call(layer, arguments, tensors)
    written = [name for name, tensor in (watched | buffers).items() if tensor.inplace_version != before[name][0]]
    for name in buffers.keys() & written:
        buffers[name].set_value(before[name][1])
    if written:
        raise CaptureError(f"The layer writes to its {written[0]}. Have it write to a clone, and return that.")


def _holds_state(name: str, buffer: Any) -> bool:
    return buffer._is_initialized() and not name.endswith("_dropout_state")


def _flat(layer: Any, arguments: Arguments, structures: list[Structure]) -> Any:
    """A layer of flat tensors around `layer`. Paddle rewrites the code that it traces, so ours is kept from it."""
    paddle = import_paddle()

    @paddle.jit.not_to_static
    def nested(tensors: Sequence[Any]) -> Any:
        return arguments.call(lambda *args, **kwargs: (args, kwargs), tensors)

    @paddle.jit.not_to_static
    def flat(result: Any, inputs: Sequence[Any]) -> list[Any]:
        """Saving refuses an input that no result needs, and drops a last `x + 1`, which it takes for a copy."""
        named: list[tuple[str, Any]] = []
        structures.append(
            describe(result, "result", lambda item: isinstance(item, paddle.pir.Value | paddle.Tensor), named)
        )
        return [paddle.assign(tensor) for tensor in (*(tensor for _, tensor in named), *inputs)]

    class Flat(paddle.nn.Layer):  # type: ignore[misc,name-defined]
        def forward(self, tensors: list[Any]) -> list[Any]:
            args, kwargs = nested(tensors)
            return flat(self.layer(*args, **kwargs), tensors)

    wrapper = Flat()
    wrapper.eval()
    wrapper.layer = layer
    return wrapper


def _restored(layer: Any) -> AbstractContextManager[None]:
    """Tracing replaces the `forward` of every sublayer, and leaves whatever those assigned."""
    return attributes_kept(layer.sublayers(include_self=True))


def _refuse_training(layer: Any) -> None:
    for name, part in layer.named_sublayers(include_self=True):
        kind, rate = type(part).__name__, getattr(part, "dropout", 0)
        if part.training and ("Dropout" in kind or "BatchNorm" in kind or (isinstance(rate, float) and rate > 0)):
            raise CaptureError(
                f"{name or 'The model'} ({kind}) is in training mode, so its results depend on chance or on the "
                "batch. Call model.eval() before compiling."
            )
