"""Captures a source model into the IR with `torch.export`."""

from __future__ import annotations

import contextlib
import io
import logging
import operator
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn
from torch.export.graph_signature import OutputKind

from kilnrt import torch_private
from kilnrt.core import limits, sizes
from kilnrt.core.errors import CaptureError, KilnError, summary
from kilnrt.core.signature import Signature, TensorSpec
from kilnrt.core.structure import Structure, describe
from kilnrt.frontends.attributes import attributes_kept
from kilnrt.frontends.bounds import require_bounded_inputs
from kilnrt.frontends.exported import ExportedModule
from kilnrt.frontends.imported.catalog import catalog_of
from kilnrt.frontends.source import Source
from kilnrt.ir.catalog import Catalog, entries
from kilnrt.ir.graph import Graph
from kilnrt.ir.nodes import arguments, dtype_name, op_name, value
from kilnrt.ir.origins import is_users_file, read_origins, where
from kilnrt.ir.symbolic import from_sympy
from kilnrt.ir.weights import Weights

_ADVICE = {
    "GuardOnDataDependentSymNode": "The code branches on a tensor's value. Use torch.where or torch.cond there.",
    "DataDependentOutputException": "The code reads a tensor's value. Keep it as a tensor there.",
}
_GENERAL_ADVICE = (
    "Check that the model runs on these inputs. Code that leaves PyTorch (NumPy, a C extension) must be "
    "wrapped with torch.library.custom_op and given a fake implementation."
)


