"""ONNX files that are large, spread over several files, damaged, or not ONNX at all."""

import base64
import contextlib
import os
import pickle
import random

import numpy as np
import onnx
import pytest
import torch
from onnx_models import parse
from support import assert_close, compile_on

import kilnrt
from kilnrt.frontends import source
from kilnrt.frontends.onnx import run_step

WEIGHT = np.arange(12, dtype=np.float32).reshape(3, 4)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90\n"


def product():
    return parse("g (float[2,3] x) => (y) { a = MatMul(x, w)  y = Softmax <axis=0> (a) }", w=WEIGHT)


def stored_at(tensor, location, **entries):
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, entry in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(entry))


def with_external_data(folder, location="m.data", **entries):
    model = product()
    stored_at(model.graph.initializer[0], location, **entries)
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def matches(path):
    x = torch.randn(2, 3)
    assert_close(kilnrt.compile(path)(x), (x @ torch.from_numpy(WEIGHT)).softmax(0))


def test_external_data_is_found_beside_the_model_from_any_folder(tmp_path, monkeypatch):
    with_external_data(tmp_path / "model", "weights/m.data", offset=3)
    (tmp_path / "model/weights").mkdir()
    (tmp_path / "model/weights/m.data").write_bytes(b"abc" + WEIGHT.tobytes())
    monkeypatch.chdir(tmp_path)
    matches("model/m.onnx")


def test_mapped_tensors_keep_no_file_open(tmp_path):
    """A process may have about a thousand, and a large model has more tensors than that."""
    count, width = 20, 1 << 18
    model = parse(f"g (float[{width}] x) => (y) {{ y = Sum(x, {', '.join(f'w{i}' for i in range(count))}) }}")
    for index in range(count):
        tensor = model.graph.initializer.add(name=f"w{index}", data_type=1, dims=[width])
        stored_at(tensor, f"{index // 2}.data", offset=index % 2 * 4 * width)
        with (tmp_path / f"{index // 2}.data").open("ab") as file:
            file.write(np.full(width, index, np.float32).tobytes())
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    before = len(os.listdir("/proc/self/fd"))
    module = source.read(tmp_path / "m.onnx", None, None).module
    assert len(os.listdir("/proc/self/fd")) <= before
    assert_close(module(torch.zeros(width)), torch.full([width], 190.0))


