"""What the fused back end refuses can go to TensorRT or Inductor, in the same plan."""

import pytest
import torch
from support import Function, assert_close, backends_of, mlp, relative_error, shift

import kilnrt
from kilnrt.backends.base import Target
from kilnrt.backends.fused import FusedBackend
from kilnrt.backends.fused.support import LIBRARY_WINS
from kilnrt.backends.pytorch import TorchBackend
from kilnrt.compiled.compiling import prepare
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.planner.plan import build_plan, split
from kilnrt.planner.timing import interleaved_ms


def scattered(x, times):
    """A run of ops that no template covers."""
    for _ in range(times):
        x = x.atan().flip(1).sinh()
    return x


def graph_of(function, **options):
    model = Function(function, first=mlp(), second=mlp())
    return model, prepare(model, (torch.ones(4, 16),), None, "cpu", Options.parse(**options), Events()).graph


def test_each_back_end_takes_what_the_one_before_left():
    _, graph = graph_of(lambda first, second, x: shift(second(scattered(first(x), 2)), 1))
    parts = split(graph, "fused+tensorrt", Options())
    assert [region.backend for region in parts.regions] == ["fused", "tensorrt", "fused", "eager"]
    assert {r.op for r in parts.refusals if r.backend == "tensorrt"} == {"kilnrt_tests.shift.default"}


def test_a_lone_op_is_not_worth_an_engine():
    _, graph = graph_of(lambda first, second, x: second(first(x).atan()))
    assert [r.backend for r in split(graph, "fused+tensorrt", Options()).regions] == ["fused", "eager", "fused"]


def test_an_op_that_a_library_runs_faster_goes_to_pytorch():
    _, graph = graph_of(lambda first, second, x: second(first(x).tanh()).tanh())
    graph.calls(torch.ops.aten.linear.default)[2].meta[LIBRARY_WINS] = True
    assert [r.backend for r in split(graph, "fused+eager", Options()).regions] == ["fused", "eager", "fused"]


def test_a_mixed_plan_builds_no_fused_region_again(monkeypatch):
    built = []
    monkeypatch.setattr(FusedBackend, "build", lambda _, *given: built.append(1) or TorchBackend(False).build(*given))
    model, graph = graph_of(lambda first, second, x: second(scattered(first(x), 2)))
    target = Target(kilnrt.Device("cpu"), Options(), Events())
    alone = build_plan(split(graph, "fused", Options()), target)
    mixed = build_plan(split(alone.partition.graph, "fused+inductor", Options()), target)
    assert [region.backend for region in mixed.partition.regions] == ["fused", "inductor", "fused"]
    assert len(built) == 2
    assert_close(alone.executor.run([x := torch.randn(4, 16)], ())[0], model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("other", ["tensorrt", "inductor"])
def test_a_mixed_plan_is_timed_saved_and_loaded(other, monkeypatch, tmp_path):
    def favouring_mixed(calls, device):
        return {name: ms if "+" in name else ms + 100 for name, ms in interleaved_ms(calls, device).items()}

    monkeypatch.setattr("kilnrt.planner.choose.interleaved_ms", favouring_mixed)
    model = Function(lambda first, second, x: second(scattered(first(x), 2)), first=mlp(64), second=mlp(64)).cuda()
    x = torch.randn(8, 64).cuda()
    fast = kilnrt.compile(model, (x,), precision="fp16", backends=["fused", other], repair=False)
    fast.save(tmp_path / "model.kiln")
    for program in (fast, kilnrt.load(tmp_path / "model.kiln")):
        assert program.report.plan == f"fused+{other}" and not program.report.notes
        assert backends_of(program.report) == ["fused", other, "fused"]
        assert relative_error(program(x), model(x)) < 5e-3
        assert [len(replayer.graphs) for replayer in program._executor.replayers] == [1]
