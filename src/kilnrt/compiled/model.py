"""The result of `kilnrt.compile` and `kilnrt.load`."""

from __future__ import annotations

import math
import operator
import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from kilnrt.compiled.saving import Contents, save
from kilnrt.core.device import Device
from kilnrt.core.errors import InputError
from kilnrt.core.signature import Signature, Sizes
from kilnrt.ir.nodes import dtype_name
from kilnrt.ir.symbolic import points
from kilnrt.ir.tensors import placed, to_numpy, to_tensor
from kilnrt.planner.synthetic import generate
from kilnrt.profiler.compiled import profile_program
from kilnrt.profiler.deployed import Deployed
from kilnrt.reports.profile import Profile
from kilnrt.reports.report import Report
from kilnrt.runtime.executor import Executor
from kilnrt.torch_private import current_gpu, is_capturing

_MAX_KNOWN_CALLS = 4096
_traits = operator.attrgetter("shape", "dtype", "device", "requires_grad")


class CompiledModel:
    """Called as the source was. Its results belong to the caller, and any thread may call it.

    `state` holds the buffers that the model writes to. After `compile` they are the source's own tensors.
    """

    def __init__(self, contents: Contents, executor: Executor, device: Device) -> None:
        self._contents, self._executor = contents, executor
        self.device = device
        self.signature: Signature = contents.signature
        self.report: Report = contents.report
        self.state: dict[str, torch.Tensor] = contents.state
        self._torch_device = device.to_torch()
        self._known_calls: dict[Any, Sizes] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.signature.result.build(iter(self.call_flat(self.signature.bind(args, kwargs))))

    def call_flat(self, leaves: list[Any]) -> list[Any]:
        """Takes one tensor for each of `signature.inputs`, and returns one for each of its `result_names`."""
        key: Any
        try:
            key = tuple(map(_traits, leaves))
            sizes = self._known_calls.get(key)
        except (AttributeError, TypeError):  # Another library's array.
            key = sizes = None
        return self._convert_and_run(leaves, key) if sizes is None else self._run(leaves, sizes)

    def synthetic_inputs(self, sizes: Sizes) -> list[torch.Tensor]:
        """Valid inputs for `call_flat`, on the device, with the dims at `sizes`."""
        return self._synthetic(sizes)[: len(self.signature.inputs)]

    @property
    def captured_sizes(self) -> list[dict[str, int]]:
        """The sizes that have a CUDA graph."""
        captured = {sizes for replayer in self._executor.replayers for sizes in replayer.graphs}
        return list(map(self.signature.named, sorted(captured)))

    def warmup(self, *sizes: Mapping[str, int]) -> None:
        """Capture CUDA graphs now, for each mapping from dims' names to sizes. No call captures afterwards.

        With no argument it takes every size if they all fit the limit, else the smallest, usual and largest.
        """
        signature, limit = self.signature, self._contents.options.cuda_graphs
        if not sizes and math.prod(dim.max - dim.min + 1 for dim in signature.dims) <= limit:
            wanted = [tuple(point.values()) for point in points(signature.dims)]
            wanted = [values for values in wanted if signature.broken_condition(values) is None]
        else:
            wanted = list(map(self._sizes_from, sizes)) or list(map(signature.corner, ("opt", "min", "max")))
        captured = {tuple(named.values()) for named in self.captured_sizes}
        if sizes and limit and len(captured.union(wanted)) > limit:
            raise InputError(
                f"That makes {len(captured.union(wanted))} CUDA graphs, and the limit is {limit}. "
                "Raise it with cuda_graphs=N."
            )
        for values in wanted:
            inputs = self._synthetic(values)
            for policy in ("never", "always"):
                with self._executor.capturing(policy, afterwards="never"):
                    self._run(inputs, values)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Where a call's time goes, by the source's layers. With no arguments, the inputs are synthetic."""
        return profile_program(self.deployed(self.signature.bind(args, kwargs) if args or kwargs else None))

    def deployed(self, leaves: list[Any] | None) -> Deployed:
        """One call, as the profiler repeats it. `leaves` are as for `call_flat`."""
        return Deployed(self, self._executor, leaves)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.kiln` file. An existing file is replaced only once the new one is whole."""
        with on_device(self.device):
            save(path, self._contents, self._executor.program, self.device)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{s.name}: {s.dtype}{self.signature.shape_text(s)}" for s in self.signature.inputs)
        return f"<CompiledModel ({inputs}) on {self.device}, plan {self.report.plan}>"

    def _run(self, tensors: list[torch.Tensor], sizes: Sizes) -> list[Any]:
        gpu_id = self.device.gpu_id
        if gpu_id is not None and gpu_id != current_gpu():
            with on_device(self.device):
                return self._run(tensors, sizes)
        if gpu_id is not None and is_capturing():
            return self._executor.run_in_callers_capture(tensors, sizes)
        return self._executor.run(tensors, sizes)

    def _convert_and_run(self, leaves: list[Any], key: Any) -> list[Any]:
        """Checks a call, and remembers one that needs nothing done to its inputs or results."""
        signature = self.signature
        given = [to_tensor(leaf, spec.name) for leaf, spec in zip(leaves, signature.inputs, strict=True)]
        on_host = bool(given) and all(tensor.device.type == "cpu" for tensor in given)
        given += self.state.values()
        sizes = signature.resolve(((tensor.shape, dtype_name(tensor.dtype)) for tensor in given), given)
        self._refuse_aliased_writes(leaves, given)
        moved = placed(given, signature, self._torch_device)
        results = self._run(moved, sizes)
        count = len(signature.result_names)
        for position, update in zip(signature.writes, results[count:], strict=True):
            given[position].copy_(update)
        results = results[:count]
        if leaves and all(isinstance(leaf, np.ndarray) for leaf in leaves):
            return [to_numpy(item) if isinstance(item, torch.Tensor) else item for item in results]
        if on_host and signature.source_on_cpu and self.device.type != "cpu":
            results = [item.cpu() if isinstance(item, torch.Tensor) else item for item in results]
        paddle: Any = sys.modules.get("paddle")
        if leaves and all(isinstance(leaf, getattr(paddle, "Tensor", ())) for leaf in leaves):
            return [paddle.from_dlpack(item) if isinstance(item, torch.Tensor) else item for item in results]
        as_is = all(new is old for new, old in zip(moved, given, strict=True)) and not signature.writes
        as_is = as_is and not signature.reads_values and not (on_host and self.device.type != "cpu")
        if as_is and all(isinstance(leaf, torch.Tensor) and not leaf.requires_grad for leaf in leaves):
            if len(self._known_calls) >= _MAX_KNOWN_CALLS:
                self._known_calls.clear()
            self._known_calls[key] = sizes
        return results

    def _synthetic(self, sizes: Sizes) -> list[torch.Tensor]:
        return placed(
            generate(self.signature, self._contents.checks.fills, sizes, 0), self.signature, self._torch_device
        )

    def _refuse_aliased_writes(self, leaves: list[Any], given: list[torch.Tensor]) -> None:
        """The graph reads each input as it was before the call, so a write must not show through another."""
        specs = self.signature.inputs + self.signature.state
        for position in self.signature.writes:
            written, name = given[position], specs[position].name
            is_numpy = position < len(leaves) and isinstance(leaves[position], np.ndarray)
            if is_numpy and written.numel() and written.data_ptr() != leaves[position].ctypes.data:
                raise InputError(f"The model writes to {name!r}, so it must be a plain, writable array.")
            for other, tensor in enumerate(given):
                if other != position and _overlap(written, tensor):
                    raise InputError(f"The model writes to {name!r}, which shares memory with {specs[other].name!r}.")

    def _sizes_from(self, named: Mapping[str, int]) -> Sizes:
        dims = {dim.name: dim for dim in self.signature.dims}
        for name, size in named.items():
            if name not in dims or not dims[name].min <= size <= dims[name].max:
                ranges = ", ".join(f"{d.name}={d.min}..{d.max}" for d in dims.values()) or "none"
                raise InputError(f"Cannot warm up {name}={size}. The model's dims are: {ranges}.")
        return self.signature.checked(tuple(named.get(name, dim.opt) for name, dim in dims.items()))


def on_device(device: Device) -> AbstractContextManager[Any]:
    return nullcontext() if device.gpu_id is None else torch.cuda.device(device.gpu_id)


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def end(tensor: torch.Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    return bool(a.numel() and b.numel()) and a.data_ptr() < end(b) and b.data_ptr() < end(a)
