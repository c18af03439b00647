"""Spelled-out ops become whole ones, and look-alikes do not."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import Function
from test_passes import ops, optimised

ROOT = math.sqrt(2 / math.pi)


def layer_norm(gain, bias, x, axis=-1):
    centred = x - x.mean(axis, keepdim=True)
    return centred / (centred.pow(2).mean(axis, keepdim=True) + 1e-5).sqrt() * gain + bias


SPELLINGS = {
    "gelu, halved last": (lambda g, b, x: x * (torch.erf(x / math.sqrt(2)) + 1) * 0.5, ["gelu"]),
    "gelu, halved gate": (lambda g, b, x: x * (0.5 * (1 + torch.erf(x * math.sqrt(0.5)))), ["gelu"]),
    "gelu, numbers as tensors": (
        lambda g, b, x: x * (torch.erf(x / torch.tensor([2.0]).sqrt()) + torch.tensor(1.0)) / 2, ["gelu"],
    ),
    "gelu by tanh": (lambda g, b, x: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.044715 * (x * x * x)))), ["gelu"]),
    "hard-swish by relu6": (lambda g, b, x: x * F.relu6(x + 3) / 6, ["hardswish"]),
    "hard-swish by clamp": (lambda g, b, x: x * (x / 6 + 0.5).clamp(0, 1), ["hardswish"]),
    "hard-swish by its gate": (lambda g, b, x: F.hardsigmoid(x) * x, ["hardswish"]),
    "layer norm": (layer_norm, ["layer_norm"]),
    "layer norm, wide gain": (lambda g, b, x: layer_norm(g[None, None], b, x, 2), ["layer_norm"]),
    "rms norm by division": (lambda g, b, x: g * (x / ((x * x).mean(-1, True) + 1e-6).sqrt()), ["rms_norm"]),
    "rms norm by reciprocal": (lambda g, b, x: x * (1 / (x.pow(2).mean(-1, True) + 1e-6).sqrt()), ["rms_norm"]),
    "bias": (lambda g, b, x: b + x @ g.diag(), ["linear"]),
    "channel bias": (lambda g, b, x: F.conv1d(x, g.diag()[..., None]) + b[:, None], ["convolution"]),
}  # fmt: skip
LOOK_ALIKES = {
    "another slope": (lambda g, b, x: x * (x * 0.2 + 0.5).clamp(0, 1), "hardswish"),
    "another root": (lambda g, b, x: x * (torch.erf(x / 1.4) + 1) * 0.5, "gelu"),
    "another axis": (lambda g, b, x: layer_norm(g, b, x, 1), "layer_norm"),
}


def model_of(function):
    return Function(function, gain=torch.randn(8), bias=torch.randn(8))


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_becomes_its_op(name):
    function, expected = SPELLINGS[name]
    assert ops(optimised(model_of(function), torch.randn(2, 8, 8) * 3)) == expected


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_stays(name):
    function, unwanted = LOOK_ALIKES[name]
    assert unwanted not in ops(optimised(model_of(function), torch.randn(2, 8, 8) * 3))


def test_a_bias_along_another_axis_stays():
    model = model_of(lambda g, b, x: F.conv1d(x, g.diag()[..., None]) + b)
    assert ops(optimised(model, torch.randn(2, 8, 8))) == ["convolution", "add"]


def guarded(weights):
    return torch.where(weights.isnan(), 0.0, weights)


def hidden(bias):
    return (bias > 0) & (torch.arange(bias.shape[-1]) > 0)


def filled(scores, where):
    return scores.masked_fill(where, LOWEST)


LOWEST = torch.finfo(torch.float32).min
ATTENTIONS = {
    "scaled after": (lambda q, k, v, m: (q @ k.mT / 4 + m).softmax(-1) @ v, True),
    "scaled before": (lambda q, k, v, m: guarded(((q * 0.5) @ (k.mT * 0.5) + m).softmax(-1)) @ v, True),
    "filled": (lambda q, k, v, m: (q @ k.mT).masked_fill(hidden(m), -math.inf).softmax(-1) @ v, True),
    "two masks": (lambda q, k, v, m: (m + torch.where(m < 1, q @ k.mT * 0.3, LOWEST)).softmax(-1) @ v, True),
    "filled twice": (lambda q, k, v, m: filled(filled(q @ k.mT, m > -9), hidden(m)).softmax(-1) @ v, True),
    "added, then filled": (lambda q, k, v, m: (q @ k.mT + filled(m, m > 0)).where(m > 9, LOWEST).softmax(-1) @ v, True),
    "without heads": (lambda q, k, v, m: (q[:, 0].bmm(k[:, 0].mT) + m[0, 0]).softmax(2).bmm(v[:, 0]), True),
    "a mild fill": (lambda q, k, v, m: (q @ k.mT).masked_fill(hidden(m), -2).softmax(-1) @ v, False),
    "a scaled mask": (lambda q, k, v, m: ((q @ k.mT + m) / 4).softmax(-1) @ v, False),
    "over the queries": (lambda q, k, v, m: (q @ k.mT).softmax(-2) @ v, False),
    "weights returned": (lambda q, k, v, m: ((weights := (q @ k.mT).softmax(-1)) @ v, weights), False),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name):
    function, raised = ATTENTIONS[name]
    inputs = torch.randn(2, 3, 5, 8), torch.randn(2, 3, 7, 8), torch.randn(2, 3, 7, 4), torch.randn(2, 1, 1, 7)
    found = ops(optimised(Function(function), *inputs))
    assert ("scaled_dot_product_attention" in found, "softmax" in found) == (raised, not raised)
