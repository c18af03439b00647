"""Paddle itself, where it is installed: it gives the reference answers, and runs the ops that the table lacks."""

from __future__ import annotations

import codecs
import itertools
import tempfile
import threading
import warnings
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from kilnrt.core.errors import CaptureError
from kilnrt.frontends.imported.graph import Node
from kilnrt.frontends.imported.values import leaves
from kilnrt.frontends.paddle.locate import Files
from kilnrt.frontends.paddle.programs import read_program, refuse_unsafe
from kilnrt.frontends.paddle.scope import Program, Step

Run = Callable[[list[torch.Tensor]], list[torch.Tensor]]

_LOCK = threading.Lock()  # Paddle keeps its mode and its scope in global state.


def import_paddle() -> Any:
    with warnings.catch_warnings(action="ignore"):  # It asks for tools that only its own extensions need.
        import paddle
    return paddle


class Paddle:
    def __init__(self, program: Program, files: Files) -> None:
        self._program, self._files = program, files

    @property
    def name(self) -> str:
        try:
            return f"Paddle {import_paddle().__version__}"
        except (ImportError, AttributeError):
            return "Paddle"

    def load(self) -> Run:
        if self._program.misread:
            raise CaptureError(self._program.misread)
        parameters = self._files.parameters if self._program.parameters else None
        return _runner(self._program, self._files.program.read_bytes(), parameters)

    def describe(self, node: Node, inputs: list[Any]) -> str:
        if node.name not in self._program.steps:
            raise CaptureError("it cannot be taken out of its program")
        return msgspec.json.encode(self._program.steps[node.name]()).decode()


def run_step(payload: str, inputs: list[Any]) -> list[Any]:
    step, run = _step(payload)
    results = iter(run(leaves(inputs)))
    return [next(results) if n is None else list(itertools.islice(results, n)) or None for n in step.counts]


@lru_cache(maxsize=256)
def _step(payload: str) -> tuple[Step, Run]:
    step = msgspec.json.decode(payload, type=Step)
    return step, _runner(read_program(step.program, ""), step.program, None)


def _runner(program: Program, data: bytes, parameters: Path | None) -> Run:
    """Uses Paddle's plain executor. Its predictor always rewrites a program, at times into a wrong or endless one."""
    refuse_unsafe(program)
    paddle = import_paddle()
    executor, scope = paddle.static.Executor("cpu"), paddle.static.Scope()
    in_static_mode = paddle.base.dygraph.base.switch_to_static_graph
    form = paddle.pir_utils.IrGuard if program.is_pir else paddle.pir_utils.OldIrGuard

    @in_static_mode
    def load(prefix: Path) -> Any:
        with form(), paddle.static.scope_guard(scope):
            return paddle.static.load_inference_model(str(prefix), executor)

    with tempfile.TemporaryDirectory() as folder, _LOCK:
        # Paddle goes by the names, and must see the very bytes whose ops were checked.
        prefix = Path(folder, "model")
        prefix.with_suffix(".json" if program.is_pir else ".pdmodel").write_bytes(data.removeprefix(codecs.BOM_UTF8))
        if parameters:
            prefix.with_suffix(".pdiparams").symlink_to(parameters.absolute())
        loaded, _, fetched = load(prefix)

    @in_static_mode
    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        feed = {declared.name: _to_array(tensor) for declared, tensor in zip(program.inputs, inputs, strict=True)}
        with form():
            results = executor.run(loaded, feed, fetched, scope=scope, return_numpy=False)
        pairs = itertools.zip_longest(map(_to_tensor, results), program.vectors)
        return [torch.atleast_1d(tensor) if is_vector else tensor for tensor, is_vector in pairs]

    def run_alone(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        with _LOCK:
            return run(inputs)

    return run_alone


def _to_array(tensor: torch.Tensor) -> np.ndarray:
    """A copy, since a program may write to its input. Paddle holds BF16 as NumPy's uint16."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()


def _to_tensor(result: Any) -> torch.Tensor:
    tensor = torch.from_numpy(np.array(result))
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor
