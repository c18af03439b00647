"""Batches that can be read several times, in the same order, whatever they came from."""

from __future__ import annotations

import os
import pickle
import tempfile
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from kilnrt.core.errors import InputError, summary
from kilnrt.core.events import Events
from kilnrt.core.training import BatchFinished, CalibrationFinished, CalibrationStarted
from kilnrt.ir.tensors import is_array

T = TypeVar("T")


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        """A slice of a data set would take the whole set with it."""
        return item.detach().clone().__reduce_ex__(5) if isinstance(item, torch.Tensor) else NotImplemented


class Recording:
    """The first `limit` batches wait in an unnamed file, which only this process ever writes or reads."""

    def __init__(self, limit: int) -> None:
        self._limit, self._file = limit, tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts: list[int] = []
        self.is_partial = False

    def passing(self, data: Iterable[Any]) -> Iterator[Any]:
        """Yields all of `data`, and records on the way."""
        for batch in data:
            self.is_partial = len(self) == self._limit
            if not self.is_partial:
                self.append(batch)
            yield batch

    def append(self, batch: Any) -> None:
        self._starts.append(self.size)
        try:
            _Pickler(self._file, 5).dump(batch)
        except Exception as error:
            raise InputError(f"A batch cannot be put aside in a temporary file: {summary(error)}") from error

    @property
    def size(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._starts[index])
        return pickle.load(self._file)


def samples_in(batch: Any) -> int:
    """The length of a batch's first tensor, or 0 if it holds none."""
    if is_array(batch):
        return batch.shape[0] if len(batch.shape) else 1
    items = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, tuple | list) else ()
    return next(filter(None, map(samples_in, items)), 0)


def announced(name: str, counted: Iterable[tuple[T, int]], total: int | None, events: Events) -> Generator[T]:
    """Yields batches that come with their numbers of samples, and sends the events of a calibration."""
    events.send(CalibrationStarted(name, total))
    seen = 0
    try:
        for batch, count in counted:
            yield batch
            events.send(BatchFinished(seen := seen + count, {}))
    finally:
        events.send(CalibrationFinished())
