"""Sizes that depend on data: the host measures them, and what follows is compiled."""

import pytest
import torch
from faulty import BuiltByTensorRT, install
from support import Function, assert_close, mlp
from torch import nn

import kilnrt
from kilnrt import Dim, Input
from kilnrt.runtime.measured import MeasuredStep


class Voice(nn.Module):
    """Each token lasts for as many frames as its duration says, and a decoder turns the frames into samples."""

    def __init__(self):
        super().__init__()
        self.encoder = mlp()
        self.decoder = nn.Sequential(nn.Conv1d(16, 8, 3), nn.ReLU(), nn.ConvTranspose1d(8, 1, 4, 2), nn.Tanh())

    def forward(self, tokens, durations):
        ends = durations.cumsum(0)
        count = ends[-1].item()
        torch._check(count >= 4)
        frames = torch.arange(count, device=ends.device)[:, None]
        path = ((frames < ends) & (frames >= ends - durations)).float()
        return self.decoder((path @ self.encoder(tokens)).t()[None]), count


@pytest.fixture
def compile_here(device, monkeypatch):
    """Engines are built on the CPU too, which proves their ranges, though PyTorch runs them there."""
    if device == "cpu":
        install(monkeypatch, inductor=BuiltByTensorRT())
    backends = "inductor" if device == "cpu" else "tensorrt"
    return lambda model, inputs: kilnrt.compile(model, inputs, device=device, backends=backends, repair=False)


@pytest.fixture
def served(monkeypatch):
    """For each run of a measured step, whether the compiled one served it."""
    log, select = [], MeasuredStep.select

    def logged(step, *given):
        log.append((chosen := select(step, *given))[0] is step.step)
        return chosen

    monkeypatch.setattr(MeasuredStep, "select", logged)
    return log


def compiled_ops(report):
    return {op for region in report.regions if region.backend != "eager" for op in region.ops}


def test_a_decoder_whose_length_is_predicted(device, compile_here, served, tmp_path):
    model, length = Voice().to(device).eval(), Dim("length", min=2, opt=6, max=12)
    fast = compile_here(model, [Input((length, 16)), Input((length,), torch.int64, values=(2, 5))])
    assert {"aten.convolution.default", "aten.tanh.default"} <= compiled_ops(fast.report)
    assert any("is compiled for 4 to" in note for note in fast.report.notes)
    fast.save(tmp_path / "voice.kiln")
    loaded = kilnrt.load(tmp_path / "voice.kiln", device=device)
    assert not any("Rebuilt" in note for note in loaded.report.notes)
    for program in (fast, loaded):
        for count, duration, is_compiled in ((6, 3, True), (6, 1, True), (6, 3, True), (12, 7, True), (3, 500, False)):
            given = torch.randn(count, 16, device=device), torch.full([count], duration, device=device)
            assert_close(program(*given), model(*given), 3e-3)
            assert served[-1] is is_compiled
    with pytest.raises(RuntimeError, match=">= 4"):
        fast(torch.randn(2, 16, device=device), torch.ones(2, dtype=torch.int64, device=device))


def test_rows_chosen_by_a_mask_even_none_or_one(device, compile_here, served):
    def function(m, x):
        rows = m(x[x[:, 0] > 0])
        return rows, rows.sum(0) * 2, m(x)[x[:, 1] > 0].flatten().tanh().exp() + rows.shape[0]

    model = Function(function, m=mlp()).to(device)
    fast = compile_here(model, (torch.randn(32, 16, device=device),))
    assert {"aten.sum.dim_IntList", "aten.exp.default"} <= compiled_ops(fast.report)
    for count in (7, 0, 1, 32, 7):
        x = torch.randn(32, 16, device=device)
        x[:, 0] = count - torch.arange(32)
        assert_close(fast(x), model(x))
    assert set(served) == {True, False}


def test_one_mask_used_twice(device, compile_here):
    def function(x):
        first, second = ((x > 0).nonzero().unbind(1) for _ in range(2))
        return x.index_put(second, (x[first] * 3).exp().flip(0).sin())

    fast = compile_here(Function(function), (torch.randn(8, 8, device=device),))
    assert "aten.sin.default" in compiled_ops(fast.report) and sum("is compiled" in n for n in fast.report.notes) == 1
    assert_close(fast(x := torch.randn(8, 8, device=device).clamp(max=1)), function(x), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["tensorrt", "eager"])
def test_products_before_a_size_leave_tf32_when_it_changes_that_size(backend):
    """The CPU's answers are exact, and so many values lie near the threshold that TF32 moves some across."""

    def function(first, x):
        chosen = first(x).flatten()[: 1 << 12]
        return chosen[chosen.mul(4).frac().abs() < 0.5].sin().tanh().exp()

    model = Function(function, first=nn.Conv2d(64, 64, 3))
    fast = kilnrt.compile(model, (torch.randn(1, 64, 18, 18),), backends=backend)
    assert [(repair.origins[0].split()[0], "TF32" in repair.remedy) for repair in fast.report.repairs] == [
        ("first", True)
    ]


def test_random_draws_keep_their_order(device):
    model = Function(lambda m, x: torch.randn_like(m(x)) + torch.randn_like(x) * 2, m=mlp())
    fast = kilnrt.compile(model, (torch.ones(4, 16),), device=device, backends="tensorrt", repair=False)
    explained = kilnrt.explain(model, (torch.ones(4, 16),))
    assert [region.backend for region in explained.regions][:2] == ["tensorrt", "eager"] and fast.report.checks


def test_a_rebuilt_file_measures_again_and_draws_its_own_numbers(monkeypatch, tmp_path):
    install(monkeypatch, inductor=BuiltByTensorRT())
    model = Function(lambda voice, *given: voice(*given)[0] + torch.rand(1), voice=Voice())
    inputs = [Input((6, 16)), Input((6,), torch.int64, values=(2, 5))]
    kilnrt.compile(model, inputs, device="cpu", backends="inductor").save(tmp_path / "model.kiln")
    monkeypatch.setattr("kilnrt.artifact.manifest.Manifest.mismatch", lambda *_: "it was built elsewhere")
    loaded = kilnrt.load(tmp_path / "model.kiln", device="cpu")
    assert "aten.convolution.default" in compiled_ops(loaded.report) and "random" in loaded.report.reference
    given = torch.randn(6, 16), torch.full([6], 4)
    assert_close(*(torch.manual_seed(1) and program(*given) for program in (loaded, model)))


def test_a_size_from_an_op_with_several_results(device, compile_here):
    def function(x):
        found, counts = torch.unique(x, return_counts=True)
        return ((found * counts + 1) * 3).float().sqrt()

    fast = compile_here(Function(function), [Input((40,), torch.int64, values=(0, 20))])
    assert "aten.sqrt.default" in compiled_ops(fast.report)
    assert_close(fast(x := torch.arange(40, device=device) % 7), function(x))


def test_a_decoder_in_half_precision(device):
    model, inputs = Voice().to(device).eval(), [Input((6, 16)), Input((6,), torch.int64, values=(2, 5))]
    fast = kilnrt.compile(model, inputs, device=device, precision="fp16", backends="tensorrt", repair=False)
    given = torch.randn(6, 16, device=device), torch.full([6], 3, device=device)
    assert_close(fast(*given), model(*given), 1e-2)
