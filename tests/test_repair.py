"""A back end that fails is narrowed to the nodes at fault, and keeps the rest."""

import itertools
import random

import pytest
import torch
from faulty import BuiltByTensorRT, Faulty, install
from support import Function, assert_close, backends_of, mlp, relative_error
from torch import nn

import kilnrt
from kilnrt import Dim, Input, KilnError
from kilnrt.backends.base import NO_TF32
from kilnrt.backends.tensorrt.registry import CONVERTERS, Converter
from kilnrt.core.events import PhaseStarted, PlanRepaired
from kilnrt.ir.nodes import aten, only_user, value
from kilnrt.ir.origins import origins
from kilnrt.planner.choose import Planner
from kilnrt.planner.narrow import fewest


def deep(layers=100, odd=(61,), device="cpu"):
    """Residual layers, so that a fault in any of them reaches the result."""

    def layer(number):
        activation = nn.Softplus() if number in odd else nn.Tanh()
        return Function(lambda linear, f, x: x + f(linear(x)) * 0.3, linear=nn.Linear(16, 16), activation=activation)

    return nn.Sequential(*map(layer, range(layers))).to(device).eval()


def compiled(monkeypatch, backend, model, inputs=None, **options):
    install(monkeypatch, inductor=backend)
    return kilnrt.compile(model, inputs or (torch.randn(4, 16),), device="cpu", backends="inductor", **options)


def wrong_softplus(node, _):
    return (lambda y: y - 1) if node.target is aten.softplus.default else None


def moved_ops(report):
    return [region.ops for region in report.regions if region.backend == "eager"]


def register(monkeypatch, op, convert):
    monkeypatch.setitem(CONVERTERS, op, [Converter(convert, None, {})])


def int8_convolution(net, x, weight, bias, stride, padding, *_):
    """TensorRT for RTX 1.6 does not build this."""
    scale = net.constant(1 / 32, x.dtype)

    def rounded(tensor):
        quantized = net.layer("quantize", tensor, scale, net.trt.DataType.INT8).get_output(0)
        return net.output(net.layer("dequantize", quantized, scale, net.trt_dtype(x.dtype)), x.dtype)

    channels, _, *window = weight.static_shape
    empty, offsets = net.weights(None, x.dtype), net.weights(bias.constant, x.dtype)
    layer = net.layer("convolution_nd", rounded(x), channels, window, empty, offsets, padding_nd=padding)
    layer.set_input(1, rounded(weight).tensor)
    return net.output(layer, x.dtype)


def unbuildable(net, x, *_):
    """Every layer is accepted. Only the builder finds that the assertion cannot hold."""
    net.layer("assertion", net.constant(False), "never")
    return net.activation(x, "SOFTPLUS", alpha=1, beta=1)


@pytest.mark.parametrize("seed", range(20))
def test_the_search(seed):
    chooser, tests = random.Random(seed), []
    items = range(chooser.randint(4, 500))
    guilty = sorted(chooser.sample(items, chooser.randint(1, 3)))
    assert fewest(items, lambda some: tests.append(some) or set(guilty) <= set(some)) == guilty
    assert len(tests) <= 2 * len(guilty) * len(items).bit_length() and all(some == sorted(some) for some in tests)


def test_a_wrong_op_among_100_layers_is_moved_alone(monkeypatch, tmp_path):
    backend, model, events = Faulty(wrong_softplus), deep(), []
    fast = compiled(monkeypatch, backend, model, on_event=events.append)
    assert_close(fast(x := torch.randn(4, 16)), model(x))
    assert moved_ops(fast.report) == [{"aten.softplus.default": 1}] and len(backend.regions) <= 4
    (repair,) = fast.report.repairs
    assert repair.origins[0].startswith("61.activation") and repair.remedy == "moved out of inductor"
    assert "61.activation" in str(fast.report) and PlanRepaired("inductor", *repair.origins, repair.remedy) in events
    fast.save(tmp_path / "model.kiln")
    assert kilnrt.load(tmp_path / "model.kiln", device="cpu").report.repairs == [repair]


def test_all_wrong_ops_are_found_in_one_round(monkeypatch):
    fast = compiled(monkeypatch, Faulty(wrong_softplus), deep(12, odd=(2, 5, 9)))
    assert [repair.nodes for repair in fast.report.repairs] == [3]


def test_a_wrong_fusion_is_broken_and_nothing_moves(monkeypatch):
    def fault(node, is_stored):
        is_fused = not is_stored and node.target is aten.linear.default
        return (lambda y: -y) if is_fused and only_user(node).target is aten.softplus.default else None

    model = deep(12, odd=(2, 4, 7, 9))
    fast = compiled(monkeypatch, Faulty(fault), model)
    assert_close(fast(x := torch.randn(4, 16)), model(x))
    assert backends_of(fast.report) == ["inductor"]
    assert [(r.remedy, r.nodes) for r in fast.report.repairs] == [("broke the fusion", 8)]


