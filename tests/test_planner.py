"""Partitioning, and choosing among plans."""

import gc
import itertools
import json
import math

import pytest
import torch
from support import CustomInTheMiddle, Function, assert_close, backends_of, compile_on, mlp, shift
from torch import nn

import kilnrt
from kilnrt import Dim, Input, KilnError
from kilnrt.backends.pytorch import TorchStep
from kilnrt.backends.tensorrt.registry import CONVERTERS, Converter
from kilnrt.core.events import PlanChosen, PlanDropped
from kilnrt.ir.symbolic import size_range
from kilnrt.planner.accuracy import Expected

X = torch.ones(4, 16)


@pytest.fixture
def relu_converter(monkeypatch):
    def register(convert):
        monkeypatch.setitem(CONVERTERS, torch.ops.aten.relu.default, [Converter(convert, None, {})])

    return register


def test_a_refusal_names_the_op_the_module_the_line_and_the_reason():
    report = kilnrt.explain(nn.Sequential(CustomInTheMiddle()).eval(), (X,))
    (refusal,) = json.loads(json.dumps(report.to_dict()))["refusals"]
    assert (refusal["op"], refusal["reason"]) == ("kilnrt_tests.shift.default", "it has no converter")
    assert refusal["origin"].startswith("0 (support.py:")


@pytest.mark.parametrize(("size", "regions"), [(4, ["tensorrt", "eager"]), (5, ["eager"])])
def test_min_block_size(size, regions):
    report = kilnrt.explain(CustomInTheMiddle().eval(), (X,), min_block_size=size)
    assert backends_of(report) == regions
    assert any(f"min_block_size={size}" in refusal.reason for refusal in report.refusals)


def test_a_small_model_that_converts_whole_ignores_min_block_size():
    assert backends_of(kilnrt.explain(nn.ReLU(), (X,), min_block_size=9)) == ["tensorrt"]


@pytest.mark.parametrize(
    "name", ["relu", "aten.relu", "aten::relu", "torch.ops.aten.relu.default", torch.ops.aten.relu.default, "1"]
)
def test_torch_executed_ops_as_people_spell_them(name):
    report = kilnrt.explain(mlp(), (X,), torch_executed_ops={name}, min_block_size=1)
    assert [(r.backend, *r.ops) for r in report.regions][1] == ("eager", "aten.relu.default")


def test_a_name_that_matches_nothing_is_an_error():
    with pytest.raises(KilnError, match=r"'rellu', which is no op or module.*aten.relu"):
        kilnrt.explain(mlp(), (X,), torch_executed_ops="rellu")


def test_parallel_branches_share_their_engines():
    model = Function(lambda m, x: sum(shift(m(x * k), k).tanh() for k in range(2, 6)), m=mlp())
    assert backends_of(kilnrt.explain(model, (X,))) == ["tensorrt", "eager", "tensorrt"]


def test_a_converter_serves_only_its_versions(monkeypatch):
    later = Converter(lambda net, x, amount: x, None, {"tensorrt_rtx": (99, 0), "tensorrt": (99, 0)})
    monkeypatch.setitem(CONVERTERS, torch.ops.kilnrt_tests.shift.default, [later])
    assert "99.0 or later" in kilnrt.explain(CustomInTheMiddle().eval(), (X,)).refusals[0].reason


def test_a_model_without_inputs(device):
    model = Function(lambda m, seed: m(seed).tanh(), m=mlp(), seed=torch.randn(2, 16)).to(device)
    assert_close(kilnrt.compile(model, (), device=device)(), model())


def test_synthetic_lengths_fill_their_axis():
    model = Function(lambda x, lengths: x * (torch.arange(x.shape[1])[None] < lengths[:, None]))
    fast = kilnrt.compile(model, [Input((5, Dim("n", max=90))), Input((5,), torch.int64)], device="cpu")
    lengths = fast.synthetic_inputs((80,))[1]
    assert lengths[0] == lengths.max() == 80 and 40 <= lengths.min() < 80


def test_conditions_on_one_dim_are_reported_as_its_sizes():
    model = Function(lambda x: x + 1 if x.shape[0] % 8 != 3 and x.shape[0] % 8 != 4 else x)
    fast = kilnrt.compile(model, [Input((Dim("n", min=2, opt=8, max=16),))], device="cpu")
    assert "Calls are refused unless n is in 2, 5..10, 13..16." in fast.report.notes


