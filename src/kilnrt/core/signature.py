"""How a model is called, and which calls a compiled program accepts."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kilnrt.core import sizes
from kilnrt.core.errors import InputError
from kilnrt.core.inputs import Dim
from kilnrt.core.structure import Structure

Sizes = tuple[int, ...]
"""The value of each `Dim`, in the order of `Signature.dims`."""


@dataclass(frozen=True)
class TensorSpec:
    """A string in `shape` names a `Dim`. `on_host` marks a CPU tensor of a model that is on a GPU.

    `holds` gives the elements of an input that holds a shape. A string there names a `Dim` too.
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    on_host: bool = False
    holds: tuple[int | float | bool | str, ...] | None = None


@dataclass(frozen=True)
class Signature:
    """A program takes `inputs` and then `state`, the buffers that the model writes to.

    It returns the leaves of `result`, followed by a new value for each position in `writes`.
    `parameters` names the source's positional parameters, and `conditions` holds what the
    capture assumed of the dims beyond their ranges.
    """

    parameters: tuple[str, ...]
    arguments: dict[str, Structure]
    defaults: dict[str, Structure]
    inputs: tuple[TensorSpec, ...]
    dims: tuple[Dim, ...]
    result: Structure = Structure("leaf")  # noqa: RUF009
    result_names: tuple[str, ...] = ()
    state: tuple[TensorSpec, ...] = ()
    writes: tuple[int, ...] = ()
    conditions: tuple[sizes.Expr, ...] = ()
    source_on_cpu: bool = False
    pools_rows: bool = False

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensors of a call, in the order of `inputs`."""
        if self._all_tensors and len(args) + len(kwargs) == len(self.arguments):  # The common call, kept short.
            if not kwargs and self._in_order:
                return list(args)
            if not args and kwargs.keys() == self.arguments.keys():
                return [kwargs[name] for name in self.arguments]
        given = dict(zip(self.parameters, args, strict=False))
        given.update(kwargs)
        if len(given) != len(args) + len(kwargs):
            raise InputError(f"Too many arguments, or one given twice. {self._takes()}")
        leaves: list[Any] = []
        for name, structure in self.arguments.items():
            if name in given:
                structure.collect(given.pop(name), name, leaves)
            elif name not in self.defaults or repr(structure) != repr(self.defaults[name]):
                raise InputError(f"The input {name!r} is missing. {self._takes()}")
        for name, value in given.items():
            if name not in self.defaults or not self.defaults[name].holds(value):
                raise InputError(f"The model was compiled without {name!r}. {self._takes()}")
        return leaves

    def resolve(self, tensors: Iterable[tuple[Sequence[int], str]], arrays: Sequence[Any] = ()) -> Sizes:
        """Check the shape and type of each input, and find the value of each dim.

        `arrays` are the inputs themselves. Without them, a dim that only an input's value gives is as usual.
        """
        dims = {dim.name: dim for dim in self.dims}
        found: dict[str, tuple[int, str]] = {}

        def fit(given: Sequence[Any], wanted: Sequence[Any]) -> bool:
            return len(given) == len(wanted) and all(
                dims[want].min <= size <= dims[want].max if isinstance(want, str) else size == want
                for size, want in zip(given, wanted, strict=True)
            )

        for index, (spec, (shape, dtype)) in enumerate(zip(self.inputs + self.state, tensors, strict=False)):
            if dtype != spec.dtype:
                raise InputError(f"The input {spec.name!r} is {dtype}, but must be {spec.dtype}.")
            if not fit(shape, spec.shape):
                raise InputError(
                    f"The input {spec.name!r} has shape {list(shape)}, but must be {self.shape_text(spec)}. "
                    "To allow other sizes, compile with a kilnrt.Dim that covers them."
                )
            pairs: list[tuple[Any, Any]] = list(zip(shape, spec.shape, strict=True))
            if spec.holds is not None and arrays:
                held = arrays[index].reshape(-1).tolist()
                if not fit(held, spec.holds):
                    raise InputError(
                        f"The input {spec.name!r} holds {held}, but must hold {self._ranges_text(spec.holds)}. "
                        "To allow other values, compile with kilnrt.Input(holds=...) and a kilnrt.Dim for each."
                    )
                pairs += zip(held, spec.holds, strict=True)
            for size, want in pairs:
                if isinstance(want, str) and found.setdefault(want, (size, spec.name))[0] != size:
                    raise InputError(
                        f"{want!r} is {size} in the input {spec.name!r} but {found[want][0]} in "
                        f"{found[want][1]!r}. They were compiled as one size: give each its own kilnrt.Dim."
                    )
        return self.checked(tuple(int(found[name][0]) if name in found else dims[name].opt for name in dims))

    def checked(self, values: Sizes) -> Sizes:
        if (condition := self.broken_condition(values)) is not None:
            raise InputError(
                f"The model's code takes another path at {self.sizes_text(values)}: it was captured where "
                f"{sizes.text(condition)} holds. Compile those sizes separately."
            )
        return values

    def broken_condition(self, values: Sizes) -> sizes.Expr | None:
        named = self.named(values)
        return next((c for c in self.conditions if not sizes.holds(c, named)), None)

    def named(self, values: Sizes) -> dict[str, int]:
        return {dim.name: value for dim, value in zip(self.dims, values, strict=True)}

    def dims_in(self, *exprs: sizes.Expr) -> tuple[Dim, ...]:
        """In their order, and without a walk through all: each size that depends on data is a dim too."""
        names = set().union(*map(sizes.dims_in, exprs))
        return tuple(self.dims[at] for at in sorted(self._positions[name] for name in names if name in self._positions))

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {dim.name: position for position, dim in enumerate(self.dims)}

    def corner(self, which: str) -> Sizes:
        """The sizes with every dim at its "min", "opt" or "max"."""
        return tuple(getattr(dim, which) for dim in self.dims)

    def all_sizes(self) -> list[Sizes]:
        every = itertools.product(*(range(dim.min, dim.max + 1) for dim in self.dims))
        return [values for values in every if self.broken_condition(values) is None]

    def shape_at(self, spec: TensorSpec, values: Sizes) -> tuple[int, ...]:
        named = self.named(values)
        return tuple(sizes.evaluate(size, named) for size in spec.shape)

    def held_at(self, spec: TensorSpec, values: Sizes) -> list[Any]:
        """The elements of an input that holds a shape."""
        named = self.named(values)
        return [sizes.evaluate(item, named) for item in spec.holds or ()]

    @property
    def batch(self) -> sizes.Expr | None:
        """The size of the first axis, if all inputs share it."""
        leading = {spec.shape[0] if spec.shape else None for spec in self.inputs}
        return leading.pop() if len(leading) == 1 else None

    @cached_property
    def reads_values(self) -> bool:
        """Whether the inputs' shapes and types are not enough to check a call."""
        return any(spec.holds is not None for spec in self.inputs)

    def shape_text(self, spec: TensorSpec) -> str:
        return self._ranges_text(spec.shape)

    def _ranges_text(self, items: Sequence[Any]) -> str:
        ranges = {dim.name: f"{dim.name}={dim.min}..{dim.max}" for dim in self.dims}
        return f"[{', '.join(ranges.get(item, str(item)) for item in items)}]"

    def sizes_text(self, values: Sizes) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.named(values).items())

    @cached_property
    def _all_tensors(self) -> bool:
        return all(structure.kind == "leaf" for structure in self.arguments.values())

    @cached_property
    def _in_order(self) -> bool:
        return tuple(self.arguments) == self.parameters[: len(self.arguments)]

    def _takes(self) -> str:
        return f"It takes {', '.join(self.arguments) or 'no arguments'}."
