"""The source model: what is captured, and what every program is checked against."""

from __future__ import annotations

import inspect
import itertools
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kilnrt import torch_private
from kilnrt.core.errors import CaptureError, InputError, blaming_inputs
from kilnrt.core.inputs import Input
from kilnrt.core.signature import Signature
from kilnrt.core.spellings import user_path
from kilnrt.core.structure import Structure
from kilnrt.frontends import factories, pt2
from kilnrt.frontends.arguments import Arguments, parse
from kilnrt.frontends.bounds import require_bounded_module
from kilnrt.frontends.exported import ExportedModule, from_program
from kilnrt.frontends.imported import inputs as file_inputs
from kilnrt.frontends.imported.files import open_model
from kilnrt.frontends.imported.graph import Model
from kilnrt.frontends.imported.module import ImportedModule

_TOKEN_INPUTS = ("_ids", "attention_mask")
_FILES = "an ONNX, Paddle or .pt2 file"


@dataclass
class Source:
    """`state` holds the model's own tensors that it writes to, once a capture has found them."""

    module: nn.Module
    arguments: Arguments
    device: torch.device
    state: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def imported(self) -> Model | None:
        return self.module.model if isinstance(self.module, ImportedModule) else None

    @property
    def name(self) -> str:
        """The model, and what runs it for the reference answers."""
        if isinstance(self.module, ImportedModule):
            return self.module.reference_name
        return f"{type(self.module).__name__} in PyTorch on {self.device}"

    @property
    def format(self) -> str:
        return self.imported.ops.format if self.imported else "torch"

    @property
    def path(self) -> Path | None:
        return self.imported.path if self.imported else None

    @property
    def result_names(self) -> tuple[str, ...] | None:
        """What a model file calls its outputs."""
        model = self.imported
        return None if model is None or model.nest else tuple(model.result_names or model.main.outputs)

    def declared_signature(self) -> Signature:
        """A model file's whole signature, which needs no capture."""
        names, leaf = self.result_names or (), Structure("leaf")
        result = leaf if len(names) == 1 else Structure("tuple", tuple(range(len(names))), (leaf,) * len(names))
        return replace(self.arguments.signature, result=result, result_names=names)

    def key(self, name: str) -> str:
        """The name by which the user knows one of the module's tensors."""
        return self.module.keys[name] if isinstance(self.module, ImportedModule) else name

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point type that most of the model is in."""
        inputs = [getattr(torch, spec.dtype) for spec in self.arguments.signature.inputs]
        return _weight_dtype(self.module) or next((d for d in inputs if d.is_floating_point), torch.float32)

    @property
    def advice(self) -> str:
        """What is known to make this model differ from its own captured graph."""
        if torch.is_autocast_enabled(self.device.type):
            return "A capture does not see the torch.autocast around it: compile outside of it, with precision=."
        if not any(getattr(module, "use_nested_tensor", False) for module in self.module.modules()):
            return ""
        return (
            "nn.TransformerEncoder zeroes padded positions only outside of a capture: pass enable_nested_tensor=False."
        )

    def run(
        self,
        signature: Signature,
        tensors: Sequence[torch.Tensor],
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
        draws_on: torch.device | None = None,
    ) -> list[Any]:
        """What a program of this signature must return for `tensors`. Neither they nor the model change.

        With `dtype` and `device`, the model runs on copies of its weights in that type and place.
        Its random numbers come from the generator of `draws_on`, as those of a program there would.
        """
        own, place = self.dtype, device or self.device

        def moved(tensor: torch.Tensor, on_host: bool = False, copy: bool = False) -> torch.Tensor:
            wanted = dtype if dtype and tensor.dtype == own else tensor.dtype
            return tensor.to("cpu" if on_host else place, wanted, copy=copy)

        specs = signature.inputs + signature.state
        tensors = [moved(tensor, spec.on_host, copy=True) for tensor, spec in zip(tensors, specs, strict=True)]
        replaced = {name: moved(tensor) for name, tensor in _tensors(self.module)} if dtype else {}
        count = len(self.arguments.examples)
        replaced |= dict(zip(self.state, tensors[count:], strict=True))

        def model(*args: Any, **kwargs: Any) -> Any:
            if isinstance(self.module, ImportedModule) and not dtype:
                return self.module.reference(*args, **kwargs)
            return torch.func.functional_call(self.module, replaced, args, kwargs)

        leaves: list[Any] = []
        with torch.no_grad(), _Draws(place, draws_on) if draws_on not in (None, place) else nullcontext():
            signature.result.collect(self.arguments.call(model, tensors[:count]), "result", leaves)
        # Read back by name: the model may have assigned a new tensor to its buffer.
        after = [*tensors[:count], *(replaced[name] for name in self.state)]
        return leaves + [after[position] for position in signature.writes]


class _Draws(torch_private.TorchDispatchMode):
    """Runs the random ops of a model that is on `own` on another device."""

    def __init__(self, own: torch.device, other: Any) -> None:
        super().__init__()
        self._own, self._other = own, other

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags or "attention" in op.name() or "rnn" in op.name():
            return op(*args, **kwargs)
        moved = [item.to(self._other) if isinstance(item, torch.Tensor) else item for item in args]
        names = [argument.name for argument in torch_private.schema(op).arguments]
        drawn = op(*moved, **(kwargs | {"device": self._other} if "device" in names else kwargs))
        if torch_private.schema(op).is_mutable:
            return args[0].copy_(drawn)
        return drawn.to(self._own) if isinstance(drawn, torch.Tensor) else tuple(t.to(self._own) for t in drawn)


def read(model: Any, inputs: Any, kwargs: Mapping[str, Any] | None) -> Source:
    module = open_module(model)
    if isinstance(module, Model):
        return _imported(module, file_inputs.arguments_for(module, inputs, kwargs))
    if isinstance(module, ExportedModule):
        parameters = module.takes
        inputs = module.default_inputs() if inputs is None and not kwargs else inputs
        if isinstance(kwargs, Mapping | None):
            kwargs = {**module.constants_beside(inputs), **(kwargs or {})}
    else:
        parameters = inspect.signature(getattr(module.forward, "dygraph_function", module.forward))
        if inputs is None and not kwargs and isinstance(model, str):
            inputs = factories.default_inputs(module)
    if inputs is None and not kwargs:
        raise InputError("Give example inputs or their shapes, as in kilnrt.compile(model, (x,)) or --shapes.")

    def default_dtype(name: str) -> torch.dtype:
        if isinstance(module, ExportedModule) and isinstance(module.inputs.get(name), Input):
            return module.inputs[name].dtype
        own = _weight_dtype(module) if isinstance(module, nn.Module) else None
        return torch.int64 if name.endswith(_TOKEN_INPUTS) else own or torch.float32

    arguments = parse(parameters, inputs, kwargs, default_dtype)
    if _is_paddle_layer(module):
        return _imported(_front_end("paddle").read_layer(module, arguments), arguments)
    if arguments.signature.reads_values:
        raise InputError("Input(holds=...) is for ONNX and Paddle models. Pass a PyTorch model the number itself.")
    if isinstance(module, ExportedModule):
        with blaming_inputs():
            given = arguments.call(module.operands, arguments.signature.inputs)  # type: ignore[arg-type]
            conditions = module.assumed.conditions(given, arguments.signature)
        arguments.signature = replace(arguments.signature, conditions=conditions)
    device = _device(module, arguments)
    arguments.place(device)
    return Source(module, arguments, device)


def shape_inputs(model: Any) -> list[str]:
    """The names of a model file's inputs that hold a shape."""
    module = (
        open_module(model) if isinstance(model, str | os.PathLike) and not factories.is_factory(str(model)) else model
    )
    return file_inputs.shape_inputs(module) if isinstance(module, Model) else []


