"""ONNX models as users give them: sizes that vary, functions, control flow, and ops that kilnrt lacks."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx_cases import without_runtime
from onnx_models import in_onnxruntime, ops_of, parse
from support import assert_close, backends_of, compile_on, python, relative_error

import kilnrt
from kilnrt import Dim, Input
from kilnrt.frontends import source
from kilnrt.frontends.capture import capture
from kilnrt.frontends.onnx import OPS

N = Dim("n", min=1, opt=4, max=9)


def randn(*shape):
    return torch.randn(shape).numpy()


def agrees(fast, model, *calls, tolerance=1e-4):
    for inputs in calls:
        assert_close(fast(*inputs), in_onnxruntime(model, *inputs), tolerance)


def rows(*widths):
    return [[torch.randn(count, *widths)] for count in (1, 3, 9)]


@pytest.fixture
def own_table(monkeypatch):
    monkeypatch.setattr(OPS, "ops", dict(OPS.ops))


def test_a_file_with_fixed_shapes_needs_no_inputs_and_keeps_its_names(tmp_path, device):
    model = parse('g (float[2,3] "in.1") => (y, z) { y = Gemm <transB=1> ("in.1", w) z = Relu(y) }', w=randn(4, 3))
    onnx.save(model, tmp_path / "Model.ONNX", format="protobuf")
    fast, x = compile_on(device, tmp_path / "Model.ONNX", None), randn(2, 3)
    assert fast.signature.result_names == ("y", "z") and "ONNX Runtime" in fast.report.reference
    assert isinstance(fast(x)[0], np.ndarray)
    assert_close(fast(**{"in.1": torch.from_numpy(x)}), in_onnxruntime(model, torch.from_numpy(x)))


def test_weights_and_nodes_keep_the_files_names():
    model = parse('g (float[2,3] x) => (y) { ["/fc/MatMul"] y = MatMul(x, "fc.w") }', **{"fc.w": randn(3, 4)})
    graph = capture(source.read(model, None, None))
    assert [key for name in graph.weights.nodes for key in graph.weights.sources(name)] == ["fc.w"]
    assert [(o.op, o.module) for node in graph.calls() for o in node.meta["origins"]] == [("MatMul", "/fc/MatMul")]


@pytest.mark.parametrize("write", [{"dim_value": -1}, {"dim_param": "?"}, {"dim_param": "batch"}, {}])
def test_a_size_that_varies_may_be_written_in_any_way(write):
    model = parse("g (float[1,3] x) => (y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].CopyFrom(onnx.TensorShapeProto.Dimension(**write))
    with pytest.raises(kilnrt.KilnError, match="does not fix the shape of 'x'"):
        kilnrt.compile(model)
    x = torch.randn(7, 3)
    assert_close(kilnrt.compile(model, [Input((N, 3))])(x), x.relu())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([torch.zeros(2, 4)], r"declares 'x' \(float32\[n, 3\]\), but it is given as float32\[2, 4\]"),
        ([torch.zeros(2, 3).double()], "given as float64"),
        ({"z": torch.zeros(2, 3)}, "has no input 'z'. It takes 'x'"),
        ([torch.zeros(2, 3)] * 2, "2 inputs are too many"),
        (["text"], "must be a tensor"),
    ],
)
def test_inputs_must_fit_the_file(inputs, message):
    with pytest.raises(kilnrt.KilnError, match=message):
        kilnrt.compile(parse("g (float[n,3] x) => (y) { y = Relu(x) }"), inputs)


def test_ranges_without_names_take_the_files():
    model = parse("g (float[batch,3] a, float[batch,side,side] b) => (y, z) { y = Relu(a)  z = Relu(b) }")
    inputs = [Input(min_shape=(1, 3), max_shape=(4, 3)), Input(min_shape=(1, 2, 2), max_shape=(4, 8, 8))]
    assert [dim.name for dim in kilnrt.compile(model, inputs).signature.dims] == ["batch", "b[1]", "b[2]"]


@pytest.mark.parametrize(
    "count",
    [
        "less = Sub(n, five)  half = Div(less, two)  c = Add(half, five)",
        "minus = Neg(two)  half = Div(n, minus)  c = Add(half, five)",
        "few = Less(n, five)  c = Where(few, five, n)",
        "less = Sub(n, five)  rest = Mod(less, two)  c = Max(rest, less)",
    ],
)
def test_sizes_are_computed_by_onnxs_rules(count):
    model = parse(f"""g (float[n] x) => (y) <int64[1] two={{2}}, int64[1] five={{5}}> {{
        n = Shape(x)  {count}  y = ConstantOfShape(c) }}""")
    agrees(kilnrt.compile(model, [Input((N,))]), model, *([torch.zeros(size)] for size in range(1, 10)))


def test_the_evaluator_is_the_reference_where_onnx_runtime_loads_but_fails():
    """It does not broadcast these tables over the batch, though PyTorch's exporter writes them so."""
    graph = "g (float[2,1,3,4] x) => (y) { y = RotaryEmbedding(x, cos, sin) }"
    fast = kilnrt.compile(parse(graph, 23, cos=np.ones((1, 3, 2), "f"), sin=np.zeros((1, 3, 2), "f")))
    assert "kilnrt's evaluator" in fast.report.reference and "RotaryEmbedding" in fast.report.reference
    assert_close(fast(x := torch.randn(2, 1, 3, 4)), x)


