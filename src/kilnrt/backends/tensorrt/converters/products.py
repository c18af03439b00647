"""Matrix products and attention."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.converters.normalization import softmax
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Value
from kilnrt.ir.nodes import aten, tf32_is_on, value
from kilnrt.ir.quantization import QUANTIZE


def _product(net: Network, a: Value, b: Value, transpose_b: bool = False) -> Value:
    """An engine may allow TF32 for its convolutions' sake, where torch by default allows it for no product."""
    exact = not tf32_is_on(for_convolutions=False) and not net.graph.count(QUANTIZE)
    return net.matmul(a, b, transpose_b, exact)


def _floats_only(node: Node) -> str | None:
    return None if value(node).is_floating_point() else "TensorRT has no product of integer matrices"


@converter(aten.matmul.default, aten.mm.default, aten.bmm.default, check=_floats_only)
def matmul(net: Network, a: Value, b: Value) -> Value:
    if a.ndim > 1 and b.ndim > 1:
        return _product(net, a, b)
    column = b if b.ndim > 1 else net.reshape(b, [-1, 1])
    return net.reshape(_product(net, net.with_rank(a, max(a.ndim, 2)), column), net.shape)


@converter(aten.linear.default, check=_floats_only)
def linear(net: Network, x: Value, weight: Value, bias: Value | None) -> Value:
    rows, matrix = (net.with_rank(operand, max(operand.ndim, 2)) for operand in (x, weight))
    product = _product(net, rows, matrix, transpose_b=True)
    product = product if min(x.ndim, weight.ndim) > 1 else net.reshape(product, net.shape)
    return product if bias is None else product + bias


@converter(aten.addmm.default, check=_floats_only)
def addmm(net: Network, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    product = _product(net, a, b) * alpha
    return product + bias * beta if beta else product


def _fixed_heads(node: Node) -> str | None:
    query, key = value(node.args[0]), value(node.args[1])
    fixed = (query.shape[-3], key.shape[-3]) if node.kwargs.get("enable_gqa") else ()
    return None if all(isinstance(size, int) for size in fixed) else "its grouped heads vary in number"


@converter(aten.scaled_dot_product_attention.default, check=_fixed_heads)
def attention(
    net: Network, query: Value, key: Value, values: Value, mask: Value | None, _: float, causal: bool,
    scale: float | None = None, enable_gqa: bool = False,
) -> Value:  # fmt: skip
    """Spelled out, which TensorRT fuses. Its attention layer is no faster, and can crash the builder."""
    if enable_gqa:
        key, values = (_repeat_heads(net, x, query.static_shape[-3]) for x in (key, values))
    scores = _product(net, _scaled(query, scale), key, transpose_b=True)
    if causal:
        rows = net.reshape(net.arange(query.size(-2)), [-1, 1])
        scores = scores + net.where(net.arange(key.size(-2)) > rows, -math.inf, 0, query.dtype)
    if mask is not None:
        scores = scores + _additive(net, mask, query.dtype)[0]
    return _zero_blind_rows(net, _product(net, softmax(net, scores, -1), values), mask)


def _scaled(query: Value, scale: float | None) -> Value:
    if scale is None and isinstance(width := query.size(-1), Value):
        return query * (1 / query.net.unary("SQRT", width.to(torch.float32))).to(query.dtype)
    return query * (query.static_shape[-1] ** -0.5 if scale is None else scale)


def _repeat_heads(net: Network, x: Value, heads: int) -> Value:
    positions = torch.arange(heads) // (heads // x.static_shape[-3])
    return net.apply("gather", x, net.constant(positions), x.ndim - 3)


def _additive(net: Network, mask: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    """The mask as numbers to add, and which queries see any key. A blind one is unmasked, to stay finite."""

    def make() -> Any:
        visible = mask if mask.dtype == torch.bool else mask > -math.inf
        sees = net.reduce("MAX", visible.to(dtype), [-1], True)
        bias = net.where(mask, 0, -math.inf, dtype) if mask.dtype == torch.bool else mask
        return net.where(sees > 0, bias, 0, dtype), sees

    return net.shared(("mask", mask, dtype), make)


def _zero_blind_rows(net: Network, attended: Value, mask: Value | None) -> Value:
    """torch gives zeros to a query whose keys are all masked, as a left-padded decoder's are."""
    return attended if mask is None else attended * _additive(net, mask, attended.dtype)[1]
