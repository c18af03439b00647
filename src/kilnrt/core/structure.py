"""The nesting of arguments and results around their tensors, as data that a file can hold."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakValueDictionary

from kilnrt.core import limits
from kilnrt.core.errors import InputError

Plain = None | bool | int | float | str

# Classes met while describing. One defined inside a function cannot be found again by its name.
_classes: WeakValueDictionary[str, type] = WeakValueDictionary()


class Record(dict[Any, Any]):
    """Stands in for a result's class in a process that has not imported that class."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(self.values())[key]


@dataclass(frozen=True)
class Structure:
    """`value` is a plain value; a `symbol`, such as an enum member or a dtype, is known by its repr."""

    kind: Literal["leaf", "value", "symbol", "tuple", "list", "dict", "namedtuple", "dataclass"]
    keys: tuple[int | str, ...] = ()
    children: tuple[Structure, ...] = ()
    value: Plain = None
    class_name: str = ""

    def collect(self, given: Any, path: str, leaves: list[Any]) -> None:
        """Append the leaves of `given`, which must have this structure and these Python values."""
        if self.kind == "leaf":
            leaves.append(given)
        elif self.kind in ("value", "symbol"):
            if not self.holds(given):
                compiled = self.value if self.kind == "symbol" else repr(self.value)
                raise InputError(
                    f"{path} is {given!r:.80}, but the model was compiled for {compiled}. Python values are "
                    "fixed in the program: compile again with the new value, or pass it as a tensor."
                )
        else:
            items = _items(given)
            if items is None or items.keys() != set(self.keys):
                found = type(given).__name__ if items is None else f"one with {list(items)}"
                raise InputError(f"{path} must be a {self.kind} with the items {list(self.keys)}, not {found}.")
            for key, child in zip(self.keys, self.children, strict=True):
                child.collect(items[key], f"{path}.{key}", leaves)

    def places(self, given: Any, path: str) -> list[Any]:
        """What `given` has in the place of each leaf. Any part may be `None` or left out."""
        if self.kind in ("leaf", "value", "symbol"):
            return [given] * (self.kind == "leaf")
        items = {} if given is None else _items(given)
        if items is None or not items.keys() <= set(self.keys):
            found = type(given).__name__ if items is None else f"one with {list(items)}"
            raise InputError(f"{path} must be a {self.kind} with the items {list(self.keys)}, not {found}.")
        pairs = zip(self.keys, self.children, strict=True)
        return [leaf for key, child in pairs for leaf in child.places(items.get(key), f"{path}.{key}")]

    def holds(self, given: Any) -> bool:
        # Compared by repr, which tells 1 from True and from 1.0, and finds NaN equal to itself.
        if self.kind == "symbol":
            return _is_symbol(given) and repr(given) == self.value
        return self.kind == "value" and _is_plain(given) and repr(given) == repr(self.value)

    def build(self, leaves: Iterator[Any], symbols: Mapping[Any, Any] | None = None) -> Any:
        """Put `leaves` back in their places. `symbols` maps each symbol's repr to the object itself."""
        if self.kind == "leaf":
            return next(leaves)
        if self.kind == "value":
            return self.value
        if self.kind == "symbol":
            return (symbols or {})[self.value]
        values = [child.build(leaves, symbols) for child in self.children]
        if self.kind in ("tuple", "list"):
            return tuple(values) if self.kind == "tuple" else values
        items = dict(zip(self.keys, values, strict=True))
        if self.kind == "dict":
            return items
        cls = _find_class(self.class_name)
        if self.kind == "namedtuple":
            return _named_tuple(cls, values)
        return _instance(cls, items) if cls and dataclasses.is_dataclass(cls) else Record(items)


def describe(
    value: Any,
    path: str,
    is_leaf: Callable[[Any], bool],
    leaves: list[tuple[str, Any]],
    symbols: dict[Any, Any] | None = None,
    depth: int = 0,
    counter: Iterator[int] | None = None,
) -> Structure:
    """Describe `value` and append its leaves with their paths. Symbols are refused without `symbols`."""
    counter = counter or itertools.count()
    limits.STRUCTURE_DEPTH.require(depth, path, InputError)
    limits.STRUCTURE_ITEMS.require(next(counter), path, InputError)
    if is_leaf(value):
        leaves.append((path, value))
        return Structure("leaf")
    if _is_plain(value):
        return Structure("value", value=value)
    if symbols is not None and _is_symbol(value):
        symbols[repr(value)] = value
        return Structure("symbol", value=repr(value))
    items = _items(value)
    if items is None or not all(type(key) in (int, str) for key in items):
        hint = " For a transformers model, pass use_cache=False." if "Cache" in type(value).__name__ else ""
        raise InputError(
            f"{path} is a {type(value).__name__}. Arguments and results can hold tensors, numbers, strings "
            f"and None, inside tuples, lists, dataclasses and dicts with string or integer keys.{hint}"
        )
    children = tuple(
        describe(item, f"{path}.{key}", is_leaf, leaves, symbols, depth + 1, counter) for key, item in items.items()
    )
    cls = type(value)
    if dataclasses.is_dataclass(cls) or hasattr(cls, "n_fields") or hasattr(cls, "_fields"):
        name = f"{cls.__module__}:{cls.__qualname__}"
        _classes[name] = cls
        kind: Any = "namedtuple" if isinstance(value, tuple) else "dataclass"
        return Structure(kind, tuple(items), children, class_name=name)
    kind = "dict" if isinstance(value, Mapping) else "list" if isinstance(value, list) else "tuple"
    return Structure(kind, tuple(items), children)


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def _is_symbol(value: Any) -> bool:
    cls = type(value)
    from_torch = cls.__module__ == "torch" and cls.__name__ in ("dtype", "device")
    numpy_scalar = cls.__module__ == "numpy" and cls.__name__ != "ndarray"
    return from_torch or numpy_scalar or isinstance(value, enum.Enum)


def _items(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _find_class(name: str) -> type | None:
    """A file never causes an import, so only modules that are already loaded are searched."""
    found: Any = _classes.get(name)
    if found is None:
        module, _, qualified = name.partition(":")
        found = sys.modules.get(module)
        for part in qualified.split("."):
            found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _instance(cls: Any, items: dict[Any, Any]) -> Any:
    """Skips `__init__`: the captured graph already holds whatever `__post_init__` computed."""
    instance = cls.__new__(cls)
    for key, value in items.items():
        if isinstance(instance, dict):
            instance[key] = value
        object.__setattr__(instance, key, value)
    return instance


def _named_tuple(cls: Any, values: list[Any]) -> Any:
    if cls is None or not issubclass(cls, tuple):
        return tuple(values)
    # torch.return_types are struct sequences, which only their own constructor can make.
    return cls(values) if hasattr(cls, "n_fields") else tuple.__new__(cls, values)
