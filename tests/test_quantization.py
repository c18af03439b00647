"""The quantising op, calibration, and `precision="int8"` and `"fp8"`."""

import gc
import re
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from digits import accuracy, classifier, digits, loader, top1
from onnx.reference import ReferenceEvaluator
from onnx_models import parse
from support import CustomInTheMiddle, Function, compile_on, mlp, relative_error
from torch import nn
from typer.testing import CliRunner

import kilnrt
from kilnrt import Dim, Input, KilnError, qat
from kilnrt.backends.fused import FusedBackend
from kilnrt.cli import app
from kilnrt.compiled import compiling
from kilnrt.core import training
from kilnrt.core.calibration import Calibration
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.ir.nodes import value
from kilnrt.ir.quantization import QUANTIZE
from kilnrt.quant.ranges import find_ranges

FORMATS = ["int8", "fp8"]


def batches(count=4, width=16):
    return [torch.randn(32, width) for _ in range(count)]


def quantized_ops(fast):
    return sum(region.ops.get(str(QUANTIZE), 0) for region in fast.report.regions)


def on_cpu(model, inputs=None, **options):
    return kilnrt.compile(model, inputs, device="cpu", **({"precision": "int8", "cache": False} | options))


@pytest.mark.parametrize(("format", "kind"), [("int8", "INT8"), ("fp8", "FLOAT8E4M3FN")])
def test_the_op_is_onnxs_pair(format, kind):
    scale = torch.tensor([[0.25], [0.013], [3.0]])
    x = torch.cat([torch.randn(3, 500) * 200, torch.arange(-40, 40).expand(3, -1) / 2], 1) * scale  # With ties.
    text = f"""g (float[3,580] x) => (y) {{ q = QuantizeLinear <axis=0, output_dtype={getattr(onnx.TensorProto, kind)}>
        (x, s)  y = DequantizeLinear <axis=0> (q, s) }}"""
    (wanted,) = ReferenceEvaluator(parse(text, 21, s=scale.flatten().numpy())).run(None, {"x": x.numpy()})
    assert torch.equal(QUANTIZE(x, scale, format), torch.from_numpy(wanted))


def test_its_gradients_are_those_of_torchs_learned_quantiser():
    x, scale, weights = torch.randn(3, 200) * 9, torch.tensor([0.125, 0.0625, 0.5]), torch.randn(3, 200)
    x = x.where(((x / scale[:, None]).abs() - 128).abs() > 2, 0)  # torch saturates half a step later.
    with torch.enable_grad():
        leaves = x.requires_grad_(), scale.requires_grad_()
        theirs = torch._fake_quantize_learnable_per_channel_affine(x, scale, torch.zeros(3), 0, -128, 127)
        found, wanted = (torch.autograd.grad(y, leaves, weights) for y in (QUANTIZE(x, scale[:, None], "int8"), theirs))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-3)


def limit_of(values, method, format="int8", largest=127):
    def sweep(_, observe):
        for part in values.chunk(7):
            observe("layer", part)

    return float(find_ranges(sweep, {}, Calibration(method, percentile=99), format, largest)["layer"].limit)


def test_each_method_finds_its_limit():
    values = torch.distributions.Laplace(0.0, 1.0).sample((200_000,))
    assert limit_of(values, "max") == values.abs().max()
    assert limit_of(values, "percentile") == pytest.approx(np.percentile(values.abs().numpy(), 99), rel=0.01)

    def error(limit):
        return (torch.fake_quantize_per_tensor_affine(values, limit / 7, 0, -7, 7) - values).square().mean()

    assert error(limit_of(values, "mse", largest=7)) < 1.01 * min(map(error, np.linspace(2, 12, 41)))
    values[0] = 100
    assert 6 < limit_of(values, "entropy") < 20


@pytest.mark.parametrize(
    ("format", "method"),
    [("int8", "max"), ("int8", "percentile"), ("int8", "mse"), ("int8", "entropy"), ("fp8", "mse")],
)
def test_digits_keep_their_accuracy(format, method):
    model, inputs = classifier(), [Input((Dim("batch", max=1500, opt=100), 1, 28, 28))]
    fast = on_cpu(model, inputs, precision=format, calibration=method, data=loader("validation"), metric=top1)
    assert (fast.report.precision, quantized_ops(fast)) == (format, 8)
    assert accuracy(model) > 0.92 and accuracy(fast) > accuracy(model) - 0.005
    assert 1e-3 < relative_error(fast(digits("test")[0]), model(digits("test")[0])) < 0.1
    assert "on 400 samples" in fast.report.notes[0] and "On 100 held-out samples" in fast.report.notes[-1]


