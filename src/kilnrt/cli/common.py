"""Flags and steps that several commands share."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import kilnrt
from kilnrt.cli import shapes
from kilnrt.core.errors import FileError, InputError, summary
from kilnrt.core.files import atomic_write, require_writable
from kilnrt.core.spellings import type_name, user_path

if TYPE_CHECKING:
    from kilnrt import CompiledModel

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
    print(text)


def the_model(model: str | None, onnx: str | None, engine: str | None = None) -> str:
    given = list(filter(None, (model, onnx, engine)))
    if len(given) != 1:
        raise InputError(f"Give one model: as the argument, or with {'--load-engine' if engine else '--onnx'}.")
    return given[0]


def read_arrays(path: Path) -> Any:
    """A batch: a dict, or a list for an .npy or for arrays that `numpy.savez` was given without names."""
    import numpy as np

    advice = "Write it with numpy.save, or with numpy.savez for several inputs."
    try:
        with user_path(path).open("rb") as file:
            if not file.peek().startswith((b"\x93NUMPY", b"PK")):
                raise FileError(f"Cannot read {path} as .npy or .npz. {advice}")
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FileError(f"Cannot read {path} as .npy or .npz: {summary(error)}") from error
    if not arrays or not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise FileError(f"{path} is an archive, but not one of arrays. {advice}")
    unnamed = [f"arr_{index}" for index in range(len(arrays))]
    return [arrays[key] for key in unnamed] if arrays.keys() == set(unnamed) else arrays


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """An .npz, or an .npy for one array. `numpy.savez` would take an array named "file" for its own argument."""
    import numpy as np

    is_single = path.suffix.lower() == ".npy"
    if is_single and len(arrays) != 1:
        raise FileError(f"{path} can hold one array, and there are {len(arrays)}. End its name in .npz.")
    with atomic_write(path) as file:
        if is_single:
            return np.save(file, *arrays.values())
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def require_outputs(written: Iterable[Any], read: Iterable[Any]) -> None:
    """Before any work: each file can be written, and is neither one that is read nor another that is written."""
    taken = {os.path.realpath(user_path(path)) for path in read if path}
    for path in filter(None, written):
        require_writable(path)
        if (real := os.path.realpath(user_path(path))) in taken:
            raise FileError(f"{path} is named twice. What a command reads and writes must be different files.")
        taken.add(real)


def in_order(arrays: Any, fast: CompiledModel) -> list[Any]:
    names = [spec.name for spec in fast.signature.inputs]
    if isinstance(arrays, list) and len(arrays) == len(names):
        return arrays
    if isinstance(arrays, dict) and arrays.keys() == set(names):
        return [arrays[name] for name in names]
    held = f"{len(arrays)} unnamed array(s)" if isinstance(arrays, list) else ", ".join(arrays)
    raise InputError(f"The file holds {held}, but the model takes {', '.join(names)}.")


def batches(paths: list[Path] | None) -> Iterator[Any] | None:
    return map(read_arrays, batch_files(paths)) if paths else None


def batch_files(paths: list[Path] | None) -> list[Path]:
    """A folder stands for the .npz and .npy files in it, in the order of their names."""
    files = []
    for path in map(user_path, paths or ()):
        found = sorted(filter(_is_batch, path.iterdir())) if path.is_dir() else [path]
        if not found:
            raise FileError(f"The folder {path} holds no .npz or .npy file.")
        files += found
    return files


def _is_batch(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy") and not path.name.startswith(".")


def open_model(
    model: str, given_shapes: str | None, precision: str | None, device: str | None, example: Any = None
) -> Any:
    """A model that must be compiled takes its shapes from `example`, unless they are given."""
    from kilnrt.artifact.engine_file import is_engine

    with results_only_on_stdout():
        suffix = Path(model).suffix.lower()
        is_program = suffix == ".kiln" or (suffix != ".pt2" and zipfile.is_zipfile(os.path.expanduser(model)))
        if not (is_program or is_engine(model)):
            inputs = shapes.inputs(given_shapes, None, None, None) or example
            return kilnrt.compile(model, inputs, precision=precision, device=device)
        if precision is not None:
            raise InputError(f"{model} has its precision already. Choose it with `kilnrt build`.")
        return kilnrt.load(model, device=device)


def synthetic_inputs(fast: CompiledModel, given_shapes: str | None) -> list[Any]:
    """One tensor for each input, at the usual sizes except where `--shapes` says otherwise."""
    signature = fast.signature
    names = [spec.name for spec in signature.inputs]
    named = signature.named(signature.corner("opt"))
    given = shapes.parse(given_shapes, "--shapes") if given_shapes else {}
    wanted = {}
    for key, (shape, dtype) in given.items():
        if key not in (*names, *range(len(names))):
            raise InputError(f"--shapes names {key!r}, but the inputs are {', '.join(names)}.")
        spec = signature.inputs[key if isinstance(key, int) else names.index(key)]
        wanted[spec.name] = shape, type_name(dtype or spec.dtype)
        named |= {name: size for name, size in zip(spec.shape, shape, strict=False) if isinstance(name, str)}
    sizes = tuple(named.values())
    checked = signature.resolve(wanted.get(s.name, (signature.shape_at(s, sizes), s.dtype)) for s in signature.inputs)
    return fast.synthetic_inputs(checked)
