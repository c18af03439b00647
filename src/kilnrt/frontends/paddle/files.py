"""From a model's files to its graph and weights."""

from __future__ import annotations

import codecs
import json
from importlib.util import find_spec
from pathlib import Path

from kilnrt.core.errors import CaptureError
from kilnrt.frontends.imported.files import open_model
from kilnrt.frontends.imported.graph import Model
from kilnrt.frontends.paddle.locate import Files, locate
from kilnrt.frontends.paddle.ops import OPS
from kilnrt.frontends.paddle.parameters import read_parameters
from kilnrt.frontends.paddle.programs import read_program
from kilnrt.frontends.paddle.runtime import Paddle
from kilnrt.frontends.paddle.schema import Malformed


def read(path: Path, parameters: Path | None = None) -> Model:
    """`parameters` names a file other than the one beside the program."""
    try:
        files = locate(path)
        files = Files(files.program, parameters or files.parameters)
        data = open_model(files.program, "a Paddle program").read_bytes()
        if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # An editor saved it.
            data = data.decode(json.detect_encoding(data), "replace").encode()
        program = read_program(data, files.program.suffix)
        if not program.main.outputs:
            raise Malformed("it has no outputs. Save it for inference, with paddle.jit.save")
        weights = read_parameters(files.parameters, program.parameters, files.program) if program.parameters else {}
    except Malformed as error:
        raise CaptureError(f"Cannot read {files.program} as a Paddle program: {str(error).rstrip('.')}.") from None
    except OSError as error:
        raise CaptureError(f"{error.filename or path} cannot be read: {error.strerror}.") from None
    runtime = Paddle(program, data, files) if find_spec("paddle") else None
    name = "/".join(files.program.absolute().parts[-2:])  # Most programs are named inference.json or model.pdmodel.
    return Model(OPS, program.main, program.inputs, weights, {}, name, files.program, runtime, None, program.results)
