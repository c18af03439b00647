"""Programs in the legacy form. Paddle 3 still runs its ops, but many of its functions no longer write them."""

# ruff: noqa: E501
import numpy as np
from paddle_cases import (
    CASES,
    IMAGE,
    RANGE,
    RANGES,
    ROW,
    F,
    X,
    array,
    boxes,
    case,
    fixed,
    flags,
    integers,
    normal,
    uniform,
    weight,
)  # fmt: skip
from paddle_support import paddle, raw, unchecked


def unary(names, outputs="Out", **attributes):
    return lambda x: [raw(name, {"X": x}, outputs, **attributes)[0] for name in names.split()]


def binary(names, outputs="Out", **attributes):
    return lambda x, y: [raw(name, {"X": x, "Y": y}, outputs, **attributes)[0] for name in names.split()]


def one(name, slots, outputs="Out", **attributes):
    """The inputs fill the named slots in order."""
    return lambda *inputs: raw(name, dict(zip(slots.split(), inputs, strict=True)), outputs, **attributes)


def first(function):
    return lambda *inputs: function(*inputs)[0]


def several(*functions):
    return lambda *inputs: [result for function in functions for result in paddle.utils.flatten(function(*inputs))]


def branches(x, threshold):
    """Written as Paddle 2 writes an `if`: two blocks, and a choice among their results."""
    taken = raw("greater_than", {"X": x[0, :1], "Y": threshold}, "Out:bool")[0]
    results = []
    for condition, factor in ((lambda: taken, 2.0), (lambda: raw("logical_not", {"X": taken}, "Out:bool")[0], -3.0)):
        result = paddle.static.default_main_program().current_block().create_var(dtype="float32", shape=x.shape)
        with paddle.static.nn.control_flow.ConditionalBlock([condition()], is_scalar_condition=True).block():
            paddle.assign(paddle.scale(x, factor), result)
        results.append(result)
    return raw("select_input", {"X": results[::-1], "Mask": paddle.cast(taken, "int32")})


def dequantized(x, scale, axis):
    given = {"Scale": scale, "ZeroPoint": paddle.zeros([1])}
    steps = raw("quantize_linear", {"X": x, **given}, "Y", quant_axis=axis)[0]
    return raw("dequantize_linear", {"X": steps, **given}, "Y", quant_axis=axis)


NMS = {"score_threshold": 0.3, "nms_top_k": 20, "keep_top_k": 15, "normalized": False}
WINDOW = {"strides": [2, 2], "paddings": [1, 1], "dilations": [1, 1], "groups": 4}
STILL_WRITTEN = """scale; clip; clip by data; cast; where; powers; shrinks; prelu; dropout; scans; sorts; topk; nonzero; full like;
    empty; values; ranges; one hot; meshgrid; reshape; squeeze; transpose; tile; join; split; unbind; pad; pad space; shuffles;
    temporal shift; unfold; slices; slice by sizes; strides; set a number; set a tensor; gather; gather by coordinates;
    along an axis; put along an axis; embedding; index add; scatter; einsum; lstm with lengths; gru; batch norm; layer norm;
    group norm; instance norm; whole norms; conv; conv, same and valid; conv of three axes; transposed; pools; adaptive pools;
    pools with positions; pools of three axes; nearest; nearest by fractions; bilinear; bicubic; linear resize; trilinear; resize by sizes;
    affine grid; prior boxes; decoded boxes; yolo; plain nms; proposals; levels; roi align; deformable; while, fixed; while, by a size;
    while, into a list"""