def test_shape_arithmetic_leaves_nothing_in_the_graph(device):
    model = parse("""g (float[n,6] x) => (y)
        <int64[1] zero={0}, int64[1] one={1}, int64[1] rest={-1}, float half={0.5}> {
        shape = Shape(x)  n = Gather(shape, zero)  wide = Cast <to=1> (n)  part = Mul(wide, half)  up = Ceil(part)
        count = Cast <to=7> (up)  top = Slice(x, zero, count, zero)
        open = Concat <axis=0> (rest, one)  is_open = Equal(open, rest)  both = Concat <axis=0> (count, one)
        wanted = Where(is_open, both, open)  grown = Expand(top, wanted)  y = Sigmoid(grown) }""")
    fast = compile_on(device, model, [Input((N, 6))], require_full_compilation=True)
    assert ops_of(fast.report) == {"slice.Tensor", "sigmoid"}
    agrees(fast, model, *rows(6))
    assert backends_of(kilnrt.explain(model, [Input((N, 6))], min_block_size=1)) == ["tensorrt"]


@pytest.mark.parametrize("scale", [0.3, 0.7, 1.5, 1 / 3])
@pytest.mark.parametrize("rounding", ["Floor", "Ceil"])
def test_a_scaled_size_is_rounded_as_in_fp32(scale, rounding):
    model = parse(
        f"""g (float[n] x) => (y) {{ n = Shape(x)  wide = Cast <to=1> (n)  scaled = Mul(wide, scale)
        whole = {rounding}(scaled)  count = Cast <to=7> (whole)  y = ConstantOfShape(count) }}""",
        scale=np.float32(scale),
    )
    fast = kilnrt.compile(model, [Input((Dim("n", min=20, max=200),))])
    for size in range(20, 201):
        found = np.float32(size) * np.float32(scale)
        assert len(fast(torch.zeros(size))) == getattr(np, rounding.lower())(found), size


RESIZE = 'g (float[1,2,4,4] x, int64[4] sizes) => (y) { y = Resize <mode="linear"> (x, , , sizes) }'


