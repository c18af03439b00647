"""Gives each operation one spelling, so that patterns and converters have few to know.

Every view becomes `reshape`, `permute`, `slice` or `expand`, every change of type `_to_copy`, every
convolution `convolution`, and every product with a weight matrix `linear`. Sizes become functions of the dims.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node

from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import (
    SYMBOLIC,
    arguments,
    aten,
    fill_arguments,
    is_aten,
    is_op,
    is_size,
    is_tensor,
    is_weight,
    substitute,
    value,
)
from kilnrt.torch_private import is_contiguous

Rule = Callable[..., Any]
_RULES: dict[Any, Rule] = {}
_READS_STRIDES = (aten.as_strided.default, aten.as_strided_copy.default, aten.view_as_complex.default, aten.view.dtype)
_REARRANGING = (aten.permute.default, aten.reshape.default, aten.slice.Tensor, aten.flip.default)
_NO_EFFECT = (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)


def canonicalize(graph: Graph, nodes: Iterable[Node] | None = None) -> None:
    nodes = graph.calls() if nodes is None else list(nodes)
    for node in nodes:
        if node.target in _READS_STRIDES or (not is_aten(node) and node.target is not operator.getitem):
            _keep_layouts(graph, node)
    for node in nodes:
        graph.skip_stand_ins(node)
        fill_arguments(node)
        with graph.before(node):
            _rewrite(graph, node)


def _rewrite(graph: Graph, node: Node) -> None:
    if node.target in _NO_EFFECT or (node.target is aten._assert_scalar.default and _is_known(graph, node.args[0])):
        graph.fx.erase_node(node)  # Assumptions about the dims are in the signature's conditions.
    elif isinstance(value(node), (*SYMBOLIC, int, float)) and not is_size(node):
        if not graph.depends_on_data(node):
            graph.replace(node, graph.size(node))
    elif node.target in _RULES:
        new = _RULES[node.target](graph, node, *node.args)
        if new is not None:
            graph.replace(node, new)


def _is_known(graph: Graph, number: Any) -> bool:
    return graph.expr(number) is not None


def _keep_layouts(graph: Graph, node: Node) -> None:
    """A custom op may rely on a contiguous input, which no rewrite or back end otherwise promises."""
    dense = [source for source in node.all_input_nodes if is_tensor(source) and is_contiguous(value(source))]
    with graph.before(node):
        kept = {source: graph.call(aten.contiguous.default, source, like=source) for source in dense}
    substitute(node, lambda source: kept.get(source, source))


def rule(*ops: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, function))
        return function

    return register


@rule(aten.alias.default, aten.clone.default, aten.contiguous.default, aten.detach.default,
      aten.lift_fresh_copy.default, aten.dropout.default, aten.feature_dropout.default,
      aten.alpha_dropout.default, aten.feature_alpha_dropout.default)  # fmt: skip
def _identity(graph: Graph, node: Node, x: Node, *_: Any) -> Node:
    return x


@rule(aten._to_copy.default, aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other, aten.type_as.default)
def _convert(graph: Graph, node: Node, x: Node, *_: Any) -> Node:
    if value(x).device != value(node).device:
        return graph.call(aten._to_copy.default, x, dtype=value(node).dtype, device=value(node).device, like=node)
    return _cast_early(graph, x, value(node).dtype)


def _cast_early(graph: Graph, x: Any, dtype: torch.dtype) -> Node:
    """TensorRT can only cast bytes, so an image is widened before it is rearranged."""
    widens, moves = value(x).dtype == torch.uint8 != dtype, []
    while widens and is_op(x, *_REARRANGING) and not graph.depends_on_data(x):
        moves.append(x)
        x = x.args[0]
    x = graph.cast(x, dtype)
    for move in reversed(moves):
        x = graph.call(move.target, x, *move.args[1:])
    return x


@rule(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.view_as.default,
      aten.reshape_as.default, aten.flatten.using_ints, aten.unflatten.int, aten.unsqueeze.default,
      aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.ravel.default,
      aten.view_copy.default)  # fmt: skip
def _reshape(graph: Graph, node: Node, x: Node, *rest: Any) -> Node | None:
    if graph.depends_on_data(node):
        is_view = is_op(node, aten.view.default, aten._unsafe_view.default)
        return graph.call(aten.reshape.default, x, *rest, like=node) if is_view else None
    while is_op(x, aten.reshape.default):
        x = x.args[0]  # type: ignore[assignment]
    return x if graph.shape(x) == graph.shape(node) else graph.reshape(x, value(node).shape, like=node)


@rule(aten.expand.default, aten.expand_as.default, aten.broadcast_to.default)
def _expand(graph: Graph, node: Node, x: Node, *_: Any) -> Node | None:
    if graph.depends_on_data(node):
        return None
    shape = [graph.size(size) for size in value(node).shape]
    return x if graph.shape(x) == graph.shape(node) else graph.call(aten.expand.default, x, shape, like=node)


@rule(aten.permute.default, aten.permute_copy.default)
def _permute(graph: Graph, node: Node, x: Node, order: list[int]) -> Node:
    order = [axis % len(order) for axis in order]
    if is_op(x, aten.permute.default):
        x, order = x.args[0], [x.args[1][axis] for axis in order]  # type: ignore[assignment,index,misc]
    return x if order == sorted(order) else graph.call(aten.permute.default, x, order, like=node)


@rule(aten.transpose.int, aten.swapaxes.default, aten.t.default, aten.mT.default)
def _transpose(graph: Graph, node: Node, x: Node, first: int = -2, second: int = -1) -> Node:
    order = list(range(value(x).ndim))
    if len(order) > 1:
        order[first], order[second] = order[second], order[first]
    return _permute(graph, node, x, order)


@rule(aten.slice.Tensor)
def _slice(graph: Graph, node: Node, x: Node, axis: int, start: Any, end: Any, step: Any) -> Node | None:
    whole = start in (None, 0) and step == 1 and (end is None or (isinstance(end, int) and end >= 2**62))
    return x if whole else None


@rule(aten.narrow.default, aten.narrow_copy.default)
def _narrow(graph: Graph, node: Node, x: Node, axis: int, start: Any, length: Any) -> Node | None:
    if not isinstance(start, int) or start < 0 or graph.depends_on_data(node):
        return None
    return graph.call(aten.slice.Tensor, x, axis, start, graph.size(value(length) + start), 1, like=node)


@rule(aten.pad.default, aten.constant_pad_nd.default)
def _pad(graph: Graph, node: Node, x: Node, amounts: list[Any], *rest: Any) -> Node | None:
    if all(amount == 0 for amount in amounts):
        return x
    is_constant = node.target is aten.pad.default and rest[0] == "constant"
    return graph.call(aten.constant_pad_nd.default, x, amounts, rest[1] or 0, like=node) if is_constant else None


@rule(aten.cat.default, aten.concat.default, aten.concatenate.default)
def _cat(graph: Graph, node: Node, parts: list[Node], axis: int) -> Node | None:
    """Empty parts go, such as the one that a cache of keys starts from."""
    kept = [part for part in parts if 0 not in graph.shape(part)]
    if not kept or (len(kept) == len(parts) > 1 and node.target is aten.cat.default):
        return None
    kept = [graph.cast(part, value(node).dtype) for part in kept]
    return kept[0] if len(kept) == 1 else graph.call(aten.cat.default, kept, axis, like=node)


@rule(aten.select.int)
def _select(graph: Graph, node: Node, x: Node, axis: int, index: Any) -> Node | None:
    if not isinstance(index, int) or graph.depends_on_data(node):
        return None
    row = graph.call(aten.slice.Tensor, x, axis, index, None if index == -1 else index + 1, 1)
    return graph.reshape(row, value(node).shape, like=node)


@rule(aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default, aten.unbind.int, aten.unbind_copy.int)
def _split(graph: Graph, node: Node, x: Node, *_: Any) -> None:
    if graph.depends_on_data(node) or graph.depends_on_data(x):
        return
    axis, unbinds = arguments(node)["dim"], is_op(node, aten.unbind.int, aten.unbind_copy.int)
    starts: list[Any] = [0]
    for part in value(node):
        starts.append(starts[-1] + (1 if unbinds else part.shape[axis]))
    part = None  # The slices of an unbind are all alike.
    for user in list(node.users):
        index: Any = user.args[1]
        start, end = map(graph.size, starts[index : index + 2])
        part = graph.call(aten.slice.Tensor, x, axis, start, end, 1, like=part if unbinds else user)
        graph.redirect(user, graph.reshape(part, value(user).shape, like=user) if unbinds else part)


@rule(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default, aten.conv1d.padding, aten.conv2d.padding,
      aten.conv3d.padding, aten.conv_transpose1d.default, aten.conv_transpose2d.input,
      aten.conv_transpose3d.input)  # fmt: skip
def _convolution(graph: Graph, node: Node, x: Node, weight: Node, bias: Node | None, *_: Any) -> Node | None:
    given, rank = arguments(node), value(weight).ndim - 2
    if graph.depends_on_data(node):
        return None

    def per_axis(setting: Any) -> list[Any]:
        return [0] * rank if not setting or isinstance(setting, str) else list(setting) * (rank // len(setting))

    stride, padding, dilation, extra = (
        per_axis(given.get(name)) for name in ("stride", "padding", "dilation", "output_padding")
    )
    if given["padding"] == "same":
        spans = [gap * (width - 1) for gap, width in zip(dilation, value(weight).shape[2:], strict=True)]
        if not all(isinstance(span, int) for span in spans):
            return None
        padding, odd = [span // 2 for span in spans], [side for span in spans[::-1] for side in (0, span % 2)]
        x = graph.call(aten.constant_pad_nd.default, x, odd, 0) if any(odd) else x
    settings = (stride, padding, dilation, "output_padding" in given, extra, given["groups"])
    if value(x).ndim == rank + 2:
        return graph.call(aten.convolution.default, x, weight, bias, *settings, like=node)
    batch = graph.call(aten.convolution.default, graph.reshape(x, [1, *value(x).shape]), weight, bias, *settings)
    return graph.reshape(batch, value(node).shape, like=node)


@rule(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor)
def _broadcasting(graph: Graph, node: Node, *operands: Any) -> Node | None:
    """An operand that was filled or expanded to the other's shape is left to broadcast."""
    if not all(map(is_tensor, operands)) or graph.depends_on_data(node):
        return None
    dtype = value(node).dtype
    if dtype == torch.bool or any(value(operand).dtype != dtype for operand in operands):
        return None
    commutes = node.target is not aten.sub.Tensor and node.kwargs.get("alpha", 1) == 1
    for x, other in [operands, operands[::-1]][: 1 + commutes]:
        if graph.shape(x) != graph.shape(node):
            continue
        if is_op(other, aten.expand.default):
            return graph.call(node.target, x, other.args[0], like=node, **node.kwargs)
        if (number := _filling(other)) is not None:
            stored = torch.full((), number, dtype=dtype).item()
            is_neutral = stored == (1 if node.target is aten.mul.Tensor else 0)
            return x if is_neutral else graph.call(node.target, x, stored, like=node, **node.kwargs)
    return None


