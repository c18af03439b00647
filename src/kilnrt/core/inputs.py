"""Inputs described by shape instead of by example."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from kilnrt.core import counterparts
from kilnrt.core.errors import InputError
from kilnrt.core.spellings import sizes_in

_KEYWORDS = ("shape", "dtype", "min_shape", "opt_shape", "max_shape", "example", "values", "holds")


@dataclass(frozen=True, init=False)
class Dim:
    """A size that varies from `min` to `max`. Plans are tuned for `opt`, which defaults to the middle."""

    name: str
    min: int
    opt: int
    max: int

    def __init__(self, name: str, *, min: int = 1, opt: int | None = None, max: int) -> None:
        if not isinstance(name, str):
            raise InputError(f'A Dim begins with its name, as in Dim("batch", max=32), not with {name!r}.')
        if not all(isinstance(size, Integral) for size in (min, max, 0 if opt is None else opt)):
            raise InputError(f"Dim {name!r} takes whole numbers, not min={min!r}, opt={opt!r}, max={max!r}.")
        opt = (min + max + 1) // 2 if opt is None else opt
        if not 0 <= min <= opt <= max:
            raise InputError(f"Dim {name!r} needs 0 <= min <= opt <= max, but has {min}, {opt} and {max}.")
        vars(self).update(name=name, min=int(min), opt=int(opt), max=int(max))


class Input:
    """A tensor input, given by `shape` (sizes and `Dim`s) or by its smallest, usual and largest shapes.

    `example` is real data to verify with, and by default gives the shape.
    `values=(low, high)` bounds the synthetic data, `high` excluded.
    `dtype` defaults to the example's, and otherwise to the type of the model's weights.

    An input of a model file may hold a shape. `holds` gives its value in place of `shape`: a number or a `Dim`
    for a scalar, and a sequence of them for a vector.
    """

    def __init__(
        self,
        shape: Sequence[int | Dim] | str | None = None,
        dtype: Any = None,
        *,
        min_shape: Sequence[int] | str | None = None,
        opt_shape: Sequence[int] | str | None = None,
        max_shape: Sequence[int] | str | None = None,
        example: Any = None,
        values: tuple[float, float] | None = None,
        holds: float | Dim | Sequence[float | Dim] | None = None,
        **unknown: Any,
    ) -> None:
        counterparts.refuse_unknown(unknown, _KEYWORDS, counterparts.INPUT)
        sizes, low, usual, high = map(_shape, (shape, min_shape, opt_shape, max_shape))
        self.holds = None if holds is None else tuple(holds) if isinstance(holds, Sequence) else (holds,)
        if self.holds is not None:
            if not all(isinstance(item, Dim | Real) for item in self.holds):
                raise InputError(f"holds= takes numbers and kilnrt.Dims, not {holds!r}.")
            own = (len(self.holds),) if isinstance(holds, Sequence) else ()
            if sizes not in (None, own):
                raise InputError(f"An Input of shape {shape!r} cannot hold {holds!r}.")
            sizes = own
        if (sizes, low, usual, high) == (None,) * 4 and hasattr(example, "shape"):
            sizes = tuple(map(int, example.shape))
        elif sizes is None and low is not None and high is not None:
            sizes = _ranged_shape(low, usual, high)
        elif sizes is None or (low, usual, high) != (None, None, None):
            raise InputError("Give Input either a shape, or min_shape, opt_shape and max_shape.")
        if values is not None and not _is_range(values):
            raise InputError(f"values=(low, high) needs finite numbers with low < high, not {values!r}.")
        self.shape: tuple[int | Dim, ...] = sizes
        self.dtype = dtype
        self.example = example
        self.values = values

    def __repr__(self) -> str:
        return f"Input({self.shape}, dtype={self.dtype})"


def _shape(given: Any) -> tuple[Any, ...] | None:
    if given is None:
        return None
    sizes = sizes_in(given) if isinstance(given, str) else given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(sizes, Sequence) or not all(map(_is_size, sizes)):
        raise InputError(
            f"An Input's shape is a tuple of sizes from 0 up, not {given!r:.80}. Use kilnrt.Dim for a size that varies."
        )
    return tuple(size if isinstance(size, Dim) else int(size) for size in sizes)


def _is_range(values: Any) -> bool:
    is_pair = isinstance(values, Sequence) and len(values) == 2 and all(isinstance(end, Real) for end in values)
    return is_pair and -math.inf < values[0] < values[1] < math.inf


def _is_size(size: Any) -> bool:
    return isinstance(size, Dim) or (isinstance(size, Integral) and int(size) >= 0)


def _ranged_shape(low: Sequence[int], usual: Sequence[int] | None, high: Sequence[int]) -> tuple[Dim, ...]:
    """Ranges have no names, so their `Dim`s are left unnamed until the input's own name is known."""
    if len({len(shape) for shape in (low, usual or low, high)}) > 1:
        raise InputError(f"min_shape {low}, opt_shape {usual} and max_shape {high} differ in rank.")
    try:
        return tuple(Dim("", min=low[i], opt=usual[i] if usual else None, max=high[i]) for i in range(len(low)))
    except InputError:
        raise InputError(
            f"Each size needs 0 <= min <= opt <= max, but the shapes are {low}, {usual} and {high}."
        ) from None
