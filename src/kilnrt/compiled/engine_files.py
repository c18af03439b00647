"""From a plain TensorRT engine's file to a model, or to its description."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

from kilnrt.artifact.engine_file import EngineFile
from kilnrt.compiled.engine_model import EngineModel
from kilnrt.core.device import Device
from kilnrt.core.errors import BuildError
from kilnrt.core.options import DEFAULT_GRAPH_LIMIT
from kilnrt.core.spool import release
from kilnrt.core.synthetic import Fill
from kilnrt.reports.report import PlanReport, Report
from kilnrt.runtime.arrays import Arrays
from kilnrt.runtime.driver_arrays import DriverArrays
from kilnrt.runtime.engine import load_engine
from kilnrt.runtime.executor import Executor
from kilnrt.runtime.plain_engine import PlainEngineStep
from kilnrt.runtime.program import Instruction, Program
from kilnrt.runtime.tensorrt_library import find_library


def load(file: EngineFile, device: Device) -> EngineModel:
    """There is no source to verify it against."""
    library, arrays = find_library(file.flavour), _arrays(device)
    with arrays.made_current():
        library.errors.clear()
        library.trt.init_libnvinfer_plugins(library.logger, "")
        try:
            step = PlainEngineStep(library, load_engine(library, file.plan, device.dla_core), arrays)
        except BuildError as error:
            raise BuildError(f"Cannot run {file.path}, which was built with {file.built_with}: {error}") from None
        release(file.plan.obj)
        signature = step.signature
        count = len(signature.inputs)
        read = tuple(slot for slot, spec in enumerate(signature.inputs) if spec.holds is None)
        written = tuple(range(count, count + len(signature.result_names)))
        program = Program(range(count), [Instruction("tensorrt", step, read, written, True)], written)
        executor = Executor(program, arrays, DEFAULT_GRAPH_LIMIT)
    note = f"A plain engine, built with {file.built_with}. Its results have not been checked against a source."
    report = Report(str(device.record()), "the engine's own", plans=[PlanReport("tensorrt", "chosen")], notes=[note])
    # 0 and 1 are valid as ids and as masks.
    fills = [Fill("normal") if "float" in spec.dtype else Fill("uniform", 0, 2) for spec in signature.inputs]
    return EngineModel(signature, report, {}, executor, device, fills)


def _arrays(device: Device) -> Arrays:
    """A program that has imported torch will call with its tensors, on its streams."""
    assert device.gpu_id is not None
    torch: Any = sys.modules.get("torch")
    if torch and torch.cuda.is_available():
        return import_module("kilnrt.backends.torch_arrays").TorchArrays(device.to_torch())
    return DriverArrays(device.gpu_id)
