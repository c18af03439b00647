"""Ops against ONNX Runtime, in the settings that ONNX's node cases miss."""

import numpy as np
import pytest
import torch
from onnx_models import in_onnxruntime, ops_of, parse

import kilnrt
from kilnrt import Dim, Input

LARGEST = float(np.finfo(np.float32).max)
NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "back": -1, "most": 2**63 - 1}
CONSTANTS = {name: np.int64([number]) for name, number in NUMBERS.items()}


def assert_same(fast, model, *inputs):
    torch.testing.assert_close(fast(*inputs), in_onnxruntime(model, *inputs))


@pytest.mark.parametrize(
    ("opset", "kind", "use"),
    [
        (9, "float", f"Clip <min=0.0, max={LARGEST}> (x)"),
        (9, "float16", f"Clip <min={-LARGEST}, max=50.0> (x)"),
        (9, "float", f"Pad <pads=[0,0,1,0,0,0,0,1], value={-LARGEST}> (x)"),
        (10, "float", "Resize(x, scales)"),
        (18, "uint8", 'Resize <mode="linear"> (x, , scales)'),
        (18, "float", "Slice(x, one, most, three, most)"),
        (18, "float", "Slice(x, back, most, three, back)"),
    ],
)
def test_old_opsets_and_extreme_settings(opset, kind, use):
    model = parse(
        f"g ({kind}[1,1,7,6] x) => (y) {{ y = {use} }}", opset, scales=np.float32([1, 1, 0.6, 1.5]), **CONSTANTS
    )
    x = (torch.rand(1, 1, 7, 6) * 255).to(getattr(torch, kind))
    assert_same(kilnrt.compile(model, [x]), model, x)


@pytest.mark.parametrize(
    "use",
    [
        "y = BitwiseNot(n)",
        "c = Equal(n, three)  y = Where(c, one, n)",
        "r = Mod(n, two)  c = Equal(r, zero)  m = Where(c, zero, one)  p = Concat <axis=0> (zero, m)  y = Pad(x, p)",
    ],
)
def test_arithmetic_on_a_size_holds_over_its_range(use):
    model = parse(f"g (float[n] x) => (y) {{ n = Shape(x)  {use} }}", **CONSTANTS)
    fast = kilnrt.compile(model, [Input((Dim("n", min=1, opt=4, max=6),))])
    for size in range(1, 7):
        assert_same(fast, model, torch.randn(size))


def if_found(then):
    return f"""n = Shape <end=1> (kept)  any = Greater(n, zero)  y = If(any) <then_branch = a () => (p) {{ {then} }},
        else_branch = b () => (q) {{ q = ReduceSum(x, zero) }}>"""


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("y = ReduceMin(kept)", "amin"),
        ("y = DepthToSpace <blocksize=2> (kept)", "permute"),
        ("y = SpaceToDepth <blocksize=2> (kept)", "permute"),
        ("y = LRN <size=3> (kept)", "avg_pool2d"),
        (if_found("p = ReduceMax(kept, zero)"), "cond"),
        (if_found("t = Transpose <perm=[0,2,3,1]> (kept)  r = Reshape(t, open)  p = ReduceSum(r, zero)"), "cond"),
        (if_found("p, i = TopK <axis=0> (kept, one)"), "kilnrt.interpret"),
    ],
)
def test_a_model_may_find_nothing(use, expected):
    model = parse(
        f"g (float[6,4,2,2] x, bool[6] found) => (y) {{ kept = Compress <axis=0> (x, found)  {use} }}",
        open=np.int64([0, -1, 2, 2]),
        **CONSTANTS,
    )
    x = torch.randn(6, 4, 2, 2)
    fast = kilnrt.compile(model, [x, torch.arange(6) < 4])
    assert expected in ops_of(fast.report)
    for count in (3, 1, 0):
        assert_same(fast, model, x, torch.arange(6) < count)


def test_an_empty_sequence_ends_in_a_state_of_zeros():
    weights = {name: torch.randn(1, 8, 2).numpy() for name in "wr"}
    graph = """g (float[3,2,2] x, int32[2] n, float[1,2,2] s) => (y, h, c) {
        y, h, c = LSTM <hidden_size=2> (x, w, r, , n, s, s) }"""
    model, x, state = parse(graph, **weights), torch.randn(3, 2, 2), torch.randn(1, 2, 2)
    fast = kilnrt.compile(model, [x, torch.tensor([3, 2]).int(), state])
    assert_same(fast, model, x, torch.tensor([0, 2]).int(), state)
