"""From a `.kiln` file that is wholly TensorRT to a model, in a process that has no torch."""

from __future__ import annotations

import os
from functools import cache
from typing import Any

import msgspec
import numpy as np

from kilnrt.artifact import container, tensors
from kilnrt.artifact import manifest as schema
from kilnrt.artifact.manifest import Manifest, StoredCheck, StoredChecks
from kilnrt.compiled.engine_model import EngineModel
from kilnrt.core import tolerances
from kilnrt.core.device import Device
from kilnrt.core.dtypes import largest
from kilnrt.core.errors import VerificationError
from kilnrt.core.events import Events
from kilnrt.core.extras import MissingExtra, install_command
from kilnrt.reports.report import CheckReport, Report
from kilnrt.runtime.constants import ConstantStep, is_constant
from kilnrt.runtime.driver_arrays import DriverArrays
from kilnrt.runtime.engine import EngineStep
from kilnrt.runtime.executor import Executor
from kilnrt.runtime.host import on_host
from kilnrt.runtime.program import Instruction, Program
from kilnrt.runtime.tensorrt_library import find_library

_BUILD_WHOLE = 'compile it with backends=["tensorrt"] and require_full_compilation=True'
_REPEATS = 8  # An engine with a race is right on some runs.


def load(path: str | os.PathLike[str], device: Device, events: Events) -> EngineModel:
    with container.opened(path) as (manifest, reader):
        settings = [reader.json(step.settings) for step in manifest.steps]
        _require_runnable(path, manifest, settings, device)
        assert device.gpu_id is not None
        arrays, signature = DriverArrays(device.gpu_id), manifest.signature

        @cache
        def group(name: str) -> dict[str, np.ndarray]:
            return tensors.decoded(reader.read(name), f"{name} in {path}")

        def placed(member: str, name: str, stays: bool) -> Any:
            return arrays.moved(arrays.from_host(group(member)[name].copy()), to_host=stays)

        checks, answers = msgspec.convert(reader.json(schema.CHECKS), StoredChecks), group(schema.ANSWERS)
        with events.stage("restore"), arrays.made_current():
            instructions = []
            for saved, own in zip(manifest.steps, settings, strict=True):
                step: Any
                if saved.backend == "tensorrt":
                    library = find_library(manifest.options["tensorrt"]["library"])
                    buffers = {key: reader.read(name) for key, name in saved.members.items()}
                    step = EngineStep.restored(library, own, buffers, arrays)
                    step.plan, buffers = None, {}  # The GPU has them now.
                else:
                    names = [record["weight"] for record in own["nodes"] if "weight" in record]
                    step = ConstantStep(
                        own["nodes"], {n: placed(schema.WEIGHTS, n, n in own["on_host"]) for n in names}
                    )
                instructions.append(Instruction(saved.backend, step, saved.inputs, saved.outputs, saved.capturable))
            program = Program(range(len(signature.inputs + signature.state)), instructions, manifest.outputs)
            executor = Executor(program, arrays, manifest.options["cuda_graphs"])
            state = {s.name: placed(schema.STATE, str(i), s.on_host) for i, s in enumerate(signature.state)}
        model = EngineModel(signature, msgspec.convert(manifest.report, Report), state, executor, device, checks.fills)
    with events.stage("verify"):
        _verify(path, model, manifest, checks, answers)
    return model


def _require_runnable(path: object, manifest: Manifest, settings: list[Any], device: Device) -> None:
    with_torch = f"install torch with {install_command('torch')}"
    for step, own in zip(manifest.steps, settings, strict=True):
        if "fallback" in own or not (step.backend == "tensorrt" or is_constant(own)):
            part = "a size that depends on the data" if "fallback" in own else f"a step of the {step.backend} back end"
            raise MissingExtra(f"{path} has {part}, which needs torch. Either {_BUILD_WHOLE}, or {with_torch}")
    if manifest.has_engines:
        find_library(manifest.options["tensorrt"]["library"])  # Its absence is no reason to rebuild.
    if device.gpu_id is None:
        raise MissingExtra(
            f"Without torch, {path} needs an NVIDIA GPU, and none is in use. To run it on the CPU, {with_torch}"
        )
    if reason := manifest.mismatch(device.record()):
        raise MissingExtra(
            f"{path} must be rebuilt, because {reason}, and rebuilding needs torch. "
            f"Either load and save it once on this kind of machine, or {with_torch}"
        )


def _verify(
    path: object, model: EngineModel, manifest: Manifest, checks: StoredChecks, answers: dict[str, np.ndarray]
) -> None:
    """At the usual sizes, launched directly and from a CUDA graph. Engines that have never run get every check."""
    executor, signature = model.executor, model.signature
    if manifest.is_unverified and not checks.checks:
        raise VerificationError(f"{path} was built with no GPU, and holds no checks. Compile the model on a GPU.")
    names, reports = [*signature.result_names, *["a write"] * len(signature.writes)], {}
    for number, check in enumerate(checks.checks):
        is_usual = check.sizes == checks.checks[0].sizes
        label = f"synthetic data (seed {check.seed}) at {signature.sizes_text(check.sizes)}".removesuffix(" at ")
        policies = ["never", "always"] if is_usual else []
        if manifest.is_unverified:
            policies += ["never"] * (1 if number else _REPEATS)
        for policy in policies:
            with executor.capturing(policy):
                results = executor.run(model.drawn(check.sizes, check.seed), check.sizes)
            compared = []
            for index, (name, result) in enumerate(zip(names, results, strict=True)):
                try:
                    compared.append(
                        judged(checks, check, index, answers[f"{number}.{index}"], on_host(result, executor.arrays))
                    )
                except VerificationError as error:
                    raise VerificationError(
                        f"{path} does not give the model's answers here: on {label}, {name} {error}. With torch it "
                        f"would be rebuilt and repaired: {install_command('torch')}"
                    ) from None
            reports[number] = CheckReport(
                label, *max(compared, key=lambda pair: pair[0] / (pair[1] or 1), default=(0, 0))
            )
    if manifest.is_unverified:
        model.report.device, model.report.checks = str(model.device.record()), list(reports.values())


def judged(
    checks: StoredChecks, check: StoredCheck, index: int, wanted: np.ndarray, result: Any
) -> tuple[float, float]:
    """The error of one result and its tolerance. It raises if the result is wrong."""
    found = result if isinstance(result, np.ndarray) else np.asarray(result, wanted.dtype)
    if (found.shape, found.dtype) != (check.shapes[index], wanted.dtype):
        raise VerificationError(f"is {found.dtype}{list(found.shape)}, not {wanted.dtype}{list(check.shapes[index])}")
    found, limit = found.reshape(-1)[:: check.strides[index]], largest(wanted.dtype.name)
    if limit and wanted.itemsize < 4:
        found, wanted = found.astype(np.float32), wanted.astype(np.float32)
    with np.errstate(all="ignore"):
        error = tolerances.distance(np, found, wanted, limit)
    tolerance = tolerances.allowed_error(checks.precision, checks.exact[index], error, lambda: check.errors[index])
    if error > tolerance:
        raise VerificationError(f"is off by {error:.1e}, where {tolerance:.1e} is allowed")
    return error, tolerance
