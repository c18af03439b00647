"""From the `inputs` that a user gives to a signature and example tensors."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kilnrt.core.errors import InputError
from kilnrt.core.inputs import Dim, Input
from kilnrt.core.signature import Signature, TensorSpec
from kilnrt.core.spellings import SHAPE, type_name
from kilnrt.core.structure import Structure, describe
from kilnrt.ir.nodes import dtype_name
from kilnrt.ir.tensors import is_array, to_tensor


@dataclass
class Arguments:
    """`examples` and `values` run parallel to `signature.inputs`, with `None` where nothing was given.

    While a capture is under way, `traced_dims` has the symbolic size of each dim.
    """

    signature: Signature
    examples: list[torch.Tensor | None]
    values: list[tuple[float, float] | None]
    positional_count: int
    symbols: dict[Any, Any]
    traced_dims: dict[str, Any] | None = None

    def place(self, device: torch.device) -> None:
        """Note where the model is. A CPU example beside a GPU one is an input that belongs on the host."""
        on_cpu = [example is not None and example.device.type == "cpu" for example in self.examples]
        mixed = device.type != "cpu" and any(e is not None and e.device == device for e in self.examples)
        specs = (replace(spec, on_host=mixed and cpu) for spec, cpu in zip(self.signature.inputs, on_cpu, strict=True))
        self.signature = replace(self.signature, inputs=tuple(specs), source_on_cpu=device.type == "cpu")

    def call(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        """Call `function` as the user would, with `tensors` in the places of the inputs."""
        leaves = iter(tensors)
        built = [(name, part.build(leaves, self.symbols)) for name, part in self.signature.arguments.items()]
        count = self.positional_count
        return function(*(argument for _, argument in built[:count]), **dict(built[count:]))


def parse(
    parameters: inspect.Signature,
    inputs: Any,
    kwargs: Mapping[str, Any] | None,
    default_dtype: Callable[[str], torch.dtype],
) -> Arguments:
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs= takes a dict, not {kwargs!r:.80}.")
    given = list(inputs.values()) if isinstance(inputs, Mapping) else inputs
    if not kwargs and (_is_shape(given) or (isinstance(given, list | tuple) and given and all(map(_is_shape, given)))):
        raise InputError(
            f"The inputs {inputs!r:.80} hold no tensor. A shape is given as kilnrt.Input((1, 3, 224, 224))."
        )
    if isinstance(inputs, Mapping):
        args, keywords = (), {**inputs, **(kwargs or {})}
    else:
        args = tuple(inputs) if isinstance(inputs, tuple | list) else () if inputs is None else (inputs,)
        keywords = dict(kwargs or {})
    try:
        parameters.bind(*args, **keywords)
    except TypeError as error:
        names = ", ".join(parameters.parameters)
        raise InputError(f"The inputs do not fit the model, which takes ({names}): {error}.") from None

    listed = parameters.parameters.values()
    positional = [p.name for p in listed if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    positional += [f"arg{index}" for index in range(len(positional), len(args))]
    plain = (type(None), bool, int, float, str)
    defaults = {p.name: Structure("value", value=p.default) for p in listed if type(p.default) in plain}
    named = dict(zip(positional, args, strict=False)) | keywords
    return _arguments(named, positional, len(args), defaults, default_dtype)


def parse_named(named: Mapping[str, Any], default_dtype: Callable[[str], torch.dtype]) -> Arguments:
    """For a model file, whose inputs are all tensors and may have any name. A plain number or list is an example."""

    def leaf(name: str, given: Any) -> Any:
        try:
            return given if is_leaf(given) else torch.tensor(given, dtype=default_dtype(name))
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"The input {name!r} must be a tensor, an array or a kilnrt.Input: {given!r:.80}"
            ) from None

    return _arguments({n: leaf(n, given) for n, given in named.items()}, list(named), len(named), {}, default_dtype)


def _arguments(
    named: Mapping[str, Any],
    positional: Sequence[str],
    positional_count: int,
    defaults: dict[str, Structure],
    default_dtype: Callable[[str], torch.dtype],
) -> Arguments:
    leaves: list[tuple[str, Any]] = []
    symbols: dict[Any, Any] = {}
    structures = {name: describe(argument, name, is_leaf, leaves, symbols) for name, argument in named.items()}
    dims: dict[str, Dim] = {}
    specs, examples, values = [], [], []
    for name, leaf in leaves:
        described = leaf if isinstance(leaf, Input) else Input(tuple(to_tensor(leaf, name).shape), example=leaf)
        example = None if described.example is None else to_tensor(described.example, name)
        dtype = _dtype(described.dtype, name) or (default_dtype(name) if example is None else example.dtype)
        shape = tuple(_size(size, f"{name}[{axis}]", dims) for axis, size in enumerate(described.shape))
        holds = None if described.holds is None else _held(described.holds, name, dtype, dims)
        specs.append(TensorSpec(name, dtype_name(dtype), shape, holds=holds))
        examples.append(example)
        values.append(described.values)
    signature = Signature(tuple(positional), structures, defaults, tuple(specs), tuple(dims.values()))
    return Arguments(signature, examples, values, positional_count, symbols)


def is_leaf(value: Any) -> bool:
    return isinstance(value, Input) or is_array(value)


def _is_shape(value: Any) -> bool:
    if isinstance(value, str):
        return bool(re.fullmatch(SHAPE, value, re.IGNORECASE))
    return isinstance(value, tuple | list) and len(value) > 1 and all(isinstance(size, int | Dim) for size in value)


def _dtype(given: Any, name: str) -> torch.dtype | None:
    if given is None or isinstance(given, torch.dtype):
        return given
    if not isinstance(dtype := vars(torch).get(type_name(given)), torch.dtype):
        raise InputError(f"The input {name!r} has the unknown type {given!r}. Use one such as float32.")
    return dtype


def _held(items: Sequence[Any], name: str, dtype: torch.dtype, dims: dict[str, Dim]) -> tuple[Any, ...]:
    return tuple(
        _size(item, f"{name}[{index}]", dims) if isinstance(item, Dim) else torch.tensor(item, dtype=dtype).item()
        for index, item in enumerate(items)
    )


def _size(size: int | Dim, fallback_name: str, dims: dict[str, Dim]) -> int | str:
    if isinstance(size, int):
        return size
    dim = Dim(size.name or fallback_name, min=size.min, opt=size.opt, max=size.max)
    if dim.min == dim.max:
        return dim.min
    if dim.max < 2:
        raise InputError(f"Dim {dim.name!r} cannot vary between 0 and 1 alone. Raise its max to 2.")
    if dims.setdefault(dim.name, dim) != dim:
        raise InputError(f"Two Dims are named {dim.name!r} but differ: {dims[dim.name]} and {dim}.")
    return dim.name
