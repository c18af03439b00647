"""An exported graph gives its module's answers only on the inputs that export assumed, so others are refused."""

import pytest
import torch
from support import assert_close
from torch import nn, ones
from torch.export import Dim as Exported

import kilnrt
from kilnrt import Dim, Input
from kilnrt.core.errors import InputError


class Scaling(nn.Module):
    def forward(self, x, k):
        return x * k


class Mean(nn.Module):
    def forward(self, x, y):
        return x.sum() / x.shape[0] + y.sum() / y.shape[0]


class Parity(nn.Module):
    def forward(self, x):
        return x * (2 if (x.shape[0] - 1) % 2 else 3)


@pytest.fixture(params=["program", "file"])
def compiled(request, tmp_path):
    def compiled(model, examples, dims, inputs, strict=False):
        source = torch.export.export(model, examples, dynamic_shapes=dims, strict=strict)
        if request.param == "file":
            torch.export.save(source, source := tmp_path / "model.pt2")
        return kilnrt.compile(source, inputs, device="cpu")

    return compiled


def test_a_python_argument_may_be_left_out_but_not_changed(compiled):
    x = torch.randn(3)
    for inputs in ((x,), {"x": x}, (x, 3)):
        assert_close(compiled(Scaling(), (x, 3), None, inputs)(x, 3), x * 3)
    for other in (5, x):
        with pytest.raises(InputError, match="exported with k=3"):
            compiled(Scaling(), (x, 3), None, (x, other))


N = Exported("n", min=3, max=8)


@pytest.mark.parametrize(
    ("dims", "inputs", "cause"),
    [
        (None, (ones(5), ones(4)), r"x.shape\[0\] == 4, which does not hold at these shapes"),
        (None, (ones(4), Input([Dim("b", opt=4, max=4)])), r"y.shape\[0\] == 4, which does not hold at b=1"),
        (None, (ones(4, 1), ones(4)), "a tensor of 1 axes as 'x'"),
        (([N], [N]), (ones(9), ones(9)), r"x.shape\[0\] <= 8"),
        (([N], [N]), (ones(2), ones(2)), r"x.shape\[0\] >= 3"),
        (([N], [N]), (ones(5), ones(6)), r"y.shape\[0\] == x.shape\[0\]"),
        (([N], [2 * N - 4]), (ones(5), ones(5)), r"y.shape\[0\] == "),
    ],
)
def test_other_sizes_are_refused(compiled, dims, inputs, cause):
    with pytest.raises(InputError, match=cause):
        compiled(Mean(), (ones(4), ones(4)), dims, inputs)


@pytest.mark.parametrize(
    "inputs", [None, [Input([Dim("a", min=3, opt=4, max=6)]), Input([Dim("b", min=2, opt=4, max=8)])]]
)
def test_sizes_that_export_tied_stay_tied_in_each_call(compiled, inputs):
    fast = compiled(Mean(), (ones(4), ones(4)), ([N], [2 * N - 4]), inputs)
    assert_close(fast(ones(5), ones(6)), Mean()(ones(5), ones(6)))
    with pytest.raises(InputError, match="takes another path"):
        fast(ones(5), ones(5))


@pytest.mark.parametrize("strict", [False, True])
def test_a_branch_on_a_size_holds_for_each_call(compiled, strict):
    fast = compiled(Parity(), (ones(4),), ([Exported.AUTO],), [Input([Dim("n", min=2, opt=4, max=8)])], strict)
    assert_close(fast(ones(6)), Parity()(ones(6)))
    with pytest.raises(InputError, match="takes another path"):
        fast(ones(5))
