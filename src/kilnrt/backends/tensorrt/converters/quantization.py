"""Quantize and dequantize layers, which TensorRT fuses into the product that reads them."""

from __future__ import annotations

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Value
from kilnrt.ir.nodes import is_weight
from kilnrt.ir.quantization import QUANTIZE


def _stored_scale(node: Node) -> str | None:
    return None if is_weight(node.args[1]) else "its scale is no constant"


@converter(QUANTIZE, check=_stored_scale)
def quantize_dequantize(net: Network, x: Value, scale: Value, format: str) -> Value:
    if net.library.is_rtx and x.constant is not None and x.ndim > 2:
        # Its INT8 convolution does not build, and its FP8 one is wrong. A filter of floats keeps it from either.
        return net.constant(QUANTIZE(x.constant, scale.constant, format))
    varying = [axis for axis, size in enumerate(scale.static_shape) if size > 1]
    step, settings = net.reshape(scale, [-1] if varying else []), {"axis": varying[0]} if varying else {}
    step, wide = step.to(torch.float32), _result_type(net, x, format)
    narrow = net.layer("quantize", x, step, getattr(net.trt.DataType, format.upper()), **settings).get_output(0)
    return net.output(net.layer("dequantize", narrow, step, net.trt_dtype(wide), **settings), wide).to(x.dtype)


def _result_type(net: Network, x: Value, format: str) -> torch.dtype:
    """TensorRT for RTX gives results that are not finite for an FP8 product that ends in FP16."""
    return torch.float32 if net.library.is_rtx and format == "fp8" else x.dtype
