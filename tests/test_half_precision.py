"""FP16 of an FP32 model: it is really FP16, and sums and squares do not overflow in it."""

import pytest
import torch
from support import Function, compile_on, relative_error
from torch import nn
from torch.nn import functional as F

import kilnrt

WIDTH = 768


def spelled_layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()


def spelled_softmax(x):
    powers = (x / 80).exp()
    return powers / powers.sum(-1, keepdim=True)


# On values of 300 to 1000, each passes through a number beyond 65504.
SUMS_AND_SQUARES = {
    "layer_norm_spelled_out": spelled_layer_norm,
    "layer_norm_by_moments": lambda x: (x - (m := x.mean(-1, True))) * ((x * x).mean(-1, True) - m * m).rsqrt(),
    "layer_norm_by_sums": lambda x: (c := x - x.sum(-1, True) / WIDTH) / ((c**2).sum(-1, True) / WIDTH).sqrt(),
    "layer_norm": lambda x: F.layer_norm(x, [WIDTH]),
    "rms_norm_spelled_out": lambda x: x * (x.square().mean(-1, True) + 1e-6).rsqrt(),
    "rms_norm": lambda x: F.rms_norm(x, [WIDTH], eps=1e-6),
    "group_norm": lambda x: F.group_norm(x, 4),
    "instance_norm": lambda x: F.instance_norm(x.reshape(8, 4, -1)).flatten(1),
    "variance": lambda x: x * 100 / (x * 4).var(-1, keepdim=True),
    "standard_deviation": lambda x: x / x.std(-1, keepdim=True),
    "l2_norm": lambda x: x / (x * 8).norm(dim=-1, keepdim=True),
    "normalize": lambda x: F.normalize(x),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.flip(1))[:, None].expand(-1, WIDTH),
    "dot_product": lambda x: x * 1e6 / (x * x.flip(1)).sum(-1, True),
    "geometric_mean": lambda x: (x * x.flip(1)).abs().sqrt(),
    "cube": lambda x: x * x * x / (x * x + 1),
    "sum": lambda x: x / x.sum(-1, True) * 100,
    "mean": lambda x: x / x.mean(-1, True),
    "average_pool": lambda x: x / F.adaptive_avg_pool2d(x.reshape(8, 1, 24, 32), 1).flatten(1),
    "cumsum": lambda x: x.cumsum(-1) / 1e3,
    "softmax_spelled_out": spelled_softmax,
    "logsumexp": lambda x: x / x.logsumexp(-1, True),
    "softplus_spelled_out": lambda x: (x / 20).exp().log1p(),
}


def between_products(functions):
    """Each function gets a result in FP16, and gives its own to a product in FP16."""
    first, last = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, 16, bias=False)
    first.weight.copy_(torch.eye(WIDTH))
    model = Function(lambda a, b, x: [b(function(h)) for h in [a(x)] for function in functions], a=first, b=last)
    return model, torch.rand(8, WIDTH) * 700 + 300


def errors_in_fp16(functions, compile):
    """The example is tame, so no check of kilnrt's has seen the large values."""
    model, x = between_products(functions)
    fast = compile(model, (x / 1000,), precision="fp16")
    return list(map(relative_error, fast(x), model(x)))


@pytest.mark.parametrize("name", SUMS_AND_SQUARES)
def test_sums_and_squares_stay_finite_and_close(name):
    (error,) = errors_in_fp16([SUMS_AND_SQUARES[name]], lambda *given, **more: compile_on("cpu", *given, **more))
    assert error < 5e-3


def test_torchs_own_fp16_does_overflow_there():
    model, x = between_products([SUMS_AND_SQUARES[name] for name in ("rms_norm_spelled_out", "sum", "cumsum")])
    wanted = model(x)
    assert not any(error < 0.5 for error in map(relative_error, model.half()(x.half()), wanted))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "names"),
    [
        ("tensorrt", list(SUMS_AND_SQUARES)),
        ("fused", ["layer_norm_spelled_out", "rms_norm_spelled_out", "average_pool"]),
    ],
    ids=["tensorrt", "fused"],
)
def test_nor_do_they_overflow_inside_of_a_kernel(backend, names):
    """The fused kernels leave the other sums to PyTorch."""

    def compile(*given, **more):
        return compile_on("cuda", *given, backends=[backend], min_block_size=1, time_budget=0, **more)

    errors = dict(zip(names, errors_in_fp16([SUMS_AND_SQUARES[name] for name in names], compile), strict=True))
    assert not {name: error for name, error in errors.items() if not error < 1e-2}


def test_fp16_of_an_fp32_model_computes_in_fp16_and_halves_the_weights(device, tmp_path):
    model, x = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512)).eval(), torch.randn(4, 512)
    sizes, results = {}, {}
    for precision in ("fp32", "fp16"):
        fast = compile_on(device, model, (x,), precision=precision)
        fast.save(tmp_path / precision)
        sizes[precision], results[precision] = (tmp_path / precision).stat().st_size, fast(x)
    assert sizes["fp16"] < 0.55 * sizes["fp32"]
    assert results["fp16"].dtype == torch.float32
    assert relative_error(results["fp32"], model(x)) < 2e-5 < relative_error(results["fp16"], model(x)) < 5e-3


@pytest.mark.gpu
def test_fp32_keeps_a_transformers_only_convolution_out_of_tf32():
    model = nn.Sequential(nn.Conv2d(3, 768, 16, 16), nn.Flatten(2), nn.Linear(196, 8), nn.Linear(8, 8)).eval()
    x = torch.randn(32, 3, 224, 224)
    assert relative_error(compile_on("cuda", model, (x,), backends="eager")(x), model(x)) < 1e-5


def test_a_plain_engine_halves_too():
    model, x = nn.Linear(2048, 1024).eval(), torch.randn(4, 2048)
    assert len(kilnrt.build_engine(model, (x,), precision="fp16", device="cpu")) < 0.55 * model.weight.nbytes
