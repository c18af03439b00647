"""One recurrent layer as a whole ATen op, also where its sequences differ in length."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from kilnrt import torch_private
from kilnrt.frontends.imported.values import NeedsHost

_MAX_TRACED_STEPS = 128
_OPS = {"lstm": torch.lstm, "gru": torch.gru, "tanh": torch.rnn_tanh, "relu": torch.rnn_relu}


def recur(
    kind: str, x: Tensor, state: Sequence[Tensor], weights: Sequence[Sequence[Tensor]], lengths: Tensor | None = None
) -> tuple[Tensor, ...]:
    """`x` is [time, batch, features], and each of `state` is [directions, batch, hidden].

    Each direction's `weights` are `w_ih, w_hh, b_ih, b_hh`, with the gates in PyTorch's order. Returns the outputs,
    which are zero past a sequence's length, and then the state at each sequence's end.
    """
    if lengths is None:
        flat = [weight.contiguous() for direction in weights for weight in direction]
        start = list(state) if kind == "lstm" else state[0]
        return tuple(_OPS[kind](x, start, flat, True, 1, 0.0, False, len(weights) == 2, False))  # type: ignore[operator]
    valid = (torch.arange(x.shape[0]).unsqueeze(1) < lengths).unsqueeze(2)
    outputs, finals = [], []
    for index, direction in enumerate(weights):
        given = reverse_sequences(x, lengths) if index else x
        y, *final = _ragged(kind, given, [part[index : index + 1] for part in state], direction, lengths, valid)
        outputs.append(torch.where(valid, reverse_sequences(y, lengths) if index else y, 0))
        finals.append(final)
    return (torch.cat(outputs, 2), *(torch.cat(parts) for parts in zip(*finals, strict=True)))


def reverse_sequences(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Reverses the first `lengths[b]` steps of each `x[:, b]`."""
    if lengths is None:
        return x.flip(0)
    steps = torch.arange(x.shape[0]).unsqueeze(1)
    places = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return x.gather(0, places.reshape(*places.shape, *[1] * (x.ndim - 2)).expand(x.shape))


def steps_of(x: Tensor) -> int:
    """The length of a sequence that must be stepped through in Python."""
    if not isinstance(x.shape[0], int) or (x.shape[0] > _MAX_TRACED_STEPS and torch_private.is_fake(x)):
        raise NeedsHost
    return x.shape[0]


def _ragged(
    kind: str, x: Tensor, state: list[Tensor], weights: Sequence[Tensor], lengths: Tensor, valid: Tensor
) -> tuple[Tensor, ...]:
    """The last valid output is the final hidden state. An LSTM's cell has no such record, so it is made to hold."""
    if kind == "lstm":
        # One more feature, set on the padding, shuts the input gate and opens the forget gate.
        hidden = state[0].shape[2]
        gates = [x.new_full((hidden, 1), push) for push in (-1e4, 1e4, 0.0, 0.0)]
        weights = [torch.cat([weights[0], torch.cat(gates)], 1), *weights[1:]]
        x = torch.cat([torch.where(valid, x, 0), (~valid).to(x.dtype)], 2)
    y, _, *cell = recur(kind, x, state, [weights])
    last = lengths.long().reshape(1, -1, 1).expand(1, -1, y.shape[2])
    return (y, torch.cat([state[0], y]).gather(0, last), *cell)
