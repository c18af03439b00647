"""The result of `kilnrt.compile` and `kilnrt.load`."""

from __future__ import annotations

import os
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from kilnrt.compiled.ahead import to_save
from kilnrt.compiled.saving import Contents, save
from kilnrt.core.device import Device
from kilnrt.core.signature import Sizes
from kilnrt.ir.tensors import placed
from kilnrt.planner.synthetic import generate
from kilnrt.profiler.compiled import profile_program
from kilnrt.profiler.deployed import Deployed
from kilnrt.reports.profile import Profile
from kilnrt.reports.refit import RefitReport
from kilnrt.runtime.executor import Executor
from kilnrt.runtime.libraries import returned
from kilnrt.runtime.model import Model


class CompiledModel(Model):
    """Called as the source was. Its results belong to the caller, and any thread may call it.

    `state` holds the buffers that the model writes to. After `compile` they are the source's own tensors.
    """

    def __init__(self, contents: Contents, executor: Executor, device: Device) -> None:
        super().__init__(contents.signature, contents.report, contents.state, executor, device)
        self._contents = contents
        self._updating = threading.RLock()

    @property
    def contents(self) -> Contents:
        return self._contents

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Where a call's time goes, by the source's layers. With no arguments, the inputs are synthetic."""
        return profile_program(self.deployed(self.signature.bind(args, kwargs) if args or kwargs else None))

    def deployed(self, leaves: list[Any] | None) -> Deployed:
        """One call, as the profiler repeats it. `leaves` are as for `call_flat`."""
        return Deployed(self, self._executor, leaves)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.kiln` file. An existing file is replaced only once the new one is whole."""
        with self._updating, self.paused() if self.state else nullcontext(), on_device(self.device):
            save(path, *to_save(self._contents, self._executor.program, self.device), self.device)

    def refit(self, weights: Any, **settings: Any) -> RefitReport:
        """Take new weights: some or all of a state dict, a safetensors file, or a model of the same structure."""
        from kilnrt.compiled.refitting import refit  # It plans, and planning makes a CompiledModel.

        with self._updating, on_device(self.device):
            return refit(self, weights, **settings)

    def replace(self, contents: Contents, executor: Executor) -> None:
        """Take what a refit made."""
        if executor is not self._executor:
            self._switch_to(executor)
        self._contents, self.report = contents, contents.report

    def as_module(self) -> torch.nn.Module:
        """For a place where torch takes only a module, such as a child of one. It has no parameters."""
        return _Module(self).eval()

    def _synthetic(self, sizes: Sizes) -> list[torch.Tensor]:
        drawn = generate(self.signature, self._contents.checks.fills, sizes, 0)
        return placed(drawn, self.signature, self.device.to_torch())

    def _returned(self, results: list[Any], leaves: list[Any]) -> list[Any]:
        if all(isinstance(leaf, torch.Tensor) for leaf in leaves):
            return results
        return returned(results, leaves, self._arrays)


class _Module(torch.nn.Module):
    def __init__(self, compiled: CompiledModel) -> None:
        super().__init__()
        self.compiled = compiled

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.compiled(*args, **kwargs)


def on_device(device: Device) -> AbstractContextManager[Any]:
    return nullcontext() if device.gpu_id is None else torch.cuda.device(device.gpu_id)
