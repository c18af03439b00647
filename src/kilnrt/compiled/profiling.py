"""The profiler's public functions, which take a model whether it is compiled or not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from kilnrt.compiled.compiling import usable_device
from kilnrt.compiled.engine_model import EngineModel
from kilnrt.compiled.model import CompiledModel
from kilnrt.core.device import Device
from kilnrt.core.errors import KilnError
from kilnrt.core.options import Options
from kilnrt.frontends import source as sources
from kilnrt.profiler.compiled import mark_program, profile_program
from kilnrt.profiler.uncompiled import mark_source, profile_source
from kilnrt.reports.profile import Profile
from kilnrt.runtime.model import Model


def profile(model: Any, inputs: Any = None, *, kwargs: Mapping[str, Any] | None = None, device: Any = None) -> Profile:
    """Where a model's time goes, by its own layers. `model` and `inputs` are as for `compile`.

    A module runs where it is, and a model file on the current GPU. With another `device`, a copy runs there.
    """
    if isinstance(model, EngineModel):
        return model.profile_flat(_leaves(model, inputs, kwargs, device))
    if isinstance(model, CompiledModel):
        return profile_program(model.deployed(_leaves(model, inputs, kwargs, device)))
    return profile_source(*_source(model, inputs, kwargs, device))


def run_with_nvtx(
    model: Any, inputs: Any = None, *, kwargs: Mapping[str, Any] | None = None, device: Any = None, calls: int = 3
) -> None:
    """Run a model for Nsight, with an NVTX range around each module or, if it is compiled, each kernel."""
    if isinstance(model, CompiledModel):
        mark_program(model.deployed(_leaves(model, inputs, kwargs, device)), calls)
    else:
        mark_source(*_source(model, inputs, kwargs, device), calls)


def _source(model: Any, inputs: Any, kwargs: Mapping[str, Any] | None, device: Any) -> tuple[sources.Source, Device]:
    chosen = None if device is None else usable_device(device, Options())
    source = sources.read(model, inputs, kwargs)
    stays = isinstance(model, nn.Module) or source.device.type != "cpu"
    return source, chosen or (Device(source.device) if stays else Device.current())


def _leaves(model: Model, inputs: Any, kwargs: Mapping[str, Any] | None, device: Any) -> list[Any] | None:
    if device is not None and Device(device).to_torch() != model.device.to_torch():
        raise KilnError(f"The model was compiled for {model.device}, so it cannot be profiled on {device}.")
    args = () if inputs is None or isinstance(inputs, Mapping) else inputs
    keywords = {**(inputs if isinstance(inputs, Mapping) else {}), **(kwargs or {})}
    args = args if isinstance(args, tuple | list) else (args,)
    return model.signature.bind(args, keywords) if args or keywords else None
