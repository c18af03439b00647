"""Faults that users of similar tools report. Each test is one kind of them."""

import copy
import dataclasses
import enum
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import CustomInTheMiddle, Function, assert_close, backends_of, compile_on, mlp, shift, trained_like
from torch import nn

import kilnrt
from kilnrt import Dim, Input, KilnError

BATCH = Dim("batch", min=1, opt=4, max=8)


def rows(count, device, width=16):
    return torch.randn(count, width, device=device)


class TestSizes:
    @pytest.mark.parametrize(
        "function",
        [lambda m, x: m(x) * 2 if x.shape[0] == 1 else m(x), lambda m, x: m(x).squeeze()],
        ids=["branch", "squeeze"],
    )
    def test_a_special_size_of_one_is_an_error(self, device, function):
        model = Function(function, m=mlp()).to(device)
        with pytest.raises(KilnError, match=r"(?s)batch=1.*start the Dim at 2"):
            compile_on(device, model, [Input((BATCH, 16))])
        fast = compile_on(device, model, [Input((Dim("batch", min=2, max=8), 16))])
        assert_close(fast(x := rows(2, device)), model(x))

    def test_one_dim_at_one_is_checked_apart_from_the_others(self):
        model = Function(lambda x: x * 2 if x.shape[0] == 1 and x.shape[1] > 1 else x + 1)
        with pytest.raises(KilnError, match="batch=1, length=9"):
            compile_on("cpu", model, [Input((BATCH, Dim("length", opt=9, max=20)))])

    def test_every_batch_from_one_to_eight(self, device):
        model = mlp().to(device)
        fast = compile_on(device, model, [Input((BATCH, 16))])
        for count in [*range(1, 9)] * 3:
            assert_close(fast(x := rows(count, device)), model(x))

    def test_a_range_of_one_and_two(self):
        model = mlp()
        fast = compile_on("cpu", model, [Input((Dim("batch", max=2), 16))])
        for count in (1, 2):
            assert_close(fast(x := rows(count, "cpu")), model(x))

    def test_a_branch_inside_the_range_refuses_its_size(self, device):
        model = Function(lambda m, x: m(x) * 2 if x.shape[0] == 3 else m(x), m=mlp()).to(device)
        fast = compile_on(device, model, [Input((BATCH, 16))])
        assert_close(fast(x := rows(5, device)), model(x))
        with pytest.raises(KilnError, match="another path at batch=3"):
            fast(rows(3, device))

    def test_a_branch_that_splits_the_range_is_an_error(self):
        model = Function(lambda x: x * 2 if x.shape[0] > 6 else x + 1)
        with pytest.raises(KilnError, match=r"largest sizes \(batch=8\)"):
            compile_on("cpu", model, [Input((BATCH, 16))])

    def test_a_dim_that_the_model_fixes_is_an_error(self):
        with pytest.raises(KilnError, match="width == 16"):
            compile_on("cpu", mlp(), [Input((2, Dim("width", min=8, opt=16, max=32)))])

    def test_dynamic_height_and_width(self, device):
        layers = [
            nn.Conv2d(3, 8, 3, 2, 1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 8, 3, 2, 1),
            nn.Upsample(scale_factor=2),
        ]
        model = nn.Sequential(*layers).to(device).eval()
        fast = compile_on(
            device, model, [Input(min_shape=(1, 3, 4, 4), opt_shape=(2, 3, 32, 48), max_shape=(4, 3, 64, 96))]
        )
        for shape in [(1, 3, 4, 4), (3, 3, 17, 17), (2, 3, 8, 95)]:
            assert_close(fast(x := torch.randn(shape, device=device)), model(x), 3e-3)


