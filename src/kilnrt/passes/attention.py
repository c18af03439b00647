"""Drops an attention mask that hides nothing, and turns a triangular one into `is_causal`."""

from functools import cache
from typing import Any

import torch

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, is_op
from kilnrt.passes.constants import constant_value, varying_nodes


def simplify_attention(graph: Graph) -> None:
    attentions = graph.calls(aten.scaled_dot_product_attention.default)
    varying = varying_nodes(graph) if attentions else set()

    @cache
    def kind(mask: Any, queries: Any, keys: Any) -> str | None:
        if mask in varying or (known := constant_value(graph, mask)).ndim < 2:
            return None
        if known.is_floating_point():
            if not ((known == 0) | (known <= torch.finfo(known.dtype).min)).all():
                return None
            known = known == 0
        if known.all():
            return "none"
        triangular = known.shape[-2:] == (queries, keys) and known.equal(torch.ones_like(known).tril())
        return "causal" if triangular else None

    for node in attentions:
        query, key, _, mask = node.args[:4]
        while is_op(mask, aten.expand.default):
            mask = mask.args[0]  # type: ignore[union-attr]
        if mask is not None and (found := kind(mask, graph.shape(query)[-2], graph.shape(key)[-2])):  # type: ignore[arg-type]
            node.update_arg(3, None)
            node.update_arg(5, node.args[5] or found == "causal")
