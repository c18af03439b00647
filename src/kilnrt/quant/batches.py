"""The recorded batches as a program's inputs, split into those to calibrate on and those to measure on."""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kilnrt.core.errors import InputError
from kilnrt.core.events import Events
from kilnrt.core.signature import Signature, Sizes
from kilnrt.frontends.batches import arguments_in
from kilnrt.frontends.source import Source
from kilnrt.ir.nodes import dtype_name
from kilnrt.ir.tensors import to_tensor
from kilnrt.quant.recording import Recording, announced, samples_in

_EVERY = 4
# Scales settle on little data, while a search needs all that it can get.
_MOST_BEFORE_A_SEARCH = 16


@dataclass(frozen=True)
class Batch:
    """`given` is as the user's data yields it, labels included."""

    given: Any
    tensors: list[torch.Tensor]
    sizes: Sizes


class Batches:
    """`calibrating` and `measuring` map a batch's number to its samples. They share a batch only if it is alone."""

    def __init__(
        self,
        recording: Recording | None,
        inputs: Any,
        kwargs: Mapping[str, Any] | None,
        source: Source,
        signature: Signature,
        calibrates: bool,
        searches: bool = False,
    ) -> None:
        self._recording: Any = recording or []
        self._inputs, self._kwargs, self._state, self._signature = inputs, kwargs or {}, source.state, signature
        fitting, misfits = {}, []
        for number in range(len(self._recording)):
            try:
                fitting[number] = samples_in(self._batch(number).tensors) or 1
            except InputError as error:
                misfits.append(str(error))
        if misfits and not fitting:
            raise InputError(f"No batch of data= fits the inputs. {misfits[0]}")
        self.notes = [f"{len(misfits)} of the batches were left out. {misfits[0]}"] if misfits else []
        if recording and recording.is_partial:
            self.notes.append(f"Only the first {len(recording)} batches were used. Calibration(batches=N) takes more.")
        held_out = list(fitting)
        if calibrates and searches:
            del held_out[:: max(_EVERY, math.ceil(len(fitting) / _MOST_BEFORE_A_SEARCH))]
        elif calibrates:
            held_out = held_out[1::_EVERY]
        self.calibrating = {number: count for number, count in fitting.items() if number not in held_out}
        self.measuring = {number: fitting[number] for number in held_out} or fitting

    def read(self, name: str, chosen: Mapping[int, int], events: Events) -> Generator[Batch]:
        return announced(name, ((self._batch(n), count) for n, count in chosen.items()), sum(chosen.values()), events)

    def _batch(self, number: int) -> Batch:
        signature, given = self._signature, self._recording[number]
        arguments = arguments_in(given, self._inputs)
        args, named = ((), arguments) if isinstance(arguments, dict) else (arguments, {})
        leaves = signature.bind(args, {**named, **self._kwargs})
        tensors = [to_tensor(leaf, spec.name) for leaf, spec in zip(leaves, signature.inputs, strict=True)]
        tensors += self._state.values()
        return Batch(given, tensors, signature.resolve(((t.shape, dtype_name(t.dtype)) for t in tensors), tensors))
