"""The flags that several commands share, and how each checks its files and prints its result."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kilnrt.core.errors import FileError, InputError
from kilnrt.core.files import require_writable
from kilnrt.core.spellings import user_path

_MODELS = "an ONNX or .pt2 file; a Paddle file, prefix or folder; module:factory or file.py:factory; or hf:NAME"
Model = Annotated[str | None, Argument(help=f"The model: {_MODELS}.", show_default=False)]
Runnable = Annotated[
    str | None,
    Argument(
        help=f"A .kiln file, an engine, or a model to compile with default settings: {_MODELS}.", show_default=False
    ),
]
Onnx = Annotated[str | None, Option("--onnx", help="The model, as trtexec takes it.")]
LoadEngine = Annotated[str | None, Option("--load-engine", help="A TensorRT engine, as trtexec takes it.")]
Data = Annotated[
    list[Path] | None,
    Option("--data", help="A batch as .npz or .npy, or a folder of them. May be repeated. Batches give the ranges."),
]
InputFile = Annotated[Path | None, Option("--input", "-i", help="An .npz with an array for each input, or one .npy.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Shapes = Annotated[str | None, Option("--shapes", help="Input shapes, such as x:1x3x224x224,ids:1x128:int64.")]
MinShapes = Annotated[str | None, Option("--min-shapes", help="The smallest shapes.")]
OptShapes = Annotated[str | None, Option("--opt-shapes", help="The usual shapes.")]
MaxShapes = Annotated[str | None, Option("--max-shapes", help="The largest shapes.")]
Precision = Annotated[
    str | None, Option(help="fp32, fp16, bf16, or with --data int8, fp8 or auto. The default is the model's own.")
]
DeviceName = Annotated[str | None, Option("--device", help="gpu:0, dla:0 or cpu. The default is the current GPU.")]
TorchOps = Annotated[list[str] | None, Option("--torch-executed-ops", help="Ops or modules that PyTorch must run.")]
MinBlockSize = Annotated[int | None, Option(help="The fewest nodes that are worth an engine.")]


def listed(values: list[str] | None) -> list[str] | None:
    """A flag may be repeated, or hold several names between commas."""
    return [name for value in values or () for name in value.split(",") if name.strip()] or None


@contextlib.contextmanager
def results_only_on_stdout() -> Iterator[None]:
    """Whatever the user's model or a C library prints goes to stderr, so that stdout stays valid JSON."""
    import ctypes

    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def show(as_json: bool, data: Any, text: str) -> None:
    """JSON has no NaN and no infinity, so they become null."""
    if as_json:
        text = json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2)
    try:
        print(text, flush=True)
    except OSError:  # Or Python would try again at its exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def the_model(model: str | None, onnx: str | None, engine: str | None = None) -> str:
    given = list(filter(None, (model, onnx, engine)))
    if len(given) != 1:
        raise InputError(f"Give one model: as the argument, or with {'--load-engine' if engine else '--onnx'}.")
    return given[0]


def require_outputs(written: Iterable[Any], read: Iterable[Any]) -> None:
    """Before any work: each file can be written, and is neither one that is read nor another that is written."""
    taken = {os.path.realpath(user_path(path)) for path in read if path}
    for path in filter(None, written):
        require_writable(path)
        if (real := os.path.realpath(user_path(path))) in taken:
            raise FileError(f"{path} is named twice. What a command reads and writes must be different files.")
        if _is_paddles(Path(real)):  # Its folder or prefix names it too.
            raise FileError(f"{path} is part of a Paddle model. Give another name.")
        taken.add(real)


def _is_paddles(path: Path) -> bool:
    is_named_so = path.suffix.lower() in (".json", ".pdmodel", ".pdiparams")
    return is_named_so and path.exists() and path.with_suffix(".pdiparams").exists()
