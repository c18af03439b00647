"""What a `.kiln` file holds, and how it is written and read."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import msgspec
import safetensors.torch
import torch

import kilnrt
from kilnrt.artifact import container
from kilnrt.artifact.manifest import FORMAT_VERSION, Manifest, SavedStep
from kilnrt.core.device import Device
from kilnrt.core.errors import FileError
from kilnrt.core.options import Options
from kilnrt.core.signature import Signature
from kilnrt.planner.accuracy import Expected
from kilnrt.planner.checks import Check, Checks
from kilnrt.planner.synthetic import Fill, generate
from kilnrt.reports.report import Report
from kilnrt.runtime.program import Program

# Weights are written in parts of about this size, which bounds the memory that saving takes.
_SHARD_BYTES = 128 << 20


@dataclass
class Contents:
    """Everything but the built steps: enough to build and verify the program again on another GPU."""

    signature: Signature
    options: Options
    report: Report
    graph: Callable[[], dict[str, Any]]
    weights: dict[str, torch.Tensor]
    state: dict[str, torch.Tensor]
    checks: Checks


@dataclass(frozen=True)
class _StoredCheck:
    sizes: tuple[int, ...]
    seed: int
    shapes: tuple[tuple[int, ...], ...]
    strides: tuple[int, ...]
    errors: tuple[float, ...]


@dataclass(frozen=True)
class _StoredChecks:
    reference: str
    precision: str
    fills: tuple[Fill, ...]
    exact: tuple[bool, ...]
    draws_random: bool
    checks: tuple[_StoredCheck, ...]


def installed_versions() -> dict[str, str]:
    versions = {"kilnrt": kilnrt.__version__, "torch": str(torch.__version__)}
    for package in ("tensorrt", "tensorrt_rtx"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
    return versions


def save(path: str | os.PathLike[str], contents: Contents, program: Program, device: Device) -> None:
    members: dict[str, Any] = {"graph.json": contents.graph()}
    steps = []
    for number, instruction in enumerate(program.instructions):
        settings, buffers = instruction.step.saved()
        names = {key: f"steps/{number}.{key}" for key in buffers}
        members |= {names[key]: buffer for key, buffer in buffers.items()}
        slots = instruction.inputs, instruction.outputs
        steps.append(SavedStep(instruction.backend, *slots, instruction.capturable, settings, names))
    members["checks.json"], expected = _store_checks(contents.checks)
    state = {
        str(index): tensor.to("cpu", copy=True).contiguous() for index, tensor in enumerate(contents.state.values())
    }
    shards = {f"weights/{number}.safetensors": shard for number, shard in enumerate(_shards(contents.weights))}
    manifest = Manifest(
        format=FORMAT_VERSION,
        versions=installed_versions(),
        device=device.record(),
        signature=contents.signature,
        options=msgspec.to_builtins(_portable(contents.options)),
        steps=tuple(steps),
        outputs=program.outputs,
        weight_files=tuple(shards),
        report=contents.report.to_dict(),
    )

    def all_members() -> Iterator[tuple[str, Any]]:
        yield from members.items()
        for name, tensors in ({"checks.safetensors": expected, "state.safetensors": state} | shards).items():
            yield name, safetensors.torch.save(tensors)

    container.write(path, manifest, all_members())


def read(path: str | os.PathLike[str], device: torch.device) -> tuple[Manifest, Contents, dict[str, bytes]]:
    """The manifest, the contents, and the steps' buffers by member."""
    with container.opened(path) as (manifest, reader):

        def tensors(name: str) -> dict[str, torch.Tensor]:
            try:
                return safetensors.torch.load(reader.read(name))
            except safetensors.SafetensorError as error:
                raise FileError(f"{path} is damaged: {name}: {error}") from error

        signature, graph, state = manifest.signature, reader.json("graph.json"), tensors("state.safetensors")
        stored_options = manifest.options | {"cache": True, "tensorrt": manifest.options["tensorrt"] | _NO_PATHS}
        contents = Contents(
            signature,
            msgspec.convert(stored_options, Options),
            msgspec.convert(manifest.report, Report),
            lambda: graph,
            {name: tensor for file in manifest.weight_files for name, tensor in tensors(file).items()},
            {
                s.name: state[str(i)].to("cpu" if s.on_host else device, copy=True)
                for i, s in enumerate(signature.state)
            },
            _load_checks(signature, reader.json("checks.json"), tensors("checks.safetensors")),
        )
        return (manifest, contents, {name: reader.read(name) for s in manifest.steps for name in s.members.values()})


# A file neither records this machine's paths nor chooses where its reader writes.
_NO_PATHS: dict[str, Any] = {"timing_cache": None, "dump_dir": None}


def _portable(options: Options) -> Options:
    return replace(options, cache=True, calibration=None, metric=None, tensorrt=replace(options.tensorrt, **_NO_PATHS))


def _shards(weights: dict[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    shards: list[dict[str, torch.Tensor]] = []
    room = 0
    for name, tensor in weights.items():
        if room <= 0:
            shards.append({})
            room = _SHARD_BYTES
        shards[-1][name] = tensor
        room -= tensor.nbytes
    return shards


def _store_checks(checks: Checks) -> tuple[Any, dict[str, torch.Tensor]]:
    stored = tuple(
        _StoredCheck(
            c.sizes,
            c.seed or 0,
            tuple(e.shape for e in c.expected),
            tuple(e.stride for e in c.expected),
            tuple(c.losses()),
        )
        for c in checks.checks
    )
    values = {f"{i}.{j}": e.values for i, check in enumerate(checks.checks) for j, e in enumerate(check.expected)}
    summary = _StoredChecks(
        checks.reference, checks.precision, checks.fills, tuple(checks.exact), checks.draws_random, stored
    )
    return msgspec.to_builtins(summary), values


def _load_checks(signature: Signature, data: Any, values: dict[str, torch.Tensor]) -> Checks:
    stored = msgspec.convert(data, _StoredChecks)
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