def test_weights_have_a_scale_for_each_channel():
    layer, data = nn.Linear(16, 4, bias=False), batches(1)
    layer.weight *= torch.tensor([[1e3], [1], [1e-3], [0]])
    steps = (layer.weight.abs().amax(1) / 127).clamp(min=1e-9)
    weight = torch.fake_quantize_per_channel_affine(layer.weight, steps, torch.zeros(4).int(), 0, -128, 127)
    x = torch.fake_quantize_per_tensor_affine(data[0], float(data[0].abs().max() / 127), 0, -128, 127)
    fast = on_cpu(layer, data=data, calibration=Calibration(centring=False))
    torch.testing.assert_close(fast(data[0]), x @ weight.T, rtol=1e-4, atol=1e-7)
    assert "32 calibration samples" in fast.report.notes[-1]


def test_smoothing_tames_a_loud_channel():
    layer, data = nn.Linear(64, 64), [x * torch.tensor([60.0] + [1] * 63) for x in batches(width=64)]
    layer.weight[:, 0] /= 60
    plain, smoothed = (on_cpu(layer, data=data, calibration=Calibration(smoothing=s), tolerance=1) for s in (0, 0.5))
    assert smoothed.report.checks[-1].error < plain.report.checks[-1].error / 4


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bias", [True, False])
def test_centring_takes_a_channels_offset_out_of_the_rounding(format, bias):
    layer, data = nn.Linear(64, 64, bias), [x + torch.linspace(-9, 9, 64) for x in batches(width=64)]
    plain, centred = (
        on_cpu(layer, data=data, precision=format, calibration=Calibration(centring=c)) for c in (False, True)
    )
    assert relative_error(centred(data[1]), layer(data[1])) < relative_error(plain(data[1]), layer(data[1])) / 2


def test_a_mean_that_comes_from_outliers_is_not_taken_out():
    values = torch.zeros(200, 2) + torch.tensor([3.0, 0.0])
    values[0, 1] = 500
    found = find_ranges(lambda _, observe: observe("x", values), {"x": torch.ones(2)}, Calibration(), "int8", 127)
    assert found["x"].centre.tolist() == [3, 0]


def test_a_generator_is_read_once_and_no_batch_is_kept():
    most, events = [], []

    def stream():
        for _ in range(30):
            yield torch.randn(8, 16), ["a label"] * 8

    def count(event):
        if isinstance(event, training.BatchFinished) and event.samples == 128:
            gc.collect()
            most.append(sum(type(item) is torch.Tensor and item.shape == (8, 16) for item in gc.get_objects()))

    settings = {"calibration": Calibration("mse", batches=24), "on_event": [count, events.append]}
    fast = on_cpu(mlp(), (torch.randn(8, 16),), data=stream(), **settings)
    assert len(most) == 2 and max(most) < 12
    assert training.CalibrationStarted("count values", 18 * 8) in events
    assert "Only the first 24 batches" in fast.report.notes[1]


def test_the_loss_is_held_to_the_tolerance_on_batches_that_calibration_did_not_see():
    model, data = mlp(), batches()
    fast = on_cpu(model, data=data)
    assert fast.report.checks[-1].error == pytest.approx(relative_error(fast(data[1]), model(data[1])), rel=1e-3)
    with pytest.raises(KilnError, match=r"the tolerance is 0\.001"):
        on_cpu(model, data=data, tolerance=1e-3)
    with pytest.raises(KilnError, match="the metric goes from 0 to -"):
        on_cpu(model, data=data, metric=lambda y, x: -(y - model(x)).abs().max(), tolerance=1e-4)
    data[1] *= 10
    with pytest.raises(KilnError, match="32 held-out samples"):
        on_cpu(model, data=data)


def test_a_program_that_differs_from_the_quantised_graph_is_dropped(monkeypatch):
    def wrong(*arguments):
        plan = build(*arguments)
        run = plan.executor.run
        plan.executor.run = lambda *given: [y * 1.05 for y in run(*given)]
        return plan

    build = kilnrt.planner.choose.build_plan
    monkeypatch.setattr("kilnrt.planner.choose.build_plan", wrong)
    with pytest.raises(KilnError, match="No plan gives"):
        on_cpu(mlp(), data=batches())


def test_a_fault_of_the_capture_is_not_hidden():
    model = Function(lambda m, x: m(x).squeeze(), m=mlp())
    with pytest.raises(KilnError, match=r"before quantising|holds only where"):
        on_cpu(model, [Input((Dim("n", max=32), 16))], data=batches())


