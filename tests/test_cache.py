"""What the cache reuses, and what it must tell apart."""

import json
import os
import random
import sys
import types
import zipfile
from collections import defaultdict

import faulty
import numpy as np
import onnx
import pytest
import torch
from support import CustomInTheMiddle, Function, assert_close, compile_on, mlp, python, trained_like
from torch import nn
from typer.testing import CliRunner

import kilnrt
from kilnrt.backends.fused.compiler import compile_all
from kilnrt.backends.tensorrt import registry
from kilnrt.cli import app
from kilnrt.compiled import cache_key
from kilnrt.compiled.describing import described
from kilnrt.core.events import PhaseStarted, PlanChosen
from kilnrt.core.store import Store, digest

X = torch.randn(4, 16, generator=torch.Generator().manual_seed(1))


def on_cpu(model, inputs=(X,), **options):
    return kilnrt.compile(model, inputs, device="cpu", **options)


def rows(most):
    return kilnrt.Dim("rows", min=1, opt=4, max=most)


def changed_parts(first, second):
    assert (first.report.cache, second.report.cache) == ("miss", "miss")
    return {name for name, part in first.report.cache_key.items() if second.report.cache_key[name] != part}


def programs(folder):
    return [entry.path for entry in Store.of(folder).entries() if entry.kind == "programs"]


def phases(events):
    return [event.name for event in events if isinstance(event, PhaseStarted)]


def test_a_second_compile_builds_nothing_and_is_verified_on_its_own_example(device, tmp_path):
    model, events = CustomInTheMiddle().to(device).eval(), []
    shapes = [kilnrt.Input((rows(8), 16))]
    cold = compile_on(device, model, shapes)
    warm = compile_on(device, model, [kilnrt.Input(shapes[0].shape, example=X.to(device))], on_event=events.append)
    assert (cold.report.cache, warm.report.cache) == ("miss", "hit") and "Cache: hit" in str(warm.report)
    assert not [name for name in phases(events) if name.startswith(("plan", "build"))]
    assert [event.plan for event in events if isinstance(event, PlanChosen)] == [cold.report.plan]
    assert warm.report.regions == cold.report.regions and len(warm.report.checks) == len(cold.report.checks)
    assert any("the example" in check.inputs for check in warm.report.checks)
    warm.save(tmp_path / "warm.kiln")
    for fast in (warm, kilnrt.load(tmp_path / "warm.kiln", device=device)):
        for batch in (1, 7):
            x = torch.randn(batch, 16, device=device)
            assert_close(fast(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["fused", "tensorrt"])
def test_a_hit_keeps_the_weights_that_its_plan_derived(backend, tmp_path):
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1)
    model, x = trained_like(nn.Sequential(*layers)).cuda(), torch.randn(2, 3, 16, 16).cuda()
    cold, warm = (kilnrt.compile(model, (x,), precision="fp16", backends=[backend]) for _ in range(2))
    assert (warm.report.cache, warm.report.plan) == ("hit", backend) and warm(x).equal(cold(x))
    warm.save(tmp_path / "warm.kiln")
    assert_close(kilnrt.load(tmp_path / "warm.kiln", device="cpu")(x.cpu()), model(x).cpu(), 2e-2)


@pytest.mark.parametrize("backend", ["eager", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("fused", "tensorrt"))])
def test_refitting_a_hit_leaves_its_entry_alone(backend):
    device = "cpu" if backend == "eager" else "cuda"
    old, new, x = mlp().to(device), mlp().to(device), X.to(device)
    settings = {"device": device, "backends": [backend], "precision": "fp16", "refittable": True, "time_budget": 0}
    for outcome in ("miss", "hit", "hit"):
        fast = kilnrt.compile(old, (x,), **settings)
        assert fast.report.cache == outcome
        assert_close(fast(x), old(x), 1e-2)
        fast.refit(new.state_dict())
        assert_close(fast(x), new(x), 1e-2)


def one_bit_off(model):
    model[0].weight.view(torch.int32)[3, 5] ^= 1
    return model


