"""ONNX Runtime: the reference for a whole model, and the place where an op runs that kilnrt lacks."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Callable, Mapping
from functools import lru_cache
from importlib import util
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import ModelProto, NodeProto, helper

from kilnrt.core.errors import FileError
from kilnrt.frontends.imported.graph import Block, Node
from kilnrt.frontends.imported.values import leaves
from kilnrt.frontends.onnx.types import CODES

Run = Callable[[list[torch.Tensor]], list[torch.Tensor]]
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
_IR_VERSION = 10
_NOT_IN_NUMPY = ("bfloat16", "float8", "float4", "int4", "int2", "string")


def is_installed() -> bool:
    return util.find_spec("onnxruntime") is not None


class OnnxRuntime:
    """`protos` has each node as the file wrote it, with the opsets in force there."""

    def __init__(
        self, model: Path | ModelProto, main: Block, protos: Mapping[Node, tuple[NodeProto, Mapping[str, int]]]
    ) -> None:
        import onnxruntime

        self.name = f"ONNX Runtime {onnxruntime.__version__}"
        self._model, self._main = model, main
        # Any part of a message keeps the whole of it alive, weights and all.
        self._nodes = {node: (proto.SerializeToString(), versions) for node, (proto, versions) in protos.items()}

    def load(self) -> Run:
        if any(node.op in _RANDOM for node in self._main.walk()):
            raise NotImplementedError("its random numbers are not PyTorch's")
        path = self._model if isinstance(self._model, Path) else None
        if any(node.op == "Sigmoid" for node in self._main.nodes):
            data = self._model.read_bytes() if isinstance(self._model, Path) else self._model.SerializeToString()
            with contextlib.suppress(Exception):  # It has no Softplus for some types.
                return _session(_with_exact_sigmoids(data), path and path.parent)
        return _session(str(path) if isinstance(self._model, Path) else self._model.SerializeToString())

    def describe(self, node: Node, inputs: list[Any]) -> str:
        if node not in self._nodes or node.blocks or any(isinstance(item, list) for item in inputs):
            raise NotImplementedError("only a plain op on tensors can run by itself")
        data, versions = self._nodes[node]
        proto = NodeProto.FromString(data)
        proto.input[:] = [f"input_{index}" if item is not None else "" for index, item in enumerate(inputs)]
        proto.output[:] = [f"output_{index}" for index in range(len(node.outputs))]
        given = [
            helper.make_tensor_value_info(name, CODES[item.dtype], [None] * item.ndim)
            for name, item in zip(proto.input, inputs, strict=True)
            if item is not None
        ]
        graph = helper.make_graph([proto], "step", given, [onnx.ValueInfoProto(name=name) for name in proto.output])
        domain = proto.domain.removesuffix("ai.onnx")
        opsets = {"": 13} | {domain: _changed_in(proto.op_type, versions.get(domain, 1), domain)}
        imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)
        payload = base64.b64encode(model.SerializeToString()).decode()
        _step(payload)
        return payload


def run_step(payload: str, inputs: list[Any]) -> list[torch.Tensor]:
    return _step(payload)(leaves(inputs))


def _with_exact_sigmoids(data: bytes) -> bytes:
    """ONNX Runtime's own is only good to 1e-7, which is all that a detector returns where it finds nothing."""
    model, nodes = ModelProto.FromString(data), []
    for node in model.graph.node:
        if node.op_type == "Sigmoid" and not node.domain:
            names = [node.input[0], *(f"{node.output[0]} (step {step})" for step in range(3)), node.output[0]]
            steps = zip(("Neg", "Softplus", "Neg", "Exp"), names, names[1:], strict=False)
            nodes += [helper.make_node(op, [source], [result]) for op, source, result in steps]
        else:
            nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model.SerializeToString()


def _changed_in(op: str, version: int, domain: str) -> int:
    """The oldest opset in which the op means the same, since ONNX Runtime may not know the newest."""
    if not onnx.defs.has(op, version, domain):
        return version
    return max(onnx.defs.get_schema(op, version, domain).since_version, min(version, 7))


@lru_cache(maxsize=256)
def _step(payload: str) -> Run:
    """A payload may come from a `.kiln` file, so it must not be able to name other files or libraries."""
    model = ModelProto.FromString(base64.b64decode(payload))
    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    nests = any(a.HasField("g") or a.graphs or a.HasField("sparse_tensor") or a.sparse_tensors for a in attributes)
    is_external = any(tensor.external_data for a in attributes for tensor in (a.t, *a.tensors))
    holds_more = graph.initializer or graph.sparse_initializer or model.functions or len(graph.node) != 1
    if nests or is_external or holds_more or graph.node[0].op_type in ("EPContext", "Snpe"):
        raise FileError("A step in ONNX Runtime must be one op that needs nothing but its inputs.")
    return _session(model.SerializeToString())


def _session(model: str | bytes, folder: Path | None = None) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if folder is not None:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    # Its rewrites change the answers of quantised models. The reference is what the file says.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [item.name for item in session.get_inputs()]
    for item in (*session.get_inputs(), *session.get_outputs()):
        if not item.type.startswith("tensor") or item.type.removeprefix("tensor(").lstrip("u").startswith(
            _NOT_IN_NUMPY
        ):
            raise NotImplementedError(f"it cannot pass a {item.type} to Python")

    def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        feeds = {name: tensor.detach().contiguous().numpy() for name, tensor in zip(names, tensors, strict=True)}
        return [torch.from_numpy(array) for array in session.run(None, feeds)]

    return run
