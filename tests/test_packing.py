"""A back end's recorded packing, replayed on new weights, against what it packs from a model that has those."""

import json

import pytest
import torch
from fused_cases import CASES, create
from support import Function, mlp
from test_fused_large import Quantized, block
from test_refit import Folding, changed
from torch import nn

import kilnrt
from kilnrt.backends.fused.kernels.tiles import Gpu
from kilnrt.backends.fused.lowering import Lowering
from kilnrt.backends.tensorrt import builder
from kilnrt.compiled.compiling import prepare
from kilnrt.compiled.refitting.deriving import Recipes
from kilnrt.compiled.refitting.in_place import Slots
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.ir.nodes import aten
from kilnrt.ir.packing import Packing
from kilnrt.ir.serialize import encode_graph
from kilnrt.planner.plan import split
from kilnrt.quant.ranges import Range
from kilnrt.quant.rewrite import quantize_layers
from kilnrt.runtime.tensorrt_library import find_library

CPU = torch.device("cpu")


def regions(model, inputs, backend, precision):
    options = Options(min_block_size=1, precision=precision)
    graph = prepare(model, inputs, None, "cpu", options, Events()).graph
    graph.weights.settle(graph.fx.nodes)
    return [region for region in split(graph, backend, options).regions if region.backend == backend]


def replayed(region, packing, model):
    weights, packing = region.graph.weights, json.loads(json.dumps(packing))
    weights.include(region.body)
    values = Recipes(encode_graph(region.graph), weights.catalog, model.state_dict(), CPU).derive(weights.values)
    slots = Slots(packing, CPU)
    return {name: slots.compute(name, values) for name in slots.nodes}, values.new.keys() & packing["fixed"]


def quantized(format):
    model, shape = block(min, lambda layer: Quantized(layer, format))
    return model, [shape]


@pytest.mark.parametrize("name", [*CASES, "int8", "fp8"])
def test_fused_constants(name):
    (model, shapes), packed = create(name, 0) if name in CASES else quantized(name), []
    other, inputs = changed(model), [kilnrt.Input((2, *shape)) for shape in shapes]
    for source in (other, model):
        (region,) = regions(source, inputs, "fused", "fp16" if len(name) % 2 or name == "int8" else None)
        packed.append((lowering := Lowering(region, Gpu(90, 132, 232448))).pack_constants(CPU))
    slots, fixed = replayed(region, lowering.schedule.packing.saved(), other)
    for offset, tensor in slots.items():
        packed[1][int(offset) :][: tensor.nbytes] = tensor.reshape(-1).contiguous().view(torch.uint8)
    assert not fixed and packed[0].equal(packed[1])


def test_fused_constants_of_a_graph_that_is_quantised_after_settling():
    """The weights that the quantised ones come from are let go only once the kernels are built."""
    (region,) = regions(model := mlp(32), (torch.ones(4, 32),), "eager", None)
    layers, found = region.graph.calls(aten.linear.default), Range(torch.ones(()), torch.rand(32) + 1)
    graph = quantize_layers(region.graph, {layer.name: ("int8", found) for layer in layers})
    (region,) = split(graph, "fused", Options(min_block_size=1)).regions
    packed = (lowering := Lowering(region, Gpu(90, 132, 232448))).pack_constants(CPU)
    graph.weights.settle([*graph.fx.nodes, *region.graph.fx.nodes])
    slots, fixed = replayed(region, lowering.schedule.packing.saved(), model)
    assert not fixed and torch.int8 in {tensor.dtype for tensor in slots.values()}
    for offset, tensor in slots.items():
        assert packed[int(offset) :][: tensor.nbytes].equal(tensor.flatten().contiguous().view(torch.uint8))


def large():
    return nn.Sequential(nn.Embedding(1024, 512), nn.Linear(512, 512), nn.ConvTranspose1d(16, 4, 3, 2, dilation=2))


@pytest.mark.parametrize("precision", ["fp16", None])
@pytest.mark.parametrize("make", [Folding, large])
def test_engine_constants(make, precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    other, tensors = changed(model := make().eval()), []
    for source in (other, model):
        (region,), outside = regions(source, (torch.randint(64, (2, 16)),), "tensorrt", precision), {}
        settings = find_library(), Options().tensorrt, kilnrt.Device("cpu"), Events()
        _, layout = builder.build_plan(region, *settings, outside=outside, refittable=True)
        tensors.append(outside)
    slots, fixed = replayed(region, layout.packing, other)
    assert slots and not fixed
    torch.testing.assert_close(slots, tensors[0], rtol=0, atol=0)


@pytest.mark.parametrize("refittable", [False, True])
def test_an_engine_names_the_weights_that_it_cannot_change(refittable):
    limit, layer = nn.Parameter(torch.rand(4)), nn.Linear(4, 4)
    model = Function(lambda layer, limit, x: layer(x).clamp(max=limit), layer=layer, limit=limit)
    (region,) = regions(model, (torch.ones(2, 4),), "tensorrt", None)
    settings = find_library(), Options().tensorrt, kilnrt.Device("cpu"), Events()
    _, layout = builder.build_plan(region, *settings, outside={}, refittable=refittable)
    fixed = {key for name in layout.packing["fixed"] for key in region.graph.weights.sources(name)}
    assert fixed == ({"limit"} if refittable else {"limit", "layer.weight", "layer.bias"})


READS = {
    "as a number": lambda weight: torch.ones(2) * float(weight[0]),
    "into another tensor": lambda weight: torch.zeros(4).copy_(weight),
    "into a view": lambda weight: ((whole := torch.zeros(8))[:4].copy_(weight), whole)[1],
    "under a view": lambda weight: ((view := (copy := weight + 1)[:2]), copy.mul_(2), view)[2],
    "with a tensor from elsewhere": lambda weight: weight * torch.tensor([1.0, 2, 3, 4]),
}


@pytest.mark.parametrize("read", READS)
def test_what_cannot_be_replayed_fixes_the_weight(read):
    (region,) = regions(Function(torch.add, weight=torch.rand(4)), (torch.ones(4),), "eager", None)
    (name,) = region.graph.weights.values
    with (packing := Packing(region.graph.weights)):
        packing.add_slot("slot", READS[read](packing.weight(name)))
    assert packing.saved() == {"nodes": [], "slots": {}, "fixed": [name]}
