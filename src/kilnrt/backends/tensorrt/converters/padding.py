"""Padding, which also crops where an amount is negative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.fx import Node

from kilnrt.backends.tensorrt.axes import clamped, take
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Operand, Size, Value
from kilnrt.ir.nodes import aten


@converter(aten.constant_pad_nd.default)
def constant_pad(net: Network, x: Value, padding: Sequence[Size], fill: Operand) -> Value:
    before = [0] * (x.ndim - len(padding) // 2) + list(padding[-2::-2])
    padded = net.window(x, [amount * -1 for amount in before], net.shape, [1] * x.ndim, fill)
    if fill == 0 and all(isinstance(amount, int) and amount >= 0 for amount in padding):
        padded.zero_padding_of = x, padding
    return padded


def _reflected(net: Network, positions: Value, last: Size) -> Value:
    return last - net.unary("ABS", last - net.unary("ABS", positions))


def _replicated(net: Network, positions: Value, last: Size) -> Value:
    return clamped(net, positions, 0, last)


def _wrapped(net: Network, positions: Value, last: Size) -> Value:
    return positions - net.binary("FLOOR_DIV", positions, last + 1) * (last + 1)


def _pad(fold: Callable[[Network, Value, Size], Value], net: Network, x: Value, padding: Sequence[Size]) -> Value:
    for axis, before, after in zip(reversed(range(x.ndim)), padding[::2], padding[1::2], strict=False):
        if (before, after) != (0, 0):
            x = take(net, x, fold(net, net.arange(net.shape[axis]) - before, x.size(axis) - 1), axis)
    return x


converter(*(getattr(aten, f"reflection_pad{rank}d").default for rank in (1, 2, 3)))(partial(_pad, _reflected))
converter(*(getattr(aten, f"replication_pad{rank}d").default for rank in (1, 2, 3)))(partial(_pad, _replicated))


def _crops_nothing(node: Node) -> str | None:
    amounts: Any = node.args[1]
    crops = node.args[2] == "circular" and any(isinstance(amount, int) and amount < 0 for amount in amounts)
    return "it both wraps around and crops" if crops else None


@converter(aten.pad.default, check=_crops_nothing)
def pad(net: Network, x: Value, padding: Sequence[Size], mode: str, _: Any) -> Value:
    return _pad({"reflect": _reflected, "replicate": _replicated, "circular": _wrapped}[mode], net, x, padding)
