"""Matrix products, attention and recurrent layers."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kilnrt.frontends.imported.recurrent import recur
from kilnrt.frontends.imported.table import Unsupported
from kilnrt.frontends.paddle.ops.activation import dropout
from kilnrt.frontends.paddle.ops.table import op

_CELLS = {"LSTM": "lstm", "GRU": "gru", "RNN_TANH": "tanh", "RNN_RELU": "relu"}


@op("matmul", "legacy_matmul", "bmm")
def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False, alpha: float = 1.0) -> Tensor:
    x = x.transpose(-1, -2) if transpose_x and x.ndim > 1 else x
    y = y.transpose(-1, -2) if transpose_y and y.ndim > 1 else y
    return x @ y if alpha == 1 else (x @ y) * alpha


@op("matmul_with_flatten")
def matmul_with_flatten(x: Tensor, y: Tensor, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Tensor:
    columns = y.shape[y_num_col_dims:]
    return (x.flatten(x_num_col_dims) @ y.reshape(-1, math.prod(columns))).reshape(*x.shape[:x_num_col_dims], *columns)


@op("linear_v2")
def linear(x: Tensor, weight: Tensor, bias: Tensor, transpose_weight: bool = False) -> Tensor:
    weight = weight if transpose_weight else weight.t()
    return F.linear(x, weight, bias) if bias.shape == weight.shape[:1] else F.linear(x, weight) + bias


@op("fc")
def fully_connected(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    in_num_col_dims: int = 1,
    activation_type: str = "",
    padding_weights: bool = False,
) -> Tensor:
    if padding_weights or activation_type not in ("", "relu"):
        raise Unsupported("padded weights" if padding_weights else f"activation_type={activation_type}")
    y = F.linear(x.flatten(in_num_col_dims), w.t(), None if bias is None else bias.reshape(-1))
    return y.relu() if activation_type else y


@op("addmm")
def addmm(bias: Tensor, x: Tensor, y: Tensor, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    return torch.addmm(bias, x, y, beta=beta, alpha=alpha)


@op("dot")
def dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1).to(x.dtype)


@op("einsum")
def einsum(operands: list[Tensor], equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


@op("flash_attn")
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    fixed_seed_offset: Any = None,
    attn_mask: Tensor | None = None,
    causal: bool = False,
    is_test: bool = False,
    **settings: Any,
) -> Tensor:
    """The operands are [batch, position, head, channel], and a causal mask is aligned at the last position."""
    q = dropout(q, None, settings.get("dropout", 0.0), is_test, "upscale_in_train")
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if causal:
        visible = torch.arange(k.shape[2]) <= torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None]
        attn_mask = visible if attn_mask is None else attn_mask.masked_fill(~visible, -math.inf)
    return F.scaled_dot_product_attention(q, k, v, attn_mask, enable_gqa=q.shape[1] != k.shape[1]).transpose(1, 2)


@op("rnn")
def rnn(
    x: Tensor,
    pre_state: list[Tensor],
    weight_list: list[Tensor],
    sequence_length: Tensor | None = None,
    dropout_state_in: Any = None,
    dropout_prob: float = 0.0,
    is_bidirec: bool = False,
    input_size: int = 0,
    hidden_size: int = 0,
    num_layers: int = 1,
    mode: str = "RNN_TANH",
    seed: int = 0,
    is_test: bool = False,
) -> tuple[Tensor, Any, list[Tensor]]:
    """`weight_list` holds two matrices for each layer and direction, and then two biases for each."""
    x = dropout(x, None, dropout_prob * (num_layers > 1), is_test, "upscale_in_train")
    directions, half = 1 + is_bidirec, len(weight_list) // 2
    cells = [weight_list[i : i + 2] + weight_list[half + i : half + i + 2] for i in range(0, half, 2)]
    finals = []
    for first in range(0, len(cells), directions):
        layer = slice(first, first + directions)
        x, *final = recur(_CELLS[mode], x, [state[layer] for state in pre_state], cells[layer], sequence_length)
        finals.append(final)
    return x, dropout_state_in, [torch.cat(states) for states in zip(*finals, strict=True)]
