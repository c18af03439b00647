"""Profiles of models before and after compiling."""

import time
from collections import OrderedDict

import onnx
import pytest
import torch
from support import CustomInTheMiddle, Function, mlp, trained_like
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import kilnrt
from kilnrt import KilnError

PLANS = [
    ("cpu", "eager"),
    *(pytest.param("cuda", backend, marks=pytest.mark.gpu) for backend in ("eager", "tensorrt", "fused")),
]


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, waiting for a second thread can make any small op the slowest."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def compiled(model, inputs, device, backend="eager", **options):
    return kilnrt.compile(model, inputs, device=device, backends=[backend], repair=False, time_budget=0.001, **options)


def rows(profile, kind, **fields):
    return [r for r in profile.rows if r.kind == kind and all(getattr(r, k) == v for k, v in fields.items())]


def planted(device):
    """One convolution among its like has a window of 13 by 13, and so 169 times their work."""

    def block(window):
        return nn.Sequential(OrderedDict(mix=nn.Conv2d(32, 32, window, padding=window // 2), act=nn.ReLU()))

    dtype, size = (torch.half, 128) if device == "cuda" else (torch.float, 32)
    model = nn.Sequential(*(block(13 if n == 3 else 1) for n in range(6))).to(device, dtype).eval()
    return model, torch.randn(2, 32, size, size, device=device, dtype=dtype)


@pytest.mark.parametrize(("device", "backend"), PLANS)
def test_a_planted_slow_layer_is_first_before_and_after_compiling(device, backend, tmp_path):
    model, x = planted(device)
    compiled(model, (x,), device, backend).save(tmp_path / "model.kiln")
    before, after = kilnrt.profile(model, (x,)), kilnrt.load(tmp_path / "model.kiln", device=device).profile(x)
    for profile in (before, after):
        assert profile.view("layers")[0].module == profile.view("ops")[0].module == "3.mix"
        assert profile.view("layers")[0].flops == 2 * x.numel() * 32 * 169
        assert str(profile).partition("Slowest layers\n")[2].splitlines()[1].split()[0] == "3.mix"
        assert profile.rows[0].flops == 2 * x.numel() * 32 * (169 + 5)
    slowest = after.view("ops")[0]
    assert (slowest.backend, slowest.precision) == (backend, str(x.dtype).removeprefix("torch."))
    assert after.traced > 0.95
    changes = {row.module: row for row in before.compare(after).rows if row.kind == "module"}
    assert changes["3.mix"].after_us == pytest.approx(after.view("layers")[0].time_us)
    if backend != "eager":
        assert {"3.mix", "3.act"} <= set(slowest.origins)
        assert (changes["3.act"].fused_into, changes["3.act"].speedup) == ("3.mix", None)


def test_slow_python_counts_for_its_module():
    model = nn.Sequential(mlp(), Function(lambda x: time.sleep(0.02) or x), mlp())
    slowest = kilnrt.profile(model, (torch.randn(2, 16),)).view("layers")[0]
    assert slowest.module == "1" and slowest.share > 0.8


def test_rows_have_shapes_stacks_and_kernels(device):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(16, 8)

        def forward(self, x):
            return torch.cat([self.inner(x), self.inner(x * 2)])

    profile = kilnrt.profile(Outer().to(device), (torch.randn(4, 16),))
    (inner,), (cat,) = rows(profile, "module", module="inner"), rows(profile, "op", name="cat")
    assert (inner.type, inner.calls, inner.shapes) == ("Linear", 2, "weight f32[8,16], bias f32[8]")
    first, _ = rows(profile, "op", module="inner")
    assert (first.name, first.shapes) == ("linear", "f32[4,16], f32[8,16], f32[8]")
    assert first.bytes == 4 * (4 * 16 + 8 * 16 + 8 + 4 * 8)
    line = f"{__file__}:{Outer.forward.__code__.co_firstlineno + 1} forward"
    assert first.stack[0] == line and "linear.py" in first.stack[1] and cat.stack == (line,)
    assert cat.shapes == "f32[4,8], f32[4,8]"
    assert bool(rows(profile, "kernel", module="inner")) == bool(first.cpu_us) == (device == "cuda")
    assert sum(row.share for row in profile.rows if not row.depth) == pytest.approx(1)


def attend(q):
    return nn.functional.scaled_dot_product_attention(q, q[:, :, :5], q[:, :, :5])


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(4, 6, 3, stride=2, groups=2), (2, 4, 9, 9)),
        (lambda: nn.ConvTranspose1d(4, 6, 3, stride=2), (2, 4, 9)),
        (lambda: Function(lambda x: x @ x.mT), (2, 3, 5, 7)),
        (lambda: Function(attend), (2, 3, 6, 8)),
        (lambda: nn.GRU(8, 4, 2, bidirectional=True), (5, 2, 8)),
        (lambda: nn.LSTM(8, 4, 2, bidirectional=True), (5, 2, 8)),
        (lambda: nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), (2, 5, 16)),
    ],
)
def test_flops_are_those_of_torchs_counter(make, shape):
    model, x = make().eval(), torch.randn(shape)
    found = kilnrt.profile(model, (x,)).rows[0].flops, compiled(model, (x,), "cpu").profile(x).rows[0].flops
    # On the meta device every layer is spelled out in ops that the counter knows.
    with torch.enable_grad(), FlopCounterMode(display=False) as counter:
        model.to("meta")(x.to("meta"))
    assert found == (counter.get_total_flops(),) * 2 and found[0] > 0


