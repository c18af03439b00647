"""Paddle itself, where it is installed: it gives the reference answers, and runs the ops that the table lacks."""

from __future__ import annotations

import itertools
import re
import tempfile
import threading
import warnings
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import torch

from kilnrt.core.errors import CaptureError
from kilnrt.frontends.imported.graph import Node
from kilnrt.frontends.imported.values import leaves
from kilnrt.frontends.paddle.locate import Files
from kilnrt.frontends.paddle.programs import read_program
from kilnrt.frontends.paddle.scope import Program, Step

Run = Callable[[list[torch.Tensor]], list[torch.Tensor]]

# Ops that reach files, other machines or raw memory, or that run code which the program holds or names.
_UNSAFE = re.compile(
    r"(save|load|read|write)(_combine|_file)?|.*(reader|_engine|_kernel|python|_op|_comm|_rpc)(_.*)?|py_?(func|layer).*"
    r"|run_program|fusion_group|cuda_graph|(c|ap|cinn|comm|dist|distributed|global|pull|push|dgc)[_.].*"
    r"|(.*_)?(send|recv|barrier|allreduce|allgather)(_v2|_array|_sum)?|all_(gather|reduce|to_all)|broadcast"
    r"|reduce(_scatter)?|listen_and_serv|as_strided|set|view_slice|share_buffer|index_elementwise.*"
)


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
        return _predictor(self._program, self._files.program.read_bytes(), parameters)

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
    return step, _predictor(read_program(step.program, ""), step.program, None)


def _predictor(program: Program, data: bytes, parameters: Path | None) -> Run:
    if unsafe := sorted(name for name in program.op_names if _UNSAFE.fullmatch(name.removesuffix("_"))):
        raise CaptureError(f"the op {unsafe[0]!r} can reach beyond the model, so it is never run")
    inference, lock = import_paddle().inference, threading.Lock()
    with tempfile.TemporaryDirectory() as folder:
        # Paddle goes by the name, and must see the very bytes whose ops were checked.
        path = Path(folder, "model.json" if program.is_pir else "model.pdmodel")
        path.write_bytes(data.removeprefix(b"\xef\xbb\xbf"))
        config = inference.Config(str(path), str(parameters or ""))
        config.disable_glog_info()
        config.disable_gpu()
        config.disable_mkldnn()
        config.switch_ir_optim(False)
        predictor = inference.create_predictor(config)

    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        with lock:
            for declared, tensor in zip(program.inputs, inputs, strict=True):
                predictor.get_input_handle(declared.name).copy_from_cpu(tensor.contiguous().numpy())
            predictor.run()
            handles = map(predictor.get_output_handle, predictor.get_output_names())
            results = [torch.from_numpy(handle.copy_to_cpu()) for handle in handles]
        return [
            torch.atleast_1d(x) if is_vector else x for x, is_vector in itertools.zip_longest(results, program.vectors)
        ]

    return run
