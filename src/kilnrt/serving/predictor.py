"""A compiled model that takes and returns named NumPy columns, with any number of rows."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kilnrt.compiled.opening import load
from kilnrt.core.dtypes import numpy_dtype
from kilnrt.core.errors import InputError, KilnError, blaming_inputs, summary
from kilnrt.core.signature import Sizes, TensorSpec
from kilnrt.runtime.host import on_host
from kilnrt.runtime.model import Model

Columns = dict[str, np.ndarray]

_PROBED_ROWS = 8


class Predictor:
    """Give the class to Ray Data's `map_batches`, so that each worker loads the file once.

    `columns` maps an input's name to its column, where they differ. Other columns are passed through.
    `rows` is the least and the most rows that one call of the model takes, or `None` if it cannot be given more or
    fewer without a change to each row's answer.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, device: Any = None, columns: Mapping[str, str] | None = None
    ) -> None:
        self.model: Model = load(path, device=device, progress=False)
        signature, columns = self.model.signature, columns or {}
        if signature.state:
            raise KilnError(
                f"The model writes to {signature.state[0].name!r}, so one request would change the next one's answer. "
                "Pass that tensor in and return it."
            )
        names = [spec.name for spec in signature.inputs]
        if unknown := sorted(columns.keys() - names):
            raise InputError(f"columns= names {unknown[0]!r}, but the model's inputs are {', '.join(names)}.")
        self._columns = [columns.get(name, name) for name in names]
        self.rows = _row_range(self.model)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        inputs = self._inputs(batch)
        passed = {name: batch[name] for name in batch if name not in self._columns}
        if taken := sorted(passed.keys() & self.model.signature.result_names):
            raise InputError(f"The column {taken[0]!r} has the name of a result. Rename it.")
        return passed | self._predict(inputs)

    def answer(self, requests: Sequence[Any]) -> list[Columns | KilnError]:
        """The results of each request, or its own error. Requests whose rows have the same shapes share calls."""
        answers: dict[int, Columns | KilnError] = {}
        groups: dict[Any, dict[int, list[np.ndarray]]] = defaultdict(dict)
        for index, request in enumerate(requests):
            try:
                inputs = self._inputs(request)
                groups[tuple(array.shape[1:] for array in inputs) if self.rows else index][index] = inputs
            except KilnError as error:
                answers[index] = error
        for group in groups.values():
            answers |= zip(group, self._answer_together(list(group.values())), strict=True)
        return [answers[index] for index in range(len(requests))]

    def _answer_together(self, group: list[list[np.ndarray]]) -> list[Columns | KilnError]:
        try:
            if len(group) == 1:
                return [self._predict(group[0])]
            results = self._by_rows(list(map(np.concatenate, zip(*group, strict=True))))
        except KilnError as error:
            if len(group) == 1:
                return [error]
            results = None
        if results is None:  # One request's data must not fail the others, or shift their rows.
            return [self._answer_together([inputs])[0] for inputs in group]
        ends = np.cumsum([len(inputs[0]) for inputs in group])[:-1]
        parts = zip(*(np.split(column, ends) for column in results), strict=True)
        return [dict(zip(self.model.signature.result_names, part, strict=True)) for part in parts]

    def _inputs(self, batch: Any) -> list[np.ndarray]:
        if not isinstance(batch, Mapping):
            raise InputError(f"A batch maps the names {', '.join(self._columns)} to arrays, not {batch!r:.80}.")
        if missing := [column for column in self._columns if column not in batch]:
            raise InputError(f"There is no column {missing[0]!r} among {list(batch)!r:.200}.")
        specs = self.model.signature.inputs
        inputs = [_array(batch[column], column, spec) for column, spec in zip(self._columns, specs, strict=True)]
        if self.rows and (len({array.shape[:1] for array in inputs}) > 1 or not inputs[0].ndim):
            shapes = ", ".join(f"{c!r} is {list(t.shape)}" for c, t in zip(self._columns, inputs, strict=True))
            raise InputError(f"The columns must have the same number of rows, but {shapes}.")
        return inputs

    def _predict(self, inputs: list[np.ndarray]) -> Columns:
        spare = [array.copy() for array in inputs] if self.model.signature.writes else inputs
        results = self._by_rows(spare) or _run(self.model, inputs)
        return dict(zip(self.model.signature.result_names, results, strict=True))

    def _by_rows(self, inputs: list[np.ndarray]) -> list[np.ndarray] | None:
        """`None` unless each row has one row of each result. Real data can break that where synthetic data did not."""
        if self.rows is None:
            return None
        (least, most), parts = self.rows, []
        for start in range(0, len(inputs[0]) or 1, most):
            chunk = [array[start : start + most] for array in inputs]
            count, results = len(chunk[0]), _run(self.model, [_padded(array, least) for array in chunk])
            if any(len(result) != max(count, least) for result in results):
                return None
            parts.append([result[:count] for result in results])
        if len({tuple(result.shape[1:] for result in part) for part in parts}) > 1:
            return None
        return list(map(np.concatenate, zip(*parts, strict=True)))


def sample_results(model: Model) -> list[np.ndarray]:
    """Those for synthetic inputs of the usual sizes."""
    return _run(model, _synthetic(model, model.signature.corner("opt")))


def _synthetic(model: Model, sizes: Sizes) -> list[np.ndarray]:
    return [on_host(array, model.executor.arrays) for array in model.synthetic_inputs(sizes)]


def _run(model: Model, inputs: list[np.ndarray]) -> list[np.ndarray]:
    with blaming_inputs():
        return [np.asarray(on_host(result, model.executor.arrays)) for result in model.call_flat(inputs)]


def _padded(array: np.ndarray, rows: int) -> np.ndarray:
    """Repeats a real row, which is valid data where zeros might not be."""
    if len(array) >= rows:
        return array
    row = array[-1:] if len(array) else np.zeros((1, *array.shape[1:]), array.dtype)
    return np.concatenate((array, row.repeat(rows - len(array), 0)))


def _array(column: Any, name: str, spec: TensorSpec) -> np.ndarray:
    """JSON and tables hold 64-bit numbers. Floats may round to the input's type, and other values must fit it.

    It is a copy, since the model may write to its input.
    """
    try:
        given = np.asarray(column)
        given = np.asarray(given.tolist()) if given.dtype == object else given
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The column {name!r} must hold numbers, in rows of one shape. {summary(error)}") from None
    if not np.can_cast(given.dtype, np.clongdouble):
        raise InputError(f"The column {name!r} must hold numbers, not {given.dtype}.")
    to_complex = "complex" in spec.dtype
    with np.errstate(all="ignore"):
        array = (given if to_complex else given.real).astype(numpy_dtype(spec.dtype), order="C")
    rounds = to_complex or ("float" in spec.dtype and given.dtype.kind != "c")
    if given.dtype != array.dtype and not rounds and not np.array_equal(array, given):
        raise InputError(f"The column {name!r} holds values that {spec.dtype} cannot.")
    return array


def _row_range(model: Model) -> tuple[int, int] | None:
    signature = model.signature
    if (size := signature.batch) is None or signature.reads_values or signature.pools_rows:
        return None
    if isinstance(size, int):
        return (size, size) if size and _treats_rows_apart(model, [signature.corner("opt")]) else None
    if any(size in spec.shape[1:] for spec in signature.inputs):
        return None
    dim, usual = next(dim for dim in signature.dims if dim.name == size), signature.named(signature.corner("opt"))
    counts = range(max(dim.min, 1), dim.max + 1)
    every = (tuple((usual | {size: count}).values()) for count in counts) if signature.conditions else ()
    if any(signature.broken_condition(sizes) is not None for sizes in every):
        return None
    tried = [tuple((usual | {size: count}).values()) for count in (max(dim.opt, counts[0] + 1, 2), counts[0])]
    return (counts[0], dim.max) if len(counts) > 1 and _treats_rows_apart(model, tried) else None


def _treats_rows_apart(model: Model, tried: list[tuple[int, ...]]) -> bool:
    """Whether a row gets the same answer in other company, at another place, and in a batch of another size."""
    inputs = _synthetic(model, tried[0])
    count, fewer = len(inputs[0]), model.signature.shape_at(model.signature.inputs[0], tried[-1])[0]
    whole = _run(model, [array.copy() for array in inputs])
    if any(result.shape[:1] != (count,) for result in whole):
        return False
    # A running sum changes the last rows most. One row alone can keep its label by chance.
    backwards = list(range(count))[::-1]
    copies = [([row] * count, 1e-3) for row in backwards[:_PROBED_ROWS]]
    for picked, tolerance in (*copies, (backwards[:fewer], 3e-2)):  # Another size may run other kernels.
        for found, result in zip(_run(model, [array[picked] for array in inputs]), whole, strict=True):
            wanted = result[picked]
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) if wanted.dtype.kind in "fc" else 0
            if found.shape != wanted.shape or not np.allclose(found, wanted, 0, tolerance * scale, equal_nan=True):
                return False
    return True
