"""Elementwise ops as Triton expressions. Floats of every width are computed in FP32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kilnrt.backends.fused.source import Term, Writer
from kilnrt.ir.nodes import aten
from kilnrt.ir.quantization import QUANTIZE, RANGES

_SIGMOID = "tl.sigmoid({0})"
_HARD_SIGMOID = (
    "tl.minimum(tl.maximum({0} * 0.16666666666666666 + 0.5, 0.0, tl.PropagateNan.ALL), 1.0, tl.PropagateNan.ALL)"
)
# Adding 1.5 times 2**23 leaves the nearest integer in the lowest bits.
_ROUND_INT8 = "({0} + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)"
# The assembler makes two instructions of these six. The braces pass through `format` twice.
_PACK_INT8 = (
    "{{{{ .reg .s32 a, b, c, d; cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; "
    "cvt.rni.s32.f32 d, $4; cvt.pack.sat.s8.s32.b32 c, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, c; }}}}"
)

# Operands have the result's type. A comparison that fails for NaN keeps the NaN, as torch does.
ARITHMETIC: dict[Any, str] = {
    aten.add.Tensor: "{0} + {1}",
    aten.sub.Tensor: "{0} - {1}",
    aten.rsub.Scalar: "{1} - {0}",
    aten.mul.Tensor: "{0} * {1}",
    aten.mul.Scalar: "{0} * {1}",
    aten.div.Tensor: "{0} / {1}",
    aten.reciprocal.default: "1 / {0}",
    aten.neg.default: "-{0}",
    aten.abs.default: "tl.abs({0})",
    aten.maximum.default: "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    aten.minimum.default: "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    aten.relu.default: "tl.where({0} < 0, 0, {0})",
    aten.relu6.default: "tl.where({0} < 0, 0, tl.where({0} > 6, 6, {0}))",
    aten.hardtanh.default: "tl.where({0} < {1}, {1}, tl.where({0} > {2}, {2}, {0}))",
    aten.leaky_relu.default: "tl.where({0} < 0, {0} * {1}, {0})",
    aten.sigmoid.default: _SIGMOID,
    aten.silu.default: "{0} * " + _SIGMOID,
    aten.hardsigmoid.default: _HARD_SIGMOID,
    aten.hardswish.default: "{0} * " + _HARD_SIGMOID,
    aten.exp.default: "tl.exp({0})",
    aten.log.default: "tl.log({0})",
    aten.sqrt.default: "tl.sqrt({0})",
    aten.rsqrt.default: "tl.rsqrt({0})",
    aten.erf.default: "tl.erf({0})",
    aten.sin.default: "tl.sin({0})",
    aten.cos.default: "tl.cos({0})",
}
COMPARISONS: dict[Any, str] = {
    getattr(getattr(aten, name), overload): f"{{0}} {symbol} {{1}}"
    for name, symbol in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()
    for overload in ("Tensor", "Scalar")
}
LOGIC: dict[Any, str] = {
    **dict.fromkeys((aten.__and__.Tensor, aten.bitwise_and.Tensor, aten.logical_and.default), "{0} & {1}"),
    **dict.fromkeys((aten.__or__.Tensor, aten.bitwise_or.Tensor, aten.logical_or.default), "{0} | {1}"),
    **dict.fromkeys((aten.bitwise_not.default, aten.logical_not.default), "{0} == 0"),
}


def _tanh(writer: Writer, x: Term, dtype: torch.dtype) -> Term:
    """The hardware's own is as close as FP16 can show. The other form keeps its digits near zero too."""
    if writer.capability and dtype.itemsize == 2:
        return writer.let('tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [{}], tl.float32, True, 1)', x)
    series = "{0} * (1 + {0} * {0} * ({0} * {0} * 0.13333333 - 0.33333333))"
    return writer.let(f"tl.where(tl.abs({{0}}) < 0.1, {series}, 2 * tl.sigmoid(2 * {{0}}) - 1)", x)


def _gelu(writer: Writer, x: Term, dtype: torch.dtype, approximate: str = "none") -> Term:
    if approximate == "tanh":
        inner = writer.let("{0} * (0.7978845608028654 + 0.035677408136300125 * {0} * {0})", x)
    elif dtype.itemsize == 2:
        # A minimax fit that is within 2.6e-5 of GELU everywhere, at a third of the cost of erf.
        square = writer.let("tl.minimum({0} * {0}, 49.0)", x)
        inner = writer.let("{0} * (0.79750788 + {1} * (0.037005646 - 0.00035151685 * {1}))", x, square)
    else:
        return writer.let("0.5 * {0} * (1 + tl.erf({0} * 0.7071067811865476))", x)
    return writer.let("0.5 * {0} * {1} + 0.5 * {0}", x, _tanh(writer, inner, dtype))


def quantized(writer: Writer, steps: Term, format: str) -> Term:
    """In the format's own type: the nearest value, or the even one of two, up to the ends of its range."""
    if format == "fp8":
        return writer.let("{}.to(tl.float8e4nv)", steps)
    if writer.capability:
        return writer.let(f'tl.inline_asm_elementwise("{_PACK_INT8}", "=r,f,f,f,f", [{{0}}], tl.int8, True, 4)', steps)
    return writer.let(_ROUND_INT8, writer.let(ARITHMETIC[aten.hardtanh.default], steps, *RANGES[format]))


FUNCTIONS: dict[Any, Callable[..., Term]] = {aten.tanh.default: _tanh, aten.gelu.default: _gelu}
SELECTIONS = (
    aten.where.self,
    aten.where.ScalarOther,
    aten.where.ScalarSelf,
    aten.where.Scalar,
    aten.masked_fill.Scalar,
)
OTHERS = (aten._to_copy.default, aten.clamp.default, aten.clamp.Tensor, aten.isinf.default, aten.pow.Tensor_Scalar)
ELEMENTWISE = frozenset((*ARITHMETIC, *COMPARISONS, *LOGIC, *FUNCTIONS, *SELECTIONS, *OTHERS, QUANTIZE))
