"""The fused back end against PyTorch: in Triton's interpreter everywhere, and compiled on a GPU."""

import copy
import random

import pytest
import torch
from fused_cases import CASES, create
from interpreter import InterpretedStep
from support import CustomInTheMiddle, backends_of, relative_error

import kilnrt
from kilnrt.backends.base import Target
from kilnrt.backends.fused import FusedBackend, lowering
from kilnrt.backends.fused.compiler import compile_all
from kilnrt.backends.fused.kernels.operands import _for_tf32
from kilnrt.backends.fused.kernels.tiles import Gpu, Tile
from kilnrt.backends.fused.lowering import Lowering
from kilnrt.backends.fused.tile_cache import TileCache
from kilnrt.backends.torch_arrays import TorchArrays
from kilnrt.compiled.compiling import prepare
from kilnrt.core.events import Events, PhaseStarted
from kilnrt.core.options import Options
from kilnrt.planner.plan import build_plan, split
from kilnrt.runtime.kernels import Binary

BATCH = kilnrt.Dim("batch", min=1, opt=2, max=5)
each_case = pytest.mark.parametrize("name", CASES)
needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="the compiled kernels are tested instead")


def partitioned(model, shapes, batch, dtype):
    options, inputs = Options(min_block_size=1), [kilnrt.Input((batch, *shape), dtype) for shape in shapes]
    return split(
        prepare(copy.deepcopy(model).to(dtype), inputs, None, "cpu", options, Events()).graph, "fused", options
    )


