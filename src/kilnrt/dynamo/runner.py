"""Answers each call of one graph: with a program that fits it, with a new one, or in PyTorch."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from kilnrt import api
from kilnrt.compiled.model import CompiledModel
from kilnrt.core.errors import CaptureError, InputError, KilnError
from kilnrt.dynamo.segment import Bound, Ranges, Segment
from kilnrt.dynamo.weights import Fingerprint

_PROMPT_BUILDS = 4
_BACKOFF = 4


@dataclass
class _Instance:
    """Dynamo gives all modules of one class the same graph. Each has programs of its own, by the call's numbers.

    They are dropped when one of `storages` is freed.
    """

    storages: list[weakref.ref[torch.UntypedStorage]]
    fingerprint: list[bytes] = field(default_factory=list)
    programs: dict[str, list[CompiledModel]] = field(default_factory=dict)


class Runner:
    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], keywords: dict[str, Any], frozen: bool) -> None:
        self._module, self._keywords = module, keywords
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._seen: dict[str, tuple[int, int]] = {}
        self._builds = self._misses = 0
        self._lock = threading.Lock()
        self._refused, self._is_strict = False, keywords.get("require_full_compilation")
        try:
            self._segment = Segment(module, examples)
            self._fingerprint = Fingerprint([] if frozen else [examples[i] for i in self._segment.weights])
        except KilnError as error:
            if self._is_strict:
                raise
            self._refuse(error)

    def run(self, *args: Any) -> Any:
        if self._refused or not self._segment.results.computed:
            return self._module(*args)
        try:
            with self._lock, torch.no_grad(), torch.autocast(self._segment.device.type, enabled=False):
                if (computed := self._compiled_run(args)) is not None:
                    return self._segment.results.build(args, computed)
        except KilnError as error:
            if self._is_strict:
                raise
            results = self._module(*args)  # If this fails too, the call is at fault and the graph is not.
            self._refuse(error)
            return results
        return self._module(*args)

    def _compiled_run(self, args: Sequence[Any]) -> tuple[Any, ...] | None:
        segment = self._segment
        instance, numbers = self._instance([args[i] for i in segment.weights]), repr(segment.numbers_in(args))
        inputs = [args[i] for i in segment.inputs]
        for program in reversed(instance.programs.get(numbers, ())):
            with suppress(InputError):
                return program(*inputs)
        for name, (position, axis) in segment.dims.items():
            size = args[position].shape[axis]
            low, high = self._seen.get(name, (size, size))
            self._seen[name] = min(low, size), max(high, size)
        if not self._is_time_to_build():
            return None
        program, covers_earlier = self._build(args)
        instance.programs[numbers] = [program] if covers_earlier else [*instance.programs.get(numbers, ()), program]
        with suppress(InputError):  # A written input shares memory with another.
            return program(*inputs)
        return None

    def _instance(self, weights: list[torch.Tensor]) -> _Instance:
        key = tuple(map(torch.Tensor.data_ptr, weights))
        instance = self._instances.get(key)
        if instance is None:
            storages = [weakref.ref(w.untyped_storage(), lambda _: self._instances.pop(key, None)) for w in weights]
            instance = self._instances[key] = _Instance(storages)
        if (fingerprint := self._fingerprint(weights)) != instance.fingerprint:
            instance.fingerprint, instance.programs = fingerprint, {}
        return instance

    def _is_time_to_build(self) -> bool:
        """Weights or numbers may change on every call, so each further build waits for more calls than the last."""
        self._misses += 1
        if self._misses < _BACKOFF ** (self._builds // (len(self._instances) or 1) + 1 - _PROMPT_BUILDS):
            return False
        self._builds, self._misses = self._builds + 1, 0
        return True

    def _build(self, args: Sequence[Any]) -> tuple[CompiledModel, bool]:
        """A graph need not hold over a whole range. Then it is built for the sizes of this call."""
        if self._seen:
            with suppress(KilnError):
                return self._compile(args, self._segment.ranges_around(self._seen)), True
        return self._compile(args, {}), False

    def _compile(self, args: Sequence[Any], ranges: Ranges) -> CompiledModel:
        segment = self._segment
        with torch.inference_mode(False), torch.no_grad():
            keywords: dict[str, Any] = {"device": segment.device, **self._keywords}
            program = api.compile(Bound(segment, args), segment.described(args, ranges), **keywords)
        if program.state:
            raise CaptureError("It writes to the model's tensors in a way that Dynamo does not record.")
        return program

    def _refuse(self, error: KilnError) -> None:
        self._refused = True
        warnings.warn(f"kilnrt leaves a graph of torch.compile to PyTorch. {error}", stacklevel=2)