# Each gives a model and its inputs, of two that differ in one thing. No check could tell some of them apart.
PAIRS = {
    "one bit of one weight": ({"weights"}, lambda other: ((one_bit_off if other else nn.Module.eval)(mlp()), [X])),
    "a constant": ({"weights"}, lambda other: (Function(lambda x: x * torch.tensor([1 + other * 1e-6] * 16)), [X])),
    "a static shape": ({"shapes"}, lambda other: (nn.ReLU(), [X[: 3 + other]])),
    "a range": ({"shapes"}, lambda other: (nn.ReLU(), [kilnrt.Input((rows(8 + other), 16))])),
    "a type": ({"shapes"}, lambda other: (nn.ReLU(), [X.double() if other else X])),
    "an axis": ({"graph"}, lambda other: (nn.Softmax(other), [X])),
    "an op": ({"graph"}, lambda other: (Function(torch.sin if other else torch.cos), [X])),
    "an edge": ({"graph"}, lambda other: (Function(lambda a, b: torch.sub(*(a, b)[:: 1 - 2 * other])), [X, X.flip(0)])),
    "a sign": ({"graph"}, lambda other: (Function(lambda x: x.masked_fill(x > 0, (0.0, -0.0)[other])), [X])),
    "a branch's body": ({"graph"}, lambda other: (branching(1 + other * 1e-6), [X])),
    "a flag": ({"shapes"}, lambda other: (Function(lambda x, flag: x + 1), [X, bool(other)])),
    "the result's form": ({"shapes"}, lambda other: (Function(lambda x: {"ab"[other]: x + 1}), [X])),
}  # fmt: skip


def branching(factor):
    return Function(lambda x: torch.cond(x.sum() > 1e3, lambda x: x * factor, lambda x: x + 1, (x,)))


@pytest.mark.parametrize("difference", PAIRS)
def test_models_that_differ_in_one_thing_each_get_their_own_answer(difference):
    parts, make = PAIRS[difference]
    found = []
    for other in (0, 1, 0, 1):
        torch.manual_seed(0)
        model, inputs = make(other)
        found.append(fast := on_cpu(model.eval(), inputs))
        inputs = [X if isinstance(item, kilnrt.Input) else item for item in inputs]
        assert_close(fast(*inputs), model(*inputs), 0)
    assert changed_parts(*found[:2]) == parts
    assert [fast.report.cache_key for fast in found[2:]] == [fast.report.cache_key for fast in found[:2]]
    assert [fast.report.cache for fast in found[2:]] == ["hit", "hit"]


@pytest.mark.gpu
def test_engines_that_differ_in_one_thing_each_give_their_own_answer():
    def engine(bias=0.0, batch=4, axis=1):
        torch.manual_seed(0)
        model, x = nn.Sequential(*mlp(), nn.Softmax(axis)).cuda().eval(), X[:batch].cuda()
        model[2].bias[0] += bias
        assert_close((fast := compile_on("cuda", model, (x,)))(x), model(x), 1e-5)
        return fast.report.cache

    assert [engine(), engine(bias=1e-3), engine(batch=3), engine(axis=0), engine()] == ["miss"] * 4 + ["hit"]


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("options", lambda _: {"min_block_size": 1}),
        ("options", lambda _: {"tensorrt": kilnrt.TensorRTOptions(fp32_accumulation=True)}),
        ("settings", lambda _: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")),
        ("settings", lambda _: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")),
        ("kilnrt", lambda patch: patch.setattr(cache_key, "_OWN_CODE", "edited")),
        ("libraries", lambda patch: patch.setattr(torch, "__version__", f"{torch.__version__}.post1")),
        ("converters", lambda _: kilnrt.plugin("kilnrt_tests::shift", "Shift")),
    ],
)
def test_the_surroundings_count(part, change, monkeypatch, own_converters, own_tf32_settings):
    model = mlp()
    assert changed_parts(on_cpu(model), on_cpu(model, **(change(monkeypatch) or {}))) == {part}


@pytest.fixture
def own_tf32_settings():
    before = {op: op.fp32_precision for op in (torch.backends.cuda.matmul, torch.backends.cudnn.conv)}
    yield
    for op, precision in before.items():
        op.fp32_precision = precision


@pytest.fixture
def own_converters():
    before = defaultdict(list, {op: list(found) for op, found in registry.CONVERTERS.items()})
    yield
    registry.CONVERTERS.clear()
    registry.CONVERTERS.update(before)


CONVERTER = """
import dataclasses, functools, logging, types
import numpy as np

@dataclasses.dataclass
class Settings:
    gain: float = 1.1
    def offset(self):
        return 1.2

@functools.cache
def helper():
    return 1.3

SETTINGS, TABLE, SPACE, log = Settings(), np.full(5000, 0.0), types.SimpleNamespace(a=1.4), logging.getLogger("user")
TABLE[2500], constants = 1.5, types.ModuleType("constants")
constants.SCALE = 1.6

def make(closed):
    def convert(net, x, default=1.7):
        log.debug("converting")
        inner = lambda: 1.8 * constants.SCALE
        return x * SETTINGS.gain * helper() * closed * inner() + TABLE + SPACE.a + SETTINGS.offset()
    return functools.partial(convert, default=1.9)

convert = make(2.1)
"""


