"""Programs that are wholly TensorRT, and plain engines, in a process that cannot import torch."""

import gc
import json
import shutil
import weakref
import zipfile
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import plain_engines
import pytest
import torch
import torchless
from support import Function, assert_close, compile_on, mlp, python
from test_files import from_another_gpu, rewritten
from torch import nn

import kilnrt
from kilnrt import Dim, Input, KilnError
from kilnrt.artifact import container, engine_file, tensors
from kilnrt.artifact.manifest import StoredCheck, StoredChecks
from kilnrt.compiled.without_torch import judged
from kilnrt.planner.accuracy import Expected
from kilnrt.runtime import device_array
from kilnrt.runtime.constants import ConstantStep, is_constant
from kilnrt.runtime.plain_engine import Port, signature_of
from kilnrt.runtime.tensorrt_library import find_library

BATCH = Dim("batch", min=1, opt=4, max=16)
WHOLE = {"require_full_compilation": True, "cache": False}
NO_TORCH = "import sys; sys.modules['torch'] = None; "


@dataclass
class Tags:
    scores: torch.Tensor
    best: torch.Tensor
    rows: int
    bias: torch.Tensor


class Tagger(nn.Module):
    """Its table is large enough to be an input of the engine."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(1 << 14, 64), nn.Linear(64, 10)

    def forward(self, batch, scale):
        scores = self.head((self.table(batch["ids"]).sum(1) + batch["extra"]).relu()) * scale
        return Tags(scores, scores.argmax(1), scores.shape[0], self.head.bias)


def tagger_on(device):
    model, batch = Tagger().eval(), {"ids": Input((BATCH, 5), torch.int64), "extra": Input((BATCH, 64))}
    return model, compile_on(device, model, (batch, 2), **WHOLE)


def spoil_the_largest_check(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    number = [check["sizes"] for check in json.loads(members["checks.json"])["checks"]].index([16])
    members["checks.safetensors"] = answers = bytearray(members["checks.safetensors"])
    tensors.decoded(memoryview(answers), "")[f"{number}.0"][:] *= 2
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, bytes(content))
    return path


def make_tagger(folder, device):
    model, fast = tagger_on(device)
    fast.save(folder / "tagger.kiln")
    np.savez(folder / "tagger.npz", table=model.table.weight, weight=model.head.weight, bias=model.head.bias)
    from_another_gpu(shutil.copy(folder / "tagger.kiln", folder / "other_gpu.kiln"))
    older = shutil.copy(folder / "tagger.kiln", folder / "other_version.kiln")
    rewritten(older, "manifest.json", lambda manifest: manifest["versions"].update(tensorrt_rtx="1.0"))


def make_bf16(folder, device):
    model, x = mlp().bfloat16(), torch.randn(3, 16).bfloat16()
    compile_on(device, model, (x,), **WHOLE).save(folder / "bf16.kiln")
    np.savez(folder / "bf16.npz", x=x.float(), y=model(x).float())


def make_counter(folder, device):
    def count(calls, x, total):
        calls += 1
        total += x
        return x * calls

    counter = Function(count, calls=torch.zeros(()))
    compile_on(device, counter, (torch.ones(4), torch.ones(4)), **WHOLE).save(folder / "counter.kiln")


def make_ahead(folder, _):
    model, x = mlp(), torch.randn(5, 16)
    compile_on("cpu", model, [Input((BATCH, 16))], precision="fp16", **WHOLE).save(folder / "ahead.kiln")
    np.savez(folder / "ahead.npz", x=x, y=model(x))
    spoil_the_largest_check(shutil.copy(folder / "ahead.kiln", folder / "ahead_wrong.kiln"))


def make_engines(folder, _):
    (folder / "profiles.engine").write_bytes(plain_engines.two_profiles())
    (folder / "window.trt").write_bytes(plain_engines.window())
    (folder / "yolo.bin").write_bytes(plain_engines.as_ultralytics_writes(plain_engines.scaling()))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchless")
    torch.manual_seed(0)
    with torch.no_grad():
        for make in (make_tagger, make_bf16, make_counter, make_ahead, make_engines):
            make(folder, "cuda")
    return folder


@pytest.mark.gpu
def test_on_the_gpu_with_torch_blocked(files):
    done = python(torchless.__file__, cwd=files)
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = json.loads((files / "outcomes.json").read_text())
    assert outcomes.keys() == torchless.CASES.keys() and set(outcomes.values()) <= {"passed", "skipped"}, done.stdout


@pytest.mark.gpu
def test_the_same_files_with_torch(files):
    x, y = (torch.from_numpy(array) for array in np.load(files / "ahead.npz").values())
    fast = kilnrt.load(files / "ahead.kiln")
    assert "Rebuilt" not in str(fast.report) and len(fast.report.checks) >= 3
    assert_close(fast(x.cuda()).cpu(), y, 1e-2)
    engine, x = kilnrt.load(files / "profiles.engine"), torch.ones(3, 8).half().cuda()
    for _ in range(3):
        assert_close(engine(x, x), (x @ torch.from_numpy(plain_engines.MATRIX).cuda(), x + x))
    assert kilnrt.profile(engine, (x, x)).total_us > 0
    cupy = pytest.importorskip("cupy")
    assert type(fast(cupy.ones((2, 16), "float32"))) is type(engine(*[cupy.from_dlpack(x)] * 2)[0]) is cupy.ndarray


@pytest.fixture(scope="module")
def built_with_no_gpu(tmp_path_factory):
    model, fast = tagger_on("cpu")
    fast.save(path := tmp_path_factory.mktemp("ahead") / "tagger.kiln")
    return path, model


def test_a_file_built_with_no_gpu_holds_an_engine_and_its_outside_weights(built_with_no_gpu):
    path, model = built_with_no_gpu
    with container.opened(path) as (manifest, reader):
        engine, rest = manifest.steps
        buffers = {key: bytes(reader.read(name)) for key, name in engine.members.items()}
        settings, weights = reader.json(rest.settings), tensors.decoded(reader.read("weights.safetensors"), "")
    assert manifest.is_unverified and manifest.report["plan"] == "tensorrt"
    assert buffers["engine"][1:4] == b"trt" and model.table.weight.detach().numpy().tobytes() in buffers.values()
    assert is_constant(settings)
    rows, bias = ConstantStep(settings["nodes"], weights).run([], (7,))
    assert rows == 7 and bias.tolist() == model.head.bias.tolist()


def test_such_a_file_still_runs_on_the_cpu(built_with_no_gpu):
    path, model = built_with_no_gpu
    fast, batch = kilnrt.load(path, device="cpu"), {"ids": torch.ones(2, 5).long(), "extra": torch.randn(2, 64)}
    assert "its engines need a GPU" in fast.report.notes[0]
    assert_close(fast(batch, 2).scores, model(batch, 2).scores)


def test_what_needs_torch_or_a_gpu_says_so(built_with_no_gpu, tmp_path):
    compile_on("cpu", mlp(), (torch.ones(1, 16),)).save(tmp_path / "eager.kiln")
    (tmp_path / "m.engine").write_bytes(plain_engines.scaling())
    script = f"""
