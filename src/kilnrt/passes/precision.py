"""Writes a precision into the graph as casts.

Products and convolutions take the lower type. Ops whose results can leave its range take FP32, and so do the
multiplications that only feed such ops. The rest follow their inputs, so whatever is computed from an FP32 value stays
FP32 until the next product. Norms and softmax follow too: every back end accumulates them in FP32.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import ancestors, aten, is_aten, is_op, is_size, is_tensor, is_weight, substitute, value
from kilnrt.ir.quantization import QUANTIZE
from kilnrt.passes.selection import Selector


def _packets(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


_LOWERED = _packets(
    "linear convolution conv1d conv2d conv3d matmul mm bmm addmm baddbmm einsum scaled_dot_product_attention "
    "lstm gru rnn_tanh rnn_relu"
)
_ARITHMETIC = _packets("add sub rsub mul div where masked_fill clamp clamp_min clamp_max constant_pad_nd pad")
_FOLLOWING = _ARITHMETIC | _packets(
    "reshape permute slice expand cat stack repeat flip roll index index_select gather "
    "embedding tril triu pixel_shuffle pixel_unshuffle neg abs maximum minimum "
    "relu relu6 hardtanh leaky_relu prelu elu gelu silu mish "
    "sigmoid tanh hardsigmoid hardswish glu softmax layer_norm rms_norm group_norm instance_norm "
    "amax amin select slice_scatter select_scatter index_copy unfold im2col diagonal "
    "max_pool1d max_pool2d max_pool3d max_pool2d_with_indices avg_pool1d avg_pool2d avg_pool3d "
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d "
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d "
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d "
    "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d"
)
_SCALING = _packets("mul div")
_PASSING_ON = _SCALING | _packets("add sub rsub abs neg reshape permute")
_BF16_SINCE = (8, 0)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def set_precision(
    graph: Graph, precision: torch.dtype | None, fp32_ops: Selector, types: Mapping[str, torch.dtype] | None = None
) -> None:
    """`types` gives single nodes another type, by their names."""
    if precision is not None or fp32_ops.names:
        _Caster(graph, precision, fp32_ops, types or {}).run()


def has_bf16(capability: tuple[int, int] | None) -> bool:
    """A CPU has no capability, and PyTorch computes in any type there."""
    return capability is None or capability >= _BF16_SINCE


def takes_lower_type(node: Node) -> bool:
    return _packet(node) in _LOWERED


def float_operands(node: Node) -> list[Node]:
    """The inputs whose values must fit the node's type. An attention's mask saturates, and a scale keeps its own."""
    return [
        source
        for source in filter(_is_float, node.all_input_nodes)
        if not _is_mask(source, node) and not _is_scale(source, node)
    ]


class _Caster:
    def __init__(
        self, graph: Graph, precision: torch.dtype | None, fp32_ops: Selector, types: Mapping[str, torch.dtype]
    ) -> None:
        self.graph, self.precision, self.fp32_ops, self.types = graph, precision, fp32_ops, types
        self.original = {node: value(node).dtype for node in graph.fx.nodes if _is_float(node)}
        # Values that depend on a trained weight or on a floating-point input.
        self.from_data = set(filter(_is_float, graph.inputs))
        for node in graph.fx.nodes:
            trained = is_weight(node) and graph.weights.is_trained(str(node.target))
            if trained or self.from_data.intersection(node.all_input_nodes):
                self.from_data.add(node)
        # One rounding that flips would give the result another length.
        self.deciding_sizes = set(ancestors(graph.calls(aten.item.default)))
        # Users compare these with thresholds, and small ones underflow.
        self.bases: dict[Node, Node] = {}  # What each node that has its final type is a view of.
        results = map(self._viewed, graph.fx.output_node().all_input_nodes)
        self.probabilities = {node for node in results if is_op(node, aten.sigmoid.default, aten.softmax.int)}
        self.feeding_fp32: set[Node] = set()
        for node in reversed(graph.calls()):
            if _packet(node) in _PASSING_ON and all(_leaves_range(n) or n in self.feeding_fp32 for n in node.users):
                self.feeding_fp32.add(node)
        self.casts: dict[tuple[Node, torch.dtype], Node] = {}

    def run(self) -> None:
        for node in self.graph.calls():
            if not is_size(node):
                with self.graph.before(node):
                    self._retype(node)
                self.bases[node] = self._viewed(node)
        output, restored = self.graph.fx.output_node(), {}
        for result in filter(_is_float, output.all_input_nodes):
            with self.graph.before(output, result):
                restored[result] = self._cast(result, self.original[result])
        substitute(output, lambda result: restored.get(result, result))

    def _retype(self, node: Node) -> None:
        dtype = self._compute_type(node)
        sources = [source for source in node.all_input_nodes if _is_float(source) and not _is_scale(source, node)]
        casts = {}
        for source in sources:
            wanted = dtype or self.original.get(source, value(source).dtype)
            casts[source] = self._cast(source, wanted, saturate=_is_mask(source, node))
        substitute(node, lambda source: casts.get(source, source))
        if dtype == torch.float32 and node.kwargs.get("dtype") in _FLOATS:
            node.update_kwarg("dtype", dtype)
        unchanged = all(self.original.get(n, value(n).dtype) == dtype for n in sources)
        if node.target is operator.getitem or (dtype and (not unchanged or "dtype" in node.kwargs)):
            self.graph.infer(node)

    def _compute_type(self, node: Node) -> torch.dtype | None:
        """`None` leaves a node the types that it had in the source."""
        if is_op(node, QUANTIZE):  # A cast between the two would hide an 8-bit product from the back ends.
            return next((self._compute_type(user) for user in node.users if takes_lower_type(user)), None)
        if not is_aten(node) or node.target is aten.view.dtype or value(node) is None:
            return None
        if self.fp32_ops(node) or self.precision == torch.float32:
            return torch.float32
        if self.precision is None or node in self.deciding_sizes:
            return None
        if node in self.probabilities:
            return torch.float32
        if node.name in self.types:
            return self.types[node.name]
        packet = _packet(node)
        floats = list(filter(_is_float, node.all_input_nodes))
        activations = {value(source).dtype for source in floats if not is_weight(self._viewed(source))}
        if packet in _LOWERED:
            # A product of positions, as in rotary embeddings, has no trained weight and needs every digit.
            return self.precision if self.from_data.intersection(floats) else None
        is_wide = _leaves_range(node) or (packet in _SCALING and node in self.feeding_fp32)
        if not is_wide and activations <= {self.precision}:
            takes_integers = packet is not aten.embedding and not activations
            return None if takes_integers else self.precision if self._constants_fit(node) else torch.float32
        return torch.float32

    def _constants_fit(self, node: Node) -> bool:
        """Whether the node's numbers and constants survive the lower type, as `-1e9` in a mask does not."""
        limits = torch.finfo(self.precision or torch.float32)
        numbers = [abs(item) for item in (*node.args, *node.kwargs.values()) if isinstance(item, float | int)]
        if _packet(node) in _ARITHMETIC and any(
            limits.max < number < float("inf") or 0 < number < limits.smallest_normal for number in numbers
        ):
            return False
        for source in map(self._viewed, node.all_input_nodes):
            if is_weight(source) and _is_float(source):
                weight = self.graph.weights.peek(str(source.target))
                if weight.numel() and not -limits.max <= min(weight.aminmax()) <= max(weight.aminmax()) <= limits.max:
                    return False
        return True

    def _cast(self, node: Node, dtype: torch.dtype, saturate: bool = False) -> Node:
        if value(node).dtype == dtype:
            return node
        if (node, dtype) not in self.casts:
            self.casts[node, dtype] = self.graph.cast(self._saturated(node, dtype) if saturate else node, dtype)
        return self.casts[node, dtype]

    def _saturated(self, mask: Node, dtype: torch.dtype) -> Node:
        """A finite mask stays finite: a row of infinities would give zeros where the source averages."""
        lowest = max(torch.finfo(dtype).min, torch.finfo(value(mask).dtype).min)
        clamped = self.graph.call(aten.clamp.default, mask, lowest, None)
        return self.graph.call(aten.where.self, self.graph.call(aten.isinf.default, mask), mask, clamped)

    def _viewed(self, node: Any) -> Node:
        """A weight that is cut or expanded to a dynamic size is still a weight, and takes its reader's type."""
        while is_op(node, aten.expand.default, aten.slice.Tensor, aten.reshape.default, aten.permute.default):
            node = self.bases.get(node, node.args[0])
        return node


def _packet(node: Any) -> Any:
    return node.target.overloadpacket if is_aten(node) else None


def _leaves_range(node: Node) -> bool:
    packet = _packet(node)
    squares = packet is aten.mul and node.args[0] is node.args[1]
    divides = packet is aten.div and is_tensor(node.args[1])
    return squares or divides or not (packet is None or packet in _FOLLOWING or packet in _LOWERED)


def _is_mask(source: Node, node: Node) -> bool:
    return is_op(node, aten.scaled_dot_product_attention.default) and source is node.args[3]


def _is_scale(source: Node, node: Node) -> bool:
    return is_op(node, QUANTIZE) and source is node.args[1]


def _is_float(node: Any) -> bool:
    return is_tensor(node) and value(node).dtype in _FLOATS
