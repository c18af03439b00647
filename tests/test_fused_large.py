"""The products that pay only when they are large: those in 8 bits, and those whose blocks stay resident."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from interpreter import InterpretedStep
from support import Function, relative_error, trained_like
from test_fused import assert_as_good_as_pytorch, needs_interpreter, partitioned
from torch import nn

from kilnrt.backends.base import Target
from kilnrt.backends.fused import lowering
from kilnrt.backends.fused.compiler import compile_all
from kilnrt.backends.fused.kernels import persistent_tiles
from kilnrt.backends.fused.kernels.tiles import Gpu
from kilnrt.backends.fused.lowering import Lowering
from kilnrt.backends.fused.tile_cache import TileCache
from kilnrt.backends.fused.tuning import Tuner
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.ir.quantization import RANGES, quantize_dequantize
from kilnrt.runtime.kernels import Binary

import kilnrt  # isort: skip

BATCH = kilnrt.Dim("batch", min=1, opt=3, max=9)
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
each_device = pytest.mark.parametrize("device", [pytest.param("cpu", marks=needs_interpreter), GPU])
each_format = pytest.mark.parametrize("format", ["int8", "fp8"])


class Quantized(nn.Module):
    def __init__(self, layer, format, peak=3.0, weight_format=None):
        super().__init__()
        self.layer, self.format, self.weight_format = layer, format, weight_format or format
        peaks = layer.weight.detach().abs().amax(tuple(range(1, layer.weight.ndim)), keepdim=True)
        self.register_buffer("scale", torch.tensor(peak / RANGES[format][1]))
        self.register_buffer("scales", peaks / RANGES[self.weight_format][1])

    def forward(self, x):
        weight = quantize_dequantize(self.layer.weight, self.scales, self.weight_format)
        x = quantize_dequantize(x, self.scale, self.format)
        if isinstance(self.layer, nn.Linear):
            return F.linear(x, weight, self.layer.bias)
        return self.layer._conv_forward(x, weight, self.layer.bias)


def block(draw, wrap=lambda layer: layer):
    """A transformer's layer, with a gated layer too."""
    width = 64 * draw(2, 4)

    def function(first, project, mix, second, up, down, gate, x):
        x = first(x)
        q, k, v = (part.unflatten(-1, (-1, 32)).transpose(1, 2) for part in project(x).chunk(3, -1))
        x = second(x + mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))
        opening, content = gate(x + down(F.gelu(up(x)))).chunk(2, -1)
        return F.silu(opening) * content

    sizes = {"project": (1, 3), "mix": (1, 1), "up": (1, 2), "down": (2, 1), "gate": (1, 2)}
    layers = {name: wrap(nn.Linear(width * a, width * b)) for name, (a, b) in sizes.items()}
    layers |= {"first": nn.LayerNorm(width), "second": nn.LayerNorm(width)}
    names = "first", "project", "mix", "second", "up", "down", "gate"
    return Function(function, **{name: layers[name] for name in names}), (draw(40, 110), width)


def fused(model, shape, device, chooser, folder, monkeypatch, dtype=torch.half):
    """The model's one region as a function, with tiles drawn at random. On a GPU it has few multiprocessors too."""
    (region,) = partitioned(model, [shape], BATCH, dtype).regions
    model.to(device)
    if device == "cpu":
        step = InterpretedStep(region, folder, chooser)
    else:
        monkeypatch.setattr(TileCache, "recall", lambda _, family: chooser.choice(family.tiles))
        target = Target(kilnrt.Device("cuda:0"), Options(cache=False, backends=("fused",)), Events())
        step = Tuner(Lowering(region, Gpu(90, chooser.choice([2, 7, 132]), 232448)), target).tuned_step()
    return lambda x: step.run([x], (len(x),))[0]


@pytest.fixture
def resident(monkeypatch):
    candidates, generate = lowering._TEMPLATES["product"]

    def only_resident(*arguments):
        return [tile for tile in candidates(*arguments) if tile.teams]

    if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    monkeypatch.setattr(persistent_tiles, "FEWEST_RESULTS", 0)
    monkeypatch.setitem(lowering._TEMPLATES, "product", (only_resident, generate))


