"""Paddle's ops, under their PIR names. Each function's parameters are the op's operands and then its attributes."""

from collections.abc import Callable

from torch import Tensor

from kilnrt.frontends.imported.table import OpTable

OPS = OpTable("paddle")
op = OPS.register


def channels_first(function: Callable[[Tensor], Tensor], x: Tensor, data_format: str) -> Tensor:
    """Applies a function of channels-first tensors to `x`, whose channels may be last."""
    if not has_channels_last(data_format) or x.ndim < 3:
        return function(x)
    return function(x.permute(0, -1, *range(1, x.ndim - 1))).permute(0, *range(2, x.ndim), 1)


def has_channels_last(data_format: str) -> bool:
    return data_format.upper() in ("NLC", "NWC", "NHWC", "NDHWC")


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector`, shaped to broadcast along one axis."""
    return vector.reshape([-1] + [1] * (rank - 1 - axis % rank))


def is_exactly(number: object, value: float) -> bool:
    """Never true of a size that varies, which a plain comparison would fix."""
    return isinstance(number, int | float) and number == value