def test_an_input_that_holds_a_shape_takes_a_range(device, tmp_path):
    model, x = parse(RESIZE), torch.randn(1, 2, 4, 4)
    inputs = {"sizes": Input(holds=(1, 2, Dim("h", min=2, max=16), Dim("w", min=2, max=16)))}
    compile_on(device, model, inputs, require_full_compilation=True).save(tmp_path / "m.kiln")
    fast = kilnrt.load(tmp_path / "m.kiln", device=device)
    agrees(fast, model, *([x, torch.tensor([1, 2, h, w])] for h, w in ((2, 16), (7, 5), (5, 7), (2, 16))))
    with pytest.raises(kilnrt.KilnError, match=r"holds \[1, 2, 17, 5\], but must hold \[1, 2, h=2..16, w=2..16\]"):
        fast(x, torch.tensor([1, 2, 17, 5]))


def test_an_example_fixes_the_shape_that_an_input_holds():
    model, x = parse(RESIZE), torch.randn(1, 2, 4, 4)
    with pytest.raises(kilnrt.KilnError, match="'sizes' holds a shape"):
        kilnrt.compile(model)
    fast = kilnrt.compile(model, {"sizes": [1, 2, 6, 6]})
    agrees(fast, model, [x, torch.tensor([1, 2, 6, 6])])
    with pytest.raises(kilnrt.KilnError, match=r"Input\(holds="):
        fast(x, torch.tensor([1, 2, 8, 8]))


def test_local_functions_nest_and_pass_attributes_on():
    functions = """
        <domain: "own", opset_import: ["": 18]> Leak <slope: float = 0.5> (a) => (b) {
            b = LeakyRelu <alpha: float = @slope> (a) }
        <domain: "own", opset_import: ["": 18, "own": 1]> Twice <by> (a) => (b) {
            y = own.Leak <slope: float = @by> (a)  b = own.Leak(y) }"""
    graph = "g (float[n,3] x) => (y) { a = own.Twice <by=0.1> (x)  y = own.Twice <by=0.2> (a) }"
    model, x = parse(graph + functions, domains=', "own": 1'), torch.randn(5, 3)
    assert_close(kilnrt.compile(without_runtime(model), [Input((N, 3))])(x), torch.where(x < 0, x * 0.005, x))


def test_unsorted_nodes_and_weights_listed_as_inputs_are_read():
    model = parse("g (float[2,3] x, float[3] w) => (y) { y = Relu(a)  a = Add(x, w) }", w=randn(3))
    agrees(kilnrt.compile(model), model, [torch.randn(2, 3)])


BRANCH = """g (float[n,3] x) => (y) <float zero={{0}}, int64[1] three={{3}}> {{ {condition}
    y = If(c) <then_branch = a () => (p) {{ p = Mul(x, w) }}, else_branch = b () => (q) {{ {otherwise} }}> }}"""
ON_DATA = "s = ReduceSum <keepdims=0> (x)  c = Greater(s, zero)"
LOOP = """g (float[n,3] x) => ({outputs})
    <float limit={{40}}, float one={{1}}, int64 most={{{most}}}, bool on={{1}}> {{
    {outputs} = Loop(most, on, x) <body = b (int64 i, bool go, float[?,?] v) => (again, next {scanned}) {{
        size = Abs(v)  more = Add(size, w)  next = Add(more, one)  top = ReduceMax <keepdims=0> (next)
        {again} }}> }}"""
UNTIL = "again = Less(top, limit)"
FLOWS = {
    "known branch": (
        BRANCH.format(condition="s = Shape <start=1> (x)  c = Equal(s, three)", otherwise="q = Neg(x)"),
        "mul.Tensor",
    ),
    "branch on data": (BRANCH.format(condition=ON_DATA, otherwise="q = Identity(x)"), "cond"),
    "branch on a size": (
        BRANCH.format(condition="s = Shape <end=1> (x)  c = Greater(s, three)", otherwise="q = Neg(x)"),
        "cond",
    ),
    "branches of two shapes": (BRANCH.format(condition=ON_DATA, otherwise="q = Concat <axis=0> (x, x)"), None),
    "counted loop": (LOOP.format(outputs="y, z", most=3, scanned=", top", again="again = Identity(go)"), "amax"),
    "loop on data": (LOOP.format(outputs="y", most=99, scanned="", again=UNTIL), "while_loop"),
    "loop that collects": (LOOP.format(outputs="y, z", most=99, scanned=", top", again=UNTIL), "kilnrt.interpret"),
    "scan of any length": (
        """g (float[n,3] x) => (y, z) { y, z = Scan(w, x) <num_scan_inputs=1, scan_input_directions=[1],
        body = b (float[3] sum, float[3] row) => (next, out) { next = Add(sum, row)  out = Tanh(next) }> }""",
        "kilnrt.interpret",
    ),
}


