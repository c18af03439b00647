"""The `kilnrt` command."""

import json
import sys

import numpy as np
import pytest
import torch
from support import mlp, python

from kilnrt import KilnError
from kilnrt.cli import main, shapes

RANGE = ["--minShapes=input:1x16", "--opt-shapes", "input:4x16", "--max-shapes", "input:8x16"]


@pytest.fixture
def kilnrt(monkeypatch, capsys, tmp_path):
    """Runs a command in a folder of its own. Gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kilnrt", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


def as_json(kilnrt, *arguments):
    status, out, err = kilnrt(*arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def test_build_inspect_run_and_bench(kilnrt):
    built = as_json(kilnrt, "build", "support:mlp", *RANGE, "-o", "my modèle.kiln", "--backends", "tensorrt,eager")
    assert len(built["report"]["checks"]) == 4
    described = as_json(kilnrt, "inspect", "my modèle.kiln")
    assert described["dims"] == [{"name": "input[0]", "min": 1, "opt": 4, "max": 8}]
    assert "[input[0]=1..8, 16]" in kilnrt("inspect", "my modèle.kiln")[1]

    np.save("x.npy", x := np.random.RandomState(0).randn(3, 16).astype("float32"))
    assert as_json(kilnrt, "run", "my modèle.kiln", "-i", "x.npy", "-o", "y.npz")["results"][0]["shape"] == [3, 16]
    torch.manual_seed(0)
    np.testing.assert_allclose(np.load("y.npz")["result"], mlp()(torch.from_numpy(x)), atol=1e-4)

    timed = as_json(kilnrt, "bench", "my modèle.kiln", "--shapes", "7,16", "--seconds", "0")
    assert timed["shapes"] == {"input": [7, 16]} and timed["latency_ms"]["min"] <= timed["latency_ms"]["p99"]


def test_a_pt2_becomes_a_plain_engine_with_a_dump(kilnrt, tmp_path):
    torch.export.save(torch.export.export(mlp(), (torch.ones(2, 16),)), "m.pt2")
    assert kilnrt("build", "m.pt2", "--saveEngine", "m.engine", "--fp16", "--dump-dir", "dump")[:2] == (
        0,
        "Wrote m.engine\n",
    )
    assert (tmp_path / "m.engine").read_bytes()[1:4] == b"trt" and not (tmp_path / "model.kiln").exists()
    assert "aten.linear" in (tmp_path / "dump/graph_0.txt").read_text()
    assert "matrix_multiply" in (network := (tmp_path / "dump/network_0.txt").read_text()) and "HALF" in network


def test_explain_keeps_the_models_prints_off_stdout(kilnrt, tmp_path):
    (tmp_path / "noisy.py").write_text("import support\nprint('hello')\nmodel = support.CustomInTheMiddle().eval()")
    report = as_json(kilnrt, "explain", "noisy:model", "--shapes", "2x16")
    assert [region["backend"] for region in report["regions"]] == ["tensorrt", "eager", "tensorrt"]


def test_doctor(kilnrt):
    findings = {finding["subject"]: finding for finding in as_json(kilnrt, "doctor")["findings"]}
    assert findings["TensorRT"]["works"] and findings["GPU"]["works"] == torch.cuda.is_available()
    assert all(finding["fix"] for finding in findings.values() if not finding["works"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build absent.pt2", "There is no file absent.pt2"),
        ("build text.onnx", "Git LFS"),
        ("build text.pt2", "is damaged"),
        ("build nowhere:model --shapes 1x2", "No module named 'nowhere'"),
        ("build support:mlp", "Give example inputs or their shapes"),
        ("build support:mlp --shapes x:1x16", "takes (input)"),
        ("build support:mlp --shapes 1x15", "could not be captured"),
        ("build support:mlp --shapes 1x-1", "cannot read"),
        ("build support:mlp --shapes 1x16:float99", "unknown type"),
        ("build support:mlp --min-shapes 1x16", "same inputs"),
        ("build support:mlp --shapes 1x16 --precision int4", "Use one of fp32"),
        ("build support:mlp --shapes 1x16 --useDLACore=3 --allowGPUFallback", "dla:3 is not there"),
        ("build support:mlp --shapes 1x16 --disable-pass nothing", "fold_batch_norms"),
        ("build support:mlp --shapes 1x16 -o .", "Cannot write"),
        ("build text.pt2 -o text.pt2", "different files"),
        ("inspect text.onnx", "not a .kiln file"),
        ("run absent.kiln", "No such file"),
        ("run support:mlp --shapes 1x16 -i text.onnx", "as .npy or .npz"),
    ],
)
def test_a_mistake_gets_a_short_message(kilnrt, tmp_path, arguments, message):
    for name in ("text.onnx", "text.pt2"):
        (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1")
    status, out, err = kilnrt(*arguments.split())
    assert (status, out) == (1, "") and message in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("x:1x3x224x224", {"x": (1, 3, 224, 224)}), ("1,3,224,224", {0: (1, 3, 224, 224)}),
        ("1x3,2X4", {0: (1, 3), 1: (2, 4)}), ("a:1,2,b:3", {"a": (1, 2), "b": (3,)}),
        ("'in/put:0':1x2, 7: [3, 4]", {"in/put:0": (1, 2), "7": (3, 4)}),
        ("input:0:8x128:int64", {"input:0": (8, 128)}),
    ],
)  # fmt: skip
def test_shapes_as_people_type_them(text, parsed):
    assert {name: shape for name, (shape, _) in shapes.parse(text, "--shapes").items()} == parsed


@pytest.mark.parametrize("text", ["", "x:", "x:1x2,x:3", "x:1x2,3x4", "x:1.5x2"])
def test_shapes_that_are_unclear(text):
    with pytest.raises(KilnError, match="--shapes"):
        shapes.parse(text, "--shapes")


def test_help_and_the_runtime_import_no_torch():
    code = "import sys, kilnrt.cli, kilnrt.runtime.executor, kilnrt.runtime.kernels, kilnrt.artifact.container; "
    assert python("-c", code + "kilnrt.Device('gpu:0'); print('torch' in sys.modules)").stdout == "False\n"
    assert "doctor" in python("-m", "kilnrt", "--help").stdout
