"""Quantisation. Paddle's scale is the value of the largest integer, and its integers are held as floats."""

from typing import Any

import torch
from torch import Tensor

from kilnrt.frontends.imported.table import Unsupported
from kilnrt.frontends.paddle.ops.table import along, op

_FLOAT8 = {448: torch.float8_e4m3fn, 57344: torch.float8_e5m2}
_TIES_TO_EVEN = 0


def _largest(bit_length: int) -> int:
    return 2 ** (bit_length - 1) - 1


def _spread(scale: Tensor, x: Tensor, axis: int) -> Tensor:
    return scale.reshape(()) if axis < 0 else along(scale, axis, x.ndim)


def _quantized(x: Tensor, scale: Tensor, largest: int, round_type: int) -> Tensor:
    """Multiplies in Paddle's order, so that values near a tie fall on the same side."""
    scale = scale.to(x.dtype)
    inverse = torch.where(scale <= 1e-30, scale + 1e-6, scale).reciprocal()
    scaled = x * (inverse * largest)
    if round_type != _TIES_TO_EVEN:
        scaled = scaled.clamp(-largest, largest)
        return scaled.sign() * (scaled.abs() + 0.5).floor()
    if largest in _FLOAT8:
        return scaled.clamp(-largest, largest).to(_FLOAT8[largest]).to(x.dtype)
    return scaled.round().clamp(-largest - 1, largest)


def _require_test(is_test: bool) -> None:
    if not is_test:
        raise Unsupported("scales that are still being learned (is_test is false)")


@op("quantize_linear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Any = None,
    in_accum: Any = None,
    in_state: Any = None,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmin: int | None = None,
    qmax: int | None = None,
    round_type: int = _TIES_TO_EVEN,
    is_test: bool = True,
    only_observer: bool = False,
) -> Tensor:
    if only_observer:
        return x
    _require_test(is_test)
    return _quantized(x, _spread(scale, x, quant_axis), qmax or _largest(bit_length), round_type)


@op("dequantize_linear")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Any = None,
    in_accum: Any = None,
    in_state: Any = None,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmin: int | None = None,
    qmax: int | None = None,
    round_type: int = _TIES_TO_EVEN,
    is_test: bool = True,
    only_observer: bool = False,
) -> Tensor:
    return x if only_observer else x.to(scale.dtype) * (_spread(scale, x, quant_axis) / (qmax or _largest(bit_length)))


def _by_own_range(name: str, per_channel: bool, restores: bool) -> None:
    @op(name)
    def quantize(x: Tensor, bit_length: int = 8, round_type: int = 1, quant_axis: int = 0) -> tuple[Tensor, Tensor]:
        scale = x.transpose(0, quant_axis).reshape(x.shape[quant_axis], -1) if per_channel else x.reshape(1, -1)
        scale = scale.abs().amax(1)
        spread, largest = _spread(scale, x, quant_axis if per_channel else -1), _largest(bit_length)
        y = _quantized(x, spread, largest, round_type)
        return y * (spread / largest) if restores else y, scale


_by_own_range("fake_quantize_abs_max", per_channel=False, restores=False)
_by_own_range("fake_quantize_dequantize_abs_max", per_channel=False, restores=True)
_by_own_range("fake_channel_wise_quantize_dequantize_abs_max", per_channel=True, restores=True)


def _by_learned_range(name: str, restores: bool) -> None:
    @op(name)
    def quantize(
        x: Tensor,
        in_scale: Tensor,
        in_accum: Any = None,
        in_state: Any = None,
        bit_length: int = 8,
        is_test: bool = False,
        round_type: int = 1,
        moving_rate: float = 0.9,
        window_size: int = 0,
    ) -> tuple[Tensor, Tensor]:
        _require_test(is_test)
        scale, largest = in_scale.reshape(()), _largest(bit_length)
        y = _quantized(x, scale, largest, round_type)
        return y * (scale / largest) if restores else y, in_scale


_by_learned_range("fake_quantize_range_abs_max", restores=False)
_by_learned_range("fake_quantize_moving_average_abs_max", restores=False)
_by_learned_range("fake_quantize_dequantize_moving_average_abs_max", restores=True)


@op("moving_average_abs_max_scale")
def observe(x: Any, in_accum: Any = None, in_state: Any = None, moving_rate: float = 0.9, is_test: bool = True) -> Any:
    return x


@op("fake_dequantize_max_abs")
def fake_dequantize_max_abs(x: Tensor, scale: Tensor, max_range: float) -> Tensor:
    return x * (scale.reshape(()) / max_range)


@op("fake_channel_wise_dequantize_max_abs")
def fake_channel_wise_dequantize_max_abs(
    x: Tensor, scales: list[Tensor], quant_bits: list[int], quant_axis: int = 0, x_num_col_dims: int = 1
) -> Tensor:
    """With two scales, `x` is a layer's result, and the second scale is that of the layer's input."""
    factor = scales[0] / _largest(quant_bits[0])
    if len(scales) > 1:
        factor = factor * scales[1].reshape(()) / _largest(quant_bits[1])
    axis = x_num_col_dims if x_num_col_dims > 1 or len(scales) > 1 else quant_axis
    return x * along(factor, axis, x.ndim)
