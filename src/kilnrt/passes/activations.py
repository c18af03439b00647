"""Finds activations that a model spells out, and puts the whole op in their place."""

import math
from typing import Any

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, form, is_tensor
from kilnrt.passes.matching import ADD, DIV, MUL, Either, match, power, scaled_product, times
from kilnrt.passes.selection import Selector


def _clamped(pattern: Any, high: float) -> Either:
    ops = (aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default)
    return Either(*((op, pattern, 0.0, high) for op in ops), *[(aten.relu6.default, pattern)] * (high == 6))


_CUBIC = (ADD, "x", Either(times(power("x", 3), 0.044715), (MUL, (MUL, times("x", 0.044715), "x"), "x")))
_TANH_GATE = (ADD, (aten.tanh.default, times(_CUBIC, math.sqrt(2 / math.pi))), 1.0)
_ERF_GATE = (ADD, (aten.erf.default, times("x", math.sqrt(0.5))), 1.0)
_HARD_GATE = Either((aten.hardsigmoid.default, "x"), _clamped((ADD, times("x", 1 / 6), 0.5), 1.0))
_ACTIVATIONS: list[tuple[Any, Any, dict[str, str]]] = [
    (scaled_product("x", _TANH_GATE, 0.5), aten.gelu.default, {"approximate": "tanh"}),
    (scaled_product("x", _ERF_GATE, 0.5), aten.gelu.default, {}),
    ((MUL, "x", (aten.sigmoid.default, Either("x", times("x", 1.0)))), aten.silu.default, {}),
    (scaled_product("x", _clamped((ADD, "x", 3.0), 6.0), 1 / 6), aten.hardswish.default, {}),
    ((MUL, "x", _HARD_GATE), aten.hardswish.default, {}),
]


def raise_activations(graph: Graph, keep: Selector) -> None:
    for node in graph.calls(MUL, DIV):
        for pattern, op, settings in _ACTIVATIONS:
            if (found := match(graph, pattern, node)) and not keep(*found[1]) and is_tensor(x := found[0]["x"]):
                if form(x) == form(node):
                    with graph.before(*found[1]):
                        graph.redirect(node, graph.call(op, x, like=node, **settings))
                break