def test_a_lookup_reads_only_its_rows():
    model, ids = nn.Embedding(10000, 8), torch.tensor([1, 2, 3])
    for profile in (kilnrt.profile(model, (ids,)), compiled(model, (ids,), "cpu").profile(ids)):
        assert 2 * 3 * 8 * 4 <= profile.rows[0].bytes <= 3 * 3 * 8 * 4


def test_the_summary_merges_only_repeats():
    model = nn.Sequential(mlp(), mlp(), mlp(), nn.Sequential(nn.Linear(16, 4)))
    profile = kilnrt.profile(model, (torch.randn(2, 16),))
    summary = profile.view("summary")
    assert [(row.name, row.calls) for row in summary if row.depth == 1] == [("{0..2}", 3), ("3", 1)]
    linear = {row.module: row.calls for row in summary if row.type == "Linear"}
    assert linear == {"{0..2}.0": 3, "{0..2}.2": 3, "3.0": 1}
    assert sum(row.time_us for row in summary if row.depth == 1) == pytest.approx(
        sum(row.time_us for row in profile.rows if row.depth == 1)
    )


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2, 4))
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        self.cache.index_copy_(0, self.position, x.add_(1))
        self.position = self.position + 1
        return self.cache + torch.rand_like(x)


def test_profiling_changes_nothing(device):
    model, x = Counting().to(device), torch.zeros(1, 4, device=device)
    position, states = model.position, (torch.get_rng_state(), *torch.cuda.get_rng_state_all())
    kilnrt.profile(model, (x,))
    assert model.position is position and not (x.any() or model.cache.any() or position.any())
    assert all(map(torch.equal, states, (torch.get_rng_state(), *torch.cuda.get_rng_state_all())))
    assert not nn.modules.module._global_forward_hooks and not nn.modules.module._global_forward_pre_hooks

    writer = Function(lambda total, x: total.add_(x.add_(1)) * 2, total=torch.zeros(1, 4, device=device))
    compiled(writer, (x,), device).profile(x)
    assert not (x.any() or writer.total.any())


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.length = 1
        self.register_buffer("positions", torch.arange(1))
        self.register_buffer("past", None)

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.positions = len(x), torch.arange(len(x))
        if not hasattr(self, "scale"):
            self.register_buffer("scale", torch.ones(()))
        self.past = x if self.past is None else torch.cat([self.past, x])
        return (x + self.positions) * self.scale + self.past.sum()


def test_a_model_that_keeps_caches_answers_as_before():
    model, x = Caching(), torch.ones(3)
    kilnrt.profile(model, (x,))
    assert model.past is None and model(x).tolist() == Caching()(x).tolist()


def test_a_model_with_a_call_method_of_its_own():
    class Own(nn.Sequential):
        def __call__(self, x):
            return self.forward(x.sin())

    profile = kilnrt.profile(Own(mlp(), mlp()), (torch.randn(2, 16),))
    assert rows(profile, "op", name="sin", module="") and profile.rows[0].flops == 2 * 2 * 2 * 2 * 16 * 32


