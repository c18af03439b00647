"""The arithmetic that an op needs. As is usual, only products count, at two FLOPs a multiplication."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kilnrt.runtime.outline import Kind

Terms = list[list[Any]]
"""A sum of products of sizes. It is left unevaluated, because the sizes may be symbolic."""

_GATHERS = ("embedding", "gather", "index", "index_select", "take")


def multiplications(op: Any, args: Sequence[Any], result: Any) -> Terms:
    """`args` and `result` hold real or fake tensors."""
    rule = _RULES.get(_name(op))
    return rule(result, *args) if rule else []


def kind_of(op: Any) -> Kind:
    if op is operator.getitem or getattr(op, "is_view", False) or _name(op) == "_unsafe_view":
        return "view"
    return "gather" if _name(op) in _GATHERS else "compute"


def _name(op: Any) -> str:
    return str(op).split(".")[1] if getattr(op, "namespace", "") == "aten" else ""


def _product(result: Any, left: Any, *_: Any) -> Terms:
    return [[*result.shape, left.shape[-1]]]


def _convolution(result: Any, x: Any, weight: Any, transposed: bool) -> Terms:
    return [[*(x if transposed else result).shape, *weight.shape[1:]]]


def _attention(result: Any, query: Any, key: Any, value: Any, *_: Any) -> Terms:
    return [[*query.shape[:-1], key.shape[-2], part.shape[-1]] for part in (key, value)]


def _applied(x: Any, *weights: Any) -> Terms:
    """Each matrix is applied once to every row of `x`."""
    return [[*x.shape[:-1], *w.shape] for w in weights if isinstance(w, torch.Tensor) and w.ndim == 2]


def _self_attention(x: Any, *weights: Any) -> Terms:
    return [[2, *x.shape, x.shape[-2]], *_applied(x, *weights)]


_FAMILIES: dict[str, Callable[..., Terms]] = {
    "linear matmul mm bmm mv dot _int_mm _scaled_mm": _product,
    "addmm addmv baddbmm _addmm_activation": lambda result, _, left, *__: _product(result, left),
    "convolution _convolution": lambda result, x, weight, *rest: _convolution(result, x, weight, rest[4]),
    "conv1d conv2d conv3d": lambda result, x, weight, *_: _convolution(result, x, weight, False),
    "conv_transpose1d conv_transpose2d conv_transpose3d": lambda result, x, w, *_: _convolution(result, x, w, True),
    "scaled_dot_product_attention _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention": _attention,
    "lstm gru rnn_tanh rnn_relu": lambda _, x, __, weights, *___: _applied(x, *weights),
    "_cudnn_rnn": lambda _, x, weights, *__: _applied(x, *weights),
    "mkldnn_rnn_layer": lambda _, x, *rest: _applied(x, *rest[:2]),
    "_native_multi_head_attention": lambda _, x, *rest: _self_attention(x, rest[4], rest[6]),
    "_transformer_encoder_layer_fwd": lambda _, x, *rest: _self_attention(x, *rest[:17]),
}
_RULES = {name: rule for names, rule in _FAMILIES.items() for name in names.split()}
