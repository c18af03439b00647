"""Whole Paddle models: live layers, the model zoo, and ops from outside the table."""

import gc
import weakref

import msgspec
import numpy as np
import pytest
import torch
from paddle_cases import IMAGE, C, X, normal, weight
from paddle_legacy_cases import GPU_ONLY
from paddle_support import assert_same, evaluated, paddle, raw, save, without_paddle
from test_passes import ops

import kilnrt
from kilnrt.compiled.compiling import prepare
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.frontends import paddle as front_end
from kilnrt.frontends import source as sources
from kilnrt.frontends.paddle import schema
from kilnrt.frontends.paddle.scope import Step
from kilnrt.ir.origins import origins

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
nn, zoo = paddle.nn, paddle.vision.models
BATCH = kilnrt.Dim("batch", min=1, opt=2, max=4)


def in_eval(layer):
    """With statistics and biases that are not all 0 or 1, which would hide mistakes."""
    for tensor in layer.parameters():
        if tensor.ndim == 1:
            tensor.set_value(tensor + paddle.rand(tensor.shape) * 0.2)
    layer.eval()
    return layer


def graph_of(model, inputs):
    return prepare(model, inputs, None, "cpu", Options.parse(), Events()).graph


# One of each family, with the side of the smallest image that it takes.
FAMILIES = {
    "alexnet": (lambda: zoo.alexnet(num_classes=0), 64),
    "densenet": (zoo.densenet121, 32),
    "googlenet": (zoo.googlenet, 224),
    "inceptionv3": (zoo.inception_v3, 75),
    "lenet": (zoo.LeNet, 28),
    "mobilenetv1": (lambda: zoo.mobilenet_v1(scale=0.25), 32),
    "mobilenetv2": (lambda: zoo.mobilenet_v2(scale=0.25), 32),
    "mobilenetv3": (zoo.mobilenet_v3_small, 32),
    "resnet": (zoo.resnet18, 32),
    "resnext": (zoo.resnext50_32x4d, 32),
    "shufflenetv2": (zoo.shufflenet_v2_swish, 32),
    "squeezenet": (zoo.squeezenet1_1, 32),
    "vgg": (lambda: zoo.vgg11(batch_norm=True, num_classes=0), 32),
}


def test_every_family_is_listed():
    modules = {getattr(zoo, name).__module__.rpartition(".")[2] for name in zoo.__all__}
    assert modules <= FAMILIES.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_vision_model_matches(family):
    paddle.seed(0)
    make, side = FAMILIES[family]
    layer, x = in_eval(make()), paddle.randn([1, 1 if family == "lenet" else 3, side, side])
    source = sources.read(layer, [x], None)
    source.imported.runtime = None
    found = source.module(torch.from_dlpack(x))
    for ours, theirs in zip(paddle.utils.flatten(found), paddle.utils.flatten(layer(x)), strict=True):
        assert np.linalg.norm(ours.numpy() - theirs.numpy()) < 1e-4 * np.linalg.norm(theirs.numpy())