def test_scales_and_programs_are_saved_and_used_again(tmp_path, monkeypatch):
    model, data, scales = mlp(), [x * torch.tensor([9.0] + [1] * 15) for x in batches()], tmp_path / "scales"
    first = on_cpu(model, data=data, calibration=Calibration("mse", save=scales), metric=lambda *_: 1)
    again = on_cpu(model, [Input((Dim("n", max=64), 16))], calibration=Calibration(load=scales))
    assert "1 of them smoothed" in again.report.notes[0] and "not measured" in again.report.notes[-1]
    first.save(tmp_path / "m.kiln")
    restored = kilnrt.load(tmp_path / "m.kiln", device="cpu")
    monkeypatch.setattr("kilnrt.artifact.manifest.Manifest.mismatch", lambda *_: "it is from elsewhere")
    for other in (again, restored, kilnrt.load(tmp_path / "m.kiln", device="cpu")):
        assert torch.equal(other(data[0]), first(data[0])) and other.report.precision == "int8"
    for other, format in ((nn.Linear(16, 4), "int8"), (model, "fp8")):
        with pytest.raises(KilnError, match=f"no {format} scale that fits"):
            on_cpu(other, (data[0],), precision=format, calibration=Calibration(load=scales))
    with pytest.raises(KilnError, match="Cannot read the scales"):
        on_cpu(model, (data[0],), calibration=Calibration(load=tmp_path / "m.kiln"))


def test_the_command_line(tmp_path):
    torch.export.save(torch.export.export(mlp(), (torch.ones(32, 16),)), tmp_path / "m.pt2")
    np.save(tmp_path / "x.npy", batches(1)[0].numpy())
    build = ["build", f"{tmp_path}/m.pt2", "-o", f"{tmp_path}/m.kiln", "--device", "cpu", "--precision", "fp8"]
    for more in (["--data", f"{tmp_path}/x.npy", "--calibration", "mse", "--save-scales"], ["--scales"]):
        done = CliRunner().invoke(app, [*build, *more, f"{tmp_path}/scales"], catch_exceptions=False)
        assert "2 layers are quantised to fp8" in done.stdout


def test_layers_that_stay_in_floating_point():
    model = nn.Sequential(nn.Conv1d(4, 4, 3, groups=4), nn.Conv1d(4, 4, 1), nn.Linear(14, 8), nn.Linear(8, 8)).eval()
    assert quantized_ops(on_cpu(model, data=[torch.randn(8, 4, 16)], fp32_ops="3")) == 4


def test_a_model_with_state_and_a_size_from_data():
    def forward(layer, total, x):
        total += layer(x).sum(0)
        return layer(x[x[:, 0] > 0])

    model = Function(forward, layer=nn.Linear(16, 8), total=torch.zeros(8))
    assert quantized_ops(on_cpu(model, data=batches())) == 4 and not model.total.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "int8 needs data="),
        ({"data": None, "precision": "FP8"}, "fp8 needs data="),
        ({"data": iter(())}, "yields no batches"),
        ({"data": [torch.full((32, 16), torch.nan)] * 2}, "layer 0.weight is infinite or NaN"),
        ({"data": [torch.ones(5, 16)]}, "No batch of data= fits"),
        ({"precision": "fp16", "tolerance": 0.1}, 'tolerance= is for precision="int8"'),
        ({"calibration": "minmax"}, "one of max, percentile"),
        ({"calibration": "entropy", "precision": "fp8"}, "it is for int8"),
        ({"metric": "top1"}, "takes a function"),
        ({"metric": lambda y, batch: y}, "must give one number"),
        ({"fp32_ops": "linear"}, "no linear layer or convolution"),
    ],
)
def test_mistakes(options, message):
    kinds = Counter()
    with pytest.raises(KilnError, match=message):
        on_cpu(mlp(), [Input((32, 16))], on_event=lambda e: kinds.update([type(e)]), **({"data": batches()} | options))
    assert kinds[training.CalibrationStarted] == kinds[training.CalibrationFinished]


def onnx_pairs(zero, weight_type=np.int8):
    text = """g (float[4,32] x) => (y) { q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        v = DequantizeLinear <axis=1> (w, t)  y = MatMul(d, v) }"""
    weight = (torch.randn(32, 16) * 40).clamp(-127, 127).numpy().astype(weight_type)
    return parse(text, 21, s=np.array(0.02, np.float32), z=zero, w=weight, t=torch.rand(16).numpy() + 0.1)


FLOAT8 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN)