@each_device
@pytest.mark.parametrize("seed", range(4))
def test_resident_blocks_match(resident, seed, device, tmp_path, monkeypatch):
    torch.manual_seed(seed)
    chooser, dtype = random.Random(seed), torch.bfloat16 if seed == 3 and device == "cuda" else torch.half
    model, shape = block(chooser.randint)
    run = fused(trained_like(model), shape, device, chooser, tmp_path, monkeypatch, dtype)
    for count in (1, 9 if device == "cuda" else 4):
        x = torch.randn(count, *shape).to(device, dtype)
        assert_as_good_as_pytorch(found := run(x), model, [x])
    assert device == "cpu" or all(run(x).equal(found) for _ in range(200))


def assert_same_steps(run, model, shape, device):
    """A value near the middle of two steps can fall either way, so the limit is a part of what quantising loses."""
    x, plain = torch.randn(5 if device == "cuda" else 2, *shape, device=device).half(), copy.deepcopy(model)
    for name in plain.names:
        setattr(plain, name, getattr(getattr(plain, name), "layer", getattr(plain, name)))
    expected = copy.deepcopy(model).half().float()(x.float())
    assert relative_error(run(x), expected) < relative_error(plain(x.float()), expected) / 2


@each_device
@each_format
@pytest.mark.parametrize("seed", range(3))
def test_a_quantised_transformer_matches(format, seed, device, tmp_path, monkeypatch, request):
    if seed:
        request.getfixturevalue("resident")
    torch.manual_seed(seed)
    chooser = random.Random(f"{format}{seed}")
    model, shape = block(chooser.randint, lambda layer: Quantized(layer, format))
    assert_same_steps(fused(model, shape, device, chooser, tmp_path, monkeypatch), model, shape, device)


@each_device
@each_format
def test_quantised_convolutions_match(format, device, tmp_path, monkeypatch):
    """The last one has its weights in the other format, and so is computed in FP16."""
    torch.manual_seed(0)
    layers = {
        "a": Quantized(nn.Conv2d(3, 32, 3, 2, 1), format), "b": Quantized(nn.Conv2d(32, 48, 3, 1, 1), format, 1.5),
        "c": Quantized(nn.Conv2d(48, 32, 1), format, 1),
        "d": Quantized(nn.Conv2d(32, 10, 1), format, 2, "int8" if format == "fp8" else "fp8"),
    }  # fmt: skip
    model = Function(lambda a, b, c, d, x: d(c(b(x := a(x).relu()).relu()) + x), **layers)
    run = fused(model, (3, 18, 22), device, random.Random(format), tmp_path, monkeypatch)
    assert_same_steps(run, model, (3, 18, 22), device)


@each_device
@each_format
def test_every_half_precision_value_gets_its_own_step(format, device, tmp_path, monkeypatch):
    """Ties, the ends of the range and infinities, through 8 bits in memory and a product that changes nothing."""
    layer = Quantized(nn.Linear(64, 64, bias=False), format)
    layer.layer.weight.data, layer.scale, layer.scales = torch.eye(64), torch.tensor(0.25), torch.ones(64, 1)
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.half).nan_to_num(0, torch.inf, -torch.inf)
    x = values.view(8, 128, 64).to(device)
    run = fused(layer.eval(), (128, 64), device, random.Random(0), tmp_path, monkeypatch)
    assert run(x).equal(quantize_dequantize(x, layer.scale, format))


@each_format
def test_quantising_costs_a_kernel_only_after_a_norm(format):
    model, shape = block(max, lambda layer: Quantized(layer, format))
    (region,) = partitioned(model, [shape], 2, torch.half).regions
    lowered = Lowering(region, Gpu(90, 132, 232448))
    kinds = [task.kind for task in lowered.schedule.tasks]
    assert kinds.count("pointwise") == 3  # The first norm's sums, and each norm's steps.
    products = [lowered.kernel(f, f.tiles[0]) for f in lowered.families if f.tasks[0].kind == "product"]
    assert all({"*i8", "*fp8e4nv"} & set(kernel.signature) for kernel in products)


def test_resident_kernels_compile_for_hopper(resident):
    kernels, chooser = [], random.Random(0)
    for wrap in (lambda layer: layer, lambda layer: Quantized(layer, "int8"), lambda layer: Quantized(layer, "fp8")):
        model, shape = block(max, wrap)
        (region,) = partitioned(model, [shape], BATCH, torch.half).regions
        lowered = Lowering(region, Gpu(90, 132, 232448))
        families = chooser.sample([family for family in lowered.families if family.tiles[0].teams], 2)
        kernels += [lowered.kernel(family, chooser.choice(family.tiles)) for family in families]
    assert [result for result in compile_all(kernels, 90) if not isinstance(result, Binary)] == []
