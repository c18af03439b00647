"""Refitted models, against the source with the new weights."""

import copy
import json
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support import Function, assert_close, backends_of, mlp, python, relative_error, trained_like
from torch import nn

import kilnrt
from kilnrt import RefitError
from kilnrt.compiled.refitting import in_place

gpu = pytest.mark.gpu


class Folding(nn.Module):
    """A folded batch norm, merged projections behind a layer norm, learned scalars and a tied table."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(64, 32), nn.Linear(32, 64, bias=False)
        self.head.weight = self.table.weight
        self.conv, self.batch_norm, self.norm = nn.Conv1d(32, 32, 3, padding=1), nn.BatchNorm1d(32), nn.LayerNorm(32)
        self.q, self.k, self.v = (nn.Linear(32, 32) for _ in range(3))
        self.temperature, self.half_gain = nn.Parameter(torch.tensor(0.25)), nn.Parameter(torch.tensor([0.5]))
        self.unused = nn.Linear(2, 2)

    def forward(self, ids):
        x = self.batch_norm(self.conv(self.table(ids).transpose(1, 2))).transpose(1, 2)
        y = self.norm(x)
        attended = (self.q(y) @ self.k(y).transpose(1, 2) * self.temperature).softmax(-1) @ self.v(y)
        return self.head(x + attended * self.half_gain * (1 + torch.erf(attended * 2**-0.5))) / 8


def changed(model, names=None):
    """A copy in which each floating-point tensor, or each of `names`, is different."""
    other = copy.deepcopy(model)
    for name, tensor in other.state_dict().items():
        if tensor.is_floating_point() and (names is None or name in names):
            tensor.mul_(1.1 + torch.rand_like(tensor))
    return other


def part_of(model, names):
    return {name: model.state_dict()[name] for name in names}


def folding(device="cpu", **options):
    model, ids = trained_like(Folding()).to(device), torch.randint(64, (2, 16), device=device)
    return model, ids, kilnrt.compile(model, (ids,), device=device, **options)


PLACES = [
    pytest.param("cpu", {}, id="cpu"),
    pytest.param("cuda", {"backends": ["fused"], "precision": "fp16", "time_budget": 0}, id="fused", marks=gpu),
    pytest.param("cuda", {"backends": ["tensorrt"], "precision": "fp16"}, id="tensorrt", marks=gpu),
    pytest.param(
        "cuda", {"backends": ["tensorrt"], "precision": "fp16", "refittable": True}, id="refittable", marks=gpu
    ),
    pytest.param("cuda", {"backends": ["eager"]}, id="eager", marks=gpu),
]


@pytest.mark.parametrize(("device", "options"), PLACES)
def test_refit_loses_no_constants(device, options, tmp_path):
    """Scalars, folded and tied weights, under a captured graph, and then through a file."""
    model, ids, fast = folding(device, **options)
    limit = 1e-2 if "precision" in options else 3e-3 if device == "cuda" else 1e-5
    original = copy.deepcopy(model)
    fast.warmup()
    captured, second, third = fast.captured_sizes, changed(model), changed(model)
    assert bool(captured) == (device == "cuda") and relative_error(model(ids), second(ids)) > 0.3

    report = fast.refit(second.state_dict())
    assert relative_error(fast(ids), second(ids)) < limit and fast.captured_sizes == captured
    assert report.checks and all(check.error <= check.tolerance for check in report.checks)
    assert set(options.get("backends", ["eager"])) <= set(backends_of(fast.report))
    rebuilds = options.get("backends") == ["tensorrt"] and not options.get("refittable")
    assert "refittable=True" in report.rebuilt if rebuilds else report.rebuilt is None

    fast.save(tmp_path / "model.kiln")
    loaded = kilnrt.load(tmp_path / "model.kiln", device=device)
    assert not any(note.startswith("Rebuilt on loading") for note in loaded.report.notes)
    assert relative_error(loaded(ids), second(ids)) < limit
    assert bool(loaded.refit(third).rebuilt) == bool(report.rebuilt)
    assert relative_error(loaded(ids), third(ids)) < limit and relative_error(fast(ids), second(ids)) < limit
    assert_close(model.state_dict(), original.state_dict(), 0)


def test_a_model_from_the_cache_is_refitted_and_leaves_the_cache_as_it_was(device, tmp_path):
    model, x = mlp().to(device), torch.randn(4, 16, device=device)
    options = {"backends": ["fused", "eager"], "time_budget": 0, "cache": tmp_path, "device": device}
    for _ in range(3):
        fast, other = kilnrt.compile(model, (x,), **options), changed(model)
        assert relative_error(fast(x), model(x)) < 3e-3
        assert fast.refit(other).rebuilt is None and relative_error(fast(x), other(x)) < 3e-3


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_partial_updates_add_up(precision):
    model, ids, fast = folding(precision=precision)
    steps = ["q.weight"], ["v.bias", "k.weight"], ["conv.weight"], ["temperature"], ["half_gain"], ["table.weight"]
    for names in (*steps, ["batch_norm.running_var", "conv.weight"], ["conv.weight"]):
        before, model = model(ids), changed(model, names)
        fast.refit(part_of(model, names))
        assert (
            relative_error(fast(ids), model(ids)) < (2e-3 if precision else 1e-5) < relative_error(before, model(ids))
        )
    assert_close(fast(ids), kilnrt.compile(model, (ids,), device="cpu", precision=precision)(ids), 0)


def test_statistics_alone_need_the_filter_that_they_are_folded_into(tmp_path):
    model, ids, fast = folding()
    other, sizes = changed(model, names := ["batch_norm.running_mean", "batch_norm.weight"]), []
    with pytest.raises(RefitError, match=r"folded together with 'conv.weight'.*refittable=True"):
        fast.refit(part_of(other, names))
    for refittable in (False, True):
        kilnrt.compile(model, (ids,), device="cpu", refittable=refittable).save(tmp_path / "model.kiln")
        sizes.append(sum(tensor.nbytes for tensor in kilnrt.load(tmp_path / "model.kiln").contents.weights.values()))
    assert sizes[1] - sizes[0] == model.conv.weight.nbytes
    (loaded := kilnrt.load(tmp_path / "model.kiln", device="cpu")).refit(part_of(other, names))
    assert_close(loaded(ids), other(ids))


def test_a_merged_lora_from_a_sharded_checkpoint_on_the_command_line(tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=99, **sizes)).eval()
    inputs = {"input_ids": torch.randint(99, (2, 8))}
    (fast := kilnrt.compile(model, inputs, device="cpu")).save(tmp_path / "bert.kiln")
    merged = {
        name: tensor.add_(torch.randn(32, 2) @ torch.randn(2, 32))
        for name, tensor in model.state_dict().items()
        if name.endswith(("query.weight", "value.weight"))
    }
    fast.refit(merged)
    assert_close(fast(**inputs).logits, model(**inputs).logits)

    (model := changed(model)).save_pretrained(tmp_path / "new", max_shard_size="40KB")  # It drops tied names.
    fast.refit(tmp_path / "new" / "model.safetensors.index.json")
    assert_close(fast(**inputs).logits, model(**inputs).logits)
    result = python("-m", "kilnrt", "refit", "bert.kiln", "new", "--device", "cpu", "--json", cwd=tmp_path)
    assert result.returncode == 0 and json.loads(result.stdout)["rebuilt"] is None, result.stderr
    assert_close(kilnrt.load(tmp_path / "bert.kiln", device="cpu")(**inputs).logits, model(**inputs).logits)


def test_weights_as_people_hold_them(tmp_path):
    model, x = mlp(), torch.randn(3, 16)
    fast = kilnrt.compile(model, (x,), device="cpu")

    def saved(other):
        safetensors.torch.save_file(other.state_dict(), tmp_path / "new.SafeTensors")
        return str(tmp_path / "new.SafeTensors")

    forms = [
        saved,
        lambda other: {name: tensor.double().numpy() for name, tensor in other.state_dict().items()},
        lambda other: {f"module._orig_mod.{name}": tensor for name, tensor in other.named_parameters()},
        lambda other: {name: tensor.t().contiguous().t() for name, tensor in other.state_dict().items()},
        lambda other: torch.export.export(other, (x,)),
    ]
    for form in forms:
        other = changed(model)
        with torch.inference_mode(), torch.autocast("cpu"):
            fast.refit(form(other))
        assert_close(fast(x), other(x))


def test_a_model_compiled_in_inference_mode(device):
    model, x = mlp().to(device), torch.randn(3, 16, device=device)
    with torch.inference_mode():
        fast = kilnrt.compile(model, (x,), backends=["eager"])
    fast.refit(other := changed(model))
    assert_close(fast(x), other(x))


def test_the_callers_tensors_stay_the_callers():
    model, x = mlp(), torch.randn(3, 16)
    fast, other = kilnrt.compile(model, (x,), device="cpu"), changed(model)
    twin = copy.deepcopy(other)
    fast.refit(other.state_dict())
    fast.refit(part_of(model, ["0.bias"]))
    assert_close(other.state_dict(), twin.state_dict(), 0)
    twin[0].bias.copy_(model[0].bias)
    other[2].weight.zero_()
    assert_close(fast(x), twin(x))


def test_written_buffers_are_left_alone():
    model = Function(lambda layer, calls, x: layer(x) * calls.add_(1), layer=nn.Linear(4, 4), calls=torch.ones(()))
    x, other = torch.randn(4), changed(model)
    fast = kilnrt.compile(model, (x,), device="cpu")
    assert "'calls'" in fast.refit(other).notes[0]
    assert_close(fast(x), other.layer(x) * 2)


BAD = {
    r"no tensor named 'q.weigth'. Did you mean 'q.weight'": lambda new: new | {"q.weigth": new["q.weight"]},
    "Merge the adapter": lambda new: {"q.lora_A.weight": torch.ones(2, 32)},
    r"'v.bias' has the shape \[31\], but the model's has \[32\]": lambda new: new | {"v.bias": torch.ones(31)},
    "'v.bias' is int64": lambda new: new | {"v.bias": torch.ones(32, dtype=torch.int64)},
    "NaN or infinity in 'k.bias'": lambda new: new | {"k.bias": torch.full([32], torch.nan)},
    "NaN or infinity in 'q.bias'": lambda new: {"q.bias": torch.full([32], torch.nan)},
    "'q.bias'.* not finite in float16": lambda new: new | {"q.bias": torch.full([32], 1e6)},
    "running_var.* not finite": lambda new: new | {"batch_norm.running_var": -torch.ones(32)},
    "keeps its old weights": lambda new: (
        new | {"table.weight": (big := new["table.weight"] * 3000), "head.weight": big}
    ),
    "one tensor in the model": lambda new: new | {"head.weight": new["head.weight"] + 1},
    "meta device": lambda new: new | {"v.bias": torch.ones(32, device="meta")},
    "must be a tensor": lambda new: new | {"v.bias": None},
    "no weights": lambda new: {},
    "takes a state dict": lambda new: 3,
    "pickle": lambda new: "model.pth",
}


def test_bad_weights_are_refused_and_change_nothing():
    model, ids, fast = folding(precision="fp16")
    before = fast(ids)
    for message, spoil in BAD.items():
        with pytest.raises(RefitError, match=message):
            fast.refit(spoil(changed(model).state_dict()))
        assert torch.equal(fast(ids), before)


@pytest.mark.parametrize("fault", ["interrupted", "lost"])
def test_a_refit_that_fails_half_way_is_undone(fault, device, monkeypatch):
    model, x = mlp().to(device), torch.randn(3, 16, device=device)
    fast, other = kilnrt.compile(model, (x,), device=device, backends=["fused"], time_budget=0), changed(model)
    before, writes = fast(x), in_place.writes

    def interrupt():
        raise KeyboardInterrupt

    last = in_place.Write(interrupt, list) if fault == "interrupted" else in_place.Write(list, list)
    monkeypatch.setattr(in_place, "writes", lambda *args: [*writes(*args)[:-1], last])
    if fault == "lost":
        assert "is off by" in fast.refit(other).rebuilt and relative_error(fast(x), other(x)) < 3e-3
    else:
        with pytest.raises(KeyboardInterrupt):
            fast.refit(other)
        assert torch.equal(fast(x), before)


def test_other_threads_get_the_old_answer_or_the_new(device):
    models, x = [mlp().to(device) for _ in range(2)], torch.randn(3, 16, device=device)
    fast, answers = kilnrt.compile(models[0], (x,), device=device, backends=["fused"], time_budget=0), []
    wanted, (stop, *seen) = [model(x) for model in models], [threading.Event() for _ in range(3)]

    def call():
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            while not stop.is_set():
                found = fast(x)
                answers.append([relative_error(found, one) < 3e-3 for one in wanted])
                seen[answers[-1][1]].set()

    threads = [threading.Thread(target=call) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for turn in range(1, 7):
            seen[turn % 2].clear()
            fast.refit(models[turn % 2])
            assert relative_error(fast(x), wanted[turn % 2]) < 3e-3 and seen[turn % 2].wait(60)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert all(map(any, answers))


@gpu
@pytest.mark.parametrize(("backend", "refittable"), [("fused", False), ("tensorrt", False), ("tensorrt", True)])
def test_a_graph_that_the_caller_captured_never_keeps_old_weights(backend, refittable):
    model, x = mlp().half().cuda(), torch.randn(8, 16, device="cuda").half()
    fast, other = kilnrt.compile(model, (x,), backends=[backend], refittable=refittable, time_budget=0), changed(model)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = fast(x)
    if backend == "tensorrt" and not refittable:
        with pytest.raises(RefitError, match="a CUDA graph of yours"):
            fast.refit(other)
    else:
        fast.refit(model := other)
    graph.replay()
    assert relative_error(found, model(x)) < 3e-3


def test_stale_scales_are_refused_or_recalibrated(device):
    model, data = mlp(32).to(device), [(torch.randn(16, 32, device=device),) for _ in range(8)]
    options = {"precision": "int8", "data": data, "device": device, "backends": ["fused", "eager"], "time_budget": 0}
    fast, x = kilnrt.compile(model, **options), data[0][0]
    last = changed(model, ["2.weight"])
    assert fast.refit(last).recalibrated == 0 and relative_error(fast(x), last(x)) < 0.03
    (louder := copy.deepcopy(last))[0].weight.mul_(8)
    with pytest.raises(RefitError, match=r"leave 1 quantisation scale.* stale.*data="):
        fast.refit(louder)
    with pytest.raises(kilnrt.KilnError, match="tolerance"):
        fast.refit(louder, data=data, tolerance=1e-4)
    assert relative_error(fast(x), last(x)) < 0.03
    labelled = [(batch, torch.zeros(16)) for (batch,) in data]
    assert fast.refit(louder, data=iter(labelled)).recalibrated == 1
    assert relative_error(fast(x), louder(x)) < 1.5 * relative_error(kilnrt.compile(louder, **options)(x), louder(x))


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_one_of_three_quantised_projections(precision):
    data = [(torch.randint(64, (2, 16)),) for _ in range(8)]
    model, ids = trained_like(Folding()), data[0][0]
    model.norm.weight[:2] *= 10  # Outliers, so that the projections are smoothed.
    model.temperature /= 20
    fast, other = kilnrt.compile(model, data=data, device="cpu", precision=precision), changed(model, ["v.weight"])
    assert fast.refit(part_of(other, ["v.weight"]), data=data).recalibrated
    assert relative_error(fast(ids), other(ids)) < 0.1 < relative_error(model(ids), other(ids))


def test_learned_scales_come_with_their_weights():
    data = [(torch.randn(16, 16),) for _ in range(4)]
    model = kilnrt.qat.prepare(mlp(), data).eval()
    fast, other = kilnrt.compile(model, data[0], device="cpu"), changed(model)
    with pytest.raises(RefitError, match=r"brings its own.*Give .*gain"):
        fast.refit({name: tensor for name, tensor in other.state_dict().items() if name.endswith("original")})
    fast.refit(other)
    assert_close(fast(*data[0]), other(*data[0]))


def onnx_file(path, seed, prefix="", gain=2.0, zoom=2.0, activation="Relu"):
    from onnx import TensorProto, helper, numpy_helper, save

    random = np.random.RandomState(seed)
    tensors = {name: random.rand(4) + 0.5 for name in ("scale", "shift", "mean", "variance")}
    tensors |= {"filter": random.randn(4, 3, 3, 3), "gain": np.array(gain), "zoom": np.array([1, 1, zoom, zoom])}
    steps = [
        ("Conv", ["filter"]),
        ("BatchNormalization", ["scale", "shift", "mean", "variance"]),
        (activation, []),
        ("Mul", ["gain"]),
        ("Resize", ["", "zoom"]),
    ]
    nodes = [
        helper.make_node(op, [f"x{index}", *(name and prefix + name for name in names)], [f"x{index + 1}"])
        for index, (op, names) in enumerate(steps)
    ]
    borders = [("x0", ["batch", 3, 6, 6]), ("x5", [None] * 4)]
    inputs, outputs = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name, shape in borders)
    stored = [numpy_helper.from_array(array.astype(np.float32), prefix + name) for name, array in tensors.items()]
    graph = helper.make_graph(nodes, "net", inputs, outputs, stored)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


def test_from_another_onnx_file(tmp_path):
    import onnxruntime

    x, batch = np.random.RandomState(0).randn(3, 3, 6, 6).astype(np.float32), kilnrt.Dim("batch", max=4)
    inputs = {"x0": kilnrt.Input((batch, 3, 6, 6))}
    kilnrt.compile(onnx_file(tmp_path / "0.onnx", 0), inputs, device="cpu").save(tmp_path / "model.kiln")
    fast = kilnrt.load(tmp_path / "model.kiln", device="cpu")
    with pytest.raises(RefitError, match="another structure"):
        fast.refit(onnx_file(tmp_path / "tanh.onnx", 0, activation="Tanh"))
    with pytest.raises(RefitError, match="'zoom' is built into the graph"):
        fast.refit({"zoom": torch.tensor([1.0, 1, 3, 3])})
    cases = [({"prefix": "renamed/"}, None), ({"zoom": 3}, "'zoom'"), ({"zoom": 3, "gain": 5}, "constants")]
    for seed, (settings, reason) in enumerate([*cases, ({"zoom": 3, "gain": 5}, None)], 1):
        data = iter([(x,)]) if seed == 3 else None
        report = fast.refit(path := onnx_file(tmp_path / f"{seed}.onnx", seed, **settings), data=data)
        assert reason in report.rebuilt if reason else report.rebuilt is None
        assert_close(fast(x), onnxruntime.InferenceSession(path).run(None, {"x0": x})[0])


def test_from_another_paddle_file_and_a_live_layer(tmp_path):
    paddle = pytest.importorskip("paddle")
    paddle.seed(0)
    x = np.random.RandomState(0).randn(2, 3, 6, 6).astype(np.float32)
    layers = [
        paddle.nn.Sequential(paddle.nn.Conv2D(3, 4, 3), paddle.nn.BatchNorm2D(4), paddle.nn.Linear(4, 5))
        for _ in range(2)
    ]
    for index, layer in enumerate(layers):
        layer(paddle.to_tensor(x))
        layer.eval()
        paddle.jit.save(layer, str(tmp_path / f"{index}" / "inference"), [paddle.static.InputSpec(x.shape, name="x")])
    fast = kilnrt.compile(tmp_path / "0", device="cpu")
    assert fast.refit(tmp_path / "1").rebuilt is None
    assert_close(fast(x), layers[1](paddle.to_tensor(x)).numpy())

    live = paddle.nn.Sequential(paddle.nn.Linear(6, 4))
    live.eval()
    fast = kilnrt.compile(live, (x,), device="cpu")
    live[0].weight.set_value(live[0].weight * 2)
    fast.refit(live.state_dict())
    assert_close(fast(x), live(paddle.to_tensor(x)).numpy())
