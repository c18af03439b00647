"""ONNX files in the planner and on the command line, and TensorRT's own parser as a candidate."""

import json

import numpy as np
import onnx
import pytest
from test_cli import kilnrt as command  # noqa: F401

import kilnrt
from kilnrt import Dim, Input, KilnError
from kilnrt.core.errors import CaptureError

INPUTS = [Input((Dim("batch", max=8), 4))]
X = np.random.RandomState(0).randn(3, 4).astype("float32")


def saved(folder, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {text}'), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.fixture
def model(tmp_path):
    body = "{ t = Tanh(x) y = Add(t, x) z = Concat<axis=0>(y, t) }"
    return saved(tmp_path, f"m (float[n, 4] x) => (float[?, 4] z, float[n, 4] y) {body}")


@pytest.fixture
def failing_import(monkeypatch):
    def capture(source):
        raise CaptureError("The import fails.")

    monkeypatch.setattr("kilnrt.compiled.compiling.capture", capture)


def assert_right(fast):
    z, y = fast(X)
    np.testing.assert_allclose(y, np.tanh(X) + X, atol=1e-4)
    np.testing.assert_allclose(z, np.concatenate([y, np.tanh(X)]), atol=1e-4)


def test_a_plain_engine_comes_from_the_parser_when_the_import_fails(model, failing_import):
    assert kilnrt.build_engine(model, INPUTS)[1:4] == b"trt"
    for function in (kilnrt.explain, kilnrt.compile):
        with pytest.raises(KilnError, match=r"^The import fails\.$"):
            function(model, INPUTS, device="cpu")


def test_when_the_parser_fails_too_both_reasons_are_given(tmp_path, failing_import):
    path = saved(tmp_path, "m (float[2, 2] x) => (float y) { y = Det(x) }")
    with pytest.raises(KilnError, match=r"The import fails.\n.*could not parse model.onnx: Det"):
        kilnrt.build_engine(path)


def test_the_parser_takes_a_file_as_it_is(model):
    with pytest.raises(KilnError, match="as it is"):
        kilnrt.compile(model, INPUTS, backends="parser", precision="fp16")


def test_trtexecs_flags_and_ranges_from_data(command, model, tmp_path):  # noqa: F811
    np.save("a.npy", X[:1])
    np.save("b.npy", X)
    assert command("build", f"--onnx={model}", "--data", "a.npy", "--data", "b.npy", "--backends", "eager")[0] == 0
    assert_right(kilnrt.load("model.kiln"))
    assert command("compare", str(model), "model.kiln", "-i", "a.npy")[0] == 0
    assert json.loads(command("run", "--onnx", str(model), "-i", "b.npy", "--json")[1])["results"][0]["shape"] == [6, 4]
    assert "Give one model" in command("build")[2]


def test_an_input_that_holds_a_shape_gets_its_range_from_data(tmp_path):
    path = saved(tmp_path, "m (float[1, 4] x, int64[2] shape) => (float[?, 4] y) { y = Expand(x, shape) }")
    fast = kilnrt.compile(path, data=[(X[:1], np.array([count, 4])) for count in (2, 9, 9)], backends="eager")
    assert [(dim.min, dim.opt, dim.max) for dim in fast.signature.dims] == [(2, 9, 9)]
    np.testing.assert_array_equal(fast(X[:1], np.array([5, 4])), X[:1].repeat(5, 0))


@pytest.mark.gpu
def test_the_parser_is_timed_beside_our_converters(model):
    plans = kilnrt.compile(model, INPUTS, backends=["tensorrt", "parser"]).report.plans
    assert [plan.name for plan in plans if plan.latency_ms] == ["tensorrt", "parser"]


@pytest.mark.gpu
def test_the_parser_serves_when_the_import_fails(model, failing_import, tmp_path):
    fast = kilnrt.compile(model, INPUTS)
    fast.save(tmp_path / "model.kiln")
    for program in (fast, kilnrt.load(tmp_path / "model.kiln")):
        assert program.report.plan == "parser" and "The import fails" in program.report.notes[0]
        for _ in range(3):
            assert_right(program)
    with pytest.raises(KilnError, match="holds an engine alone"):
        kilnrt.load(tmp_path / "model.kiln", device="cpu")
