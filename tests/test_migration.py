"""Keywords and flags of other tools, and things typed as people type them."""

import copy
import enum
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Function, assert_close, compile_on, mlp

import kilnrt
from kilnrt import Input, KilnError
from kilnrt.cli import flags
from kilnrt.core import counterparts
from kilnrt.core.options import Options
from kilnrt.core.spellings import byte_count, user_path

X = torch.ones(2, 16)
PrecisionMode = enum.Enum("PrecisionMode", ["FP16"])


def test_a_ported_call_is_told_of_all_its_keywords_at_once():
    with pytest.raises(KilnError, match=r"(?s)'ir'. Leave it out.*Use precision=.*TensorRTOptions\(workspace="):
        kilnrt.compile(mlp(), ir="dynamo", inputs=[X], enabled_precisions={torch.half}, workspace_size=1 << 30)
    with pytest.raises(KilnError, match=r"(?s)Use min_shape=.*Use opt_shape=.*as a dict"):
        Input(min_input_shape=(1, 3), optim_input_shape=(2, 3), name="x")


def test_the_page_lists_what_the_messages_know():
    listed = set(re.findall(r"\w+", (Path(__file__).parents[1] / "docs/migration.md").read_text()))
    tables = counterparts.COMPILE, counterparts.INPUT, flags.COUNTERPARTS, flags.RENAMED, flags.ALWAYS_SO
    assert {name for table in tables for names in table for name in names.split()} - listed == set()


@pytest.mark.parametrize(
    "given", ["FP16", " half", "float16", "torch.float16", torch.half, np.float16, np.dtype("f2"), PrecisionMode.FP16]
)
def test_the_spellings_of_a_precision(given):
    assert Options.parse(precision=given).precision == "fp16"
    assert kilnrt.explain(mlp().half(), [Input((2, 16), given)]).precision == "fp16"


@pytest.mark.parametrize(
    "given", ["2x16", "2X16", "2 \u00d7 16", "2,16", "[2, 16]", " (2, 16,) ", X.shape, np.array([2, 16])]
)
def test_the_spellings_of_a_shape(given):
    assert Input(given).shape == (2, 16)
    assert [dim.max for dim in Input(min_shape="1x16", max_shape=given).shape] == [2, 16]


def test_other_spellings():
    options = Options.parse(backends="PyTorch, TRT", torch_executed_ops={torch.relu}, time_budget=np.float32(2))
    assert (options.backends, options.torch_executed_ops, options.time_budget) == (("tensorrt", "eager"), ("relu",), 2)
    assert Input(example=X).shape == (2, 16) and Input("scalar").shape == ()
    assert kilnrt.TensorRTOptions(workspace="1.5 GiB").workspace == byte_count("1536", "", "m") == 3 << 29
    assert (user_path("~old.onnx"), user_path("~/x")) == (Path("~old.onnx"), Path.home() / "x")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kilnrt.compile(mlp(), (2, 16)), "A shape is given as kilnrt.Input"),
        (lambda: kilnrt.compile(mlp(), {"input": [2, 16]}), "A shape is given as kilnrt.Input"),
        (lambda: kilnrt.compile(mlp(), "2x16"), "A shape is given as kilnrt.Input"),
        (lambda: kilnrt.compile(mlp(), data=[(X, torch.ones(2))]), "such as its labels"),
        (lambda: kilnrt.compile(mlp(), X, kwargs=[X]), "takes a dict"),
        (lambda: kilnrt.compile(mlp(), X, repair="false"), "True or False"),
        (lambda: kilnrt.compile(mlp(), X, min_block_size=float("inf")), "finite"),
        (lambda: kilnrt.compile(mlp(), X, cache=""), "not a path"),
        (lambda: kilnrt.TensorRTOptions(workspace="lots"), "512M or 4G"),
        (lambda: Input("-1x16"), "kilnrt.Dim"),
        (lambda: Input((2, 16), values=3), "low < high"),
    ],
)
def test_a_slip_is_named(call, message):
    with pytest.raises(KilnError, match=message):
        call()


def test_a_compiled_part_goes_back_into_its_model(device):
    model = torch.nn.Sequential(mlp(), torch.nn.Softmax(1)).to(device)
    wanted, fast = model(X.to(device)), compile_on(device, model[0], X.to(device))
    model[0] = fast.as_module()
    assert_close(model.eval()(X.to(device)), wanted)
    with pytest.raises(KilnError, match=r"save\(\)"):
        copy.deepcopy(model)


def test_ranges_that_must_agree_need_no_shared_dim(device):
    """Each of the other tools gives one range for each input."""
    model = Function(lambda layer, x, mask: layer(x) * mask, layer=mlp()).to(device)
    rows = Input(min_shape=(1, 16), opt_shape=(4, 16), max_shape=(8, 16))
    fast = compile_on(device, model, [rows, rows])
    for x in (torch.randn(2, batch, 16, device=device) for batch in (1, 3, 8)):
        assert_close(fast(*x), model(*x))


def test_a_paddle_program_that_powershell_saved(tmp_path):
    paddle = pytest.importorskip("paddle")
    (layer := paddle.nn.Linear(16, 3)).eval()
    paddle.jit.save(layer, str(tmp_path / "inference"), [paddle.static.InputSpec([2, 16])])
    (tmp_path / "inference.json").write_text((tmp_path / "inference.json").read_text() + "\r\n", "utf-16")
    fast = kilnrt.compile(tmp_path, device="cpu")
    assert_close(fast(X.numpy()), layer(paddle.ones([2, 16])).numpy())
    assert "in Paddle" in fast.report.reference