def test_ops_that_fail_together_need_not_be_neighbours(monkeypatch):
    class Picky(Faulty):
        def build(self, region, target):
            fusable = set(region.nodes) - set(region.outputs)
            for node in region.nodes:
                if node.target is aten.maximum.default and fusable.issuperset(node.all_input_nodes):
                    raise KilnError("It cannot fuse these.")
            return super().build(region, target)

    def function(layers, x):
        shared = x.cos()
        for layer in layers:
            x = torch.maximum(layer(x), shared)
        return x

    fast = compiled(monkeypatch, Picky(), Function(function, layers=nn.ModuleList(mlp() for _ in range(8))))
    (repair,) = fast.report.repairs
    assert repair.ops == ("aten.cos.default", "aten.linear.default", "aten.maximum.default")
    assert repair.nodes == 1 + 1 + 8  # Without any one of its readers, the cosine would be stored.


def test_an_op_that_is_wrong_in_fp16_alone_is_raised(monkeypatch):
    def fault(node, _):
        return (lambda y: y * 2) if origins(node)[0].module == "3.linear" and value(node).dtype == torch.half else None

    def in_products(node, is_stored):
        return fault(node, is_stored) if node.target is aten.linear.default else None

    model = deep(6, odd=())
    fast = compiled(monkeypatch, Faulty(in_products), model, precision="fp16")
    assert relative_error(fast(x := torch.randn(4, 16)), model(x)) < 5e-3
    assert backends_of(fast.report) == ["inductor"]
    assert [(r.remedy, r.ops) for r in fast.report.repairs] == [("raised to FP32", ("aten.linear.default",))]


def test_rounding_that_adds_up_takes_the_products_out_of_tf32(monkeypatch):
    def fault(node, _):
        return None if NO_TF32 in node.meta else lambda y: y * 1.002

    monkeypatch.setattr("kilnrt.planner.reference.coarsest_precision", lambda *_: "tf32")
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(8))).eval()
    report = compiled(monkeypatch, backend := Faulty(fault), model).report
    assert [(r.remedy, r.nodes) for r in report.repairs] == [("kept out of TF32", 8)] and len(backend.regions) == 3


def test_a_fault_at_the_largest_size_only(monkeypatch):
    def fault(node, _):
        return (lambda y: y + (len(y) == 8)) if node.target is aten.softplus.default else None

    model = deep(4, odd=(1,))
    fast = compiled(monkeypatch, Faulty(fault), model, [Input((Dim("batch", opt=3, max=8), 16))])
    assert_close(fast(x := torch.randn(8, 16)), model(x))
    assert "batch=8" in fast.report.repairs[0].fault


@pytest.mark.parametrize("spoil", [lambda y, run: y + (run % 5 == 4), lambda y, run: y[99]], ids=["race", "crash"])
def test_a_fault_that_comes_and_goes_or_raises(monkeypatch, spoil):
    runs = itertools.count()

    def fault(node, _):
        return (lambda y: spoil(y, next(runs))) if node.target is aten.softplus.default else None

    fast = compiled(monkeypatch, Faulty(fault), deep(6, odd=(3,)))
    assert moved_ops(fast.report) == [{"aten.softplus.default": 1}]


def test_an_op_with_several_results_moves_with_them(monkeypatch):
    def fault(node, _):
        return (lambda y: (y[0] + 1, y[1])) if node.target is aten.topk.default else None

    model = Function(lambda m, n, x: n(m(x).topk(16).values), m=mlp(), n=mlp())
    assert compiled(monkeypatch, Faulty(fault), model).report.repairs[0].ops == ("aten.topk.default",)


def test_a_fault_behind_a_result_that_every_check_leaves_empty(monkeypatch):
    model = Function(lambda m, x: (scores := m(x))[scores > 100], m=deep(4, odd=(1,)))
    fast = compiled(monkeypatch, Faulty(wrong_softplus), model)
    assert fast.report.repairs[0].ops == ("aten.softplus.default",) and "No check gives" in fast.report.notes[0]
    assert_close(fast(x := torch.randn(4, 16) * 200), model(x))


def test_a_real_build_failure_among_100_layers(monkeypatch):
    register(monkeypatch, aten.softplus.default, unbuildable)
    fast = compiled(monkeypatch, backend := BuiltByTensorRT(), deep())
    assert moved_ops(fast.report) == [{"aten.softplus.default": 1}] and len(backend.regions) <= 12
    assert "could not build the engine" in fast.report.repairs[0].fault


def test_a_back_end_that_builds_nothing_is_given_up_soon(monkeypatch):
    backend = Faulty(lambda node, _: 1 / 0)
    with pytest.raises(KilnError, match="Not repaired: the back end fails on every op"):
        compiled(monkeypatch, backend, deep(20, odd=(3,)))
    assert len(backend.regions) <= 10


@pytest.mark.parametrize(
    ("options", "reason", "builds"),
    [({"repair": False}, "is allowed\n", 1), ({"time_budget": 0}, "the time to narrow it ran out", 1),
     ({"require_full_compilation": True}, "softplus.default in 1.activation .* is at fault", 2)],
)  # fmt: skip
def test_options_that_hold_a_repair_back(monkeypatch, options, reason, builds):
    with pytest.raises(KilnError, match=reason):
        compiled(monkeypatch, backend := Faulty(wrong_softplus), deep(3, odd=(1,)), **options)
    assert len(backend.regions) == builds