def _filling(node: Any) -> float | None:
    if is_op(node, aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default):
        return 0
    if is_op(node, aten.ones.default, aten.ones_like.default, aten.new_ones.default):
        return 1
    is_full = is_op(node, aten.full.default, aten.full_like.default, aten.new_full.default)
    return node.args[-1] if is_full and isinstance(node.args[-1], int | float) else None


@rule(aten.addmm.default)
def _addmm(graph: Graph, node: Node, bias: Node, x: Node, matrix: Node) -> Node | None:
    if any(factor != 1 for factor in node.kwargs.values()) or graph.shape(bias) != graph.shape(node)[1:]:
        return None
    return _linear(graph, node, x, matrix, bias)


@rule(aten.mm.default, aten.matmul.default)
def _linear(graph: Graph, node: Node, x: Node, matrix: Node, bias: Node | None = None) -> Node | None:
    stored = matrix.args[0] if is_op(matrix, aten.permute.default) else matrix
    if not is_weight(stored) or value(matrix).ndim != 2:
        return None
    weight = stored if stored is not matrix else graph.call(aten.permute.default, matrix, [1, 0])
    return graph.call(aten.linear.default, x, weight, bias, like=node)


def _first_result(graph: Graph, node: Node, op: Any, *args: Any) -> None:
    """An op's other results are for training, and its spelling without them has the faster kernels."""
    for user in list(node.users):
        if user.args[1] == 0:
            graph.redirect(user, graph.call(op, *args, like=user))


