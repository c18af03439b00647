"""Searches for the fewest items on which a test fails. Each test costs a build, so they are few."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def fewest(items: Sequence[T], fails: Callable[[list[T]], bool]) -> list[T]:
    """Items that fail together, none of which can be spared, given that all of `items` do. They need not be neighbours.

    This is delta debugging: halve while one half fails, and else search each half with the other held in place.
    """

    def search(before: list[T], open_items: list[T], after: list[T]) -> list[T]:
        if len(open_items) <= 1:
            return open_items
        left, right = open_items[: len(open_items) // 2], open_items[len(open_items) // 2 :]
        for half in (left, right):
            if fails([*before, *half, *after]):
                return search(before, half, after)
        right = search(before + left, right, after)
        return search(before, left, right + after) + right

    return search([], list(items), [])
