"""Activation functions."""

from __future__ import annotations

from functools import partial

from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.registry import converter
from kilnrt.backends.tensorrt.value import Value
from kilnrt.ir.nodes import aten


def _plain(name: str, net: Network, x: Value) -> Value:
    return net.activation(x.to(net.dtype), name)


converter(aten.sigmoid.default)(partial(_plain, "SIGMOID"))
converter(aten.tanh.default)(partial(_plain, "TANH"))


@converter(aten.relu.default)
def relu(net: Network, x: Value) -> Value:
    return net.activation(x, "RELU") if x.dtype.is_floating_point else net.binary("MAX", x, 0)


@converter(aten.gelu.default)
def gelu(net: Network, x: Value, approximate: str = "none") -> Value:
    return net.activation(x, "GELU_TANH" if approximate == "tanh" else "GELU_ERF")


@converter(aten.silu.default)
def silu(net: Network, x: Value) -> Value:
    return x * net.activation(x, "SIGMOID")


@converter(aten.leaky_relu.default)
def leaky_relu(net: Network, x: Value, slope: float) -> Value:
    return net.activation(x, "LEAKY_RELU", alpha=slope)


@converter(aten.elu.default)
def elu(net: Network, x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    # alpha stays outside the layer: TensorRT for RTX 1.6 merges two ELUs that differ only in it.
    return net.where(x > 0, x, net.activation(x * input_scale, "ELU", alpha=1) * alpha) * scale


@converter(aten.hardsigmoid.default)
def hardsigmoid(net: Network, x: Value) -> Value:
    return net.where(x.is_nan(), x, _ramp(net, x))


def _ramp(net: Network, x: Value) -> Value:
    return net.activation(x, "HARD_SIGMOID", alpha=1 / 6, beta=0.5)


@converter(aten.hardswish.default)
def hardswish(net: Network, x: Value) -> Value:
    return x * _ramp(net, x)


@converter(aten.softplus.default)
def softplus(net: Network, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    smooth = net.activation(x, "SOFTPLUS", alpha=1 / beta, beta=beta)
    return net.where(x * beta > threshold, x, smooth)


@converter(aten.mish.default)
def mish(net: Network, x: Value) -> Value:
    return x * net.activation(softplus(net, x), "TANH")
