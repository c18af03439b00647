"""Small models that reach each template of the fused back end, with sizes drawn from a seed."""

import random

import torch
import torch.nn.functional as F
import transformers
from support import Function, trained_like
from torch import nn


def linear(draw):
    depth, width = draw(1, 300), draw(1, 150)

    def function(a, b, x):
        hidden = F.gelu(a(x))
        return b(hidden).tanh() * 2 + x, hidden.transpose(1, 2)

    return Function(function, a=nn.Linear(depth, width), b=nn.Linear(width, depth, bias=False)), [(draw(1, 70), depth)]


def deep_linear(draw):
    depth = 128 * draw(4, 9)
    return Function(lambda a, x: a(x).relu(), a=nn.Linear(depth, 16 * draw(1, 7))), [(draw(1, 20), depth)]


def gated(draw):
    depth, width = 8 * draw(2, 12), 8 * draw(2, 20)

    def function(norm, gate, up, down, x):
        return x + down(F.silu(gate(hidden := norm(x))) * up(hidden))

    layers = {"gate": nn.Linear(depth, width), "up": nn.Linear(depth, width), "down": nn.Linear(width, depth)}
    return Function(function, norm=nn.RMSNorm(depth), **layers), [(draw(1, 70), depth)]


def norms(draw):
    width = draw(8, 150)

    def function(first, a, second, b, third, x):
        x = first(x * 3 + 5)
        x = second(a(x) + x)
        return third(b(x) + x), x.transpose(1, 2) * 2, third(x[:, :1] * 2)

    layers = [
        nn.LayerNorm(width),
        nn.Linear(width, width),
        nn.LayerNorm(width),
        nn.Linear(width, width),
        nn.LayerNorm(width),
    ]
    return Function(function, **dict(zip("abcde", layers, strict=True))), [(draw(2, 40), width)]


def attention(draw):
    width, queries, keys = 8 * draw(1, 9), draw(1, 80), draw(2, 150)

    def function(q, k, v, bias):
        attend, hidden = F.scaled_dot_product_attention, bias[:, :1, :1] > 0.5
        padding = (torch.arange(keys, device=q.device) == 0) | ~hidden
        return (
            attend(q, k, v, padding, enable_gqa=True), attend(q, k, v, bias, scale=0.3, enable_gqa=True),
            attend(q[:, :2], k, v, is_causal=True),
        )  # fmt: skip

    return Function(function), [(4, queries, width), (2, keys, width), (2, keys, width), (4, queries, keys)]


def convolutions(draw):
    narrow, wide = draw(3, 40), 16 * draw(1, 4)

    def function(stem, a, b, c, skip, head, x):
        x = F.max_pool2d(stem(x).relu(), 3, 2, 1)
        x = (c(b(a(x).relu()).relu()) + skip(x)).relu()
        return head(F.adaptive_avg_pool2d(x, 1).flatten(1)), F.avg_pool2d(x, 3, 1, 1) + F.max_pool2d(
            -x, 2, ceil_mode=True
        )[..., -1:, -1:]

    layers = {
        "stem": nn.Conv2d(3, narrow, 5, 2, 2), "a": nn.Conv2d(narrow, wide, (3, 1), padding=(2, 0), dilation=2),
        "b": nn.Conv2d(wide, wide, 3, 2, 1), "c": nn.Conv2d(wide, 24, 1), "skip": nn.Conv2d(narrow, 24, 1, 2),
        "head": nn.Linear(24, 10),
    }  # fmt: skip
    return Function(function, **layers), [(3, draw(20, 40), draw(20, 40))]


def mobile(draw):
    width = 8 * draw(1, 6)

    def function(expand, depthwise, squeeze, excite, project, line, x):
        hidden = F.hardswish(depthwise(F.pad(F.relu6(expand(x)), (0, 2, 1, 1))))
        gate = F.hardsigmoid(excite(F.silu(squeeze(hidden.mean((2, 3), keepdim=True)))))
        x = x + project(hidden * gate)
        return line(F.pad(x.flatten(2), (2, 0)))

    layers = {
        "expand": nn.Conv2d(8, width, 1), "depthwise": nn.Conv2d(width, width, 3, groups=width),
        "squeeze": nn.Conv2d(width, 6, 1), "excite": nn.Conv2d(6, width, 1), "project": nn.Conv2d(width, 8, 1),
        "line": nn.Conv1d(8, 5, 3, 2, 1),
    }  # fmt: skip
    return Function(function, **layers), [(8, draw(3, 14), draw(3, 14))]


