"""Describes a model's inputs by the batches that `data=` yields."""

from __future__ import annotations

import inspect
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from kilnrt.core.errors import InputError
from kilnrt.core.inputs import Dim, Input
from kilnrt.core.structure import describe
from kilnrt.frontends import source
from kilnrt.frontends.arguments import is_leaf
from kilnrt.frontends.imported.inputs import MAX_HELD
from kilnrt.ir.tensors import is_array, to_tensor

MAX_BATCHES = 10_000  # A loader can be endless.


@dataclass
class _Seen:
    """One input over all batches. `elements` are kept while it is small enough to hold a shape."""

    name: str
    example: torch.Tensor
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    elements: list[tuple[Any, ...]] = field(default_factory=list)
    low: float = math.inf
    high: float = -math.inf

    def add(self, tensor: torch.Tensor) -> None:
        if (tensor.ndim, tensor.dtype) != (self.example.ndim, self.example.dtype):
            raise InputError(
                f"{self.name} is {tensor.dtype}{list(tensor.shape)} in one batch and "
                f"{self.example.dtype}{list(self.example.shape)} in another. Only its sizes may vary."
            )
        self.shapes.append(tuple(tensor.shape))
        if tensor.ndim <= 1 and tensor.numel() <= MAX_HELD:
            self.elements.append(tuple(tensor.reshape(-1).tolist()))
        if tensor.numel() and not (tensor.is_floating_point() or tensor.is_complex()):
            self.low, self.high = min(self.low, int(tensor.min())), max(self.high, int(tensor.max()))

    @property
    def values(self) -> tuple[float, float] | None:
        """Zeros and ones are left to the example, from which they become a mask."""
        return None if self.low >= 0 and self.high <= 1 else (self.low, self.high + 1)


def is_batches(data: Any) -> bool:
    return isinstance(data, Iterable) and not isinstance(data, str | Mapping) and not is_array(data)


def arguments_in(batch: Any, inputs: Any) -> Any:
    """What the model takes of a batch, as a tuple or a dict."""
    return _like(_arguments(batch), None if inputs is None else _arguments(inputs))


def inputs_from(data: Any, inputs: Any, model: Any, kwargs: Mapping[str, Any] | None) -> Any:
    """`inputs` with a range for every size that varies. Given `inputs`, what else a batch holds is ignored.

    An example among `inputs` counts as one more batch, and an `Input` stays as it is.
    """
    if not is_batches(data):
        raise InputError(f"data= takes batches, such as a DataLoader or a list, not a {type(data).__name__}.")
    form = None if inputs is None else _arguments(inputs)
    batches = (arguments_in(batch, inputs) for batch in itertools.islice(data, MAX_BATCHES))
    if (first := next(batches, None)) is None:
        raise InputError("data= yields no batches. An iterator that has been read once is empty.")
    if form is None and isinstance(first, tuple) and isinstance(model, nn.Module):
        _refuse_labels(first, model)
    named: list[tuple[str, Any]] = []
    symbols: dict[Any, Any] = {}
    structure = describe(first if form is None else form, "data", is_leaf, named, symbols)
    seen: dict[int, _Seen] = {}
    for batch in itertools.chain([form] if form else [], [first], batches):
        leaves: list[Any] = []
        structure.collect(batch, "data", leaves)
        for index, ((name, given), leaf) in enumerate(zip(named, leaves, strict=True)):
            if not isinstance(given, Input):
                tensor = to_tensor(leaf, name)
                if index not in seen:
                    seen[index] = _Seen(name, tensor.clone())  # A loader may fill the same memory again.
                seen[index].add(tensor)

    def rebuilt(described: Mapping[int, Any]) -> Any:
        return structure.build((described.get(index, leaf) for index, (_, leaf) in enumerate(named)), symbols)

    holders = set()
    if not isinstance(model, nn.Module) and any(item.elements for item in seen.values()):
        trial = source.read(model, rebuilt({index: item.example for index, item in seen.items()}), kwargs)
        specs = trial.arguments.signature.inputs
        keys = [str(key) for key in structure.keys] if structure.kind == "dict" else [spec.name for spec in specs]
        holders = {keys.index(spec.name) for spec in specs if spec.holds is not None and spec.name in keys}
    return rebuilt(_described(seen, holders))


def _refuse_labels(batch: tuple[Any, ...], model: nn.Module) -> None:
    try:
        inspect.signature(model.forward).bind_partial(*batch)
    except TypeError:
        raise InputError(
            f"A batch of data= has {len(batch)} items, which is more than the model takes. "
            "Give an example of the inputs too, and the rest of each batch, such as its labels, is left out."
        ) from None


def _described(seen: Mapping[int, _Seen], holders: set[int]) -> dict[int, Input]:
    """Sizes that are equal in every batch share a dim. The usual sizes are those of the commonest batch."""
    rows = {index: item.elements if index in holders else item.shapes for index, item in seen.items()}
    batches = list(zip(*rows.values(), strict=False))
    counts = Counter(batches)
    most = max(counts.values(), default=0)
    commonest = sorted(batch for batch, count in counts.items() if count == most)
    dims: dict[tuple[int, ...], Dim] = {}

    def size(column: tuple[Any, ...], name: str) -> Any:
        if min(column) == max(column):
            return column[0]
        if not all(isinstance(number, int) for number in column):
            raise InputError(f"{name} decides a shape and varies in data=, but is no whole number.")
        usual = column[batches.index(commonest[len(commonest) // 2])]
        return dims.setdefault(column, Dim(name, min=min(column), opt=usual, max=max(*column, 2)))

    described = {}
    for index, item in seen.items():
        if index in holders and len(set(item.shapes)) > 1:
            raise InputError(f"{item.name} holds a shape, so its own length cannot vary in data=.")
        name = item.name.removeprefix("data.")
        name = f"input{name}" if name[:1].isdigit() else name
        sizes = [size(column, f"{name}[{axis}]") for axis, column in enumerate(zip(*rows[index], strict=True))]
        if index in holders:
            described[index] = Input(holds=sizes if item.example.ndim else sizes[0], example=item.example)
        else:
            described[index] = Input(sizes, example=item.example, values=item.values)
    return described


def _arguments(batch: Any) -> Any:
    return dict(batch) if isinstance(batch, Mapping) else tuple(batch) if isinstance(batch, tuple | list) else (batch,)


def _like(batch: Any, form: Any) -> Any:
    """A batch without what the model does not take, such as its labels."""
    if isinstance(batch, dict) and isinstance(form, dict):
        return {key: batch[key] for key in form if key in batch}
    return batch[: len(form)] if isinstance(batch, tuple) and isinstance(form, tuple) else batch