class _Flat(nn.Module):
    """Takes and returns flat lists of tensors, so that export need not know the user's containers."""

    def __init__(self, source: Source, results: list[tuple[Structure, list[str]]]) -> None:
        super().__init__()
        self.model = source.module
        # Export restores a module's attributes after tracing, so the side channel is a closure.
        self._given = lambda: (source.arguments, results)

    def forward(self, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
        given, results = self._given()
        dims = {dim.name: dim for dim in given.signature.dims}
        first: dict[str, Any] = {}
        given.traced_dims = first
        for tensor, spec in zip(tensors, _traced_specs(given.signature), strict=True):
            for size, name in zip(tensor.shape, spec.shape, strict=True):
                if isinstance(name, str):
                    torch_private.assume(size == first.setdefault(name, size))
                    torch_private.assume(size >= dims[name].min)
                    torch_private.assume_at_most(size, dims[name].max)
        leaves: list[tuple[str, Any]] = []
        buffers = dict(self.model.named_buffers())
        structure = describe(given.call(self.model, tensors[: len(given.examples)]), "result", _is_traced, leaves)
        results.append((structure, [name for name, _ in leaves]))
        return _with_assignments(tuple(leaf for _, leaf in leaves), buffers, dict(self.model.named_buffers()))


def _traced_specs(signature: Signature) -> list[TensorSpec]:
    """The inputs, and then a vector for each dim that only an input's value gives: export has no other symbols."""
    shaped = {size for spec in signature.inputs for size in spec.shape}
    return [*signature.inputs, *(TensorSpec(d.name, "bool", (d.name,)) for d in signature.dims if d.name not in shaped)]


def _with_assignments(results: tuple[Any, ...], before: dict[str, Any], after: dict[str, Any]) -> tuple[Any, ...]:
    """Turns `self.buffer = x` into a write. Export silently loses such an assignment in a submodule."""
    assigned = {name: new.clone() for name, new in after.items() if before.get(name, new) is not new}
    if assigned:
        results = tuple(item.clone() if isinstance(item, torch.Tensor) else item for item in results)
    for name, new in assigned.items():
        if (new.shape, new.dtype) != (before[name].shape, before[name].dtype):
            raise CaptureError(
                f"The model gives its buffer {name!r} another shape or type. Allocate it at its full size "
                "and write into it, or pass it in and return it."
            )
        before[name].copy_(new)
    return results


def capture(source: Source) -> Graph:
    """Also fills in `source.state`."""
    require_bounded_inputs(source.arguments.signature)
    results: list[tuple[Structure, list[str]]] = []
    try:
        with _quiet(), torch.no_grad(), torch_private.exporting(), attributes_kept(source.module.modules()):
            program = _export(source, results)
    except KilnError:
        raise
    except Exception as error:
        raise CaptureError(_explain(error)) from error
    finally:
        source.arguments.traced_dims = None
    structure, names = results[-1]
    signature = replace(source.arguments.signature, result=structure, result_names=source.result_names or tuple(names))
    return _to_ir(program, source, signature)


def _export(source: Source, results: list[tuple[Structure, list[str]]]) -> torch.export.ExportedProgram:
    signature = source.arguments.signature
    traced_at = tuple(max(dim.opt, 2) for dim in signature.dims)  # torch would fix a size of 0 or 1.
    tensors = [
        torch.empty(
            signature.shape_at(spec, traced_at),
            dtype=getattr(torch, spec.dtype),
            device="cpu" if spec.on_host else source.device,
        )
        for spec in _traced_specs(signature)
    ]
    dynamic = [
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        for spec in _traced_specs(signature)
    ]
    shapes = (dynamic,) if tensors else None
    program = torch.export.export(_Flat(source, results), (tensors,), dynamic_shapes=shapes, strict=False)
    limits.NODES.require(len(program.graph.nodes), "The model", CaptureError)
    for node in program.graph.nodes:
        _refuse_training(node)
    # Functionalising traces the model a second time, so it is skipped where it would change nothing.
    return program.run_decompositions({}) if any(map(_is_impure, program.graph.nodes)) else program


def _to_ir(program: torch.export.ExportedProgram, source: Source, signature: Signature) -> Graph:
    exported = program.graph_signature
    tensors = program.state_dict | program.constants
    pairs = list(zip(exported.input_specs, program.graph.find_nodes(op="placeholder"), strict=True))
    given = [node for spec, node in pairs if spec.target is None]
    user_inputs = {node.name: node for node in given[: len(signature.inputs)]}
    held = {spec.target: node for spec, node in pairs if spec.target is not None}
    written = [spec.target for spec in exported.output_specs if spec.kind is not OutputKind.USER_OUTPUT]
    state = [key for key in written if key in held]
    source.state = {key.removeprefix("model."): tensors[key].detach() for key in state}
    prefix = "model.root." if isinstance(source.module, ExportedModule) else "model."

    graph, weights, copies = fx.Graph(), Weights(), {}
    named = {key.removeprefix(prefix): tensor for key, tensor in program.state_dict.items()}
    weights.catalog = catalog_of(source.imported) if source.imported else Catalog(entries(named))
    operands = user_inputs | {key: held[key] for key in state}
    for index, node in enumerate(operands.values()):
        copies[node] = graph.placeholder(f"input_{index}")
        copies[node].meta["val"] = value(node)
    mode = torch_private.fake_mode_of([value(node) for node in program.graph.nodes]) or torch_private.new_fake_mode()
    traced = {
        name: size
        for spec, node in zip(_traced_specs(signature), given, strict=True)
        for name, size in zip(spec.shape, value(node).shape, strict=True)
        if isinstance(name, str)
    }
    dims = {dim.name: graph.placeholder(f"dim_{index}") for index, dim in enumerate(signature.dims)}
    for name, node in dims.items():
        node.meta["val"] = traced[name]
    for carrier in given[len(signature.inputs) :]:
        for user in carrier.users:  # Each reads the carrier's length.
            copies[user] = graph.call_function(
                operator.pos, (dims[_traced_specs(signature)[given.index(carrier)].name],)
            )
            copies[user].meta["val"] = value(user)
    for key, node in held.items():
        if key not in state and node.users:
            if not isinstance(tensors[key], torch.Tensor):
                raise CaptureError(f"{key.removeprefix(prefix)} is a TorchScript object, which is not supported.")
            source_key = source.key(key.removeprefix(prefix)) if key in program.state_dict else None
            copies[node] = graph.get_attr(weights.add_source(source_key, tensors[key], value(node)))
            copies[node].meta["val"] = value(node)
    results = _copy_nodes(program.graph_module, graph, copies)
    graph.output((*results[len(written) :], *results[: len(written)]))

    symbols, conditions = _symbols(traced, mode, signature)
    signature = replace(
        signature,
        state=tuple(_state_spec(key.removeprefix(prefix), tensors[key], source.device) for key in state),
        writes=tuple(list(operands).index(key) for key in written),
        conditions=tuple(dict.fromkeys((*signature.conditions, *conditions))),
    )
    return Graph(graph, signature, weights, source.device, mode, symbols)


def _copy_nodes(module: Any, graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> Any:
    """Copy what `copies` lacks, keeping no metadata but kilnrt's own. Returns the results."""
    for node in module.graph.nodes:
        if node.op == "output":
            return fx.map_arg(node.args[0], copies.__getitem__)
        if _has_failed(node):
            continue
        if node.op != "placeholder" and node not in copies:
            copies[node] = copy = graph.node_copy(node, copies.__getitem__)
            copy.meta = {"val": value(node), "origins": read_origins(op_name(node), node.meta, "model")}
        if node.op == "get_attr":
            inner, body = getattr(module, node.target), fx.Graph()
            taken = {p: body.placeholder(p.name) for p in inner.graph.find_nodes(op="placeholder")}
            body.output(_copy_nodes(inner, body, taken))
            copy.meta.update(body=body, val=inner)


def _has_failed(node: fx.Node) -> bool:
    """An op that raised stays in the trace, even if the model then took another way."""
    is_unfinished = isinstance(node.target, torch_private.OpOverload) and not node.users and value(node) is None
    return is_unfinished and bool(torch_private.schema(node.target).returns)  # type: ignore[arg-type]


def _symbols(traced: dict[str, Any], mode: Any, signature: Signature) -> tuple[dict[Any, str], tuple[Any, ...]]:
    """The dim behind each of torch's symbols, and what the trace assumed of the dims.

    A dim that the model fixed, or tied to another, has no symbol of its own. That becomes a condition.
    """
    exprs = {name: size if isinstance(size, int) else torch_private.sympy_expr(size) for name, size in traced.items()}
    symbols = {expr: name for name, expr in reversed(exprs.items()) if getattr(expr, "is_Symbol", False)}
    conditions = [from_sympy(assumption, symbols) for assumption in torch_private.assumptions(mode)]
    for name, expr in exprs.items():
        if symbols.get(expr) != name:
            conditions.append(("==", name, expr if isinstance(expr, int) else from_sympy(expr, symbols)))
    ranges = [(op, dim.name, bound) for dim in signature.dims for op, bound in ((">=", dim.min), ("<=", dim.max))]
    return symbols, tuple(dict.fromkeys(c for c in conditions if sizes.dims_in(c) and c not in ranges))


def _state_spec(name: str, tensor: torch.Tensor, device: torch.device) -> TensorSpec:
    return TensorSpec(name, dtype_name(tensor.dtype), tuple(tensor.shape), on_host=tensor.device != device)


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def _is_impure(node: fx.Node) -> bool:
    if isinstance(node.target, torch_private.OpOverload):
        return torch_private.schema(node.target).is_mutable
    return node.op == "get_attr" or (node.op == "call_function" and node.target.__module__.startswith("torch._"))


def _refuse_training(node: fx.Node) -> None:
    given = arguments(node)
    drops = (given.get("train") and given.get("p", given.get("dropout", 1)) > 0) or given.get("dropout_p", 0) > 0
    learns = (given.get("training") or given.get("use_input_stats")) and given.get("running_mean") is not None
    if drops or learns:
        node.meta["origins"] = read_origins(op_name(node), node.meta, "model")
        raise CaptureError(
            f"The model is in training mode: {op_name(node)} in {where(node)} would give different results "
            "from call to call. Call model.eval() before compiling."
        )


def _explain(error: Exception) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}\n    {frames[-1].line}" if frames else ""
    advice = _ADVICE.get(type(error).__name__, _GENERAL_ADVICE)
    return f"The model could not be captured{place}\n{summary(error)}\n{advice}"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A failing export prints its partial graph and logs a traceback. The error says it better."""
    loggers = [logging.getLogger(name) for name in ("torch._subclasses.fake_tensor", "torch.fx.experimental")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