class Tagger(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed, self.encode = nn.Embedding(20, 16), nn.TransformerEncoderLayer(16, 2, 32, activation="gelu")

    def forward(self, ids, extra, doubled=False):
        hidden = self.encode(self.embed(ids)) + extra["shift"]
        return {"hidden": hidden * 2 if doubled else hidden, "best": [hidden.argmax(-1) + 1, None]}


def test_a_layer_is_called_as_it_was_with_paddle_tensors(tmp_path):
    layer, ids, shift = in_eval(Tagger()), paddle.randint(0, 20, [3, 5]), paddle.create_parameter([16], "float32")
    before = {name: dict(vars(part)) for name, part in layer.named_sublayers(include_self=True)}
    inputs = [kilnrt.Input((BATCH, 5), example=ids), {"shift": shift}]
    fast = kilnrt.compile(layer, inputs, kwargs={"doubled": True}, device="cpu")
    assert fast.report.reference == "Tagger in Paddle 3.3.1"
    assert all(vars(part).keys() == before[name].keys() for name, part in layer.named_sublayers(include_self=True))
    fast.save(tmp_path / "tagger.kiln")
    for model, rows in ((fast, 1), (kilnrt.load(tmp_path / "tagger.kiln", device="cpu"), 3)):
        found, wanted = (f(ids[:rows], {"shift": shift}, doubled=True) for f in (model, layer))
        assert isinstance(found["hidden"], paddle.Tensor) and found["best"][1] is None
        assert_same([found["hidden"], found["best"][0]], [wanted["hidden"], wanted["best"][0]])


def test_layers_arrive_whole_and_know_their_paths():
    layer = in_eval(nn.Sequential(nn.Conv2D(4, 4, 3), nn.BatchNorm2D(4), nn.Hardswish(), nn.Linear(6, 2), nn.GELU()))
    graph = graph_of(layer, [paddle.to_tensor(IMAGE)])
    assert ops(graph) == ["convolution", "hardswish", "linear", "gelu"]
    assert {origin.module for origin in origins(graph.calls()[0])} == {"Conv2D", "BatchNorm2D"}
    names = ops(graph_of(in_eval(Tagger()), [paddle.zeros([2, 5], "int64"), {"shift": paddle.ones([16])}]))
    assert {"embedding", "scaled_dot_product_attention", "layer_norm"} <= set(names) and "matmul" not in names


class Halver(nn.Layer):
    def forward(self, x):
        while x.abs().max() > 1:
            x = x / 2 if x.sum() > 0 else x / -3
        return x


def test_a_layers_python_control_flow():
    fast = kilnrt.compile(Halver(), [paddle.to_tensor(X)], device="cpu")
    for x in map(paddle.to_tensor, (X * 40, -np.abs(X), X / 100)):
        assert_same(fast(x), Halver()(x))


class Reader(nn.Layer):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 3)

    def forward(self, x, unused):
        return self.lstm(x)[0], x, x.shape[1]


@pytest.mark.parametrize("prepared", [lambda layer: layer, paddle.jit.to_static], ids=["plain", "to_static"])
def test_a_recurrent_layer_with_an_unused_input_and_a_size_among_its_results(prepared):
    layer, x = in_eval(Reader()), paddle.to_tensor(X)
    wanted = layer(x, x)
    inputs = [kilnrt.Input((BATCH, kilnrt.Dim("length", max=6), 5)), x]
    assert_same(kilnrt.compile(prepared(layer), inputs, device="cpu")(x, x), wanted)


class Varied(nn.Layer):
    def forward(self, x):
        return x.transpose([2, 0, 1]), x > 0, x.sum(), x[:0], x.astype("bfloat16")


def test_paddle_is_left_with_no_memory_of_torchs(monkeypatch):
    """Its threads would free that under a lock, and deadlock with the holder of the GIL."""
    lent, borrow = [], paddle.from_dlpack
    monkeypatch.setattr(paddle, "from_dlpack", lambda x: lent.append(weakref.ref(x.untyped_storage())) or borrow(x))
    layer, x, seen = Varied(), paddle.to_tensor(X), []
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    found = kilnrt.compile(layer, [x], device="cpu")(x)
    gc.collect()
    assert len(lent) > len(found) and not any(storage() is not None for storage in lent)
    assert_same(found, layer(x))


