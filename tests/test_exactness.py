"""Integers, type promotion, empty tensors and host work give what the source gives."""

import pytest
import torch
from support import Function, assert_close, backends_of, compile_on, mlp, python, shift

import kilnrt
from kilnrt import Dim, Input

BIG = 2**40 + 1


def as_one_engine(device, function, *inputs):
    """Without a GPU the engine is only built, and PyTorch runs the optimised graph."""
    model, inputs = Function(function), [x.to(device) for x in inputs]
    if device == "cpu":
        kilnrt.build_engine(model, inputs)
    described = [Input(x.shape, example=x, values=(1, 5)) for x in inputs]
    fast = compile_on(device, model, described, require_full_compilation=True)
    assert_close(fast(*inputs), model(*inputs), 0)


def test_integers_never_pass_through_floats(device):
    def function(wide, narrow):
        return [
            result
            for x in (wide, narrow)
            for result in (
                x % 32, x % -32, x.fmod(32), x // 32, x // -7, x.div(7, rounding_mode="trunc"), x % (x // 3 * 2 + 1),
                x**3, x & 31, x ^ (x >> 3), x == 18542496, x.clamp(max=18542493), x.sum(), x.cumsum(0), x.amax(),
                x.sort()[0], x.topk(2)[0], torch.where(x > 18542494, x, 16777217),
            )
        ]  # fmt: skip

    numbers = [18542495, 18542496, 2147483647, -18542495, -2147483647, -33, 0]
    wide = torch.tensor([*numbers, BIG, BIG + 1, -BIG, 2**62 + 1])
    as_one_engine(device, function, wide, torch.tensor(numbers, dtype=torch.int32))


def test_an_int64_keeps_its_type_and_value_on_both_sides_of_pytorch(device):
    def function(x):
        made = (x + 1) * 3 - x * 2 - 2
        return made, (shift(made, 1) - 1) * 1 + x % 2 + 1

    model, x = Function(function), torch.tensor([BIG - 1, -BIG, 2**53 + 1, 5], device=device)
    assert backends_of(kilnrt.explain(model, (x,))) == ["tensorrt", "eager", "tensorrt"]
    found = compile_on(device, model, (x,))(x)
    assert found[0][0].item() == BIG
    assert_close(found, model(x), 0)


def test_promotion(device):
    def function(p, q, odd, small, half, scores):
        best = scores.argmax(1, keepdim=True)
        return (
            p + q, p * q, p ^ q, p > q, p.maximum(q), p.sum(), p.cumsum(0), p + 1, p * 0.5, p / 2, p + small,
            odd * 0.5, odd / 2, odd + small, small + odd[0], small * 2, small.sum(), odd > 2.5, odd == 3.0,
            odd.clamp(1.5, 6), torch.where(p, odd, 0.5), half + odd, half * scores[0, 0], half + scores[0],
            torch.cat([p, small, half]), best, torch.zeros_like(scores).scatter(1, best, 1),
            odd.scatter(0, best[0], best[1]),
        )  # fmt: skip

    p, q = torch.tensor([True, True, False, False]), torch.tensor([True, False, True, False])
    odd, scores = torch.tensor([1, 3, -5, 7]), torch.tensor([[0.5, 2, 1, 2], [4, -1, 0, 0.25]])
    as_one_engine(device, function, p, q, odd, odd.int() * 3, torch.tensor([0.5, 1.5, -2, 8]).half(), scores)


def over_rows(layer, x):
    hidden = layer(x)
    return (
        hidden,
        hidden.sum(0),
        hidden.prod(0),
        hidden.amax(1),
        (hidden > 0).all(0),
        hidden.T @ hidden,
        hidden.cumsum(0),
    )


@torch.no_grad()
def check_rows(device, rows, counts):
    model = Function(over_rows, layer=mlp()).to(device)
    fast = compile_on(device, model, [Input((rows, 16))])
    for count in counts:
        assert_close(fast(x := torch.randn(count, 16, device=device)), model(x))


def test_an_empty_input(device):
    check_rows(device, 0, [0])


def test_work_along_an_axis_that_may_be_empty_is_refused():
    inputs = [Input((Dim("rows", min=0, opt=3, max=6), 16))]
    report = kilnrt.explain(Function(over_rows, layer=mlp()), inputs, min_block_size=0)
    assert [refusal.op.split(".")[1] for refusal in report.refusals] == ["sum", "prod", "all", "matmul", "cumsum"]
    assert all("empty at rows=0" in refusal.reason for refusal in report.refusals)


@pytest.mark.gpu
def test_a_dim_that_reaches_zero():
    """In a process of its own, which a fault on the GPU would spoil."""
    done = python("-c", "from test_exactness import *; check_rows('cuda', Dim('n', min=0, opt=3, max=6), [3, 0, 6, 0])")
    assert done.returncode == 0, done.stderr[-3000:]


def test_an_empty_tensor_in_between(device):
    def function(layer, x):
        nothing = layer(x)[:, :0]
        return nothing, nothing.long(), nothing.sum(1) + layer(x)[:, 0], torch.cat([nothing, layer(x)], 1) * 2

    model, x = Function(function, layer=mlp()).to(device), torch.randn(4, 16, device=device)
    assert "tensorrt" in backends_of(kilnrt.explain(model, (x,)))
    assert_close(compile_on(device, model, (x,))(x), model(x))


@pytest.mark.gpu
def test_work_that_the_model_moves_to_the_host_stays_there():
    def function(layer, x):
        on_host = layer(x).cpu()
        return layer(x), on_host, (on_host > 0).long().cumsum(1) & 5, layer(on_host.tanh().cuda())

    model = Function(function, layer=mlp()).cuda()
    fast = compile_on("cuda", model, (torch.randn(4, 16, device="cuda"),))
    assert any("on the CPU" in refusal.reason for refusal in fast.report.refusals)
    assert "tensorrt" in backends_of(fast.report)
    for _ in range(3):
        found = fast(x := torch.randn(4, 16, device="cuda"))
        assert [y.device.type for y in found] == ["cuda", "cpu", "cpu", "cuda"]
        assert_close(found, model(x))
