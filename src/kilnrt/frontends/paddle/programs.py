"""Reads a program in either form."""

from __future__ import annotations

import re

from kilnrt.core.errors import CaptureError
from kilnrt.frontends.paddle.legacy import read_legacy
from kilnrt.frontends.paddle.pir import read_pir
from kilnrt.frontends.paddle.schema import Malformed
from kilnrt.frontends.paddle.scope import Program

_JSON = re.compile(rb'\s*\{\s*"')
# Ops that reach files, the terminal, other machines or raw memory, or that run code which the program holds or names.
_UNSAFE = re.compile(
    r"(save|load|read|write)(_combine|_file)?|.*(reader|_engine|_kernel|python|_op|_comm|_rpc)(_.*)?|py_?(func|layer).*"
    r"|run_program|fusion_group|cuda_graph|(c|ap|cinn|comm|dist|distributed|global|pull|push|dgc)_.*"
    r"|(.*_)?(send|recv|barrier|allreduce|allgather)(_.*)?|all_(gather|reduce|to_all)|broadcast|reduce(_scatter)?"
    r"|listen_and_serv|print|check_numerics|.*check_model.*|as_strided|set|view_slice|share_buffer|index_elementwise.*"
)
_SAFE_DIALECTS = ("", "pd_op", "builtin", "cf", "custom_op")


def refuse_unsafe(program: Program) -> None:
    """Guards everything that is handed to Paddle, since reading a model must never run code from it."""
    for name in sorted(program.op_names):
        dialect, _, op = name.rpartition(".")
        if dialect not in _SAFE_DIALECTS or _UNSAFE.fullmatch(op.removesuffix("_")):
            raise CaptureError(f"the op {name!r:.80} can reach beyond the model, so it is never run")


def read_program(data: bytes, suffix: str) -> Program:
    """Goes by the content, since tools that expect one name are often given the other form under it."""
    if data.startswith(bytes(16)):
        raise Malformed("it holds parameters, as a .pdiparams file does")
    if data.startswith(b"\x08"):
        raise Malformed("it looks like an ONNX model, whose name should end in .onnx")
    is_json = _JSON.match(data) or (suffix.lower() == ".json" and not re.match(rb"(?s)\n.{1,5}\x08\x00", data))
    program = read_pir(data) if is_json else read_legacy(data)
    if len({declared.name for declared in program.inputs} - program.parameters.keys()) != len(program.inputs):
        raise Malformed("two of its inputs and parameters have the same name")
    return program