@pytest.mark.parametrize(("wrong_ms", "plan", "builds"), [(1.0, "inductor", 4), (3.0, "eager", 1)])
def test_beside_a_working_plan_only_a_faster_one_is_repaired(monkeypatch, wrong_ms, plan, builds):
    monkeypatch.setattr(Planner, "_names", lambda _: ["eager", "inductor"])
    monkeypatch.setattr(Planner, "_latencies", lambda _, plans: {n: 2.0 if n == "eager" else wrong_ms for n in plans})
    report = compiled(monkeypatch, backend := Faulty(wrong_softplus), deep(3, odd=(1,))).report
    assert (report.plan, len(backend.regions)) == (plan, builds)
    assert ("no faster than a plan that works" in report.plans[1].reason) is (plan == "eager")


@pytest.mark.gpu
def test_a_wrong_converter_among_100_layers(monkeypatch):
    register(monkeypatch, aten.softplus.default, lambda net, x, *_: x)
    model, events, x = deep(device="cuda"), [], torch.randn(4, 16).cuda()
    fast = kilnrt.compile(model, (x,), backends="tensorrt", on_event=events.append)
    assert_close(fast(x), model(x))
    assert backends_of(fast.report) == ["tensorrt", "eager", "tensorrt"]
    assert moved_ops(fast.report) == [{"aten.softplus.default": 1}]
    assert fast.report.repairs[0].origins[0].startswith("61.activation")
    builds = sum(isinstance(event, PhaseStarted) and event.name == "build engine" for event in events)
    print(builds, "builds", fast.report)
    assert builds <= 12


@pytest.mark.gpu
def test_a_converter_that_is_wrong_in_fp16_alone(monkeypatch):
    def convert(net, x, *_):
        return x if x.dtype == torch.half else net.activation(x, "SOFTPLUS", alpha=1, beta=1)

    register(monkeypatch, aten.softplus.default, convert)
    model, x = deep(3, odd=(1,), device="cuda").half(), torch.randn(4, 16).cuda().half()
    fast = kilnrt.compile(model, (x,), backends="tensorrt")
    assert relative_error(fast(x), model(x)) < 5e-3 and backends_of(fast.report) == ["tensorrt"]
    assert [(r.remedy, r.ops) for r in fast.report.repairs] == [("raised to FP32", ("aten.softplus.default",))]


@pytest.mark.gpu
def test_a_residual_block_with_a_projection_in_fp32():
    """On Hopper, TensorRT for RTX 1.6 builds an engine with a race for this first block of ResNet-50."""
    branch = nn.Conv2d(64, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 256, 1)
    model = Function(lambda a, b, x: a(x) + b(x), branch=nn.Sequential(*branch), shortcut=nn.Conv2d(64, 256, 1)).cuda()
    fast = kilnrt.compile(model, (x := torch.randn(1, 64, 56, 56).cuda(),), backends="tensorrt")
    print(fast.report)
    assert "tensorrt" in backends_of(fast.report)
    assert max(relative_error(fast(x * turn), model(x * turn)) for turn in range(1, 200)) < 3e-3


def test_an_int8_convolution_is_repaired(monkeypatch, device):
    """Where it builds, its rounding is beyond the tolerance, so it is at fault with any TensorRT."""
    register(monkeypatch, aten.convolution.default, int8_convolution)
    install(monkeypatch, inductor=BuiltByTensorRT())
    layers = mlp(32), nn.Conv2d(32, 32, 3, padding=1), mlp(32)
    model, x = nn.Sequential(*layers).to(device).eval(), torch.randn(1, 32, 32, 32, device=device)
    fast = kilnrt.compile(model, (x,), device=device, backends="inductor" if device == "cpu" else "tensorrt")
    assert relative_error(fast(x), model(x)) < 3e-3
    assert moved_ops(fast.report) == [{"aten.convolution.default": 1}]


@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "fp32_ops": "grid_sampler"}], ids=["fp32", "in fp16"])
def test_weighted_samples_on_a_computed_grid(device, options):
    """Users of TensorRT have reported silently wrong engines for both of these."""

    def function(features, offsets, weights, x):
        image, moves, shares = features(x), offsets(x).tanh(), weights(x).softmax(1)
        grids = moves.permute(0, 2, 3, 1).split(2, -1)
        samples = (nn.functional.grid_sample(image, grid * 0.2, align_corners=False) for grid in grids)
        return sum(sample * share for sample, share in zip(samples, shares.split(1, 1), strict=True))

    layers = {name: nn.Conv2d(8, width, 1) for name, width in (("features", 8), ("offsets", 8), ("weights", 4))}
    model, x = Function(function, **layers).to(device), torch.randn(2, 8, 12, 12, device=device)
    fast = kilnrt.compile(model, (x,), device=device, backends="tensorrt", **options)
    assert relative_error(fast(-x), model(-x)) < 5e-3
    assert backends_of(kilnrt.explain(model, (x,), **options)) == ["tensorrt"]
