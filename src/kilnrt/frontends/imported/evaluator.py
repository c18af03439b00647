"""Runs an imported graph by calling each op's function: on real tensors, or under a trace."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch

from kilnrt import torch_private
from kilnrt.core.errors import CaptureError, KilnError, summary
from kilnrt.frontends.imported.graph import Block, Node
from kilnrt.frontends.imported.host import Host
from kilnrt.frontends.imported.table import Call, OpTable, Unsupported
from kilnrt.frontends.imported.values import MAX_KNOWN, Known, NeedsHost, as_tensor, as_tensors, known_from, leaves
from kilnrt.ir.nodes import SYMBOLIC
from kilnrt.ir.origins import Origin

Scope = Mapping[str, Any]


class Outside(Protocol):
    """Where the nodes go that the evaluator cannot turn into ATen ops."""

    def foreign(self, node: Node, inputs: list[Any], lack: str) -> tuple[Any, ...]:
        """An op that the table lacks."""

    def interpreted(self, node: Node, reads: dict[str, Any]) -> tuple[Any, ...]:
        """A node that cannot be traced."""


@dataclass
class Evaluator:
    """`retype` runs the graph's tensors of one floating-point type in another. `observe` sees every node run.

    Labelling ops with their origins changes state that all threads share, so a compiled program does not do it.
    `may_be_one` has the traced dims whose range reaches down to 1.
    """

    ops: OpTable
    outside: Outside
    tracing: bool = False
    labelled: bool = True
    may_be_one: Sequence[Any] = ()
    retype: dict[torch.dtype, torch.dtype] = field(default_factory=dict)
    observe: Callable[[Node, list[Any], tuple[Any, ...]], None] | None = None

    def run(self, block: Block, inputs: Sequence[Any], outer: Scope) -> list[Any]:
        if len(inputs) != len(block.inputs):
            raise ValueError(f"its body takes {len(block.inputs)} values, but gets {len(inputs)}")
        own = dict(zip(block.inputs, inputs, strict=True))
        scope = ChainMap(own, outer)  # type: ignore[arg-type]
        for node, finished in block.schedule:
            results = self._run_node(node, scope)
            for name in finished:
                own.pop(name, None)
            own.update((name, item) for name, item in zip(node.outputs, results, strict=False) if name is not None)
        return [_read(scope, name, "an output") for name in block.outputs]

    def tensor(self, value: Any) -> torch.Tensor:
        tensor = as_tensor(value)
        return tensor.to(self.retype[tensor.dtype]) if tensor.dtype in self.retype else tensor

    def _run_node(self, node: Node, scope: Scope) -> tuple[Any, ...]:
        inputs = [None if name is None else _read(scope, name, node) for name in node.inputs]
        origin = Origin(node.op, node.module or node.name or next(filter(None, node.outputs), ""), node.op)
        try:
            with torch_private.annotated(origins=(origin,)) if self.labelled else nullcontext():
                results = self._evaluate(node, inputs, scope)
        except KilnError:
            raise
        except Exception as error:
            given = ", ".join(map(_describe, inputs)) or "no inputs"
            raise CaptureError(f"The op {node} fails on {given}: {summary(error)}") from error
        if self.observe:
            self.observe(node, inputs, results)
        return results

    def _evaluate(self, node: Node, inputs: list[Any], scope: Scope) -> tuple[Any, ...]:
        if lack := self.ops.lack(node):
            return self.outside.foreign(node, as_tensors(inputs), lack)
        attributes = {name: self._attribute(item, scope) for name, item in node.attributes.items()}
        try:
            results = self._call(self.ops.ops[node.op].bind(node, inputs, attributes))
        except Unsupported as error:
            return self.outside.foreign(node, as_tensors(inputs), f"{node.op} with {error}")
        except (NeedsHost, *torch_private.DATA_DEPENDENT):
            return self.outside.interpreted(node, {name: _read(scope, name, node) for name in node.reads})
        return results if isinstance(results, tuple) else (results,)

    def _attribute(self, item: Any, scope: Scope) -> Any:
        if isinstance(item, Block):
            return Body(self, item, scope)
        return known_from(item) if isinstance(item, torch.Tensor) and item.numel() <= MAX_KNOWN else item

    def _call(self, call: Call) -> Any:
        on_host = _on_host(call)
        tensors = [value for slot, value in call.given if slot.kind in ("Tensor", "Operand", "Scalar")]
        if on_host is not None and all(getattr(item, "traced", None) is None for item in leaves(tensors)):
            return on_host
        args, keywords = call.converted(self.tensor, scalars=True)
        results = call.function(*args, **keywords)
        return results if on_host is None else _tied(on_host, results)


@dataclass(frozen=True)
class Body:
    """A branch or a loop body, with the values around it."""

    evaluator: Evaluator
    block: Block
    scope: Scope

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.evaluator.run(self.block, inputs, self.scope)


def _on_host(call: Call) -> Any:
    """The results of a call whose tensors the host all knows, or `None`."""
    for slot, value in call.given:
        for item in leaves(value):
            if isinstance(item, Body) or (isinstance(item, torch.Tensor) and slot.kind != "Shaped"):
                return None
            if slot.kind == "Shaped" and any(isinstance(size, SYMBOLIC) for size in item.shape):
                return None
            if slot.kind not in ("Tensor", "Operand", "Shaped") and isinstance(item, Known) and item.is_symbolic:
                return None
    host = Host()
    try:
        args, keywords = call.converted(host.stand_in, scalars=False)
        with host.running():
            results = call.function(*args, **keywords)
        return host.known(results)
    except Exception:  # A true fault shows again when the function runs on tensors.
        return None


def _tied(on_host: Any, traced: Any) -> Any:
    if isinstance(on_host, list | tuple):
        return type(on_host)(map(_tied, on_host, traced))
    return replace(on_host, traced=traced) if isinstance(traced, torch.Tensor) else traced


def _read(scope: Scope, name: str, reader: Any) -> Any:
    try:
        return scope[name]
    except KeyError:
        raise CaptureError(f"Nothing in the model gives the value {name!r:.120}, which {reader} needs.") from None


def _describe(value: Any) -> str:
    if isinstance(value, Known | torch.Tensor):
        sizes = ", ".join(str(size) if isinstance(size, int) else "?" for size in value.shape)
        return f"{str(value.dtype).removeprefix('torch.')}[{sizes}]"
    return "nothing" if value is None else f"a {type(value).__name__}"
