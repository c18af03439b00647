"""The passes: what each leaves in the graph, and that the answers stay the same."""

import copy
import math
import random
import zipfile

import pytest
import torch
import torch.nn.functional as F
from support import Function, assert_close, compile_on, mlp, relative_error, trained_like
from torch import nn

import kilnrt
from kilnrt.compiled.compiling import prepare, resolve_precision
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.ir.nodes import is_computed, is_weight, op_name, value
from kilnrt.ir.origins import origins


def optimised(model, *inputs, **options):
    """The graph after the passes, once its program is seen to match the model."""
    fast = compile_on("cpu", model, inputs, **options)
    assert_close(fast(*inputs), model(*inputs), 2e-2 if "precision" in options else 1e-4)
    return prepare(model, inputs, None, "cpu", Options.parse(**options), Events()).graph


def ops(graph):
    return [op_name(node).split(".")[1] for node in graph.fx.nodes if is_computed(node)]


def weights(graph):
    return [str(node.target) for node in graph.fx.nodes if is_weight(node)]


def test_constants_fold_into_one_weight_with_a_recipe():
    model = Function(lambda a, b, x: x * (a.exp() + b * torch.arange(4)), a=torch.randn(4), b=torch.randn(4))
    graph = optimised(model, torch.randn(2, 4))
    (weight,) = weights(graph)
    assert ops(graph) == ["mul"] and graph.weights.sources(weight) == ["a", "b"]
    model.a.zero_()  # A recipe run on changed sources gives the changed weight.
    assert_close(graph.weights.evaluate(weight), 1 + model.b * torch.arange(4))


def test_a_large_expansion_is_not_folded():
    graph = optimised(Function(lambda row, x: row.expand(4096, 512) + x, row=torch.randn(512)), torch.randn(1))
    assert ops(graph) == ["expand", "add"]


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6), (2, 4, 5, 5)),
        (nn.Conv1d(4, 6, 3, bias=False), nn.BatchNorm1d(6, affine=False), (2, 4, 5)),
        (nn.ConvTranspose2d(4, 6, 3), nn.BatchNorm2d(6), (2, 4, 5, 5)),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (2, 4)),
    ],
)
def test_batch_norm_folds_and_keeps_both_origins(layer, norm, shape):
    graph = optimised(trained_like(nn.Sequential(layer, norm, nn.ReLU(inplace=True))), torch.randn(shape))
    assert len(ops(graph)) == 2
    assert {origin.module for origin in origins(graph.calls()[0])} == {"0", "1"}


def test_batch_norm_does_not_fold_into_a_result_that_is_used_elsewhere():
    model = Function(lambda conv, norm, x: norm(y := conv(x)) + y, conv=nn.Conv2d(4, 4, 1), norm=nn.BatchNorm2d(4))
    assert ops(optimised(trained_like(model), torch.randn(2, 4, 3, 3))) == ["convolution", "mul", "add", "add"]


def test_sibling_projections_merge():
    layers = {"q": nn.Linear(16, 8), "k": nn.Linear(16, 24, bias=False), "v": nn.Linear(16, 8)}
    graph = optimised(Function(lambda q, k, v, x: (q(x), k(x).relu(), v(x)), **layers), torch.randn(2, 3, 16))
    assert ops(graph).count("linear") == 1
    assert graph.weights.sources(weights(graph)[0]) == ["q.weight", "k.weight", "v.weight"]


def test_dead_weights_are_not_saved(tmp_path):
    model = Function(lambda used, dead, x: (dead(x), used(x))[1], used=mlp(), dead=nn.Linear(16, 4096))
    compile_on("cpu", model, (torch.ones(1, 16),)).save(tmp_path / "model.kiln")
    members = zipfile.ZipFile(tmp_path / "model.kiln").infolist()
    assert 0 < sum(member.file_size for member in members if member.filename.startswith("weights")) < 6000


def test_spelled_out_ops_are_raised():
    def function(gain, x):
        x = 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        x = x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))
        x = x * x.sigmoid()
        return gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    graph = optimised(Function(function, gain=torch.randn(8)), torch.randn(2, 8))
    assert ops(graph) == ["gelu", "gelu", "silu", "rms_norm"]


@pytest.mark.parametrize(("diagonal", "causal", "dropped"), [(9, False, True), (0, True, True), (1, False, False)])
def test_a_constant_mask_is_simplified(diagonal, causal, dropped):
    def function(x):
        return F.scaled_dot_product_attention(x, x, x, torch.ones(6, 6, dtype=torch.bool).tril(diagonal))

    (node,) = optimised(Function(function), torch.randn(1, 2, 6, 8)).calls()
    assert (node.args[3] is None, node.args[5]) == (dropped, causal)


