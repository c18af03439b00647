"""Results written to the caller's arrays, and inputs and results on the host."""

import copy
import functools

import ml_dtypes
import numpy as np
import pytest
import torch
from support import Function, assert_close, compile_on, mlp, shift

from kilnrt import Dim, Input, KilnError

BATCH = Dim("batch", min=1, opt=4, max=8)


@functools.cache
def nested(device):
    """A program with two tensors, a number and a string among its results, and its source."""
    model = Function(lambda m, x: {"y": m(x), "rest": (x * 2, x.shape[0], "tag")}, m=mlp()).to(device)
    return compile_on(device, model, [Input((BATCH, 16))], backends=["eager"]), model


@functools.cache
def plain(device):
    model = Function(lambda m, x: (m(x), x * 2), m=mlp()).to(device)
    return compile_on(device, model, [Input((BATCH, 16))]), model


def tensors(result):
    return result["y"], result["rest"][0]


def test_an_earlier_result_takes_the_next(device):
    fast, model = nested(device)
    first = fast(torch.randn(3, 16, device=device))
    for _ in range(3):
        second = fast(x := torch.randn(3, 16, device=device), out=first)
        assert all(new is old for new, old in zip(tensors(second), tensors(first), strict=True))
        assert_close(tensors(first), tensors(model(x)))
        assert second["rest"][1:] == (3, "tag")


def test_any_part_may_be_left_out(device):
    (fast, model), y = nested(device), torch.empty(4, 16, device=device)
    for out in (None, {}, {"y": y}, {"y": None, "rest": (y,)}):
        found = fast(x := torch.randn(4, 16, device=device), out=out)
        kept = copy.deepcopy(tensors(found))
        fast(-x)
        assert_close([kept, tensors(found)], [tensors(model(x))] * 2)
    assert found["rest"][0] is y


def test_strides_places_and_libraries(device):
    fast, model = plain(device)
    whole = torch.full((4, 33), 7.0, device=device)
    with torch.inference_mode():
        inferred = torch.empty(4, 16, device=device)
    for out in [
        (whole[:, :32:2], whole[:, 1:32:2]),
        (torch.empty(16, 4, device=device).T, torch.empty(4, 16)),
        (np.empty((4, 16), "f")[::-1], inferred),
    ]:
        x = torch.randn(4, 16, device=device)
        for given in (x, x.cpu(), x.cpu().numpy(), x.cpu().numpy()):
            for target in out:
                with torch.inference_mode():
                    target[...] = 0
            found = fast(given, out=out)
            assert found[0] is out[0] and found[1] is out[1]
            found = [torch.tensor(y.copy()) if isinstance(y, np.ndarray) else y for y in found]
            assert_close([y.to(device) for y in found], list(model(x)))
    assert (whole[:, 32] == 7).all()


def test_out_may_be_an_input(device):
    model = Function(lambda m, a, b: (b, a, m(a) + b), m=mlp()).to(device)
    fast = compile_on(device, model, [Input((BATCH, 16))] * 2)
    for _ in range(3):  # Launched directly at first, and then from a graph.
        a, b = torch.randn(2, 3, 16, device=device)
        wanted = copy.deepcopy(model(a, b))
        assert_close((a, b, fast(a, b, out=(a, b, None))[2]), wanted)


def test_what_does_not_fit_is_refused_and_nothing_is_written(device):
    (fast, _), x = plain(device), torch.randn(4, 16, device=device)
    good, wide = torch.zeros_like(x), torch.zeros(5, 16, device=device)
    for out, message in [
        ((good, wide), r"'out.1' is float32 of shape \[5, 16\], but the result is float32 of shape \[4, 16\]"),
        ((good, x.half()), "'out.1' is float16"),
        ((good, wide[:1].expand(4, 16)), "'out.1', so it must be a plain, writable array"),
        ((good, np.broadcast_to(np.zeros((4, 16), "f"), (4, 16))), "writable"),
        ((good, x.clone().requires_grad_()), "requires gradients"),
        ((good, [0.0] * 64), "must be a tensor or an array"),
        ((good, 0), "must be a tensor or an array, not int"),
        ((good, good), "shares memory"),
        ((wide[:4], wide[1:]), "'out.0', which shares memory with 'out.1'"),
        ((good, None, None), r"out must be a tuple with the items \[0, 1\]"),
        (good, "out must be a tuple"),
    ]:
        with pytest.raises(KilnError, match=message):
            fast(x, out=out)
        assert not good.any() and not wide.any()
    with pytest.raises(KilnError, match="for each result"):
        fast.call_flat([x], [good])