import kilnrt
for job in (
    lambda: kilnrt.load("eager.kiln"),
    lambda: kilnrt.load({str(built_with_no_gpu[0])!r}, device="cpu"),
    lambda: kilnrt.compile,
    lambda: kilnrt.load("m.engine", device="cpu"),
):
    try:
        job()
    except kilnrt.KilnError as error:
        print(error)
"""
    done = python("-c", NO_TORCH + "\n" + script, cwd=tmp_path)
    eager, no_gpu, compiling, engine = done.stdout.splitlines()
    assert "a step of the eager back end" in eager and "require_full_compilation" in eager
    assert "needs an NVIDIA GPU" in no_gpu and "needs an NVIDIA GPU" in engine
    assert all("pip install 'kilnrt[torch]'" in message for message in (eager, no_gpu, compiling))

    main = NO_TORCH + "from kilnrt.cli import main; main()"
    described = python("-c", main, "inspect", "--json", "--loadEngine=m.engine", cwd=tmp_path)
    assert json.loads(described.stdout)["built_with"] == str(find_library())
    assert "batch=1..16" in python("-c", main, "inspect", built_with_no_gpu[0]).stdout


def test_an_engine_is_known_by_its_contents(tmp_path):
    plan = plain_engines.scaling()
    for name, content in (("a.bin", plan), ("yolo.engine", plain_engines.as_ultralytics_writes(plan))):
        (tmp_path / name).write_bytes(content)
        assert engine_file.is_engine(tmp_path / name) and engine_file.opened(tmp_path / name).plan == plan
    for content in (b"", plan[:20], b"\x08\x09 an ONNX file" * 4):
        (tmp_path / "bad.plan").write_bytes(content)
        with pytest.raises(KilnError, match="is not an engine"):
            kilnrt.load(tmp_path / "bad.plan")
    with pytest.raises(KilnError, match="No such file"):
        kilnrt.load(tmp_path / "absent.engine")


def test_the_profile_that_was_tuned_nearest_serves():
    rows = (((1, 3), (2, 3), (8, 3)), ((4, 3), (8, 3), (16, 3)), ((32, 3),) * 3)
    ports = [Port("x", True, "float32", (-1, 3), ranges=rows), Port("y", False, "float32", (-1,))]
    signature = signature_of(ports, 3)
    assert signature.inputs[0].shape == ("x.0", 3) and signature.dims == (Dim("x.0", min=1, opt=2, max=32),)
    assert [signature.profile_for((size,)) for size in (1, 4, 7, 16, 32)] == [0, 0, 1, 1, 2]
    assert signature.all_sizes() == [(size,) for size in (*range(1, 17), 32)]
    with pytest.raises(KilnError, match=r"No profile of the engine takes x.0=20. They go from x.0=1 to x.0=8; "):
        signature.resolve([((20, 3), "float32")])


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "complex128", "float8_e4m3fn"]
)
def test_dlpack_in_both_directions(dtype):
    whole = torch.arange(24).reshape(2, 3, 4).to(getattr(torch, dtype))
    for tensor in (whole, whole.permute(2, 0, 1)[1:, :, ::2], whole[1, 2, 3], whole[:, :0], whole[0, 0].expand(3, 4)):
        ours = device_array.from_dlpack(tensor, "x", 0)
        assert ours.dtype == np.dtype(getattr(ml_dtypes, dtype, dtype))
        assert np.asarray(ours).tolist() == tensor.tolist()
        assert device_array.is_dense(ours.layout) == tensor.is_contiguous()
        back = torch.from_dlpack(ours)
        assert (back.dtype, back.tolist()) == (tensor.dtype, tensor.tolist())
        assert not tensor.numel() or back.data_ptr() == tensor.data_ptr()


def test_dlpack_memory_lives_as_long_as_its_last_user():
    values = np.arange(4.0)
    alive = weakref.ref(values)
    ours = device_array.from_dlpack(values, "x", 0)
    ours.__dlpack__()  # A capsule that nobody takes.
    theirs = torch.from_dlpack(ours)
    del values, ours
    gc.collect()
    assert alive() is not None and theirs.tolist() == [0, 1, 2, 3]
    del theirs
    assert alive() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64])
def test_results_are_judged_as_with_torch(dtype):
    def numpy(tensor):
        return np.asarray(device_array.from_dlpack(tensor, "", 0))

    wanted = (torch.randn(40, 30) * 50).to(dtype)
    if dtype.is_floating_point:
        wanted[0, :3] = torch.tensor([torch.finfo(dtype).min, torch.inf, torch.nan])
    check = StoredCheck((), 0, ((40, 30),), (3,), (0.0,))
    checks, expected = StoredChecks("", "bfloat16", (), (False,), False, (check,)), wanted.flatten()[::3]
    found = wanted.clone()
    found[5, 0] += 2
    error, _ = judged(checks, check, 0, numpy(expected), numpy(found))
    assert 0 < error == pytest.approx(Expected((40, 30), expected, 3).error(found), rel=1e-4)
    for wrong, message in ((found.flip(0), "is off by"), (found[1:], r"\[39, 30\], not"), (found.double(), "float64")):
        with pytest.raises(KilnError, match=message):
            judged(checks, check, 0, numpy(expected), numpy(wrong))