@pytest.mark.parametrize("number", ["1.1", "1.2", "1.3", "1.4", "1.5", "1.6", "1.7", "1.8", "1.9", "2.1"])
def test_a_converter_is_known_by_all_that_it_reads(number, monkeypatch):
    def key(source):
        monkeypatch.setitem(sys.modules, "users", module := types.ModuleType("users"))
        exec(source, vars(module))
        return digest(described(module.convert))

    assert key(CONVERTER) == key(f"\n\n{CONVERTER}") != key(CONVERTER.replace(number, "7.0"))


def test_an_engine_is_built_once_for_each_converter(own_converters):
    def built(factor):
        registry.CONVERTERS.pop(torch.ops.kilnrt_tests.shift.default, None)
        kilnrt.converter(torch.ops.kilnrt_tests.shift.default)(lambda net, x, amount: x * factor)
        engine = kilnrt.build_engine(model, (X,), device="cpu", on_event=(events := []).append)
        return engine, "build engine" in phases(events)

    if torch.cuda.is_available():
        pytest.skip("the converter is wrong, which only a GPU could notice")
    model = CustomInTheMiddle().eval()
    (first, cold), (second, changed), (third, warm) = map(built, (2.0, 3.0, 2.0))
    assert (cold, changed, warm) == (True, True, False) and first == third != second


@pytest.mark.gpu
def test_an_engine_from_the_cache_is_verified():
    model, events = mlp().cuda(), []
    first, second = kilnrt.build_engine(model, (X,)), kilnrt.build_engine(model, (X,), on_event=events.append)
    assert first == second and "verify" in phases(events) and "build engine" not in phases(events)


