"""Questions about nodes, and about what they depend on."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import sympy
import torch
from torch.fx import Node

from kilnrt.core import sizes
from kilnrt.torch_private import OpOverload, schema, size_hint, sympy_expr

aten = torch.ops.aten
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def value(node: Any) -> Any:
    """The fake tensor or symbolic number that a node computes. Any other argument is its own value."""
    return node.meta.get("val") if isinstance(node, Node) else node


def form(node: Node) -> tuple[torch.dtype, int]:
    """A tensor's type and rank, which promotion and broadcasting can change."""
    return value(node).dtype, value(node).ndim


def is_op(node: Any, *ops: Any) -> bool:
    return isinstance(node, Node) and node.target in ops


def is_tensor(node: Any) -> bool:
    return isinstance(value(node), torch.Tensor)


def is_weight(node: Any) -> bool:
    return isinstance(node, Node) and node.op == "get_attr" and "body" not in node.meta


def has_stored_weights(layer: Node) -> bool:
    """Whether the weight and the bias of a linear layer or a convolution are weights, not computed values."""
    return all(is_weight(item) for item in layer.args[1:3] if item is not None)


def is_size(node: Any) -> bool:
    """Whether a node is a number that the dims alone decide."""
    return is_op(node, sizes.evaluate)


def is_computed(node: Node) -> bool:
    """Whether a node is work for a back end, as opposed to an input, an output, a weight or a size."""
    return node.op == "call_function" and not is_size(node)


def is_aten(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "aten"


def is_random(node: Node) -> bool:
    if node.target is aten.scaled_dot_product_attention.default:
        return arguments(node)["dropout_p"] > 0
    return isinstance(node.target, OpOverload) and _draws(node.target) and bool(arguments(node).get("train", True))


def tf32_is_on(for_convolutions: bool) -> bool:
    settings: Any = torch.backends.cudnn.conv if for_convolutions else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return settings.fp32_precision == "tf32"


def is_multiple(size: Any, other: Any, factor: float = 1) -> bool:
    """Whether `size` is `factor` times `other` whatever the dims are. Unlike `==`, this assumes nothing new."""
    size, other = (sympy_expr(number) if isinstance(number, torch.SymInt) else number for number in (size, other))
    numerator, denominator = factor.as_integer_ratio()
    difference = size * denominator - other * numerator
    return (difference if isinstance(difference, int) else sympy.expand(difference)) == 0


def usual_size(size: Any) -> int:
    """A size that depends on data has no example, and counts as 1."""
    return (size_hint(size) or 1) if isinstance(size, torch.SymInt) else size


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def tensors(node: Node) -> Iterator[torch.Tensor]:
    """The one or several fake tensors that a node produces."""
    result = value(node)
    for item in result if isinstance(result, tuple | list) else [result]:
        if isinstance(item, torch.Tensor):
            yield item


def op_name(node: Node) -> str:
    target = node.target
    return str(target) if isinstance(target, OpOverload) else getattr(target, "__name__", str(target))


def producer(node: Any) -> Node:
    """The node that did the work, seen through the `getitem` that picks one of its results."""
    return producer(node.args[0]) if node.target is operator.getitem else node


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def arguments(node: Node) -> dict[str, Any]:
    """A node's arguments by the names in its op's schema, with defaults filled in."""
    if not isinstance(node.target, OpOverload):
        return {}
    defaults = _defaults(node.target)
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def fill_arguments(node: Node) -> None:
    """Make every argument that can be positional so, which lets patterns index `node.args`."""
    if isinstance(node.target, OpOverload) and len(node.args) < len(names := _positional(node.target)):
        given = arguments(node)
        node.args = tuple(given[name] for name in names)
        node.kwargs = {name: argument for name, argument in node.kwargs.items() if name not in names}


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """`roots` and all that they depend on, in the graph's order. The search ends at a `stop` node."""
    seen = set(pending := list(roots))
    while pending:
        node = pending.pop()
        if not stop(node):
            fresh = [source for source in node.all_input_nodes if source not in seen]
            seen.update(fresh)
            pending += fresh
    return sorted(seen)


def descendants(nodes: Iterable[Node], is_root: Callable[[Node], Any]) -> set[Node]:
    """The roots among `nodes`, which are in the graph's order, and all of those that depend on one."""
    found: set[Node] = set()
    for node in nodes:
        if not found.isdisjoint(node.all_input_nodes) or is_root(node):
            found.add(node)
    return found


def readers(node: Node, through: Sequence[Any]) -> list[Node]:
    """The users of a node, and of all that the ops in `through` make of it."""
    found, pending = dict.fromkeys(node.users), list(node.users)
    for user in pending:
        if user.target in through:
            pending += (later for later in user.users if later not in found)
            found.update(user.users)
    return list(found)


def substituted(node: Node, lookup: Callable[[Node], Any]) -> tuple[Any, Any]:
    """A node's positional and keyword arguments, with what `lookup` gives in place of each input."""
    return torch.fx.map_arg((node.args, node.kwargs), lookup)


def substitute(node: Node, lookup: Callable[[Node], Any]) -> None:
    node.args, node.kwargs = substituted(node, lookup)


def apply(node: Node, lookup: Callable[[Node], Any]) -> Any:
    """Call a node's op, with `lookup` giving the value of each input."""
    args, kwargs = substituted(node, lookup)
    return node.target(*args, **kwargs)  # type: ignore[operator]


@cache
def _draws(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


@cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in schema(op).arguments}


@cache
def _positional(op: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in schema(op).arguments if not argument.kwarg_only)
