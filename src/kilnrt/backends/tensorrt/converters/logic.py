"""Comparisons, boolean algebra and selection."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Operand, Value
from kilnrt.ir.nodes import aten, value

_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "eq": Value.equals,
    "ne": lambda a, b: ~a.equals(b),
    "lt": Value.__lt__,
    "gt": Value.__gt__,
    "le": Value.__le__,
    "ge": Value.__ge__,
}
_LIKE_SYMBOLIC = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


def _compare(compare: Callable[[Value, Value], Value], net: Network, a: Value, b: Operand) -> Value:
    other: Any = value(net.node.args[1])
    dtype = torch.result_type(value(net.node.args[0]), _LIKE_SYMBOLIC.get(type(other), other))
    return compare(*net.aligned(a, b, dtype=torch.int32 if dtype == torch.bool else dtype))


for _name, _function in _COMPARISONS.items():
    converter(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(partial(_compare, _function))


def _booleans_only(node: Node) -> str | None:
    return None if value(node).dtype == torch.bool else "TensorRT has no bitwise operations on integers"


def _logical(name: str, net: Network, a: Operand, b: Operand) -> Value:
    return net.binary(name, *net.aligned(a, b, dtype=torch.bool))


for _name in ("and", "or", "xor"):
    _ops: tuple[Any, ...] = getattr(aten, f"logical_{_name}").default, getattr(aten, f"bitwise_{_name}").Tensor
    _ops += (
        getattr(aten, f"bitwise_{_name}").Scalar,
        getattr(aten, f"__{_name}__").Tensor,
        getattr(aten, f"__{_name}__").Scalar,
    )
    converter(*_ops, check=_booleans_only)(partial(_logical, _name.upper()))


@converter(aten.logical_not.default, aten.bitwise_not.default, check=_booleans_only)
def logical_not(net: Network, x: Value) -> Value:
    return ~x.to(torch.bool)


def _classify(name: str, net: Network, x: Value) -> Value:
    return net.unary(name, x.to(torch.float32))


converter(aten.isnan.default)(partial(_classify, "ISNAN"))
converter(aten.isinf.default)(partial(_classify, "ISINF"))


@converter(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
def where(net: Network, condition: Value, a: Operand, b: Operand) -> Value:
    return net.where(condition, a, b, net.dtype)


@converter(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(net: Network, x: Value, mask: Value, fill: Operand) -> Value:
    return net.where(mask, fill, x, net.dtype)