LEGACY = {name.strip(): CASES[name.strip()] for name in STILL_WRITTEN.split(";")} | {
    "unary": case(unary("""abs acos asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log10 log1p log2 logit
        reciprocal round rsqrt sign sin sinh sqrt square tan tanh trunc share_data mean"""), uniform(3, 5)),
    "activations": case(unary("""celu elu gelu hard_sigmoid hard_swish leaky_relu log_softmax logsigmoid mish relu relu6 selu
        sigmoid silu softmax softplus softsign stanh swish"""), X),
    "settings": case(several(unary("leaky_relu elu", alpha=0.3), unary("maxout", groups=2), unary("mish", threshold=2.0)), IMAGE),
    "tests": case(unary("isnan_v2 isinf_v2 isfinite_v2", "Out:bool"), array([[1, np.nan, np.inf]] * 2, "float32")),
    "arithmetic": case(binary(" ".join(f"elementwise_{n}" for n in ("add", "sub", "mul", "div", "max", "min", "mod", "fmax", "fmin"))), X, ROW),
    "at an axis": case(lambda x, y: binary("elementwise_add elementwise_div", axis=1)(x, y) + binary("elementwise_sub", axis=1)(y, x), X, normal(4)),
    "integers": case(binary("elementwise_floordiv bitwise_and bitwise_or bitwise_xor", "Out:int64"), integers(3, 2), array([3, -2])),
    "comparisons": case(binary("equal not_equal less_than less_equal greater_than greater_equal", "Out:bool"), integers(3, 9, high=-6), integers(9, high=-6)),
    "logic": case(several(binary("logical_and logical_or logical_xor", "Out:bool"), lambda x, _: unary("bitwise_not reduce_all reduce_any", "Out:bool")(x)), flags(3, 5), flags(5)),
    "reductions": case(several(*(
        unary("reduce_sum reduce_mean reduce_max reduce_min reduce_prod", **settings)
        for settings in ({"dim": [1], "keep_dim": True}, {"dim": [0], "reduce_all": True})
    ), unary("logsumexp", axis=[1]), unary("reduce_amax reduce_amin", dim=[1])), normal(3, 2, 2)),
    "positions": case(several(unary("arg_max arg_min", "Out:int64", axis=1), one("top_k", "X", "Out Indices:int64", k=2)), X),
    "seldom written": fixed(lambda x, y: [
        *raw("acosh", {"X": paddle.scale(x, 1.0, 2.0)}), *raw("atan2", {"X1": x, "X2": y}), *binary("dot")(x, y),
        *raw("lerp", {"X": x, "Y": y, "Weight": x}), *raw("addmm", {"Input": x, "X": y, "Y": weight(5, 5)}, Alpha=2.0, Beta=0.5),
        *raw("swiglu", {"x": x, "y": y}, "out"),
        *raw("reshape", {"X": x}, shape=[5, 3]), *raw("transpose", {"X": x}, axis=[1, 0]),
    ], uniform(3, 5), uniform(3, 5)),
    "first resizes": case(unary("bilinear_interp", scale=1.6, align_corners=False, align_mode=0), IMAGE),
    "sums": case(lambda x: raw("sum", {"X": [x, paddle.scale(x, 2.0), x]}), X),
    "sizes": case(several(one("size", "Input", "Out:int64"), one("shape", "Input", "Out:int32")), X),
    "filled": case(several(
        one("fill_constant_batch_size_like", "Input", shape=[1, 2], dtype=5, value=1.5),
        lambda x: raw("fill_constant", {}, "Out:int64", shape=[2], dtype=3, value=1e12, str_value=str(2**40 + 1)),
    ), X),
    "layout": case(several(
        first(one("flatten2", "X", "Out XShape", axis=2)), first(one("flatten_contiguous_range", "X", "Out XShape", start_axis=1, stop_axis=2)),
        one("expand", "X", expand_times=[1, 2, 1]), one("expand_v2", "X", shape=[2, -1, -1, -1]), one("reverse", "X", axis=[1]),
        one("roll", "X", shifts=[1], axis=[2]), one("tril_triu", "X", diagonal=1, lower=False), one("tril_triu", "X", diagonal=0, lower=True),
    ), X),
    "expand as": case(lambda x, y: raw("expand_as_v2", {"X": y, "Y": x}, target_shape=[-1, 4, 5]), X, ROW),
    "products": case(lambda x, w: [
        *binary("matmul", transpose_Y=True, alpha=0.5)(x, w), *binary("matmul_v2", trans_y=True)(x, w),
        *binary("mul", x_num_col_dims=2)(x, paddle.transpose(w, [1, 0])), *binary("bmm")(x, paddle.transpose(x, [0, 2, 1])),
        *raw("fc", {"Input": x, "W": weight(20, 3), "Bias": weight(3)}, in_num_col_dims=1, activation_type="relu"),
    ], X, normal(2, 5)),
    "lookup": case(lambda i: raw("lookup_table", {"W": weight(6, 3), "Ids": i}, padding_idx=1), array([[0], [1], [5]])),
    "depthwise": case(several(*(one(n, "Input Filter", "Output", **WINDOW) for n in ("depthwise_conv2d", "depthwise_conv2d_transpose"))), IMAGE, normal(4, 1, 3, 3)),
    "channels": case(lambda x, y: [*one("affine_channel", "X Scale Bias", data_layout="NCHW")(x, y, y), *unary("shuffle_channel", group=2)(x)], IMAGE, normal(4)),
    "normalize": case(first(one("norm", "X", "Out Norm", axis=1, epsilon=1e-3)), X),
    "grid sample": fixed(one("grid_sampler", "X Grid", "Output", align_corners=False), IMAGE, normal(2, 3, 4, 2)),
    "anchors": case(one("anchor_generator", "Input", "Anchors Variances", anchor_sizes=[32.0], aspect_ratios=[0.5], variances=[1.0] * 4), IMAGE),
    "nms": fixed(several(
        one("multiclass_nms", "BBoxes Scores", **NMS), one("multiclass_nms3", "BBoxes Scores", "Out Index:int32 NmsRoisNum:int32", **NMS),
    ), boxes(2, 40), uniform(2, 3, 40)),
    "linear quantization": case(lambda x, one, each: dequantized(x, one, -1) + dequantized(x, each, 1), X, RANGE, RANGES),
    "own range": fixed(several(*(
        one(f"fake_{kind}_abs_max", "X", "Out OutScale", bit_length=bits)
        for kind, bits in (("quantize", 8), ("quantize_dequantize", 4), ("channel_wise_quantize_dequantize", 8))
    )), X),
    "learned range": case(several(*(
        first(one(f"fake_quantize_{kind}_abs_max", "X InScale", "Out OutScale", is_test=True))
        for kind in ("range", "moving_average", "dequantize_moving_average")
    ), one("fake_dequantize_max_abs", "X Scale", max_range=127.0)), X, RANGE),
    "if, taken": case(branches, uniform(3, 5), array([0], "float32")),
    "if, not taken": case(branches, uniform(3, 5), array([1], "float32")),
}  # fmt: skip


