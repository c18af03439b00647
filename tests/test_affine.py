"""Shifts and scales after a layer move into it, wherever that keeps the answers."""

import pytest
import torch
from support import Function
from test_passes import ops, optimised
from torch import nn

ABSORBED = {
    "scalar weights": (nn.Conv1d(4, 4, 3), lambda y, c, s: s * y + s),
    "channel weights": (nn.Conv1d(4, 4, 3, groups=4, bias=False), lambda y, c, s: (y - c) / c.exp() + c),
    "numbers": (nn.Conv1d(4, 4, 3, bias=False), lambda y, c, s: (y + 2) * 0.5 - 1),
    "one bias for all": (nn.Conv1d(4, 4, 3, bias=False), lambda y, c, s: y + s),
    "transposed": (nn.ConvTranspose1d(4, 4, 3, 2), lambda y, c, s: y * c + s),
    "linear": (nn.Linear(4, 4), lambda y, c, s: y + c[:, 0] - 3),
}
KEPT = {
    "subtracted from": (nn.Conv1d(4, 4, 1), lambda y, c, s: c - y),
    "divided into": (nn.Conv1d(4, 4, 1), lambda y, c, s: c / y),
    "along the width": (nn.Conv1d(4, 4, 1), lambda y, c, s: y * c[:, 0]),
    "of a higher rank": (nn.Conv1d(4, 4, 1), lambda y, c, s: y * c[None, None]),
    "a tiny factor": (nn.Conv1d(4, 4, 1), lambda y, c, s: y * 1e-6),
    "groups, transposed": (nn.ConvTranspose1d(4, 4, 1, groups=2), lambda y, c, s: y * c),
    "half weights": (nn.Conv1d(4, 4, 1).bfloat16(), lambda y, c, s: y * 0.3),
}


def ops_of(layer, tail):
    model = Function(
        lambda f, c, s, x: tail(f(x), c, s), layer=layer, channels=torch.randn(4, 1), scalar=torch.randn(1)
    )
    return ops(optimised(model, torch.randn(2, 4, 4, dtype=layer.weight.dtype)))


@pytest.mark.parametrize("name", ABSORBED)
def test_the_layer_takes_it_in(name):
    assert len(ops_of(*ABSORBED[name])) == 1


@pytest.mark.parametrize("name", KEPT)
def test_it_stays_apart(name):
    assert len(ops_of(*KEPT[name])) == 2
