"""A model whose layers quantise their inputs and weights, with scales that training can move."""

from __future__ import annotations

import copy
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from kilnrt.core.calibration import Calibration
from kilnrt.core.errors import KilnError
from kilnrt.ir.quantization import QUANTIZE, RANGES, smallest_scale
from kilnrt.quant.ranges import Observe, find_ranges


class LearnedScale(nn.Module):
    """The scale is `calibrated * exp(gain)`: it stays positive, and weight decay pulls it back to the calibration."""

    calibrated: Tensor

    def __init__(self, limit: Tensor, largest: int, format: str) -> None:
        super().__init__()
        self.largest, self.format = largest, format
        self.register_buffer("calibrated", limit.detach().float() / largest)
        self.gain = nn.Parameter(torch.zeros_like(self.calibrated))

    def forward(self, x: Tensor) -> Tensor:
        scale = (self.calibrated * self.gain.exp()).to(x.dtype).clamp(min=smallest_scale(x.dtype))
        if self.largest < RANGES[self.format][1]:
            x = x.clamp(scale * (-self.largest - 1), scale * self.largest)
        return QUANTIZE(x, scale, self.format)

    def extra_repr(self) -> str:
        return self.format


def with_learned_scales(
    source: nn.Module,
    run: Callable[[nn.Module, str], None],
    settings: Calibration,
    format: str,
    largest: int,
    exclude: tuple[str, ...],
) -> nn.Module:
    """A copy of `source`. `run` takes a model once through the data, under a name for its bar."""
    model = copy.deepcopy(source)
    modules = dict(model.named_modules())
    if any(isinstance(module, LearnedScale) for module in modules.values()):
        raise KilnError("The model is prepared already.")
    for pattern in exclude:
        if not any(_names(pattern, name) for name in modules):
            raise KilnError(f"exclude names {pattern!r}, which is no module of the model.")
    layers: dict[str, Any] = {
        name: module
        for name, module in modules.items()
        if _gains(module) and not any(_names(pattern, name) for pattern in exclude)
    }

    def sweep(title: str, observe: Observe) -> None:
        hooks = [layer.register_forward_pre_hook(partial(_show, observe, name)) for name, layer in layers.items()]
        with torch.no_grad():
            run(model, title)
        for hook in hooks:
            hook.remove()

    modes = {module: module.training for module in modules.values()}
    model.eval()
    ranges = find_ranges(sweep, {}, settings, format, largest)
    for module, mode in modes.items():
        module.training = mode
    if not ranges:
        raise KilnError(f"The data reaches no nn.Linear or convolution of the model that could run in {format}.")
    for name, found in ranges.items():
        layer = layers[name]
        peaks = layer.weight.abs().amax(tuple(range(1, layer.weight.ndim)), keepdim=True)
        parametrize.register_parametrization(layer, "weight", LearnedScale(peaks, largest, format))
        layer.input_scale = LearnedScale(found.limit.where(found.limit > 0, 1), largest, format)
        layer.register_forward_pre_hook(_quantize_input)
    return model


def _names(pattern: str, path: str) -> bool:
    return fnmatchcase(path, pattern) or path.startswith(f"{pattern}.")


def _gains(module: nn.Module) -> bool:
    is_convolution = isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)
    return isinstance(module, nn.Linear) or (is_convolution and not 1 < module.groups == module.in_channels)  # type: ignore[operator]


def _show(observe: Observe, name: str, layer: nn.Module, args: tuple[Any, ...]) -> None:
    if args:
        observe(name, args[0])


def _quantize_input(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (layer.input_scale(args[0]), *args[1:])