class TestRanges:
    def test_a_size_that_does_not_grow_with_the_input(self, device):
        def function(first, second, x):
            return second(shift(F.pad(first(x), (0, 0, 0, 1))[: x.shape[0] % 3 + 1], 1))

        model = Function(function, first=mlp(), second=mlp()).to(device)
        fast = compile_on(device, model, [Input((BATCH, 16))])
        for count in range(1, 9):
            assert_close(fast(x := rows(count, device)), model(x))

    def test_a_size_that_depends_on_data_falls_back_with_its_reason(self, device):
        def function(first, second, x):
            hidden = first(x)
            return second(hidden[x[:, 0] > 0].relu().sum(0, keepdim=True)), x.nonzero()

        model = Function(function, first=mlp(), second=mlp()).to(device)
        inputs = [Input((BATCH, 16))]
        explained = kilnrt.explain(model, inputs)
        assert backends_of(explained) == ["tensorrt", "eager", "tensorrt"]
        assert any("depends on the data" in refusal.reason for refusal in explained.refusals)
        fast = compile_on(device, model, inputs)
        for count in (4, 4, 4, 1, 8):
            assert_close(fast(x := rows(count, device)), model(x))

    def test_an_engine_learns_a_dim_that_none_of_its_inputs_shows(self, device):
        def function(m, x):
            return m(shift(x.reshape(-1, 16), 1)).reshape(x.shape[0], -1) * x.shape[0]

        model = Function(function, m=mlp()).to(device)
        fast = compile_on(device, model, [Input((BATCH, 32))])
        for count in (1, 4, 7, 7, 7):
            assert_close(fast(x := rows(count, device, 32)), model(x))

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda f, d: f(rows(33, d)), r"'input' has shape \[33, 16\], but must be \[batch=1..32, 16\]"),
            (lambda f, d: f(rows(2, d, 15)), r"'input' has shape \[2, 15\]"),
            (lambda f, d: f(rows(2, d)[0]), r"'input' has shape \[16\]"),
            (lambda f, d: f(rows(2, d).half()), "'input' is float16, but must be float32"),
            (lambda f, d: f(), "'input' is missing"),
            (lambda f, d: f(rows(2, d), rows(2, d)), "Too many arguments"),
            (lambda f, d: f(rows(2, d), other=1), "without 'other'"),
            (lambda f, d: f([1.0] * 16), "'input' must be a tensor or an array, not list"),
        ],
    )
    def test_outside_the_range(self, call, message):
        fast = compile_on("cpu", mlp(), [Input((Dim("batch", max=32), 16))])
        with pytest.raises(KilnError, match=message):
            call(fast, "cpu")

    def test_a_shared_dim_must_agree(self):
        fast = compile_on("cpu", Function(torch.add), [Input((BATCH, 16)), Input((BATCH, 16))])
        with pytest.raises(KilnError, match="'batch' is 1 in the input 'arg1' but 3 in 'arg0'"):
            fast(rows(3, "cpu"), rows(1, "cpu"))


