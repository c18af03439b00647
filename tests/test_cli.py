"""The `kilnrt` command."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import typer
from doc_samples import write_onnx
from support import mlp, python

from kilnrt import KilnError, load
from kilnrt.cli import app, array_files, flags, main, shapes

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
        ("build text.pt2 -o model.engine", "use --save-engine"),
        ("build text.pt2 --saveEngine=text.onnx", "End its name in .engine"),
        ("build text.pt2 --memPoolSize=dlaSRAM:1", "only pool"),
        ("build text.pt2 --shapes ?x16", "--min-shapes"),
        ("build absent.py:model --shapes 1x2", "No module named 'absent'"),
        ("run support:mlp --shapes 1x16 -i .", "Is a directory"),
        ("run support:mlp --shapes 1x16 -o text.onnx", "ends in .npz or .npy"),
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
        ("input:0:8x128:int64", {"input:0": (8, 128)}), ("'a,b':1\u00d73,\"c\":(2,)", {"a,b": (1, 3), "c": (2,)}),
        ("x=1x3; y=[2, 4]", {"x": (1, 3), "y": (2, 4)}), ("a:1x3 b:2", {"a": (1, 3), "b": (2,)}),
        ("step:0:scalar,x:1x3", {"step:0": (), "x": (1, 3)}), ("[1, 3],[2, 4]", {0: (1, 3), 1: (2, 4)}),
    ],
)  # fmt: skip
def test_shapes_as_people_type_them(text, parsed):
    assert {name: shape for name, (shape, _) in shapes.parse(text, "--shapes").items()} == parsed


@pytest.mark.parametrize("text", ["", "x:", "x:1x2,x:3", "x:1x2,3x4", "x:1.5x2"])
def test_shapes_that_are_unclear(text):
    with pytest.raises(KilnError, match="--shapes"):
        shapes.parse(text, "--shapes")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--FP16 --min_shapes=1x3 --saveEngine m.plan", "--precision=fp16 --min-shapes=1x3 --save-engine m.plan"),
        ("--fp16 --int8 --skipInference --noCudaGraph", "--precision=int8 --cuda-graphs=0"),
        ("\u2014best --shapes [1, 3, 4] -- --fp16", "--precision=auto --shapes [1,3,4] -- --fp16"),
    ],
)
def test_flags_as_people_type_them(typed, meant):
    known = {"build": ["--precision", "--shapes", "--min-shapes", "--save-engine", "--cuda-graphs"]}
    assert flags.translate(typed.split(), "build", known) == meant.split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--onnx=m.onnx", "Begin with a command"),
        ("build m.onnx --calib=cache", "Calibrate with --data"),
        ("build m.onnx --fp16 --bf16", "Give one precision"),
        ("build m.onnx --fp16 --precision fp32", "Give one precision"),
        ("build m.onnx --fp16=false", "takes no value"),
        ("build m.onnx --shapes a:1 --shapes b:2", "given twice"),
        ("bench m.onnx --saveEngine=m.plan", "`kilnrt bench` has no flag --saveEngine. It is for: build."),
    ],
)
def test_a_flag_that_does_not_fit(kilnrt, arguments, message):
    status, out, err = kilnrt(*arguments.split())
    assert (status, out) == (2, "") and message in err


def test_trtexecs_flags_reach_the_builder(kilnrt, monkeypatch):
    seen = {}
    monkeypatch.setattr("kilnrt.api.build_engine", lambda *_, **options: seen.update(options) or b"")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    theirs = "--saveEngine=m.plan --bf16 --memPoolSize=workspace:0.5G --builderOptimizationLevel=5 --noTF32 --refit"
    assert kilnrt("build", "--onnx=m.onnx", *theirs.split())[0] == 0
    assert (seen["tensorrt"].workspace, seen["tensorrt"].optimization_level) == (1 << 29, 5)
    assert (seen["precision"], seen["refittable"], torch.backends.cudnn.allow_tf32) == ("bf16", True, False)


def test_a_factory_in_a_file_is_put_in_eval_mode(kilnrt, tmp_path):
    (tmp_path / "mes modèles").mkdir()
    code = "from torch import nn\r\ndef make(): return nn.Sequential(nn.Linear(4, 4), nn.Dropout())\r\n"
    (tmp_path / "mes modèles/my net.py").write_bytes(code.encode("utf-8-sig"))
    assert as_json(kilnrt, "explain", "mes modèles/my net.py:make", "--shapes", "[2,", "4]")["refusals"] == []


def test_odd_names_and_paths_through_every_command(kilnrt, tmp_path, monkeypatch):
    """The input's name has an escape sequence, rich's markup, a colon, a slash and a comma."""
    monkeypatch.setenv("HOME", str(tmp_path / "chez zoé"))
    (tmp_path / "chez zoé").mkdir()
    name, model, program = "\x1b[2J[/red]in/put:0,a", "~/mon modèle.ONNX", "~\x1b[1m old.KILN"
    write_onnx(tmp_path / "chez zoé/mon modèle.ONNX", ("\x1b[5mn", 3, 8, 8), name)
    given = f"--shapes='{name}':2X3x8\u00d78"
    for arguments in (
        ("build", model, given, "-o", program, "--backends=eager"),
        ("explain", model, given),
        ("inspect", program),
        ("run", program, "-o", "~/y.NPZ"),
        ("bench", program, given, "--seconds=0"),
        ("compare", model, program),
        ("refit", program, model),
        ("profile", program, "-o", "~/p.CSV"),
        ("cache",),
    ):
        status, out, err = kilnrt(*arguments)
        assert status == 0 and out and "\x1b" not in out + err, arguments
    assert as_json(kilnrt, "inspect", program)["inputs"][0]["name"] == name
    assert sorted(path.name for path in tmp_path.glob("chez zoé/[!.]*")) == ["mon modèle.ONNX", "p.CSV", "y.NPZ"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_shard_index_as_an_editor_saves_it(kilnrt, tmp_path, encoding):
    weights = (model := mlp()).state_dict()
    safetensors.torch.save_file(weights, "part.safetensors")
    index = json.dumps({"weight_map": dict.fromkeys(weights, "part.safetensors")}, indent=1).replace("\n", "\r\n")
    (tmp_path / "model.safetensors.index.json").write_bytes(index.encode(encoding))
    as_json(kilnrt, "build", "support:mlp", "--shapes", "2x16", "--backends", "eager")
    as_json(kilnrt, "refit", "model.kiln", "model.safetensors.index.json")
    torch.testing.assert_close(load("model.kiln")(x := torch.randn(2, 16)), model(x))


def test_what_a_c_library_prints_stays_off_stdout(tmp_path):
    code = "import ctypes, math; from kilnrt.cli import common\nwith common.results_only_on_stdout(): "
    done = python("-c", code + "ctypes.CDLL(None).puts(b'noise')\ncommon.show(True, [math.nan, -math.inf, 1], '')")
    assert (json.loads(done.stdout), done.stderr) == ([None, None, 1], "noise\n")


@pytest.mark.parametrize(("sink", "said"), [("pipe", ""), ("/dev/full", "error: [Errno 28] No space left on device\n")])
def test_a_result_that_nobody_takes(sink, said, monkeypatch, tmp_path):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "kilnrt", "cache", "--cache-dir", tmp_path]
        done = subprocess.run(command, stdout=pipe if sink == "pipe" else full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, said)


@pytest.mark.parametrize("arguments", ["profile net -o net.json", "build . --int8 --save-scales net.json"])
def test_a_paddle_model_that_is_named_by_its_prefix_or_folder_is_not_overwritten(kilnrt, tmp_path, arguments):
    for name in ("net.json", "net.pdiparams"):
        (tmp_path / name).touch()
    status, _, err = kilnrt(*arguments.split())
    assert status == 1 and "part of a Paddle model" in err


def table():
    torch.manual_seed(0)
    return torch.nn.Embedding(10, 4)


def test_data_that_the_model_fails_on(kilnrt):
    as_json(kilnrt, "build", "test_cli:table", "--shapes", "2:int64", "--device", "cpu")
    np.save("ids.npy", [1, 10])
    for command in (["run"], ["compare", "test_cli:table"]):
        status, _, err = kilnrt(*command, "model.kiln", "-i", "ids.npy", "--device", "cpu")
        assert status == 1 and "fails on these inputs: IndexError" in err


def test_arrays_of_any_name_are_written_and_read(tmp_path):
    arrays = {"file": np.arange(3), "out/put:0": np.ones((2, 2))}
    array_files.write_arrays(tmp_path / "Y.NPZ", arrays)
    np.testing.assert_equal(array_files.read_arrays(tmp_path / "Y.NPZ"), arrays)
    array_files.write_arrays(tmp_path / "y.npy", {"file": arrays["file"]})
    assert np.load(tmp_path / "y.npy").tolist() == [0, 1, 2]
    with pytest.raises(KilnError, match="one array"):
        array_files.write_arrays(tmp_path / "y.npy", arrays)


@pytest.mark.parametrize("command", ["", *typer.main.get_command(app).commands])
def test_help_imports_nothing_slow(command):
    done = python("-X", "importtime", "-m", "kilnrt", *command.split(), "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert f"Usage: kilnrt {command}" in done.stdout and "typer" in imported
    assert imported & {"torch", "numpy", "pydantic", "rich.console", "tqdm", "tensorrt_rtx", "cuda"} == set()


def test_the_package_and_the_runtime_import_no_torch():
    code = "import sys; known = set(sys.modules); import kilnrt; new = {*sys.modules} - known; "
    code += "print([name for name in new if name.partition('.')[0] not in sys.stdlib_module_names]); "
    code += "import kilnrt.runtime.executor, kilnrt.runtime.kernels, kilnrt.artifact.container; "
    assert python("-c", code + "kilnrt.Device(0); print('torch' in sys.modules)").stdout == "['kilnrt']\nFalse\n"
