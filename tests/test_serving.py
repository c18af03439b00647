"""The predictor, a real Ray cluster, and Triton's model repository."""

import json
import pickle
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import Function, assert_close, python
from torch import nn

import kilnrt
from kilnrt import Dim, Input, KilnError
from kilnrt.serving import Predictor, export_triton

BATCH = Dim("batch", min=2, opt=4, max=8)


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 4), nn.Linear(4, 3)

    def forward(self, ids, weight):
        hidden = self.head(self.table(ids)) * weight[:, None, None]
        return {"tokens": hidden, "score": hidden.mean((1, 2))}


def save(folder, model, *inputs):
    kilnrt.compile(model, inputs, device="cpu").save(folder / "model.kiln")
    return folder / "model.kiln"


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    torch.manual_seed(0)
    model, inputs = Scorer().eval(), (Input((BATCH, Dim("length", max=6)), torch.int64), Input((BATCH,)))
    return save(tmp_path_factory.mktemp("served"), model, *inputs), model


def rows(count, length=5):
    return {"ids": torch.randint(50, (count, length)).numpy(), "weight": torch.randn(count).numpy()}


def answers(model, batch):
    results = model(**{name: torch.tensor(batch[name]) for name in ("ids", "weight")})
    return {f"result.{name}": result.numpy() for name, result in results.items()}


@pytest.mark.parametrize("count", [0, 1, 8, 17])
def test_any_number_of_rows(scorer, count):
    (path, model), batch = scorer, rows(count)
    found = Predictor(path, device="cpu", columns={"ids": "words"})(
        {"words": batch["ids"].astype(np.int16), "weight": batch["weight"].tolist(), "row": np.arange(count)}
    )
    assert_close(found, answers(model, batch) | {"row": np.arange(count)})


@pytest.mark.gpu
def test_a_file_from_the_cpu_is_served_on_the_gpu(tmp_path):
    model, inputs = Scorer().eval(), (Input((BATCH, Dim("length", max=6)), torch.int64), Input((BATCH,)))
    kilnrt.compile(model, inputs, device="cpu", backends="tensorrt").save(tmp_path / "model.kiln")
    predictor = Predictor(tmp_path / "model.kiln")
    assert predictor.model.device.type == "gpu" and predictor.rows == (2, 8)
    for count in (0, 1, 17, 17, 17):
        assert_close(predictor(batch := rows(count)), answers(model, batch))


@pytest.mark.parametrize("batch", [4, Dim("batch", max=4)], ids=["fixed", "varying"])
@pytest.mark.parametrize(
    "function", [lambda x: x.softmax(0), lambda x: x.cumsum(0), lambda x: x.sum(0)], ids=["softmax", "cumsum", "sum"]
)
def test_rows_that_affect_each_other_are_never_split_or_merged(function, batch, tmp_path):
    predictor, x = Predictor(save(tmp_path, Function(function), Input((batch, 4))), device="cpu"), torch.randn(2, 4, 4)
    assert_close(predictor.answer([{"arg0": part} for part in x]), [{"result": function(part).numpy()} for part in x])
    with pytest.raises(KilnError, match=r"has shape \[8, 4\]"):
        predictor({"arg0": x.flatten(0, 1)})


@pytest.mark.parametrize("batch", [4, Dim("batch", max=4)], ids=["fixed", "varying"])
@pytest.mark.parametrize(
    "function",
    [lambda x: x / x.abs().max().clamp(min=10), lambda x: torch.cond(x.sum() > 100, torch.sin, torch.cos, (x,))],
    ids=["limit", "branch"],
)
def test_rows_that_affect_each_other_only_on_other_data(function, batch, tmp_path):
    predictor = Predictor(save(tmp_path, Function(function), Input((batch, 4))), device="cpu")
    parts = [torch.rand(4 if batch == 4 else 2, 4) * scale for scale in (1, 1000)]
    found = predictor.answer([{"arg0": part} for part in parts])
    assert_close(found, [{"result": function(part).numpy()} for part in parts])
    assert predictor.rows is None


def test_a_constant_in_an_inputs_type_pools_no_rows(tmp_path):
    model = Function(lambda x: x + x.new_ones(3).cumsum(0))
    assert Predictor(save(tmp_path, model, Input((BATCH, 3))), device="cpu").rows == (2, 8)