def test_a_refused_call_leaves_the_state(device):
    model = Function(lambda total, x: total.add_(x) * 2, total=torch.ones(4)).to(device)
    fast = compile_on(device, model, (x := torch.ones(4, device=device),), backends=["eager"])
    for out, message in ((x[:3].clone(), "shape"), (model.total, "shares memory")):
        with pytest.raises(KilnError, match=message):
            fast(x, out=out)
    assert fast(x, out=x).tolist() == [4] * 4 and model.total.tolist() == [2] * 4


def test_an_argument_named_out_goes_to_the_model():
    class Adding(torch.nn.Module):
        def forward(self, x, out=None):
            return x + 1 if out is None else x - out

    x, other, y = torch.randn(3, 4)
    fast = compile_on("cpu", Adding(), {"x": x, "out": other})
    assert_close(fast(x, out=other), x - other)
    assert fast.call_flat([x, other], out=[y])[0] is y and y.equal(x - other)
    with pytest.raises(KilnError, match="compiled without 'out'"):
        compile_on("cpu", Adding(), (x,))(x, out=other)


def test_bf16_through_numpy(device):
    model = Function(lambda x: (x * 2, x.sum() > 0))
    fast = compile_on(device, model, (torch.ones(4, device=device).bfloat16(),), backends=["eager"])
    for scale in (1, -1, 3):
        x = np.array([1.5, -2, 0.25, 300], ml_dtypes.bfloat16) * ml_dtypes.bfloat16(scale)
        doubled, positive = fast(x)
        assert (doubled.dtype, doubled.tolist(), positive.item()) == (np.float32, (x * 2).tolist(), scale > 0)
        for out in (np.empty(4, "f"), np.empty_like(x)):
            assert fast(x, out=(out,))[0] is out and out.tolist() == doubled.tolist()


@pytest.mark.parametrize("whole_graph", [True, False])
def test_numpy_results_outlive_later_calls(device, whole_graph):
    """Their sizes make the pinned memory grow."""

    def function(x, ids):
        return shift(x.flip(1) + 1, 1), ids * 2, x[:0], *(() if whole_graph else (ids.nonzero(), x.shape[0]))

    model, rows = Function(function), Dim("rows", min=1, opt=3, max=300)
    fast = compile_on(device, model, [Input((rows, 1001)), Input((rows,), torch.int8)], backends=["eager"])
    calls = [(torch.randn(count, 1001), torch.randint(3, (count,)).char()) for count in (3, 1, 300, 3, 1, 300) * 2]
    kept = [fast(x.numpy(), ids.numpy()) for x, ids in calls]
    for found, given in zip(kept, calls, strict=True):
        assert_close(list(map(torch.as_tensor, found)), list(map(torch.as_tensor, model(*given))), 0)


@pytest.mark.gpu
def test_host_input_is_free_at_once_and_the_call_does_not_wait():
    fast = compile_on("cuda", Function(lambda x: x + 1), (torch.ones(1000).cuda(),), backends=["eager"])
    for x in (torch.zeros(1000), torch.zeros(1000).pin_memory()):
        fast(x)
        torch.cuda.synchronize()
        torch.cuda._sleep(500_000_000)
        results = [fast(x.fill_(0))]
        assert not torch.cuda.current_stream().query()
        results += [fast(x.fill_(number)) for number in range(1, 6)]
        x.fill_(-1)
        assert [y.unique().tolist() for y in results] == [[number + 1] for number in range(6)]