@rule(aten._native_batch_norm_legit_no_training.default)
def _batch_norm(graph: Graph, node: Node, *args: Any) -> None:
    *tensors, momentum, epsilon = args
    _first_result(graph, node, aten.batch_norm.default, *tensors, False, momentum, epsilon, False)


@rule(aten.native_layer_norm.default)
def _layer_norm(graph: Graph, node: Node, *args: Any) -> None:
    _first_result(graph, node, aten.layer_norm.default, *args)


@rule(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def _max_pool(graph: Graph, node: Node, *args: Any) -> None:
    if not any(user.args[1] for user in node.users):
        op = aten.max_pool2d if node.target is aten.max_pool2d_with_indices.default else aten.max_pool3d
        _first_result(graph, node, op.default, *args)


@rule(aten._softmax.default, aten.softmax.int)
def _softmax(graph: Graph, node: Node, x: Node, axis: int, *_: Any) -> Node:
    return graph.call(aten.softmax.int, graph.cast(x, value(node).dtype), axis, like=node)


@rule(aten.copy.default)
def _copy(graph: Graph, node: Node, target: Node, source: Any, *_: Any) -> Node | None:
    if not isinstance(value(source), torch.Tensor) or value(source).device != value(node).device:
        return None
    return _expand(graph, node, graph.cast(source, value(node).dtype))
