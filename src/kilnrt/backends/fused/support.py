"""Which nodes the templates cover."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.fused import elementwise
from kilnrt.backends.fused.source import EIGHT_BITS, TYPES, product
from kilnrt.backends.fused.views import VIEWS
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import arguments, aten, dtype_name, is_op, is_size, is_tensor, is_weight, value
from kilnrt.ir.quantization import QUANTIZE
from kilnrt.ir.symbolic import size_range

ATTENTION = aten.scaled_dot_product_attention.default
SOFTMAX = aten.softmax.int
NORMS = (aten.layer_norm.default, aten.rms_norm.default)
POOLS = (aten.max_pool2d.default, aten.avg_pool2d.default)
MEANS = (aten.adaptive_avg_pool2d.default, aten.mean.dim)
GATHERS = (aten.embedding.default, aten.index.Tensor, aten.gather.default)
JOINS = (aten.cat.default, aten.constant_pad_nd.default)
FILLS = {aten.new_ones.default: 1, aten.new_zeros.default: 0, aten.ones.default: 1, aten.zeros.default: 0}
LIBRARY_WINS = "library_wins"
"""The key in a node's metadata that says whether PyTorch's own kernel for it was timed as faster."""

_COVERED = {
    *elementwise.ELEMENTWISE, *VIEWS, *NORMS, *POOLS, *MEANS, *GATHERS, *JOINS, *FILLS, ATTENTION, SOFTMAX,
    aten.linear.default, aten.convolution.default, aten.arange.default, aten.any.default,
}  # fmt: skip
_MAX_SEARCHED = 1 << 18  # One block does the whole search.
_MAX_SOFTMAX = 1 << 15  # One block holds a whole row.
_MAX_WINDOW, _MAX_HEAD_WIDTH, _MAX_PARTS = 49, 256, 16


def is_depthwise(node: Any) -> bool:
    return is_op(node, aten.convolution.default) and node.args[8] > 1


def is_product(node: Node) -> bool:
    return is_op(node, aten.linear.default, aten.convolution.default) and not is_depthwise(node)


def has_one_scale(node: Any) -> bool:
    """Whether a node quantises with a single, constant scale, so that its result can be stored in 8 bits."""
    return is_op(node, QUANTIZE) and is_weight(node.args[1]) and value(node.args[1]).numel() == 1


def is_zero_padding(node: Any) -> bool:
    return is_op(node, aten.constant_pad_nd.default) and node.args[2] == 0


def is_window(node: Node) -> bool:
    return is_depthwise(node) or is_op(node, *POOLS)


def refusal(graph: Graph, node: Node) -> str | None:
    if node.target not in _COVERED or not is_tensor(node):
        return "no template covers it"
    if node.meta.get(LIBRARY_WINS):
        return "cuBLAS or cuDNN runs it faster"
    for item in (node, *node.all_input_nodes):
        if is_size(item) and isinstance(value(item), torch.SymInt):
            continue
        if not is_tensor(item):
            return "it takes a number that is no size"
        if value(item).dtype not in TYPES or value(item).dtype in (torch.float64, *EIGHT_BITS.values()):
            return f"no template computes in {dtype_name(value(item).dtype)}"
        shape = graph.shape(item)
        ranges = [(s, s, s) if isinstance(s, int) else size_range(s, graph.signature.dims) for s in shape]
        if any(low == 0 for low, _, _ in ranges):
            return "a tensor can be empty"
        if math.prod(high for _, _, high in ranges) >= 2**31:
            return "a tensor is too large for 32-bit offsets"
    return None if _arguments_fit(graph, node) else "its template does not cover these arguments"


def _arguments_fit(graph: Graph, node: Any) -> bool:
    given, result = arguments(node), value(node)
    operands = [value(source) for source in node.all_input_nodes if is_tensor(source)]
    stored = all(is_weight(given[name]) for name in ("weight", "bias") if given.get(name) is not None)
    floating = result.is_floating_point()
    if node.target in elementwise.LOGIC:
        return result.dtype == torch.bool
    if node.target in elementwise.ARITHMETIC:
        return given.get("alpha", 1) == 1 and result.dtype != torch.bool
    if is_op(node, aten.pow.Tensor_Scalar):
        return given["exponent"] in (2, 3)
    if is_op(node, aten.slice.Tensor):
        return isinstance(given["step"], int)
    if is_op(node, aten.linear.default):
        return floating and stored and value(given["weight"]).ndim == 2
    if is_op(node, aten.convolution.default):
        weight = value(given["weight"])
        per_channel = given["groups"] == weight.shape[0] and weight.shape[1] == 1
        groups_fit = given["groups"] == 1 or (per_channel and math.prod(weight.shape[2:]) <= _MAX_WINDOW)
        full = all(len(given[name]) == weight.ndim - 2 for name in ("stride", "padding", "dilation"))
        return floating and stored and groups_fit and full and not given["transposed"]
    if is_op(node, *POOLS):
        window = given["kernel_size"]
        small = all(isinstance(size, int) for size in window) and max(window) ** 2 <= _MAX_WINDOW
        plain = (given.get("count_include_pad", True) or not any(given["padding"])) and not given.get(
            "divisor_override"
        )
        averages_a_part = given["ceil_mode"] and is_op(node, aten.avg_pool2d.default)
        return floating and small and plain and result.ndim == 4 and not averages_a_part
    if is_op(node, *MEANS):
        axes = sorted(axis % 4 for axis in given.get("dim") or ())
        spatial = axes == [2, 3] or list(given.get("output_size", ())) == [1, 1]
        return floating and spatial and operands[0].ndim == 4 and isinstance(result.shape[1], int)
    if is_op(node, *NORMS):
        return stored and len(given["normalized_shape"]) == 1 and isinstance(graph.shape(node)[-1], int)
    if is_op(node, SOFTMAX):
        width = graph.shape(node)[-1] if result.ndim else None
        return given["dim"] in (-1, result.ndim - 1) and isinstance(width, int) and 1 < width <= _MAX_SOFTMAX
    if is_op(node, ATTENTION):
        shapes = [graph.shape(operand) for operand in node.args[:3]]
        fixed = all(len(s) == 4 and isinstance(s[1], int) and isinstance(s[3], int) for s in shapes)
        return fixed and all(
            s[3] <= _MAX_HEAD_WIDTH and s[0] == shapes[0][0] and shapes[0][1] % s[1] == 0 for s in shapes
        )
    if is_op(node, aten.index.Tensor):
        return all(index is not None and value(index).dtype != torch.bool for index in given["indices"])
    if is_op(node, aten.gather.default):
        return all(operand.ndim for operand in operands)
    if is_op(node, aten.any.default):
        count = product(graph.shape(node.args[0]))
        return operands[0].dtype == torch.bool and size_range(count, graph.signature.dims)[2] <= _MAX_SEARCHED
    if is_op(node, aten.cat.default):
        return len(given["tensors"]) <= _MAX_PARTS
    if is_op(node, aten.constant_pad_nd.default):
        return all(isinstance(amount, int) for amount in given["pad"])
    return True