class TestCudaGraphs:
    def test_fresh_inputs_on_host_and_device_get_their_own_answers(self, device):
        model = CustomInTheMiddle().to(device).eval()
        fast = compile_on(device, model, (rows(4, device),))
        for place in ["cpu", device] * 3:
            assert_close(fast(x := rows(4, place)), model(x.to(device)))

    def test_a_result_outlives_later_calls(self, device):
        model = Function(lambda m, bias, x: (m(x), x, x[0], bias), m=mlp(), bias=torch.randn(4)).to(device)
        fast = compile_on(device, model, (rows(4, device),))
        first = fast(x := rows(4, device))
        kept = copy.deepcopy(first)
        x.zero_()
        for result in fast(rows(4, device)):
            result.zero_()
        assert_close(first, kept, 0)
        assert_close(fast(x), model(x))

    @pytest.mark.gpu
    def test_one_graph_holds_engines_and_pytorch_steps(self):
        fast = compile_on("cuda", CustomInTheMiddle().cuda().eval(), (rows(4, "cuda"),))
        assert backends_of(fast.report) == ["tensorrt", "eager", "tensorrt"]
        assert fast.captured_sizes == [{}]

    @pytest.mark.gpu
    def test_the_set_of_graphs_is_bounded(self):
        model = mlp().cuda()
        fast = compile_on("cuda", model, [Input((BATCH, 16))], cuda_graphs=3)
        for count in [*range(1, 9)] * 3:
            assert_close(fast(x := rows(count, "cuda")), model(x))
        assert fast.captured_sizes == [{"batch": 1}, {"batch": 2}, {"batch": 4}]

    @pytest.mark.gpu
    def test_no_call_captures_after_warmup(self):
        model = mlp().cuda()
        fast = compile_on("cuda", model, [Input((BATCH, 16))])
        fast.warmup({"batch": 2})
        for count in (2, 3, 3, 3, 2):
            assert_close(fast(x := rows(count, "cuda")), model(x))
        assert fast.captured_sizes == [{"batch": 2}, {"batch": 4}]
        fast.warmup()
        assert len(fast.captured_sizes) == 8

    @pytest.mark.gpu
    def test_graphs_can_be_turned_off(self):
        model = mlp().cuda()
        fast = compile_on("cuda", model, (x := rows(4, "cuda"),), cuda_graphs=False)
        assert_close(fast(x), model(x))
        assert fast.captured_sizes == []

    @pytest.mark.gpu
    def test_an_op_that_cannot_be_captured_still_runs(self):
        @torch.library.custom_op("kilnrt_tests::by_numpy", mutates_args=())
        def by_numpy(x: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(np.sort(x.cpu().numpy())).to(x.device)

        by_numpy.register_fake(torch.empty_like)
        model = Function(lambda m, x: by_numpy(m(x)), m=mlp()).cuda()
        fast = compile_on("cuda", model, (rows(4, "cuda"),))
        for _ in range(3):
            assert_close(fast(x := rows(4, "cuda")), model(x))
        assert "without a CUDA graph" in fast.report.notes[0]

    @pytest.mark.gpu
    def test_inside_the_callers_own_graph(self):
        model = mlp().cuda()
        fast = compile_on("cuda", model, (x := rows(4, "cuda"),))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = fast(x)
        x.normal_()
        graph.replay()
        assert_close(result, model(x))

    @pytest.mark.gpu
    def test_the_callers_graphs_outlive_calls_of_other_sizes(self):
        model, captured = mlp().cuda(), []
        fast = compile_on("cuda", model, [Input((BATCH, 16))], cuda_graphs=False)
        for x in (rows(2, "cuda"), rows(7, "cuda")):
            fast(x)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                captured.append((graph, x, fast(x)))
        for graph, x, result in captured:
            assert_close(fast(other := rows(5, "cuda")), model(other))
            x.normal_()
            graph.replay()
            assert_close(result, model(x))

    @pytest.mark.gpu
    def test_eight_threads_beside_unrelated_work(self):
        model = CustomInTheMiddle().cuda().eval()
        fast = compile_on("cuda", model, [Input((BATCH, 16))])
        errors, done = [], threading.Event()

        def serve(count):
            with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
                for _ in range(100):
                    x = rows(count, "cuda")
                    errors.append(float((fast(x) - model(x)).abs().max()))

        def unrelated():
            while not done.is_set():
                (torch.randn(256, 256, device="cuda") @ torch.randn(256, 256, device="cuda")).sum().item()
            errors.append(0.0)

        threads = [threading.Thread(target=unrelated)] + [
            threading.Thread(target=serve, args=[n + 1]) for n in range(8)
        ]
        for thread in threads:
            thread.start()
        for thread in reversed(threads):
            if thread is threads[0]:
                done.set()
            thread.join()
        assert len(errors) == 801 and max(errors) < 1e-4
        assert len(fast.captured_sizes) == 8


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float
    extra: object = None


class Mode(enum.Enum):
    ADD = 1
    SUBTRACT = 2


Pair = namedtuple("Pair", "left right")


class Flexible(nn.Module):
    def forward(self, batch, table, mode, double=False, bias=None, label="none"):
        y = batch.x * batch.scale + (table["a"] if mode is Mode.ADD else -table["a"]) * table["n"][1]
        y = y * 2 if double else y
        return {"batch": Batch(y, 0.5), "pair": Pair(y + 1, None), "top": y.max(1), "rows": y.shape[0], "tag": label}


class TestArguments:
    @pytest.fixture
    def compiled(self, device):
        batch = Batch(Input((BATCH, 16)), 3.0)
        table = {"a": rows(1, device), "n": [1, 2]}
        return compile_on(device, Flexible(), (batch, table, Mode.ADD), kwargs={"double": True}), table

    def test_containers_and_plain_values_go_in_and_come_out(self, compiled, device):
        fast, table = compiled
        arguments = Batch(rows(3, device), 3.0), table, Mode.ADD
        wanted = Flexible()(*arguments, double=True)
        by_name = fast(double=True, mode=Mode.ADD, table=dict(reversed(table.items())), batch=arguments[0], bias=None)
        for found in (fast(*arguments, True), by_name):
            assert list(map(type, found.values())) == list(map(type, wanted.values()))
            assert (found["rows"], found["tag"], found["pair"].right, found["batch"].scale) == (3, "none", None, 0.5)
            assert_close(
                [found["batch"].x, found["pair"].left, *found["top"]],
                [wanted["batch"].x, wanted["pair"].left, *wanted["top"]],
            )

    def test_a_changed_value_never_gets_the_old_branch(self, compiled, device):
        fast, table = compiled
        x = rows(3, device)
        usual = {"batch": Batch(x, 3.0), "table": table, "mode": Mode.ADD, "double": True}
        for name, changed in [
            ("double", False), ("double", 1), ("mode", Mode.SUBTRACT), ("batch", Batch(x, 4.0)), ("label", "other"),
            ("batch", Batch(x, 3.0, x)), ("table", table | {"n": [1, 3]}), ("table", table | {"b": x}), ("bias", x),
        ]:  # fmt: skip
            with pytest.raises(KilnError, match=name):
                fast(**usual | {name: changed})
        with pytest.raises(KilnError, match="'double' is missing"):
            fast(usual["batch"], table, Mode.ADD)

    def test_numpy_in_gives_numpy_out(self, device):
        model = mlp()
        x = np.random.RandomState(0).randn(4, 16).astype("float32")
        fast = compile_on(device, model, (x,))
        for given in (x, x[::-1], x.astype(">f4"), np.broadcast_to(x[0], x.shape)):
            found = fast(given)
            assert isinstance(found, np.ndarray)
            assert_close(torch.from_numpy(found), model(torch.tensor(given.astype("float32").copy())))

    def test_autograd_and_autocast_do_not_leak_in(self, device):
        model = CustomInTheMiddle().to(device).eval()
        with torch.inference_mode():
            fast = compile_on(device, model, [Input((BATCH, 16))], backends=["eager"])
        wanted = model(x := rows(3, device))
        for context in (torch.enable_grad, torch.inference_mode, lambda: torch.autocast(device), torch.enable_grad):
            with context():
                found = fast(x.clone().requires_grad_())
            assert_close(found, wanted)
            assert not found.requires_grad

    def test_the_same_example_twice_is_two_inputs(self, device):
        x = rows(4, device)
        fast = compile_on(device, Function(lambda a, b: a * 2 - b), (x, x))
        assert_close(fast(x, y := rows(4, device)), x * 2 - y)


def test_strides(device):
    model = CustomInTheMiddle().to(device).eval()
    fast = compile_on(device, model, [Input((BATCH, 16))])
    for count in (4, 3):
        permuted, wide = rows(16, device, count).T, rows(count * 2, device, 40)
        offset = rows(1, device, count * 16 + 1)[0, 1:].view(count, 16)
        for x in (permuted, wide[::2, 1:33:2], rows(1, device).expand(count, 16), offset):
            assert_close(fast(x), model(x.contiguous()))


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = mlp()
        self.register_buffer("keys", torch.zeros(6, 16))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x, position, total):
        self.keys.index_copy_(0, position, self.project(x))
        self.calls = self.calls + 1
        total += x
        return self.keys.sum(0) + total


