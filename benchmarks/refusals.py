"""How long it takes to refuse input that is just past each limit of docs/limits.md.

usage: python benchmarks/refusals.py
"""

import io
import json
import tempfile
import time
import zipfile
from functools import partial, reduce
from pathlib import Path

import onnx
import torch
from onnx import helper
from torch import nn

import kilnrt
from kilnrt.core import limits

X = torch.ones(2, 4)


def _given(*inputs):
    return partial(kilnrt.compile, nn.Identity(), inputs, device="cpu")


def _file(path, data):
    path.write_bytes(data)
    return partial(kilnrt.compile, path, device="cpu")


def _onnx_graph(nodes, *inputs):
    given, result = ([helper.make_tensor_value_info(n, 1, X.shape) for n in names] for names in (inputs, ["y"]))
    return helper.make_graph(nodes, "graph", given, result)


def _onnx_nodes(folder, count):
    model = helper.make_model(_onnx_graph([helper.make_node("Relu", ["x"], ["y"])] * count, "x"))
    return _file(folder / "model.onnx", model.SerializeToString())


def _onnx_functions(folder, count):
    def call(number):
        return helper.make_node(
            f"f{number}" if number < count else "Relu", ["x"], ["y"], domain="own" * (number < count)
        )

    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("own", 1)]
    functions = [helper.make_function("own", f"f{n}", ["x"], ["y"], [call(n + 1)], opsets) for n in range(count)]
    model = helper.make_model(_onnx_graph([call(0)], "x"), functions=functions, opset_imports=opsets)
    onnx.checker.check_model(model)
    return _file(folder / "model.onnx", model.SerializeToString())


def _paddle_nodes(folder, count):
    ops = [{"#": "1.relu", "A": [], "I": [{"%": 1}], "O": [{"%": 2}]}] * count
    file = {"base_code": {"magic": "pir", "version": 3}, "program": {"regions": [{"blocks": [{"ops": ops}]}]}}
    return _file(folder / "model.json", json.dumps(file).encode())


def _changed_pt2(folder, change):
    torch.export.save(torch.export.export(nn.ReLU(), (X,)), original := io.BytesIO())
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(changed := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith("models/model.json") else old.read(name))
    return _file(folder / "model.pt2", changed.getvalue())


def _pt2_nodes(folder, count):
    def repeated(text):
        (node,) = json.loads(text)["graph_module"]["graph"]["nodes"]
        return text.replace(b'"nodes": [', b'"nodes": [' + f"{json.dumps(node)}, ".encode() * (count - 1))

    return _changed_pt2(folder, repeated)


def _kiln(folder, members):
    with zipfile.ZipFile(path := folder / "model.kiln", "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return partial(kilnrt.load, path)


def _modules(_, count):
    return partial(kilnrt.compile, reduce(lambda inner, _: nn.Sequential(inner), range(count), nn.ReLU()), (X,))


def _layers(_, count):
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(count // 5 + 1)]
    return partial(kilnrt.compile, nn.Sequential(*blocks), (X,))


def _dims(_, count):
    return _given([kilnrt.Input([kilnrt.Dim(f"n{number}", max=4)]) for number in range(count)])


# Each function takes a folder and a count, and returns the call to be refused.
CASES = {
    "nodes of an ONNX file": (limits.NODES, _onnx_nodes),
    "nodes of a Paddle file": (limits.NODES, _paddle_nodes),
    "nodes of a .pt2 file": (limits.NODES, _pt2_nodes),
    "nested ONNX functions": (limits.BODY_DEPTH, _onnx_functions),
    "layers of a module": (limits.MODULE_PARTS, _layers),
    "nested modules": (limits.MODULE_DEPTH, _modules),
    "nested arguments": (limits.STRUCTURE_DEPTH, lambda _, count: _given(reduce(lambda x, _: [x], range(count), X))),
    "inputs": (limits.STRUCTURE_ITEMS, lambda _, count: _given([X] * count)),
    "a list that doubles 30 times": (
        limits.STRUCTURE_ITEMS,
        lambda *_: _given(reduce(lambda x, _: [x, x], range(30), 0)),
    ),
    "axes": (limits.RANK, lambda _, count: _given(kilnrt.Input([1] * count))),
    "dims": (limits.DIMS, _dims),
    "a dim's maximum": (limits.SIZE, lambda _, count: _given(kilnrt.Input([kilnrt.Dim("n", opt=2, max=count)]))),
    "nested JSON in a .pt2 file": (limits.FILE_JSON_DEPTH, lambda at, count: _changed_pt2(at, lambda _: "[" * count)),
    "nested JSON in a .kiln file": (limits.FILE_JSON_DEPTH, lambda at, n: _kiln(at, {"manifest.json": "[" * n})),
    "members of a .kiln file": (
        limits.FILE_DIRECTORY,
        lambda at, n: _kiln(at, {f"{i:999}": "" for i in range(n // 999)}),
    ),
}


def main():
    kilnrt.compile(nn.ReLU(), (X,), device="cpu", cache=False)  # Imports.
    for name, (limit, make) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            call = make(Path(folder), limit.most + 1)
            wall, cpu = time.perf_counter(), time.process_time()
            try:
                outcome = f"not refused: {call()}"
            except kilnrt.KilnError as error:
                outcome = f"{time.perf_counter() - wall:.3f} s ({time.process_time() - cpu:.3f} s of CPU): {error}"
            print(f"{name}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
