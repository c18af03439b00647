"""Paddle itself, where it is installed: it gives the reference answers, and runs the ops that the table lacks."""

from __future__ import annotations

import itertools
import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable
from functools import lru_cache, partial
from importlib import metadata
from typing import Any

import msgspec
import numpy as np
import torch

from kilnrt.core.errors import CaptureError
from kilnrt.frontends.imported.graph import Node
from kilnrt.frontends.imported.values import leaves
from kilnrt.frontends.paddle import executor
from kilnrt.frontends.paddle.locate import Files
from kilnrt.frontends.paddle.programs import read_program, refuse_unsafe
from kilnrt.frontends.paddle.scope import Program, Step

Run = Callable[[list[torch.Tensor]], list[torch.Tensor]]


class Paddle:
    """`data` is what `program` was read from."""

    def __init__(self, program: Program, data: bytes, files: Files) -> None:
        self._program, self._data, self._files = program, data, files

    @property
    def name(self) -> str:
        found = (
            dist.version for name in ("paddlepaddle", "paddlepaddle-gpu") for dist in metadata.distributions(name=name)
        )
        return f"Paddle {next(found, '')}".strip()

    def load(self) -> Run:
        if self._program.misread:
            raise CaptureError(self._program.misread)
        refuse_unsafe(self._program)
        worker = _Worker()
        parameters = str(self._files.parameters.absolute()) if self._program.parameters else None
        worker.ask((self._data, self._program.is_pir, parameters))
        return partial(_on_tensors, worker.ask, self._program)

    def describe(self, node: Node, inputs: list[Any]) -> str:
        if node.name not in self._program.steps:
            raise CaptureError("it cannot be taken out of its program")
        return msgspec.json.encode(self._program.steps[node.name]()).decode()


class _Worker:
    """Paddle in a process of its own: a damaged program can crash it, and it logs and changes global settings."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", executor.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        weakref.finalize(self, _stop, self._process)

    def ask(self, request: Any) -> list[np.ndarray]:
        process: Any = self._process
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            reply = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise CaptureError(f"it crashed with the status {process.wait()}") from None
        if isinstance(reply, str):
            raise CaptureError(reply)
        return reply


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


def run_step(payload: str, inputs: list[Any]) -> list[Any]:
    """In this process, which also holds any custom op that the user has loaded."""
    step, run = _step(payload)
    results = iter(run(leaves(inputs)))
    return [next(results) if n is None else list(itertools.islice(results, n)) or None for n in step.counts]


@lru_cache(maxsize=256)
def _step(payload: str) -> tuple[Step, Run]:
    step = msgspec.json.decode(payload, type=Step)
    program = read_program(step.program, "")
    refuse_unsafe(program)
    return step, partial(_on_tensors, executor.load(step.program, program.is_pir, None), program)


def _on_tensors(run: executor.Run, program: Program, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    results = run({declared.name: _to_array(tensor) for declared, tensor in zip(program.inputs, inputs, strict=True)})
    pairs = itertools.zip_longest(map(_to_tensor, results), program.vectors)
    return [torch.atleast_1d(tensor) if is_vector else tensor for tensor, is_vector in pairs]


def _to_array(tensor: torch.Tensor) -> np.ndarray:
    """A copy, since a program may write to its input. Paddle holds BF16 as NumPy's uint16."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()


def _to_tensor(array: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor
