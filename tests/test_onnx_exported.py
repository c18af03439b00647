"""PyTorch code that went through an ONNX file gets back the ops that it was written with."""

import io
import random

import onnx
import pytest
import torch
from onnx_models import ops_of
from support import Function, assert_close, compile_on
from torch import nn

import kilnrt
from kilnrt import Dim, Input

N = Dim("n", min=1, opt=4, max=9)


def exported(module, *inputs, **axes):
    """Through the tracing exporter, which wrote most of the files that exist."""
    names, file = [f"x{index}" for index in range(len(inputs))], io.BytesIO()
    torch.onnx.export(module.eval(), inputs, file, input_names=names, dynamic_axes=axes, dynamo=False, opset_version=17)
    return onnx.load_from_string(file.getvalue())


def assign(x):
    y = x * 2
    y[:, 1:5:2, 0] = x[:, :2, 1] + 1
    y[..., -1] = 7
    return y


def masked(x, mixes=False):
    y, inside = torch.zeros_like(x[..., 0]), x[..., 0].abs() < 1
    chosen = x[inside]
    place = (chosen[:, :1] * 1.4 + 1.5).long()  # Out of range in the rows that are left out.
    y[inside] = chosen.softmax(0 if mixes else 1).gather(1, place)[:, 0]
    return y


@pytest.mark.parametrize(
    ("function", "absent", "present"),
    [
        (assign, "index_put", "slice_scatter"),
        (masked, "nonzero", "where.self"),
        (lambda x: masked(x, True), "", "nonzero"),
    ],
)
def test_exported_assignments_need_no_indices(function, absent, present, device):
    model = exported(Function(function), torch.randn(4, 6, 3), x0={0: "n"})
    fast = compile_on(device, model, [Input((N, 6, 3))])
    assert absent not in ops_of(fast.report) and present in ops_of(fast.report)
    for x in (torch.randn(count, 6, 3) for count in (1, 3, 9)):
        assert_close(fast(x * 2), function(x * 2))


@pytest.mark.parametrize("seed", range(12))
def test_any_exported_assignment_writes_the_same_places(seed):
    pick = random.Random(seed).choice
    parts = [slice(None), slice(1, None), slice(None, 2), slice(0, None, 2), slice(-2, None), 0, -1]
    places = tuple(pick(parts) for _ in range(pick([1, 2, 3])))

    def write(x):
        y = x.clone()
        y[places] = x[places] * 3 + 1
        return y

    model = exported(Function(write), torch.randn(4, 5, 3), x0=pick([{}, {0: "n"}]))
    varies = not model.graph.input[0].type.tensor_type.shape.dim[0].dim_value
    fast = kilnrt.compile(model, [Input((Dim("n", min=3, max=9) if varies else 4, 5, 3))])
    x = torch.randn(7 if varies else 4, 5, 3)
    assert_close(fast(x), write(x))


def test_an_exported_network_gets_the_graph_of_the_module_itself():
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.Hardswish(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2.0)]
    layers += [nn.ConvTranspose2d(8, 4, 2, 2), nn.Flatten(), nn.Linear(1024, 8), nn.LayerNorm(8), nn.GELU()]
    module, inputs = nn.Sequential(*layers).eval(), [Input((N, 3, 8, 8))]
    model = exported(module, torch.randn(2, 3, 8, 8), x0={0: "n"})
    assert ops_of(kilnrt.compile(model, inputs).report) == ops_of(kilnrt.compile(module, inputs).report)
