"""Common ops in each float type build a real engine, and on a GPU give PyTorch's values, types and shapes."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import Function, backends_of, compile_on, trained_like
from torch import nn

import kilnrt

BIG = 2**40 + 1


def floats(*shape):
    return lambda: torch.randn(4, *shape)


def integers(low, high, *shape):
    return lambda: torch.randint(low, high, (4, *shape))


def flags(*shape):
    return lambda: torch.rand(4, *shape) > 0.4


def hard_integers():
    return torch.tensor([18542495, 2147483647, -7, -18542495, BIG, -BIG, 0, 64]).repeat(4, 1)


def left_padded():
    keys = torch.arange(16) >= torch.tensor([0, 3, 9, 15])[:, None]
    return (keys[:, None, :] & torch.ones(16, 16, dtype=torch.bool).tril())[:, None]


def each(*modules):
    return Function(lambda parts, x: [part(x) for part in parts], parts=nn.ModuleList(modules))


def arithmetic(a, b):
    return (
        a + b, a - b, a * b, a / (b.abs() + 1), torch.add(a, b, alpha=2), torch.sub(a, b, alpha=3), 2 - a, a + 1,
        torch.maximum(a, b), torch.minimum(a, b), a**2, a**3, a.abs() ** 0.7, 2**a, (a.abs() + 0.5) ** b, -a,
        a.clamp(-0.5, 0.5), a.clamp(min=0.1), a.clamp(b - 1, b), a.sign(), a * 1e-9 * 1e9, a * a.shape[0],
    )  # fmt: skip


def unary(x):
    small, large = x.tanh() * 0.9, x.abs() + 1.1
    return (
        x.exp(), large.log(), large.sqrt(), large.rsqrt(), large.reciprocal(), x.sin(), x.cos(), small.tan(),
        x.sinh(), x.cosh(), small.asin(), small.acos(), x.atan(), x.asinh(), large.acosh(), small.atanh(),
        x.erf(), x.floor(), x.ceil(), x.round(),
    )  # fmt: skip


def activations(x):
    return (
        x.relu(), x.sigmoid(), x.tanh(), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.leaky_relu(x, 0.2),
        F.elu(x, 0.7), F.selu(x), F.hardsigmoid(x), F.hardswish(x), F.softplus(x * 9, 2, 10), F.mish(x),
        F.relu6(x * 4), F.hardtanh(x), F.glu(x), x.softmax(-1), x.softmax(1), x.log_softmax(1),
        F.leaky_relu(x, 0.5), F.hardtanh(x, -0.2, 0.3), F.softplus(x),
    )  # fmt: skip


def logic(a, b, p, q):
    return (
        a == b, a != b, a < b, a <= b, a > b, a >= b, a == 1, a != 1, a < 1.5, a <= 1, a > 0, a >= 2, p & q, p | q,
        p ^ q, ~p, a.logical_and(b), a.logical_or(b), a.logical_xor(b), a.logical_not(), p.bitwise_and(q),
        p.bitwise_or(q), p.bitwise_xor(q), torch.where(p, a, b), torch.where(p, 1.5, a), torch.where(p, a, 7),
        torch.where(p, 1, 2), a.masked_fill(p, -3), a.masked_fill(p, b[0, 0]), (a / b).isnan(), (a / b).isinf(),
        p + q, p * q, p == q, a * 0.5, p.float(), a.bool(),
    )  # fmt: skip


def exact_integers(x):
    divisor = x.sign() * 5 + 2
    return (
        x % 32, x % -7, x // 32, x // -7, x.fmod(7), x.div(7, rounding_mode="trunc"), x % divisor, x.fmod(divisor),
        x // divisor, x + 1, x * 3, -x, x.abs(), x.relu(), x.clamp(-BIG + 1, BIG - 1), x == BIG, x > BIG - 1,
        x.sum(1), x.amax(1), x.cumsum(1), x[:, :4].int() % 32, x[:, :4].int() // 3, x.argmax(1),
    )  # fmt: skip


def layout(x):
    batch = x.shape[0]
    return (
        x.reshape(-1, 8), x.flatten(1), x.permute(2, 0, 1), x[:, None].expand(-1, 3, -1, -1), x[:, 1:5:2], x[-1:],
        x[:, -2], x[batch // 2 :], x.flip(0, 2), F.pad(x, (1, 2, -1, 3), value=0.5), x.repeat(2, 1, 3),
        torch.cat([x, x * 2], 0), torch.stack([x, -x], 2), *x.chunk(2, 2), *x.split([1, 5], 1), x.unbind(1)[3],
        x.roll(2, 1), x.tril(), x.reshape(batch, 4, 3, 4).transpose(1, 2).contiguous(), x.int(),
    )  # fmt: skip


def creation(x):
    batch = x.shape[0]
    settings = {"dtype": x.dtype, "device": x.device}
    return (
        torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, 3), x.new_zeros(batch), x.new_ones(batch, 2),
        x.new_full((batch,), 2), torch.zeros(batch, **settings), torch.ones(batch, **settings),
        torch.full((batch, 2), 7, **settings), torch.arange(batch, **settings), torch.arange(1, batch + 3, **settings),
        torch.arange(2, 3 * batch, 3, device=x.device), x + torch.scalar_tensor(batch, **settings),
    )  # fmt: skip


def indexing(table, x, index):
    rows = torch.arange(x.shape[0], device=x.device)[:, None]
    return (
        table(index), x.index_select(1, index[0]), x.gather(2, index[:, None]), x[rows, index], x[:, index[0] - 6],
        x[rows, :, index], x[:, index[0], index[0]], x.gather(1, x.argmax(1, keepdim=True)),
    )  # fmt: skip


def reductions(x):
    ties, positive = x.round(), x > 0
    return (
        x.sum(), x.sum((0, 2), keepdim=True), x.mean(), x.mean(-1), x.prod(1), x[:, 0, 0].prod(), x.amax(1),
        x.amin((1, 2)), x.max(), x.min(), positive.any(), positive.any(1), positive.any((1, 2)), positive.all(),
        positive.all(2), positive.all((0, 1)), positive.sum(1), *ties.max(1), *ties.min(0, keepdim=True),
        ties.argmax(), ties.argmin(2), x.cumsum(1), x.var(1), x.std((1, 2), correction=0), F.normalize(x, dim=-1),
    )  # fmt: skip


def images(x):
    return x.float() / 255, x.permute(1, 0)[1:].flip(0).float(), (x.float() * 3 - 100).to(torch.uint8)


def products(layer, a, b):
    return (
        a @ b, torch.bmm(a, b), a[0] @ b[0], a[0, 0] @ b, a @ b[0, :, 0], layer(a), layer(a[0, 0]), F.linear(a, a[0]),
        torch.addmm(a[0, :, :1], a[0], b[0], beta=0.5, alpha=2), torch.einsum("bij,bjk->bki", a, b),
    )  # fmt: skip


def attention(q, k, v, mask):
    attend = F.scaled_dot_product_attention
    visible = mask | torch.eye(16, dtype=torch.bool, device=q.device)
    return (
        attend(q, k, v), attend(q, k, v, is_causal=True), attend(q, k, v, visible, scale=0.3),
        attend(q, k, v, q[:, :1, :, :16]), attend(q, k[:, :2], v[:, :2], enable_gqa=True),
        attend(q[:, :, :5], k, v), attend(q[:, :, :5], k, v, is_causal=True), attend(q[:, 0], k[:, 0], v[:, 0]),
    )  # fmt: skip


def blind_attention(q, mask):
    return F.scaled_dot_product_attention(q, q, q, mask)


def resizing(x):
    return (
        F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 17)), F.interpolate(x, (7, 20), mode="bilinear"),
        F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True), F.pixel_shuffle(x, 2),
    )  # fmt: skip


CASES = {
    "arithmetic": (lambda: Function(arithmetic), floats(6), floats(1)),
    "unary": (lambda: Function(unary), floats(6)),
    "activations": (lambda: Function(activations), floats(6, 8)),
    "logic": (lambda: Function(logic), integers(-2, 3, 6), integers(-2, 3, 6), flags(6), flags(1)),
    "exact_integers": (lambda: Function(exact_integers), hard_integers),
    "bytes": (lambda: Function(images), lambda: integers(0, 256, 6)().to(torch.uint8)),
    "layout": (lambda: Function(layout), floats(6, 8)),
    "creation": (lambda: Function(creation), floats(6)),
    "indexing": (lambda: Function(indexing, table=nn.Embedding(6, 8)), floats(6, 8), integers(0, 6, 5)),
    "reductions": (lambda: Function(reductions), floats(6, 8)),
    "products": (lambda: Function(products, layer=nn.Linear(8, 5)), floats(6, 8), floats(8, 7)),
    "attention": (lambda: Function(attention), *[floats(4, 16, 32)] * 3, left_padded),
    "blind_attention": (lambda: Function(blind_attention), floats(4, 16, 32), left_padded),
    "norms": (
        lambda: each(
            nn.LayerNorm(10), nn.LayerNorm((6, 10), elementwise_affine=False), nn.RMSNorm(10), nn.GroupNorm(2, 8),
            nn.InstanceNorm2d(8, affine=True), nn.BatchNorm2d(8), nn.PReLU(8),
        ),
        floats(8, 6, 10),
    ),
    "windows_1d": (
        lambda: each(
            nn.Conv1d(8, 4, 3, 2, 1), nn.ConvTranspose1d(8, 4, 4, 2, 1), nn.MaxPool1d(3, 2, 1), nn.AvgPool1d(2),
            nn.AdaptiveAvgPool1d(3), nn.Sequential(nn.ZeroPad1d((2, 0)), nn.Conv1d(8, 4, 3)),
        ),
        floats(8, 12),
    ),
    "windows_2d": (
        lambda: each(
            nn.Conv2d(8, 16, (3, 5), (2, 1), (1, 2)), nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8, bias=False),
            nn.Conv2d(8, 8, 3, padding="same"), nn.ConvTranspose2d(8, 4, 3, 2, 1, 1, groups=2), nn.MaxPool2d(3, 2, 1),
            nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(3, 2, 1), nn.AvgPool2d(3, 1, 1, count_include_pad=False),
            nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d((5, 3)),
            nn.Sequential(nn.ZeroPad2d((0, 1, 2, 1)), nn.Conv2d(8, 8, 3, 2, (0, 1), groups=8)),
        ),
        floats(8, 10, 12),
    ),
    "windows_3d": (
        lambda: each(nn.Conv3d(8, 8, 3, padding=1), nn.MaxPool3d(2), nn.AvgPool3d(2), nn.AdaptiveAvgPool3d(2)),
        floats(8, 4, 6, 6),
    ),
    "resizing": (lambda: Function(resizing), floats(8, 10, 12)),
}  # fmt: skip
# These have no floats, or no half-precision reference on the CPU.
FP32_ONLY = ("logic", "exact_integers", "bytes", "windows_3d")
VARIANTS = [
    pytest.param(name, dtype, dynamic, id=f"{name}-{dtype}-{'dynamic' if dynamic else 'fixed'}")
    for name in CASES
    for dtype, dynamic in [("float32", True), ("float32", False), ("float16", True), ("bfloat16", False)]
    if dtype == "float32" or name not in FP32_ONLY
]


def prepared(name, dtype, dynamic, device):
    make, *inputs = CASES[name]
    dtype = getattr(torch, dtype)
    tensors = [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in (make() for make in inputs)]
    batch = kilnrt.Dim("batch", min=1, opt=4, max=7) if dynamic else 4
    values = {"indexing": [None, (0, 6)]}.get(name, [None] * len(tensors))
    described = [kilnrt.Input((batch, *x.shape[1:]), example=x, values=v) for x, v in zip(tensors, values, strict=True)]
    return trained_like(make()).to(device, dtype), tensors, described


@pytest.mark.parametrize(("name", "dtype", "dynamic"), VARIANTS)
def test_builds_one_engine(name, dtype, dynamic):
    model, _, inputs = prepared(name, dtype, dynamic, "cpu")
    assert len(kilnrt.build_engine(model, inputs, device="cpu")) > 0


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dtype", "dynamic"), VARIANTS)
def test_matches_pytorch(name, dtype, dynamic):
    model, tensors, inputs = prepared(name, dtype, dynamic, "cpu")
    fast = compile_on("cuda", model, inputs, require_full_compilation=True)
    assert backends_of(fast.report) == ["tensorrt"]
    uses_tf32 = name.startswith("windows")
    tolerance = {"float32": 3e-3 if uses_tf32 else 1e-4, "float16": 1e-2, "bfloat16": 8e-2}[dtype]
    torch.testing.assert_close(fast(*tensors), model(*tensors), rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "x", "reason"),
    [
        (lambda x: x + 1, torch.ones(4, dtype=torch.float64), "float64"),
        (lambda x: x + math.pi, torch.ones(0, 4), "empty"),
        (lambda x: x[1:].as_strided((2, 2), (2, 1), 0), torch.ones(5), "how its input lies in memory"),
        (lambda x: x.index_add(0, x.long(), x), torch.ones(9000), "too large to spell out"),
        (lambda x: x.nonzero(), torch.ones(4), "depends on the data"),
    ],
)
def test_what_cannot_be_exact_is_refused_with_a_reason(function, x, reason):
    assert reason in kilnrt.explain(Function(function), (x,), min_block_size=1).refusals[0].reason
