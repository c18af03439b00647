"""Fits the inputs that a user gives to those that a model file declares."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from kilnrt.core.errors import InputError
from kilnrt.core.inputs import Dim, Input
from kilnrt.core.signature import TensorSpec
from kilnrt.frontends.arguments import Arguments, parse_named
from kilnrt.frontends.imported.graph import Declared, Model
from kilnrt.ir.nodes import dtype_name

MAX_HELD = 32


def arguments_for(model: Model, inputs: Any, kwargs: Mapping[str, Any] | None) -> Arguments:
    """An input that is left out takes its declared shape, if that is fixed."""
    declared = {item.name: item for item in model.inputs}
    listed = ", ".join(map(_text, model.inputs)) or "no inputs"
    if isinstance(inputs, Mapping) or inputs is None:
        given = dict(inputs or {})
    else:
        positional = list(inputs) if isinstance(inputs, tuple | list) else [inputs]
        if len(positional) > len(declared):
            raise InputError(f"{len(positional)} inputs are too many: {model.name} takes {listed}.")
        given = dict(zip(declared, positional, strict=False))
    given |= kwargs or {}
    if unknown := given.keys() - declared.keys():
        raise InputError(f"{model.name} has no input {next(iter(unknown))!r}. It takes {listed}.")
    if missing := [item for item in model.inputs if item.name not in given and not _is_fixed(item)]:
        raise InputError(
            f"{model.name} does not fix the shape of {', '.join(map(_text, missing))}. Give examples or ranges with "
            "kilnrt.Input, or use --shapes, or --min-shapes, --opt-shapes and --max-shapes."
        )
    named = {name: given[name] if name in given else Input(item.shape) for name, item in declared.items()}  # type: ignore[arg-type]
    dims = {s.name: s for item in named.values() if isinstance(item, Input) for s in item.shape if isinstance(s, Dim)}
    named = {name: _with_declared_names(item, declared[name], dims) for name, item in named.items()}
    arguments = parse_named(named, lambda name: declared[name].dtype)
    for spec in arguments.signature.inputs:
        _require_fit(spec, declared[spec.name], arguments)
    return arguments


def shape_inputs(model: Model) -> list[str]:
    """The small inputs whose values, and nothing but sizes and constants besides, some op needs as numbers."""
    sources: dict[str | None, frozenset[str]] = dict.fromkeys(model.constants | model.weights, frozenset())
    for name, item in zip(model.main.inputs, model.inputs, strict=True):
        if item.shape is not None and len(item.shape) <= 1 and _is_fixed(item) and sum(item.shape) <= MAX_HELD:  # type: ignore[arg-type]
            sources[name] = frozenset([item.name])
    found: set[str] = set()
    for node in model.main.walk():
        if node.op in model.ops:
            slots = [pair for pair in model.ops.ops[node.op].input_slots(node) if pair[0].kind != "Shaped"]
            found.update(*(sources.get(name, ()) for slot, name in slots if slot.takes_numbers))
            reads = node.reads if node.blocks else [name for _, name in slots]
            if all(name in sources for name in reads):
                sources |= dict.fromkeys(node.outputs, frozenset().union(*(sources[name] for name in reads)))
    return [item.name for item in model.inputs if item.name in found]


def fix_shape_inputs(model: Model, arguments: Arguments) -> None:
    """An example fixes the value of an input that holds a shape, as it fixes the shape of any other."""
    names, specs = shape_inputs(model), list(arguments.signature.inputs)
    for index, (spec, example) in enumerate(zip(specs, arguments.examples, strict=True)):
        if spec.name in names and spec.holds is None and arguments.values[index] is None:
            if example is None:
                raise InputError(
                    f"The input {spec.name!r} holds a shape, an axis or a count, so {model.name} needs its value. "
                    "Give an example, or a range as in kilnrt.Input(holds=(1, kilnrt.Dim('width', max=640)))."
                )
            specs[index] = replace(spec, holds=tuple(example.reshape(-1).tolist()))
    arguments.signature = replace(arguments.signature, inputs=tuple(specs))


def trial_inputs(model: Model, given: Arguments) -> Iterator[list[torch.Tensor]]:
    """The examples, and data at sizes that tell the dims apart. Integers are less often valid, so vary last."""
    signature, generator = given.signature, torch.Generator().manual_seed(0)
    order = [[spec.name for spec in signature.inputs].index(declared.name) for declared in model.inputs]
    examples = [example.cpu() for example in given.examples if example is not None]
    if len(examples) == len(order):
        yield [examples[index] for index in order]
    apart = tuple(min(dim.min + 2 + index, dim.max) for index, dim in enumerate(signature.dims))
    for trial, point in enumerate([signature.corner("opt"), apart, apart]):
        made = []
        for spec, example, bounds in zip(signature.inputs, given.examples, given.values, strict=True):
            dtype, shape = getattr(torch, spec.dtype), signature.shape_at(spec, point)
            low, high = bounds or ((-1, 1) if dtype.is_floating_point else (0, 2))
            tensor = torch.rand(shape, generator=generator) * (high - low) + low
            if spec.holds is not None:
                tensor = torch.tensor(signature.held_at(spec, point), dtype=dtype).reshape(shape)
            elif not dtype.is_floating_point:
                tensor = example if example is not None and example.shape == shape and trial < 2 else tensor.floor()
            made.append(tensor.to("cpu", dtype))
        yield [made[index] for index in order]


def _with_declared_names(given: Any, declared: Declared, named: dict[str, Dim]) -> Any:
    """A range that has no name takes the file's, which ties it to the same range in another input."""
    if not isinstance(given, Input) or declared.shape is None or len(declared.shape) != len(given.shape):
        return given
    shape = list(given.shape)
    for axis, (size, name) in enumerate(zip(shape, declared.shape, strict=True)):
        if isinstance(size, Dim) and not size.name and isinstance(name, str) and declared.shape.count(name) == 1:
            dim = Dim(name, min=size.min, opt=size.opt, max=size.max)
            shape[axis] = dim if named.setdefault(name, dim) == dim else size
    renamed = copy.copy(given)
    renamed.shape = tuple(shape)
    return renamed


def _is_fixed(item: Declared) -> bool:
    return item.shape is not None and all(isinstance(size, int) for size in item.shape)


def _text(item: Declared) -> str:
    shape = "..." if item.shape is None else ", ".join("?" if size is None else str(size) for size in item.shape)
    return f"{item.name!r} ({dtype_name(item.dtype)}[{shape}])"


def _require_fit(spec: TensorSpec, declared: Declared, arguments: Arguments) -> None:
    fits = declared.shape is None or (
        len(spec.shape) == len(declared.shape)
        and all(size == own or not isinstance(own, int) for size, own in zip(spec.shape, declared.shape, strict=True))
    )
    if not fits or spec.dtype != dtype_name(declared.dtype):
        advice = " A shape is given as kilnrt.Input(shape)." if spec.shape == (len(declared.shape or ()),) else ""
        raise InputError(
            f"The model declares {_text(declared)}, but it is given as "
            f"{spec.dtype}{arguments.signature.shape_text(spec)}.{advice}"
        )
