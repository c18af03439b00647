"""Graphs as JSON data.

`torch.fx` turns a graph into Python source, so nothing from a file may reach it as a name: nodes are
numbered, ops come from an allow-list, and keywords must be identifiers.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import msgspec
import torch
from torch import fx

from kilnrt import torch_private
from kilnrt.core import limits, sizes
from kilnrt.core.errors import FileError
from kilnrt.core.signature import Signature
from kilnrt.ir import allowed
from kilnrt.ir.catalog import Catalog
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import ancestors, dtype_name, is_size, is_weight, value
from kilnrt.ir.origins import Origin, origins
from kilnrt.ir.weights import Weights

_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_WEIGHT_NAME = re.compile(r"w\d+")


def torch_constant(name: str) -> Any:
    """A dtype, layout or memory format, by its name in `torch`."""
    constant = vars(torch).get(name)
    if not isinstance(constant, _ENUMS):
        raise ValueError(f"{name!r} is not a torch type")
    return constant


def encode(nodes: Iterable[fx.Node], device: torch.device) -> list[dict[str, Any]]:
    """`device` is written as "main", so that a reader can put its own in that place."""
    numbers: dict[fx.Node, int] = {}

    def argument(item: Any) -> Any:
        if isinstance(item, fx.Node):
            return {"node": numbers[item]}
        if isinstance(item, tuple | list):
            return {"tuple": list(map(argument, item))} if isinstance(item, tuple) else list(map(argument, item))
        if isinstance(item, dict):
            return {"dict": {key: argument(entry) for key, entry in item.items()}}
        if isinstance(item, torch.device):
            return {"device": "main" if item.type == device.type else "cpu"}
        if isinstance(item, _ENUMS):
            return {"torch": dtype_name(item)}
        if isinstance(item, complex):
            return {"complex": [item.real, item.imag]}
        return {"op": allowed.name_of(item)} if callable(item) else item

    records: list[dict[str, Any]] = []
    for node in nodes:
        record: dict[str, Any]
        if node.op == "placeholder":
            record = {"input": node.meta.get("source")}
        elif node.op == "output":
            record = {"output": argument(node.args[0])}
        elif is_weight(node):
            record = {"weight": node.target}
        elif node.op == "get_attr":
            record = {"body": encode(node.meta["body"].nodes, device)}
        else:
            kwargs = {name: argument(item) for name, item in node.kwargs.items()}
            record = {"op": allowed.name_of(node.target), "args": argument(list(node.args)), "kwargs": kwargs}
            record["origins"] = [list(vars(origin).values()) for origin in origins(node)]
        numbers[node] = len(records)
        records.append(record)
    return records


def decode(records: list[dict[str, Any]], device: torch.device, depth: int = 0) -> fx.Graph:
    """A graph without types. It raises `ValueError`, `TypeError` or `LookupError` on malformed data."""
    limits.NODES.require(len(records), "The file's graph", FileError)
    limits.BODY_DEPTH.require(depth, "The file's graph", FileError)
    graph = fx.Graph()
    nodes: list[fx.Node] = []

    def argument(item: Any) -> Any:
        match item:
            case list():
                return list(map(argument, item))
            case {"node": int(number)}:
                return nodes[number]
            case {"tuple": list(items)}:
                return tuple(map(argument, items))
            case {"dict": dict(items)}:
                return {key: argument(entry) for key, entry in items.items()}
            case {"device": "main" | "cpu" as name}:
                return device if name == "main" else torch.device("cpu")
            case {"torch": str(name)}:
                return torch_constant(name)
            case {"complex": [real, imaginary]}:
                return complex(real, imaginary)
            case {"op": str(name)}:
                return allowed.lookup(name)
            case dict():
                raise ValueError(f"unknown argument {item!r:.80}")
        return item

    for record in records:
        match record:
            case {"input": source}:
                node = graph.placeholder(f"input_{len(nodes)}")
                node.meta["source"] = source
            case {"output": results}:
                node = graph.output(argument(results))
            case {"weight": str(name)} if _WEIGHT_NAME.fullmatch(name):
                node = graph.get_attr(name)
            case {"body": list(body)}:
                node = graph.get_attr(f"body_{len(nodes)}")
                node.meta["body"] = decode(body, device, depth + 1)
            case {"op": str(name), "args": list(args), "kwargs": dict(kwargs)} if all(map(str.isidentifier, kwargs)):
                node = graph.call_function(allowed.lookup(name), tuple(argument(args)), argument({"dict": kwargs}))
                node.meta["origins"] = tuple(Origin(*origin) for origin in record["origins"])
            case _:
                raise ValueError(f"unknown node {record!r:.80}")
        nodes.append(node)
    return graph


def encode_graph(graph: Graph) -> dict[str, Any]:
    weights = graph.weights
    recipes = ancestors(weights.nodes[name] for name in weights.values)
    return {
        "nodes": encode(graph.fx.nodes, graph.device),
        "recipes": encode(recipes, graph.device),
        "recipe_names": [node.name for node in recipes],
        "host_weights": [name for name in weights.values if value(weights.nodes[name]).device != graph.device],
        "catalog": msgspec.to_builtins(weights.catalog),
    }


def decode_graph(
    data: dict[str, Any], signature: Signature, tensors: dict[str, torch.Tensor], device: torch.device
) -> Graph:
    """The whole graph with its types inferred afresh, ready to be planned for `device`."""
    mode = torch_private.new_fake_mode()
    dims = {d.name: torch_private.new_size(mode, f"d{i}", max(d.opt, 2), d.max) for i, d in enumerate(signature.dims)}
    symbols = {torch_private.sympy_expr(size): name for name, size in dims.items()}
    for condition in signature.conditions:
        torch_private.assume(sizes.evaluate(condition, dims, _SYMBOLIC_OPERATIONS))

    def fake(shape: Any, dtype: torch.dtype, on_host: bool) -> torch.Tensor:
        with mode:
            return torch.empty(shape, dtype=dtype, device="cpu" if on_host else device)

    weights = Weights(decode(data["recipes"], device), values=tensors, catalog=decode_catalog(data))
    for name, node in zip(data["recipe_names"], weights.recipes.nodes, strict=True):
        weights.add(node, name)
        if name in tensors:
            node.meta["val"] = fake(tensors[name].shape, tensors[name].dtype, name in data["host_weights"])
    graph = Graph(decode(data["nodes"], device), signature, weights, device, mode, symbols)
    for node, spec in zip(graph.inputs, signature.inputs + signature.state, strict=True):
        shape = [sizes.evaluate(size, dims) for size in spec.shape]
        node.meta["val"] = fake(shape, torch_constant(spec.dtype), spec.on_host)
    for name, node in graph.dims.items():
        node.meta["val"] = dims[name]
    for node in graph.fx.nodes:
        if is_weight(node):
            node.meta["val"] = value(weights.nodes[str(node.target)])
        elif is_size(node):
            node.meta["val"] = sizes.evaluate(node.args[0], dims, _SYMBOLIC_OPERATIONS)
        elif node.op == "get_attr":
            node.meta["val"] = to_module(node.meta["body"], {})
        elif node.op == "call_function":
            graph.infer(node)
    return graph


def decode_catalog(data: dict[str, Any]) -> Catalog:
    return msgspec.convert(data.get("catalog", {}), Catalog)


def to_module(graph: fx.Graph, weights: dict[str, torch.Tensor]) -> fx.GraphModule:
    attributes: dict[str, Any] = {}
    for node in graph.find_nodes(op="get_attr"):
        body = node.meta.get("body")
        attributes[node.target] = weights[node.target] if body is None else to_module(body, weights)
    return fx.GraphModule(attributes, graph)


# Python's own versions would turn a symbolic size into the number that it was traced with.
_SYMBOLIC_OPERATIONS = sizes.OPERATIONS | {
    "max": torch.sym_max,
    "min": torch.sym_min,
    "not": torch.sym_not,
    "float": torch.sym_float,
    "**": lambda base, exponent: torch.sym_float(base) ** exponent,
}
