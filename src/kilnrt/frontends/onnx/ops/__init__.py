"""ONNX's ops, as functions that call PyTorch. Parameters for attributes have ONNX's names and defaults."""

import pkgutil
from importlib import import_module

from kilnrt.frontends.imported.table import OpTable

OPS = OpTable("onnx")
op = OPS.register

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
