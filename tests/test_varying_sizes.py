"""What OpInfo has no samples for: images and sequences of varying size, RNNs, control flow and vision ops."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import Function, assert_close, backends_of, compile_on, mlp, relative_error, trained_like
from torch import nn
from torch._higher_order_ops import while_loop

import kilnrt
from kilnrt import Dim, Input

BATCH, LENGTH = Dim("batch", min=1, opt=2, max=3), Dim("length", min=1, opt=7, max=20)
HEIGHT, WIDTH = Dim("height", min=8, opt=12, max=30), Dim("width", min=9, opt=14, max=50)
IMAGES, SEQUENCES, ROWS = Input((BATCH, 4, HEIGHT, WIDTH)), Input((BATCH, LENGTH, 16)), Input((BATCH, 16))


def each(*modules):
    return Function(lambda parts, x: [part(x) for part in parts], parts=nn.ModuleList(modules))


def nearest(x):
    height, width = x.shape[2:]
    return (
        F.interpolate(x, scale_factor=2), F.interpolate(x, scale_factor=3), F.interpolate(x, scale_factor=0.5),
        F.interpolate(x, (height * 4, width * 4)), F.interpolate(x, (42, 82)), F.interpolate(x, (width, height)),
        F.interpolate(x, (21, 6), mode="nearest-exact"), F.interpolate(x[:, 0], scale_factor=1.5),
    )  # fmt: skip


def smooth(x):
    return (
        F.interpolate(x, scale_factor=2, mode="bilinear"), F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        F.interpolate(x, (1, 20), mode="bilinear", align_corners=True), F.interpolate(x, (9, 31), mode="bicubic"),
        F.interpolate(x, scale_factor=0.6, mode="bicubic"), F.interpolate(x, (5, 6), mode="bilinear", antialias=True),
        F.interpolate(x, (5, 60), mode="bicubic", antialias=True), F.interpolate(x[:, 0], 11, mode="linear"),
        F.interpolate(x[:, None], scale_factor=2, mode="trilinear"),
    )  # fmt: skip


def pools(x):
    return (
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, 2, ceil_mode=True), F.max_pool2d(x, 3, 2, 1, 2),
        *F.max_pool2d(x.round(), 3, 2, 1, return_indices=True), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, (3, 2), divisor_override=5),
        F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(x, (3, 7)), F.adaptive_max_pool2d(x, (5, 2)), F.adaptive_max_pool2d(x, 1),
    )  # fmt: skip


def padding(x):
    height, width = x.shape[2:]
    return (
        *(F.pad(x, (2, 3, 1, 0), mode) for mode in ("constant", "reflect", "replicate", "circular")),
        F.pad(x, (0, -width % 8, 0, math.ceil(height / 8) * 8 - height), value=1.0), x.roll((3, -1), (2, 3)),
        x.flip(2, 3), x.triu(1), x.diagonal(1, 2, 3), x * width**-0.5,
    )  # fmt: skip


def patches(x):
    settings = {"kernel_size": (3, 2), "dilation": (1, 2), "padding": 1, "stride": (2, 1)}
    columns = F.unfold(x, **settings)
    return columns, F.fold(columns, x.shape[2:], **settings), x.unfold(3, 4, 2), F.pixel_shuffle(x, 2)


def warps(x):
    theta = torch.eye(2, 3, device=x.device) + x[:, 0, :2, :3] * 0.3
    grid = F.affine_grid(theta, [x.shape[0], 4, 6, 7], align_corners=False)
    return grid, *(F.grid_sample(x, grid, "bilinear", mode, False) for mode in ("zeros", "border", "reflection"))


def writes(x):
    a, b, c, d = (x.clone() for _ in range(4))
    a[:, 1::2, 2:-1] = x[:, :2, 3:] * 2
    b[x > 0] = 0.5
    c[:, -1] += 1
    d[:, [2, 0], :, [-1, 3]] = x[:, :2, :, 0].transpose(0, 1)
    rows = (x.detach() > 0).long() * 3
    return a, b, c, d, x.scatter_add(1, rows, x), x.masked_scatter(x > 0, x * 2), F.one_hot(rows, 4)


def speech(dilated, up, x):
    y = dilated(x)
    # TensorRT for RTX 1.6 cannot build these sums as they stand.
    return y + torch.full_like(y, 2), dilated(-x) + dilated.bias[0].expand_as(y), up(x).flip(1)


def recurrent(layer):
    return lambda: Function(lambda rnn, x: rnn(x), rnn=layer(batch_first=True))


def branches(first, second, x):
    def deep(x):
        return torch.cond(x[0, 1] > 0, lambda x: first(x).relu(), lambda x: x.flip(1) * x.shape[0], (x,)), x + 1

    by_data = torch.cond(x[0, 0] > 0, deep, lambda x: (second(x), torch.zeros_like(x)), (x,))
    return *by_data, torch.cond(x.shape[0] > 2, torch.sin, torch.cos, (x,))


def loops(layer, x):
    start = torch.zeros((), dtype=torch.int64, device=x.device)
    turns = (x[0, :5] > 0).sum() - 1  # Sometimes none at all.
    return while_loop(lambda i, y: i < turns, lambda i, y: (i + 1, layer(y) + x), (start, x.tanh()))


CASES = {
    "nearest": (lambda: Function(nearest), IMAGES),
    "smooth": (lambda: Function(smooth), IMAGES),
    "pools": (lambda: Function(pools), IMAGES),
    "padding": (lambda: Function(padding), IMAGES),
    "patches": (lambda: Function(patches), IMAGES),
    "warps": (lambda: Function(warps), IMAGES),
    "writes": (lambda: Function(writes), IMAGES),
    "convolutions": (
        lambda: each(
            nn.Conv2d(4, 8, 4, padding="same"), nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"),
            nn.ConvTranspose2d(4, 8, 2, 2), nn.ConvTranspose2d(4, 8, 3, 2, output_padding=1),
            nn.ConvTranspose2d(4, 8, 3, 2, 1, dilation=2),
        ),
        IMAGES,
    ),
    "speech": (
        lambda: Function(
            speech, dilated=nn.Conv1d(16, 8, 5, padding=6, dilation=3), up=nn.ConvTranspose1d(16, 8, 16, 8, 4)
        ),
        Input((BATCH, 16, LENGTH)),
    ),
    "lstm": (recurrent(lambda **more: nn.LSTM(16, 8, 2, bidirectional=True, **more)), SEQUENCES),
    "projected_lstm": (recurrent(lambda **more: nn.LSTM(16, 8, bias=False, proj_size=4, **more)), Input((2, 9, 16))),
    "gru": (recurrent(lambda **more: nn.GRU(16, 8, bidirectional=True, **more)), SEQUENCES),
    "rnn": (lambda: each(nn.RNN(16, 8), nn.RNN(16, 8, nonlinearity="relu")), SEQUENCES),
    "branches": (lambda: Function(branches, first=mlp(), second=mlp()), ROWS),
    "fixed_branches": (lambda: Function(branches, first=mlp(), second=mlp()), Input((3, 16))),
    "loops": (lambda: Function(loops, layer=mlp()), ROWS),
}  # fmt: skip


def draw(described):
    return torch.randn([s if isinstance(s, int) else int(torch.randint(s.min, s.max + 1, ())) for s in described.shape])


@pytest.fixture
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("name", CASES)
def test_builds_one_engine_for_all_sizes(name, without_tf32):
    make, described = CASES[name]
    model = trained_like(make())
    assert len(kilnrt.build_engine(model, [described], device="cpu")) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_matches_pytorch_at_many_sizes(name, without_tf32):
    make, described = CASES[name]
    model = trained_like(make())
    fast = compile_on("cuda", model, [described], require_full_compilation=True, cuda_graphs=0)
    assert backends_of(fast.report) == ["tensorrt"]
    for _ in range(4 if name in ("convolutions", "speech") else 20):
        x = draw(described)
        assert_close(fast(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["lstm", "gru", "branches"])
def test_a_half_precision_model_matches(name):
    make, described = CASES[name]
    model, x = trained_like(make()).cuda().half(), draw(described).cuda().half()
    fast = compile_on("cuda", model, [Input(described.shape, torch.float16)], require_full_compilation=True)
    for _ in range(3):
        assert relative_error(fast(x)[0], model(x)[0]) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_max_pooling_keeps_a_nan(dtype):
    model, x = nn.MaxPool2d(3, 2, 1), torch.randn(2, 8, 12, 12).to("cuda", dtype)
    fast = compile_on("cuda", model.eval(), (x,), require_full_compilation=True)
    x[x > 1.5] = math.nan
    assert_close(fast(x), model(x))


def test_a_branch_that_tensorrt_cannot_take_is_named():
    model = Function(lambda x: torch.cond(x.sum() > 0, lambda x: x.double().sin().float(), torch.cos, (x,)))
    (refusal,) = [r for r in kilnrt.explain(model, (torch.ones(4),)).refusals if r.op == "cond"]
    assert "its body holds aten._to_copy" in refusal.reason and "float64" in refusal.reason


def test_a_loop_is_not_run_on_the_other_branchs_data():
    def grow(x):
        return while_loop(lambda y: y.sum() < 100, lambda y: (y * 2,), (x,))[0]

    model = Function(lambda x: torch.cond(x.sum() > 0, grow, torch.cos, (x,)))
    (refusal,) = [r for r in kilnrt.explain(model, [ROWS]).refusals if r.op == "cond"]
    assert "might then not end" in refusal.reason


def test_a_size_that_floats_round_otherwise_is_refused():
    def resized(factor):
        model = Function(lambda x: F.interpolate(x, scale_factor=factor))
        return kilnrt.explain(model, [Input((1, 2, Dim("length", min=4, max=200)))]).refusals

    assert int(100 * 0.57) == 56 and "cannot compute the size" in resized(0.57)[0].reason
    assert resized(0.75) == []


def test_a_pool_whose_last_window_comes_and_goes_is_refused():
    model = nn.MaxPool2d(2, 3, ceil_mode=True).eval()
    assert "last, partial window" in kilnrt.explain(model, [IMAGES]).refusals[0].reason


def detection_head(weight, bias, x):
    from torchvision import ops

    image = (x[0, 0, :3, :1] > 0).to(x.dtype) * (x.shape[0] - 1)
    corners = x[0, 1, :3, :2] * 6 + 4
    boxes = torch.cat([image, corners, corners + x[0, 2, :3, :2].abs() * 9], 1)
    offsets, mask = x[:, :, 1:-1, 1:-1].repeat(1, 9, 1, 1) * 2, x[:, :2, 2:, 2:].repeat(1, 9, 1, 1).sigmoid()
    return (
        ops.roi_align(x, boxes, (3, 2), 0.5, 2), ops.roi_align(x, boxes, 2, 1.0, 3, aligned=True),
        ops.deform_conv2d(x, offsets, weight, bias, mask=mask),
        ops.deform_conv2d(x, offsets[:, :18, ::2], weight, stride=(2, 1), padding=1, dilation=2),
    )  # fmt: skip


@pytest.mark.gpu
def test_torchvisions_ops_match():
    pytest.importorskip("torchvision")
    model = Function(detection_head, weight=torch.randn(6, 2, 3, 3), bias=torch.randn(6))
    described = Input((2, 4, 10, 12))
    fast = compile_on("cuda", model, [described], require_full_compilation=True)
    for _ in range(10):
        x = draw(described)
        assert_close(fast(x), model(x))
