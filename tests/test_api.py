"""Mistakes in a call, and what the user is told."""

import functools

import numpy as np
import pytest
import torch
from support import Function, compile_on, mlp
from torch import nn

import kilnrt
from kilnrt import Dim, Input, KilnError

X = torch.ones(2, 16)


def branches_on_data(x):
    if x.sum() > 0:
        return x
    return -x


def leaves_pytorch(x):
    return torch.from_numpy(np.sort(x.numpy()))


@pytest.mark.parametrize(
    ("function", "line", "advice"),
    [(branches_on_data, r"if x.sum\(\) > 0", "torch.cond"), (leaves_pytorch, "np.sort", "custom_op")],
)
def test_a_failed_capture_names_the_line_and_what_to_try(function, line, advice, capfd):
    with pytest.raises(KilnError, match=rf"(?s)at \S*test_api.py:\d+\n.*{line}.*{advice}"):
        kilnrt.compile(Function(function), (X,))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kilnrt.compile(mlp(), (X,), precison="fp16"), "Did you mean 'precision'"),
        (lambda: kilnrt.compile(mlp(), (X,), backends=["tvm"]), "backends takes"),
        (lambda: kilnrt.compile(mlp(), (X,), min_block_size=-1), "from 0 up"),
        (lambda: kilnrt.compile(mlp(), (X,), tensorrt={"workspace": 1}), "TensorRTOptions"),
        (lambda: kilnrt.compile(mlp(), (X, X)), r"takes \(input\)"),
        (lambda: kilnrt.compile(mlp(), [object()]), "input is a object"),
        (lambda: kilnrt.compile(mlp().state_dict(), (X,)), "must be an nn.Module"),
        (lambda: kilnrt.compile(mlp().to("meta"), (X,)), "is on meta"),
        (lambda: kilnrt.compile(mlp(), [Input((Dim("n", min=3, max=4), 16), example=X)]), "does not fit its own Input"),
        (lambda: kilnrt.compile(Function(torch.add), [Input([Dim("n", max=4)]), Input([Dim("n", max=5)])]), "Two Dims"),
        (lambda: kilnrt.compile(Function(lambda x: (x - 9).log()), [Input([4])]), r"only NaN.*values="),
        (lambda: kilnrt.build_engine(Function(lambda x: x.add_(1)), (X,)), "writes to 'arg0'"),
        (lambda: kilnrt.TensorRTOptions(optimization_level=6), "0 to 5"),
        (lambda: kilnrt.compile(torch.jit.script(mlp()), (X,)), "TorchScript cannot"),
        (lambda: kilnrt.compile(mlp(), (X.to_sparse(),)), "sparse or nested"),
        (lambda: kilnrt.compile(mlp(), (X,), on_event=3), "on_event takes"),
        (lambda: Dim("n", min=4, max=2), "min <= opt <= max"),
        (lambda: Input((-1, 3)), "Use kilnrt.Dim"),
        (lambda: Input(min_shape=(1,), max_shape=(2, 2)), "differ in rank"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(KilnError, match=message):
        call()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_that_differs_from_its_own_capture_gets_advice():
    inputs = {"src": torch.randn(2, 6, 16), "src_key_padding_mask": torch.arange(6) >= torch.tensor([[6], [4]])}
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    with pytest.raises(KilnError, match="enable_nested_tensor=False"):
        compile_on("cpu", nn.TransformerEncoder(layer, 2).eval(), inputs)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    torch.testing.assert_close(compile_on("cpu", nn.DataParallel(model), inputs)(**inputs), model(**inputs))


def test_deep_nesting_is_refused():
    nested = []
    nested.append(nested)
    with pytest.raises(KilnError, match="limit of 32 levels"):
        kilnrt.compile(mlp(), (nested,))


def test_a_buffer_that_grows_is_an_error():
    class Growing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(1, 16))

        def forward(self, x):
            self.seen = torch.cat([self.seen, x])
            return self.seen.sum()

    with pytest.raises(KilnError, match="buffer 'seen' another shape"):
        kilnrt.compile(Growing(), (X,))


def test_synthetic_inputs_exercise_the_model():
    model = Function(lambda table, ids, mask: table(ids.view(-1)).sum() * mask, table=nn.Embedding(50, 4))
    ids, mask = compile_on("cpu", model, [Input((8, 64), "int64"), Input((8, 64), bool)]).synthetic_inputs(())
    assert (ids.min(), ids.max()) == (0, 49)
    assert mask[:, 0].all() and len(mask.sum(1).unique()) > 2


def test_a_layers_name_stays_text_in_a_report():
    model = nn.Sequential()
    model.add_module("red\x1b[31m", nn.ReLU())
    assert "red\\x1b[31m" in str(kilnrt.explain(model, (X,)))


@pytest.mark.gpu
def test_the_runtime_cache_is_written_and_read_again(tmp_path):
    options = kilnrt.TensorRTOptions(timing_cache=tmp_path / "kernels.cache", workspace=1 << 28, fp32_accumulation=True)
    model, x = mlp().cuda().half(), X.cuda().half()
    first, second = (compile_on("cuda", model, (x,), tensorrt=options)(x) for _ in range(2))
    assert first.equal(second) and (tmp_path / "kernels.cache").stat().st_size > 1000


class Lazy(nn.Module):
    """It fills an attribute, a buffer and a dict at its first call."""

    def __init__(self):
        super().__init__()
        self.tables = {}

    def forward(self, x):
        if not hasattr(self, "ramp"):
            self.ramp = torch.arange(16.0)
            self.register_buffer("ones", torch.ones(16), persistent=False)
        return x * self.ramp + self.ones + self.tables.setdefault("twos", torch.full([16], 2.0))


def test_a_model_that_fills_its_own_caches_is_left_as_it_was():
    model = nn.Sequential(Lazy())
    fast = compile_on("cpu", model, (X,))
    assert not (hasattr(model[0], "ramp") or list(model.buffers()) or model[0].tables)
    assert fast(X).equal(model(X))


def test_a_cache_outside_of_the_model_must_be_filled_first():
    ramp = functools.cache(torch.arange)
    model = Function(lambda x: x + ramp(16))
    with pytest.raises(KilnError, match="call the model once before compiling"):
        compile_on("cpu", model, (X,))
    ramp.cache_clear()
    assert model(X).equal(compile_on("cpu", model, (X,))(X))


def test_a_size_that_the_code_fixes_is_refused_though_the_ends_of_its_range_agree():
    model = Function(lambda x: x * {5: 2}.get(int(x.shape[0]), 1))
    with pytest.raises(KilnError, match=r"holds only where \(n == 3\)"):
        compile_on("cpu", model, [Input([Dim("n", opt=3, max=8)])])


def test_an_autocast_around_compile_is_named():
    with torch.autocast("cpu"), pytest.raises(KilnError, match=r"torch\.autocast"):
        compile_on("cpu", mlp(), (X,))