def test_the_range_of_a_size_that_is_not_monotonic():
    assert size_range(("+", ("%", "n", 3), 1), [Dim("n", min=1, opt=4, max=7)]) == (1, 2, 3)


@pytest.mark.parametrize(
    ("wanted", "found", "passes"),
    [
        ([1.0, 2.0], [1.0, 2.0001], True), ([1.0, 2.0], [1.0, float("nan")], False), ([0.0, 0.0], [0.0, 0.1], False),
        ([1.0, float("nan")], [1.0, 5.0], True), ([1.0, float("-inf")], [1.0, 0.0], False),
        ([1.0, -3.4e38], [2.0, -3.4e38], False), ([1e-20, 2e-20], [1e-20, 3e-20], False),
        ([1.0] * 10**6, [1.0] * (10**6 - 1) + [1.5], False), ([2**40 + 1, 0], [2**40, 0], False),
    ],
)  # fmt: skip
def test_the_error_measure(wanted, found, passes):
    assert (Expected.of(torch.tensor(wanted)).error(torch.tensor(found)) < 1e-3) is passes


def test_a_program_that_is_wrong_only_now_and_then_is_refused(monkeypatch):
    runs, run = itertools.count(1), TorchStep.run
    monkeypatch.setattr("kilnrt.planner.checks._REPEAT_SECONDS", math.inf)
    monkeypatch.setattr(TorchStep, "run", lambda *given: [y + (next(runs) % 20 == 0) for y in run(*given)])
    with pytest.raises(KilnError, match="is off by"):
        compile_on("cpu", mlp(), (X,))


def test_inductor_runs_and_reloads(device, tmp_path):
    model = Function(lambda m, x: (m(x)[: x.shape[0] // 2 + 1].tanh() + 1, x.shape[0]), m=mlp()).to(device)
    fast = kilnrt.compile(model, [Input((Dim("batch", max=8), 16))], device=device, backends="inductor")
    fast.save(tmp_path / "model.kiln")
    for program in (fast, kilnrt.load(tmp_path / "model.kiln", device=device)):
        assert program.report.plan == "inductor"
        for count in (5, 5, 3, 3, 3):
            assert_close(program(x := torch.randn(count, 16, device=device)), model(x))


@pytest.mark.gpu
def test_the_fastest_plan_is_kept():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.InstanceNorm2d(8), nn.ReLU()).cuda().eval()
    report = kilnrt.compile(
        model, (torch.randn(2, 8, 32, 32).cuda(),), backends=["tensorrt", "eager", "inductor"]
    ).report
    latencies = {plan.name: plan.latency_ms for plan in report.plans}
    assert latencies.keys() == {"tensorrt", "eager", "inductor"}
    assert latencies[report.plan] <= 1.03 * min(latencies.values())


@pytest.mark.gpu
def test_a_spent_time_budget_skips_later_plans():
    report = kilnrt.compile(mlp().cuda(), (X.cuda(),), time_budget=0, backends=["tensorrt", "eager", "inductor"]).report
    assert sorted(plan.outcome for plan in report.plans) == ["chosen", "skipped", "skipped"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("convert", "reason"),
    [(lambda net, x: x, "is off by"), (lambda net, x: net.reduce("SUM", x, [1], True), "aten.relu.default in 1")],
    ids=["wrong", "broken"],
)
def test_a_bad_engine_is_dropped(relu_converter, convert, reason):
    relu_converter(convert)
    model, events = mlp().cuda(), []
    fast = kilnrt.compile(
        model, (x := torch.randn(4, 16).cuda(),), backends=["tensorrt", "eager"], repair=False, on_event=events.append
    )
    assert_close(fast(x), model(x))
    dropped, chosen = (event for event in events if isinstance(event, PlanDropped | PlanChosen))
    assert (dropped.plan, chosen.plan) == ("tensorrt", "eager") and reason in dropped.reason
    for build in (kilnrt.build_engine, lambda *given: compile_on("cuda", *given, repair=False)):
        with pytest.raises(KilnError, match=reason):
            build(model, (x,))


@pytest.mark.gpu
def test_many_engines_hold_no_memory_after_they_are_gone():
    model = nn.Sequential(*(CustomInTheMiddle() for _ in range(3))).cuda().eval()
    x = torch.randn(4096, 16).cuda()
    used = []
    for _ in range(3):
        compile_on("cuda", model, (x,))(x)
        gc.collect()
        torch.cuda.empty_cache()
        used.append(torch.cuda.memory_reserved())
    assert used[2] <= used[1]