@pytest.mark.parametrize("seed", range(8))
def test_random_chains_of_views_keep_their_values(seed):
    views = [
        lambda x: x.transpose(0, -1), lambda x: x.flatten(1) if x.ndim > 1 else x, lambda x: x.unsqueeze(1),
        lambda x: x[..., ::2], lambda x: x[:, -1] if x.ndim > 1 else x, lambda x: x.chunk(2, -1)[-1],
        lambda x: x.expand(2, *x.shape), lambda x: x.contiguous().view(-1, 1), lambda x: x.unbind(-1)[0][None],
    ]  # fmt: skip
    chain = random.Random(seed).choices(views, k=6)
    x = torch.randn(4, 6, 10)
    model = nn.Sequential(*map(Function, chain))
    assert compile_on("cpu", model, (x,))(x).equal(model(x))


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp16", torch.half), ("BF16", torch.bfloat16), (torch.half, torch.half)]
)
def test_a_precision_halves_the_weights_and_keeps_the_types_at_the_border(precision, dtype):
    graph = optimised(mlp(), torch.randn(2, 16), precision=precision)
    assert {graph.weights.evaluate(name).dtype for name in weights(graph)} == {dtype}
    assert [value(node).dtype for node in graph.calls()] == [dtype] * 4 + [torch.float32]


def test_a_weight_expanded_to_a_dynamic_batch_does_not_widen_what_follows():
    model = Function(
        lambda m, token, x: torch.cat([token.expand(x.shape[0], 8), m(x)], 1), m=mlp(), token=torch.randn(8)
    )
    inputs = [kilnrt.Input((kilnrt.Dim("batch", max=4), 16))]
    graph = prepare(model, inputs, None, "cpu", Options(precision="fp16"), Events()).graph
    assert value(graph.calls(torch.ops.aten.cat.default)[0]).dtype == torch.half


def test_fp32_widens_a_half_model():
    graph = optimised(mlp().half(), torch.randn(2, 16).half(), precision="fp32")
    assert [value(node).dtype for node in graph.calls()] == [torch.float32] * 4 + [torch.half]


def test_fp32_ops_names_ops_or_modules():
    for name, wide in (("2", [False, True]), ("linear", [True, True])):
        graph = optimised(mlp(), torch.randn(2, 16), precision="fp16", fp32_ops=[name])
        assert [value(node).dtype == torch.float32 for node in graph.calls(torch.ops.aten.linear.default)] == wide


@pytest.mark.parametrize("backend", ["tensorrt", "fused"])
def test_a_spelled_out_layer_norm_does_not_overflow(device, backend):
    def function(first, second, x):
        centred = (y := first(x)) - y.mean(-1, keepdim=True)
        return second(centred / ((centred * centred).mean(-1, keepdim=True) + 1e-5).sqrt())

    model = Function(function, first=nn.Linear(768, 768), second=nn.Linear(768, 8)).to(device)
    x = torch.rand(4, 768, device=device) * 700 + 300
    assert relative_error(copy.deepcopy(model).half()(x.half()), model(x)) > 0.5
    assert relative_error(compile_on(device, model, (x,), precision="fp16", backends=backend)(x), model(x)) < 5e-3


def test_masks_that_exceed_fp16_keep_their_meaning(device):
    def function(m, x, mask):
        y, additive = m(x), (1.0 - mask) * torch.finfo(torch.float32).min
        filled = (y @ y.mT).masked_fill(mask == 0, -1e9).softmax(-1)
        return filled, (y @ y.mT + additive).softmax(-1), F.scaled_dot_product_attention(y, y, y, additive)

    model, x = Function(function, m=mlp()).to(device), torch.randn(2, 1, 8, 16, device=device)
    mask = (torch.arange(8, device=device) < 5).float().expand(2, 1, 1, 8)
    assert_close(compile_on(device, model, (x, mask), precision="fp16")(x, mask), model(x, mask), 5e-3)


def test_a_precision_that_the_gpu_lacks_falls_back_with_a_note():
    assert resolve_precision("bf16", (8, 0)) == ("bf16", [])
    precision, (note,) = resolve_precision("bf16", (7, 5))
    assert precision == "fp32" and "no BF16" in note


def test_a_model_that_fp16_cannot_hold_is_an_error_with_advice():
    model = Function(lambda m, x: m(x * 1e6), m=mlp())
    with pytest.raises(kilnrt.KilnError, match="fp32_ops"):
        compile_on("cpu", model, (torch.randn(2, 16),), precision="fp16")


def test_a_returned_probability_does_not_underflow():
    model, x = Function(lambda layer, x: (layer(x) - 20).sigmoid(), layer=nn.Linear(8, 8)), torch.randn(4, 8)
    assert relative_error(compile_on("cpu", model, (x,), precision="fp16")(x), model(x)) < 1e-2
