"""The `.kiln` format: files that earlier code wrote, its limits, and its members as other tools read them."""

import json
import tarfile
import tracemalloc
import zipfile

import kept_files
import pytest
import safetensors.torch
import torch
from support import Function, assert_close, backends_of, compile_on, mlp, python, relative_error
from test_files import rewritten

import kilnrt
from kilnrt import KilnError
from kilnrt.artifact import container
from kilnrt.artifact.manifest import FORMAT_VERSION
from kilnrt.core import limits


@pytest.fixture
def saved(tmp_path):
    compile_on("cpu", mlp(), (torch.ones(1, 16),)).save(tmp_path / "model.kiln")
    return tmp_path / "model.kiln"


@pytest.mark.parametrize("name", kept_files.RECIPES)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_kept_file_gives_its_models_answers(version, name, device, tmp_path):
    with tarfile.open(kept_files.archive_of(version)) as archive:
        (path := tmp_path / "kept.kiln").write_bytes(archive.extractfile(f"{name}.kiln").read())
    make, _, options, backends = kept_files.RECIPES[name]
    with container.opened(path) as (manifest, _):
        assert manifest.format == version and {step.backend for step in manifest.steps} == backends
        fits = manifest.mismatch(kilnrt.Device(device).record()) is None
    fast, model = kilnrt.load(path, device=device), kept_files.filled(make())
    if fits:
        assert "Rebuilt" not in str(fast.report) and set(backends_of(fast.report)) == backends
    for x in (kept_files.waves(1, 16), -kept_files.waves(1, 16), kept_files.waves(5, 16) * 2):
        found, wanted = fast(x), model(x)
        if "precision" in options:
            assert relative_error(found, wanted) < {"fp16": 5e-3, "int8": 5e-2}[options["precision"]]
        else:
            assert_close(found, wanted)


def test_tensors_are_what_safetensors_reads(tmp_path):
    kinds = (torch.bool, torch.int8, torch.float16, torch.bfloat16, torch.float32, torch.int64, torch.complex64)
    held = {f"t{number}": (torch.rand(3, number + 1) * 3).to(kind) for number, kind in enumerate(kinds)}
    model = Function(lambda *tensors: [t * tensors[-1].to(t.dtype) for t in tensors[:-1]], **held)
    (fast := compile_on("cpu", model, (torch.ones(1),))).save(path := tmp_path / "model.kiln")
    stored = safetensors.torch.load(zipfile.ZipFile(path).read("weights.safetensors"))
    assert {tensor.dtype for tensor in stored.values()} == set(kinds)
    assert_close(stored, fast.contents.weights, 0)
    assert_close(kilnrt.load(path, device="cpu").contents.weights, stored, 0)


def test_a_loaded_model_outlives_a_write_over_its_file(saved):
    fast, x = kilnrt.load(saved, device="cpu"), torch.randn(1, 16)
    before = fast(x)
    saved.write_bytes(bytes(saved.stat().st_size))
    assert_close(fast(x), before, 0)
    fast.save(saved)
    assert_close(kilnrt.load(saved, device="cpu")(x), before, 0)


def test_saving_and_loading_hold_no_copy_of_a_weight(tmp_path):
    fast = compile_on("cpu", torch.nn.Embedding(1 << 16, 256).eval(), (torch.ones(1).long(),))
    tracemalloc.start()
    try:
        fast.save(tmp_path / "model.kiln")
        kilnrt.load(tmp_path / "model.kiln", device="cpu")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "model.kiln").stat().st_size / 4


def test_inspect_reads_neither_weights_nor_torch(saved):
    whole = bytearray(saved.read_bytes())
    whole[whole.index(b"weights.safetensors") + 900] ^= 1
    saved.write_bytes(whole)
    done = python("-X", "importtime", "-m", "kilnrt", "inspect", "--json", saved)
    assert json.loads(done.stdout)["steps"] == ["eager"] and " torch" not in done.stderr


def nested(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


@pytest.mark.parametrize(
    ("member", "change", "limit"),
    [
        ("manifest.json", lambda m: m.update(report=nested(300, lambda x: [x], '"]')), limits.FILE_JSON_DEPTH),
        ("steps/0.json", lambda s: s.update(nodes=[{"input": None}] * 200_001), limits.NODES),
        ("steps/0.json", lambda s: s.update(nodes=nested(33, lambda x: [{"body": x}], [])), limits.BODY_DEPTH),
        ("manifest.json", lambda m: m["signature"]["inputs"][0].update(shape=[1] * 65), limits.RANK),
        (
            "manifest.json",
            lambda m: m["signature"].update(dims=[{"name": "n", "min": 1, "opt": 1, "max": 2}] * 257),
            limits.DIMS,
        ),
        (
            "manifest.json",
            lambda m: m["signature"].update(
                result=nested(33, lambda x: {"kind": "list", "keys": [0], "children": [x]}, {"kind": "leaf"})
            ),
            limits.STRUCTURE_DEPTH,
        ),
    ],
)
def test_a_file_past_a_limit_is_refused(saved, member, change, limit):
    with pytest.raises(KilnError, match=f"limit of {limit.most:,} {limit.what}"):
        kilnrt.load(rewritten(saved, member, change), device="cpu")


def test_brackets_and_quotes_in_text_are_no_nesting(saved):
    note = '\\"[{' * 1000 + "\\"
    rewritten(saved, "manifest.json", lambda manifest: manifest["report"].update(notes=[note, note]))
    assert kilnrt.load(saved, device="cpu").report.notes == [note, note]


def test_an_archive_that_could_expand_is_refused(saved):
    whole = saved.read_bytes()
    with zipfile.ZipFile(saved, "a") as archive:
        archive.writestr("more", bytes(1000), zipfile.ZIP_DEFLATED)
    with pytest.raises(KilnError, match="a member is compressed"):
        kilnrt.load(saved)
    saved.write_bytes(whole)
    with zipfile.ZipFile(saved, "a") as archive:
        for number in range(100):
            archive.writestr(f"{number:050000}", b"")
    with pytest.raises(KilnError, match="list of members"):
        kilnrt.load(saved)
    saved.write_bytes(whole)
    with zipfile.ZipFile(saved, "a") as archive:
        archive.writestr("large.json", b"")
        archive.infolist()[-1].file_size = limits.FILE_JSON.most + 1
    with pytest.raises(KilnError, match="bytes in one JSON member"):
        kilnrt.load(saved)
