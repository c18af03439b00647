"""From an ONNX file to the imported graph."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto

from kilnrt.core import limits
from kilnrt.core.errors import CaptureError, summary
from kilnrt.frontends.imported.files import open_model
from kilnrt.frontends.imported.graph import Block, Declared, Model, Node, Shape
from kilnrt.frontends.imported.table import Unsupported
from kilnrt.frontends.onnx import functions
from kilnrt.frontends.onnx.ops import OPS
from kilnrt.frontends.onnx.runtime import OnnxRuntime, is_installed
from kilnrt.frontends.onnx.types import DTYPES, NARROW, from_sparse, to_tensor, type_name

_OLDEST_OPSET = 7
_LARGEST_FILE = 2**31 - 1
_LARGEST_FLOAT = torch.finfo(torch.float32).max
_KEEPS_TYPE = ("Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Gather")


def read(path: Path) -> Model:
    path = open_model(path, "an ONNX model")
    if path.stat().st_size > _LARGEST_FILE:
        raise CaptureError(f"{path} is over 2 GB, which no ONNX file can be. Save its weights as external data.")
    try:
        proto = ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        if "MaxDepth" in str(error):  # protobuf's own limit is about the same.
            raise limits.BODY_DEPTH.error(path, CaptureError) from None
        raise CaptureError(f"{path} is not an ONNX model, or it is truncated or damaged.") from None
    return from_proto(proto, path.absolute())


def from_proto(proto: ModelProto, path: Path | None = None) -> Model:
    try:
        return _model(proto, path)
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise CaptureError(f"{path or 'The ONNX model'} is damaged ({summary(error)}).") from error


def _model(proto: ModelProto, path: Path | None) -> Model:
    name = path.name if path else proto.graph.name or "the ONNX model"
    if not proto.graph.output:
        raise CaptureError(f"{path or name} is not an ONNX model, or it is truncated: it holds no graph with outputs.")
    functions.require_limits(proto, name)
    versions = _versions(proto.opset_import)
    if not versions:
        raise CaptureError(f"{path or name} is truncated or damaged: it names no opset.")
    if not _OLDEST_OPSET <= versions.get("", _OLDEST_OPSET) <= onnx.defs.onnx_opset_version() and not _is_old(proto):
        raise CaptureError(
            f"{name} has opset {versions['']}, but kilnrt reads {_OLDEST_OPSET} to {onnx.defs.onnx_opset_version()} "
            f"with onnx {onnx.__version__}. Upgrade onnx, or convert the model with onnx.version_converter."
        )
    reader = _Reader(proto, path)
    main = reader.block(proto.graph, _Scope(ChainMap(), versions))
    stored = {tensor.name for tensor in proto.graph.initializer}
    inputs = [_declared(info) for info in proto.graph.input if info.name not in stored]
    runtime = OnnxRuntime(path or proto, main, reader.protos) if is_installed() else None
    outputs = [info.name for info in proto.graph.output]
    for info in proto.graph.output:
        if (code := reader.narrow.get(info.name)) is not None:
            raise CaptureError(f"The output {info.name!r:.120} is {type_name(code)}, a type that PyTorch lacks.")
        if info.type.WhichOneof("value") not in ("tensor_type", None):
            raise CaptureError(f"The output {info.name!r:.120} is a {_kind(info)}, but kilnrt returns only tensors.")
    return Model(OPS, main, inputs, reader.weights, reader.constants, name, path, runtime, result_names=outputs)


def op_name(domain: str, op: str) -> str:
    return op if domain in ("", "ai.onnx") else f"{domain}.{op}"


@dataclass
class _Scope:
    """`names` maps the file's names to unique ones. Inside a function, `call` is the node that it expands."""

    names: ChainMap[str, str | None]
    versions: Mapping[str, int]
    attributes: Mapping[str, tuple[AttributeProto, _Scope]] = field(default_factory=dict)
    call: str = ""


