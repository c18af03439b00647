"""Answers each call of one graph: with a program that fits it, with a new one, or in PyTorch."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from kilnrt import api
from kilnrt.compiled.model import CompiledModel
from kilnrt.core.errors import CaptureError, InputError, KilnError, RefitError
from kilnrt.dynamo.segment import Bound, Ranges, Segment
from kilnrt.dynamo.weights import Fingerprint

_PROMPT_BUILDS = 4
_BACKOFF = 4
_STEADY_CALLS = 64


@dataclass
class _Instance:
    """Dynamo gives all modules of one class the same graph. Each has programs of its own, by the call's numbers.

    They are dropped when one of `storages` is freed.
    """

    storages: list[weakref.ref[torch.UntypedStorage]]
    fingerprint: Fingerprint
    held: list[bytes] | None = None
    programs: dict[str, list[CompiledModel]] = field(default_factory=dict)
    outdated: dict[str, list[CompiledModel]] = field(default_factory=dict)
    steady_calls: int = 0
    quick_changes: int = 0

    def notice(self, fingerprint: list[bytes]) -> bool:
        """Counts a call. Returns whether the weights are as they were, and else puts the programs aside."""
        if self.held in (None, fingerprint):
            self.held, self.steady_calls = fingerprint, self.steady_calls + 1
            return True
        self.quick_changes = self.quick_changes + 1 if self.steady_calls < _STEADY_CALLS else 0
        self.held, self.steady_calls = fingerprint, 1
        self.outdated, self.programs = self.outdated | self.programs, {}
        return False

    @property
    def is_restless(self) -> bool:
        """Weights that change on every call, as in training, are not worth a refit."""
        return self.quick_changes > _PROMPT_BUILDS and self.steady_calls < _STEADY_CALLS


class Runner:
    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], keywords: dict[str, Any], frozen: bool) -> None:
        self._module, self._keywords, self._frozen = module, keywords, frozen
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._seen: dict[str, tuple[int, int]] = {}
        self._builds = self._misses = 0
        self._lock = threading.Lock()
        self._refused, self._is_strict = False, keywords.get("require_full_compilation")
        try:
            self._segment = Segment(module, examples)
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
        weights, inputs = [args[i] for i in segment.weights], [args[i] for i in segment.inputs]
        instance, numbers = self._instance(weights), repr(segment.numbers_in(args))
        fingerprint = instance.fingerprint.start(weights)
        # The program is queued while the weights are read, unless its writes could not be taken back.
        early = _first_answer((p for p in instance.programs.get(numbers, ()) if not p.signature.writes), inputs)
        if instance.notice(fingerprint()) and early is not None:
            return early
        if instance.is_restless:
            return None
        for program in instance.outdated.pop(numbers, ()):
            with suppress(RefitError), torch.inference_mode(False):
                program.refit(Bound(segment, args), progress=False)
                instance.programs.setdefault(numbers, []).append(program)
        if (answer := _first_answer(instance.programs.get(numbers, ()), inputs)) is not None:
            return answer
        for name, (position, axis) in segment.dims.items():
            size = args[position].shape[axis]
            low, high = self._seen.get(name, (size, size))
            self._seen[name] = min(low, size), max(high, size)
        if not self._is_time_to_build():
            return None
        program, covers_earlier = self._build(args)
        instance.programs[numbers] = [program] if covers_earlier else [*instance.programs.get(numbers, ()), program]
        return _first_answer([program], inputs)  # None if a written input shares memory with another.

    def _instance(self, weights: list[torch.Tensor]) -> _Instance:
        key = tuple(map(torch.Tensor.data_ptr, weights))
        instance = self._instances.get(key)
        if instance is None:
            storages = [weakref.ref(w.untyped_storage(), lambda _: self._instances.pop(key, None)) for w in weights]
            instance = self._instances[key] = _Instance(storages, Fingerprint([] if self._frozen else weights))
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


def _first_answer(programs: Iterable[CompiledModel], inputs: Sequence[Any]) -> tuple[Any, ...] | None:
    """From the newest program that takes these inputs."""
    for program in reversed(list(programs)):
        with suppress(InputError):
            return program(*inputs)
    return None
