"""Compiles a trained model into the fastest GPU program that still gives its answers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0.dev0"

if TYPE_CHECKING:
    from kilnrt import qat as qat
    from kilnrt.api import build_engine as build_engine
    from kilnrt.api import compare as compare
    from kilnrt.api import compile as compile
    from kilnrt.api import explain as explain
    from kilnrt.backends.tensorrt.plugins import plugin as plugin
    from kilnrt.backends.tensorrt.registry import converter as converter
    from kilnrt.compiled.engine_model import EngineModel as EngineModel
    from kilnrt.compiled.model import CompiledModel as CompiledModel
    from kilnrt.compiled.opening import load as load
    from kilnrt.compiled.profiling import profile as profile
    from kilnrt.compiled.profiling import run_with_nvtx as run_with_nvtx
    from kilnrt.core.calibration import Calibration as Calibration
    from kilnrt.core.device import Device as Device
    from kilnrt.core.errors import KilnError as KilnError
    from kilnrt.core.errors import RefitError as RefitError
    from kilnrt.core.inputs import Dim as Dim
    from kilnrt.core.inputs import Input as Input
    from kilnrt.core.options import TensorRTOptions as TensorRTOptions
    from kilnrt.frontends.onnx import onnx_op as onnx_op
    from kilnrt.frontends.paddle import paddle_op as paddle_op
    from kilnrt.reports.profile import Profile as Profile
    from kilnrt.reports.refit import RefitReport as RefitReport
    from kilnrt.reports.report import Report as Report
    from kilnrt.runtime.device_array import DeviceArray as DeviceArray

# Resolved on first use, so that `import kilnrt` does not import torch.
_HOMES = {
    "build_engine": "api",
    "compare": "api",
    "compile": "api",
    "explain": "api",
    "converter": "backends.tensorrt.registry",
    "plugin": "backends.tensorrt.plugins",
    "onnx_op": "frontends.onnx",
    "paddle_op": "frontends.paddle",
    "load": "compiled.opening",
    "profile": "compiled.profiling",
    "run_with_nvtx": "compiled.profiling",
    "CompiledModel": "compiled.model",
    "EngineModel": "compiled.engine_model",
    "DeviceArray": "runtime.device_array",
    "Calibration": "core.calibration",
    "Device": "core.device",
    "Dim": "core.inputs",
    "Input": "core.inputs",
    "KilnError": "core.errors",
    "Profile": "reports.profile",
    "RefitError": "core.errors",
    "RefitReport": "reports.refit",
    "Report": "reports.report",
    "TensorRTOptions": "core.options",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    from kilnrt.core.extras import needs

    if name != "qat" and name not in _HOMES:
        raise AttributeError(f"module 'kilnrt' has no attribute {name!r}")
    with needs("torch"):
        module = import_module(f"kilnrt.{_HOMES.get(name, name)}")
    return module if name == "qat" else getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "qat"]