def test_external_data_counts(tmp_path):
    """The second weight reaches no result of the imported graph, but TensorRT's parser reads the file by itself."""
    make, floats = onnx.helper, onnx.TensorProto.FLOAT
    weights = [onnx.numpy_helper.from_array(np.ones((16, 16), np.float32), name) for name in ("w", "unused")]
    x, y = (make.make_tensor_value_info(name, floats, [4, 16]) for name in "xy")
    graph = make.make_graph([make.make_node("MatMul", ["x", "w"], ["y"])], "product", [x], [y], weights)
    proto = make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=9)
    onnx.save(proto, path := tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    found = [on_cpu(path)]
    for place in (-1, 0):
        data = np.fromfile(tmp_path / "m.data", np.float32)
        data[place] += 1e-6
        data.tofile(tmp_path / "m.data")
        found.append(on_cpu(path))
    assert [changed_parts(*found[:2]), changed_parts(*found[1:])] == [{"file"}, {"file", "weights"}]
    assert_close(found[2](X), X @ torch.from_numpy(data[:256]).reshape(16, 16), 0)
    assert on_cpu(path).report.cache == "hit"


def closeness(outputs, batch):
    return -float((outputs - batch[0]).abs().mean())


@pytest.mark.parametrize("precision", ["int8", "auto"])
def test_a_quantised_program_is_known_by_its_data_and_its_scales(precision, device, tmp_path):
    def compiled(**changes):
        settings = {"precision": precision, "data": data, "tolerance": 0.2, "backends": ["eager"]} | changes
        return kilnrt.compile(model, (x,), device=device, **settings)

    model, x, data = mlp().to(device), X.to(device), [(torch.randn(4, 16, device=device),) for _ in range(8)]
    cold, scales = compiled(), tmp_path / "scales"
    warm = compiled(on_event=(events := []).append)
    assert warm.report.cache == "hit" and warm(x).equal(cold(x)) and "plan eager" not in phases(events)
    for name in ("precision", "reference", "layers", "notes", "checks"):
        assert getattr(warm.report, name) == getattr(cold.report, name)
    warm.save(tmp_path / "warm.kiln")
    assert kilnrt.load(tmp_path / "warm.kiln", device=device)(x).equal(cold(x))
    assert changed_parts(cold, compiled(metric=closeness)) == {"calibration"}
    assert "calibration" in changed_parts(cold, compiled(data=[(batch * 1.001,) for (batch,) in data]))
    from_files = []
    for method in ("max", "percentile", "max"):
        compiled(calibration=kilnrt.Calibration(method, percentile=99, save=scales))
        from_files.append(compiled(calibration=kilnrt.Calibration(load=scales)).report.cache)
    assert from_files == ["miss", "miss", "hit"]


def test_a_wrong_entry_is_noticed_on_the_callers_example_and_replaced(monkeypatch):
    def wrong_for_large_numbers(node, _):
        return (lambda result: result.clamp(max=1e3)) if node.target is torch.ops.aten.relu.default else None

    faulty.install(monkeypatch, inductor=faulty.Faulty(wrong_for_large_numbers))
    model, outlier = mlp(), X.index_fill(0, torch.tensor([0]), 1e6)
    assert on_cpu(model, backends=["inductor"], min_block_size=1).report.repairs == []
    fast = on_cpu(model, (outlier,), backends=["inductor"], min_block_size=1)
    assert fast.report.cache == "miss" and any("of no use" in n and "the example" in n for n in fast.report.notes)
    assert_close(fast(outlier), model(outlier))
    again = on_cpu(model, (outlier,), backends=["inductor"], min_block_size=1).report
    assert again.cache == "hit" and again.repairs == fast.report.repairs != [] and "of no use" not in str(again)


def test_a_plan_that_was_lost_to_a_lack_of_memory_is_tried_again(monkeypatch):
    def no_memory(node, _):
        if node.target is torch.ops.aten.relu.default:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    faulty.install(monkeypatch, inductor=faulty.Faulty(no_memory))
    model = mlp()
    assert "may pass" in on_cpu(model, backends=["inductor"], min_block_size=1).report.notes[-1]
    assert on_cpu(model, backends=["inductor"], min_block_size=1).report.cache == "miss"


def test_a_damaged_entry_is_rebuilt(own_cache):
    model, draws = mlp(), random.Random(0)
    on_cpu(mlp())
    (foreign,) = programs(own_cache)
    on_cpu(model)
    whole = (path := programs(own_cache)[0]).read_bytes()
    at = whole.index(b"aten.relu", whole.index(b"steps/0.json"))
    damaged = [b"", whole[: draws.randrange(len(whole))], bytes(len(whole)), foreign.read_bytes()]
    for data in [*damaged, whole[:at] + b"aten.silu" + whole[at + 9 :]]:
        path.write_bytes(data)
        fast = on_cpu(model)
        assert fast.report.cache == "miss" and any("built again" in note for note in fast.report.notes)
        assert fast(X).equal(model(X)) and on_cpu(model).report.cache == "hit"


def test_a_small_entry_with_any_byte_changed_is_absent(own_cache):
    store, key = Store.of(True), digest("key")
    store.write("tiles", key, {"rows": 64}, b"\ncubin")
    assert store.read("tiles", key) == ({"rows": 64}, b"\ncubin")
    whole = (path := store.find("tiles", key)).read_bytes()
    for at in range(len(whole)):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(data)
            assert store.read("tiles", key) is None


def test_an_entry_is_private_and_holds_no_data(own_cache):
    class Remembers(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", X * 3)

        def forward(self, x):
            return self.total.add_(x) * 2

    model, umask = Remembers(), os.umask(0)
    try:
        on_cpu(model, cache=own_cache / "new")
    finally:
        os.umask(umask)
    assert {oct(path.stat().st_mode)[-3:] for path in own_cache.rglob("*")} == {"700", "600"}
    (path,) = programs(own_cache / "new")
    assert not any(data[0, :2].numpy().tobytes() in path.read_bytes() for data in (X, X * 3, (X * 3 + X) * 2))
    checks = json.loads(zipfile.ZipFile(path).read("checks.json"))
    assert checks["fills"] == checks["checks"] == []
    model.total.fill_(1)
    fast = on_cpu(model, cache=own_cache / "new")
    assert fast.report.cache == "hit" and fast(X).equal((1 + X) * 2) and model.total.equal(1 + X)
    path.chmod(0o666)
    assert on_cpu(model, cache=own_cache / "new").report.cache == "miss"
    path.parent.chmod(0o777)
    assert "anyone can write" in on_cpu(model, cache=own_cache / "new").report.notes[-1]


def test_a_folder_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    fast = on_cpu(model := mlp(), cache=tmp_path / "file" / "cache")
    assert fast(X).equal(model(X)) and "Cannot write to" in fast.report.notes[-1]


def test_a_user_without_a_home_compiles_without_a_cache(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "KILNRT_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert not Store.of(True)


@pytest.mark.parametrize("way", ["option", "size", "dumps"])
def test_it_can_be_turned_off(way, own_cache, monkeypatch, tmp_path):
    on_cpu(model := mlp())
    before = Store.of(True).entries()
    monkeypatch.setenv("KILNRT_CACHE_SIZE", "0" if way == "size" else "")
    options = {"option": {"cache": False}, "dumps": {"tensorrt": kilnrt.TensorRTOptions(dump_dir=tmp_path)}}
    assert on_cpu(model, **options.get(way, {})).report.cache == "off" and Store.of(True).entries() == before


def test_the_entry_used_longest_ago_goes_first(own_cache, monkeypatch):
    first, second, third = models = [mlp() for _ in range(3)]
    on_cpu(first)
    size = programs(own_cache)[0].stat().st_size
    monkeypatch.setenv("KILNRT_CACHE_SIZE", f"{2.5 * size / 1024:.2f} KiB")
    assert [on_cpu(model).report.cache for model in (second, first, third)] == ["miss", "hit", "miss"]
    assert [on_cpu(model).report.cache for model in (first, third, second)] == ["hit", "hit", "miss"]
    monkeypatch.setenv("KILNRT_CACHE_SIZE", str(size // 2))
    assert "KILNRT_CACHE_SIZE" in on_cpu(models[0]).report.notes[-1] and not programs(own_cache)
    monkeypatch.setenv("KILNRT_CACHE_SIZE", "plenty")
    with pytest.raises(kilnrt.KilnError, match="KILNRT_CACHE_SIZE"):
        on_cpu(first)


def test_compiled_kernels_are_kept_in_the_store_alone(own_cache, monkeypatch, tmp_path):
    source = "import triton\nimport triton.language as tl\n@triton.jit\ndef kernel(x):\n    tl.store(x, {})\n"
    kernels = [
        types.SimpleNamespace(source=source.format(n), signature=["*i32"], warps=1, stages=1, registers=None)
        for n in (1, 2)
    ]
    monkeypatch.delenv("TRITON_CACHE_DIR")
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    cold = compile_all(kernels, 90, store=Store.of(True))
    monkeypatch.setattr(sys, "executable", "no compiler may start")
    assert list(map(vars, compile_all(kernels, 90, store=Store.of(True)))) == list(map(vars, cold))
    assert cold[0].cubin != cold[1].cubin and not list(tmp_path.iterdir())


def test_the_command_lists_and_clears_only_what_is_the_caches(own_cache):
    def command(*arguments):
        done = CliRunner().invoke(app, ["cache", *arguments], catch_exceptions=False)
        assert done.exit_code == 0
        return json.loads(done.stdout) if "--json" in arguments else done.stdout

    fast = on_cpu(mlp())
    Store.of(True).write("tiles", digest("key"), "tile")
    others = [own_cache / "notes.txt", programs(own_cache)[0].with_name("model.kiln")]
    for path in others:
        path.write_text("mine")
    listed = command("--json")
    assert (listed["folder"], listed["entries"], list(listed["kinds"])) == (str(own_cache), 2, ["programs", "tiles"])
    assert [(p["plan"], p["cache_key"]) for p in listed["programs"]] == [("eager", fast.report.cache_key)]
    assert "Sequential" in command("list")
    programs(own_cache)[0].write_bytes(b"damaged")
    assert "unreadable" in command()
    assert command("clear", "--json")["entries"] == 2 and command("--json")["entries"] == 0
    assert all(path.read_text() == "mine" for path in others)


def test_another_process_in_another_folder_finds_the_entry(tmp_path, monkeypatch):
    script = """
import torch, kilnrt
class Model(torch.nn.TransformerEncoderLayer):
    def forward(self, x):
        return super().forward(x)[:, ::2].nonzero().sum() + x.flatten()[-1]
torch.manual_seed(0)
batch, length = kilnrt.Dim("batch", min=1, opt=2, max=4), kilnrt.Dim("length", min=1, opt=5, max=8)
model = Model(16, 2, 16, batch_first=True).eval()
print(kilnrt.compile(model, [kilnrt.Input((batch, length, 16))], device="cpu").report.cache)
"""
    outcomes = []
    for seed in "12":
        (path := tmp_path / seed / "model.py").parent.mkdir()
        path.write_text(script)
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        done = python(path)
        outcomes.append(done.stdout.strip() or done.stderr)
    assert outcomes == ["miss", "hit"]
