"""Sizes that depend on data, as dims that the host measures while the program runs.

The op that decides such a size stays in PyTorch. What follows it sees one more dim, whose range comes from
the checks, so any back end can take it.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from kilnrt import torch_private
from kilnrt.backends.base import Target
from kilnrt.backends.pytorch import evaluate
from kilnrt.core import sizes
from kilnrt.core.inputs import Dim
from kilnrt.ir.bodies import CONTROL_FLOW
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import SYMBOLIC, ancestors, aten, is_computed, is_size, is_tensor, tensors, value
from kilnrt.ir.region import Region
from kilnrt.ir.tensors import placed
from kilnrt.passes.canonical import canonicalize
from kilnrt.passes.constants import fold_constants
from kilnrt.planner.checks import Checks, same_draws

# Keys in a node's metadata: the name of the dim that it gives, and that it decides or reads such a size.
_DIM, DECIDES_SIZE = "measured_dim", "decides_size"
RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_HEADROOM = (4, 2, 1)
_MAX_ELEMENTS = 2**31 - 1


class MeasuredGraph(Graph):
    """The signature's last dims are `measured`. Their nodes are computed ones, not placeholders."""

    def __post_init__(self) -> None:
        self.measured = {node.meta[_DIM]: node for node in self.fx.nodes if _DIM in node.meta}
        placeholders = list(self.fx.find_nodes(op="placeholder"))
        own = [dim.name for dim in self.signature.dims if dim.name not in self.measured]
        count = len(placeholders) - len(own)
        self.inputs = placeholders[:count]
        self.own_dims = dict(zip(own, placeholders[count:], strict=True))
        self.dims = self.own_dims | self.measured

    def prune(self) -> None:
        """A shape needs its measurement, though no edge shows that."""
        output = self.fx.output_node()
        results = output.args
        output.args = (*results, tuple(self.measured.values()))
        super().prune()
        output.args = results


def measurements(graph: Graph, nodes: Iterable[Node]) -> list[Node]:
    """The nodes that measure a size which these nodes, or their inputs, have."""
    if not isinstance(graph, MeasuredGraph):
        return []
    operands = {operand for node in nodes for operand in (node, *node.all_input_nodes)}
    names = {name for node in operands for number in _numbers(node) for name in sizes.dims_in(graph.expr(number))}
    return sorted(graph.measured[name] for name in names if name in graph.measured)


def measured_dims(region: Region) -> list[Node]:
    """The nodes that give a region the dims beyond the model's own."""
    return [node for node in region.graph.dims.values() if _DIM in node.meta]


def carve(graph: Graph, backend: str, nodes: list[Node], outputs: list[Any], capturable: bool = True) -> Region:
    """A region that sees only the dims that it is given. To eager PyTorch a measured size is a plain input."""
    capturable &= not any(_decides_on_host(graph, backend, node) for node in nodes)
    if not isinstance(graph, MeasuredGraph):
        return Region(graph, backend, nodes, outputs, capturable)
    needed = measurements(graph, [*nodes, *(item for item in outputs if isinstance(item, Node))])
    given = needed if backend != "eager" else []
    view = copy.copy(graph)
    view.dims = graph.own_dims | {node.meta[_DIM]: node for node in given}
    view.signature = replace(graph.signature, dims=graph.signature.dims_in(*view.dims))
    region = Region(view, backend, nodes, outputs, capturable and not needed)
    region.inputs = [node for node in region.inputs if node not in given]
    return region


def _decides_on_host(graph: Graph, backend: str, node: Node) -> bool:
    """An engine reads a branch's condition on the host too, and so the length of a loop that is not fixed."""
    if node.target in RECURRENT and backend == "tensorrt":
        sequence: Any = node.args[0]
        return not isinstance(graph.shape(sequence)[1 if node.args[-1] else 0], int)
    return node.target in CONTROL_FLOW


def leading_to(graph: Graph, results: list[Any]) -> Region:
    """The eager region that computes `results` from the graph's inputs."""
    steps = ancestors(item for item in results if isinstance(item, Node))
    return carve(graph, "eager", list(filter(is_computed, steps)), results)


def measure(source: Graph, checks: Checks, target: Target) -> Graph:
    """The graph with a dim for each size that depends on data, or `source` itself if it has none."""
    if not any(source.depends_on_data(node) for node in source.calls() if is_tensor(node)):
        return source
    plain = source.copy()
    _unify_symbols(plain)
    found, symbols, dims = _add_measurements(plain), dict(source.symbols), list(source.signature.dims)
    for (symbol, node), seen in zip(found.items(), _observe(plain, list(found.values()), checks, target), strict=True):
        if seen and seen[0] > 0:  # What is usually empty would always fall back, and take its neighbours with it.
            symbols[symbol] = node.meta[_DIM] = f"measured[{len(symbols) - len(source.symbols)}]"
            dims.append(Dim(symbols[symbol], min=max(min(seen), 2), opt=max(seen[0], 2), max=max(*seen, 2)))
    signature = replace(source.signature, dims=tuple(dims))
    graph = MeasuredGraph(plain.fx, signature, source.weights, source.device, source.mode, symbols)
    _use_dims(graph)
    shapes = _by_dim({("*", *map(graph.expr, t.shape)) for node in graph.calls() for t in tensors(node)})
    claims = _by_dim({("and", graph.expr(node.args[0])) for node in graph.calls(aten._assert_scalar.default)})
    widened = (_widened(graph, d, shapes[d.name], claims[d.name]) if d.name in graph.measured else d for d in dims)
    graph.signature = replace(signature, dims=tuple(widened))
    return graph


