"""`torch.compile` with kilnrt as its back end, against the same code in eager PyTorch."""

import copy
import gc
import weakref

import pytest
import torch
from support import Function, assert_close, mlp, trained_like
from torch import nn

import kilnrt.api
from kilnrt import KilnError
from kilnrt.compiled.model import CompiledModel
from kilnrt.dynamo import backend

LEFT = "leaves a graph"
pytestmark = pytest.mark.filterwarnings(f"error:kilnrt {LEFT}")


class Watch:
    """What was built, and how many calls a program answered."""

    def __init__(self):
        self.programs, self.answers = [], 0


@pytest.fixture(autouse=True)
def watch(monkeypatch):
    torch.compiler.reset()
    seen, build, call = Watch(), kilnrt.api.compile, CompiledModel.call_flat

    def built(*args, **kwargs):
        program = build(*args, **kwargs)
        seen.programs.append(weakref.ref(program))
        return program

    def called(program, leaves):
        results = call(program, leaves)
        seen.answers += 1
        return results

    monkeypatch.setattr(kilnrt.api, "compile", built)
    monkeypatch.setattr(CompiledModel, "call_flat", called)
    return seen


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend=backend, dynamic=dynamic, options={"backends": ["eager"]} | options)


def test_both_sides_of_a_graph_break_are_compiled(device, watch):
    def branching(first, second, x):
        y = first(x)
        return second(y) if x.sum() > 0 else y.relu() - 1

    model = Function(branching, first=mlp(), second=mlp()).to(device)
    fast = compiled(model, backends=["fused", "eager"])
    for sign in (1, -1, 1):
        x = sign * torch.rand(3, 16, device=device)
        assert_close(fast(x), model(x), 3e-3)
    assert (len(watch.programs), watch.answers) == (3, 6)