def _imported(model: Model, arguments: Arguments) -> Source:
    file_inputs.fix_shape_inputs(model, arguments)
    arguments.place(torch.device("cpu"))
    return Source(ImportedModule(model, arguments), arguments, torch.device("cpu"))


def _is_paddle_layer(model: Any) -> bool:
    return "paddle" in sys.modules and isinstance(model, sys.modules["paddle"].nn.Layer)


def _front_end(format: str) -> Any:
    return import_module(f"kilnrt.frontends.{format}")


def open_module(model: Any) -> Any:
    """An `nn.Module`, a Paddle layer, or the `Model` that a file holds."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return open_module(model.module)
    if isinstance(model, torch.jit.ScriptModule):
        raise CaptureError("TorchScript cannot be captured. Give the nn.Module that it was made from.")
    if isinstance(model, nn.Module):
        require_bounded_module(model)
    if isinstance(model, nn.Module | Model) or _is_paddle_layer(model):
        return model
    if isinstance(model, torch.export.ExportedProgram):
        return from_program(model)
    if isinstance(model, tuple | list) and len(model) == 2 and all(isinstance(p, str | os.PathLike) for p in model):
        return _front_end("paddle").read(*(user_path(path) for path in model))
    if type(model).__name__ == "ModelProto":
        return _front_end("onnx").from_proto(model)
    if not isinstance(model, str | os.PathLike):
        raise CaptureError(
            "The model must be an nn.Module, an ExportedProgram, a Paddle layer, an ONNX model or a path, "
            f"not {model!r:.80}."
        )
    path = user_path(model)
    if isinstance(model, str) and not os.path.exists(path) and factories.is_factory(model):
        return open_module(factories.create(model))
    suffix = path.suffix.lower()
    if suffix not in (".pt2", ".onnx") and _front_end("paddle").claims(path):
        return _front_end("paddle").read(path)
    if not os.path.exists(path):
        raise CaptureError(f"There is no file {model}. A model is {_FILES}, package.module:factory or hf:NAME.")
    if path.is_dir():
        found = ", ".join(sorted(file.name for file in path.glob("*.[oO][nN][nN][xX]")))
        advice = f"Give one of its files: {found:.300}." if found else f"A model is {_FILES}."
        raise CaptureError(f"{model} is a folder that holds no Paddle model. {advice}")
    if suffix == ".pt2":
        return pt2.read(path)
    if suffix == ".py":
        raise CaptureError(f"{model} is Python code. Name what makes the model, as in {path.name}:make.")
    if suffix == ".kiln":
        raise CaptureError(f"{model} is compiled already. To open a .kiln file, use kilnrt.load or `kilnrt run`.")
    if suffix != ".onnx":
        with open_model(path, _FILES).open("rb") as file:
            if file.read(1) != b"\x08":  # The tag of the field that ONNX files begin with.
                raise CaptureError(f"{model} is not {_FILES}.")
    return _front_end("onnx").read(path)


def _tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return list(itertools.chain(module.named_parameters(), module.named_buffers()))


def _weight_dtype(module: nn.Module) -> torch.dtype | None:
    floats = [tensor for tensor in module.parameters() if tensor.is_floating_point()]
    return max(floats, key=torch.numel).dtype if floats else None


def _device(module: nn.Module, arguments: Arguments) -> torch.device:
    devices = {tensor.device for _, tensor in _tensors(module)}
    devices = devices or {example.device for example in arguments.examples if example is not None}
    gpus = devices - {torch.device("cpu")}
    if len(gpus) > 1 or any(device.type != "cuda" for device in gpus):
        listed = ", ".join(sorted(map(str, devices)))
        raise CaptureError(f"The model is on {listed}. Move it to the CPU or to one NVIDIA GPU.")
    return next(iter(gpus), torch.device("cpu"))
