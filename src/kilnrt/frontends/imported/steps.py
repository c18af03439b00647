"""Nodes that stay whole as one op of the graph, and run on the host: in the format's runtime, or interpreted.

The op's arguments are tensors and text, so a `.kiln` file can hold it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import Any

import torch

from kilnrt import torch_private
from kilnrt.core.errors import BuildError, CaptureError, FileError, KilnError, summary
from kilnrt.frontends.imported import detection  # noqa: F401 - A .kiln file may hold its ops too.
from kilnrt.frontends.imported.evaluator import Evaluator
from kilnrt.frontends.imported.graph import Block, Model, Node
from kilnrt.frontends.imported.values import Known, NeedsHost, as_tensors, constant, in_traced_body, leaves
from kilnrt.ir.nodes import dtype_name
from kilnrt.ir.serialize import torch_constant

_RUNTIMES = {"onnx": ("onnxruntime", "ONNX Runtime"), "paddle": ("paddle", "Paddle")}
_UNKNOWN = -1

Observed = list[tuple[list[Any], list[Any]]]
"""For each time that a node ran: its inputs and its results, as tensors without data."""


def lacking_error(model: Model, lacks: dict[str, list[Node]], reason: str = "") -> CaptureError:
    """One error for all that the table lacks."""
    format = model.ops.format
    package, runtime = _RUNTIMES[format]
    more = {lack: f" and {len(nodes) - 1} more" * (len(nodes) > 1) for lack, nodes in lacks.items()}
    lines = "".join(f"\n  {lack:.200}, at {nodes[0]}{more[lack]}" for lack, nodes in lacks.items())
    advice = reason or f"Install {runtime} ({package.replace('paddle', 'paddlepaddle')}) to run them on the host."
    return CaptureError(
        f"{model.name} has ops that kilnrt lacks:{lines}\n{advice} To compile one, write it in PyTorch:\n\n"
        f"    @kilnrt.{format}_op({next(iter(lacks.values()))[0].op!r})\n"
        "    def my_op(x: torch.Tensor, *, an_attribute: float = 1.0) -> torch.Tensor: ..."
    )


@dataclass
class Steps:
    """With `observations`, the nodes become ops of a trace. Without, they run at once."""

    model: Model
    observations: Callable[[Node], Observed] | None = None
    lacks: dict[str, list[Node]] = field(default_factory=dict)

    def foreign(self, node: Node, inputs: list[Any], lack: str) -> tuple[Any, ...]:
        model = self.model
        if node not in self.lacks.setdefault(lack, []):
            self.lacks[lack].append(node)
        if model.runtime is None:
            raise lacking_error(model, self.lacks)
        try:
            payload = model.runtime.describe(node, inputs)
            if self.observations is None:
                return tuple(_run_foreign(model.ops.format, payload, inputs))
        except Exception as error:
            reason = f"{model.runtime.name} cannot run {node.op} either ({summary(error)})."
            raise lacking_error(model, self.lacks, reason) from error
        return self._emit(_RUNTIMES[model.ops.format][0], payload, node, inputs, follows_inputs=True)

    def interpreted(self, node: Node, reads: dict[str, Any]) -> tuple[Any, ...]:
        if self.observations is None:
            raise CaptureError(f"The op {node} cannot run here.")
        lacks = {lack: [inner] for b in node.blocks for inner in b.walk() if (lack := self.model.ops.lack(inner))}
        if lacks:
            raise lacking_error(self.model, lacks, f"They are inside {node}, which kilnrt must interpret.")
        given = [outs for _, outs in self.observations(node)[:1]]
        named = zip(node.outputs, given[0] if given else [], strict=False)
        block = Block(list(reads), [node], [name for name, item in named if name and item is not None])
        payload = json.dumps([self.model.ops.format, _encode(block)])
        return self._emit("interpret", payload, node, as_tensors(list(reads.values())), follows_inputs=False)

    def _emit(self, runner: str, payload: str, node: Node, inputs: list[Any], follows_inputs: bool) -> tuple[Any, ...]:
        assert self.observations is not None
        if in_traced_body.get() or not (seen := self.observations(node)):
            raise NeedsHost if in_traced_body.get() else CaptureError(f"The op {node} never ran on trial inputs.")
        if not follows_inputs:  # The interpreter returns only the outputs that have names.
            seen = [(ins, [o if n else None for o, n in zip(outs, node.outputs, strict=False)]) for ins, outs in seen]
        results = seen[0][1]
        seen = [(ins, outs) for ins, outs in seen if _types(outs) == _types(results)]
        declared = [shape for shape, item in zip(node.shapes, results, strict=False) for _ in leaves(item)]
        given = [size for tensor in leaves(inputs) for size in tensor.shape]
        histories = list(zip(*([size for t in leaves(ins) for size in t.shape] for ins, _ in seen), strict=False))
        followed = dict(zip(histories, given, strict=False)) if follows_inputs else {}
        sizes = []
        for index, versions in enumerate(zip(*(leaves(outs) for _, outs in seen), strict=False)):
            stated = (declared[index] if index < len(declared) else None) or ()
            for axis, history in enumerate(zip(*(tensor.shape for tensor in versions), strict=False)):
                is_fixed = axis < len(stated) and set(history) == {stated[axis]}
                sizes.append(history[0] if is_fixed else followed.get(history, _UNKNOWN) if any(history) else _UNKNOWN)
        layout = json.dumps({"name": str(node), "inputs": _nesting(inputs), "results": _types(results)})
        flat = getattr(torch.ops.kilnrt, runner).default(leaves(inputs), payload, layout, sizes)
        return tuple(_nested(_nesting(results), iter(flat)))


def without_data(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(without_data, value))
    is_array = isinstance(value, Known | torch.Tensor)
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if is_array else None


def _types(results: list[Any]) -> list[tuple[str, int]]:
    return [(dtype_name(tensor.dtype), tensor.ndim) for tensor in leaves(results)]


def _nesting(value: Any) -> Any:
    return list(map(_nesting, value)) if isinstance(value, list) else value is not None


def _nested(nesting: Any, flat: Iterator[Any]) -> Any:
    return [_nested(part, flat) for part in nesting] if isinstance(nesting, list) else next(flat) if nesting else None


def _front_end(format: str) -> Any:
    if format not in _RUNTIMES:
        raise FileError(f"There is no front end {format!r:.40}.")
    return import_module(f"kilnrt.frontends.{format}")


def _run_foreign(format: str, payload: str, inputs: list[Any]) -> list[Any]:
    def moved(value: Any, device: Any) -> Any:
        if isinstance(value, list | tuple):
            return [moved(item, device) for item in value]
        return None if value is None else value.detach().to(device)

    return moved(_front_end(format).run_step(payload, moved(inputs, "cpu")), torch.get_default_device())


@lru_cache(maxsize=256)
def _interpreter(payload: str) -> Callable[[list[Any]], list[Any]]:
    format, encoded = json.loads(payload)
    model = Model(_front_end(format).OPS, _decode(encoded), [], {})
    return lambda inputs: as_tensors(Evaluator(model.ops, Steps(model), labelled=False).run(model.main, inputs, {}))


def _encode(item: Any) -> Any:
    if isinstance(item, Block | Node):
        return {type(item).__name__: [_encode(getattr(item, part.name)) for part in fields(item)]}
    if isinstance(item, torch.Tensor):
        with torch_private.untraced():
            return {"Tensor": [item.tolist(), _encode(item.dtype)]}
    if isinstance(item, dict):
        return {"dict": [[[key, _encode(entry)] for key, entry in item.items()]]}
    if isinstance(item, torch.dtype):
        return {"dtype": [dtype_name(item)]}
    return list(map(_encode, item)) if isinstance(item, list | tuple) else item


def _decode(item: Any) -> Any:
    if isinstance(item, dict):
        ((kind, parts),) = item.items()
        makers: dict[str, Any] = {"Block": Block, "Node": Node, "Tensor": constant, "dict": dict}
        return (torch_constant if kind == "dtype" else makers[kind])(*map(_decode, parts))
    return list(map(_decode, item)) if isinstance(item, list) else item


def _expected(layout: dict[str, Any], sizes: Sequence[Any]) -> list[tuple[torch.dtype, list[Any]]]:
    remaining = iter(sizes)
    return [(torch_constant(dtype), [next(remaining) for _ in range(rank)]) for dtype, rank in layout["results"]]


@cache
def _parsed(layout: str) -> dict[str, Any]:
    return json.loads(layout)


def _define(name: str, run: Callable[[str, list[Any]], list[Any]]) -> None:
    def step(tensors: list[torch.Tensor], payload: str, layout: str, sizes: list[int]) -> list[torch.Tensor]:
        form = _parsed(layout)
        try:
            with torch.device(tensors[0].device if tensors else "cpu"):
                results = leaves(run(payload, _nested(form["inputs"], iter(tensors))))
        except Exception as error:
            raise BuildError(f"The op {form['name']} failed: {summary(error)}") from error
        for result, (dtype, shape) in zip(results, _expected(form, sizes), strict=True):
            fits = result.ndim == len(shape) and all(
                s in (_UNKNOWN, r) for r, s in zip(result.shape, shape, strict=True)
            )
            if not fits or result.dtype != dtype:
                raise KilnError(
                    f"The op {form['name']} gave {result.dtype}{list(result.shape)}, but the program was compiled "
                    f"for {dtype}{shape}. Compile with an example like this input."
                )
        return [result.clone(memory_format=torch.contiguous_format) for result in results]

    def fake(tensors: list[torch.Tensor], payload: str, layout: str, sizes: list[Any]) -> list[torch.Tensor]:
        def size(given: Any) -> Any:
            is_unknown = isinstance(given, int) and given == _UNKNOWN
            return torch.library.get_ctx().new_dynamic_size() if is_unknown else given

        device = tensors[0].device if tensors else "cpu"
        expected = _expected(_parsed(layout), sizes)
        return [torch.empty(list(map(size, shape)), dtype=dtype, device=device) for dtype, shape in expected]

    schema = "(Tensor[] tensors, str payload, str layout, SymInt[] sizes) -> Tensor[]"
    torch.library.custom_op(f"kilnrt::{name}", step, mutates_args=(), schema=schema).register_fake(fake)


_define("interpret", lambda payload, inputs: _interpreter(payload)(inputs))
for _format, (_package, _) in _RUNTIMES.items():
    _define(_package, partial(_run_foreign, _format))
