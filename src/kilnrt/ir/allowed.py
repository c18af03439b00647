"""The ops that a graph read from a file may call. A name is looked up, never imported or evaluated."""

from __future__ import annotations

import math
import operator
import re
from functools import cache
from typing import Any

import torch

from kilnrt.core import sizes
from kilnrt.core.errors import FileError
from kilnrt.torch_private import HigherOrderOperator, OpOverload, has_kernel, schema

_OPERATORS = "getitem add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_"
_FUNCTIONS: dict[str, Any] = {
    "size": sizes.evaluate,
    "round": round,
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    **{name: getattr(torch, name) for name in ("sym_max", "sym_min", "sym_float", "sym_int", "sym_not", "sym_sum")},
}
_HIGHER_ORDER = (
    "cond", "while_loop", "auto_functionalized", "auto_functionalized_v2",
    "wrap_with_set_grad_enabled", "wrap_with_autocast",
)  # fmt: skip
# torch's own namespaces besides aten and prims. Some of their ops reach files, sockets or raw memory.
_TORCH_NAMESPACES = re.compile(
    r"_(c10d|dtensor|inductor|quantized|test).*|c10d.*|mkl.*|quantiz.*|cuda|debugprims|export|fsdp|image"
    r"|inductor|onednn|onnx.*|prepacked|prim|profiler|rngprims|sparse|static_runtime|streams|symm_mem"
)


@cache
def name_of(target: Any) -> str:
    """The name under which a file holds an op. Raises for one that no file may hold."""
    if isinstance(target, HigherOrderOperator):
        name = f"higher_order.{target.name()}"
    else:
        name = next((name for name, function in _FUNCTIONS.items() if function is target), str(target))
    lookup(name)
    return name


def lookup(name: str) -> Any:
    namespace, *rest = name.split(".")
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    if namespace == "higher_order" and len(rest) == 1 and rest[0] in _HIGHER_ORDER:
        return getattr(torch.ops.higher_order, rest[0])
    if len(rest) == 2 and not _TORCH_NAMESPACES.fullmatch(namespace):
        op = getattr(getattr(getattr(torch.ops, namespace, None), rest[0], None), rest[1], None)
        if op is None:
            raise FileError(f"The op {name} is not registered. Import the module that defines it first.")
        if isinstance(op, OpOverload) and has_kernel(op) and not _takes_a_path(op):
            return op
    raise FileError(f"The op {name} is not allowed in a model file.")


def _takes_a_path(op: OpOverload) -> bool:
    return any(argument.name == "filename" for argument in schema(op).arguments)