class TestMutation:
    def test_the_caller_sees_the_same_writes(self, device):
        model = Cache().to(device).eval()
        twin = copy.deepcopy(model)
        example = rows(1, device), torch.tensor([2], device=device), rows(1, device)
        untouched = copy.deepcopy((example, model.state_dict()))
        fast = compile_on(device, model, example)
        assert_close((example, model.state_dict()), untouched, 0)
        totals = torch.zeros(2, 1, 16, device=device)
        for position in torch.arange(6, device=device).split(1):
            x = rows(1, device)
            assert_close(fast(x, position, totals[0]), twin(x, position, totals[1]))
            assert_close((totals[0], model.state_dict()), (totals[1], twin.state_dict()))
            if position == 3:
                model.keys.zero_(), twin.keys.zero_()

    def test_a_write_that_shows_through_another_input_is_refused(self):
        fast = compile_on("cpu", Function(lambda a, b: a.add_(1) + b), (rows(2, "cpu"), rows(2, "cpu")))
        with pytest.raises(KilnError, match="shares memory"):
            fast(x := rows(2, "cpu"), x)

    def test_later_changes_to_the_source_do_not_reach_the_program(self, device):
        model = CustomInTheMiddle().to(device).eval()
        wanted = model(x := rows(4, device))
        fast = compile_on(device, model, (x,), backends=["eager"])
        for parameter in model.parameters():
            parameter.zero_()
        assert_close(fast(x), wanted)