class _Reader:
    def __init__(self, proto: ModelProto, path: Path | None) -> None:
        self._proto, self._path = proto, path
        self._functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
        self._taken: set[str] = set()
        self._numbers, self._count = itertools.count(), 0
        self.weights: dict[str, torch.Tensor] = {}
        self.constants: dict[str, torch.Tensor] = {}
        self.narrow: dict[str | None, int] = {}
        self.protos: dict[Node, tuple[NodeProto, Mapping[str, int]]] = {}

    def block(self, graph: GraphProto, outer: _Scope) -> Block:
        scope = _Scope(outer.names.new_child(), outer.versions, outer.attributes, outer.call)
        nodes: list[Node] = []
        for tensor in graph.initializer:
            nodes += self._store(self._define(tensor.name, scope.names), tensor)
        for sparse in graph.sparse_initializer:
            nodes += self._store(self._define(sparse.values.name, scope.names), sparse)
        inputs = [self._define(info.name, scope.names) for info in graph.input if info.name not in scope.names.maps[0]]
        nodes += self._nodes(graph.node, scope)
        return Block(inputs, nodes, [self._find(info.name, scope) or "" for info in graph.output])

    def _nodes(self, protos: Iterable[NodeProto], scope: _Scope) -> list[Node]:
        """Files are not always sorted, so every name is defined before any node is read."""
        protos = list(protos)
        self._count += len(protos)  # Only here do the standard's functions count, and bodies passed as attributes.
        limits.NODES.require(self._count, "The model", CaptureError)
        for name in (name for proto in protos for name in proto.output if name):
            if name in scope.names.maps[0]:
                raise CaptureError(f"The model is damaged: it defines the value {name!r:.120} twice.")
            self._define(name, scope.names)
        return _sorted([node for proto in protos for node in self._node(proto, scope)])

    def _node(self, proto: NodeProto, scope: _Scope) -> list[Node]:
        _require_text(proto.op_type, proto.domain, proto.name, *(attribute.name for attribute in proto.attribute))
        op, given = op_name(proto.domain, proto.op_type), {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                given[attribute.name] = attribute, scope
            elif attribute.ref_attr_name in scope.attributes:
                given[attribute.name] = scope.attributes[attribute.ref_attr_name]
        inputs, outputs = ([self._find(name, scope) for name in names] for names in (proto.input, proto.output))
        if op == "Constant" and len(given) == len(outputs) == 1 and outputs[0]:
            return self._store(outputs[0], _constant(next(iter(given.values()))[0]), in_node=True)
        name = "/".join(filter(None, (scope.call, proto.name or (proto.output[0] if proto.output else ""))))
        version = scope.versions.get(proto.domain.removesuffix("ai.onnx"), 0)
        node = Node(op, inputs, outputs, name=name, version=version)
        resolved = functions.with_attributes(proto, {key: attribute for key, (attribute, _) in given.items()})
        if op not in OPS and (function := self._function(resolved, version)) is not None:
            return self._expanded(function, node, given, scope)
        for key, (attribute, owner) in given.items():
            try:
                node.attributes[key] = self._attribute(attribute, owner)
            except Unsupported as error:  # No function has a parameter of this name.
                node.attributes[f"{key} of {error}"] = None
        self._follow_narrow_types(node)
        self.protos[node] = resolved, scope.versions
        if OPS.lack(node) or node.blocks:
            node.shapes = [
                _shape(self._types[n]) if n in self._types and not scope.call else None for n in proto.output
            ]
        return [node]

    def _function(self, proto: NodeProto, version: int) -> onnx.FunctionProto | None:
        local = self._functions.get((proto.domain, proto.op_type, proto.overload))
        return local or functions.standard_function(proto, version, lambda name: self._types.get(name))

    def _expanded(self, function: onnx.FunctionProto, call: Node, given: dict[str, Any], outer: _Scope) -> list[Node]:
        names = dict(itertools.zip_longest(function.input, call.inputs[: len(function.input)]))
        versions = {**outer.versions, **_versions(function.opset_import)}
        attributes = {default.name: (default, outer) for default in function.attribute_proto} | given
        scope = _Scope(ChainMap({}, names), versions, attributes, call.name)
        nodes = self._nodes(function.node, scope)
        for inner, name in zip(function.output, call.outputs, strict=False):
            nodes.append(Node("Identity", [self._find(inner, scope)], [name], name=call.name))
            self._follow_narrow_types(nodes[-1])
        return nodes

    def _attribute(self, attribute: AttributeProto, scope: _Scope) -> Any:
        def plain(item: Any) -> Any:
            if isinstance(item, bytes):
                return item.decode(errors="replace")
            if isinstance(item, float):  # As it was written: 1e-05, not 9.999999747378752e-06.
                short = float(str(np.float32(item)))
                return short if abs(short) <= _LARGEST_FLOAT else item
            if isinstance(item, onnx.TensorProto) and item.data_type in DTYPES:
                return to_tensor(item, self._path)
            if not isinstance(item, int | list):
                raise Unsupported("a type that PyTorch lacks")
            return item if isinstance(item, int) else list(map(plain, item))

        if attribute.type == AttributeProto.GRAPH:
            return self.block(attribute.g, scope)
        return plain(onnx.helper.get_attribute_value(attribute))

    def _store(self, name: str, proto: Any, in_node: bool = False) -> list[Node]:
        """Scalars and shapes are part of the model's code. All else is a weight, even where a node holds it."""
        is_sparse = isinstance(proto, onnx.SparseTensorProto)
        try:
            tensor = (from_sparse if is_sparse else to_tensor)(proto, self._path)
        except Unsupported as error:
            return [Node(f"A constant of {error}", [], [name], name=name)]
        if not is_sparse and proto.data_type in NARROW:
            self.narrow[name] = proto.data_type
        is_code = tensor.dtype in (torch.int64, torch.bool) or tensor.numel() <= (
            4 if tensor.dtype == torch.int32 else 0
        )
        is_scalar = tensor.ndim == 0 or (tensor.numel() == 1 and in_node)
        (self.constants if is_code or is_scalar else self.weights)[name] = tensor
        return []

    def _follow_narrow_types(self, node: Node) -> None:
        codes = [self.narrow[name] for name in node.inputs if name in self.narrow]
        if node.op == "QuantizeLinear":
            codes = codes or [code for code in [node.attributes.get("output_dtype")] if code in NARROW]
            node.attributes |= {"output_dtype": codes[0]} if codes else {}
        if codes and node.op in ("QuantizeLinear", *_KEEPS_TYPE):
            self.narrow |= dict.fromkeys(filter(None, node.outputs), codes[0])
        elif codes and node.op not in ("DequantizeLinear", "Cast", "Shape"):
            node.op = f"{node.op} on {type_name(codes[0])}"

    def _define(self, name: str, names: MutableMapping[str, str | None]) -> str:
        _require_text(name)
        unique = name
        while unique in self._taken:
            unique = f"{name}#{next(self._numbers)}"
        self._taken.add(unique)
        names[name] = unique
        return unique

    def _find(self, name: str, scope: _Scope) -> str | None:
        if name and name not in scope.names:
            raise CaptureError(f"The model is damaged: it reads the value {name!r:.120}, which nothing defines.")
        return scope.names[name] if name else None

    @cached_property
    def _types(self) -> dict[str, onnx.TypeProto]:
        return functions.inferred_types(self._proto)


def _require_text(*names: str | bytes) -> None:
    if any(isinstance(name, bytes) for name in names):
        raise ValueError("a name is not UTF-8")


def _constant(attribute: AttributeProto) -> Any:
    given = onnx.helper.get_attribute_value(attribute)
    if isinstance(given, onnx.TensorProto | onnx.SparseTensorProto):
        return given
    if attribute.type in (AttributeProto.FLOAT, AttributeProto.FLOATS):
        return onnx.numpy_helper.from_array(np.array(given, np.float32))
    if attribute.type in (AttributeProto.INT, AttributeProto.INTS):
        return onnx.numpy_helper.from_array(np.array(given, np.int64))
    return onnx.TensorProto(data_type=onnx.TensorProto.STRING)


def _sorted(nodes: list[Node]) -> list[Node]:
    places = {name: place for place, node in enumerate(nodes) for name in node.outputs if name}
    needs = {place: [places[name] for name in node.reads if name in places] for place, node in enumerate(nodes)}
    if all(source < place for place, sources in needs.items() for source in sources):
        return nodes
    try:
        return [nodes[place] for place in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        raise CaptureError(f"The model is damaged: {nodes[error.args[1][0]]} depends on its own result.") from None


def _versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {item.domain.removesuffix("ai.onnx"): item.version for item in imports}


def _is_old(proto: ModelProto) -> bool:
    """An older opset is no obstacle where the ops in use have not changed since."""
    version = _versions(proto.opset_import)[""]
    return 0 < version < _OLDEST_OPSET and all(
        onnx.defs.has(node.op_type, version)
        and onnx.defs.get_schema(node.op_type, _OLDEST_OPSET).since_version <= version
        for node in proto.graph.node
    )


def _kind(info: onnx.ValueInfoProto) -> str:
    return (info.type.WhichOneof("value") or "value without a type").removesuffix("_type").replace("_", " ")


def _declared(info: onnx.ValueInfoProto) -> Declared:
    code = info.type.tensor_type.elem_type
    if not info.type.HasField("tensor_type"):
        raise CaptureError(f"The input {info.name!r:.120} is a {_kind(info)}, but kilnrt takes only tensors.")
    if code not in DTYPES:
        raise CaptureError(f"The input {info.name!r:.120} is {type_name(code)}, a type that PyTorch lacks.")
    limits.RANK.require(len(info.type.tensor_type.shape.dim), f"The input {info.name!r:.120}", CaptureError)
    return Declared(info.name, DTYPES[code], _shape(info.type))


def _shape(proto: onnx.TypeProto) -> Shape | None:
    """Exporters write a size that varies as a name, as "?", as -1, or not at all."""

    def size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
        if dim.HasField("dim_value"):
            return dim.dim_value if dim.dim_value >= 0 else None
        return dim.dim_param if dim.dim_param.strip("?-1") else None

    return tuple(map(size, proto.tensor_type.shape.dim)) if proto.tensor_type.HasField("shape") else None
