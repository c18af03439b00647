"""`kilnrt.load`, which imports torch only for a `.kiln` file, and only where it is installed."""

from __future__ import annotations

import os
from contextlib import suppress
from importlib import import_module
from typing import Any

from kilnrt.artifact import engine_file
from kilnrt.compiled import engine_files, without_torch
from kilnrt.core import cuda
from kilnrt.core.device import Device
from kilnrt.core.errors import KilnError
from kilnrt.reports.listeners import Listeners, events_for


def load(
    path: str | os.PathLike[str], *, device: Any = None, on_event: Listeners = None, progress: bool | None = None
) -> Any:
    """Open a `.kiln` file as a `CompiledModel`. On another GPU or TensorRT version, it is rebuilt and verified.

    A plain TensorRT engine gives an `EngineModel`. So does a `.kiln` file that is wholly TensorRT, without torch.
    """
    events = events_for(on_event, progress)
    if engine_file.is_engine(path):
        file, chosen = engine_file.opened(path), _device(device)
        if chosen.gpu_id is None:
            raise KilnError(
                f"{path} is a TensorRT engine, which needs an NVIDIA GPU. `kilnrt doctor` shows what is here."
            )
        return engine_files.load(file, chosen)
    if not _has_torch():
        return without_torch.load(path, _device(device), events)
    from kilnrt.compiled import loading

    return loading.load(path, device, events)


def _has_torch() -> bool:
    with suppress(ImportError):
        return bool(import_module("torch"))
    return False


def _device(given: Any) -> Device:
    """An engine can use a GPU that this build of torch cannot."""
    if given is not None:
        (device := Device(given)).record()
        return device
    device = Device.current()
    return Device(gpu_id=cuda.current_gpu()) if device.gpu_id is None and cuda.gpu_count() else device
