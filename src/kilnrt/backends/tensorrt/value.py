"""A tensor in a network under construction."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from kilnrt.backends.tensorrt.network import Network


class Value:
    """Either a TensorRT tensor or a `constant`, which joins the network only when a layer reads it."""

    def __init__(self, net: Network, dtype: torch.dtype, tensor: Any = None, constant: Any = None) -> None:
        self.net, self.dtype, self.constant = net, dtype, constant
        self._tensor = tensor
        self.zero_padding_of: Any = None  # The value and the amounts, for a layer that can pad by itself.

    @property
    def tensor(self) -> Any:
        if self._tensor is None:
            self._tensor = self.net.place(self.constant)
        return self._tensor

    @property
    def static_shape(self) -> tuple[int, ...]:
        """A dynamic size is -1."""
        return tuple(self._tensor.shape if self.constant is None else self.constant.shape)

    @property
    def ndim(self) -> int:
        return len(self.static_shape)

    @property
    def shape(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.ndim)]

    def size(self, axis: int) -> Size:
        known = self.static_shape[axis]
        return known if known >= 0 else self.net.dynamic_size(self, axis % self.ndim)

    def to(self, dtype: torch.dtype) -> Value:
        return self.net.cast(self, dtype)

    def __add__(self, other: Operand) -> Value:
        return self.net.binary("SUM", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.net.binary("SUB", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.net.binary("SUB", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.net.binary("PROD", self, other)

    def __truediv__(self, other: Operand) -> Value:
        """On integers it rounds towards zero."""
        return self.net.binary("DIV", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.net.binary("DIV", other, self)

    def __neg__(self) -> Value:
        return self.net.unary("NEG", self)

    def __le__(self, other: Operand) -> Value:
        """No negated `>`: both are false for NaN."""
        return (self < other) | self.equals(other)

    def __ge__(self, other: Operand) -> Value:
        return (self > other) | self.equals(other)

    def __lt__(self, other: Operand) -> Value:
        return self.net.binary("LESS", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.net.binary("GREATER", self, other)

    def __and__(self, other: Operand) -> Value:
        return self.net.binary("AND", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.net.binary("OR", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.net.binary("XOR", self, other)

    def __invert__(self) -> Value:
        return self.net.unary("NOT", self)

    def equals(self, other: Operand) -> Value:
        return self.net.binary("EQUAL", self, other)

    def is_nan(self) -> Value:
        return self.net.unary("ISNAN", self.to(torch.float32))

    def __bool__(self) -> bool:
        raise TypeError("A Value is not known while the network is built.")

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Value | bool | int | float
Size = Value | int
