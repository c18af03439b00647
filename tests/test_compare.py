"""`kilnrt.compare` and its command."""

import copy
import json
import shlex

import numpy as np
import pytest
import torch
from faulty import Faulty, install
from support import Function, mlp, trained_like
from test_cli import kilnrt as command  # noqa: F401
from torch import nn

import kilnrt
from kilnrt import Dim, Input, KilnError
from kilnrt.api import compare
from kilnrt.ir.nodes import aten


def network():
    torch.manual_seed(0)
    stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    parts = {"stem": stem, "encoder": encoder, "middle": nn.Softplus(), "head": mlp()}
    return trained_like(Function(lambda a, b, c, d, x: d(c(b(a(x)[:, None]))), **parts))


def wrong_on_large_values(node, _):
    """No synthetic input shows this, so such a program passes its checks."""
    return (lambda y: y.clamp(max=50)) if node.target is aten.softplus.default else None


def test_a_right_program_matches_in_every_layer(device):
    model = network().to(device)
    fast = kilnrt.compile(model, [Input((Dim("batch", max=8), 3, 4, 4))], device=device, backends="tensorrt")
    found = compare(model, fast)
    assert found.matches and found.first is None and "The results match" in str(found)
    assert {"stem.2", "middle", "head.2"} <= {layer.name.split()[0] for layer in found.layers}


def test_other_weights_are_traced_to_their_layer(tmp_path):
    model, x = network(), torch.randn(2, 3, 4, 4)
    kilnrt.compile(model, (x,), device="cpu", precision="fp16").save(tmp_path / "model.kiln")
    changed = copy.deepcopy(model)
    changed.encoder.linear2.weight.mul_(2)
    found = compare(changed, kilnrt.load(tmp_path / "model.kiln", device="cpu"), (x,), minimal=tmp_path / "small.pt2")
    assert not found.matches and found.layers[found.first].name.startswith("encoder.linear2")
    assert "other weights" in found.notes[0] and not (tmp_path / "small.pt2").exists()


def test_a_result_of_another_shape_is_not_blamed_on_a_fusion():
    fast = kilnrt.compile(nn.Linear(4, 3), (torch.ones(2, 4),), device="cpu")
    found = compare(nn.Linear(4, 5), fast)
    assert not found.matches and found.notes == ["The compiled model's result is float32[2, 3], not float32[2, 5]."]


def wide():
    torch.manual_seed(0)
    return nn.Sequential(mlp(), mlp(), nn.Softplus(), mlp()).eval()


def test_a_back_ends_fault_becomes_a_minimal_model_that_fails(command, monkeypatch):  # noqa: F811
    install(monkeypatch, inductor=Faulty(wrong_on_large_values))
    kilnrt.compile(wide(), (torch.ones(4, 16),), device="cpu", backends="inductor").save("model.kiln")
    arguments = "compare", "test_compare:wide", "model.kiln", "--device", "cpu"
    assert command(*arguments)[0] == 0
    np.save("x.npy", np.random.RandomState(0).randn(4, 16).astype("float32") * 1e4)
    status, out, _ = command(*arguments, "-i", "x.npy", "--minimal", "small one.pt2", "--json")
    found = json.loads(out)
    assert status == 1 and found["layers"][found["first"]]["op"] == "aten.softplus.default"
    sentence, _, again = found["notes"][0].partition(": kilnrt ")
    assert sentence.startswith("Wrote 1 op")
    status, _, err = command(*shlex.split(again), "--device", "cpu", "-o", "small.kiln")
    assert status == 1 and "is off by" in err
    assert "exists" in command(*arguments, "--minimal", "small one.pt2")[2]


def test_another_model_or_shapes_in_place_of_data():
    fast = kilnrt.compile(mlp(), (torch.ones(4, 16),), device="cpu")
    with pytest.raises(KilnError, match="other results"):
        compare(Function(lambda x: (x + 1, x + 2)), fast)
    with pytest.raises(KilnError, match="needs a tensor"):
        compare(mlp(), fast, [Input((4, 16))])