class Counter(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", paddle.zeros([1]))

    def forward(self, x):
        return x * self.calls.add_(paddle.ones([1]))


def test_a_layer_with_state_is_refused_and_left_as_it_was():
    layer = Counter()
    with pytest.raises(kilnrt.KilnError, match="writes to its buffer 'calls'"):
        kilnrt.compile(layer, [X], device="cpu")
    assert layer.calls.item() == 0


class Overwriter(nn.Layer):
    def forward(self, x):
        x[0] = 1.0
        return x * 2


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (nn.Sequential(nn.Linear(5, 2), nn.Dropout()), r"1 \(Dropout\) is in training mode.*eval\(\)"),
        (nn.Linear(4, 2), "Paddle cannot turn Linear into a program"),
        (Overwriter(), "writes to its input 'x'"),
    ],
)
def test_a_layer_that_cannot_be_compiled(layer, cause):
    with pytest.raises(kilnrt.KilnError, match=cause):
        kilnrt.compile(layer, [paddle.to_tensor(X)], device="cpu")


def with_strangers(x):
    values, indices = paddle.kthvalue(x * weight(5), 2)
    return [paddle.digamma(values.abs() + 1) * 2, indices, paddle.linalg.multi_dot([x[0], weight(5, 2), weight(2, 3)])]


def with_a_legacy_stranger(x):
    return paddle.scale(raw("lgamma", {"X": x * weight(5)})[0], 2.0)


@pytest.mark.parametrize("function", [with_strangers, with_a_legacy_stranger])
def test_an_op_that_we_lack_runs_in_paddle(function, tmp_path):
    wanted = save(tmp_path / "model", function, [X], function is with_a_legacy_stranger, batched=True)
    inputs = [kilnrt.Input((BATCH, 4, 5))]
    kilnrt.compile(tmp_path / "model", inputs, device="cpu").save(tmp_path / "model.kiln")
    assert_same(kilnrt.load(tmp_path / "model.kiln", device="cpu")(X), wanted)
    assert "kilnrt.paddle" in str(kilnrt.explain(tmp_path / "model", inputs))


def test_a_setting_that_we_lack_runs_in_paddle(tmp_path):
    function = lambda x: paddle.nn.functional.interpolate(x, [1, 3], mode="bicubic")  # noqa: E731
    wanted = save(tmp_path / "model", function, [IMAGE])
    assert_same(kilnrt.compile(tmp_path / "model", device="cpu")(IMAGE), wanted)


def test_without_paddle_one_error_lists_them_and_a_function_adds_one(tmp_path, monkeypatch):
    monkeypatch.setattr(front_end.OPS, "ops", dict(front_end.OPS.ops))
    wanted = save(tmp_path / "model", with_strangers, [X])
    with pytest.raises(kilnrt.KilnError, match=r"(?s)kthvalue.*digamma.*multi_dot.*@kilnrt.paddle_op"):
        kilnrt.explain(without_paddle(tmp_path / "model"))

    @kilnrt.paddle_op("kthvalue")
    def kthvalue(x: torch.Tensor, *, k: int, axis: int, keepdim: bool):
        return tuple(x.kthvalue(k, axis, keepdim))

    kilnrt.paddle_op("digamma")(lambda x: x.digamma())

    @kilnrt.paddle_op("multi_dot")
    def multi_dot(matrices: list[torch.Tensor]):
        return torch.linalg.multi_dot(matrices)

    assert_same(kilnrt.compile(without_paddle(tmp_path / "model"), device="cpu")(X), wanted)


UNSAFE = "save save_combine load load_combine read_file py_func pylayer run_program print send_v2 c_broadcast ap_facade"


def with_a_legacy_save(tmp_path, name="save"):
    """A program that would write a file, in an op that no result needs."""
    save(tmp_path / "model", lambda x: paddle.scale(x, 2.0), [X], legacy=True, run=False)
    message = schema.parse("Program", (path := tmp_path / "model.pdmodel").read_bytes())
    target = {"name": "file_path", "kind": 2, "string": str(tmp_path / "written")}
    slot = "In" if name == "print" else "X"
    message.blocks[0].ops.add(type=name, inputs=[{"name": slot, "variables": ["x0"]}], attributes=[target])
    path.write_bytes(message.SerializeToString())
    return path