@pytest.mark.parametrize("name", FLOWS)
def test_control_flow_is_folded_traced_or_interpreted(name, device, tmp_path):
    text, expected = FLOWS[name]
    model = parse(text, w=np.float32([1, 2, 3]))
    fast = compile_on(device, model, [Input((N, 3))])
    kinds = {"cond", "while_loop", "kilnrt.interpret"}
    assert expected is None or ops_of(fast.report) & (kinds | {expected}) == {expected}
    fast.save(tmp_path / "m.kiln")
    calls = [[x * sign] for (x,) in rows(3) for sign in (1, -1, 20)]
    agrees(kilnrt.load(tmp_path / "m.kiln", device=device), model, *calls)


IS_ONE = "s = Shape <end=1> (x)  one = Div(three, three)  c = Equal(s, one)"


@pytest.mark.parametrize("smallest", [1, 2])
def test_a_branch_on_a_size_of_one_stays_only_where_the_size_can_be_one(smallest):
    model = parse(BRANCH.format(condition=IS_ONE, otherwise="q = Neg(x)"), w=np.float32([1, 2, 3]))
    fast = kilnrt.compile(model, [Input((Dim("n", min=smallest, max=9), 3))])
    assert ("cond" in ops_of(fast.report)) == (smallest == 1)
    agrees(fast, model, *rows(3)[smallest - 1 :])


def test_a_rank_that_changes_at_a_size_of_one_is_refused():
    model = parse(BRANCH.format(condition=IS_ONE, otherwise="q = Unsqueeze(x, one)"), w=np.float32([1, 2, 3]))
    with pytest.raises(kilnrt.KilnError, match="start the Dim at 2"):
        kilnrt.compile(model, [Input((N, 3))])


def test_a_loop_over_the_batch_reads_no_row_that_is_not_there():
    model = parse("""g (float[n,3] x) => (y) <int64 zero={0}, bool on={1}, float start={0}, int64 one={1}> {
        s = Shape(x)  n = Gather(s, zero)
        y, last = Loop(, on, start, zero) <body = b (int64 t, bool go, float sum, int64 i) => (again, next, j) {
            row = Gather(x, i)  top = ReduceMax <keepdims=0> (row)  next = Add(sum, top)
            j = Add(i, one)  again = Less(j, n) }> }""")
    agrees(kilnrt.compile(model, [Input((N, 3))]), model, *rows(3))


RECURRENT = [
    ("LSTM", 4, 'direction="bidirectional"', "lstm.input"),
    ("LSTM", 4, 'direction="reverse"', "lstm.input"),
    ("GRU", 3, 'direction="bidirectional", linear_before_reset=1', "gru.input"),
    ("RNN", 1, 'activations=["Relu"]', "rnn_relu.input"),
    ("GRU", 3, 'direction="bidirectional"', "kilnrt.interpret"),
    ("LSTM", 4, 'activations=["HardSigmoid","Elu","Tanh"], activation_alpha=[0.3,0.5], activation_beta=[0.4]', ""),
    ("LSTM", 4, "clip=0.8, input_forget=1", ""),
]


