"""The builder that converters use. It owns names, constants, broadcasting and type promotion."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from kilnrt.backends.tensorrt.sizes import computable
from kilnrt.backends.tensorrt.value import Operand, Size, Value
from kilnrt.core import sizes
from kilnrt.core.options import TensorRTOptions
from kilnrt.core.spool import release
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import aten, is_op, tensors
from kilnrt.ir.origins import origins
from kilnrt.ir.packing import Packing
from kilnrt.runtime.tensorrt_library import Library

DTYPES = {
    torch.float32: "FLOAT", torch.float16: "HALF", torch.bfloat16: "BF16", torch.int32: "INT32",
    torch.int64: "INT64", torch.bool: "BOOL", torch.uint8: "UINT8",
}  # fmt: skip
HALF_TYPES = (torch.float16, torch.bfloat16)
_PREDICATES = ("EQUAL", "GREATER", "LESS", "ISINF", "ISNAN")
_LARGE_WEIGHT = 1 << 18

SIZE_OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": lambda net, a, b: net.binary("SUM", a, b),
    "*": lambda net, a, b: net.binary("PROD", a, b),
    "//": lambda net, a, b: net.binary("FLOOR_DIV", a, b),
    "%": lambda net, a, b: a - net.binary("FLOOR_DIV", a, b) * b,
    "max": lambda net, a, b: net.binary("MAX", a, b),
    "min": lambda net, a, b: net.binary("MIN", a, b),
    "==": lambda net, a, b: net.binary("EQUAL", a, b),
    "!=": lambda net, a, b: ~net.binary("EQUAL", a, b),
    "<": lambda net, a, b: net.binary("LESS", a, b),
    "<=": lambda net, a, b: ~net.binary("GREATER", a, b),
    ">": lambda net, a, b: net.binary("GREATER", a, b),
    ">=": lambda net, a, b: ~net.binary("LESS", a, b),
    "and": lambda net, a, b: net.binary("AND", a, b),
    "or": lambda net, a, b: net.binary("OR", a, b),
    "not": lambda net, a: ~a,
}
_REAL_OPERATIONS = {"/": "DIV", "**": "POW"}


def has_branches(library: Library, raw: Any) -> bool:
    return any(raw.get_layer(index).type == library.trt.LayerType.CONDITION for index in range(raw.num_layers))


class Network:
    """`node` is the one being converted, and `dims` gives each dim as a scalar int64 `Value`.

    If `outside` is a dict, large weights may be put into it and become inputs of the engine under their keys.
    With `refittable`, all trained weights are. A refit then only copies them, where the refitter of TensorRT for RTX
    takes longer than a build.
    """

    node: Node
    outside: dict[str, torch.Tensor] | None = None
    device = torch.device("cpu")
    refittable = False

    def __init__(self, library: Library, raw: Any, graph: Graph, options: TensorRTOptions, tf32: bool) -> None:
        self.library, self.trt, self.raw, self.graph, self.options = library, library.trt, raw, graph, options
        self.tf32 = tf32
        self.dims: Any = {}
        self.packing = Packing(graph.weights)
        self._memory: list[torch.Tensor] = []  # TensorRT reads weights in place, at build time.
        self._shared: dict[Any, Any] = {}

    @property
    def dtype(self) -> torch.dtype:
        """The type of the node's first result."""
        return next(tensors(self.node)).dtype

    @property
    def shape(self) -> list[Size]:
        """The shape of the node's first result."""
        return [self.evaluate(self.graph.expr(size)) for size in next(tensors(self.node)).shape]

    def shared(self, key: Any, make: Callable[[], Any]) -> Any:
        """Make something once for the whole network."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def evaluate(self, expr: sizes.Expr) -> Size:
        return self._number(computable(expr, self.graph.signature.dims))

    def _number(self, expr: sizes.Expr) -> Any:
        if not isinstance(expr, tuple) or not sizes.dims_in(expr):
            return sizes.evaluate(expr, self.dims)

        def make() -> Value:
            name, operands = expr[0], [self._number(operand) for operand in expr[1:]]
            if name not in SIZE_OPERATIONS or any(isinstance(operand, float) for operand in operands):
                operands = [self.cast(operand, torch.float32) for operand in operands]
            if name in _REAL_OPERATIONS:
                return self.binary(_REAL_OPERATIONS[name], *operands)
            return operands[0] if name == "float" else SIZE_OPERATIONS[name](self, *operands)

        return self.shared(repr(expr), make)  # As tuples, 2 and 2.0 would be the same key.

    def layer(self, kind: str, *arguments: Any, **settings: Any) -> Any:
        """Call `add_<kind>`, name the layer after the node, and set its attributes."""
        layer = getattr(self.raw, f"add_{kind}")(*(a.tensor if isinstance(a, Value) else a for a in arguments))
        if layer is None:
            raise self.library.failure(f"refused a {kind} layer")
        layer.name = f"{self.node.name}/{kind}_{self.raw.num_layers}"
        layer.metadata = f"<{self.node.name}>" + "".join(f" [{origin.module}]" for origin in origins(self.node))[:1000]
        for name, setting in settings.items():
            setattr(layer, name, setting)
        return layer

    def output(self, layer: Any, dtype: torch.dtype, index: int = 0) -> Value:
        return Value(self, dtype, layer.get_output(index))

    def apply(self, kind: str, x: Value, *arguments: Any, **settings: Any) -> Value:
        """A layer whose one result has the type of its first input."""
        return self.output(self.layer(kind, x, *arguments, **settings), x.dtype)

    def trt_dtype(self, dtype: torch.dtype) -> Any:
        return getattr(self.trt.DataType, DTYPES[dtype])

    def weights(self, tensor: torch.Tensor | None, dtype: torch.dtype) -> Any:
        if tensor is None:
            return self.trt.Weights(self.trt_dtype(dtype))
        self._memory.append(dense := tensor.to(dtype).contiguous())
        self.packing.fix(dense)
        return self.trt.Weights(self.trt_dtype(dtype), dense.data_ptr(), dense.numel())

    def weight(self, node: Node) -> Value:
        """A convolution's layer would hold a constant itself, so its operands become inputs before it sees them."""
        tensor = self.packing.derived_weight(str(node.target))
        if not self._may_change(tensor) or not any(is_op(user, aten.convolution.default) for user in node.users):
            return self.constant(tensor)
        if tensor.ndim != 4:
            return self._from_outside(tensor)
        # Tensor cores read a filter with its channels innermost.
        return self.permute(self._from_outside(tensor.permute(0, 2, 3, 1)), [0, 3, 1, 2])

    def place(self, tensor: torch.Tensor) -> Any:
        if self._may_change(tensor):
            return self._from_outside(tensor).tensor
        return self.layer("constant", tuple(tensor.shape), self.weights(tensor, tensor.dtype)).get_output(0)

    def constant(self, data: Any, dtype: torch.dtype | None = None) -> Value:
        if not isinstance(data, torch.Tensor):  # Through the widest type, so that narrowing works as a cast does.
            data = torch.tensor(data, dtype=torch.float64 if isinstance(data, float) else None)
        return Value(self, dtype or data.dtype, constant=data.to(dtype or data.dtype))

    def cast(self, x: Operand, dtype: torch.dtype) -> Value:
        if not isinstance(x, Value):
            return self.constant(x, dtype)
        if x.dtype == dtype:
            return x
        if x.constant is not None and x.constant.numel() <= 1:
            return self.constant(x.constant, dtype)
        if x.dtype == torch.uint8 and dtype not in (torch.float32, torch.float16):
            x = x.to(torch.float32)
        if dtype == torch.bool:
            return ~x.equals(0)
        if dtype == torch.uint8:  # TensorRT makes bytes from floats alone, and does not wrap them around.
            whole = x.to(torch.int64)
            x = (whole - self.binary("FLOOR_DIV", whole, 256) * 256).to(torch.float32)
        return self.output(self.layer("cast", x, self.trt_dtype(dtype)), dtype)

    def aligned(self, *operands: Operand, dtype: torch.dtype | None = None) -> list[Value]:
        """The operands in one rank and type. Python numbers take the type of the tensors."""
        dtype = dtype or reduce(torch.promote_types, (x.dtype for x in operands if isinstance(x, Value)))
        values = [self.cast(x, dtype) for x in operands]
        return [self.with_rank(x, max(other.ndim for other in values)) for x in values]

    def with_rank(self, x: Value, rank: int) -> Value:
        return x if x.ndim == rank else self.reshape(x, [1] * (rank - x.ndim) + x.shape)

    def binary(self, name: str, a: Operand, b: Operand) -> Value:
        a, b = self.aligned(a, b)
        layer = self.layer("elementwise", a, b, getattr(self.trt.ElementWiseOperation, name))
        return self.output(layer, torch.bool if name in _PREDICATES else a.dtype)

    def unary(self, name: str, x: Value) -> Value:
        layer = self.layer("unary", x, getattr(self.trt.UnaryOperation, name))
        return self.output(layer, torch.bool if name in _PREDICATES else x.dtype)

    def activation(self, x: Value, name: str, **settings: float) -> Value:
        return self.apply("activation", x, getattr(self.trt.ActivationType, name), **settings)

    def where(self, condition: Value, a: Operand, b: Operand, dtype: torch.dtype | None = None) -> Value:
        values = self.aligned(a, b, dtype=dtype)
        rank = max(condition.ndim, values[0].ndim)
        return self.output(
            self.layer("select", *(self.with_rank(x, rank) for x in (condition, *values))), values[0].dtype
        )

    def reduce(self, name: str, x: Value, axes: Iterable[int], keepdim: bool) -> Value:
        if x.ndim == 0:
            return x
        return self.apply("reduce", x, getattr(self.trt.ReduceOperation, name), self.axes(x, axes), keepdim)

    def extreme(self, name: str, x: Value, axes: Sequence[int], keepdim: bool) -> Value:
        """A reduction to the "MAX" or "MIN" in which a NaN is the result, as in torch. TensorRT's may drop it."""
        best = self.reduce(name, x, axes, keepdim)
        if not x.dtype.is_floating_point:
            return best
        return self.where(self.reduce("MAX", x.is_nan().to(x.dtype), axes, keepdim) > 0, math.nan, best)

    def axes(self, x: Value, axes: Iterable[int]) -> int:
        """TensorRT names axes by the bits of one integer."""
        return reduce(operator.or_, (1 << (axis % x.ndim) for axis in axes))

    def dynamic_size(self, x: Value, axis: int) -> Value:
        shape = self.shared(("shape", x), lambda: self.output(self.layer("shape", x), torch.int64))
        return self.shared((x, axis), lambda: self.apply("gather", shape, self.constant(axis, torch.int32), 0))

    def vector(self, numbers: Sequence[Size]) -> Value:
        """Sizes as one shape tensor."""
        if all(isinstance(number, int) for number in numbers):
            return self.constant(list(numbers), torch.int64)
        return self.concatenate([self.reshape(self.cast(number, torch.int64), [1]) for number in numbers], 0)

    def sized(self, layer: Any, **vectors: tuple[int, Sequence[Size]]) -> Any:
        """Set attributes of a layer. One that holds a dynamic size goes to the given input instead."""
        for name, (index, numbers) in vectors.items():
            if all(isinstance(number, int) for number in numbers):
                setattr(layer, name, tuple(numbers))
            else:
                layer.set_input(index, self.vector(numbers).tensor)
        return layer

    def concatenate(self, values: Sequence[Value], axis: int) -> Value:
        if all(x.constant is not None for x in values):
            return self.constant(torch.cat([x.constant for x in values], axis))
        layer = self.layer("concatenation", [x.tensor for x in values], axis=axis % values[0].ndim)
        return self.output(layer, values[0].dtype)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        if x.constant is not None and all(isinstance(size, int) for size in shape):
            return self.constant(x.constant.reshape(shape))
        layer = self.layer("shuffle", x, zero_is_placeholder=False)
        return self.output(self.sized(layer, reshape_dims=(1, shape)), x.dtype)

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        return self.apply("shuffle", x, first_transpose=list(order))

    def window(
        self, x: Value, start: Sequence[Size], shape: Sequence[Size], stride: Sequence[Size], fill: Any = None
    ) -> Value:
        """A strided slice. With `fill`, it may reach outside of `x`."""
        layer = self.layer("slice", x, [0] * x.ndim, [1] * x.ndim, [1] * x.ndim)
        self.sized(layer, start=(1, start), shape=(2, shape), stride=(3, stride))
        if fill is not None:
            layer.mode = self.trt.SampleMode.FILL
            layer.set_input(4, self.cast(fill, x.dtype).tensor)
        return self.output(layer, x.dtype)

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        if not shape:
            return x
        x = self.with_rank(x, len(shape))
        return self.window(x, [0] * x.ndim, shape, [int(size != 1) for size in x.static_shape])

    def arange(self, length: Size) -> Value:
        if isinstance(length, int):
            return self.constant(torch.arange(length))
        layer = self.layer("fill", (1,), self.trt.FillOperation.LINSPACE, self.trt.DataType.INT64)
        for index, operand in enumerate((self.vector([length]), self.constant(0), self.constant([1]))):
            layer.set_input(index, operand.tensor)
        return self.output(layer, torch.int64)

    def matmul(self, a: Value, b: Value, transpose_b: bool = False, exact: bool = False) -> Value:
        """Of two tensors that have at least two dimensions. `exact` is for where torch never uses TF32."""
        dtype, forms = a.dtype, self.trt.MatrixOperation
        a, b = self.aligned(a, b)

        def product(left: Value, right: Value) -> Value:
            return self.apply(
                "matrix_multiply", left, forms.NONE, right, forms.TRANSPOSE if transpose_b else forms.NONE
            )

        if dtype == torch.float16 and self.options.fp32_accumulation:
            # TensorRT reads these casts as a request to accumulate in FP32, and does not run them.
            return product(a.to(torch.float32), b.to(torch.float32)).to(dtype)
        return self.in_parts(product, a, b, True) if self.loses_bits(dtype, exact) else product(a, b)

    def loses_bits(self, dtype: torch.dtype, exact: bool = False) -> bool:
        """TensorRT for RTX multiplies in TF32 whatever its flag says."""
        return dtype == torch.float32 and (exact if self.tf32 else self.library.is_rtx)

    def in_parts(self, product: Callable[[Value, Value], Value], a: Value, b: Value, may_be_inputs: bool) -> Value:
        """Three products that restore the bits which TF32 loses."""
        (a_high, a_low), (b_high, b_low) = self.split(a, may_be_inputs), self.split(b, may_be_inputs)
        return product(a_high, b_high) + (product(a_high, b_low) + product(a_low, b_high))

    def split(self, x: Value, may_be_input: bool) -> tuple[Value, Value]:
        """The leading bits, which TF32 holds exactly, and the rest."""
        if x.constant is None:
            high = x.to(torch.bfloat16).to(torch.float32)
            return high, x - high
        # The builder holds several copies of each constant in host memory, and here there are two for each weight.
        stays_outside = may_be_input and self._stays_outside(x)
        whole = x.constant.to(self.device if stays_outside else "cpu")
        release(self.graph.weights.memory)
        leading, hold = whole.bfloat16().float(), self._from_outside if stays_outside else self.constant
        return hold(leading), hold(whole - leading)

    def table(self, x: Value) -> Value:
        """A weight that is only looked up in. The builder can do nothing with it but hold copies."""
        if not self._stays_outside(x):
            return x
        return self.shared(("table", x), lambda: self._from_outside(x.constant))

    def _stays_outside(self, x: Value) -> bool:
        return self.outside is not None and x.constant is not None and x.constant.numel() >= _LARGE_WEIGHT

    def _may_change(self, tensor: torch.Tensor) -> bool:
        """Integers may be sizes, which TensorRT must know as it builds."""
        return (
            self.refittable and tensor.is_floating_point() and bool(tensor.numel()) and self.packing.is_trained(tensor)
        )

    def _from_outside(self, weight: torch.Tensor) -> Value:
        assert self.outside is not None
        self.outside[name := f"weight_{len(self.outside)}"] = dense = weight.to(self.device).contiguous()
        self.packing.add_slot(name, dense)
        return Value(self, weight.dtype, self.raw.add_input(name, self.trt_dtype(weight.dtype), tuple(weight.shape)))