def test_sizes_outside_the_first_range(watch):
    model = trained_like(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    fast = compiled(model, dynamic=True)
    for rows, builds in ((3, 1), (2, 1), (16, 1), (100, 2), (200, 2), (5, 2), (1, 3)):
        x = torch.randn(rows, 4)
        assert_close(fast(x), model(x))
        assert len(watch.programs) == builds
    assert watch.answers == 7


def test_a_branch_on_a_size(watch):
    model = Function(lambda x: (x.view(-1, 2).sum(1) if x.shape[0] % 2 == 0 else x * x.shape[0], x.shape[0] + 1))
    fast = compiled(model, dynamic=True)
    for size in (6, 7, 8, 9, 40):
        x = torch.randn(size)
        assert_close(fast(x), model(x))
    assert watch.answers == 5


@pytest.mark.parametrize("declared", [False, True])
def test_a_graph_with_indices_runs_only_sizes_that_the_user_vouched_for(declared, watch):
    model = Function(lambda table, ids: table(ids) + table(torch.arange(ids.shape[0])), table=nn.Embedding(12, 4))
    fast = compiled(model, dynamic=None if declared else True)
    for length in (4, 9, 6):
        ids = torch.randint(12, (length,))
        if declared:
            torch._dynamo.mark_dynamic(ids, 0, min=3, max=12)
        assert_close(fast(ids), model(ids))
    (dim,) = watch.programs[-1]().signature.dims
    assert (dim.min, dim.max, len(watch.programs)) == ((3, 12, 1) if declared else (4, 9, 2))


def test_a_bad_first_call_does_not_cost_the_graph_its_program(watch):
    model = Function(lambda table, ids: table(ids), table=nn.Embedding(12, 4))
    fast = compiled(model)
    with pytest.raises(IndexError):
        fast(torch.tensor([12]))
    assert_close(fast(torch.tensor([11])), model(torch.tensor([11])))
    assert watch.answers == 1


CHANGES = {
    "state dict": lambda model: model.load_state_dict(mlp().state_dict()),
    "one element through data": lambda model: model[2].bias.data[3:4].add_(1),
    "signs through data": lambda model: model[0].weight.data.neg_(),
    "rows swapped through data": lambda model: model[0].weight.data.copy_(model[0].weight.flip(0)),
    "new data": lambda model: setattr(model[0].weight, "data", model[0].weight * 2),
    "new parameter": lambda model: setattr(model[2], "bias", nn.Parameter(model[2].bias + 1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_give_new_answers(change, device, watch):
    model, x = mlp().to(device), torch.randn(3, 16, device=device)
    fast = compiled(model)
    before = fast(x)
    CHANGES[change](model)
    assert not torch.allclose(model(x), before, atol=1e-2)
    assert_close(fast(x), model(x))
    gc.collect()
    assert [program() is None for program in watch.programs] == ([True, False] if "new" in change else [False])


def test_weights_that_keep_changing_are_left_to_pytorch_until_they_rest(monkeypatch, watch):
    refits, refit = [], CompiledModel.refit
    monkeypatch.setattr(CompiledModel, "refit", lambda *args, **kwargs: refits.append(refit(*args, **kwargs)))
    model, x = mlp(), torch.randn(3, 16)
    fast = compiled(model)
    for _ in range(20):
        assert_close(fast(x), model(x))
        model[2].bias.data.add_(1)
    assert len(refits) == 4
    for _ in range(64):
        watch.answers = 0
        assert_close(fast(x), model(x))
    assert (len(refits), len(watch.programs), watch.answers) == (5, 1, 1)


def test_an_input_is_written_once_when_the_weights_have_changed(watch):
    model = Function(lambda layer, total, x: total.add_(layer(x)) * 2, layer=nn.Linear(4, 4))
    fast, x, (found, wanted) = compiled(model), torch.randn(4), (torch.zeros(4), torch.zeros(4))
    for _ in range(3):
        assert_close((fast(found, x), found), (model(wanted, x), wanted))
        model.layer.bias.data.add_(1)
    assert (len(watch.programs), watch.answers) == (1, 3)


def test_the_kernel_notices_a_change_of_any_element(device):
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    from kilnrt.dynamo.checksum import Checksums

    flat = torch.randn(40_003, device=device).half()
    tensors = [flat[1:], torch.randn(5, 7, device=device).T[:, ::2], torch.ones(3, dtype=torch.int8, device=device)]
    checksums, seen = Checksums([*tensors, torch.empty(0, device=device)]), set()

    def is_new():
        found = checksums.start()() if device == "cuda" else checksums.launch() or checksums.read()
        return found not in seen and not seen.add(found)

    assert is_new() and not is_new()
    for tensor, place in ((0, 0), (0, 32_767), (0, -1), (1, (-1, -1)), (2, -1)):
        tensors[tensor][place] *= -1
        assert is_new()
    for shift in (2, 2048):  # The same words in other columns, and in other rows.
        flat[:4096] = flat[:4096].roll(shift)
        assert is_new()


def test_frozen_weights_are_not_read_again(watch):
    model, x = mlp(), torch.randn(3, 16)
    fast = compiled(model, frozen_weights=True)
    before = fast(x)
    model[2].bias.add_(1)
    assert_close(fast(x), before)


def test_modules_that_share_a_graph_keep_their_own_weights(watch):
    models, x = [Function(lambda layer, x: layer(x), layer=nn.Linear(4, 4)) for _ in range(6)], torch.randn(2, 4)
    for model, fast in [(model, compiled(model)) for model in models] * 2:
        assert_close(fast(x), model(x))
    assert (len(watch.programs), watch.answers) == (6, 12)


def test_numbers_that_never_repeat_cause_few_builds(watch):
    def scaled(x, count, scale):
        return x * count + scale

    fast, x = compiled(scaled, dynamic=True), torch.randn(3)
    for count in range(2, 50):
        assert_close(fast(x, count, count / 7), scaled(x, count, count / 7))
    assert len(watch.programs) == 6


def test_writes_views_and_strides_cross_a_graph_break(watch):
    def aliasing(calls, x):
        calls.add_(1)
        y = x * calls
        left, turned, row = y.chunk(2, 1)[1], y.t() + 1, x[1]
        torch._dynamo.graph_break()
        left.mul_(2)
        row.sub_(1)  # These inputs share memory, so PyTorch runs this part.
        torch._dynamo.graph_break()
        return y + 1, turned.t().view(-1) * 2

    model = Function(aliasing, calls=torch.zeros(()))
    twin, fast = copy.deepcopy(model), compiled(model, dynamic=True)
    for rows in (3, 5):
        x = torch.randn(rows + 1, 4)[1:]
        same = x.clone()
        assert_close((fast(x), x, model.calls), (twin(same), same, twin.calls))
    assert watch.answers == 4


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"])
def test_under_another_mode(mode, watch):
    with mode():
        model, x = mlp(), torch.randn(3, 16)
        assert_close(compiled(model)(x), model(x), 2e-2)
    assert watch.answers == 1


def test_gradients_come_from_pytorch_with_a_warning(watch):
    model, x = mlp(), torch.randn(3, 16)
    fast = compiled(model)
    with torch.enable_grad(), pytest.warns(match=f"{LEFT}.*needs gradients.*no_grad"):
        found, wanted = (torch.autograd.grad(run(x).sum(), model[0].weight) for run in (fast, model))
    assert_close(found, wanted)
    assert not watch.programs
    assert_close(fast(x), model(x))
    assert watch.answers == 1


def test_training_mode_is_left_to_pytorch():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(8, 4)
    twin = copy.deepcopy(model)
    with pytest.raises(KilnError, match="training mode"):
        compiled(model, require_full_compilation=True)(x)
    with pytest.warns(match=f"{LEFT}.*training mode"):
        assert_close(compiled(model)(x), twin(x))
    assert_close(model.state_dict(), twin.state_dict())


def test_a_change_of_grad_mode_outlasts_the_graph():
    def enabling(x):
        torch.set_grad_enabled(True)
        return x + 1

    with pytest.warns(match=f"{LEFT}.*settings"):
        compiled(enabling)(torch.ones(2))
    assert torch.is_grad_enabled()


def test_a_misspelt_option_is_named():
    with pytest.raises(Exception, match="Did you mean 'precision'"):
        compiled(mlp(), presicion="fp16")(torch.ones(1, 16))