@pytest.mark.parametrize(
    ("format", "zero", "weights"),
    [("int8", np.int8(0), np.int8), ("int8", np.uint8(128), np.int8), ("fp8", np.zeros((), FLOAT8), FLOAT8)],
)
def test_an_onnx_file_brings_its_scales(format, zero, weights):
    model, x = onnx_pairs(zero, weights), torch.randn(4, 32) * 2
    fast = on_cpu(model, precision=format)
    assert quantized_ops(fast) == 2
    assert relative_error(fast(x), torch.from_numpy(ReferenceEvaluator(model).run(None, {"x": x.numpy()})[0])) < 1e-5
    assert kilnrt.build_engine(model, device="cpu", precision=format)


def test_other_grids_and_plain_compiles_stay_arithmetic():
    assert quantized_ops(on_cpu(onnx_pairs(np.int8(0)), precision=None)) == 0
    with pytest.raises(KilnError, match="needs data="):
        on_cpu(onnx_pairs(np.uint8(120)))


def test_paddles_ops_are_raised_too():
    from kilnrt.frontends.paddle.ops.quantization import dequantize_linear, quantize_linear
    from kilnrt.quant.raising import raise_quantization

    def forward(limit, weight, limits, x):
        x = dequantize_linear(quantize_linear(x, limit, quant_axis=-1), limit, quant_axis=-1)
        return x @ dequantize_linear(weight, limits, quant_axis=1)

    weights = {"limit": torch.tensor([2.5]), "weight": (torch.randn(8, 4) * 30).round(), "limits": torch.rand(4)}
    graph = compiling.capture(compiling.sources.read(Function(forward, **weights), (torch.ones(2, 8),), None))
    raise_quantization(graph, "int8")
    assert len(graph.calls(QUANTIZE)) == 2 and not graph.calls(torch.ops.aten.round.default)


def mixed(dtype):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(2), nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 16)
    )
    return model.eval().to(dtype), [torch.randn(count, 3, 10, 10).to(dtype) for count in (8, 8, 8, 1)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_engine_has_quantize_and_dequantize_layers(format, dtype, tmp_path):
    model, data = mixed(dtype)
    settings = kilnrt.TensorRTOptions(dump_dir=tmp_path)
    assert kilnrt.build_engine(model, data=data, precision=format, device="cpu", tensorrt=settings)
    network = (tmp_path / "network_0.txt").read_text()
    layers = Counter(re.findall(r"^\w+/(\w+)_\d+ ", network, re.MULTILINE))
    assert layers["quantize"] == layers["dequantize"] >= 5 and f": {format.upper()}[" in network
    assert layers["matrix_multiply"] == 2  # Not split in three, as FP32 products are.


def test_in_fp16_no_cast_comes_between_the_op_and_its_product():
    model, options = qat.prepare(mlp(), batches()), Options(precision="fp16")
    graph = compiling.prepare(model, (torch.ones(4, 16),), None, "cpu", options, Events()).graph
    operands = [operand for layer in graph.calls(torch.ops.aten.linear.default) for operand in layer.args[:2]]
    assert len(operands) == 4 and set(operands) == set(graph.calls(QUANTIZE))
    assert {(value(node).dtype, value(node.args[1]).dtype) for node in operands} == {(torch.half, torch.float)}
    assert not any(FusedBackend().refusal(graph, node) for node in operands)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_on_a_gpu_the_rest_of_an_fp32_model_goes_to_fp16(format):
    model, data = Function(lambda m, x: m(x) @ x.T, m=mlp(32)), batches(width=32)
    settings = {"device": "cuda", "backends": "fused", "time_budget": 0}
    fast = kilnrt.compile(model, data=data, precision=format, **settings)
    assert [row.precision for row in fast.report.layers] == [format, format, "fp16"]
    found = fast(data[1])
    assert found.dtype == torch.float32 and not fast.report.repairs
    assert 1e-3 < relative_error(found, model(data[1])) < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_engine_gives_the_quantised_graphs_answers(format, dtype):
    model, data = mixed(dtype)
    fast = compile_on("cuda", model, None, data=data, precision=format, require_full_compilation=True)
    eager = kilnrt.compile(model, data=data, precision=format, device="cuda", backends="eager")
    assert relative_error(fast(data[0]), eager(data[0])) < relative_error(eager(data[0]), model(data[0]))


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_file_from_the_cpu_is_rebuilt_around_an_op_that_tensorrt_lacks(format, tmp_path):
    model, data = CustomInTheMiddle().eval(), batches()
    first = on_cpu(model, data=data, precision=format, backends=["fused", "tensorrt", "eager"])
    first.save(tmp_path / "m.kiln")
    fast = kilnrt.load(tmp_path / "m.kiln", device="cuda")
    assert next(plan for plan in fast.report.plans if plan.name == "tensorrt").outcome != "dropped", fast.report
    assert relative_error(fast(data[0]), first(data[0])) < 0.02
