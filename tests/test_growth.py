"""Large and deep graphs. Work is counted in calls, which unlike time does not depend on the machine."""

import cProfile
import pstats

import pytest
import torch
import torch.nn.functional as F
from stage_models import SHAPES
from support import Function, assert_close
from torch import nn

import kilnrt
from kilnrt.backends.base import Target
from kilnrt.backends.fused.fusion import schedule
from kilnrt.compiled.compiling import prepare, reference_checks
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.frontends import source as sources
from kilnrt.frontends.capture import capture
from kilnrt.ir.nodes import aten, value
from kilnrt.ir.serialize import decode_graph, encode_graph
from kilnrt.passes import optimize
from kilnrt.passes.selection import Selector
from kilnrt.planner.measured import measure
from kilnrt.planner.plan import build_plan, split
from kilnrt.planner.reference import Reference

X = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))


def repeated(step, turns):
    def run(x):
        for _ in range(turns):
            x = step(x)
        return x

    return Function(run)


def decaying(ops):
    """Each weight's recipe holds those of all before it."""

    def run(weight, x):
        for _ in range(ops // 2):
            x = x + (weight := weight * 0.99)
        return x

    return Function(run, weight=torch.ones(8)), X


def masked(x):
    chosen = (x > 0).nonzero().unbind(1)
    return torch.zeros_like(x).index_put(chosen, x[chosen] * 2) - 0.1


MODELS = {name: SHAPES[name] for name in ("fan", "broken", "unrolled")} | {
    "decaying": decaying,
    "masks": lambda ops: (repeated(masked, ops // 10), X),
    "views": lambda ops: (repeated(lambda x: x.reshape(4, 16).t(), ops // 2), X),
    "attention": lambda ops: (repeated(lambda x: F.scaled_dot_product_attention(x, x, x, x), ops), X[None, None]),
}


def captured(model, *inputs):
    source = sources.read(model.eval(), inputs, None)
    return source, capture(source)


def optimised(model, *inputs):
    _, graph = captured(model, *inputs)
    optimize(graph, None, Selector(), Selector())
    return graph


def calls_by_stage(model, x):
    (source, graph), target = captured(model, x), Target(kilnrt.Device("cpu"), Options(), Events())
    stages = {
        "passes": lambda: optimize(graph, torch.float16, Selector(), Selector()),
        "weights": lambda: graph.weights.settle(graph.fx.nodes),
        "checks": lambda: Reference(source, graph, torch.device("cpu")),
        "partition": lambda: split(graph, "tensorrt", Options()),
        "eager": lambda: build_plan(split(graph, "eager", Options()), target),
        "encode": lambda: encode_graph(graph),
    }
    return {name: calls_of(stage) for name, stage in stages.items()}


def calls_of(function):
    (profile := cProfile.Profile()).runcall(function)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("name", MODELS)
def test_ten_times_the_ops_take_at_most_twelve_times_the_calls(name):
    _, small, large = (calls_by_stage(*MODELS[name](ops)) for ops in (10, 50, 500))  # The first one imports.
    assert {stage: large[stage] / count for stage, count in small.items() if large[stage] > 12 * count} == {}


def test_partitioning_grows_in_step_with_the_sizes_that_data_decides():
    def calls(count):
        model = repeated(lambda x: x + x[x.sum(1) > 0].tanh().sum(0) / 1000, count)
        prepared = prepare(model, (X,), None, "cpu", options := Options(), Events())
        checks = reference_checks(prepared, options, Events())
        graph = measure(prepared.graph, checks, Target(prepared.device, options, Events()))
        assert len(graph.signature.dims) == count
        return calls_of(lambda: split(graph, "tensorrt", options))

    _, small, large = map(calls, (1, 5, 50))
    assert large <= 12 * small


def test_a_run_of_views_can_be_longer_than_pythons_stack():
    views = repeated(lambda x: x.reshape(4, 16).t(), 550)
    model, image = Function(lambda views, x: views(x).float(), views=views), torch.arange(64, dtype=torch.uint8)
    assert kilnrt.compile(model, (image,), device="cpu", cache=False)(image).equal(model(image))
    (region,) = split(optimised(nn.Sequential(nn.Tanh(), views), X), "fused", Options()).regions
    assert 1 < len(schedule(region).tasks) < 100


def test_ops_with_very_many_operands_are_rewritten_like_others():
    def heads(layers, x):
        results = [y * y.sigmoid() for y in (layer(x).view(-1) for layer in layers)]
        return torch.cat(results), results, [x.exp() for _ in layers]

    model = Function(heads, layers=nn.ModuleList(nn.Linear(8, 8) for _ in range(140)))
    graph = optimised(model, X)
    assert [graph.count(op.default) for op in (aten.linear, aten.cat, aten.exp, aten.silu, aten.alias)] == [
        1,
        1,
        1,
        140,
        0,
    ]
    assert_close(kilnrt.compile(model, (X,), device="cpu", cache=False)(X), model(X))


def test_like_masks_select_different_counts():
    graph = optimised(Function(lambda a, b: ((a > 0).nonzero(), (b > 0).nonzero(), (a.exp() > 0).nonzero())), X, -X)
    decoded = decode_graph(encode_graph(graph), graph.signature, {}, torch.device("cpu"))
    assert len({str(value(result).shape[0]) for result in decoded.outputs}) == 3


@pytest.mark.parametrize("second", [lambda x, y: x.lerp(y, 0.75), lambda x, y: y.lerp(y, 0.25)])
def test_like_ops_share_a_decomposition_only_with_the_same_arguments(second):
    model = Function(lambda x, y: (x.lerp(y, 0.25), second(x, y), y.lerp(x, 0.25)))
    parts = split(optimised(model, X, X.T.clone()), "tensorrt", Options(min_block_size=1))
    assert not parts.refusals and not parts.graph.count(aten.lerp.Scalar)
    whole = build_plan(split(parts.graph, "eager", Options()), Target(kilnrt.Device("cpu"), Options(), Events()))
    assert_close(tuple(whole.executor.run([X, X.exp()], ())), model(X, X.exp()))