@pytest.mark.parametrize(("device", "backend"), PLANS)
def test_dynamic_sizes_and_several_back_ends(device, backend):
    batch = kilnrt.Dim("batch", opt=4, max=32)
    fast = compiled(CustomInTheMiddle().to(device), [kilnrt.Input((batch, 16))], device, backend)
    for profile, count in ((fast.profile(), 4), (fast.profile(x=torch.randn(9, 16)), 9)):
        assert profile.rows[0].flops == count * 4 * 2 * 16 * 32 and profile.traced > 0.95
        (custom,) = rows(profile, "op", name="kilnrt_tests.shift")
        assert custom.backend == "eager" and custom.stack[0].startswith("support.py:")
        assert rows(profile, "module", module="after")[0].backend == backend
    with pytest.raises(KilnError, match="has shape"):
        fast.profile(torch.randn(33, 16))


def test_branches_and_sizes_that_depend_on_data(device):
    def forward(first, second, x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (first(x),))
        return second(y[y[:, 0] > 0])

    model, x = Function(forward, first=mlp(), second=mlp()).to(device), torch.randn(8, 16, device=device)
    for profile in (kilnrt.profile(model, (x,)), compiled(model, (x,), device, "tensorrt").profile(x)):
        assert rows(profile, "module", module="first")[0].flops == 8 * 2 * 2 * 16 * 32
        assert rows(profile, "op", module="second.2")


def test_an_onnx_file_is_profiled_by_its_nodes(device, tmp_path):
    weight = onnx.numpy_helper.from_array(torch.randn(256, 256).numpy(), "w")
    nodes = [
        onnx.helper.make_node("MatMul", ["x", "w"], ["h"], name="/block.0/fc/MatMul"),
        onnx.helper.make_node("Relu", ["h"], ["y"], name="/block.0/Relu"),
    ]
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [256, 256]) for name in "xy")
    graph = onnx.helper.make_graph(nodes, "graph", [x], [y], [weight])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, path := tmp_path / "model.onnx")
    for profile in (kilnrt.profile(path, device=device), compiled(path, None, device, "tensorrt").profile()):
        assert profile.subject.startswith(("model.onnx", "compiled"))
        (node,) = rows(profile, "module", module="/block.0/fc/MatMul")
        assert (node.name, node.type, node.depth, node.flops) == ("MatMul", "MatMul", 3, 2 * 256**3)


def test_shapes_alone_and_exported_programs_serve_too():
    model = nn.Sequential(nn.Embedding(5, 16), mlp()).eval()
    ids = torch.zeros(3, dtype=torch.long)
    for given, inputs in ((model, [kilnrt.Input((3,), torch.int64)]), (torch.export.export(model, (ids,)), None)):
        assert rows(kilnrt.profile(given, inputs, device="cpu"), "module", module="1.2")[0].flops == 3 * 2 * 16 * 32


@pytest.mark.parametrize("held", [torch.eye(4).to_sparse(), torch.tensor(torch.nan).expand(4, 4)])
def test_buffers_that_cannot_be_written_back(held):
    assert rows(kilnrt.profile(Function(torch.mm, held=held), (torch.randn(4, 4),)), "op", name="mm")


def test_mistakes_are_named():
    model, x = mlp(), torch.randn(2, 16)
    with pytest.raises(KilnError, match="fails on these inputs"):
        kilnrt.profile(model, (x.T,))
    with torch.profiler.profile(), pytest.raises(KilnError, match="running already"):
        kilnrt.profile(model, (x,))
    with pytest.raises(KilnError, match="no view 'flat'"):
        kilnrt.profile(model, (x,)).table("flat")
    with pytest.raises(KilnError, match="runs on a GPU"):
        kilnrt.run_with_nvtx(model, (x,))


@pytest.mark.gpu
def test_nvtx_ranges_name_modules_and_kernels(monkeypatch):
    model, x, seen = trained_like(mlp()).cuda().half(), torch.randn(8, 16, device="cuda").half(), []
    fast, push = compiled(model, (x,), "cuda", "fused"), torch.cuda.nvtx.range_push
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", lambda name: (seen.append(name), push(name)))
    kilnrt.run_with_nvtx(model, (x,), calls=1)
    kilnrt.run_with_nvtx(fast, (x,), calls=1)
    assert seen == ["(model)", "0", "1", "2", "call", "fused", "linear+relu 0, 1", "linear 2"]
