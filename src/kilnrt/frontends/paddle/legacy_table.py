"""The PIR form of each legacy op, so that every op is written once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Attributes = dict[str, Any]


@dataclass(frozen=True)
class Form:
    """`inputs` and `outputs` name the legacy op's slots in the order of the PIR op's operands and results.

    `A|B` is the first slot that is filled, `A*` a list, and `-` nothing. Where a slot is empty, an attribute
    takes its place. `renames` holds legacy=pir pairs, and `adjust` does what a name cannot.
    """

    op: str
    inputs: str = "X"
    outputs: str = "Out"
    renames: str = ""
    adjust: Callable[[Attributes], Attributes] | None = None


def _setting(**fixed: Any) -> Callable[[Attributes], Attributes]:
    return lambda _: fixed


def _reduced_axes(given: Attributes) -> Attributes:
    return {"axis": []} if given.get("reduce_all") else {}


def _exact_value(given: Attributes) -> Attributes:
    """`value` may be a 32-bit float, which cannot hold every integer."""
    text = given.get("str_value") or ""
    return {"value": int(text) if text.lstrip("-").isdecimal() else float(text)} if text else {}


def _values(given: Attributes) -> Attributes:
    names = ("values", "bool_values", "fp16_values", "fp32_values", "fp64_values", "int32_values", "int64_values")
    return {"values": next((given[name] for name in names if given.get(name)), [])}


_UNARY = """abs acos acosh asin asinh assign atan atanh bitwise_not ceil celu channel_shuffle cos cosh cumprod cumsum
    elu erf exp expm1 flip floor gelu log log10 log1p log2 log_softmax logical_not logit logsigmoid maxout p_norm pad
    pixel_shuffle pixel_unshuffle reciprocal relu round rsqrt selu share_data shuffle_channel sigmoid sign silu sin
    sinh softmax softplus softsign sqrt square stanh tan tanh tanh_shrink temporal_shift thresholded_relu trunc
    memcpy memcpy_d2h memcpy_h2d mish swish relu6"""
_BINARY = "bitwise_and bitwise_or bitwise_xor bmm dot logical_and logical_or logical_xor"
_COMPARISONS = ("equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal")
# These align their second operand at an `axis`.
BROADCASTING = {
    "elementwise_add": "add", "elementwise_sub": "subtract", "elementwise_mul": "multiply", "elementwise_div": "divide",
    "elementwise_max": "maximum", "elementwise_min": "minimum", "elementwise_mod": "remainder",
    "elementwise_floordiv": "floor_divide", "elementwise_fmax": "fmax", "elementwise_fmin": "fmin",
    **{name: name for name in ("elementwise_pow", *_COMPARISONS)},
}  # fmt: skip
REDUCTIONS = ("sum", "mean", "max", "min", "amax", "amin", "prod", "all", "any")
_RESIZES = ("nearest", "linear", "bilinear", "trilinear", "bicubic")
_RESIZED = "X OutSize SizeTensor* Scale"
_LAYOUT = "data_layout=data_format"
_RANGES = "Input StartsTensor|StartsTensorList* EndsTensor|EndsTensorList*"

FORMS: dict[str, Form] = {
    **{name: Form(name) for name in _UNARY.split()},
    **{name: Form(name, "X Y") for name in _BINARY.split()},
    **{name: Form(op, "X Y") for name, op in BROADCASTING.items()},
    **{
        f"reduce_{op}": Form(op, "X", "Out", "dim=axis keep_dim=keepdim out_dtype=dtype", _reduced_axes)
        for op in REDUCTIONS
    },
    **{f"{kind}_interp{v}": Form(f"{kind}_interp", _RESIZED, "Out", _LAYOUT) for kind in _RESIZES for v in ("", "_v2")},
    **{
        name: Form(name, "Input Filter", "Output")
        for kind in ("conv2d", "conv3d", "depthwise_conv2d")
        for name in (kind, f"{kind}_transpose")
    },
    **{name: Form(name, "X Scale ZeroPoint", "Y") for name in ("quantize_linear", "dequantize_linear")},
    **{
        f"fake_{kind}_abs_max": Form(f"fake_{kind}_abs_max", "X", "Out OutScale")
        for kind in ("quantize", "quantize_dequantize", "channel_wise_quantize_dequantize")
    },
    **{
        f"fake_quantize_{kind}_abs_max": Form(f"fake_quantize_{kind}_abs_max", "X InScale")
        for kind in ("range", "moving_average", "dequantize_moving_average")
    },
    "addmm": Form("addmm", "Input X Y", "Out", "Alpha=alpha Beta=beta"),
    "affine_channel": Form("affine_channel", "X Scale Bias"),
    "affine_grid": Form("affine_grid", "Theta OutputShape", "Output"),
    "anchor_generator": Form("anchor_generator", "Input", "Anchors Variances"),
    "arg_max": Form("argmax"),
    "arg_min": Form("argmin"),
    "argsort": Form("argsort", "X", "Out Indices"),
    "assign_value": Form("assign_value", "", adjust=_values),
    "atan2": Form("atan2", "X1 X2"),
    "batch_norm": Form("batch_norm", "X Mean Variance Scale Bias", "Y", _LAYOUT),
    "box_coder": Form("box_coder", "PriorBox PriorBoxVar TargetBox", "OutputBox"),
    "brelu": Form("hardtanh"),
    "broadcast_tensors": Form("broadcast_tensors", "X*", "Out*"),
    "cast": Form("cast", renames="out_dtype=dtype"),
    "clip": Form("clip", "X Min Max"),
    "concat": Form("concat", "X* AxisTensor"),
    "deformable_conv": Form("deformable_conv", "Input Offset Filter Mask", "Output"),
    "deformable_conv_v1": Form("deformable_conv", "Input Offset Filter", "Output"),
    "distribute_fpn_proposals": Form(
        "distribute_fpn_proposals", "FpnRois RoisNum", "MultiFpnRois* MultiLevelRoIsNum* RestoreIndex"
    ),
    "dropout": Form("dropout", renames="dropout_prob=p dropout_implementation=mode"),
    "einsum": Form("einsum", "Operands*"),
    "empty": Form("empty", "ShapeTensor|ShapeTensorList*"),
    "expand": Form("tile", "X ExpandTimes|expand_times_tensor*", renames="expand_times=repeat_times"),
    "expand_as_v2": Form("expand_as", "X Y"),
    "expand_v2": Form("expand", "X Shape|expand_shapes_tensor*"),
    "eye": Form("eye", ""),
    "fake_channel_wise_dequantize_max_abs": Form("fake_channel_wise_dequantize_max_abs", "X Scales*"),
    "fake_dequantize_max_abs": Form("fake_dequantize_max_abs", "X Scale"),
    "fc": Form("fc", "Input W Bias"),
    "fill_any_like": Form("full_like"),
    "fill_constant": Form("full", "ShapeTensor|ShapeTensorList* ValueTensor", adjust=_exact_value),
    "fill_constant_batch_size_like": Form("full_batch_size_like", "Input", adjust=_exact_value),
    "fill_zeros_like": Form("full_like", adjust=_setting(value=0)),
    "flash_attn": Form("flash_attn", "q k v fixed_seed_offset attn_mask", "out"),
    "flatten": Form("flatten2"),
    "flatten2": Form("flatten2"),
    "flatten_contiguous_range": Form("flatten"),
    "frobenius_norm": Form("frobenius_norm", renames="dim=axis"),
    "full_int_array": Form("full_int_array", "", "out"),
    "fused_bias_dropout_residual_layer_norm": Form(
        "fused_bias_dropout_residual_layer_norm", "X Residual Bias LnScale LnBias", "Y"
    ),
    "fused_conv2d_add_act": Form("fused_conv2d_add_act", "Input Filter Bias ResidualData", "Output Outputs*"),
    "gather": Form("gather", "X Index Axis"),
    "gather_nd": Form("gather_nd", "X Index"),
    "generate_proposals_v2": Form(
        "generate_proposals",
        "Scores BboxDeltas ImShape Anchors Variances",
        "RpnRois RpnRoiProbs RpnRoisNum",
        "pre_nms_topN=pre_nms_top_n post_nms_topN=post_nms_top_n",
    ),
    "grid_sampler": Form("grid_sample", "X Grid", "Output"),
    "group_norm": Form("group_norm", "X Scale Bias", "Y", _LAYOUT),
    "hard_shrink": Form("hardshrink"),
    "hard_sigmoid": Form("hardsigmoid"),
    "hard_swish": Form("hardswish"),
    "increment": Form("increment", renames="step=value"),
    "index_add": Form("index_add", "X Index AddValue"),
    "index_put": Form("index_put", "x indices* value", "out"),
    "index_sample": Form("index_sample", "X Index"),
    "index_select": Form("index_select", "X Index", renames="dim=axis"),
    "instance_norm": Form("instance_norm", "X Scale Bias", "Y"),
    "isfinite_v2": Form("isfinite"),
    "isinf_v2": Form("isinf"),
    "isnan_v2": Form("isnan"),
    "layer_norm": Form("layer_norm", "X Scale Bias", "Y"),
    "leaky_relu": Form("leaky_relu", renames="alpha=negative_slope"),
    "lerp": Form("lerp", "X Y Weight"),
    "linear_v2": Form("linear_v2", "input weight bias", "out"),
    "linspace": Form("linspace", "Start Stop Num"),
    "lod_array_length": Form("array_length"),
    "logsumexp": Form("logsumexp"),
    "lookup_table": Form("lookup_table", "W Ids"),
    "lookup_table_v2": Form("embedding", "Ids W"),
    "masked_fill": Form("masked_fill", "x mask value", "out"),
    "masked_select": Form("masked_select", "X Mask", "Y"),
    "matmul": Form("legacy_matmul", "X Y", renames="transpose_X=transpose_x transpose_Y=transpose_y"),
    "matmul_v2": Form("matmul", "X Y", renames="trans_x=transpose_x trans_y=transpose_y"),
    "max_pool2d_with_index": Form("max_pool2d_with_index", "X", "Out Mask", "ksize=kernel_size"),
    "max_pool3d_with_index": Form("max_pool3d_with_index", "X", "Out Mask", "ksize=kernel_size"),
    "mean": Form("mean"),
    "meshgrid": Form("meshgrid", "X*", "Out*"),
    "moving_average_abs_max_scale": Form("moving_average_abs_max_scale"),
    "mul": Form("matmul_with_flatten", "X Y"),
    "multiclass_nms": Form("multiclass_nms3", "BBoxes Scores"),
    "multiclass_nms2": Form("multiclass_nms3", "BBoxes Scores", "Out Index"),
    "multiclass_nms3": Form("multiclass_nms3", "BBoxes Scores RoisNum", "Out Index NmsRoisNum"),
    "nms": Form("nms", "Boxes", "KeepBoxesIdxs", "iou_threshold=threshold"),
    "norm": Form("norm", "X", "Out Norm"),
    "one_hot_v2": Form("one_hot", "X depth_tensor", renames="depth=num_classes"),
    "pad2d": Form("pad2d", "X Paddings"),
    "pad3d": Form("pad3d", "X Paddings", renames="value=pad_value"),
    "pool2d": Form("pool2d", renames="ksize=kernel_size"),
    "pool3d": Form("pool3d", renames="ksize=kernel_size"),
    "pow": Form("pow", "X FactorTensor", renames="factor=y"),
    "prelu": Form("prelu", "X Alpha"),
    "prior_box": Form("prior_box", "Input Image", "Boxes Variances"),
    "put_along_axis": Form(
        "put_along_axis", "Input Index Value", "Result", "Axis=axis Reduce=reduce Include_self=include_self"
    ),
    "range": Form("arange", "Start End Step"),
    "read_from_array": Form("array_read", "X I"),
    "repeat_interleave": Form("repeat_interleave", "X RepeatsTensor", renames="Repeats=repeats dim=axis"),
    "reshape": Form("reshape", "X ShapeTensor*|Shape"),
    "reshape2": Form("reshape", "X ShapeTensor*|Shape"),
    "reverse": Form("flip"),
    "rms_norm": Form("rms_norm", "x scale", "y"),
    "rnn": Form("rnn", "Input PreState* WeightList* SequenceLength", "Out - State*"),
    "roi_align": Form("roi_align", "X ROIs RoisNum"),
    "roll": Form("roll", "X ShiftsTensor"),
    "scale": Form("scale", "X ScaleTensor"),
    "scatter": Form("scatter", "X Ids Updates"),
    "scatter_nd_add": Form("scatter_nd_add", "X Index Updates"),
    "select_input": Form("select_input", "Mask X*"),
    "sequence_mask": Form("sequence_mask", "X MaxLenTensor", "Y", "maxlen=max_len"),
    "set_value": Form(
        "set_value", "Input StartsTensorList* EndsTensorList* StepsTensorList* ValueTensor", adjust=_values
    ),
    "shape": Form("shape", "Input"),
    "shape64": Form("shape64", "input", "out"),
    "size": Form("numel", "Input"),
    "slice": Form("slice", _RANGES),
    "softshrink": Form("softshrink", renames="lambda=threshold"),
    "split": Form("split", "X SectionsTensorList* AxisTensor", "Out*"),
    "squeeze": Form("squeeze", renames="axes=axis"),
    "squeeze2": Form("squeeze", renames="axes=axis"),
    "stack": Form("stack", "X*", "Y"),
    "strided_slice": Form("strided_slice", f"{_RANGES} StridesTensor|StridesTensorList*"),
    "sum": Form("add_n", "X*"),
    "swiglu": Form("swiglu", "x y", "out"),
    "sync_batch_norm": Form("batch_norm", "X Mean Variance Scale Bias", "Y", _LAYOUT),
    "take_along_axis": Form("take_along_axis", "Input Index", "Result", "Axis=axis"),
    "tensor_array_to_tensor": Form("array_to_tensor", "X", "Out OutIndex"),
    "tile": Form("tile", "X RepeatTimes|repeat_times_tensor*"),
    "top_k": Form("topk", "X K", "Out Indices"),
    "top_k_v2": Form("topk", "X K", "Out Indices"),
    "transpose": Form("transpose", renames="axis=perm"),
    "transpose2": Form("transpose", renames="axis=perm"),
    "tril_triu": Form("tril"),
    "unbind": Form("unbind", "X", "Out*"),
    "unfold": Form("unfold", "X", "Y"),
    "unsqueeze": Form("unsqueeze", "X AxesTensor|AxesTensorList*", renames="axes=axis"),
    "unsqueeze2": Form("unsqueeze", "X AxesTensor|AxesTensorList*", renames="axes=axis"),
    "unstack": Form("unstack", "X", "Y*"),
    **{name: Form(name, "x", "out") for name in ("rint", "std", "var")},
    "where": Form("where", "Condition X Y"),
    "where_index": Form("nonzero", "Condition"),
    "write_to_array": Form("array_write", "Out X I"),
    "yolo_box": Form("yolo_box", "X ImgSize", "Boxes Scores"),
}