def test_labels_that_depend_on_other_rows_are_noticed(tmp_path):
    """Among its own copies a row gets the label 0, which some rows have anyway."""
    for column in range(4):
        model = Function(lambda x, column=column: (x - x.mean(0)).roll(-column, 1).argmax(1))
        assert Predictor(save(tmp_path, model, Input((Dim("batch", max=8), 4))), device="cpu").rows is None


def test_rows_that_real_data_filters_out_reach_no_other_request(tmp_path):
    predictor = Predictor(save(tmp_path, Function(lambda x: x[x > -100]), Input((BATCH,))), device="cpu")
    found = predictor.answer([{"arg0": [-200, 1]}, {"arg0": [2, 3]}])
    assert [answer["result"].tolist() for answer in found] == [[1], [2, 3]]


def test_requests_share_calls_but_not_errors(scorer, monkeypatch):
    path, model = scorer
    predictor, good, calls = Predictor(path, device="cpu"), [rows(1), rows(2, 3), rows(3), rows(2)], []
    call = predictor.model.call_flat
    monkeypatch.setattr(predictor.model, "call_flat", lambda inputs: calls.append(inputs[0].shape) or call(inputs))
    assert_close(predictor.answer(good), [answers(model, request) for request in good])
    assert calls == [(6, 5), (2, 3)]
    bad = {
        "no column 'weight'": {"ids": [[1]]},
        "same number of rows": rows(2) | {"weight": [1.0]},
        "rows of one shape": {"ids": [[1], [1, 2]], "weight": [1, 2]},
        "must hold numbers": {"ids": [["a"]], "weight": [1]},
        "requires grad": {"ids": [[1]], "weight": torch.ones(1, requires_grad=True)},
        "that int64 cannot": {"ids": [[1.5]], "weight": [1]},
        "length=1..6": rows(2, 7),
        "out of range": rows(1) | {"ids": [[50] * 5]},
        "maps the names ids, weight": [1, 2],
    }
    with torch.enable_grad():
        found = predictor.answer([*bad.values(), *good])
    for text, error in zip(bad, found, strict=False):
        assert isinstance(error, KilnError) and text in str(error)
    assert_close(found[len(bad) :], [answers(model, request) for request in good])


def test_bf16_travels_as_fp32(tmp_path):
    predictor = Predictor(save(tmp_path, Function(lambda x: x * 2), Input((BATCH,), torch.bfloat16)), device="cpu")
    assert_close(predictor({"arg0": [1.5, 257.0, -3]}), {"result": np.float32([3, 512, -6])}, 0)


def test_serving_imports_no_torch():
    assert python("-c", "import sys, kilnrt.serving; sys.exit('torch' in sys.modules)").returncode == 0


def test_what_cannot_be_served_is_refused(scorer, tmp_path):
    with pytest.raises(KilnError, match="inputs are ids, weight"):
        Predictor(scorer[0], device="cpu", columns={"id": "words"})
    with pytest.raises(KilnError, match="has the name of a result"):
        Predictor(scorer[0], device="cpu")(rows(2) | {"result.score": [1, 2]})
    with pytest.raises(KilnError, match="out of range"):
        Predictor(scorer[0], device="cpu")(rows(1) | {"ids": [[50]]})
    with pytest.raises(KilnError, match="writes to 'total'"):
        Predictor(save(tmp_path, Function(lambda total, x: total.add_(x) * 2, total=torch.ones(2)), torch.ones(2)))


@pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")
def test_two_ray_workers_match_a_single_process(scorer, tmp_path):
    (path, model), job = scorer, tmp_path / "job.pickle"
    columns, requests = rows(45) | {"row": np.arange(45)}, [rows(1 + n % 11, 2 + n % 3) for n in range(24)]
    body = json.dumps({name: column.tolist() for name, column in requests[2].items()}).encode()
    job.write_bytes(pickle.dumps((columns, [*requests, rows(2, 7)], [body, b"{", b'{"ids": [[1]]}'])))
    done = python(Path(__file__).with_name("ray_cluster.py"), path, job, timeout=600)
    assert done.returncode == 0, done.stderr
    addresses, table, (replicas, served, responses) = pickle.loads(job.read_bytes())
    assert (addresses, len({row["worker"] for row in table}), replicas) == (["127.0.0.1"], 2, 2)

    single = Predictor(path, device="cpu")
    table.sort(key=lambda row: row["row"])
    for name, column in single(columns).items():
        assert_close(np.array([row[name] for row in table], column.dtype), column, 1e-6)
    assert_close(served[:-1], list(map(single, requests)), 1e-6)
    assert "length=1..6" in served[-1]
    assert [status for status, _ in responses] == [200, 400, 400] and b"no column 'weight'" in responses[2][1]
    assert_close({k: np.float32(v) for k, v in json.loads(responses[0][1]).items()}, answers(model, requests[2]))