def test_a_hubs_cache_of_links_is_read(tmp_path):
    with_external_data(tmp_path / "blobs").rename(tmp_path / "blobs/1")
    (tmp_path / "blobs/2").write_bytes(WEIGHT.tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/m.onnx").symlink_to("../blobs/1")
    (tmp_path / "snapshot/m.data").symlink_to("../blobs/2")
    matches(tmp_path / "snapshot/m.onnx")


@pytest.mark.parametrize("location", ["../other.data", "sub/../../other.data", "{outside}", "link.data"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    (tmp_path / "other.data").write_bytes(WEIGHT.tobytes())
    path = with_external_data(tmp_path / "model", location.format(outside=tmp_path / "other.data"))
    (tmp_path / "model/link.data").symlink_to(tmp_path / "other.data")
    with pytest.raises(kilnrt.KilnError, match="outside of the model's folder"):
        kilnrt.compile(path)


@pytest.mark.parametrize(
    ("data", "entries", "message"),
    [
        (None, {}, r"m.data does not exist, but should be the data of the tensor 'w'"),
        (WEIGHT.tobytes()[:-1], {}, "m.data is truncated"),
        (POINTER, {}, "Git LFS pointer"),
        (WEIGHT.tobytes(), {"length": 8}, "needs 48 bytes"),
        (WEIGHT.tobytes(), {"offset": "far"}, "'w' is damaged"),
    ],
)
def test_bad_external_data_is_named(tmp_path, data, entries, message):
    if data is not None:
        (tmp_path / "m.data").write_bytes(data)
    with pytest.raises(kilnrt.KilnError, match=message):
        kilnrt.compile(with_external_data(tmp_path, **entries))


def step_with_external(where):
    model = parse("g () => (y) { y = Constant <value = float[3,4] {0,0,0,0,0,0,0,0,0,0,0,0}> () }")
    tensor = model.graph.node[0].attribute[0].t
    tensor.ClearField("float_data")
    stored_at(tensor, "m.data")
    if where == "initializer":
        model.graph.initializer.append(tensor)
        model.graph.initializer[0].name = "w"
        model.graph.node[0].CopyFrom(onnx.helper.make_node("Neg", ["w"], ["y"]))
    elif where == "body":
        branch = onnx.helper.make_node("If", ["c"], ["y"], then_branch=model.graph, else_branch=model.graph)
        model.graph.node[0].CopyFrom(branch)
    elif where == "context":
        context = onnx.helper.make_node("EPContext", [], ["y"], domain="com.microsoft", ep_cache_context="m.data")
        model.graph.node[0].CopyFrom(context)
    return base64.b64encode(model.SerializeToString()).decode()


@pytest.mark.parametrize("where", ["attribute", "initializer", "body", "context"])
def test_a_saved_step_cannot_name_another_file(tmp_path, monkeypatch, where):
    (tmp_path / "m.data").write_bytes(WEIGHT.tobytes())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kilnrt.KilnError, match="needs nothing but its inputs"):
        run_step(step_with_external(where), [])


def changed(change):
    model = product()
    change(model)
    return model.SerializeToString()


def recursive():
    function = '<domain: "own", opset_import: ["own": 1]> F (a) => (b) { b = own.F(a) }'
    return parse("g (float[2] x) => (y) { y = own.F(x) }" + function, domains=', "own": 1').SerializeToString()


def nest_branches(model):
    graph = model.graph
    for _ in range(40):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g


def doubling(levels=30, body="{{ b = own.F{1}(a)  c = own.F{1}(b) }}"):
    step = '<domain: "own", opset_import: ["own": 1]> F{0} (a) => (c) ' + body
    functions = "".join(step.format(level, level + 1) for level in range(levels))
    return parse("g (float[2] x) => (y) { y = own.F0(x) }" + functions, domains=', "own": 1').SerializeToString()


BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": POINTER,
    "is a web page": b"<!DOCTYPE html><html>Not found</html>",
    "is a zip archive": b"PK\x03\x04rest",
    "is a pickle": pickle.dumps({"w": 1}, 4),
    "not an ONNX model": b'{"base_code": {"magic": "pir"}}',
    "truncated": product().SerializeToString()[:60],
    "names no opset": changed(lambda m: m.ClearField("opset_import")),
    "has opset 99": changed(lambda m: setattr(m.opset_import[0], "version", 99)),
    "'w' is damaged": changed(lambda m: setattr(m.graph.initializer[0], "raw_data", b"1234")),
    "reads the value 'w', which nothing defines": changed(lambda m: m.graph.ClearField("initializer")),
    "depends on its own result": changed(lambda m: m.graph.node[0].input.__setitem__(0, "y")),
    r"MatMul \('a'\) fails on float32\[2, 3\], float32\[4, 3\]": changed(
        lambda m: m.graph.initializer[0].dims.reverse()
    ),
    "'x' is string": changed(lambda m: setattr(m.graph.input[0].type.tensor_type, "elem_type", 8)),
    "calling itself": recursive(),
    "limit of 200,000 nodes": doubling(),
    "past kilnrt's limit of 200,000": changed(lambda m: m.graph.node.extend([m.graph.node[0]] * 200_000)),
    "limit of 32 levels": doubling(40, "{{ c = own.F{1}(a) }}"),
    "past kilnrt's limit of 32": changed(nest_branches),
    "limit of 64 axes": changed(lambda m: m.graph.initializer[0].dims.extend([1] * 63)),
    "elements in a sparse": changed(lambda m: m.graph.sparse_initializer.add(dims=[2**20, 2**20])),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_an_error_that_names_the_cause(tmp_path, message):
    (tmp_path / "m.onnx").write_bytes(BAD_FILES[message])
    with pytest.raises(kilnrt.KilnError, match=message):
        kilnrt.compile(tmp_path / "m.onnx")


def test_a_folder_gets_the_names_of_its_models(tmp_path):
    with_external_data(tmp_path)
    with pytest.raises(kilnrt.KilnError, match=r"is a folder.*Give one of its files: m.onnx"):
        kilnrt.compile(tmp_path)


def test_a_damaged_file_raises_nothing_but_kilnrts_errors(tmp_path):
    model = parse(
        """g (float[2,3] x) => (y) <int64[2] shape={3,2}, bool c={1}> {
        a = Reshape(x, shape)  k = Constant <value_float=2.0> ()
        y = If(c) <then_branch = t () => (p) { p = Gemm <transA=1, alpha=0.5> (a, w) },
                   else_branch = e () => (q) { q = own.F <by=0.1> (k) }> }
        <domain: "own", opset_import: ["": 18]> F <by> (a) => (b) { b = Elu <alpha: float = @by> (a) }""",
        domains=', "own": 1',
        w=WEIGHT,
    )
    whole, generator, path, read = model.SerializeToString(), random.Random(0), tmp_path / "m.onnx", 0
    for _ in range(3000):
        data = bytearray(whole)
        for _ in range(generator.randint(1, 3)):
            data[generator.randrange(len(data))] = generator.choice([0, 1, 2, 8, 127, 255, generator.randrange(256)])
        path.write_bytes(data)
        with contextlib.suppress(kilnrt.KilnError):
            source.read(path, [torch.ones(2, 3)], None).module(torch.ones(2, 3))
            read += 1
    assert read > 100


def test_a_model_of_over_2_gb_compiles_from_another_folder(tmp_path, monkeypatch, device):
    """The data file is mostly holes, so it costs little to write."""
    width, count = 8192, 9
    steps = " ".join(f"a{i} = MatMul(x{i}, w{i})  x{i + 1} = Add(a{i}, x{i})" for i in range(count))
    model, size = parse(f"g (float[1,{width}] x0) => (x{count}) {{ {steps} }}"), 4 * width * width
    corners = torch.randn(count, width) / 2
    with (tmp_path / "m.data").open("wb") as file:
        for index, row in enumerate(corners):
            tensor = model.graph.initializer.add(name=f"w{index}", data_type=1, dims=[width, width])
            stored_at(tensor, "m.data", offset=index * size, length=size)
            file.seek((index + 1) * size - 4 * width)
            file.write(row.numpy().tobytes())
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert (tmp_path / "m.data").stat().st_size > 2.4e9
    monkeypatch.chdir(tmp_path.parent)
    x = expected = torch.randn(1, width)
    for row in corners:
        expected = expected + expected[0, -1] * row
    assert_close(compile_on(device, tmp_path / "m.onnx", None, cache=False)(x), expected, 1e-3)
