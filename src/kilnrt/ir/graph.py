"""A model's graph, and the means to rewrite it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from kilnrt import torch_private
from kilnrt.core import sizes
from kilnrt.core.signature import Signature
from kilnrt.ir import inference
from kilnrt.ir.nodes import (
    SYMBOLIC,
    aten,
    fill_arguments,
    is_random,
    is_weight,
    substitute,
    tensors,
    tf32_is_on,
    value,
)
from kilnrt.ir.origins import Origin, origins
from kilnrt.ir.symbolic import from_sympy
from kilnrt.ir.weights import Weights

_MANY_OPERANDS = 128


@dataclass(eq=False)
class Graph:
    """The placeholders are the signature's inputs, its state, and then its dims as integers.

    Each node has a fake value in `meta["val"]` and its origins in `meta["origins"]`. A `get_attr` node
    is a weight, or a branch or loop body held in `meta["body"]`. `device` is where the source ran; it
    stands for the target device, and a tensor anywhere else is on the host.
    """

    fx: fx.Graph
    signature: Signature
    weights: Weights
    device: torch.device
    mode: torch_private.FakeTensorMode
    symbols: dict[Any, str]
    _origins: tuple[Origin, ...] = ()
    _sizes: dict[sizes.Expr, Node] = field(default_factory=dict)
    _exprs: dict[Any, sizes.Expr | None] = field(default_factory=dict)
    _stand_ins: set[Node] = field(default_factory=set)
    _types: dict[Any, torch.Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        placeholders = list(self.fx.find_nodes(op="placeholder"))
        count = len(placeholders) - len(self.signature.dims)
        self.inputs: list[Node] = placeholders[:count]
        self.dims = {dim.name: node for dim, node in zip(self.signature.dims, placeholders[count:], strict=True)}

    @property
    def _last_placeholder(self) -> Node:
        return self.fx.find_nodes(op="placeholder")[-1]

    @property
    def outputs(self) -> list[Any]:
        return list(self.fx.output_node().args[0])  # type: ignore[arg-type]

    def copy(self) -> Graph:
        """A graph for one plan to rewrite. The weights are shared, and recipes only ever grow."""
        copied = fx.Graph()
        copied.output(copied.graph_copy(self.fx, {}))
        return type(self)(copied, self.signature, self.weights, self.device, self.mode, self.symbols)

    def calls(self, *ops: Any) -> list[Node]:
        """The nodes that call any of `ops`, or all calls, in order."""
        return [n for n in self.fx.nodes if n.op == "call_function" and (not ops or n.target in ops)]

    def count(self, *ops: Any) -> int:
        """Unlike `calls`, this does not walk the graph, so every region can ask."""
        return sum(len(self.fx.find_nodes(op="call_function", target=op, sort=False)) for op in ops)

    def allows_tf32(self) -> bool:
        """torch has one setting for convolutions and one for products. The more frequent kind decides."""
        products = self.count(aten.linear.default, aten.matmul.default, aten.bmm.default)
        return tf32_is_on(for_convolutions=self.count(aten.convolution.default) > products)

    def expr(self, number: Any) -> sizes.Expr | None:
        """A number, or a node that holds one, in terms of the dims. `None` if it depends on data."""
        if type(number) is int or not isinstance(number := value(number), SYMBOLIC):
            return number
        if (expr := torch_private.sympy_expr(number)) not in self._exprs:
            self._exprs[expr] = from_sympy(expr, self.symbols)
        return self._exprs[expr]

    def shape(self, node: Node) -> tuple[sizes.Expr, ...]:
        return tuple(map(self.expr, value(node).shape))

    def depends_on_data(self, node: Node) -> bool:
        """Whether the host must read a tensor to learn this node's value or its shape."""
        if isinstance(value(node), SYMBOLIC):
            return self.expr(node) is None
        return any(None in map(self.expr, tensor.shape) for tensor in tensors(node))

    @contextmanager
    def before(self, node: Node, *also_replaced: Node) -> Iterator[None]:
        """New nodes go in front of `node`, and take the origins of all the given nodes."""
        outer, self._origins = self._origins, origins(node, *also_replaced)
        with self.fx.inserting_before(node):
            yield
        self._origins = outer

    def call(self, op: Any, *args: Any, like: Node | None = None, **kwargs: Any) -> Node:
        """Add a node. `like` names one with the same shape and type, which saves inferring them."""
        node = self.fx.call_function(op, args, kwargs)
        fill_arguments(node)
        node.meta["origins"] = self._origins
        if like is None:
            self.infer(node)
        else:
            node.meta["val"] = value(like)
        return node

    def infer(self, node: Node) -> None:
        inference.infer(node, self.mode, self._types)

    def size(self, number: Any) -> Any:
        """A number as an argument: itself if fixed, else a node that computes it from the dims."""
        expr = self.expr(number)
        if not sizes.dims_in(expr):
            return sizes.evaluate(expr, {})
        if expr not in self._sizes:
            dims = {name: self.dims[name] for name in sorted(sizes.dims_in(expr))}
            with self.fx.inserting_after(max(*dims.values(), self._last_placeholder)):
                self._sizes[expr] = self.fx.call_function(sizes.evaluate, (expr, dims))
            self._sizes[expr].meta["val"] = value(number)
        return self._sizes[expr]

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if value(node).dtype == dtype else self.call(aten._to_copy.default, node, dtype=dtype)

    def reshape(self, node: Node, shape: Sequence[Any], like: Node | None = None) -> Node:
        return self.call(aten.reshape.default, node, [self.size(size) for size in shape], like=like)

    def replace(self, old: Node, new: Any) -> None:
        """`new` is a node or a plain number. What only `old` needed goes with the next `prune`."""
        self.redirect(old, new)
        self.fx.erase_node(old)

    def redirect(self, old: Node, new: Any) -> None:
        """As `replace`, but `old` stays in the graph until the next `prune`.

        fx rebuilds all of a node's arguments to change one. So until then, a node with very many operands reads
        each through a stand-in.
        """
        for user in [user for user in old.users if len(user.all_input_nodes) > _MANY_OPERANDS]:
            with self.before(user):
                stand_ins = {n: self.call(aten.alias.default, n, like=n) for n in user.all_input_nodes}
            self._stand_ins.update(stand_ins.values())
            substitute(user, stand_ins.__getitem__)
        if isinstance(new, Node):
            old.replace_all_uses_with(new)
        for user in list(old.users):
            substitute(user, lambda source: new if source is old else source)

    def skip_stand_ins(self, node: Node) -> None:
        while self._stand_ins and not self._stand_ins.isdisjoint(node.all_input_nodes):
            substitute(node, lambda source: source.args[0] if source in self._stand_ins else source)

    def prune(self) -> None:
        """Remove dead nodes and weights. A random draw stays, because it moves the generator on."""
        for user in dict.fromkeys(user for stand_in in self._stand_ins for user in stand_in.users):
            self.skip_stand_ins(user)
        self._stand_ins.clear()
        for node in reversed(self.fx.nodes):
            is_dead = not node.users and node.op in ("call_function", "get_attr")
            if is_dead and node.target is not aten._assert_scalar.default and not is_random(node):
                self.fx.erase_node(node)
        self._sizes = {expr: node for expr, node in self._sizes.items() if node.users}

    def __str__(self) -> str:
        return "\n".join(self._line(node) for node in self.fx.nodes)

    def _line(self, node: Node) -> str:
        types = [f"{t.dtype}[{', '.join(sizes.text(self.expr(s)) for s in t.shape)}]" for t in tensors(node)]
        source = self.weights.sources(str(node.target)) if is_weight(node) else origins(node)
        return f"{node.format_node()}  # {' '.join(types)} {', '.join(map(str, source))}"