def test_paddle_never_gets_a_program_that_writes_a_file(tmp_path):
    fast = kilnrt.compile(with_a_legacy_save(tmp_path), device="cpu")
    assert_same(fast(X), X * 2)
    assert "'save' can reach beyond the model" in fast.report.reference and not (tmp_path / "written").exists()


@pytest.mark.parametrize("name", UNSAFE.split())
def test_a_saved_step_cannot_name_an_unsafe_op(name, tmp_path):
    model = front_end.read(with_a_legacy_save(tmp_path, name))
    step = Step(model.path.read_bytes(), [None])
    with pytest.raises(kilnrt.KilnError, match=f"'{name}' can reach beyond the model"):
        front_end.run_step(msgspec.json.encode(step).decode(), [torch.from_numpy(X)])


@pytest.mark.parametrize("name", ["1.py_func", "pd_op.save_combine", "1.read_file", "cinn_runtime.jit_kernel"])
def test_a_model_that_needs_an_unsafe_op_is_refused(name, tmp_path):
    save(tmp_path / "model", paddle.digamma, [X], run=False)
    (path := tmp_path / "model.json").write_text(path.read_text().replace("1.digamma", name))
    with pytest.raises(kilnrt.KilnError, match="can reach beyond the model, so it is never run"):
        kilnrt.compile(path, device="cpu")


def test_an_op_that_only_a_gpu_has_is_checked_against_the_table(tmp_path):
    case = GPU_ONLY["fused conv"]
    save(tmp_path / "model", case.function, case.inputs, legacy=True, run=False)
    assert "Paddle 3.3.1 cannot serve" in kilnrt.compile(tmp_path / "model", device="cpu").report.reference


def test_a_program_from_before_scalars_keeps_its_vectors(tmp_path):
    save(tmp_path / "model", lambda x: [paddle.stack([x[0], x[1]]), x[2]], [normal(3)], legacy=True, run=False)
    message = schema.parse("Program", (path := tmp_path / "model.pdmodel").read_bytes())
    for variable in message.blocks[0].variables:
        if variable.type.kind == schema.DENSE_TENSOR and not variable.type.dense.tensor.shape:
            variable.type.dense.tensor.shape.append(1)
    path.write_bytes(message.SerializeToString())
    x = np.array([5, 6, 7], "float32")
    assert_same(evaluated(without_paddle(path), [x]), [x[:2, None], x[2:]])


def test_a_model_that_writes_to_a_parameter_is_refused(tmp_path):
    save(tmp_path / "model", lambda x: C.add_(weight(5), x), [normal(5)], run=False)
    with pytest.raises(kilnrt.KilnError, match="writes to its parameter"):
        kilnrt.explain(tmp_path / "model")


def test_a_quantised_pir_model_is_not_checked_against_paddles_faulty_kernel(tmp_path):
    def function(x, scale):
        settings = paddle.zeros([1]), paddle.ones([1]), paddle.ones([1]), -1, 8, -128, 127, 0, True, False
        return C.dequantize_linear(x, scale, *settings)[0]

    inputs = [np.array([1, -100, 127], "float32"), np.array([4], "float32")]
    assert save(tmp_path / "model", function, inputs)[0].tolist() == [32, -128, 127]
    fast = kilnrt.compile(tmp_path / "model", device="cpu")
    assert_same(fast(*inputs), inputs[0] * 4 / 127)
    assert "dequantize_linear quantises instead" in fast.report.reference


def test_the_converters_settings_by_paddles_names():
    layer = in_eval(nn.Sequential(nn.Conv2D(4, 4, 3), nn.BatchNorm2D(4), nn.Hardswish(), nn.Linear(6, 2)))
    settings = {"min_block_size": 1, "disabled_passes": ["fold_batch_norms"]}
    for name in ("BatchNorm2D", "batch_norm", "pd_op.batch_norm"):
        report = kilnrt.explain(layer, [IMAGE], torch_executed_ops=[name], **settings)
        assert [region.backend for region in report.regions] == ["tensorrt", "eager", "tensorrt"]
