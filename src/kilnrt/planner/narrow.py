"""Searches for the fewest items on which a test fails. Each test costs a build, so they are few."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def failing_alone(items: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> Iterator[T]:
    """Every item that fails by itself, given that any set which holds one fails too."""
    if items and fails(items):
        if len(items) == 1:
            yield items[0]
        else:
            yield from failing_alone(items[: len(items) // 2], fails)
            yield from failing_alone(items[len(items) // 2 :], fails)


def shortest_run(items: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> Sequence[T]:
    """A short run of neighbours that fails, given that all of `items` together do.

    It halves while one half fails. Once neither does, the fault spans the middle, and each end is found by bisection.
    """
    while len(items) > 1:
        middle = len(items) // 2
        half = next((part for part in (items[:middle], items[middle:]) if fails(part)), None)
        if half is None:
            return _around(items, middle, fails)
        items = half
    return items


def _around(items: Sequence[T], middle: int, fails: Callable[[Sequence[T]], bool]) -> Sequence[T]:
    before = _least(middle, lambda count: fails(items[middle - count :]))
    after = _least(len(items) - middle, lambda count: fails(items[middle - before : middle + count]))
    return items[middle - before : middle + after]


def _least(most: int, holds: Callable[[int], bool]) -> int:
    """The least count from 1 to `most` that holds, given that `most` does. A small one is the likeliest."""
    low, high = 0, 1
    while high < most and not holds(high):
        low, high = high, high * 4
    high = min(high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
