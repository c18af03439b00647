"""A user's converter as plain data, which changes when its code or anything that it reads does."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from kilnrt.core.errors import KilnError
from kilnrt.core.store import digest, digest_bytes
from kilnrt.ir.tensors import to_bytes

# Other parts of the key have their versions.
_LIBRARIES = {"kilnrt", "torch", "numpy", "sympy", "tensorrt", "tensorrt_rtx", *sys.stdlib_module_names}
_MAX_OBJECTS, _MAX_DEPTH = 20_000, 60


def tensor_digest(tensor: torch.Tensor) -> str:
    return digest([str(tensor.dtype), tensor.shape, digest_bytes(to_bytes(tensor.detach()))])


def described(root: Any) -> Any:
    """An object with no readable state is known by its `repr`. If that holds an address, it never matches again."""
    seen: dict[int, tuple[int, Any]] = {}

    def visit(item: Any, names: tuple[str, ...], depth: int) -> Any:
        if item is None or isinstance(item, str | bytes | int | float | complex):
            return repr(item)
        if id(item) in seen and not isinstance(item, ModuleType):
            return seen[id(item)][0]
        if len(seen) > _MAX_OBJECTS or depth > _MAX_DEPTH:
            raise KilnError("A converter reads too many objects to tell when it changes.")
        seen[id(item)] = len(seen), item
        names = _names_in(item.__code__) if isinstance(item, FunctionType) else names
        return [type(item).__name__, *(visit(part, names, depth + 1) for part in _parts(item, names))]

    return visit(root, (), 0)


def _parts(item: Any, names: tuple[str, ...]) -> list[Any]:
    """`names` are those that the code which reads `item` uses."""
    match item:
        case torch.Tensor():
            return [tensor_digest(item)]
        case np.ndarray() if not item.dtype.hasobject:
            return [str(item.dtype), item.shape, digest_bytes(item.tobytes())]
        case Mapping():
            return [part for pair in item.items() for part in pair]
        case list() | tuple():
            return list(item)
        case set() | frozenset():
            return sorted(item, key=repr)
        case ModuleType():
            read = {} if _is_library(item.__name__) else _among(vars(item), names)
            return [item.__name__, vars(item).get("__version__"), {k: v for k, v in read.items() if v is not item}]
        case FunctionType() if _is_library(item.__globals__.get("__name__")):
            return [item.__module__, item.__qualname__, item.__closure__]
        case FunctionType():
            defaults = item.__defaults__, item.__kwdefaults__
            return [item.__code__, *defaults, item.__closure__, _among(item.__globals__, names)]
        case CodeType():
            return [item.co_code, item.co_consts, item.co_names, item.co_varnames, item.co_exceptiontable]
        case CellType():
            return [] if item == CellType() else [item.cell_contents]
        case partial():
            return [item.func, item.args, item.keywords]
        case MethodType():
            return [item.__func__, item.__self__]
        case property():
            return [item.fget]
        case type() if not _is_library(item.__module__):
            members = {k: v for k, v in vars(item).items() if callable(v) or not k.startswith("_" * 2)}
            return [item.__qualname__, item.__bases__, members]
        case _ if hasattr(type(item), "__get__") and hasattr(item, "__wrapped__"):  # Such as a cached function.
            return [item.__wrapped__]
    if hasattr(item, "__dict__") and not isinstance(item, type) and not _is_library(type(item).__module__):
        return [type(item), vars(item)]
    return [repr(item)]


def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return (*code.co_names, *inner)


def _among(scope: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: scope[name] for name in names if name in scope}


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0].removesuffix("_bindings") in _LIBRARIES
