"""The caller's arrays that a call writes to: those given as `out=`, and the inputs and state that the model changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kilnrt.core.errors import InputError
from kilnrt.runtime.arrays import Arrays, Layout
from kilnrt.runtime.host import host_view, numpy_layout, on_host

_MAX_OVERLAP_WORK = 1 << 16


class Target(NamedTuple):
    """`array` is `leaf` as NumPy's or the runtime's own kind of array."""

    name: str
    leaf: Any
    array: Any
    layout: Layout

    @classmethod
    def of(cls, name: str, leaf: Any, arrays: Arrays) -> Target:
        if isinstance(leaf, np.ndarray):
            array, layout, writable = leaf, numpy_layout(leaf), leaf.flags.writeable
        else:
            layout = arrays.layout(array := leaf if arrays.as_is(leaf) else arrays.adopt(leaf, name))
            # Where adopting has to copy, a second copy lies elsewhere.
            writable = array is leaf or arrays.layout(arrays.adopt(leaf, name)).address == layout.address
        if layout.nbytes and (not writable or _repeats_elements(layout)):
            raise InputError(f"The model writes to {name!r}, so it must be a plain, writable array.")
        return cls(name, leaf, array, layout)

    def check(self, value: Any, arrays: Arrays) -> None:
        """That it can take a result."""
        own, given = self.layout, numpy_layout(value) if isinstance(value, np.ndarray) else arrays.layout(value)
        if given is None:
            raise InputError(f"The result for {self.name!r} is a number, so give None in its place.")
        widened = (given.dtype, own.dtype) == ("bfloat16", "float32") and isinstance(self.leaf, np.ndarray)
        if own.shape != given.shape or not (own.dtype == given.dtype or widened):
            raise InputError(
                f"{self.name!r} is {own.dtype} of shape {list(own.shape)}, "
                f"but the result is {given.dtype} of shape {list(given.shape)}."
            )


def outputs(names: Sequence[str], out: Sequence[Any], values: list[Any], arrays: Arrays) -> list[Target | None]:
    """The target of each result, which is known to fit."""
    if not isinstance(out, list | tuple) or len(out) != len(names):
        raise InputError(f"out must be a list with an array or None for each result: {', '.join(names)}.")
    targets: list[Target | None] = []
    for name, leaf, value in zip(names, out, values, strict=False):
        name = f"out{name.removeprefix('result')}" if name.partition(".")[0] == "result" else f"out.{name}"
        if getattr(leaf, "requires_grad", False):
            raise InputError(f"{name!r} requires gradients, which a compiled model does not record.")
        if leaf is None or (isinstance(leaf, int | float) and isinstance(value, int | float)):
            targets.append(None)
        else:
            targets.append(target := Target.of(name, leaf, arrays))
            target.check(value, arrays)
    return targets


def refuse_shared_memory(written: Sequence[Target], read: Sequence[tuple[str, Layout]] = ()) -> None:
    """What is written must lie apart from everything else."""
    if not written or len(written) + len(read) == 1:
        return
    places = [(target.name, target.layout, True) for target in written] + [(*item, False) for item in read]
    near: list[Any] = []
    for (start, end), *place in sorted(((_bounds(p[1]), *p) for p in places if p[1].nbytes), key=lambda p: p[0]):
        near = [other for other in near if other[0] > start]
        for _, *other in near:
            (name, layout, is_written), (other_name, other_layout, _) = (other, place) if other[2] else (place, other)
            if is_written and _overlap(layout, other_layout):
                raise InputError(f"The model writes to {name!r}, which shares memory with {other_name!r}.")
        near.append((end, *place))


def write(targets: Sequence[Target], values: Sequence[Any], arrays: Arrays) -> None:
    own, sources = [], []
    for target, value in zip(targets, values, strict=True):
        if isinstance(target.leaf, np.ndarray):
            target.leaf[...] = on_host(value, arrays)
        else:
            own.append(target.array)
            sources.append(arrays.from_host(value) if isinstance(value, np.ndarray) else value)
    arrays.copy(own, sources)


def _repeats_elements(layout: Layout) -> bool:
    """As `expand` and `unfold` do: some stride falls short of what the smaller ones span."""
    span = layout.itemsize
    for stride, size in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def _bounds(layout: Layout) -> tuple[int, int]:
    start, end = layout.address, layout.address + layout.itemsize
    for stride, size in zip(layout.strides, layout.shape, strict=True):
        start, end = start + min(stride, 0) * (size - 1), end + max(stride, 0) * (size - 1)
    return start, end


def _overlap(a: Any, b: Any) -> bool:
    """Exact, so that two halves of a matrix's columns are apart. NumPy only does arithmetic on the addresses."""
    try:
        return np.shares_memory(host_view(a, None), host_view(b, None), max_work=_MAX_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