def test_full_compilation_names_the_op_in_the_way(device):
    model = Function(lambda x: shift(x.relu(), 1))
    for build in (kilnrt.compile, kilnrt.build_engine):
        with pytest.raises(KilnError, match=r"kilnrt_tests.shift.default in the model.*no converter"):
            build(model, (rows(2, device),), device=device, require_full_compilation=True)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(16), nn.TransformerEncoderLayer(16, 2)])
def test_training_mode(layer):
    model = nn.Sequential(nn.Linear(16, 16), layer)
    with pytest.raises(KilnError, match=r"training mode: .* in 1.*model.eval\(\)"):
        compile_on("cpu", model, (rows(4, "cpu"),))
    assert model.training
    fast = compile_on("cpu", trained_like(model), (x := rows(4, "cpu"),))
    assert_close(fast(x), model(x))


def test_empty_tensors(device):
    model = Function(lambda m, x: torch.cat([m(x), x[:0]]), m=mlp()).to(device)
    for inputs in ([rows(0, device)], [Input((Dim("batch", min=0, max=4), 16))]):
        fast = compile_on(device, model, inputs, backends=["tensorrt", "eager"])
        assert_close(fast(x := rows(0, device)), model(x))


def test_an_int64_survives_the_border_to_pytorch(device):
    model = Function(lambda x: shift((x + 1) * 1 - 0, 1) % 1000 + x * 1 + 1)
    x = torch.full((2, 4), 2**40, device=device)
    assert compile_on(device, model, (x,))(x).equal(model(x))


@pytest.mark.gpu
def test_host_work_stays_on_the_host():
    model = Function(lambda m, x: (m(x), m(x).cpu().cumsum(0), x.cpu().flip(0).cuda() + 1), m=mlp()).cuda()
    fast = compile_on("cuda", model, (rows(4, "cuda"),))
    for _ in range(3):
        assert_close(fast(x := rows(4, "cuda")), model(x))


@pytest.mark.gpu
def test_a_cpu_model_answers_where_its_inputs_are():
    model = mlp()
    fast = compile_on("cuda", model, (x := rows(4, "cpu"),))
    assert_close(fast(x), model(x))
    assert_close(fast(x.cuda()), model(x).cuda())


def test_control_flow_and_random_numbers_run_in_pytorch(device):
    def function(m, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (m(x),)), torch.randn_like(x)

    model = Function(function, m=mlp()).to(device)
    fast = compile_on(device, model, (x := rows(4, device),))
    for given in (x, -x):
        assert_close(fast(given)[0], model(given)[0])
    assert not fast(x)[1].equal(fast(x)[1])
