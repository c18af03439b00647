"""Calling a program as its source was called, with any library's arrays."""

from __future__ import annotations

import copy
import math
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from kilnrt.core.device import Device
from kilnrt.core.errors import InputError, KilnError
from kilnrt.core.signature import Signature, Sizes
from kilnrt.runtime import targets
from kilnrt.runtime.executor import Executor
from kilnrt.runtime.host import host_view, on_host
from kilnrt.runtime.targets import Target

if TYPE_CHECKING:
    from kilnrt.reports.report import Report

DEFAULT_CONTEXTS = 4

_MAX_KNOWN_CALLS = 4096


class Model:
    """Called as the source was. Its results belong to the caller, and any thread may call it.

    `state` holds the buffers that the model writes to.
    """

    def __init__(
        self, signature: Signature, report: Report, state: dict[str, Any], executor: Executor, device: Device
    ) -> None:
        self.signature, self.report, self.state, self.device = signature, report, state, device
        self._executor, self._arrays = executor, executor.arrays
        self._traits = executor.arrays.traits
        self._turn = threading.RLock()
        self._known_calls: dict[Any, Sizes] = {}
        self._known_numpy_calls: dict[Any, Sizes] = {}
        self._takes_out = "out" in (*signature.parameters, *signature.arguments, *signature.defaults)
        self.max_contexts = DEFAULT_CONTEXTS

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """`out=` takes arrays for the results, nested as they are, unless the source has an argument of that name."""
        signature = self.signature
        if "out" not in kwargs or self._takes_out:
            return signature.result.build(iter(self.call_flat(signature.bind(args, kwargs))))
        out = signature.result.places(kwargs.pop("out"), "out")
        return signature.result.build(iter(self.call_flat(signature.bind(args, kwargs), out)))

    def call_flat(self, leaves: list[Any], out: Sequence[Any] | None = None) -> list[Any]:
        """Takes one array for each of `signature.inputs`, and returns one for each of its `result_names`.

        `out` has, for each result, an array to write it to or `None`.
        """
        key: Any
        try:
            key = tuple(map(self._traits, leaves))
            sizes = self._known_calls.get(key)
        except (AttributeError, TypeError):  # Another library's array.
            key = None
        else:
            if sizes is not None:
                return self._executor.run(leaves, sizes, None if out is None else partial(self._deliver, out, []))
        if self._known_numpy_calls and (sizes := self._known_numpy_calls.get(_numpy_key(leaves))) is not None:
            return self._executor.run_on_host(leaves, sizes, partial(self._deliver_to_host, out, True))
        with self._turn if self.state else nullcontext():
            return self._convert_and_run(leaves, key, out)

    @property
    def executor(self) -> Executor:
        return self._executor

    @property
    def max_contexts(self) -> int:
        """How many calls may run at once. The pool grows to that as calls overlap, and never shrinks."""
        return self._executor.max_contexts

    @max_contexts.setter
    def max_contexts(self, count: int) -> None:
        if type(count) is not int or count < 1:
            raise InputError(f"max_contexts must be a whole number from 1 up, not {count!r}.")
        self._executor.max_contexts = 1 if self.state else count  # Each call reads the state that the last one wrote.

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for the calls in flight, on the GPU too, and holds back other threads' calls during the block."""
        with self._turn, self._executor.paused():
            yield

    def synthetic_inputs(self, sizes: Sizes) -> list[Any]:
        """Valid inputs for `call_flat`, on the device, with the dims at `sizes`."""
        return self._synthetic(sizes)[: len(self.signature.inputs)]

    @property
    def captured_sizes(self) -> list[dict[str, int]]:
        """The sizes that have a CUDA graph."""
        return list(map(self.signature.named, sorted(self._captured())))

    def warmup(self, *sizes: Mapping[str, int]) -> None:
        """Capture CUDA graphs in every context, for each mapping from dims' names to sizes. No call captures later.

        With no argument it takes every size if they all fit the limit, else the smallest, usual and largest.
        """
        signature, limit = self.signature, self._executor.graph_limit
        if not sizes and math.prod(dim.max - dim.min + 1 for dim in signature.dims) <= limit:
            wanted = signature.all_sizes()
        else:
            wanted = list(map(self._sizes_from, sizes)) or list(map(signature.corner, ("opt", "min", "max")))
        if sizes and limit and (count := len(self._captured().union(wanted))) > limit:
            raise InputError(f"That makes {count} CUDA graphs, and the limit is {limit}. Raise it with cuda_graphs=N.")
        for values in sorted(wanted, key=math.prod, reverse=True) if len(wanted) <= limit else wanted:
            self._executor.warm_up(self._synthetic(values), values)  # The smaller graphs use the larger's scratch.

    def __repr__(self) -> str:
        inputs = ", ".join(f"{s.name}: {s.dtype}{self.signature.shape_text(s)}" for s in self.signature.inputs)
        return f"<{type(self).__name__} ({inputs}) on {self.device}, plan {self.report.plan}>"

    def __reduce__(self) -> NoReturn:
        raise KilnError("A compiled model cannot be pickled or copied. Use save() and kilnrt.load().")

    def _synthetic(self, sizes: Sizes) -> list[Any]:
        """The inputs and then the state, each where the program expects it."""
        raise NotImplementedError

    def _returned(self, results: list[Any], leaves: list[Any]) -> list[Any]:
        """The results in the library of the caller's arrays, where that is neither NumPy nor the runtime's own."""
        return results

    def _switch_to(self, executor: Executor) -> None:
        """Go on with another program of the same signature, which first gets the graphs that this one has."""
        old = self._executor
        executor.max_contexts = old.max_contexts
        for sizes in sorted(self._captured(), key=math.prod, reverse=True):
            executor.warm_up(self._synthetic(sizes), sizes, old.policy)
        with self.paused():
            self._executor, self._arrays = executor, executor.arrays

    def _convert_and_run(self, leaves: list[Any], key: Any, out: Sequence[Any] | None) -> list[Any]:
        """Checks a call, and remembers one that needs nothing done to its inputs or results."""
        signature, arrays = self.signature, self._arrays
        specs = signature.inputs + signature.state
        given = [arrays.adopt(leaf, spec.name) for leaf, spec in zip(leaves, signature.inputs, strict=True)]
        given += self.state.values()
        layouts = list(map(arrays.layout, given))
        held = [spec.holds is not None and on_host(array, arrays) for array, spec in zip(given, specs, strict=True)]
        sizes = signature.resolve(((layout.shape, layout.dtype) for layout in layouts), held)
        originals = [*leaves, *self.state.values()]
        written = [Target.of(specs[position].name, originals[position], arrays) for position in signature.writes]
        if written:  # The graph reads each input as it was before the call, so a write must not show through another.
            read = [(spec.name, layouts[index]) for index, spec in enumerate(specs) if index not in signature.writes]
            targets.refuse_shared_memory(written, read)

        as_numpy = bool(leaves) and all(isinstance(leaf, np.ndarray) for leaf in leaves)
        from_host = bool(leaves) and all(layout.gpu_id is None for layout in layouts[: len(leaves)])
        to_host = as_numpy or (from_host and signature.source_on_cpu and arrays.gpu_id is not None)
        is_plain = not written and not signature.reads_values
        staged = {
            index: host_view(layout, given[index])
            for index, layout in enumerate(layouts)
            if layout.gpu_id is None and arrays.gpu_id is not None and not specs[index].on_host
        }
        if to_host and not written and len(staged) == len(given):
            deliver = partial(self._deliver_to_host, out, as_numpy)
            results = self._executor.run_on_host(list(staged.values()), sizes, deliver)
            if as_numpy and is_plain:
                _remember(self._known_numpy_calls, _numpy_key(leaves), sizes)
        else:
            uploaded = dict(zip(staged, self._executor.upload(list(staged.values())), strict=True)) if staged else {}
            moved = [arrays.moved(uploaded.get(i, given[i]), spec.on_host) for i, spec in enumerate(specs)]
            writes = written or out is not None
            results = self._executor.run(moved, sizes, partial(self._deliver, out, written) if writes else None)
            if to_host:
                results = [
                    value if out and value is out[index] else self._host_result(on_host(value, arrays), as_numpy)
                    for index, value in enumerate(results)
                ]
            elif is_plain and all(map(arrays.as_is, leaves)) and all(map(operator.is_, moved, given)):
                _remember(self._known_calls, key, sizes)
        if as_numpy or out is None:
            return results if as_numpy else self._returned(results, leaves)
        pairs = zip(results, self._returned(results, leaves), out, strict=True)
        return [own if value is own else returned for value, returned, own in pairs]

    def _deliver(self, out: Sequence[Any] | None, written: list[Target], values: list[Any]) -> list[Any]:
        chosen = self._write(out, written, values)
        fresh = iter(self._arrays.clones([value for value, target in zip(values, chosen, strict=False) if not target]))
        return [target.leaf if target else next(fresh) for target in chosen]

    def _deliver_to_host(self, out: Sequence[Any] | None, as_numpy: bool, values: list[Any]) -> list[Any]:
        chosen = [None] * len(values) if out is None else self._write(out, [], values)
        return [
            target.leaf if target else self._host_result(copy.copy(value), as_numpy)
            for value, target in zip(values, chosen, strict=True)
        ]

    def _write(self, out: Sequence[Any] | None, written: list[Target], values: list[Any]) -> Sequence[Target | None]:
        """Nothing is written unless all fits. The program has finished with its inputs, so `out` may be one of them."""
        names, arrays = self.signature.result_names, self._arrays
        chosen = [None] * len(names) if out is None else targets.outputs(names, out, values, arrays)
        own = [target for target in chosen if target]
        results = [value for target, value in zip(chosen, values, strict=False) if target]
        if own:
            targets.refuse_shared_memory(own + written)
        targets.write(own + written, results + values[len(names) :], arrays)
        return chosen

    def _host_result(self, value: Any, as_numpy: bool) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if not as_numpy:
            return self._arrays.from_host(value)
        # Few programs can read NumPy's BF16.
        return value.astype(np.float32) if value.dtype.type.__name__ == "bfloat16" else value

    def _captured(self) -> set[Sizes]:
        return {sizes for replayer in self._executor.replayers for sizes in list(replayer.graphs)}

    def _sizes_from(self, named: Mapping[str, int]) -> Sizes:
        dims = {dim.name: dim for dim in self.signature.dims}
        if not isinstance(named, Mapping) or not all(isinstance(size, Integral) for size in named.values()):
            usual = self.signature.named(self.signature.corner("opt"))
            raise InputError(f"warmup takes mappings from dims' names to sizes, such as {usual}, not {named!r:.80}.")
        for name, size in named.items():
            if name not in dims or not dims[name].min <= size <= dims[name].max:
                ranges = ", ".join(f"{d.name}={d.min}..{d.max}" for d in dims.values()) or "none"
                raise InputError(f"Cannot warm up {name}={size}. The model's dims are: {ranges}.")
        return self.signature.checked(tuple(int(named.get(name, dim.opt)) for name, dim in dims.items()))


def _numpy_key(leaves: list[Any]) -> Any:
    return tuple([(leaf.shape, leaf.dtype) if isinstance(leaf, np.ndarray) else None for leaf in leaves])


def _remember(calls: dict[Any, Sizes], key: Any, sizes: Sizes) -> None:
    if len(calls) >= _MAX_KNOWN_CALLS:
        calls.clear()
    calls[key] = sizes
