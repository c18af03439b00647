"""From GPU kernels to source layers, as far as that can be checked with no GPU."""

from pathlib import Path

import pytest
import torch
import transformers

from kilnrt.backends.fused.kernels.tiles import Gpu
from kilnrt.backends.fused.lowering import Lowering
from kilnrt.compiled.compiling import prepare
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.planner.plan import split
from kilnrt.profiler.engine_layers import engine_parts
from kilnrt.profiler.parts import Outline, rows_of
from kilnrt.profiler.trace import Activity, own_times
from kilnrt.runtime.outline import Op, Place, Result


def test_overlapping_kernels_are_not_counted_twice():
    spans = {"first": (0, 10), "starts early": (4, 15), "inside": (11, 12), "after a gap": (20, 21)}
    times = own_times(Activity(name, *span, is_copy=False) for name, span in reversed(spans.items()))
    assert {a.name: time for a, time in times.items()} == {
        "first": 10,
        "starts early": 5,
        "inside": 0,
        "after a gap": 1,
    }


def test_fused_kernels_know_their_origins_and_costs():
    tokens, width, inner = 32, 64, 256
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": 2, "vocab_size": 50}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes), add_pooling_layer=False)
    graph = prepare(model.half().eval(), (torch.zeros(1, tokens).long(),), None, "cpu", Options(), Events()).graph
    (region,) = split(graph, "fused", Options()).regions
    lowering = Lowering(region, Gpu(90, 132, 232448))
    lowering.pack_constants(torch.device("cpu"))
    layout = lowering.assemble({family: family.tiles[0] for family in lowering.families})
    outline = Outline("fused", layout.outline, {})
    rows = rows_of([outline.part(launch.ops) for launch in layout.launches])

    assert sum(row.flops for row in rows) == 2 * tokens * width * (4 * width + 2 * inner + 2 * tokens)
    assert {origin for row in rows for origin in row.origins} >= {
        path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear | torch.nn.LayerNorm)
    }
    (up,) = (row for row in rows if row.module == "encoder.layer.0.intermediate.dense")
    assert up.name == "layer_norm+linear+gelu" and "encoder.layer.0.attention.output.LayerNorm" in up.origins
    assert up.bytes == pytest.approx(2 * (tokens * width + width * inner + tokens * inner), rel=0.02)


@pytest.mark.parametrize("engine", [0, 1], ids=["resnet", "ocr"])
def test_recorded_kernels_get_the_layers_that_tensorrt_timed_them_in(engine):
    lines = Path(__file__).with_name("engine_kernels.txt").read_text().split("\n\n")[engine].splitlines()
    recorded = [line.split("\t") for line in lines if not line.startswith("#")]
    layers = [layer(name, kind, tactic=tactic) for name, kind, tactic, *_ in recorded]
    launched = [Activity(name, 0, 1, name.startswith("Mem")) for line in recorded for name in line[3:]]
    parts = engine_parts(layers, launched, Outline("tensorrt", [], {}))
    assert len(parts) > 50 and [part.layer for part in parts] == [line[0] for line in recorded for _ in line[3:]]


def test_a_product_counts_once_however_many_layers_name_it():
    vector, at = (Result("float16", (8,)),), lambda module: (Place(module, op=module),)
    ops = [
        Op("x", "", "data", (), vector),
        Op("product", "linear", "compute", ("x",), vector, at("linear"), flops=128),
        Op("act", "relu", "compute", ("product",), vector, at("act")),
        Op("norm", "layer_norm", "compute", ("act",), vector, at("norm")),
    ]
    outline = Outline("tensorrt", ops, {})
    groups = {"product act": True, "act product": False, "product norm": False}
    rows = rows_of([outline.part(names.split(), multiplies=multiplies) for names, multiplies in groups.items()])
    assert [(row.name, row.module, row.flops) for row in rows] == [
        ("linear+relu", "linear", 128),
        ("(for linear)", "linear", 0),
        ("layer_norm", "norm", 0),
    ]
    assert rows[2].origins == ("linear", "norm")


def layer(name, kind, nodes="", tactic="", reads="", writes=""):
    tensors = {"Inputs": [{"Name": reads}], "Outputs": [{"Name": writes}]}
    return {"Name": name, "LayerType": kind, "TacticName": tactic, "Metadata": nodes} | (tensors if reads else {})


ENGINE = [
    layer("__myl_Move_myl0_0", "kgen", reads="x", writes="moved"),
    layer("a_myl0_1", "correlation", "<a>", reads="moved", writes="y"),
    layer("wait_myl0_2", "wait"),
    layer("b_myl0_3", "correlation", "<b>"),
    layer("__myl_Add_myl0_4", "kgen", "<b> [x]\x1f<c>"),
    layer("d_myl0_5", "gemm", "<d>", tactic="tile64"),
    layer("e_myl0_6", "gemm", "<e>", tactic="tile64"),
    layer("__myl_Add_myl0_7", "kgen", "<f>"),
]


@pytest.mark.parametrize(
    ("kernels", "wanted"),
    [
        ("__myl_Move_0x1 conv conv __myl_Add_0x2 tile64_kernel tile64_kernel __myl_Add_0x3", "a a b b+c d e f"),
        ("__myl_Move_0x1 Memset conv splitKreduce conv __myl_Add_0x2", "a a a a b b+c"),
        ("__myl_Move_0x1 conv conv conv __myl_Add_0x2", "a ? ? ? b+c"),
    ],
)
def test_an_engines_kernels_find_their_layers_or_none(kernels, wanted):
    layers = ENGINE if "tile64" in kernels else ENGINE[:5]
    outline = Outline("tensorrt", [Op(name, name, "compute", (), ()) for name in "abcdef"], {})
    parts = engine_parts(layers, [Activity(name, 0, 1, name == "Memset") for name in kernels.split()], outline)
    assert [part.name if part.ops else "?" for part in parts] == wanted.split()
    assert [part.only_helps for part in parts[:2]] == [True, False]
