"""Ops written in other ops, where torch has no decomposition or an inexact one. Every module here is imported."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


class Undecomposable(Exception):
    """Raised with the reason, which the report shows, for arguments that a decomposition cannot do exactly."""


def decomposition(*ops: Any) -> Callable[[F], F]:
    """Register a function of the op's arguments, in place of torch's. Its results are cast to the op's types."""

    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def widened(x: torch.Tensor) -> torch.Tensor:
    """In the type in which torch computes a floating-point function of it."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def promoted(a: Any, b: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Two tensors or numbers as tensors of the type that torch gives the pair."""
    dtype, device = torch.result_type(a, b), (a if torch.is_tensor(a) else b).device
    a, b = (x.to(dtype) if torch.is_tensor(x) else torch.full((), x, dtype=dtype, device=device) for x in (a, b))
    return a, b


def always(condition: Any) -> bool:
    """Whether a condition on sizes holds over the whole of the dims' ranges. A plain `if` refuses one that varies."""
    try:
        return bool(condition)
    except Undecomposable:
        return False


def require(condition: Any, reason: str) -> None:
    if not always(condition):
        raise Undecomposable(reason)


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
