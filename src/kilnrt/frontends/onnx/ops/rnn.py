"""Recurrent layers. The usual settings become one ATen op, and any others are stepped through."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnrt.frontends.imported import recurrent
from kilnrt.frontends.imported.graph import Node
from kilnrt.frontends.imported.table import Unsupported
from kilnrt.frontends.imported.values import Known, as_tensor
from kilnrt.frontends.onnx.ops import op
from kilnrt.torch_private import is_certain

_TORCH_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_USUAL = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
# Each activation, with the defaults of the parameters that it takes: none, alpha, or alpha and beta.
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "relu": (torch.relu,),
    "tanh": (torch.tanh,),
    "sigmoid": (torch.sigmoid,),
    "softsign": (F.softsign,),
    "softplus": (F.softplus,),
    "elu": (F.elu, 1.0),
    "leakyrelu": (F.leaky_relu, 0.01),
    "thresholdedrelu": (lambda x, alpha: torch.where(x > alpha, x, 0), 1.0),
    "affine": (lambda x, alpha, beta: x * alpha + beta, 1.0, 0.0),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).tanh() * alpha, 1.0, 1.0),
    "hardsigmoid": (lambda x, alpha, beta: (x * alpha + beta).clamp(0, 1), 0.2, 0.5),
}


@op("LSTM", "GRU", "RNN")
def layer(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Any = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    node: Node,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: Any = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    kind, (directions, _, hidden) = node.op, r.shape
    x = x.transpose(0, 1) if layout else x
    state = [
        x.new_zeros(directions, x.shape[1], hidden) if given is None else given.transpose(0, 1) if layout else given
        for given in (initial_h, initial_c)[: 1 + (kind == "LSTM")]
    ]
    is_full = isinstance(sequence_lens, Known) and all(is_certain(n == x.shape[0]) for n in sequence_lens.items)
    lengths = None if sequence_lens is None or is_full else as_tensor(sequence_lens)
    bias = x.new_zeros(directions, 2 * r.shape[1]) if bias is None else bias
    weights = [[_in_torch_order(part, kind) for part in (w[d], r[d], *bias[d].chunk(2))] for d in range(directions)]
    usual = _USUAL[kind] * directions
    names = [name.lower() for name in activations or usual][: len(usual)]
    is_usual = names == usual or (kind == "RNN" and set(names) == {"relu"})
    is_usual &= clip is None and peepholes is None and not input_forget and bool(kind != "GRU" or linear_before_reset)

    x = recurrent.reverse_sequences(x, lengths) if direction == "reverse" else x
    if is_usual:
        y, *final = recurrent.recur(names[0] if kind == "RNN" else kind.lower(), x, state, weights, lengths)
    else:
        functions, passes = _activations(names, activation_alpha, activation_beta, clip), []
        for d, own in enumerate(weights):
            gates = functions[d * len(_USUAL[kind]) :]
            peeps = None if peepholes is None else peepholes[d]
            cell = partial(_cell, kind, gates, own, peeps, input_forget, linear_before_reset)
            passes.append(_stepped(cell, x, [part[d] for part in state], lengths, backwards=d == 1))
        y = torch.cat([outputs for outputs, _ in passes], 2)
        final = [torch.stack(parts) for parts in zip(*(last for _, last in passes), strict=True)]
    if lengths is not None and (initial_h is not None or initial_c is not None):
        final = [torch.where(lengths.unsqueeze(1) > 0, part, 0) for part in final]  # As ONNX Runtime does.
    y = (recurrent.reverse_sequences(y, lengths) if direction == "reverse" else y).unflatten(2, (directions, hidden))
    return (y.transpose(0, 1), *(part.transpose(0, 1) for part in final)) if layout else (y.transpose(1, 2), *final)


def _in_torch_order(gates: Tensor, kind: str) -> Tensor:
    parts = gates.chunk(len(_TORCH_GATES[kind]))
    return gates if kind == "RNN" else torch.cat([parts[index] for index in _TORCH_GATES[kind]])


def _activations(names: list[str], alphas: Any, betas: Any, clip: float | None) -> list[Callable[..., Tensor]]:
    given = iter(alphas or ()), iter(betas or ())

    def activation(name: str) -> Callable[..., Tensor]:
        if name not in _ACTIVATIONS:
            raise Unsupported(f"the activation {name!r}")
        function, *defaults = _ACTIVATIONS[name]
        settings = list(map(next, given, defaults))
        return lambda x, clips=True: function(x.clamp(-clip, clip) if clips and clip is not None else x, *settings)

    return list(map(activation, names))


def _cell(
    kind: str,
    functions: list[Any],
    weights: list[Tensor],
    peepholes: Tensor | None,
    input_forget: int,
    linear_before_reset: int,
    x: Tensor,
    h: Tensor,
    c: Any = None,
) -> list[Tensor]:
    w, r, w_bias, r_bias = weights
    new, old, gate = F.linear(x, w, w_bias), F.linear(h, r, r_bias), functions[0]
    if kind == "RNN":
        return [gate(new + old)]
    if kind == "GRU":
        (reset, keep, _), from_x, from_h = (new + old).chunk(3, 1), new.chunk(3, 1)[2], old.chunk(3, 1)[2]
        reset, keep = gate(reset), gate(keep)
        from_h = reset * from_h if linear_before_reset else F.linear(reset * h, r.chunk(3)[2], r_bias.chunk(3)[2])
        return [(1 - keep) * functions[1](from_x + from_h) + keep * h]
    write, forget, candidate, show = (new + old).chunk(4, 1)
    to_write, to_show, to_forget = (0, 0, 0) if peepholes is None else peepholes.chunk(3)
    write = gate(write + to_write * c)
    c = (1 - write if input_forget else gate(forget + to_forget * c)) * c + write * functions[1](candidate)
    return [gate(show + to_show * c) * functions[2](c, clips=False), c]


def _stepped(
    cell: Callable[..., list[Tensor]], x: Tensor, state: list[Tensor], lengths: Tensor | None, backwards: bool
) -> tuple[Tensor, list[Tensor]]:
    outputs, steps = {}, range(recurrent.steps_of(x))
    for step in reversed(steps) if backwards else steps:
        new = cell(x[step], *state)
        valid = None if lengths is None else (lengths > step).unsqueeze(1)
        state = new if valid is None else [torch.where(valid, *pair) for pair in zip(new, state, strict=True)]
        outputs[step] = new[0] if valid is None else torch.where(valid, new[0], 0)
    return torch.stack([outputs[step] for step in steps]), state
