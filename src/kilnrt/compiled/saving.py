"""What a `.kiln` file holds, and how it is written and read."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch

from kilnrt.artifact import container, tensors
from kilnrt.artifact import manifest as schema
from kilnrt.artifact.manifest import Manifest, SavedStep, StoredCheck, StoredChecks
from kilnrt.backends.base import Saved, Target
from kilnrt.core.device import Device
from kilnrt.core.options import Options
from kilnrt.core.signature import Signature
from kilnrt.core.spool import release
from kilnrt.ir.nodes import dtype_name
from kilnrt.ir.tensors import to_bytes
from kilnrt.planner.accuracy import Expected
from kilnrt.planner.checks import Check, Checks
from kilnrt.planner.plan import restore_step
from kilnrt.planner.synthetic import generate
from kilnrt.reports.report import Report
from kilnrt.runtime.executor import Executor
from kilnrt.runtime.program import Instruction, Program


@dataclass
class Contents:
    """Everything but the built steps: enough to build and verify the program again on another GPU.

    `memory` is the spool that the weights lie in.
    """

    signature: Signature
    options: Options
    report: Report
    graph: Callable[[], dict[str, Any]]
    weights: dict[str, torch.Tensor]
    state: dict[str, torch.Tensor]
    checks: Checks
    memory: Any = None


def save(destination: container.Destination, contents: Contents, program: Program, device: Device) -> None:
    """One step or tensor is in memory at a time."""
    checks, answers = _store_checks(contents.checks)
    state = {str(index): tensor for index, tensor in enumerate(contents.state.values())}
    with container.created(destination) as writer:
        writer.json(schema.GRAPH, contents.graph())
        writer.json(schema.CHECKS, checks)
        for name, group in ((schema.ANSWERS, answers), (schema.STATE, state), (schema.WEIGHTS, contents.weights)):
            pending = {key: _pending(tensor, contents.memory) for key, tensor in group.items()}
            writer.buffers(name, tensors.encoded(pending))
        release(contents.memory)
        manifest = Manifest(
            format=schema.FORMAT_VERSION,
            versions=schema.installed_versions(),
            device=device.record(),
            signature=contents.signature,
            options=msgspec.to_builtins(_portable(contents.options)),
            steps=tuple(_write_step(writer, *numbered) for numbered in enumerate(program.instructions)),
            outputs=program.outputs,
            report=contents.report.to_dict(),
        )
        writer.json(schema.MANIFEST, msgspec.to_builtins(manifest))


def read(path: str | os.PathLike[str], device: torch.device) -> tuple[Manifest, Contents, dict[str, Any]]:
    """The manifest, the contents, and the steps' settings and buffers by member. What is large lies in a spool."""
    with container.opened(path) as (manifest, reader):
        own = [name for step in manifest.steps for name in step.members.values()]
        memory, members = reader.spooled([schema.GRAPH, schema.WEIGHTS, *own])

        def group(name: str) -> dict[str, torch.Tensor]:
            data = members[name] if name in members else reader.read(name)
            return {key: _tensor(array) for key, array in tensors.decoded(data, f"{name} in {path}").items()}

        signature, state = manifest.signature, group(schema.STATE)
        stored_options = manifest.options | {"cache": True, "tensorrt": manifest.options["tensorrt"] | _NO_PATHS}
        contents = Contents(
            signature,
            msgspec.convert(stored_options, Options),
            msgspec.convert(manifest.report, Report),
            partial(container.parse, members[schema.GRAPH], f"{schema.GRAPH} in {path}"),
            group(schema.WEIGHTS),
            {s.name: state[str(i)].to("cpu" if s.on_host else device) for i, s in enumerate(signature.state)},
            _load_checks(signature, reader.json(schema.CHECKS), group(schema.ANSWERS)),
            memory,
        )
        return manifest, contents, members | {step.settings: reader.json(step.settings) for step in manifest.steps}


def restore_executor(
    manifest: Manifest, members: Mapping[str, Any], weights: Mapping[str, torch.Tensor], target: Target
) -> Executor:
    """The program as it was saved. Nothing is verified."""
    instructions = []
    for step in manifest.steps:
        buffers = {key: members[name] for key, name in step.members.items()}
        restored = restore_step(step.backend, Saved(members[step.settings], buffers, weights.__getitem__), target)
        instructions.append(Instruction(step.backend, restored, step.inputs, step.outputs, step.capturable))
        release(members[schema.GRAPH].obj)
    inputs = range(len(manifest.signature.inputs + manifest.signature.state))
    return Executor(Program(inputs, instructions, manifest.outputs), target.arrays, target.options.cuda_graphs)


# A file neither records this machine's paths nor chooses where its reader writes.
_NO_PATHS: dict[str, Any] = {"timing_cache": None, "dump_dir": None}


def _portable(options: Options) -> Options:
    return replace(options, cache=True, calibration=None, metric=None, tensorrt=replace(options.tensorrt, **_NO_PATHS))


def _write_step(writer: container.Writer, number: int, instruction: Instruction) -> SavedStep:
    settings, buffers = instruction.step.saved()
    names = {key: f"steps/{number}/{key}" for key in buffers}
    writer.json(settings_name := f"steps/{number}.json", settings)
    for key, buffer in buffers.items():
        writer.buffers(names[key], [buffer])
    slots = instruction.inputs, instruction.outputs
    return SavedStep(instruction.backend, *slots, instruction.capturable, settings_name, names)


def _pending(tensor: torch.Tensor, memory: Any) -> tensors.Pending:
    def fetch() -> memoryview:
        release(memory)  # What the tensor before it took.
        return to_bytes(tensor.detach())

    return tensors.Pending(dtype_name(tensor.dtype), tuple(tensor.shape), fetch)


def _tensor(array: np.ndarray) -> torch.Tensor:
    """Through bytes, since torch takes neither BF16 nor FP8 from NumPy."""
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).view(array.shape)


def _store_checks(checks: Checks) -> tuple[Any, dict[str, torch.Tensor]]:
    stored = tuple(
        StoredCheck(
            c.sizes,
            c.seed or 0,
            tuple(e.shape for e in c.expected),
            tuple(e.stride for e in c.expected),
            tuple(c.losses()),
        )
        for c in checks.checks
    )
    values = {f"{i}.{j}": e.values for i, check in enumerate(checks.checks) for j, e in enumerate(check.expected)}
    summary = StoredChecks(
        checks.reference, checks.precision, checks.fills, tuple(checks.exact), checks.draws_random, stored
    )
    return msgspec.to_builtins(summary), values


def _load_checks(signature: Signature, data: Any, values: dict[str, torch.Tensor]) -> Checks:
    stored = msgspec.convert(data, StoredChecks)
    checks = [
        Check(
            check.sizes,
            check.seed,
            partial(generate, signature, stored.fills, check.sizes, check.seed),
            [Expected(shape, values[f"{i}.{j}"], check.strides[j]) for j, shape in enumerate(check.shapes)],
            partial(tuple, check.errors),
        )
        for i, check in enumerate(stored.checks)
    ]
    return Checks(
        signature, stored.reference, stored.precision, stored.fills, stored.exact, checks, stored.draws_random
    )
