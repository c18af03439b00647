"""The source model: what is captured, and what every program is checked against."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kilnrt.core.errors import CaptureError, InputError
from kilnrt.core.inputs import Input
from kilnrt.core.signature import Signature
from kilnrt.frontends import factories, pt2
from kilnrt.frontends.arguments import Arguments, parse
from kilnrt.frontends.exported import ExportedModule, from_program

_TOKEN_INPUTS = ("_ids", "attention_mask")


@dataclass
class Source:
    """`state` holds the model's own tensors that it writes to, once a capture has found them."""

    module: nn.Module
    arguments: Arguments
    device: torch.device
    name: str
    state: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point type that most of the model is in."""
        inputs = [getattr(torch, spec.dtype) for spec in self.arguments.signature.inputs]
        return _weight_dtype(self.module) or next((d for d in inputs if d.is_floating_point), torch.float32)

    @property
    def advice(self) -> str:
        """What is known to make this model differ from its own captured graph."""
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
    ) -> list[Any]:
        """What a program of this signature must return for `tensors`. Neither they nor the model change.

        With `dtype` and `device`, the model runs on copies of its weights in that type and place.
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
            return torch.func.functional_call(self.module, replaced, args, kwargs)

        leaves: list[Any] = []
        with torch.no_grad():
            signature.result.collect(self.arguments.call(model, tensors[:count]), "result", leaves)
        # Read back by name: the model may have assigned a new tensor to its buffer.
        after = [*tensors[:count], *(replaced[name] for name in self.state)]
        return leaves + [after[position] for position in signature.writes]


def read(model: Any, inputs: Any, kwargs: Mapping[str, Any] | None) -> Source:
    module = _module(model)
    if isinstance(module, ExportedModule):
        parameters = module.takes
        inputs = module.default_inputs() if inputs is None and not kwargs else inputs
    else:
        parameters = inspect.signature(module.forward)
        if inputs is None and not kwargs and isinstance(model, str):
            inputs = factories.default_inputs(module)
    if inputs is None and not kwargs:
        raise InputError("Give example inputs or their shapes, as in kilnrt.compile(model, (x,)) or --shapes.")

    def default_dtype(name: str) -> torch.dtype:
        if isinstance(module, ExportedModule) and isinstance(module.inputs.get(name), Input):
            return module.inputs[name].dtype
        return torch.int64 if name.endswith(_TOKEN_INPUTS) else _weight_dtype(module) or torch.float32

    arguments = parse(parameters, inputs, kwargs, default_dtype)
    device = _device(module, arguments)
    arguments.place(device)
    return Source(module, arguments, device, f"{type(module).__name__} in PyTorch on {device}")


def _module(model: Any) -> nn.Module:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _module(model.module)
    if isinstance(model, torch.jit.ScriptModule):
        raise CaptureError("TorchScript cannot be captured. Give the nn.Module that it was made from.")
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, torch.export.ExportedProgram):
        return from_program(model)
    if not isinstance(model, str | os.PathLike):
        raise CaptureError(f"The model must be an nn.Module, an ExportedProgram or a path, not {model!r:.80}.")
    path = Path(model).expanduser()
    if isinstance(model, str) and not os.path.exists(path) and factories.is_factory(model):
        return _module(factories.create(model))
    if not os.path.exists(path):
        raise CaptureError(f"There is no file {model}. A model is a .pt2 file, package.module:factory or hf:NAME.")
    if path.suffix.lower() != ".pt2":
        raise CaptureError(
            f"{model} is not a .pt2 file, the one kind of model file that kilnrt reads so far. "
            "Write one with torch.export.save. To open a .kiln file, use kilnrt.load or `kilnrt run`."
        )
    return pt2.read(path)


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