def enlarging(draw):
    narrow, wide = draw(1, 12), 8 * draw(1, 4)

    def function(a, up, last, x):
        x = a(x)
        larger = up(x).relu() + F.interpolate(x[:, :narrow], scale_factor=(2, 4))
        pooled = F.avg_pool2d(larger, 2, count_include_pad=False)
        return last(larger).sigmoid(), pooled.softmax(-1), (x.flatten(1) * 3).softmax(1)

    layers = {
        "a": nn.Conv2d(8, wide + 8, 1), "up": nn.ConvTranspose2d(wide + 8, narrow, (2, 4), (2, 4)),
        "last": nn.ConvTranspose2d(narrow, 1, 2, 2, bias=False),
    }  # fmt: skip
    return Function(function, **layers), [(8, draw(2, 9), draw(2, 9))]


def sequence_first(draw):
    width = 64 * draw(1, 3)
    layer = nn.TransformerEncoderLayer(width, 2, 2 * width, norm_first=True)
    return Function(lambda layer, x: layer((x * 2).transpose(0, 1)), layer=layer), [(draw(2, 70), width)]


def elementwise(draw):
    def function(x, y):
        positive, rounded = y.abs() + 0.5, (x * 2).long()
        return (
            (x - y) / positive + (1 - x) * -y + torch.maximum(x, y) - torch.minimum(x, y) + x**2 + y**3,
            positive.log() + positive.sqrt() + positive.rsqrt() + x.exp() + x.erf() + x.sin() + x.cos() + x.sigmoid(),
            F.leaky_relu(x, 0.2) + F.hardtanh(x) + x.clamp(min=-0.3) + F.gelu(x, approximate="tanh") + x * x.shape[0],
            torch.where((x > y) & ~(x <= -1) | (rounded == 1), x, y).masked_fill(y >= 1, -2),
            (rounded != 0) & (rounded < 2), rounded * 3 + 1, torch.cat([x[:, 1::2], y, x[:, -1:]], 1), x[0, 0, 0] * 2,
            x.clamp(-positive, positive), torch.where((1 / x.relu()).isinf().any(), 2, 3) + (x > 9).any(),
        )  # fmt: skip

    width = draw(1, 70)
    return Function(function), [(draw(2, 9), width), (1, width)]


def _text(model, draw):
    def function(model, noise):
        mask = (noise > -1) | (torch.arange(noise.shape[1], device=noise.device) == 0)
        return model(input_ids=(noise.abs() * 16).long().clamp(max=99), attention_mask=mask.long())[0]

    return Function(function, model=model), [(draw(2, 40),)]


_SMALL = {
    "vocab_size": 100,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 96,
}


def bert(draw):
    return _text(transformers.BertModel(transformers.BertConfig(**_SMALL)), draw)


def gpt2(draw):
    config = transformers.GPT2Config(
        vocab_size=100, n_embd=64, n_layer=2, n_head=4, use_cache=False, bos_token_id=0, eos_token_id=0
    )
    return _text(transformers.GPT2Model(config), draw)


def llama(draw):
    return _text(
        transformers.LlamaModel(transformers.LlamaConfig(**_SMALL, num_key_value_heads=2, use_cache=False)), draw
    )


def vit(draw):
    model = transformers.ViTModel(transformers.ViTConfig(**_SMALL, image_size=32, patch_size=8))
    return Function(lambda model, x: tuple(model(x).values()), model=model), [(3, 32, 32)]


CASES = {
    case.__name__: case
    for case in (
        linear,
        deep_linear,
        gated,
        norms,
        attention,
        convolutions,
        mobile,
        enlarging,
        sequence_first,
        elementwise,
        bert,
        gpt2,
        llama,
        vit,
    )
}


def create(name, seed):
    """An FP32 model, and the shape of each input without its batch."""
    torch.manual_seed(seed)
    model, shapes = CASES[name](random.Random(f"{name}{seed}").randint)
    return trained_like(model), shapes