@pytest.mark.parametrize(("kind", "gates", "settings", "expected"), RECURRENT)
@pytest.mark.parametrize("lengths", ["", ", lengths"])
def test_recurrent_layers_take_any_length(kind, gates, settings, expected, lengths):
    count, outputs = 1 + ("bidirectional" in settings), "y, h, c" if kind == "LSTM" else "y, h"
    weights = {"w": randn(count, 4 * gates, 3), "r": randn(count, 4 * gates, 4) / 2, "b": randn(count, 8 * gates)}
    model = parse(
        f"""g (float[n,2,3] x, int32[2] lengths) => ({outputs}) {{
        {outputs} = {kind} <hidden_size=4, {settings}> (x, w, r, b {lengths}) }}""",
        **weights,
    )
    fast = kilnrt.compile(model, [Input((Dim("n", min=2, max=9), 2, 3)), Input((2,), values=(1, 3))])
    assert (expected or "kilnrt.interpret") in ops_of(fast.report)
    agrees(fast, model, *([torch.randn(n, 2, 3), torch.tensor([n, n // 2]).int()] for n in (2, 5, 9)))


def test_detections_have_a_size_that_depends_on_the_data(device):
    model = parse("""g (float[1,n,4] boxes, float[1,2,n] scores) => (y)
        <int64[1] most={5}, float[1] overlap={0.4}, float[1] least={0.3}, int64 last={2}> {
        kept = NonMaxSuppression(boxes, scores, most, overlap, least)  which = Gather <axis=1> (kept, last)
        chosen = Gather <axis=1> (boxes, which)  y = Tanh(chosen) }""")
    count = Dim("n", min=2, max=30)
    fast = compile_on(device, model, [Input((1, count, 4)), Input((1, 2, count))])
    agrees(fast, model, *([torch.rand(1, n, 4), torch.rand(1, 2, n) * top] for n, top in ((2, 1), (30, 1), (9, 0.1))))


@pytest.mark.parametrize(
    "use",
    [
        "y = Reshape(kept, open)",
        "y = MaxPool <kernel_shape=[2]> (kept)",
        "y = Slice(kept, one, three, zero)",
        "y = Squeeze(kept)",
        'a = Transpose <perm=[1,2,0]> (kept)  y = Pad <mode="edge"> (a, pads)',
        "a = Concat <axis=0> (kept, x)  y, z = TopK <axis=0> (a, one)",
    ],
)
def test_ops_take_a_size_that_depends_on_the_data(use):
    model = parse(f"""g (float[n,2,4] x) => (y) <int64[1] zero={{0}}, int64[1] one={{1}}, int64[1] three={{3}},
        int64[2] axes={{1,2}}, int64[3] open={{0,-1,2}}, int64[6] pads={{0,0,1,0,0,2}}> {{
        top = ReduceMax <keepdims=0> (x, axes)  mean = ReduceMean(top)  c = GreaterOrEqual(top, mean)
        kept = Compress <axis=0> (x, c)  {use} }}""")
    fast = kilnrt.compile(model, [Input((Dim("n", min=8, opt=9, max=20), 2, 4))])
    agrees(fast, model, [torch.randn(8, 2, 4)], [torch.randn(17, 2, 4)])


def test_weights_of_four_bits_are_read():
    model = parse(
        "g (float[2,4] x) => (y) { w = DequantizeLinear <axis=0, block_size=2> (q, s)  y = MatMul(x, w) }", 21
    )
    model.graph.initializer.append(onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [4, 3], range(-8, 4)))
    model.graph.initializer.append(onnx.numpy_helper.from_array(randn(2, 3), "s"))
    x, scales = torch.randn(2, 4), torch.tensor(onnx.numpy_helper.to_array(model.graph.initializer[1]))
    assert_close(kilnrt.compile(model)(x), x @ (torch.arange(-8, 4).reshape(4, 3) * scales.repeat_interleave(2, 0)))


QUANTIZED = {
    "pairs": "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  v = DequantizeLinear(w, s)  y = MatMul(d, v)",
    "dynamic": """q, step, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, zero)
        wide = Cast <to=1> (sums)  y = Mul(wide, step)""",
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantised_product_stays_in_one_engine(name, device):
    weights = {"s": np.float32(1 / 32), "z": np.uint8(120), "w": (randn(600, 8) * 20).clip(-63, 63).astype(np.int8)}
    model = parse(f"g (float[n,600] x) => (y) {{ {QUANTIZED[name]} }}", 21, **weights)
    fast, x = compile_on(device, model, [Input((N, 600))], require_full_compilation=True), torch.randn(5, 600)
    assert relative_error(fast(x), torch.from_numpy(ReferenceEvaluator(model).run(None, {"x": x.numpy()})[0])) < 1e-3


LACKING = """g (float[n,3] x) => (y) { a = Tanh(x)  ["cut"] b = ai.onnx.ml.Binarizer <threshold=0.2> (a)
    c = ai.onnx.ml.Scaler <offset=[1.0], scale=[2.0]> (b)  y = Mul(c, x) }"""


def lacking():
    return parse(LACKING, domains=', "ai.onnx.ml": 1')


def test_an_op_that_kilnrt_lacks_runs_in_onnx_runtime(device, tmp_path):
    fast = compile_on(device, lacking(), [Input((N, 3))], min_block_size=1)
    assert any(r.op.startswith("kilnrt.onnxruntime") and r.origin == "cut" for r in fast.report.refusals), fast.report
    agrees(fast, lacking(), *rows(3))
    fast.save(tmp_path / "m.kiln")
    script = f"import kilnrt, torch; print(kilnrt.load({str(tmp_path / 'm.kiln')!r})(-torch.ones(1, 3)).tolist())"
    assert python("-c", script).stdout.strip() == "[[2.0, 2.0, 2.0]]"


def test_without_onnx_runtime_one_error_lists_all_that_is_lacking(monkeypatch):
    monkeypatch.setattr("kilnrt.frontends.onnx.reader.is_installed", lambda: False)
    with pytest.raises(
        kilnrt.KilnError, match=r"(?s)Binarizer \('cut'\).*Scaler.*Install ONNX Runtime.*@kilnrt.onnx_op"
    ):
        kilnrt.compile(lacking(), [Input((N, 3))])
    fast = kilnrt.compile(parse("g (float[2] x) => (y) { y = Relu(x) }"))
    assert "kilnrt's evaluator" in fast.report.reference


def test_ops_that_nobody_has_are_listed_together():
    model = parse("g (float[2] x) => (y) { a = own.First(x)  y = own.Second(a) }", domains=', "own": 1')
    with pytest.raises(kilnrt.KilnError, match=r"(?s)own.First.*own.Second.*cannot run own.First either"):
        kilnrt.compile(model)


def test_a_user_adds_an_op(own_table):
    @kilnrt.onnx_op("Roll", domain="own")
    def roll(x: torch.Tensor, steps: int, *, gain: float = 1.0):
        return x.roll(steps, 1) * gain

    graph = "g (float[n,3] x) => (y) <int64 two={2}> { y = own.Roll <gain=3.0> (x, two) }"
    fast, x = kilnrt.compile(parse(graph, domains=', "own": 1'), [Input((N, 3))]), torch.randn(5, 3)
    assert_close(fast(x), x.roll(2, 1) * 3)
    assert "kilnrt's evaluator" in fast.report.reference


def test_an_op_that_cannot_be_traced_is_interpreted(own_table):
    @kilnrt.onnx_op("Fold", domain="own")
    def fold(x: torch.Tensor):
        return torch.stack(x[x[:, 0] > -9].unbind(0), 1)

    model = parse("g (float[n,4] x) => (y) { y = own.Fold(x) }", domains=', "own": 1')
    fast, x = kilnrt.compile(model, [Input((N, 4))]), torch.randn(5, 4)
    assert "kilnrt.interpret" in ops_of(fast.report)
    assert_close(fast(x), x.t())
