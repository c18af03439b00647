"""Puts back what a trace or a trial run assigned to a model's attributes."""

import copy
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_CONTAINERS = (dict, OrderedDict, list, set)


class Attributes:
    """Those of some modules as they are now, with the items of their plain containers, among which are the buffers."""

    def __init__(self, modules: Iterable[Any]) -> None:
        held = (item for module in modules for item in (vars(module), *vars(module).values()))
        self._saved = [(item, copy.copy(item)) for item in held if type(item) in _CONTAINERS]

    def restore(self) -> None:
        """What did not change is not touched."""
        for container, before in self._saved:
            if len(container) != len(before) or not all(map(operator.is_, _items(container), _items(before))):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)


@contextmanager
def attributes_kept(modules: Iterable[Any]) -> Iterator[None]:
    attributes = Attributes(modules)
    try:
        yield
    finally:
        attributes.restore()


def _items(container: Any) -> Iterable[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else container
