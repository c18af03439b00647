"""Reads a program in either form."""

from __future__ import annotations

import re

from kilnrt.frontends.paddle.legacy import read_legacy
from kilnrt.frontends.paddle.pir import read_pir
from kilnrt.frontends.paddle.schema import Malformed
from kilnrt.frontends.paddle.scope import Program

_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')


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
