"""Puts back what a trace or a trial run assigned to a model's attributes."""

import copy
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_CONTAINERS = (dict, OrderedDict, list, set)


@contextmanager
def attributes_kept(modules: Iterable[Any]) -> Iterator[None]:
    """Also the items of their plain containers, among which are the buffers. What did not change is not touched."""
    held = [item for module in modules for item in (vars(module), *vars(module).values()) if type(item) in _CONTAINERS]
    saved = list(map(copy.copy, held))
    try:
        yield
    finally:
        for container, before in zip(held, saved, strict=True):
            if len(container) != len(before) or not all(map(operator.is_, _items(container), _items(before))):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)


def _items(container: Any) -> Iterable[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else container