def _numbers(node: Node) -> list[Any]:
    """The symbolic numbers in a node's value."""
    numbers = [value(node), *(size for tensor in tensors(node) for size in tensor.shape)]
    return [number for number in numbers if isinstance(number, SYMBOLIC)]


def _symbols(numbers: Iterable[Any]) -> set[Any]:
    return {symbol for number in numbers for symbol in torch_private.sympy_expr(number).free_symbols}


def _unify_symbols(graph: Graph) -> None:
    """Where a pass has merged two `nonzero`s, the nodes after the second still carry a symbol that nothing makes."""
    known = set(graph.symbols)
    for node in graph.calls():
        if not _symbols(_numbers(node)) <= known:
            original = value(node)
            with contextlib.suppress(Exception):  # torch cannot always repeat what it concluded during the capture.
                graph.infer(node)
            if not _symbols(_numbers(node)) <= known:
                node.meta["val"] = original
                known |= _symbols(_numbers(node))


def _add_measurements(graph: Graph) -> dict[Any, Node]:
    """For each of torch's symbols that the data decides and a shape holds, the node that gives its value."""
    wanted = _symbols(n for node in graph.calls() if is_tensor(node) for n in _numbers(node)) - graph.symbols.keys()
    found = {}
    for node in graph.calls():
        for symbol in sorted(wanted & _symbols(_numbers(node)), key=str):
            wanted.remove(symbol)
            node.meta[DECIDES_SIZE] = True
            with graph.before(node.next, node):
                if reader := _read_size(graph, node, symbol):
                    reader.meta[DECIDES_SIZE] = True
                    found[symbol] = reader
    return found


def _read_size(graph: Graph, node: Node, symbol: Any) -> Node | None:
    def is_it(number: Any) -> bool:
        return isinstance(number, torch.SymInt) and torch_private.sympy_expr(number) == symbol

    result = value(node)
    if is_it(result):
        return node
    for index, tensor in enumerate(result if isinstance(result, tuple | list) else [result]):
        for axis, size in enumerate(getattr(tensor, "shape", ())):
            if is_it(size):
                holder = node if tensor is result else graph.call(operator.getitem, node, index)
                return graph.call(aten.sym_size.int, holder, axis)
    return None


def _observe(graph: Graph, nodes: list[Node], checks: Checks, target: Target) -> list[list[int]]:
    """Each size on every check, the usual one first."""
    region, rows = leading_to(graph, nodes), []
    for check in checks.checks:
        inputs = placed(check.inputs(), checks.signature, target.arrays.device)
        with same_draws(checks.draws_random):
            rows.append(evaluate(region, dict(zip(graph.inputs, inputs, strict=True)), check.sizes, target))
    return [[row[index] for row in rows] for index in range(len(nodes))]


def _use_dims(graph: MeasuredGraph) -> None:
    """Spell the nodes that have a measured size like all others. The model's assertions about it stay."""
    for node in graph.measured.values():
        size = graph.size(node)
        node.replace_all_uses_with(size, lambda user: not is_size(user))
    kept = (aten._assert_scalar.default,)
    nodes = [n for n in filter(is_computed, graph.fx.nodes) if DECIDES_SIZE not in n.meta and n.target not in kept]
    canonicalize(graph, [node for node in nodes if measurements(graph, [node])])
    fold_constants(graph)
    graph.prune()


def _by_dim(exprs: Iterable[sizes.Expr]) -> dict[str, list[sizes.Expr]]:
    """For each dim, the operands of the expressions that hold it."""
    found = defaultdict(list)
    for expr in exprs:
        for name in sizes.dims_in(expr) if None not in expr else ():
            found[name].append(expr[1:])
    return found


def _widened(graph: MeasuredGraph, dim: Dim, shapes: list[sizes.Expr], claims: list[sizes.Expr]) -> Dim:
    """The range that the checks saw, with as much room on each side as the model's shapes allow."""
    claims = [claim for (claim,) in claims if sizes.dims_in(claim) == {dim.name}]
    largest = {other.name: other.max for other in graph.signature.dims_in(*itertools.chain(*shapes))}

    def first_valid(candidates: Sequence[int], otherwise: int) -> int:
        return next((size for size in candidates if _is_valid(largest | {dim.name: size}, shapes, claims)), otherwise)

    low = first_valid([1 << power for power in range(dim.min.bit_length())], dim.min)
    return Dim(dim.name, min=low, opt=dim.opt, max=first_valid([dim.max * times for times in _HEADROOM], dim.max))


def _is_valid(named: dict[str, int], shapes: Collection[Sequence[sizes.Expr]], claims: list[sizes.Expr]) -> bool:
    if not all(sizes.evaluate(claim, named) for claim in claims):
        return False
    found = [[sizes.evaluate(size, named) for size in shape] for shape in shapes]
    return all(min(shape) > 0 and math.prod(shape) <= _MAX_ELEMENTS for shape in found)