def configuration(version):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    from google.protobuf import text_format

    config = text_format.Parse((version.parent / "config.pbtxt").read_text(), schema.ModelConfig())
    tensors = {t.name: (schema.DataType.Name(t.data_type), list(t.dims)) for t in (*config.input, *config.output)}
    return config, tensors


def execute(version, requests, monkeypatch):
    """Runs `model.py` as the Python back end's manual describes. Its module exists only inside a server."""
    utils = SimpleNamespace(
        Tensor=lambda name, array: (name, array),
        TritonError=str,
        InferenceResponse=lambda output_tensors, error=None: error or dict(output_tensors),
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", utils)
    model = runpy.run_path(version / "model.py")["TritonPythonModel"]()
    config = json.dumps({"max_batch_size": configuration(version)[0].max_batch_size})
    model.initialize({"model_config": config, "model_instance_kind": "CPU", "model_instance_device_id": "0"})

    def request(arrays):
        return SimpleNamespace(
            inputs=[SimpleNamespace(name=n.__str__, as_numpy=a.copy) for n, a in arrays.items()].copy
        )

    return model.execute(list(map(request, requests)))


def test_a_batched_triton_model(scorer, tmp_path, monkeypatch):
    path, model = scorer
    version = export_triton(path, tmp_path, "scorer")
    config, tensors = configuration(version)
    assert version == tmp_path / "scorer/1" and (version / "model.kiln").read_bytes() == path.read_bytes()
    assert (config.backend, config.max_batch_size, config.HasField("dynamic_batching")) == ("python", 8, True)
    assert tensors == {
        "ids": ("TYPE_INT64", [-1]),
        "weight": ("TYPE_FP32", [1]),
        "result.tokens": ("TYPE_FP32", [-1, -1]),
        "result.score": ("TYPE_FP32", [1]),
    }
    requests = [rows(1), rows(3), rows(2, 7)]
    *found, error = execute(version, [r | {"weight": r["weight"][:, None]} for r in requests], monkeypatch)
    wanted = [answers(model, request) for request in requests[:2]]
    assert_close(found, [w | {"result.score": w["result.score"][:, None]} for w in wanted])
    assert "length=1..6" in error


def test_a_triton_model_with_scalars_and_odd_names(tmp_path, monkeypatch):
    key = 'a "größe" \\ }\n'
    model = Function(lambda x, scale: {key: (x.float() * scale).sum()})
    version = export_triton(save(tmp_path, model, Input((3, 2), torch.bfloat16), Input(())), tmp_path / "models")
    config, tensors = configuration(version)
    assert (version.parent.name, config.max_batch_size, config.HasField("dynamic_batching")) == ("model", 0, False)
    assert tensors == {"arg0": ("TYPE_FP32", [3, 2]), "arg1": ("TYPE_FP32", [1]), f"result.{key}": ("TYPE_FP32", [1])}
    found = execute(version, [{"arg0": np.ones((3, 2), np.float32), "arg1": np.float32([2])}], monkeypatch)
    assert_close(found, [{f"result.{key}": np.float32([12])}])


def test_a_new_version_keeps_the_old_one_and_the_users_edits(scorer, tmp_path):
    folder = export_triton(scorer[0], tmp_path / "models").parent
    edited = (folder / "config.pbtxt").read_text().replace("count: 1", "count: 3")
    (folder / "config.pbtxt").write_text(edited)
    assert export_triton(scorer[0], tmp_path / "models") == folder / "2"
    with pytest.raises(KilnError, match="other inputs or results"):
        export_triton(save(tmp_path, nn.ReLU(), torch.ones(2)), tmp_path / "models")
    with pytest.raises(KilnError, match="cannot name"):
        export_triton(scorer[0], tmp_path / "models", "../elsewhere")
    assert sorted(entry.name for entry in folder.iterdir()) == ["1", "2", "config.pbtxt"]
    assert (folder / "config.pbtxt").read_text() == edited
