"""What TensorRT's convolutions would lose if they were left to themselves: NaN, and the last bits of FP32."""

import pytest
import torch
from support import Function, assert_close, backends_of, compile_on, relative_error
from torch import nn
from torch.nn import functional as F

import kilnrt

AFTER = [
    F.relu6,
    F.hardsigmoid,
    F.hardswish,
    F.relu,
    lambda y: y.clamp(-1, 2),
    lambda y: F.max_pool2d(y.relu(), 3, 2, 1),
]


def as_one_engine(device, model, x):
    if device == "cpu":
        assert kilnrt.build_engine(model, (x,))
    fast = compile_on(device, model, (x,), require_full_compilation=True)
    assert device == "cpu" or backends_of(fast.report) == ["tensorrt"]
    return fast


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_nan_survives_what_follows_a_convolution(device, dtype):
    """Each op has a layer to itself, since only then can TensorRT fuse the two."""
    layers = nn.ModuleList(nn.Conv2d(16, 16, 1) for _ in AFTER)
    model = Function(lambda layers, x: [f(layer(x)) for f, layer in zip(AFTER, layers, strict=True)], layers=layers)
    model, x = model.to(device, dtype), torch.randn(1, 16, 12, 12, device=device, dtype=dtype)
    fast = as_one_engine(device, model, x)
    x[0, 3, 4, 5] = torch.nan
    assert all(0 < result.isnan().sum() < result.numel() for result in model(x))
    assert_close(fast(x), model(x), 1e-2)


def test_convolutions_keep_all_of_fp32_without_tf32(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    padded = nn.ConstantPad1d((2, 0), 0), nn.Conv1d(64, 96, 3)
    grouped, transposed = nn.Conv1d(96, 96, 3, groups=3), nn.ConvTranspose1d(96, 32, 4, 2)
    images = nn.Unflatten(2, (6, -1)), nn.Conv2d(32, 16, 3, 2, 1)
    model = nn.Sequential(*padded, nn.ReLU(), grouped, transposed, *images).eval().to(device)
    fast = as_one_engine(device, model, x := torch.randn(2, 64, 49, device=device))
    assert relative_error(fast(x), model.double()(x.double())) < 2e-5


def test_a_product_among_convolutions_stays_out_of_tf32(device):
    convolutions = nn.Sequential(nn.Conv1d(64, 64, 3), nn.Conv1d(64, 64, 3))
    model = Function(lambda first, second, x: (first(x), second(x)), first=convolutions, second=nn.Linear(128, 64))
    fast = as_one_engine(device, model.to(device), x := torch.randn(2, 64, 128, device=device))
    assert relative_error(fast(x)[1], model.double()(x.double())[1]) < 2e-5


def test_a_model_compiles_under_torchs_new_tf32_settings(request):
    """With them, torch.export by itself raises."""
    request.addfinalizer(lambda: setattr(torch.backends.cudnn, "allow_tf32", True))
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    assert kilnrt.compile(nn.Conv1d(2, 2, 1).eval(), (torch.ones(1, 2, 3),), device="cpu").report.checks
    assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.rnn.fp32_precision) == ("ieee", "tf32")
