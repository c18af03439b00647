"""A format's ops. Each is a function that calls PyTorch, and its signature is its schema."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import torch

from kilnrt.core.errors import KilnError
from kilnrt.frontends.imported.graph import Node
from kilnrt.frontends.imported.values import Known, as_numbers

Number = Annotated[Any, "Number"]
"""A Python number that keeps its kind. Like an `int` or a `float`, it may be symbolic."""
Operand = Annotated[Any, "Operand"]
"""A tensor that arrives as a Python number if it is a constant of one element beside a real tensor."""
Scalar = Annotated[Any, "Scalar"]
"""A tensor that arrives as a Python number if it is a constant of one element, whatever its type and rank."""
Shaped = Annotated[Any, "Shaped"]
"""A tensor of which the function reads only `shape`, `ndim` and `dtype`."""

Function = TypeVar("Function", bound=Callable[..., Any])
_Parameter = inspect.Parameter
_ANNOTATION = re.compile(r"(list\[|Sequence\[)?(?:[\w.]+\.)?(\w+)\]?")
_NUMBERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda number: int(number) if isinstance(number, bool) else torch.sym_int(number),
    "float": torch.sym_float,
    "bool": bool,
    "Number": lambda number: number,
}


class Unsupported(Exception):
    """Raised by an op's function for a setting or a type that it lacks."""


@dataclass(frozen=True)
class Slot:
    """A parameter. `kind` is the last name in its annotation, and `is_list` says that it is a list of those."""

    name: str
    kind: str
    is_list: bool
    default: Any

    @property
    def takes_numbers(self) -> bool:
        return self.kind in _NUMBERS or self.kind == "Known"

    def convert(self, value: Any, tensor: Callable[[Any], torch.Tensor]) -> Any:
        if value is None or value is self.default:
            return None if self.default is _Parameter.empty else self.default
        if self.kind == "Known":
            return Known(as_numbers(value), tuple(value.shape), value.dtype)
        if self.takes_numbers:
            if isinstance(value, str):
                return value
            numbers = list(map(_NUMBERS[self.kind], as_numbers(value)))
            if not self.is_list and len(numbers) != 1:
                raise ValueError(f"{self.name} must be one number, not {len(numbers)}")
            return numbers if self.is_list else numbers[0]
        if self.kind == "Tensor" and self.is_list:
            return list(map(tensor, value if isinstance(value, list) else [value]))
        if self.kind == "Scalar" and _is_scalar(value):
            return value.items[0]
        is_operand = self.kind in ("Operand", "Scalar") and isinstance(value, Known | torch.Tensor)
        return tensor(value) if self.kind == "Tensor" or is_operand else value


class Op:
    """Inputs bind to the positional parameters in order, and attributes to any parameter by name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        parameters = list(inspect.signature(function).parameters.values())
        slots = {p.name: _slot(p) for p in parameters}
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._positional = [slots[p.name] for p in named if p.kind is not p.KEYWORD_ONLY]
        self._keywords = [slots[p.name] for p in named if p.kind is p.KEYWORD_ONLY]
        self._rest = next((slots[p.name] for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._names = {p.name for p in named}

    def input_slots(self, node: Node) -> Iterator[tuple[Slot, str]]:
        slots = [slot for slot in self._positional if slot.kind != "Node"]
        for index, name in enumerate(node.inputs):
            if name is not None and (slot := slots[index] if index < len(slots) else self._rest):
                yield slot, name

    def mismatch(self, node: Node) -> str | None:
        """Why this function cannot take the node."""
        if not self._takes_any and (unknown := sorted(node.attributes.keys() - self._names)):
            return f"with the attribute {unknown[0]!r}"
        count = sum(name is not None for name in node.inputs)
        return f"with {count} inputs" if len(list(self.input_slots(node))) < count else None

    def bind(self, node: Node, inputs: list[Any], attributes: dict[str, Any]) -> Call:
        pending = list(inputs)

        def named(slot: Slot) -> Any:
            return node if slot.kind == "Node" else attributes.get(slot.name)

        args = []
        for slot in self._positional:
            given = pending.pop(0) if pending and slot.kind != "Node" else None
            args.append((slot, named(slot) if given is None else given))
        args += [(self._rest, given) for given in pending] if self._rest else []
        extra = {name: item for name, item in attributes.items() if name not in self._names}
        return Call(self.function, args, [(slot, named(slot)) for slot in self._keywords], extra)


@dataclass
class Call:
    """A function and its arguments, before they are converted."""

    function: Callable[..., Any]
    args: list[tuple[Slot, Any]]
    keywords: list[tuple[Slot, Any]]
    extra: dict[str, Any]

    @property
    def given(self) -> list[tuple[Slot, Any]]:
        return [(slot, value) for slot, value in self.args + self.keywords if value is not None]

    def converted(self, tensor: Callable[[Any], torch.Tensor], scalars: bool) -> tuple[list[Any], dict[str, Any]]:
        """With `scalars`, an `Operand` becomes a Python number where that changes neither shape nor type."""
        operands = [value for slot, value in self.given if slot.kind in ("Operand", "Tensor") and not slot.is_list]
        real = [item for item in operands if isinstance(item, torch.Tensor) or not _is_scalar(item)]

        def convert(slot: Slot, value: Any) -> Any:
            is_scalar = scalars and slot.kind == "Operand" and _is_scalar(value)
            if is_scalar and any(getattr(t, "dtype", None) == value.dtype and t.ndim >= value.ndim for t in real):
                return value.items[0]
            return slot.convert(value, tensor)

        keywords = {slot.name: convert(slot, value) for slot, value in self.keywords}
        return [convert(slot, value) for slot, value in self.args], keywords | self.extra


class OpTable:
    """`format` names the package in `kilnrt.frontends` that holds the table."""

    def __init__(self, format: str) -> None:
        self.format = format
        self.ops: dict[str, Op] = {}

    def register(self, *names: str) -> Callable[[Function], Function]:
        """A later function replaces an earlier one of the same name."""
        if not all(isinstance(name, str) for name in names):
            raise KilnError('Give the decorator the name of the op, as in @kilnrt.onnx_op("Roll").')

        def add(function: Function) -> Function:
            self.ops.update(dict.fromkeys(names, Op(function)))
            return function

        return add

    def lack(self, node: Node) -> str | None:
        """What the table lacks to take a node, as far as that shows without running it."""
        if node.op not in self.ops:
            return node.op
        mismatch = self.ops[node.op].mismatch(node)
        return mismatch and f"{node.op} {mismatch}"

    def __contains__(self, name: str) -> bool:
        return name in self.ops


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Known) and len(value.items) == 1 and value.traced is None and value.dtype != torch.bool


def _slot(parameter: inspect.Parameter) -> Slot:
    """A parameter with no annotation is a tensor, unless it has a default or can only be an attribute."""
    annotation = parameter.annotation
    if annotation is parameter.empty:
        is_input = parameter.kind is not parameter.KEYWORD_ONLY and parameter.default in (parameter.empty, None)
        annotation = "Tensor" if is_input else "Any"
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    text = re.sub(r"(?:typing\.)?Annotated\[[\w.]+, '(\w+)'\]", r"\1", text)
    options = [part for part in re.sub(r"^Optional\[(.*)\]$", r"\1", text).split(" | ") if part != "None"]
    found = _ANNOTATION.fullmatch(options[0]) if len(options) == 1 else None
    return Slot(parameter.name, found[2] if found else "Any", bool(found and found[1]), parameter.default)