def assert_as_good_as_pytorch(found, model, inputs):
    """No further from the FP64 answer than a few times what PyTorch itself is, in the same type."""
    dtype = inputs[0].dtype
    results = (
        found,
        copy.deepcopy(model).to(dtype)(*inputs),
        copy.deepcopy(model).double()(*(x.double() for x in inputs)),
    )
    for ours, theirs, truth in zip(*(r if isinstance(r, tuple | list) else [r] for r in results), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.is_floating_point():
            assert relative_error(ours, truth) <= max(
                2 * relative_error(theirs, truth), 16 * torch.finfo(torch.float32).eps, torch.finfo(dtype).eps
            )
        else:
            assert ours.equal(theirs)


@needs_interpreter
@each_case
@pytest.mark.parametrize(
    ("seed", "dtype"), [(0, torch.half), (1, torch.half), (2, torch.float), (3, torch.half)], ids=str
)
def test_in_the_interpreter(name, seed, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    chooser, (model, shapes) = random.Random(seed), create(name, seed)
    monkeypatch.setattr(FusedBackend, "build", lambda _, region, target: InterpretedStep(region, tmp_path, chooser))
    parts = partitioned(model, shapes, BATCH if seed % 2 else 1 + seed, dtype)
    assert [refusal.op for refusal in parts.refusals] == []
    program = build_plan(parts, Target(kilnrt.Device("cpu"), Options(), Events())).executor
    for batch in (1, 3) if seed % 2 else [1 + seed]:
        inputs = [torch.randn(batch, *shape).to(dtype) for shape in shapes]
        assert_as_good_as_pytorch(program.run(inputs, (batch,) * (seed % 2)), model, inputs)


def test_tf32_weights_make_up_for_what_tensor_cores_cut_off():
    def cut(x):
        return (x.view(torch.int32) & -0x2000).view(torch.float32).double()

    x, weight = torch.randn(2, 200_000).abs()
    exact = x.double() @ weight.double()
    assert cut(x) @ cut(weight) / exact < 1 - 6e-4
    assert abs(cut(x) @ cut(_for_tf32(weight)) / exact - 1) < 2e-5


@needs_interpreter
def test_a_large_mean_does_not_cost_a_norm_its_digits(tmp_path):
    model, x = torch.nn.LayerNorm(96), torch.randn(4, 96) + 3000
    (region,) = partitioned(model, [(96,)], 4, torch.float).regions
    (found,) = InterpretedStep(region, tmp_path, random.Random(0)).run([x], ())
    assert relative_error(found, model.double()(x.double())) < 2e-4


@pytest.mark.gpu
@each_case
@pytest.mark.parametrize(
    ("seed", "dtype"), [(1, torch.half), (2, torch.float), (4, torch.half), (6, torch.bfloat16)], ids=str
)
def test_on_the_gpu(name, seed, dtype, monkeypatch):
    """Tiles are drawn at random, outputs and temporaries start as NaN, and every replay must give the same bits."""
    chooser, (model, shapes), empty = random.Random(seed), create(name, seed), TorchArrays.empty

    def poisoned(*arguments):
        (tensor := empty(*arguments)).reshape(-1).view(torch.uint8).fill_(255)
        return tensor

    monkeypatch.setattr(TorchArrays, "empty", poisoned)
    monkeypatch.setattr(TileCache, "recall", lambda _, family: chooser.choice(family.tiles))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    batch = BATCH if seed % 2 else 1 + seed * 8
    described = [kilnrt.Input((batch, *shape), dtype) for shape in shapes]
    fast = kilnrt.compile(copy.deepcopy(model.cuda()).to(dtype), described, backends=["fused"], repair=False)
    assert backends_of(fast.report) == ["fused"]
    for count in (1, 5, 3) if seed % 2 else [batch]:
        inputs = [torch.randn(count, *shape).to("cuda", dtype) for shape in shapes]
        assert_as_good_as_pytorch(fast(*inputs), model, inputs)
    replays = zip(*(fast.call_flat(inputs) for _ in range(1000)), strict=True)
    assert all((torch.stack(results) == results[0]).all() for results in replays)


@pytest.fixture(params=["deep_linear", "gated", "sequence_first", "bert"])
def preloading_case(request, monkeypatch):
    """These tiles are few among the candidates, so they get draws of their own."""
    candidates, generate = lowering._TEMPLATES["product"]

    def preloading(*arguments):
        tiles = candidates(*arguments)
        return [tile for tile in tiles if tile.preloads] or tiles

    monkeypatch.setitem(lowering._TEMPLATES, "product", (preloading, generate))
    return request.param


@needs_interpreter
@pytest.mark.parametrize("seed", [0, 1])
def test_preloading_tiles_in_the_interpreter(preloading_case, seed, tmp_path, monkeypatch):
    test_in_the_interpreter(preloading_case, seed, torch.half, tmp_path, monkeypatch)
    assert any("warpgroup_mma" in path.read_text() for path in tmp_path.glob("*.py"))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_preloading_tiles_on_the_gpu(preloading_case, seed, monkeypatch):
    test_on_the_gpu(preloading_case, seed, (torch.half, torch.bfloat16)[seed // 2], monkeypatch)


@pytest.mark.gpu
def test_an_op_that_pytorch_runs_faster_is_left_to_it(monkeypatch):
    """With the smallest tiles, the kernels are far slower than cuBLAS."""
    monkeypatch.setattr(TileCache, "recall", lambda _, f: Tile(16, 16, 32) if f.tiles[0].depth else f.tiles[0])
    layers = [torch.nn.Linear(2048, 2048), torch.nn.GELU(), torch.nn.Softmax(-1)]
    model, x = torch.nn.Sequential(*layers).cuda().half().eval(), torch.randn(4096, 2048, device="cuda").half()
    fast = kilnrt.compile(model, (x,), backends=["fused", "eager"], min_block_size=1)
    assert {plan.name: plan.outcome for plan in fast.report.plans}["fused+eager"] in ("chosen", "slower")


@pytest.mark.gpu
def test_tiles_are_tuned_once_and_loading_compiles_nothing(tmp_path):
    (model, (shape,)), stages = create("gated", 0), []
    x = torch.randn(2, *shape).cuda().half()
    for _ in range(2):  # With other weights, or the whole program would come from the cache.
        next(model.parameters()).data.mul_(2)
        fast = kilnrt.compile(model.cuda().half(), (x,), backends=["fused"], cache=tmp_path, on_event=stages.append)
    fast.save(tmp_path / "model.kiln")
    assert kilnrt.load(tmp_path / "model.kiln", on_event=stages.append)(x).equal(fast(x))
    tuned = [event.total for event in stages if isinstance(event, PhaseStarted) and event.name == "tune kernels"]
    assert tuned == [6, 0]


@pytest.mark.gpu
def test_pytorch_runs_what_no_template_covers_in_the_same_graph():
    model, x = CustomInTheMiddle().cuda().eval(), torch.randn(4, 16).cuda()
    fast = kilnrt.compile(model, (x,), backends=["fused"], cache=False)
    assert backends_of(fast.report) == ["fused", "eager", "fused"] and fast.captured_sizes == [{}]
    assert relative_error(fast(x), model(x)) < 1e-5


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_for_ampere_and_hopper(capability):
    kernels = []
    for name in ("deep_linear", "llama", "mobile"):
        (region,) = partitioned(*create(name, 0), BATCH, torch.half).regions
        lowered = Lowering(region, Gpu(capability, 108, 166912))
        kernels += [lowered.kernel(family, family.tiles[0]) for family in lowered.families]
        kernels += [lowered.kernel(f, tile) for f in lowered.families for tile in f.tiles if tile.preloads][:2]
    assert any("gluon" in kernel.source for kernel in kernels) == (capability == 90)
    assert all(("gdc_wait()" in kernel.source) == (capability == 90) for kernel in kernels)
    assert [result for result in compile_all(kernels, capability) if not isinstance(result, Binary)] == []


@pytest.mark.parametrize(("name", "kernels"), [("bert", 13), ("gpt2", 13), ("llama", 13), ("vit", 14)])
def test_a_transformer_layer_is_five_kernels(name, kernels):
    (region,) = partitioned(*create(name, 0), 2, torch.half).regions
    assert len(Lowering(region, Gpu(90, 132, 232448)).schedule.tasks) == kernels