def fused_convolution(x, w, b):
    return unchecked(
        "fused_conv2d_add_act", {"Input": x, "Filter": w, "Bias": b, "ResidualData": x}, "Output", paddings=[1, 1]
    )


def residual_norm(x, y):
    inputs = {"X": x, "Residual": x, "Bias": y, "LnScale": y, "LnBias": y}
    return unchecked("fused_bias_dropout_residual_layer_norm", inputs, "Y", dropout_rate=0.2, is_test=True)


def attention(q, k, v):
    scores = paddle.einsum("bqhc,bkhc->bhqk", q, k) / 8**0.5 + paddle.triu(paddle.full([3, 4], -np.inf), 2)
    return paddle.einsum("bhqk,bkhc->bqhc", F.softmax(scores), v)


# Paddle has only GPU kernels for these, so its answer is that of the same steps spelled out.
GPU_ONLY = {
    "fused conv": case(fused_convolution, IMAGE, normal(4, 4, 3, 3), normal(4), spelled=lambda x, w, b: F.relu(F.conv2d(x, w, b, padding=1) + x)),
    "residual norm": case(residual_norm, X, ROW, spelled=lambda x, y: F.layer_norm(x + (x + y) * 0.8, 5, y, y)),
    "rms norm": case(lambda x, y: unchecked("rms_norm", {"x": x, "scale": y}, "y"), X, ROW, spelled=lambda x, y: x * paddle.rsqrt((x * x).mean(-1, True) + 1e-5) * y),
    "attention": fixed(lambda *given: unchecked("flash_attn", dict(zip("qkv", given, strict=True)), "out", causal=True), normal(2, 3, 7, 8), IMAGE, IMAGE + 1, spelled=attention),
}  # fmt: skip
