"""A sigmoid that finds nothing is judged by its logits, and a wrong one is still refused."""

import downloads
import pytest
import torch
from faulty import Faulty, install
from support import Function, compile_on

import kilnrt


def detector(bias):
    return Function(lambda x: (x * 3 + bias).sigmoid().flatten())


def compile_spoiled(monkeypatch, bias, op, spoil):
    install(monkeypatch, inductor=Faulty(lambda node, _: spoil if node.target is op else None))
    return compile_on("cpu", detector(bias), [kilnrt.Input((64, 64))], backends=["inductor"], cache=False)


def test_logits_within_the_floor_pass_before_and_after_saving(monkeypatch, tmp_path):
    fast = compile_spoiled(monkeypatch, -40, torch.ops.aten.add.Tensor, lambda logits: logits + 2e-3)
    assert all(1e-5 < check.error < check.tolerance == 1e-4 for check in fast.report.checks)
    fast.save(tmp_path / "m.kiln")
    assert kilnrt.compare(detector(-40), kilnrt.load(tmp_path / "m.kiln"), (torch.randn(64, 64),)).matches


@pytest.mark.parametrize(
    ("bias", "op", "spoil"),
    [
        (0, "add.Tensor", lambda logits: logits + 2e-3),
        (-40, "add.Tensor", lambda logits: logits + 2e-2),
        (-40, "sigmoid.default", torch.zeros_like),
        (-40, "sigmoid.default", lambda p: p.where(p < p.max(), torch.nan)),
        (-40, "sigmoid.default", lambda p: p.where(p < p.max(), 0.5)),
    ],
    ids=["finds something", "over the floor", "zeros", "one NaN", "one false detection"],
)
def test_a_wrong_sigmoid_is_refused(monkeypatch, bias, op, spoil):
    packet, overload = op.split(".")
    with pytest.raises(kilnrt.KilnError, match="is off by"):
        compile_spoiled(monkeypatch, bias, getattr(getattr(torch.ops.aten, packet), overload), spoil)


@pytest.mark.pretrained
def test_the_ocr_detector_passes_in_half_precision(device):
    """On this noise, rounding its weights alone puts its probabilities 10% off."""
    fast = compile_on(device, downloads.pp_ocr("det", "onnx"), [kilnrt.Input((1, 3, 128, 256))], precision="fp16")
    assert fast.report.precision == "fp16" and max(check.tolerance for check in fast.report.checks) == 5e-3
