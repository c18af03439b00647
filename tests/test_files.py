"""`.kiln` files: saving, loading, rebuilding, and what must not get in or out."""

import json
import pickle
import zipfile

import pytest
import torch
from support import CustomInTheMiddle, Function, assert_close, backends_of, compile_on, mlp, python, trained_like
from torch import nn

import kilnrt
from kilnrt import Dim, Input, KilnError

BATCH = Dim("batch", min=1, opt=4, max=16)
RELOAD = """
import sys, torch, kilnrt, support
fast = kilnrt.load(sys.argv[1], device=sys.argv[3])
for x, wanted in torch.load(sys.argv[2]):
    for _ in range(3):
        support.assert_close(fast(x), wanted, 3e-3)
print(*support.backends_of(fast.report), "rebuilt" if "Rebuilt" in str(fast.report) else "restored")
"""


def rewritten(path, member, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    data = json.loads(members[member])
    change(data)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {member: json.dumps(data)}).items():
            archive.writestr(name, content)
    return path


def from_another_gpu(path):
    record = {"type": "gpu", "id": 0, "name": "NVIDIA T4", "compute_capability": [7, 5]}
    return rewritten(path, "manifest.json", lambda manifest: manifest.update(device=record))


def reload_in_a_new_process(fast, model, inputs, folder, device):
    fast.save(folder / "model.kiln")
    torch.save([(x, model(x)) for x in inputs], folder / "cases.pt")
    done = python("-c", RELOAD, folder / "model.kiln", folder / "cases.pt", device)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture
def saved(tmp_path):
    model = mlp()
    compile_on("cpu", model, [Input((BATCH, 16))]).save(tmp_path / "model.kiln")
    return tmp_path / "model.kiln", model


def test_a_custom_op_runs_between_two_engines_and_again_in_a_new_process(device, tmp_path):
    model, x = CustomInTheMiddle().to(device).eval(), torch.randn(4, 16, device=device)
    assert backends_of(kilnrt.explain(model, (x,))) == ["tensorrt", "eager", "tensorrt"]
    fast = compile_on(device, model, (x,))
    assert_close(fast(x), model(x))
    regions = ["tensorrt", "eager", "tensorrt"] if device == "cuda" else ["eager"]
    assert backends_of(fast.report) == regions
    assert reload_in_a_new_process(fast, model, [torch.randn_like(x)], tmp_path, device) == [*regions, "restored"]


def test_dynamic_shapes_with_an_op_forced_to_pytorch(device, tmp_path):
    model = trained_like(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Sigmoid(), nn.Conv2d(8, 8, 3))).to(device)
    fast = compile_on(device, model, [Input((BATCH, 3, 12, 12))], torch_executed_ops=["sigmoid"], min_block_size=1)
    inputs = [torch.randn(count, 3, 12, 12, device=device) for count in (1, 7, 16)]
    regions = ["tensorrt", "eager", "tensorrt"] if device == "cuda" else ["eager"]
    assert reload_in_a_new_process(fast, model, inputs, tmp_path, device) == [*regions, "restored"]


@pytest.mark.gpu
@pytest.mark.parametrize(("built", "loaded"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_file_moves_between_cpu_and_gpu(built, loaded, tmp_path):
    model = CustomInTheMiddle().to(built).eval()
    compile_on(built, model, [Input((BATCH, 16))]).save(tmp_path / "model.kiln")
    fast = kilnrt.load(tmp_path / "model.kiln", device=loaded)
    assert backends_of(fast.report) == (["tensorrt", "eager", "tensorrt"] if loaded == "cuda" else ["eager"])
    assert_close(fast(x := torch.randn(3, 16, device=loaded)), model.to(loaded)(x))


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_file_from_another_gpu_is_rebuilt_and_verified(device, precision, tmp_path):
    def function(m, count, x):
        count += 1
        chosen = torch.cond(x.sum() > 0, torch.sin, torch.cos, (m(x),))
        return {"y": chosen[: x.shape[0] // 2 + 1] * count, "nonzero": (x > 0).nonzero(), "rows": x.shape[0]}

    model = Function(function, m=mlp(), count=torch.zeros(())).to(device)
    fast = compile_on(device, model, [Input((BATCH, 16))], precision=precision)
    fast(x := torch.randn(5, 16, device=device))
    fast.save(path := tmp_path / "model.kiln")
    wanted = model(x)
    rebuilt = kilnrt.load(from_another_gpu(path), device=device)
    assert "Rebuilt on loading, because it was built on gpu:0 (NVIDIA T4" in rebuilt.report.notes[0]
    assert len(rebuilt.report.checks) == 4
    rebuilt.save(path)
    for loaded in (rebuilt, kilnrt.load(path, device=device)):
        assert_close(loaded(x), wanted, 5e-3)
        assert loaded.state["count"] == 2


def test_a_rebuilt_program_that_is_wrong_is_refused(saved):
    def swap_the_activation(graph):
        next(node for node in graph["nodes"] if node.get("op") == "aten.relu.default")["op"] = "aten.tanh.default"

    with pytest.raises(KilnError, match="No plan gives the model's answers"):
        kilnrt.load(from_another_gpu(rewritten(saved[0], "graph.json", swap_the_activation)), device="cpu")


@pytest.mark.gpu
def test_a_file_from_another_tensorrt_is_rebuilt(tmp_path):
    model, x = mlp().cuda(), torch.randn(4, 16).cuda()
    compile_on("cuda", model, (x,)).save(path := tmp_path / "model.kiln")
    fast = kilnrt.load(rewritten(path, "manifest.json", lambda m: m["versions"].update(tensorrt_rtx="1.0")))
    assert "built with tensorrt_rtx 1.0" in fast.report.notes[0]
    assert_close(fast(x), model(x))


def test_damage_is_named(saved):
    path, _ = saved
    whole = path.read_bytes()
    weights = whole.index(b"weights.safetensors")
    flipped = whole[: weights + 900] + bytes([whole[weights + 900] ^ 1]) + whole[weights + 901 :]
    for content in (whole[: len(whole) // 2], flipped, b"", b"not a zip"):
        path.write_bytes(content)
        with pytest.raises(KilnError, match="damaged, cut short or not a"):
            kilnrt.load(path)
    with pytest.raises(KilnError, match="No such file"):
        kilnrt.load(path.with_name("absent.kiln"))


def test_a_later_format_asks_for_an_upgrade(saved):
    with pytest.raises(KilnError, match=r"format 99.*Upgrade kilnrt"):
        kilnrt.load(rewritten(saved[0], "manifest.json", lambda manifest: manifest.update(format=99)))


@pytest.mark.parametrize(
    "record",
    [
        {"op": "os.system.default"}, {"op": "eval"}, {"op": "aten.from_file.default"}, {"op": "aten.save.default"},
        {"op": "debugprims.load_tensor.default"}, {"op": "aten.relu.__class__"}, {"kwargs": {"a=print(1), b": 0}},
    ],
)  # fmt: skip
def test_a_graph_may_call_allowed_ops_alone(saved, record, capfd):
    def change(graph):
        next(node for node in graph["nodes"] if "op" in node).update(record)

    with pytest.raises(KilnError, match=r"not allowed|not registered|unknown node"):
        kilnrt.load(from_another_gpu(rewritten(saved[0], "graph.json", change)), device="cpu")
    assert capfd.readouterr().out == ""


def test_the_file_holds_recipes_and_origins_but_no_example(tmp_path):
    model = trained_like(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)))
    x = torch.randn(1, 3, 4, 4)
    compile_on("cpu", model, (x,)).save(path := tmp_path / "model.kiln")
    assert all(t.flatten()[:2].numpy().tobytes() not in path.read_bytes() for t in (x, model(x)))
    with zipfile.ZipFile(path) as archive:
        graph = json.loads(archive.read("graph.json"))
        assert {member.compress_type for member in archive.infolist()} == {zipfile.ZIP_STORED}
    assert {r["input"] for r in graph["recipes"] if "input" in r} == set(model.state_dict()) - {"1.num_batches_tracked"}
    (convolution,) = (node for node in graph["nodes"] if "op" in node)
    assert {origin[1] for origin in convolution["origins"]} == {"0", "1"}


def test_an_interrupted_save_keeps_the_old_file(saved, monkeypatch):
    path, model = saved
    before, fast = path.read_bytes(), compile_on("cpu", model, (torch.ones(1, 16),))

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("kilnrt.artifact.tensors.encoded", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fast.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


class Exported(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.offset = mlp(), torch.ones(16)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, double=True):
        self.calls += 1
        hidden = self.net(x)
        with torch.no_grad():
            halves = (hidden + self.offset).clamp(max=float("inf")).split(8, 1)
        picked = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x[:, [0, 2]],))
        return halves[1].half().reshape(x.shape[0] * 8) * (2 if double else 1), picked.max(1)[0] + self.calls


def exported(functional=False, largest=9):
    dims = ({0: torch.export.Dim("batch", max=largest)}, None)
    with torch.enable_grad():
        program = torch.export.export(model := Exported().eval(), (torch.randn(3, 16), True), dynamic_shapes=dims)
    return model, program.run_decompositions() if functional else program


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("as_file", [False, True])
def test_an_exported_program_needs_no_inputs(functional, as_file, tmp_path):
    model, source = exported(functional)
    if as_file:
        torch.export.save(source, tmp_path / "model.pt2")
        source = (tmp_path / "model.pt2").rename(tmp_path / "my modèle.PT2")
    refused = kilnrt.explain(source, torch_executed_ops="net.1", min_block_size=1).refusals[0]
    assert (refused.op, refused.origin[:21]) == ("aten.relu.default", "net.1 (test_files.py:")
    fast = compile_on("cpu", source, None)
    for count in (1, 9):
        found = fast(x := torch.randn(count, 16), True)
        model.calls.copy_(fast.state["calls"] - 1)
        assert_close(tuple(found), model(x), 1e-3)


def test_an_exported_size_without_a_bound_needs_a_range():
    _, program = exported(largest=None)
    with pytest.raises(KilnError, match="'x' was exported with no largest size"):
        kilnrt.compile(program)


def test_reading_a_pt2_runs_none_of_its_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.export.save(exported()[1], tmp_path / "clean.pt2")
    with zipfile.ZipFile(tmp_path / "clean.pt2") as clean, zipfile.ZipFile(tmp_path / "bad.pt2", "w") as bad:
        for name in clean.namelist():
            pickled = name.endswith(("weight_0", "model.pt"))
            content = clean.read(name).replace(b'"use_pickle": false', b'"use_pickle": true', 1)
            bad.writestr(name, pickle.dumps(Payload()) if pickled else content)
    with pytest.raises(KilnError, match="is pickled"):
        kilnrt.compile(tmp_path / "bad.pt2")
    assert not (tmp_path / "ran").exists()
