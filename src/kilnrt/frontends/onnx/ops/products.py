"""Matrix products and attention."""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnrt.frontends.imported import windows
from kilnrt.frontends.imported.graph import Node
from kilnrt.frontends.imported.table import Unsupported
from kilnrt.frontends.onnx.ops import op
from kilnrt.frontends.onnx.types import torch_type
from kilnrt.torch_private import is_certain


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return torch.matmul(a, b)
    # GPUs have no product of integers, and going through floats would round.
    rows, columns = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    product = (rows.unsqueeze(-1) * columns.unsqueeze(-3)).sum(-2).to(a.dtype)
    product = product if a.ndim > 1 else product.squeeze(-2)
    return product if b.ndim > 1 else product.squeeze(-1)


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, weight = a.mT if transA and a.ndim > 1 else a, b if transB else b.t()
    c = c if beta else None
    is_bias = c is None or (beta == 1 and c.ndim == 1 and is_certain(c.shape[0] == weight.shape[0]))
    if alpha == 1 and is_bias and a.is_floating_point():
        return F.linear(a, weight, c)
    y = matmul(a, weight.t())
    y = y if alpha == 1 else y * alpha
    y = y if c is None else y + (c if beta == 1 else c * beta)
    return y if y.dtype == a.dtype else y.to(a.dtype)


@op("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    if transBatchA or transBatchB:
        raise Unsupported("transposed batches")
    y = torch.matmul(a.mT if transA and a.ndim > 1 else a, b.mT if transB and b.ndim > 1 else b)
    return y if alpha == 1 else y * alpha


@op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    result = torch.einsum(equation.replace(" ", ""), *operands)
    return result if result.dtype == operands[0].dtype else result.to(operands[0].dtype)


@op("Det")
def determinant(x: Tensor) -> Tensor:
    return torch.linalg.det(x if x.itemsize > 2 else x.float()).to(x.dtype)


@op("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    node: Node,
    is_causal: bool = False,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> tuple[Tensor, ...]:
    is_packed = q.ndim == 3
    if is_packed:
        q, k, v = (_heads(*pair) for pair in ((q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads)))
    offset: Any = 0 if lengths is None else lengths.reshape(-1, 1, 1, 1) - q.shape[2]
    if past_key is not None and past_value is not None:
        offset, k, v = past_key.shape[2], torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    present, wants_scores = (k, v), any(node.outputs[3:])
    if not is_certain(q.shape[1] == k.shape[1]):
        k, v = (item.unsqueeze(2).expand(-1, -1, q.shape[1] // k.shape[1], -1, -1).flatten(1, 2) for item in present)
    is_plain = mask is None and past_key is None and lengths is None and max(left_window_size, right_window_size) < 0
    is_whole = softcap <= 0 and not wants_scores and q.dtype == v.dtype
    if not (is_plain and is_whole):
        reach = (left_window_size, 0 if is_causal else right_window_size)
        mask = _attention_mask(q, k.shape[2], mask, lengths, offset, *reach)
    stages = []
    if is_whole:
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal and is_plain, scale=scale)
    else:
        scores = (q * (q.shape[3] ** -0.5 if scale is None else scale)) @ k.mT
        capped = (scores / softcap).tanh() * softcap if softcap > 0 else scores
        masked = (
            capped if mask is None else capped + mask if mask.is_floating_point() else capped.where(mask, -math.inf)
        )
        weights = masked.softmax(-1, torch_type(softmax_precision) if softmax_precision else None)
        weights = torch.where(masked.amax(-1, keepdim=True) == -math.inf, 0, weights).to(q.dtype)
        y, stages = (weights.to(v.dtype) @ v).to(q.dtype), [scores, capped, masked, weights]
    y = y.transpose(1, 2).flatten(2) if is_packed else y
    return (y, *present, *stages[qk_matmul_output_mode:][:1])


def _heads(x: Tensor, count: int) -> Tensor:
    return x.unflatten(2, (count, -1)).transpose(1, 2)


def _attention_mask(
    q: Tensor, keys: Any, mask: Tensor | None, lengths: Tensor | None, offset: Any, back: int, ahead: int
) -> Tensor | None:
    """The given mask, with the keys left out that are padding, or further `back` or `ahead` than allowed."""
    if mask is not None:
        mask = mask if mask.dtype in (torch.bool, q.dtype) else mask.to(q.dtype)
        mask = windows.pad(mask, [0], [keys - mask.shape[-1]], value=False if mask.dtype == torch.bool else -math.inf)
    rules = [] if lengths is None else [torch.arange(keys) < lengths.reshape(-1, 1, 1, 1)]
    if max(back, ahead) >= 0:
        distance = torch.arange(keys) - (torch.arange(q.shape[2]).unsqueeze(1) + offset)
        rules += [distance >= -back] * (back >= 0) + [distance <= ahead] * (ahead >= 0)
    if not rules:
        return mask
    allowed = reduce(operator.and_, rules)
    return allowed if mask is None else mask & allowed if mask.dtype == torch.bool else mask.where(allowed, -math.inf)


@op("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if x.ndim == 4 else x.unflatten(2, (num_heads, -1))
    width = rotary_embedding_dim or heads.shape[3]
    cos, sin = (table if positions is None else F.embedding(positions, table) for table in (cos, sin))
    cos, sin = (table[..., : width // 2].unsqueeze(1 if x.ndim == 4 else 2) for table in (cos, sin))
    a, b = (heads[..., 0:width:2], heads[..., 1:width:2]) if interleaved else heads[..., :width].chunk(2, -1)
    pair = [a * cos - b * sin, a * sin + b * cos]
    parts = [torch.stack(pair, -1).flatten(-2)] if interleaved else pair
    return torch.cat(parts if is_certain(width == heads.shape[3]) else [*parts, heads[..., width:]], -1).reshape(
        x.shape
    )
