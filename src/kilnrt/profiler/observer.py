"""Watches one call of an uncompiled model for what a trace does not tell: each op's costs and call stack."""

from __future__ import annotations

import inspect
import math
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any

import torch

from kilnrt import torch_private
from kilnrt.ir.costs import kind_of, multiplications
from kilnrt.ir.nodes import dtype_name
from kilnrt.ir.origins import Origin, is_users_file
from kilnrt.profiler import subject
from kilnrt.profiler.assembly import precision_of
from kilnrt.profiler.trace import Tracer

_ALLOCATIONS = ("aten.empty", "aten.new_empty")


@dataclass(slots=True)
class Work:
    """The label of an op that did some. `origin` is known if the model came from a file."""

    stack: tuple[str, ...]
    origin: Origin | None
    precision: str = ""
    flops: int = 0
    bytes: int = 0


class Observer(torch_private.TorchDispatchMode):
    """It sees the pieces of a composite op, whose labels therefore lie inside that op's range."""

    supports_higher_order_operators = True

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        origins = torch_private.current_annotations().get("origins")
        work = Work(_stack(inspect.currentframe()), origins[0] if origins else None)
        with self._tracer.range(work):
            result = op(*args, **(kwargs or {}))
        read, written = _tensors([*args, *(kwargs or {}).values()]), _tensors([result])
        if any(tensor.is_nested or tensor.layout != torch.strided for tensor in (*read, *written)):
            return result
        work.flops = 2 * sum(map(math.prod, multiplications(op, args, result)))
        work.precision = precision_of([dtype_name(tensor.dtype) for tensor in (*read, *written)])
        if (kind := kind_of(op)) != "view" and not str(op).startswith(_ALLOCATIONS):
            given = sum(tensor.nbytes for tensor in written)
            sizes = (min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in read)
            work.bytes = given + sum(min(size, given) if kind == "gather" else size for size in sizes)
        return result


def _tensors(items: Any) -> list[torch.Tensor]:
    nested = (_tensors(item) if isinstance(item, tuple | list) else [item] for item in items)
    return [item for part in nested for item in part if isinstance(item, torch.Tensor)]


def _stack(frame: FrameType | None) -> tuple[str, ...]:
    """From the model's `forward` inwards."""
    lines = []
    while frame and (code := frame.f_code).co_filename != subject.__file__:
        if _is_telling(code.co_filename):
            lines.append(f"{code.co_filename}:{frame.f_lineno} {code.co_name}")
        frame = frame.f_back
    return tuple(reversed(lines))


@cache
def _is_telling(file: str) -> bool:
    return is_users_file(file) or ("/torch/nn/modules/" in file and not file.endswith(("/module.py", "/container.py")))
