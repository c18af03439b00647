"""Reads a `.pt2` archive as data.

`torch.export.load` unpickles and evaluates parts of the file, so it is not used. The graph is translated
to kilnrt's own JSON, whose reader accepts allow-listed ops alone.
"""

from __future__ import annotations

import zipfile
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kilnrt.artifact import container
from kilnrt.core import limits
from kilnrt.core.errors import CaptureError, summary
from kilnrt.core.inputs import Input
from kilnrt.frontends.assumptions import Assumptions
from kilnrt.frontends.exported import ExportedModule
from kilnrt.ir.origins import read_origins
from kilnrt.ir.serialize import decode, torch_constant

# The numbering of torch/_export/serde/schema.py.
_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16",
}  # fmt: skip
_ENUMS = {
    "as_scalar_type": _DTYPES,
    "as_layout": {7: "strided"},
    "as_memory_format": {1: "contiguous_format", 2: "channels_last", 3: "channels_last_3d", 4: "preserve_format"},
}
_KEYWORD = 2


def read(path: Path) -> ExportedModule:
    try:
        with zipfile.ZipFile(path) as archive:
            return _Archive(archive).module()
    except (zipfile.BadZipFile, OSError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise CaptureError(
            f"{path} is damaged, or was not written by torch.export.save of torch 2.9 or later: {summary(error)}"
        ) from error


class _Archive:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._reader = archive, container.Reader(archive)
        self._storages: dict[str, memoryview] = {}
        self._folder = archive.namelist()[0].partition("/")[0]
        self._program = self._json("models/model.json")
        self._graph = self._program["graph_module"]["graph"]
        on_gpu = any(tensor["device"]["type"] == "cuda" for tensor in self._graph["tensor_values"].values())
        self._device = torch.device("cuda" if on_gpu and torch.cuda.is_available() else "cpu")
        self._main = "cuda" if on_gpu else "cpu"

    def module(self) -> ExportedModule:
        signature = self._program["graph_module"]["signature"]
        translation = _Translation(self._main)
        held: dict[str, str] = {}
        operands: dict[str, Any] = {}
        for spec, given in zip(signature["input_specs"], self._graph["inputs"], strict=True):
            kind, body = _case(spec)
            if kind == "constant_input":
                operands[body["name"]] = translation.argument(body["value"])
                translation.add({"input": None})
            elif kind == "user_input":
                name = given["as_tensor"]["name"]
                meta = self._graph["tensor_values"][name]
                operands[name] = [s["as_int"] if "as_int" in s else s["as_expr"]["expr_str"] for s in meta["sizes"]]
                translation.add({"input": None}, name)
            else:
                held[f"w{len(held)}"] = key = body[f"{kind}_name"]
                translation.add({"weight": f"w{len(held) - 1}"}, given["as_tensor"]["name"], f"{kind}:{key}")
        translation.add_nodes(self._graph)

        results = []
        for spec, given in zip(signature["output_specs"], self._graph["outputs"], strict=True):
            kind, body = _case(spec)
            if kind == "user_output":
                results.append(translation.argument(given))
            else:
                owner = kind.removesuffix("_mutation")
                target = body[f"{owner}_name"] if owner == "user_input" else f"{owner}:{body[f'{owner}_name']}"
                translation.call("aten.copy_.default", [translation.named(target), translation.argument(given)])
        translation.add({"output": results[0] if len(results) == 1 else {"tuple": results}})

        graph = decode(translation.records, self._device)
        for node in graph.find_nodes(op="get_attr"):
            node.target = held.get(node.target, node.target)
        assumed = self._assumptions(operands)
        inputs = {name: self._input(name, assumed) if isinstance(o, list) else o for name, o in operands.items()}
        return ExportedModule(self._tensors(), graph, inputs, assumed)

    def _assumptions(self, operands: dict[str, Any]) -> Assumptions:
        bounds = self._program["range_constraints"]
        ranges = {name: (ends.get("min_val") or 1, ends.get("max_val")) for name, ends in bounds.items()}
        return Assumptions(operands, ranges, self._program.get("guards_code", []))

    def _input(self, name: str, assumed: Assumptions) -> Input:
        meta = self._graph["tensor_values"][name]
        hints = [(size["as_expr"]["hint"] if "as_expr" in size else size)["as_int"] for size in meta["sizes"]]
        return Input(assumed.shape(name, hints), torch_constant(_DTYPES[meta["dtype"]]))

    def _tensors(self) -> nn.Module:
        root = nn.Module()
        for folder in ("weights", "constants"):
            config = self._json(f"data/{folder}/model_{folder}_config.json")["config"]
            for key, entry in config.items():
                if entry["use_pickle"]:
                    raise CaptureError(f"{key!r} is pickled, and unpickling can run code. Export plain tensors.")
                *path, leaf = key.split(".")
                owner = root
                for part in path:
                    if not hasattr(owner, part):
                        owner.add_module(part, nn.Module())
                    owner = owner.get_submodule(part)
                tensor = self._tensor(f"data/{folder}/{entry['path_name']}", entry["tensor_meta"])
                if entry["is_param"]:
                    owner.register_parameter(leaf, nn.Parameter(tensor, requires_grad=False))
                else:
                    owner.register_buffer(leaf, tensor, persistent=folder == "weights")
        return root

    def _tensor(self, member: str, meta: dict[str, Any]) -> torch.Tensor:
        if member not in self._storages:  # Tied weights share one.
            self._storages[member] = self._reader.read(f"{self._folder}/{member}")
        dtype, data = torch_constant(_DTYPES[meta["dtype"]]), self._storages[member]
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        shape, strides = ([item["as_int"] for item in meta[key]] for key in ("sizes", "strides"))
        tensor = flat.as_strided(shape, strides, meta["storage_offset"]["as_int"])
        return tensor.to(self._device if meta["device"]["type"] == self._main else "cpu")

    def _json(self, member: str) -> Any:
        name, subject = f"{self._folder}/{member}", f"{member} in {self._archive.filename}"
        limits.FILE_JSON.require(self._reader.sizes[name], subject, CaptureError)
        text = self._archive.read(name)
        limits.NODES.require(text.count(b'"target":'), subject, CaptureError)  # Parsing takes far longer.
        return container.parse(text, subject)


class _Translation:
    """One graph of the archive, as the records that `ir.serialize.decode` reads."""

    def __init__(self, main_device: str) -> None:
        self.records: list[dict[str, Any]] = []
        self._numbers: dict[str, int] = {}
        self._main_device = main_device

    def add(self, record: dict[str, Any], *names: str) -> dict[str, int]:
        self._numbers |= dict.fromkeys(names, len(self.records))
        self.records.append(record)
        return {"node": len(self.records) - 1}

    def named(self, name: str) -> dict[str, int]:
        return {"node": self._numbers[name]}

    def call(self, op: str, args: list[Any], kwargs: Any = None, origins: Any = ()) -> dict[str, int]:
        return self.add({"op": op, "args": args, "kwargs": kwargs or {}, "origins": origins})

    def add_nodes(self, graph: dict[str, Any]) -> None:
        for node in graph["nodes"]:
            inputs = [(item, self.argument(item["arg"])) for item in node["inputs"]]
            args = [argument for item, argument in inputs if item.get("kind") != _KEYWORD]
            kwargs = {item["name"]: argument for item, argument in inputs if item.get("kind") == _KEYWORD}
            target, outputs = node["target"], node["outputs"]
            op = target.removeprefix("torch.ops.") if target.startswith("torch.ops.") else target.split(".")[-1]
            result = self.call(op, args, kwargs, _origins(op, node["metadata"]))
            in_tuple = op.startswith("higher_order.") and not node.get("is_hop_single_tensor_return")
            self._name(result, outputs[0] if len(outputs) == 1 and not in_tuple else {"as_several": outputs})

    def argument(self, item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        kind, body = _case(item)
        if kind in ("name", "as_name"):
            return self.named(body)
        if kind in _ENUMS:
            return {"torch": _ENUMS[kind][body]}
        match kind:
            case "as_none":
                return None
            case "as_float" | "as_floats":  # Infinities and NaN are written as strings.
                return float(body) if kind == "as_float" else list(map(float, body))
            case "as_device":
                return {"device": "main" if body["type"] == self._main_device else "cpu"}
            case "as_operator":
                return {"op": body.removeprefix("torch.ops.")}
            case "as_graph":
                return self.add({"body": self._body(body["graph"])})
        return list(map(self.argument, body)) if isinstance(body, list) else self.argument(body)

    def _body(self, graph: dict[str, Any]) -> list[dict[str, Any]]:
        inner = _Translation(self._main_device)
        for given in graph["inputs"]:
            inner._name(inner.add({"input": None}), given)
        inner.add_nodes(graph)
        results = list(map(inner.argument, graph["outputs"]))
        inner.add({"output": results[0] if graph.get("is_single_tensor_return") else {"tuple": results}})
        return inner.records

    def _name(self, result: dict[str, int], output: Any) -> None:
        kind, body = _case(output)
        if kind in ("name", "as_name"):
            self._numbers[body] = result["node"]
        elif isinstance(body, list):
            for index, item in enumerate(body):
                self._name(self.call("getitem", [result, index]), item)
        elif isinstance(body, dict):
            self._name(result, body)


def _case(union: dict[str, Any]) -> tuple[str, Any]:
    (item,) = union.items()
    return item


def _origins(op: str, metadata: dict[str, str]) -> list[Any]:
    """A module stack is written as `key,path,type;key,path,type`."""
    innermost = metadata.get("nn_module_stack", "").rpartition(";")[2].split(",")
    stack = {"": innermost[1:]} if len(innermost) == 3 else {}
    meta = {"nn_module_stack": stack, "stack_trace": metadata.get("stack_trace")}
    return [astuple(origin) for origin in read_origins(op, meta)]
