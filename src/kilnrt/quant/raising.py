"""Finds the quantisation that ONNX and Paddle files bring, which their importers spell out as arithmetic.

Only a symmetric 8-bit grid is raised. Any other stays arithmetic, and gives the same answers as before.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, is_aten, is_op, is_random, is_tensor, is_weight, value
from kilnrt.ir.quantization import QUANTIZE, RANGES
from kilnrt.passes.canonical import canonicalize
from kilnrt.passes.constants import constant_value


def raise_quantization(graph: Graph, format: str) -> None:
    """Runs before constants are folded, while a weight's steps and its scale are still apart."""
    canonicalize(graph)
    graph.prune()
    matcher = _Matcher(graph, format)
    products: list[Any] = [node for node in graph.calls(aten.mul.Tensor) if matcher.is_scaling(node)]
    rounded = [node for node in products if matcher.unrounded(node) is not None]
    stored = [node for node in products if rounded and node not in rounded and matcher.holds_steps(node.args[0])]
    for node in (*stored, *rounded):
        steps, scale = node.args
        with graph.before(node):
            # A stored weight is on the grid already, so quantising it again changes nothing.
            x = graph.call(aten.mul.Tensor, steps, scale) if node in stored else matcher.unrounded(node)
            shape = [1] * (value(node).ndim - value(scale).ndim) + list(value(scale).shape)
            scale = graph.reshape(graph.cast(scale, value(x).dtype), shape if value(scale).numel() > 1 else [])
            graph.replace(node, graph.cast(graph.call(QUANTIZE, x, scale, format), value(node).dtype))
    graph.prune()


class _Matcher:
    def __init__(self, graph: Graph, format: str) -> None:
        self._graph, self._format = graph, format
        self._fixed: set[Node] = set()
        for node in graph.fx.nodes:
            is_pure = is_aten(node) and not is_random(node)
            if is_weight(node) or (is_pure and self._fixed.issuperset(node.all_input_nodes)):
                self._fixed.add(node)

    def is_scaling(self, node: Any) -> bool:
        """Whether a product's second factor is a positive constant that varies along one axis at most."""
        steps, scale = node.args
        if not (is_tensor(steps) and scale in self._fixed and value(steps).is_floating_point()):
            return False
        keeps_shape = self._graph.shape(steps) == self._graph.shape(node)
        return keeps_shape and sum(size > 1 for size in value(scale).shape) <= 1 and bool(self._value(scale).min() > 0)

    def holds_steps(self, node: Node) -> bool:
        if node not in self._fixed or value(node).ndim < 2:
            return False
        steps = self._value(node)
        return torch.equal(steps, QUANTIZE(steps, steps.new_ones(()), self._format))

    def unrounded(self, node: Any) -> Any:
        """The `x` of `(clamp(round(x / scale) + zero) - zero) * scale`, or of its spelling for FP8."""
        steps, zero = self._without(node.args[0], aten.sub.Tensor)
        is_fp8 = False
        while is_op(steps, aten._to_copy.default) and value(steps).is_floating_point():
            is_fp8, steps = is_fp8 or value(steps).dtype == torch.float8_e4m3fn, steps.args[0]
        if not is_op(steps, aten.clamp.default) or is_fp8 != (self._format == "fp8"):
            return None
        bounds = zip(steps.args[1:], RANGES[self._format], strict=True)
        if not all(isinstance(bound, int | float) and (zero.float() + end == bound).all() for bound, end in bounds):
            return None
        steps, added = self._without(steps.args[0], aten.add.Tensor)
        if not (added == zero).all() or is_op(steps, aten.round.default) == is_fp8:
            return None
        scaled = steps if is_fp8 else steps.args[0]
        scaled = scaled.args[0] if is_op(scaled, aten._to_copy.default) else scaled
        if not is_op(scaled, aten.div.Tensor, aten.mul.Tensor) or scaled.args[1] not in self._fixed:
            return None
        x, factor, scale = scaled.args[0], self._value(scaled.args[1]).float(), self._value(node.args[1]).float()
        undoes = torch.allclose(factor if is_op(scaled, aten.div.Tensor) else 1 / factor, scale, rtol=1e-6, atol=0)
        fits = value(x).is_floating_point() and self._graph.shape(x) == self._graph.shape(node)
        return x if undoes and fits else None

    def _without(self, node: Any, op: Any) -> tuple[Any, Tensor]:
        """What a zero point is added to or taken from, and that zero point."""
        if is_op(node, op) and not node.kwargs and node.args[1] in self._fixed:
            return node.args[0], self._value(node.args[1])
        return node, torch.zeros(())

    def _value(self, node: Node) -> Tensor:
        return constant_value(self._graph, node).cpu()
